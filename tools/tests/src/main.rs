// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry-tests` runs Ferry's tests, on the host and in guests. The Makefile starts it in the
//! checkout's top directory, with an option that names the make target, or with none for
//! `make test`.
//!
//! - [`targets`] lists the tests of each make target.
//! - [`runner`] selects tests by name, runs them and counts the results.
//! - [`support`] has what tests use to start `ferry` and to check what it did.
//! - Every other module has tests. Their longer shell code is in `tools/tests/steps`, and the cases
//!   that share a boot of the guests are in `tools/tests/guest` and `tools/tests/verbs`.

mod builds;
mod bundle;
mod capture;
mod check;
mod clients;
mod cluster;
mod command;
mod comparison;
mod conda;
mod confinement;
mod efa;
mod faults;
mod hostile;
mod hosts;
mod install;
mod isolation;
mod kernels;
mod kvm;
mod leak_check;
mod make;
mod mirrors;
mod no_kernel;
mod packages;
mod packets;
mod pyverbs;
mod recipes;
mod robustness;
mod roce;
mod roots;
mod runner;
mod scripting;
mod secrets;
mod shares;
mod support;
mod targets;
mod units;

use clap::{Args, Parser};
use runner::{Filter, Plan, Runner};
use std::process::ExitCode;
use targets::TestSet;

const EXIT_USAGE: u8 = 2;

/// Runs Ferry's tests. With no option, it runs those of `make test`.
#[derive(Parser)]
#[command(name = "ferry-tests")]
struct CommandLine {
    #[command(flatten)]
    target: Target,
    /// Print the tests' names, and run nothing
    #[arg(long)]
    list: bool,
    /// Leave out the tests whose names contain WORD
    #[arg(long, value_name = "WORD")]
    skip: Vec<String>,
    /// Run only the tests whose names contain one of these
    #[arg(value_name = "WORD")]
    words: Vec<String>,
}

// The make target whose tests are run. A doc comment here would replace the program's help text.
#[derive(Args)]
#[group(multiple = false)]
struct Target {
    /// The tests of `make quick`
    #[arg(long)]
    quick: bool,
    /// The tests of `make test-debug`
    #[arg(long)]
    debug: bool,
    /// The tests of `make stress`, or of one of its parts
    #[arg(long, value_name = "PART", require_equals = true)]
    stress: Option<Option<String>>,
    /// The tests of `make compare-faults`
    #[arg(long)]
    c_driver: bool,
    /// The tests of `make test-arm64`
    #[arg(long)]
    arm64: bool,
    /// The tests of `make test-cfi`
    #[arg(long)]
    cfi: bool,
    /// The tests of `make test-patches`
    #[arg(long)]
    patches: bool,
}

impl Target {
    /// The sets of tests that the target runs, one after another.
    fn sets(&self) -> Result<Vec<TestSet>, String> {
        let set = match self {
            Self {
                stress: Some(None), ..
            } => return Ok(targets::STRESS.to_vec()),
            Self {
                stress: Some(Some(part)),
                ..
            } => targets::stress_part(part)?,
            Self { quick: true, .. } => targets::QUICK,
            Self { debug: true, .. } => targets::DEBUG,
            Self { c_driver: true, .. } => targets::C_DRIVER,
            Self { arm64: true, .. } => targets::ARM64,
            Self { cfi: true, .. } => targets::CFI,
            Self { patches: true, .. } => targets::PATCHES,
            _ => targets::TEST,
        };
        Ok(vec![set])
    }
}

fn run(command_line: &CommandLine) -> Result<ExitCode, String> {
    let sets = command_line.target.sets()?;
    let filter = Filter::new(&command_line.words, &command_line.skip);
    let mut runner = Runner::default();
    for set in &sets {
        let mut plan = Plan::new(filter.clone());
        for add_tests in set.groups {
            add_tests(&mut plan);
        }
        if command_line.list {
            runner::list(plan);
            continue;
        }
        if sets.len() > 1 && !plan.is_empty() {
            println!("part {}", set.name);
        }
        runner.run(set.name, plan);
    }
    if command_line.list {
        return Ok(ExitCode::SUCCESS);
    }
    if !runner.has_found_tests() {
        return Err(format!(
            "no test here has '{}' in its name; \
            make test, make test-debug and make stress each have their own",
            command_line.words.join("' or '")
        ));
    }
    Ok(runner.finish())
}

fn main() -> ExitCode {
    match run(&CommandLine::parse()) {
        Ok(status) => status,
        Err(message) => {
            eprintln!("ferry-tests: {message}");
            ExitCode::from(EXIT_USAGE)
        }
    }
}
