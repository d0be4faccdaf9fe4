// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Newer rdma-core, libfabric, UCX and MPIs than Debian's, on EFA. They are conda-forge's builds,
//! and `tools/tests/steps/conda.sh` pins their versions. Without `micromamba` these tests are
//! skipped.
//!
//! A *suite* is a list of test cases, from scripts and C files in `tools/tests`, that share one
//! boot. `--driver ferry` selects Ferry's driver for the emulated EFA, and `--driver efa` the
//! kernel's C driver. A *profile*, `efa0` to `efa3`, is the generation of EFA that the device
//! emulates.

use crate::{
    runner::Plan,
    support::{Run, Steps, Suite, ferry_run, list_c_tests, under_both_drivers},
};
use std::{process::Command, sync::OnceLock};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("conda.sh");

/// The build of the `verbs` program that uses conda-forge's rdma-core.
const VERBS_PROGRAM: &str = "build/conda/openmpi/bin/verbs";
/// libfabric pins tens of megabytes for each process, so these guests get more memory.
const TWO_GUESTS: &str = "--guests 2 --memory 2G";
/// These settings add the features of other generations of EFA that the default one lacks.
const ALL_FEATURES: &str = "--set in-order-128=on --set wide-ids=on";

/// The tests of the verbs that Debian's rdma-core lacks.
const NEW_VERBS_FILE: &str = "conda/efa.c";
/// The cases of [`NEW_VERBS_FILE`]. [`VERBS_PROGRAM`] can list them only after a long download, so
/// they are listed here too, and [`set_up`] checks this list.
const NEW_VERBS_CASES: &[&str] = &[
    "counters_count_each_operation",
    "counters_are_changed_and_wrap",
    "counters_refuse_bad_attachments",
    "counters_in_own_memory",
    "cq_in_a_dma_buf",
    "wide_descriptors",
    "wide_ids",
    "blocks_of_128_bytes_in_order",
];

/// What `verbs offers` prints on a generation of EFA: efadv's `device_caps`, the bytes of inline
/// data, whether it has in-order writes and 64-bit WR IDs, the number of completion counters, and
/// the errnos of creating a counter and a QP with inline writes.
fn expected_capabilities(profile: &str) -> &'static str {
    match profile {
        "efa0" => {
            "caps=0x26 inline=32 in_order=0 wide_ids=0 counters=0 create_counter=EINVAL inline_write=EOPNOTSUPP"
        }
        "efa1" => {
            "caps=0x3f inline=32 in_order=1 wide_ids=0 counters=0 create_counter=EINVAL inline_write=EOPNOTSUPP"
        }
        _ => {
            "caps=0x7f inline=80 in_order=0 wide_ids=0 counters=256 create_counter=0 inline_write=0"
        }
    }
}

/// Installs the libraries and builds the programs, once for all tests.
pub(crate) fn set_up() {
    static DONE: OnceLock<()> = OnceLock::new();
    DONE.get_or_init(|| {
        STEPS.run("install_and_build");
        let tests = list_c_tests(VERBS_PROGRAM)
            .into_iter()
            .filter(|test| test.file == NEW_VERBS_FILE);
        let names: Vec<String> = tests.map(|test| test.name).collect();
        assert_eq!(names, NEW_VERBS_CASES, "NEW_VERBS_CASES is out of date");
    });
}

/// Calls `add`, whose tests are skipped if the host has no `micromamba`.
pub(crate) fn with_micromamba(plan: &mut Plan, add: impl FnOnce(&mut Plan)) {
    match Command::new("micromamba").arg("--version").output() {
        Ok(_) => add(plan),
        Err(_) => plan.skip("micromamba is not installed", add),
    }
}

/// A suite without cases, in which `verbs` is the build with conda-forge's rdma-core.
fn suite(name: &str, options: &str) -> Suite {
    Suite::new(name, options)
        .environment(&format!("VERBS={VERBS_PROGRAM}"))
        .set_up(set_up)
}

/// A suite with the cases for the verbs that Debian's rdma-core lacks.
fn new_verbs_suite(name: &str, options: &str) -> Suite {
    suite(name, &format!("{ALL_FEATURES} {options}")).cases(NEW_VERBS_FILE, NEW_VERBS_CASES)
}

/// Adds a test that both drivers offer a program what its generation of EFA has.
fn add_capabilities_test(plan: &mut Plan, group: &str, profile: &'static str) {
    plan.test(&format!("{group}/capabilities/{profile}"), move || {
        set_up();
        let printed = under_both_drivers(|driver| {
            let mut run = ferry_run(&format!("--share . --driver {driver} --profile {profile}"));
            run.args([VERBS_PROGRAM, "offers"]).succeed().stdout
        });
        assert_eq!(printed.ferry.trim_end(), expected_capabilities(profile));
        assert_eq!(printed.efa.trim_end(), expected_capabilities(profile));
    });
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    with_micromamba(plan, |plan| {
        new_verbs_suite("conda/ferry", TWO_GUESTS)
            .cases("guest/conda.sh", &["libfabric_efa", "libfabric_efa_direct"])
            .add_to(plan);
        add_capabilities_test(plan, "conda", "efa2");
        new_verbs_suite("conda/efa", "--driver efa").add_to(plan);
    });
}

/// Adds this file's tests of `make stress PART=libraries`.
pub(crate) fn stress(plan: &mut Plan) {
    with_micromamba(plan, |plan| {
        for profile in ["efa0", "efa1", "efa2", "efa3"] {
            add_capabilities_test(plan, "stress/conda", profile);
        }
        suite(
            "stress/conda/libraries",
            &format!("{TWO_GUESTS} --timeout 3600"),
        )
        .files(&["guest/conda.sh"])
        .add_to(plan);
        new_verbs_suite("stress/conda/debug", "--kernel debug")
            .files(&["verbs/features.c", "verbs/efa_features.c"])
            .cases("guest/last_faults.sh", &["no_memory_was_leaked"])
            .add_to(plan);
    });
}
