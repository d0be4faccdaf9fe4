// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The checker of `ferry run --check`, which finds mistakes in how programs use their NICs.
//!
//! With the checker on, a NIC *holds* sends, RDMA writes, RDMA reads and atomics for a while before
//! it executes them. The hold gives a faulty program the time to make its mistake, such as reusing
//! the buffer. The hold also proves that two WRs are unordered: while both are held, neither can
//! have been posted in response to the other.
//!
//! One [`Checker`] tracks the outstanding WRs of the whole network. Each NIC reports to it through
//! a [`NicChecker`]. A mistake becomes a [`Finding`] for the device server
//! (`tools/server/src/check.rs`), which asks the guests which call in which program has made the
//! mistake.

mod access;
mod backlog;
mod budget;
mod checker;
mod connection;
mod finding;
mod mistakes;
mod nic_checker;
mod race;
mod wr;
mod wr_kind;

pub(crate) use checker::{Checker, PeerState, RemoteBuffer, UnexaminedWr};
pub(crate) use connection::{ConnectionAttr, QpAddress};
pub use finding::{Call, Check, Condition, Finding, Mistake, Participant, Reporter};
pub use mistakes::STALE_MR;
pub(crate) use mistakes::{NO_RECEIVE, SHORT_RECEIVE, WRONG_QKEY};
pub(crate) use nic_checker::{CqUsage, NicChecker};
pub(crate) use wr::{PostedWr, WrHandle, WrOrdering};
pub(crate) use wr_kind::WrKind;

/// The checker looks at no more than the first 64 MiB of a WR's message.
pub(crate) const MAX_CHECKED_BYTES: u32 = 64 << 20;
