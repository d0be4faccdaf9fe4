// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! libFuzzer's entry point for fuzzing the RoCE device's admin commands and WQEs. The fuzzer itself
//! is `ferry_rig::fuzz::roce`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    ferry_rig::fuzz::roce(input);
});
