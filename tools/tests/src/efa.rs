// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The black-box tests of EFA. The C driver passing them shows that the device is not bent to suit
//! ours.

use crate::{ferry::script, plan::Plan, suite::Suite};

const LIMITED: &str =
    "--guests 2 --set page-budget=1024 --set reorder=off --set peer-timeout-ms=60000";

const VERBS: &[&str] = &[
    "verbs/features.c",
    "verbs/efa_features.c",
    "verbs/efa_errors.c",
];

/// One of each operation, and of each library. `make stress` has the rest.
const FEW_PROGRAMS: &[&str] = &[
    "ib_send_lat",
    "ib_write_bw",
    "ib_read_bw",
    "fi_pingpong_rdm",
    "srd_transfer_sample",
];

const LOAD: &[&str] = &["backlog", "rnr_storm", "busy_region"];

fn suite(driver: &str, name: &str, options: &str) -> Suite {
    Suite::new(
        &format!("{driver}/{name}"),
        &format!("--driver {driver} {options}"),
    )
    .environment(&format!("EXPECTED_DRIVER={driver}"))
}

/// Adds the tests of verbs that need only one guest.
pub(crate) fn verbs(suite: Suite) -> Suite {
    let suite = suite.files(VERBS).files(&["verbs/efa_hardware.c"]);
    suite.cases("verbs/memory.c", &["page_lists", "access_matrix"])
}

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

/// Follows the manual, and has the modules loaded as udev does at boot: with `ferry.ko`, and then
/// without, as after a failed DKMS build.
fn c_driver_is_the_fallback() {
    let steps = r#"set -e
        mkdir -p /etc/modprobe.d
        sed -n 's/^    \(softdep .*\)/\1/p' Documentation/infiniband/ferry.rst >/etc/modprobe.d/ferry.conf
        device=$(realpath /sys/class/infiniband/efa_0/device)
        boot() {
            modprobe "$(cat $device/modalias)"
            ibv_devinfo | grep -q PORT_ACTIVE
            basename "$(readlink $device/driver)"
        }
        rmmod efa
        boot
        rmmod efa ferry
        rm "$(modinfo -n ferry)"
        boot"#;
    assert_eq!(
        script("--driver efa --share .", steps).expect_status(0).out,
        "ferry\nefa\n"
    );
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("install/c_driver_is_the_fallback", c_driver_is_the_fallback);
    for driver in ["ferry", "efa"] {
        let group = |name| format!("{driver}/{name}");
        let mut verbs = verbs(suite(driver, "verbs", ""));
        let mut programs = suite(driver, "programs", "--guests 2");
        let mut limited = suite(driver, "limited", LIMITED).files(&["guest/limited.sh"]);
        if driver == "ferry" {
            verbs = verbs
                .group("kernel")
                .files(&["guest/system.sh", "guest/patching.sh"]);
            programs = programs.files(&["guest/programs.sh"]);
            programs = programs
                .group(&group("kernel_verbs"))
                .files(&["guest/kernel_verbs.sh"]);
        } else {
            programs = programs.cases("guest/programs.sh", FEW_PROGRAMS);
            // It takes a fatal error, after which the C driver cannot close a file without a WARN.
            limited = limited.without("err_8_peer_is_reset");
        }
        programs = programs
            .group(&group("behaviour"))
            .files(&["guest/behaviour.sh"]);
        [verbs, programs, limited]
            .into_iter()
            .for_each(|suite| suite.add_to(plan));
    }
    // The C driver has no part in the data path, which is all that the doorbell mode changes.
    suite("ferry", "trap", "--guests 2 --doorbell trap")
        .files(VERBS)
        .files(&["guest/kernel_verbs.sh"])
        .cases("guest/programs.sh", FEW_PROGRAMS)
        .add_to(plan);
}

/// A rank in each guest, with no option for the device. One that waits has to sleep: by yielding
/// it would give up its guest's CPU, but not the host's.
fn all_to_all_of_32_guests() {
    let options = "--guests 32 --cpus 1 --memory 512M --share . --timeout 30m";
    let job = "mpirun -n 32 --mca mpi_yield_when_idle 1 \
        --mca threads_pthreads_yield_strategy nanosleep \
        --mca threads_pthreads_nanosleep_time 20000000 build/tests/collectives 4096 </dev/null";
    let result = script(options, &format!("[ $FERRY_RANK != 0 ] || {job}")).expect_status(0);
    assert_eq!(result.out, "collectives verified\n");
}

pub(crate) fn stress(plan: &mut Plan) {
    plan.test_alone(
        "stress/efa/all_to_all_of_32_guests",
        all_to_all_of_32_guests,
    );
    for profile in ["efa0", "efa1", "efa3 --set wide-ids=on"] {
        let name = &profile[..4];
        suite("ferry", name, &format!("--guests 2 --profile {profile}"))
            .group(&format!("stress/efa/kernel_verbs/{name}"))
            .files(&["guest/kernel_verbs.sh"])
            .only(|case| name != "efa0" || ["ud", "drain"].contains(&case))
            .add_to(plan);
    }
    let trapped =
        suite("ferry", "trap/stress", "--guests 2 --doorbell trap").group("stress/efa/trap");
    trapped
        .files(&["guest/programs.sh"])
        .cases("verbs/efa_hardware.c", LOAD)
        .add_to(plan);
    let c_driver = suite("efa", "programs/stress", "--guests 2").group("stress/efa/c_driver");
    c_driver.files(&["guest/programs.sh"]).add_to(plan);
    suite("efa", "trap", "--doorbell trap")
        .group("stress/efa/c_driver_trapped")
        .cases("verbs/efa_hardware.c", LOAD)
        .add_to(plan);
}
