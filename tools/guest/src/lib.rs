// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The parts of the `ferry` binary that run inside a guest.
//!
//! | Function          | Runs as                                                                |
//! |-------------------|------------------------------------------------------------------------|
//! | [`init`]          | process 1, which mounts the root file system and starts the agent      |
//! | [`agent`]         | the agent, which sets the guest up and runs commands for the launcher  |
//! | [`rsh`]           | `ferry-rsh`, which runs a command in another guest                     |
//! | [`wait_for_port`] | `ferry-wait`, which waits for a server in another guest                |
//! | [`barrier`]       | `ferry-barrier`, which waits for all other guests                      |
//!
//! The user can supply the root file system, so this crate sets a guest up without any program from
//! there, such as `ip`, `rdma`, `modprobe` or udev. Only `ferry-rsh` needs one, `/bin/sh`. The CPU
//! is often emulated and slow, so the setup does as little as it can.
//!
//! The *launcher* is the `ferry` process on the host that starts and supervises the guests.

#![warn(
    clippy::multiple_unsafe_ops_per_block,
    clippy::undocumented_unsafe_blocks
)]

#[macro_use]
extern crate ferry_protocol;

mod agent;
mod barrier;
mod check;
mod commands;
mod cpus;
mod device_nodes;
mod files;
mod init;
mod inode_cache;
mod job;
mod marker;
mod modules;
mod mounts;
mod mpi;
mod netlink;
mod network;
mod oom;
mod ports;
mod processes;
mod provider;
mod retry;
mod rsh;
mod setup;
mod virtio_port;
mod writeback;

pub use agent::agent;
pub use barrier::barrier;
pub use commands::{ALIASES, Alias};
pub use init::init;
pub use marker::is_guest;
pub use rsh::{rsh, wait_for_port};
pub use virtio_port::open_port;
