// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ferry_rig::fuzz::registers(bytes);
});
