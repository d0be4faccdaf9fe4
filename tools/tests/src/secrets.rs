// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The host's settings for the network reach apt and cargo in the toolchain. Their passwords are
//! not left in Ferry's files, and other users cannot read them from a command line.
//!
//! The *toolchain* is the Debian root file system in which Ferry keeps its compilers and QEMU.

use crate::{
    runner::{Plan, add_tests},
    support::Steps,
};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("secrets.sh");

/// A proxy's or a mirror's password is not on the sandbox's command line, nor in apt's files in the
/// toolchain or the guests' root file system, and `ferry toolchain --offline` does not get the
/// password.
fn passwords() {
    STEPS.run("look_for_the_password");
}

/// Of the host's cargo configuration, only what says where to fetch from reaches the toolchain.
fn cargo_configuration() {
    let outcome = STEPS.run("print_cargo_configuration_of_the_toolchain");
    let expected = [
        "net.offline = true",
        "  [source.crates-io]",
        r#"replace-with = "own""#,
        "[registries.own]",
        r#"index = "sparse+https://127.0.0.1:9/""#,
    ];
    assert_eq!(outcome.stdout_lines(), expected);
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(plan, "make", [passwords, cargo_configuration]);
}
