// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' CPUs: the host's own under KVM, and else emulated ones.

use std::{
    fs::{self, File},
    thread,
    time::{Duration, Instant},
};

/// x86-64-v3, which some of Debian's libraries take for granted, and a source of randomness.
/// Emulating more would only make programs choose slower instructions.
pub(crate) const EMULATED: &str = "qemu64,+pdpe1gb,+popcnt,+ssse3,+sse4.1,+sse4.2,+xsave,+xsaveopt,+avx,\
    +avx2,+bmi1,+bmi2,+f16c,+fma,+abm,+movbe,+rdrand";

pub(crate) const KVM_DEVICE: &str = "/dev/kvm";

/// `/dev/kvm` can open on a host where no guest would boot, so the CPU has to say so too.
pub(crate) fn has_kvm() -> bool {
    let flags = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    flags
        .split_whitespace()
        .any(|flag| flag == "vmx" || flag == "svm")
        && File::options()
            .read(true)
            .write(true)
            .open(KVM_DEVICE)
            .is_ok()
}

/// The time and the time-stamp counter, from the least disturbed of a few readings.
fn sample() -> (Instant, u64) {
    let read = || {
        let before = Instant::now();
        // SAFETY: Every x86-64 CPU has the instruction, and it touches no memory.
        #[expect(unsafe_code)]
        let ticks = unsafe { std::arch::x86_64::_rdtsc() };
        (before.elapsed(), before, ticks)
    };
    let (_, time, ticks) = (0..4).fold(read(), |best, _| best.min(read()));
    (time, ticks)
}

/// The rate of the host's time-stamp counter, which is also an emulated CPU's. A guest that
/// measures it for itself is misled whenever the host is busy.
pub(crate) fn tsc_khz() -> u64 {
    let (start, first) = sample();
    thread::sleep(Duration::from_millis(10));
    let (end, last) = sample();
    (last.wrapping_sub(first) as f64 / (end - start).as_secs_f64() / 1000.0) as u64
}
