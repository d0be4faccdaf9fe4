// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' CPUs: whether the host offers KVM, and what QEMU emulates without it.

use procfs::{CpuInfo, Current};
use std::{
    fs::File,
    thread,
    time::{Duration, Instant},
};

/// QEMU's `-cpu` for emulation: x86-64-v3, which some of Debian's libraries assume, and RDRAND.
/// With more features, programs would only choose instructions that are slower to emulate.
pub(crate) const EMULATED_MODEL: &str = "qemu64,+pdpe1gb,+popcnt,+ssse3,+sse4.1,+sse4.2,+xsave,\
    +xsaveopt,+avx,+avx2,+bmi1,+bmi2,+f16c,+fma,+abm,+movbe,+rdrand";

pub(crate) const KVM_DEVICE: &str = "/dev/kvm";

/// What runs the guests' CPUs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Accelerator {
    Kvm,
    /// QEMU's emulation.
    Tcg,
}

/// Returns whether the host's CPU has Intel's (`vmx`) or AMD's (`svm`) hardware virtualization.
fn has_virtualization_flag() -> bool {
    let Ok(cpu_info) = CpuInfo::current() else {
        return false;
    };
    // All CPUs are taken to have the flags of CPU 0.
    let flags = cpu_info.flags(0).unwrap_or_default();
    flags.contains(&"vmx") || flags.contains(&"svm")
}

/// Returns whether this user can run guests under KVM. On some hosts `/dev/kvm` opens although no
/// guest would boot, so the CPU's flags are checked too.
pub(crate) fn has_kvm() -> bool {
    if !has_virtualization_flag() {
        return false;
    }
    let device = File::options().read(true).write(true).open(KVM_DEVICE);
    device.is_ok()
}

/// The time-stamp counter and the clock, read together.
struct TscSample {
    time: Instant,
    ticks: u64,
    /// How long the reading took. A reading that took long was interrupted, and is inaccurate.
    latency: Duration,
}

impl TscSample {
    #[expect(unsafe_code)]
    fn read() -> Self {
        let time = Instant::now();
        // SAFETY: Every x86-64 CPU has RDTSC, and the instruction touches no memory.
        let ticks = unsafe { std::arch::x86_64::_rdtsc() };
        let latency = time.elapsed();
        Self {
            time,
            ticks,
            latency,
        }
    }

    /// Returns the quickest of five readings.
    fn read_accurately() -> Self {
        let mut best = Self::read();
        for _ in 0..4 {
            let sample = Self::read();
            if sample.latency < best.latency {
                best = sample;
            }
        }
        best
    }
}

/// Measures the frequency of the host's time-stamp counter, which an emulated CPU shares. A guest
/// that calibrated the counter itself would get it wrong whenever the host is busy, so its kernel
/// gets this result as a boot parameter.
pub(crate) fn tsc_khz() -> u64 {
    let first = TscSample::read_accurately();
    thread::sleep(Duration::from_millis(10));
    let last = TscSample::read_accurately();
    let ticks = last.ticks.wrapping_sub(first.ticks);
    let seconds = (last.time - first.time).as_secs_f64();
    (ticks as f64 / seconds / 1000.0) as u64
}
