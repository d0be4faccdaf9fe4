// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What must hold after any input of a fuzzer: the two emulated NICs of the test rig have kept to
//! their limits, and a reset makes them work again.

use crate::{NICS, Rig};
use ferry_abi::regs;
use std::time::Duration;

/// The settings, as for `ferry run --set`, that limit the numbers of objects. They are low, so that
/// a few steps reach them. `page-budget` is the most pages in all MRs, and also in all queues.
pub(super) const COMMON_LIMITS: &str =
    "max-qp=8 max-cq=6 max-pd=6 max-mr=12 max-uar=6 max-eq=2 page-budget=2048";
pub(super) const EFA_LIMITS: &str = "max-ah=6 max-counter=3 peer-timeout-ms=100";
pub(super) const ROCE_LIMITS: &str = "max-srq=6 max-mw=6 max-xrcd=6";

/// Returns how many objects of a `kind` [`COMMON_LIMITS`], [`EFA_LIMITS`] and [`ROCE_LIMITS`] allow.
fn max_count(kind: &str) -> u64 {
    match kind {
        "mr_pages" | "queue_pages" => 2048,
        // Multicast groups have a fixed limit.
        "group" => 1024,
        "mr" => 12,
        "qp" => 8,
        // Each of the 3 completion counters consists of two of the device's counters.
        "counter" => 6,
        "eq" => 2,
        _ => 6,
    }
}

/// Asserts that a NIC is within its limits, and lists exactly the objects that it counts.
fn check_objects(rig: &Rig, nic: usize) {
    let mut counted_objects = 0;
    for (kind, count) in rig.network.object_counts(nic) {
        assert!(count <= max_count(kind), "{count} of {kind}");
        if !kind.ends_with("_pages") {
            counted_objects += count;
        }
    }
    let lines = rig.network.describe_objects(nic);
    // GIDs are listed, but are not counted as objects.
    let listed_objects = lines.iter().filter(|line| !line.starts_with("gid")).count();
    assert_eq!(listed_objects as u64, counted_objects);
}

/// Asserts that a reset leaves both NICs ready, with no objects and no work.
fn check_reset(rig: &mut Rig) {
    // An injected fault that a WR has triggered takes effect only when the model next runs. Let any
    // such fault take effect now, and not after the reset.
    rig.run_once();
    for nic in NICS {
        rig.boot(nic);
        for (kind, count) in rig.network.object_counts(nic) {
            assert_eq!(count, 0, "{kind} after a reset");
        }
        assert_eq!(rig.read_register(nic, regs::DEV_STS), regs::DEV_STS_READY);
    }
    if rig.network.has_packets() {
        // A frame that a fault has delayed is on the wire, where a reset does not reach it.
        rig.advance_clock(Duration::from_millis(1));
    }
    assert_eq!(rig.run_once(), None, "work has outlived a reset");
}

/// Asserts all the invariants. Both NICs are reset on the way.
pub(super) fn check(rig: &mut Rig) {
    for nic in NICS {
        // The NIC must not have written to a page that it has no write access to.
        rig.ram[nic].check_canaries();
        check_objects(rig, nic);
    }
    check_reset(rig);
}
