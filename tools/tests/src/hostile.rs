// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A driver in safe Rust must not be able to break the kernel through the `rdma` crate.
//! `tools/tests/hostile` has a driver that tries, and code that must not compile.
//!
//! The *debug kernel* is Ferry's build of Linux with KASAN, lockdep and the like.

use crate::{
    runner::{Plan, add_tests},
    support::{Outcome, Run, Steps, ferry, read, source_of},
};
use parking_lot::Mutex;

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("hostile.sh");
const SOURCE_DIR: &str = "tools/tests/hostile";

/// Builds Kbuild's `targets`, or the modules if there are none.
fn build(targets: &str) -> Outcome {
    // `hostile_driver` and `rejected_code` build in one directory, so that the `rdma` crate is
    // compiled only once. The lock makes them take turns there.
    static BUILD_DIR: Mutex<()> = Mutex::new(());
    let _guard = BUILD_DIR.lock();
    ferry(&format!(
        "module --kernel debug --output build/hostile {SOURCE_DIR} -- -s {targets}"
    ))
    .outcome()
}

/// The debug kernel reports nothing under any of the hostile driver's attempts.
fn hostile_driver() {
    build("").expect_status(0);
    STEPS
        .in_guests(
            "--kernel debug --device roce --share build/hostile",
            "guest_loads_hostile_driver",
        )
        .arg(source_of("register_mr.pl"))
        .succeed();
}

/// The compiler's errors in `rejected.rs` are exactly those that its `// error: TEXT` comments
/// name.
fn rejected_code() {
    let outcome = build("rejected.o");
    let errors: Vec<&str> = outcome
        .stderr
        .lines()
        .filter(|line| line.contains(": error"))
        .collect();
    let mut expected_count = 0;
    for (index, line) in read(format!("{SOURCE_DIR}/rejected.rs"))
        .lines()
        .enumerate()
    {
        let Some((_, text)) = line.split_once(" // error: ") else {
            continue;
        };
        let location = format!("rejected.rs:{}:", index + 1);
        let is_reported = errors
            .iter()
            .any(|error| error.contains(&location) && error.contains(text));
        assert!(is_reported, "no error {text:?} at {location} in {outcome}");
        expected_count += 1;
    }
    assert!(expected_count > 0, "rejected.rs names no error");
    assert_eq!(errors.len(), expected_count, "{outcome}");
}

/// Adds this file's tests of `make test-debug` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(plan, "faults", [hostile_driver, rejected_code]);
}
