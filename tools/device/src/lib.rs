// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A model of the AWS Elastic Fabric Adapter and of Ferry's RoCE device, and of the network between
//! several of one kind.
//!
//! The model knows nothing of sockets or QEMU, and starts no thread. Its owner builds a [`Network`]
//! from a [`Config`] and a clock, gives each NIC [guest memory](GuestMemory) and an interrupt line,
//! passes on the guests' accesses, and calls [`Network::run_nic`] after each and [`Network::run`]
//! whenever a time that one of them returned has come. From one thread, the same seed, accesses and
//! times give the same results.
//!
//! RoCE NICs exchange packets once the owner has given them a [`Switch`]. It then passes the frames
//! of the switch's ports to [`Network::forward`].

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
pub use check::{Call, Check, Condition, Finding, Mistake, Party, Reporter, STALE_REGION};
pub use config::{Config, Model, Profile, SettingError};
pub use fault::{Fault, FaultError};
pub use link::{Activity, Interface, Switch};
pub use memory::{DmaFault, GuestMemory};
pub use network::Network;
pub use nic::{Clock, InterruptLine, MessageSink};
pub use roce::{mac_address, mac_address_of};
pub use trace::NicName;
