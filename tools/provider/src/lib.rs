// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `libferry`, the libibverbs provider for Ferry's RoCE device.
//!
//! libibverbs finds the provider through [`device`], and calls the verbs that [`ops`] lists. Each
//! kind of verbs object has a module, whose functions have the names that they have in
//! `struct verbs_context_ops`. Control verbs go to the kernel as *commands*, through libibverbs'
//! `ibv_cmd_*()` functions. Those are uverbs commands, and not the NIC's admin commands. Posting
//! and polling need no system call: they work on rings that the device shares, with the code of
//! [`ferry_abi::roce`] that the kernel driver uses too.
//!
//! # What the verbs rely on
//!
//! A verb relies on what its manual page asks of the program. Its `# Safety` section repeats that,
//! and calls an object *live* if it has been created, and is not destroyed before the verb returns.
//! Sizes, flags and numbers are checked, by the verb or by the kernel, except that posting ignores
//! the send flags and MW access flags that it does not know. No verb trusts what the device writes.
//!
//! # Locks
//!
//! A CQ's locks are taken in the order of the fields of `Cq`, and an SRQ's lock after those.
//! Polling never takes the lock of a QP's work queue; see [`wr_ids`].

// The unit tests do not register the provider, so the verbs that they leave out are unused.
#![cfg_attr(test, allow(dead_code))]

mod ah;
mod bindings;
#[path = "../../../scripts/check_abi.rs"]
mod check_abi;
mod command;
mod context;
mod cq;
mod device;
mod direct;
mod error;
mod lock;
mod mapping;
mod mr;
mod mw;
mod object;
mod ops;
mod pd;
mod qp;
mod queue_pages;
mod srq;
mod srq_ring;
#[cfg(test)]
mod tests;
mod wr_ids;
mod wr_list;
mod xrcd;
