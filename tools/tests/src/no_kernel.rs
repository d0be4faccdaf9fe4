// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Checks that no test of `make test` can build a kernel, or use one that was built earlier. That
//! rule keeps `make test` quick on a host where Ferry has built nothing yet.

use crate::{
    runner::{Plan, add_tests},
    support::{Run, exit, ferry},
};
use std::env;

/// The environment variable that names the source of every kernel that Ferry builds. `make test`
/// sets it to a path that does not exist, so that asking for such a kernel fails.
pub(crate) const SOURCE_VARIABLE: &str = "FERRY_KERNEL_SOURCE";

fn no_kernel_is_built() {
    assert!(
        env::var_os(SOURCE_VARIABLE).is_some(),
        "{SOURCE_VARIABLE} is not set"
    );
    for arguments in [
        "prepare --source",
        "prepare --kernel debug",
        "prepare --kernel fast",
    ] {
        ferry(arguments)
            .outcome()
            .expect_status(exit::FAILED)
            .expect_stderr(SOURCE_VARIABLE);
    }
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(plan, "checkers", [no_kernel_is_built]);
}
