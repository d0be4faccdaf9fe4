// SPDX-License-Identifier: GPL-2.0

//! The highest of the crate's three layers, above `values` and `objects`: the table of operations,
//! and a device's registration.
//!
//! [`operations`] has the traits that a driver implements. [`adapter`] has the C functions that
//! call them, and [`registration`] hands the C functions to the RDMA core.

mod adapter;
mod health;
mod ioctl;
pub(crate) mod operations;
pub(crate) mod registration;
mod state;
mod stats;
