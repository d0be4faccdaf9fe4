// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The interface between Ferry's two devices and the software that drives them: registers, admin
//! commands, events, WQEs, CQEs and the logic of their rings.
//!
//! The top-level modules describe EFA, mostly with the names that the C driver in
//! `drivers/infiniband/hw/efa` uses, less their `efa_admin_`, `efa_io_` or `EFA_REGS_` prefix.
//! Ferry's RoCE device shares EFA's registers, admin queue and page lists, and [`roce`] describes
//! what it adds. *Software* is whoever posts to a queue or polls it: the driver for a kernel
//! client, and the libibverbs provider for a process.
//!
//! Kbuild builds this crate for the driver, and cargo builds it for the emulated devices and for
//! `libferry`, the RoCE device's libibverbs provider. It therefore uses only `core` and `zerocopy`,
//! and allocates nothing. Every layout is little-endian and has no padding. Fields named `reserved`
//! must be zero.

// Kbuild adds `no_std` itself.
#![cfg_attr(not(CONFIG_RUST), no_std)]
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
pub mod tag_table;
pub mod user;

pub use field::{Field, Split64};

#[cfg(target_endian = "big")]
compile_error!("EFA is only found in little-endian machines");
