// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The leak check that follows each case in a guest can fail.

use crate::{ferry::script, plan::Plan};

const ATTEMPTS: &str = r#"
    attempt() { PATIENCE=$2 tools/tests/guest/run.sh tools/tests/guest/leaks.sh:$1 >&2; echo $?; }
    attempt leaves_nothing 60
    # Each command that the check relies on fails in turn, and then says nothing.
    mkdir /tmp/bin
    for name in rdma ferry; do
        for replacement in false true; do
            ln -s /usr/bin/$replacement /tmp/bin/$name
            PATH=/tmp/bin:$PATH attempt leaves_nothing 1
            rm /tmp/bin/$name
        done
    done
    attempt leaves_objects 10
"#;

fn can_fail() {
    let result = script("--share .", ATTEMPTS).expect_status(0);
    let statuses = Vec::from_iter(result.out.lines());
    assert_eq!(statuses, ["0", "1", "1", "1", "1", "1"], "{result}");
    result
        .expect_err("cannot count")
        .expect_err("# status leak");
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("checkers/leak_check", can_fail);
}
