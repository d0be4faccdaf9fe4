// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! libFuzzer's entry point to `ferry_rig::fuzz::admin`, which describes what it does.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    ferry_rig::fuzz::admin(input);
});
