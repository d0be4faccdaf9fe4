// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Unit tests, which call the provider's verbs on the host, with no kernel and no device.
//!
//! [`fake_kernel`] stands in for the `ibv_cmd_*()` functions of libibverbs. The tests play the
//! device through [`fixture`]: they read the WQEs that the provider writes, and write CQEs.

#![allow(
    clippy::indexing_slicing,
    clippy::unwrap_used,
    reason = "a test reports a failure by panicking"
)]

mod batch;
mod errors;
mod fake_kernel;
mod fixture;
mod lock;
mod poll;
mod post;
mod srq;
