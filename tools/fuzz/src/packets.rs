// SPDX-License-Identifier: GPL-2.0

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ferry_rig::fuzz::packets(bytes);
});
