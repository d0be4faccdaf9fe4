// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Finds mistakes in how programs use their NICs.
//!
//! Every request is held for a while before it is carried out. That gives its program the time to
//! make a mistake. It also proves that two requests have no order: neither can have been posted
//! because of the other, if both are still waiting.

mod access;
mod backlog;
mod budget;
mod finding;
mod mistakes;
mod path;
mod probe;
mod race;
mod request;
mod state;

pub use finding::{Call, Check, Condition, Finding, Mistake, Party, Reporter};
pub use mistakes::STALE_REGION;
pub(crate) use mistakes::{NO_RECEIVE, SHORT_RECEIVE, WRONG_QKEY};
pub(crate) use path::{Path, QpAddress};
pub(crate) use probe::Probe;
pub(crate) use request::{Ordering, Post, RequestId, Verb};
pub(crate) use state::{Checker, Target};

/// Of a longer request, only so many bytes are looked at.
pub(crate) const LONGEST: u32 = 64 << 20;
