// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! libibverbs' interface to providers, as `build.rs` generates it.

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
    clippy::undocumented_unsafe_blocks
)]

include!(env!("FERRY_BINDINGS"));
