// SPDX-License-Identifier: GPL-2.0

//! Runs Ferry's tests, on the host and in guests, from the checkout's top directory.
//!
//! `ferry-tests [--stress | --c-driver] [WORD]` runs the tests whose names contain the word.
//! `--stress` runs the long forms of the fault tests. `--c-driver` puts the kernel's C driver
//! through the fault tests; that is a comparison, and failures are to be expected.

mod command;
mod comparison;
mod ferry;
mod guests;
mod report;
mod units;
mod workbench;

use report::Report;
use std::process::ExitCode;

fn main() -> ExitCode {
    let (modes, words): (Vec<String>, Vec<String>) =
        std::env::args().skip(1).partition(|word| word.starts_with("--"));
    let mut report = Report::new(words);
    match modes.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => {
            units::cargo(&mut report);
            units::kunit(&mut report);
            command::run(&mut report);
            workbench::run(&mut report);
            guests::both_drivers(&mut report);
            comparison::run(&mut report);
            guests::faults(&mut report);
        }
        ["--stress"] => guests::stress(&mut report),
        ["--c-driver"] => guests::faults_under_c_driver(&mut report),
        _ => {
            eprintln!("usage: ferry-tests [--stress | --c-driver] [WORD...]");
            return ExitCode::from(2);
        }
    }
    report.finish()
}
