// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! After each test case in a guest, `tools/tests/guest/run.sh` checks that no RDMA object or pinned
//! page is left. This test shows that the leak check can fail.

use crate::{
    runner::{Plan, add_tests},
    support::{Run, Steps},
};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("leak_check.sh");

/// The step prints six exit statuses. A clean case passes (0). The same case fails (1) four times:
/// `rdma` and `ferry ctl`, which count the objects, are each made to fail and then to print
/// nothing. Last, a case that leaks fails (1).
fn leak_check() {
    STEPS
        .in_guests("--share .", "guest_tries_the_leak_check")
        .succeed()
        .expect_exact_stdout("0\n1\n1\n1\n1\n1\n")
        .expect_stderr("cannot count")
        .expect_stderr("# status leak");
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(plan, "checkers", [leak_check]);
}
