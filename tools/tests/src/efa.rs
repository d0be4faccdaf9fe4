// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The black-box tests of the emulated EFA, under `ferry.ko` and under the kernel's C driver. The C
//! driver runs many of them, but none of kernel verbs, which it lacks. That it passes them shows
//! that the device is not made to suit Ferry's driver.
//!
//! A *suite* is a list of test cases, from scripts and C files in `tools/tests`, that share one
//! boot. `--driver ferry` selects Ferry's driver for the emulated EFA, and `--driver efa` the
//! kernel's C driver. A *profile*, `efa0` to `efa3`, is the generation of EFA that the device
//! emulates. With `--doorbell trap`, each write to a doorbell traps to the device, which otherwise
//! may poll the doorbell.

use crate::{
    runner::Plan,
    support::{Run, Steps, Suite, ferry_run},
};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("efa.sh");

/// The guests and settings that `tools/tests/guest/limited.sh` expects: at most 1024 pages in all
/// MRs, no reordering of messages, and a long wait for a peer.
const LIMITED_DEVICE: &str =
    "--guests 2 --set page-budget=1024 --set reorder=off --set peer-timeout-ms=60000";

/// The C files whose cases run with either mode of `--doorbell`.
const VERBS_FILES: &[&str] = &[
    "verbs/features.c",
    "verbs/efa_features.c",
    "verbs/efa_errors.c",
];

/// The cases of `tools/tests/guest/kernel_verbs.sh` that need only one guest.
pub(crate) const LOOPBACK_KERNEL_VERBS: &[&str] = &["ud", "errors", "chain", "packed", "drain"];

/// The cases of `tools/tests/guest/programs.sh` that stand in for the whole file: a send, an RDMA
/// write, an RDMA read, libfabric and a sample.
const FEW_PROGRAMS: &[&str] = &[
    "ib_send_lat",
    "ib_write_bw",
    "ib_read_bw",
    "fi_pingpong_rdm",
    "srd_transfer_sample",
];

/// The cases of `tools/tests/verbs/efa_hardware.c` that keep the send queues full.
const HEAVY_LOAD: &[&str] = &["backlog", "rnr_storm", "busy_region"];

/// A suite named `DRIVER/NAME` that boots with `--driver DRIVER`. The case `ibv_devinfo` checks
/// that the driver in `$EXPECTED_DRIVER` is the one in use.
fn suite(driver: &str, name: &str, options: &str) -> Suite {
    Suite::new(
        &format!("{driver}/{name}"),
        &format!("--driver {driver} {options}"),
    )
    .environment(&format!("EXPECTED_DRIVER={driver}"))
}

/// Adds the cases for EFA's user verbs that need only one guest.
pub(crate) fn with_verbs_cases(suite: Suite) -> Suite {
    suite
        .files(VERBS_FILES)
        .files(&["verbs/efa_hardware.c"])
        .cases("verbs/memory.c", &["page_lists", "access_matrix"])
}

/// Adds this file's tests of `make quick` to `plan`, the runner's list of tests.
pub(crate) fn quick(plan: &mut Plan) {
    suite("ferry", "quick", "--guests 2")
        .files(&[
            "verbs/features.c",
            "verbs/efa_features.c",
            "guest/kernel_verbs.sh",
        ])
        .cases("guest/programs.sh", &["ib_send_lat", "srd_transfer_sample"])
        .add_to(plan);
}

/// With the `softdep` line of `Documentation/infiniband/ferry.rst`, a boot prefers `ferry.ko`, and
/// takes the C driver if `ferry.ko` is missing, as it is after a failed DKMS build.
fn c_driver_is_the_fallback() {
    STEPS
        .in_guests("--driver efa --share .", "guest_loads_drivers_as_udev_does")
        .succeed()
        .expect_exact_stdout("ferry\nefa\n");
}

