// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! libibverbs' interface to providers, and the functions of `helpers.c`, as bindgen translates them
//! in `build.rs`. The other modules import this one as `c`.

#![allow(
    dead_code,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unreachable_pub
)]
#![allow(
    clippy::all,
    clippy::indexing_slicing,
    clippy::multiple_unsafe_ops_per_block,
    clippy::undocumented_unsafe_blocks
)]

include!(env!("FERRY_BINDINGS"));
