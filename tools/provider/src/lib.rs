// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `libferry`, the libibverbs provider for Ferry's RoCE device.
//!
//! libibverbs finds it through [`device`], and calls the verbs that [`context`] lists. Each kind of
//! object has a module. Rings are worked by [`ferry_abi::roce::queue`], as they are in the kernel.
//!
//! # The verbs' contract
//!
//! Every `extern "C"` function here is a verb, and relies on what its manual page asks of callers:
//! the object that it is called on is this provider's, objects are alive and nothing uses one
//! while it is destroyed, and other pointers are valid unless the page lets them be null. Sizes,
//! flags and numbers are not relied on, and neither is anything that the device writes.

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
mod memory;
mod mr;
mod mw;
mod object;
mod pd;
mod qp;
mod request;
mod srq;
mod xrcd;
