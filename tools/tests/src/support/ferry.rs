// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Builds the command lines of `build/ferry`.

use super::{
    join,
    outcome::{Outcome, Run},
};
use std::{
    env,
    process::{Command, Stdio},
    thread,
};

/// The `--timeout` of a `ferry run`. It is far beyond what a test needs, so that only a hang
/// reaches it.
const TIMEOUT_SECONDS: &str = "900";

/// `ferry` with `arguments`, which are split at white space. Its standard input is empty.
pub(crate) fn ferry(arguments: &str) -> Command {
    let mut command = Command::new("build/ferry");
    command.args(arguments.split_whitespace());
    command.stdin(Stdio::null());
    command
}

/// `ferry run OPTIONS --`, to which the caller adds the guests' command.
///
/// Unless `options` set them, the run gets a timeout, and the `--doorbell` that the environment
/// variable `DOORBELL` names. `--doorbell` says whether a write to a doorbell traps to the emulated
/// device, or the device polls.
pub(crate) fn ferry_run(options: &str) -> Command {
    let mut command = ferry("run");
    if !options.contains("--timeout") {
        command.args(["--timeout", TIMEOUT_SECONDS]);
    }
    // Soft-RoCE and Soft-iWARP have no doorbells, so their runs get no `--doorbell`.
    let is_software_device = options
        .split(' ')
        .any(|word| word == "rxe" || word == "siw");
    if let Ok(mode) = env::var("DOORBELL") {
        if !is_software_device && !options.contains("--doorbell") {
            command.args(["--doorbell", &mode]);
        }
    }
    command.args(options.split_whitespace());
    command.arg("--");
    command
}

/// Boots guests with `options`, and has bash run a short command line in each.
pub(crate) fn in_guests(options: &str, command_line: &str) -> Outcome {
    ferry_run(options)
        .args(["bash", "-c", command_line])
        .outcome()
}

/// A value for each of the two drivers of EFA.
pub(crate) struct PerDriver<T> {
    /// Under `ferry.ko`.
    pub(crate) ferry: T,
    /// Under the kernel's C driver.
    pub(crate) efa: T,
}

/// Calls `test` with each value of `--driver`, on two threads at once.
pub(crate) fn under_both_drivers<T: Send>(test: impl Fn(&str) -> T + Sync) -> PerDriver<T> {
    thread::scope(|scope| {
        let ferry = scope.spawn(|| test("ferry"));
        let efa = scope.spawn(|| test("efa"));
        PerDriver {
            ferry: join(ferry),
            efa: join(efa),
        }
    })
}
