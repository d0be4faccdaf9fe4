// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The interface between the devices and their driver: registers, commands, events, descriptors
//! and the arithmetic of their rings. All is EFA's, except for what the other device adds in
//! [`roce`].
//!
//! Kbuild builds this crate for the driver and cargo builds it for the emulated device, so it
//! uses only `core` and `zerocopy`. Every layout is little-endian and has no padding; fields named
//! `reserved` must be zero.

// Kbuild adds `no_std` itself.
#![cfg_attr(not(MODULE), no_std)]
#![forbid(unsafe_code)]

#[macro_use]
mod macros;

pub mod admin;
pub mod event;
mod field;
pub mod io;
pub mod page_list;
pub mod regs;
pub mod ring;
pub mod roce;
pub mod user;

pub use field::{Field, Split64};

#[cfg(target_endian = "big")]
compile_error!("EFA is only found in little-endian machines");
