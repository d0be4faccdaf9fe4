// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The black-box tests of the RoCE device.
//!
//! A *suite* is a list of test cases, from scripts and C files in `tools/tests`, that share one
//! boot. With `--link direct` the emulated NICs hand each other messages in memory, and with
//! `--link packets` they exchange real RoCE packets. With `--doorbell trap`, each write to a
//! doorbell traps to the device, which otherwise may poll the doorbell.

use crate::{efa, runner::Plan, support::Suite};

const ONE_GUEST: &str = "--device roce";
const TWO_GUESTS: &str = "--device roce --guests 2";

/// The cases of these files, except `link_is_cut`, also run on Soft-RoCE, which shows that they ask
/// for InfiniBand's semantics and not just for Ferry's.
const SEMANTICS_FILES: &[&str] = &[
    "verbs/failures.c",
    "verbs/states.c",
    "verbs/qp_events.c",
    "guest/ports.sh",
];

/// Cases of `tools/tests/guest/roce_programs.sh` that `make test` leaves to `make stress`, since
/// its other cases use the same verbs.
const REDUNDANT_PROGRAMS: &[&str] = &[
    "qperf",
    "perftest_through_rdma_cm",
    "perftest_with_paging",
    "perftest_on_xrc",
    "nvme_with_srq",
];

/// Adds this file's tests of `make quick` to `plan`, the runner's list of tests.
pub(crate) fn quick(plan: &mut Plan) {
    Suite::new("roce/quick", TWO_GUESTS)
        .files(&["verbs/operations.c", "guest/roce_kernel_verbs.sh"])
        .cases("guest/roce_programs.sh", &["ibv_rc_pingpong", "rping"])
        .add_to(plan);
}

/// Adds this file's tests of `make test`.
pub(crate) fn plan(plan: &mut Plan) {
    Suite::new("rxe/semantics", "--device rxe")
        .files(SEMANTICS_FILES)
        // Faults can be injected only into an emulated device.
        .without("link_is_cut")
        .add_to(plan);
    Suite::new("roce/trap", &format!("{TWO_GUESTS} --doorbell trap"))
        .files(&[
            "verbs/features.c",
            "verbs/operations.c",
            "verbs/resizing.c",
            "verbs/paging.c",
            "guest/roce_kernel_verbs.sh",
        ])
        .cases("guest/roce_programs.sh", &["ibv_rc_pingpong", "rping"])
        .add_to(plan);
    plan_link(plan, "roce", "direct", REDUNDANT_PROGRAMS);
}

/// The cases for routers, and for a guest's second NIC.
fn routes_suite(name: &str, options: &str) -> Suite {
    Suite::new(name, &format!("--guests 2 --nics 2 {options}")).files(&["guest/routes.sh"])
}

/// Adds the suites that must give the same results with each value of `--link`. Their names start
/// with `group`. `programs_left_out` are cases of `tools/tests/guest/roce_programs.sh`.
fn plan_link(plan: &mut Plan, group: &str, link: &str, programs_left_out: &[&str]) {
    let suite = |name, guests| {
        Suite::new(
            &format!("{group}/{name}"),
            &format!("{guests} --link {link}"),
        )
    };
    suite("verbs", TWO_GUESTS)
        .files(&[
            "verbs/features.c",
            "verbs/addresses.c",
            "verbs/operations.c",
            "verbs/resizing.c",
            "verbs/sharing.c",
            "verbs/windows.c",
            "verbs/paging.c",
            "verbs/direct.c",
            "verbs/scale.c",
            "verbs/timestamps.c",
            "verbs/roce_queries.c",
        ])
        .cases("guest/behaviour.sh", &["posting_makes_no_system_call"])
        .add_to(plan);
    suite("semantics", ONE_GUEST)
        .files(SEMANTICS_FILES)
        .files(&["verbs/mismatches.c"])
        .group(&format!("{group}/kernel_verbs"))
        .cases("guest/kernel_verbs.sh", efa::LOOPBACK_KERNEL_VERBS)
        .files(&["guest/roce_kernel_verbs.sh"])
        .add_to(plan);
    suite("programs", TWO_GUESTS)
        .files(&["guest/stacking.sh", "guest/roce_programs.sh"])
        .only(|case| !programs_left_out.contains(&case))
        .add_to(plan);
    // With always-fence=off a WR may overtake an earlier RDMA read, as it may under the checker
    // (`ferry run --check`). Only the `unfenced` group needs that setting, and it shares a boot
    // with `routes` and `killed` to save time.
    let unfenced = format!("--device roce --link {link} --set always-fence=off");
    routes_suite(&format!("{group}/routes"), &unfenced)
        .group(&format!("{group}/unfenced"))
        .cases(
            "verbs/failures.c",
            &["nothing_is_carried_out_behind_a_refused_read"],
        )
        .group(&format!("{group}/killed"))
        .files(&["guest/killed.sh"])
        .add_to(plan);
}

/// Adds this file's tests of `make stress PART=roce`.
pub(crate) fn stress(plan: &mut Plan) {
    // rxe takes the program's retry_cnt of 7 as infinite, so an unanswered WR never fails. The two
    // cases that wait for such a failure are left out.
    routes_suite("stress/rxe/routes", "--device rxe")
        .without("router_does_not_forward")
        .without("hop_limit_runs_out")
        .add_to(plan);
    plan_link(plan, "stress/packets/ferry", "packets", &[]);
    Suite::new("stress/roce/trap", &format!("{TWO_GUESTS} --doorbell trap"))
        .files(SEMANTICS_FILES)
        .cases("guest/roce_programs.sh", &["nvme"])
        .add_to(plan);
    Suite::new(
        "stress/roce",
        &format!("{TWO_GUESTS} --memory 2G --timeout 3600"),
    )
    .environment("STRESS=1")
    .files(&["verbs/scale.c", "guest/roce_programs.sh"])
    .add_to(plan);
}