fn plan_ferry_driver(plan: &mut Plan) {
    with_verbs_cases(suite("ferry", "verbs", ""))
        // The cases after `group` are named `kernel/CASE`. They still share the boot.
        .group("kernel")
        .files(&["guest/system.sh", "guest/patching.sh"])
        .add_to(plan);
    suite("ferry", "programs", "--guests 2")
        .files(&["guest/programs.sh"])
        .group("ferry/kernel_verbs")
        .files(&["guest/kernel_verbs.sh"])
        .group("ferry/behaviour")
        .files(&["guest/behaviour.sh"])
        .add_to(plan);
    suite("ferry", "limited", LIMITED_DEVICE)
        .files(&["guest/limited.sh"])
        .add_to(plan);
    // The doorbell mode changes only the data path, in which the C driver has no part. So
    // `make test` has this suite only under `ferry.ko`.
    suite("ferry", "trap", "--guests 2 --doorbell trap")
        .files(VERBS_FILES)
        .files(&["guest/kernel_verbs.sh"])
        .cases("guest/programs.sh", FEW_PROGRAMS)
        .add_to(plan);
}

fn plan_c_driver(plan: &mut Plan) {
    with_verbs_cases(suite("efa", "verbs", "")).add_to(plan);
    suite("efa", "programs", "--guests 2")
        .cases("guest/programs.sh", FEW_PROGRAMS)
        .group("efa/behaviour")
        .files(&["guest/behaviour.sh"])
        .add_to(plan);
    suite("efa", "limited", LIMITED_DEVICE)
        .files(&["guest/limited.sh"])
        // The case injects a fatal error, after which the C driver cannot close a uverbs file
        // without a WARN.
        .without("err_8_peer_is_reset")
        .add_to(plan);
}

/// Adds this file's tests of `make test`.
pub(crate) fn plan(plan: &mut Plan) {
    plan.test("install/c_driver_is_the_fallback", c_driver_is_the_fallback);
    plan_ferry_driver(plan);
    plan_c_driver(plan);
}

/// MPI with a rank in each guest works with the device's default settings.
fn all_to_all_of_32_guests() {
    ferry_run("--guests 32 --cpus 1 --memory 512M --share . --timeout 30m")
        .args(STEPS.argv("guest_runs_32_ranks"))
        .succeed()
        .expect_exact_stdout("collectives verified\n");
}

/// Adds this file's tests of `make stress PART=efa`.
pub(crate) fn stress(plan: &mut Plan) {
    plan.test_alone(
        "stress/efa/all_to_all_of_32_guests",
        all_to_all_of_32_guests,
    );
    // With `wide-ids=on`, a send's whole `wr_id` passes through the device.
    for (profile, settings) in [("efa0", ""), ("efa1", ""), ("efa3", "--set wide-ids=on")] {
        let mut kernel_verbs = suite(
            "ferry",
            profile,
            &format!("--guests 2 --profile {profile} {settings}"),
        )
        .group(&format!("stress/efa/kernel_verbs/{profile}"))
        .files(&["guest/kernel_verbs.sh"]);
        // The oldest generation of EFA has no RDMA reads and writes.
        if profile == "efa0" {
            kernel_verbs = kernel_verbs.only(|case| case == "ud" || case == "drain");
        }
        kernel_verbs.add_to(plan);
    }
    suite("ferry", "trap/stress", "--guests 2 --doorbell trap")
        .group("stress/efa/trap")
        .files(&["guest/programs.sh"])
        .cases("verbs/efa_hardware.c", HEAVY_LOAD)
        .add_to(plan);
    suite("efa", "programs/stress", "--guests 2")
        .group("stress/efa/c_driver")
        .files(&["guest/programs.sh"])
        .add_to(plan);
    suite("efa", "trap", "--doorbell trap")
        .group("stress/efa/c_driver_trapped")
        .cases("verbs/efa_hardware.c", HEAVY_LOAD)
        .add_to(plan);
}
