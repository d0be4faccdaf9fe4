// SPDX-License-Identifier: GPL-2.0

//! The black-box tests of EFA. The C driver passing them shows that the device is not bent to suit
//! ours.

use crate::{ferry, plan::Plan, suite::Suite};

const LIMITED: &str =
    "--guests 2 --set page-budget=1024 --set reorder=off --set peer-timeout-ms=60000";

const VERBS: &[&str] = &["verbs/features.c", "verbs/efa_features.c", "verbs/efa_errors.c"];

/// One of each operation, and of each library. `make stress` has the rest.
const FEW_PROGRAMS: &[&str] =
    &["ib_send_lat", "ib_write_bw", "ib_read_bw", "fi_pingpong_rdm", "srd_transfer_sample"];

const LOAD: &[&str] = &["backlog", "rnr_storm", "busy_region"];

/// Debian's programs on conda-forge's libraries, whose data path bypasses rdma-core. The fabric
/// `efa` gets MPI, since libfabric 2.6.0 sends the `FI_MSG_PREFIX` of fi_pingpong as payload.
const NEW_LIBFABRIC: &str = r#"set -e
    export LD_LIBRARY_PATH=$PWD/lib FI_EFA_ENABLE_SHM_TRANSFER=0
    fi_info --version | grep "libfabric: 2.6"
    pingpong="fi_pingpong -p efa -f efa-direct -e rdm -c -I 50 -S 4096"
    $pingpong &
    until ss -Hltn sport 47592 | grep -q .; do sleep 0.1; done
    $pingpong localhost
    wait $!
    ferry ctl counters recv_wrs
    mpirun -n 4 --oversubscribe -x LD_LIBRARY_PATH ./collectives | grep 'collectives verified'
    ferry ctl counters recv_wrs"#;

fn new_libfabric() {
    let dir = tempfile::tempdir().expect("cannot make a directory");
    ferry::shell(
        dir.path(),
        r#"micromamba create -q -y -p "$dir/env" -c conda-forge libfabric=2.6
           cp build/tests/collectives "$dir/env""#,
    );
    let mut run = ferry::ferry("run --memory 2G --timeout 600 --share");
    run.arg(dir.path().join("env")).args(["--", "bash", "-c", NEW_LIBFABRIC]);
    let result = ferry::outcome(&mut run).expect_status(0);
    let counts = result.out.lines().filter_map(|line| line.strip_prefix("guest0 recv_wrs "));
    let counts: Vec<u64> = counts.filter_map(|count| count.parse().ok()).collect();
    assert!(matches!(counts[..], [direct, all] if direct >= 100 && all > direct + 100), "{result}");
}

fn suite(driver: &str, name: &str, options: &str) -> Suite {
    Suite::new(&format!("{driver}/{name}"), &format!("--driver {driver} {options}"))
        .environment(&format!("EXPECTED_DRIVER={driver}"))
}

pub(crate) fn quick(plan: &mut Plan) {
    suite("ferry", "quick", "--guests 2")
        .files(&["verbs/features.c", "verbs/efa_features.c", "guest/kernel_verbs.sh"])
        .cases("guest/programs.sh", &["ib_send_lat", "srd_transfer_sample"])
        .add_to(plan);
}

pub(crate) fn plan(plan: &mut Plan) {
    for driver in ["ferry", "efa"] {
        let group = |name| format!("{driver}/{name}");
        let mut verbs = suite(driver, "verbs", "")
            .files(VERBS)
            .files(&["verbs/efa_hardware.c"])
            .cases("verbs/memory.c", &["page_lists", "access_matrix"]);
        let mut programs = suite(driver, "programs", "--guests 2");
        let mut limited = suite(driver, "limited", LIMITED).files(&["guest/limited.sh"]);
        if driver == "ferry" {
            verbs = verbs.group("kernel").files(&["guest/system.sh", "guest/patching.sh"]);
            programs = programs.files(&["guest/programs.sh"]);
            programs = programs.group(&group("kernel_verbs")).files(&["guest/kernel_verbs.sh"]);
        } else {
            programs = programs.cases("guest/programs.sh", FEW_PROGRAMS);
            // It takes a fatal error, after which the C driver cannot close a file without a WARN.
            limited = limited.without("err_8_peer_is_reset");
        }
        programs = programs.group(&group("behaviour")).files(&["guest/behaviour.sh"]);
        [verbs, programs, limited].into_iter().for_each(|suite| suite.add_to(plan));
    }
    // The C driver has no part in the data path, which is all that the doorbell mode changes.
    suite("ferry", "poll", "--guests 2 --doorbell poll")
        .files(VERBS)
        .files(&["guest/kernel_verbs.sh"])
        .cases("guest/faults.sh", &["ring_wrap"])
        .cases("guest/programs.sh", &["ib_write_bw", "srd_transfer_sample"])
        .add_to(plan);
}

pub(crate) fn stress(plan: &mut Plan) {
    let polled =
        suite("ferry", "poll/stress", "--guests 2 --doorbell poll").group("stress/efa/poll");
    polled.files(&["guest/programs.sh"]).cases("verbs/efa_hardware.c", LOAD).add_to(plan);
    let c_driver = suite("efa", "programs/stress", "--guests 2").group("stress/efa/c_driver");
    c_driver.files(&["guest/programs.sh"]).add_to(plan);
    suite("efa", "poll", "--doorbell poll")
        .group("stress/efa/c_driver_polled")
        .cases("verbs/efa_hardware.c", LOAD)
        .add_to(plan);
    plan.test("stress/efa/libfabric_2_6", new_libfabric);
}
