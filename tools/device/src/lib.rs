// SPDX-License-Identifier: GPL-2.0

//! A model of the AWS Elastic Fabric Adapter and of Ferry's RoCE device, and of the network between
//! several of one kind.
//!
//! The model knows nothing of sockets or QEMU, and starts no thread. Its owner builds a [`Network`]
//! from a [`Config`] and a clock, gives each NIC [guest memory](GuestMemory) and an interrupt line,
//! passes on the guests' accesses, and calls [`Network::run_nic`] after each and [`Network::run`]
//! whenever a time that one of them returned has come. From one thread, the same seed, accesses and
//! times give the same results.

#![warn(missing_docs)]

#[macro_use]
mod trace;

mod bar;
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
pub use config::{Config, Model, Profile, SettingError};
pub use fault::{Fault, FaultError};
pub use memory::{DmaFault, GuestMemory};
pub use network::{Clock, Network};
pub use nic::InterruptLine;
pub use roce::mac_address;
