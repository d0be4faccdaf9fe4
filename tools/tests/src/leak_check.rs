// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! After each case, `guest/run.sh` checks that no RDMA object or pinned page is left. This test shows
//! that the check can fail.

use crate::{
    runner::{Plan, add_tests},
    support::{Run, Steps},
};

const STEPS: Steps = Steps("leak_check.sh");

/// A clean case passes. It fails if one of the check's two sources fails or is silent, and so does a
/// case that leaks.
fn leak_check() {
    STEPS
        .in_guests("--share .", "guest_tries_the_leak_check")
        .succeed()
        .expect_exact_stdout("0\n1\n1\n1\n1\n1\n")
        .expect_stderr("cannot count")
        .expect_stderr("# status leak");
}

pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(plan, "checkers", [leak_check]);
}
