// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The black-box tests of the RoCE device.

use crate::{plan::Plan, suite::Suite};

const ONE: &str = "--device roce";
const TWO: &str = "--device roce --guests 2";

/// rxe passing these shows that they ask for InfiniBand's semantics, and not just for ours.
const SEMANTICS: &[&str] = &[
    "verbs/failures.c",
    "verbs/states.c",
    "verbs/notices.c",
    "guest/ports.sh",
];

/// Other programs use the same verbs, so these are left to `make stress`.
const REPEATING_PROGRAMS: &[&str] = &[
    "qperf",
    "perftest_through_rdma_cm",
    "perftest_with_paging",
    "perftest_on_xrc",
    "nvme_with_srq",
];

pub(crate) fn quick(plan: &mut Plan) {
    Suite::new("roce/quick", TWO)
        .files(&["verbs/operations.c", "guest/roce_kernel_verbs.sh"])
        .cases("guest/roce_programs.sh", &["ibv_rc_pingpong", "rping"])
        .add_to(plan);
}

pub(crate) fn plan(plan: &mut Plan) {
    Suite::new("rxe/semantics", "--device rxe")
        .files(SEMANTICS)
        .without("link_is_cut")
        .add_to(plan);
    Suite::new("roce/trap", &format!("{TWO} --doorbell trap"))
        .files(&[
            "verbs/features.c",
            "verbs/operations.c",
            "verbs/resizing.c",
            "verbs/paging.c",
        ])
        .files(&["guest/roce_kernel_verbs.sh"])
        .cases("guest/roce_programs.sh", &["ibv_rc_pingpong", "rping"])
        .add_to(plan);
    on_link(plan, "roce", "direct", |case| {
        !REPEATING_PROGRAMS.contains(&case)
    });
}

/// Routers, and a guest's second NIC.
fn routes(name: &str, options: &str) -> Suite {
    Suite::new(name, &format!("--guests 2 --nics 2 {options}")).files(&["guest/routes.sh"])
}

/// The suites that must give the same results on both links.
fn on_link(plan: &mut Plan, start: &str, link: &str, programs: fn(&str) -> bool) {
    let suite = |name, guests| {
        Suite::new(
            &format!("{start}/{name}"),
            &format!("{guests} --link {link}"),
        )
    };
    suite("verbs", TWO)
        .files(&[
            "verbs/features.c",
            "verbs/addresses.c",
            "verbs/operations.c",
        ])
        .files(&[
            "verbs/resizing.c",
            "verbs/sharing.c",
            "verbs/windows.c",
            "verbs/paging.c",
        ])
        .files(&[
            "verbs/direct.c",
            "verbs/scale.c",
            "verbs/timestamps.c",
            "verbs/details.c",
        ])
        .cases("guest/behaviour.sh", &["posting_makes_no_system_call"])
        .add_to(plan);
    suite("semantics", ONE)
        .files(SEMANTICS)
        .files(&["verbs/agreement.c"])
        .group(&format!("{start}/kernel_verbs"))
        .cases(
            "guest/kernel_verbs.sh",
            &["ud", "errors", "chain", "packed", "drain"],
        )
        .files(&["guest/roce_kernel_verbs.sh"])
        .add_to(plan);
    suite("programs", TWO)
        .files(&["guest/stacking.sh", "guest/roce_programs.sh"])
        .only(programs)
        .add_to(plan);
    // The same boot lets requests pass reads, as --check does.
    let unfenced = format!("--device roce --link {link} --set always-fence=off");
    routes(&format!("{start}/routes"), &unfenced)
        .group(&format!("{start}/unfenced"))
        .cases(
            "verbs/failures.c",
            &["nothing_is_carried_out_behind_a_refused_read"],
        )
        .group(&format!("{start}/killed"))
        .files(&["guest/killed.sh"])
        .add_to(plan);
}

pub(crate) fn stress(plan: &mut Plan) {
    // rxe takes the program's retry count of 7 as for ever, so an unanswered request never fails.
    routes("stress/rxe/routes", "--device rxe")
        .without("router_does_not_forward")
        .without("hop_limit_runs_out")
        .add_to(plan);
    on_link(plan, "stress/packets/ferry", "packets", |_| true);
    Suite::new("stress/roce/trap", &format!("{TWO} --doorbell trap"))
        .files(SEMANTICS)
        .cases("guest/roce_programs.sh", &["nvme"])
        .add_to(plan);
    Suite::new("stress/roce", &format!("{TWO} --memory 2G --timeout 3600"))
        .environment("STRESS=1")
        .files(&["verbs/scale.c", "guest/roce_programs.sh"])
        .add_to(plan);
}
