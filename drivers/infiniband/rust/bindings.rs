// SPDX-License-Identifier: GPL-2.0

//! The C declarations of the RDMA core, together with those of the `kernel` crate.
//!
//! The build runs bindgen on `helpers.c`, and names the result in `RDMA_BINDINGS`.

#![allow(
    clippy::all,
    clippy::as_underscore,
    clippy::cast_lossless,
    clippy::multiple_unsafe_ops_per_block,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    improper_ctypes,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unknown_lints,
    unnecessary_transmutes,
    unreachable_pub,
    unsafe_op_in_unsafe_fn,
    rust_2018_idioms
)]

pub use kernel::bindings::*;

include!(env!("RDMA_BINDINGS"));
