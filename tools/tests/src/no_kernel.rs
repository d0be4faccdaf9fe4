// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! No test of `make test` can build a kernel, or use one that was built earlier.

use crate::{
    ferry::{ferry, outcome},
    plan::Plan,
};

/// Names the source of every kernel that Ferry builds. `make test` names one that does not exist.
pub(crate) const SOURCE_VARIABLE: &str = "FERRY_KERNEL_SOURCE";

fn builds_are_refused() {
    assert!(
        std::env::var_os(SOURCE_VARIABLE).is_some(),
        "{SOURCE_VARIABLE} is not set"
    );
    for arguments in [
        "prepare --source",
        "prepare --kernel debug",
        "prepare --kernel fast",
    ] {
        outcome(&mut ferry(arguments))
            .expect_status(125)
            .expect_err(SOURCE_VARIABLE);
    }
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("checkers/no_kernel_is_built", builds_are_refused);
}
