// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The exit statuses of the `ferry` command that tests expect.

/// The command line is wrong, and nothing has booted.
pub(crate) const USAGE: i32 = 2;
/// `--check` has found a mistake in a program's use of verbs, and nothing else has failed.
pub(crate) const FINDINGS: i32 = 123;
/// The time that `--timeout` allows has passed.
pub(crate) const TIMED_OUT: i32 = 124;
/// Ferry itself has failed, or a guest's kernel or device has reported a fault.
pub(crate) const FAILED: i32 = 125;
/// The program that Ferry was to run does not exist.
pub(crate) const NOT_FOUND: i32 = 127;
/// A guest has powered off or rebooted while its command was running.
pub(crate) const WENT_DOWN: i32 = 255;
