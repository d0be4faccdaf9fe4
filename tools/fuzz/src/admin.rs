// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! libFuzzer's entry point for fuzzing EFA's admin commands. The fuzzer itself is
//! `ferry_rig::fuzz::admin`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    ferry_rig::fuzz::admin(input);
});
