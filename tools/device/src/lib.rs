// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A model of two kinds of RDMA NIC, AWS's EFA and Ferry's RoCE device, and of the network between
//! several NICs of one kind.
//!
//! The model does no I/O and starts no thread. The program that embeds it is called its *owner*. In
//! Ferry that is the device server, `ferry device`, in `tools/server`. The owner:
//!
//! 1. builds a [`Network`] from a [`Config`], a clock, and an interrupt line for each NIC;
//! 2. maps each guest's RAM into its NIC's [`GuestMemory`];
//! 3. passes the guests' PCI accesses to [`Network::read`] and [`Network::write`];
//! 4. calls [`Network::run_nic`] after each write, and [`Network::run`] whenever a wait that one of
//!    these two methods has returned is over.
//!
//! With one thread, the same seed, accesses and times always give the same results.
//!
//! RoCE NICs exchange Ethernet frames once the owner has given them a [`Switch`]. The owner then
//! passes the frames that arrive at the switch's ports to [`Network::forward`].

#![warn(missing_docs)]

#[macro_use]
mod trace;

mod bar;
mod check;
mod config;
mod efa;
mod error;
mod fault;
mod link;
mod memory;
mod network;
mod nic;
mod random;
mod roce;
mod table;

pub use bar::Region;
pub use check::{Call, Check, Condition, Finding, Mistake, Participant, Reporter, STALE_MR};
pub use config::{Config, Model, Profile, SettingError};
pub use fault::{Fault, FaultError};
pub use link::{Activity, Interface, Switch};
pub use memory::{DmaDirection, DmaFault, DmaFaults, GuestMemory, Protection};
pub use network::Network;
pub use nic::{Clock, InterruptLine, MessageSink};
pub use roce::{mac_address, mac_address_of};
pub use trace::NicName;
