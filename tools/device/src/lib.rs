// SPDX-License-Identifier: GPL-2.0

//! A model of the AWS Elastic Fabric Adapter and of Ferry's RoCE device, and of the network between
//! several of one kind.
//!
//! The model knows nothing of sockets, threads or QEMU. Its owner builds a [`Network`] from a
//! [`Config`] and a clock, gives each NIC [guest memory](GuestMemory) and an interrupt line,
//! passes on the guests' accesses, and calls [`Network::run`] after each and whenever the time that
//! it returned has come. The same seed, accesses and times give the same results.

#![warn(missing_docs)]

#[macro_use]
mod world;

mod config;
mod delivery;
mod error;
mod fabric;
mod fault;
mod memory;
mod network;
mod nic;
mod pci;
mod table;

pub use config::{Config, Model, Profile, SettingError};
pub use fault::{Fault, FaultError};
pub use memory::{DmaFault, GuestMemory};
pub use network::{Clock, InterruptLine, Network};
pub use pci::Region;

/// The Ethernet address of the network interface that RoCE NIC number `nic` is paired with.
pub fn mac_address(nic: usize) -> [u8; 6] {
    let [high, low] = (nic as u16 + 1).to_be_bytes();
    [0x02, 0xfe, 0x44, 0, high, low]
}
