// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs Ferry's tests, on the host and in guests, from the checkout's top directory.
//!
//! `ferry-tests [MODE] [WORD...]` runs the mode's tests whose names contain one of the words.
//! Each mode has a target in the Makefile.

mod builds;
mod bundle;
mod bystander;
mod capture;
mod check;
mod clients;
mod cluster;
mod command;
mod comparison;
mod conda;
mod confinement;
mod controls;
mod disturbed;
mod durations;
mod efa;
mod faults;
mod ferry;
mod hostile;
mod hosts;
mod install;
mod kernels;
mod kvm;
mod leak_check;
mod mirrors;
mod no_kernel;
mod packages;
mod packets;
mod plan;
mod pyverbs;
mod recipes;
mod refusal;
mod report;
mod roce;
mod roots;
mod secrets;
mod shares;
mod suite;
mod units;
mod workbench;

use plan::Plan;
use report::Tally;
use std::process::ExitCode;

/// A set of tests that run side by side: its name, and the functions that add them to a plan.
type Set = (&'static str, &'static [fn(&mut Plan)]);

/// `make test`, which must stay within 15 minutes on 2 cores, and can build no kernel.
const TEST: Set = (
    "test",
    &[
        units::plan_host,
        no_kernel::plan,
        kernels::plan,
        mirrors::plan,
        packages::plan,
        roots::plan,
        command::plan,
        shares::plan,
        confinement::plan,
        kvm::plan,
        secrets::plan,
        leak_check::plan,
        disturbed::plan,
        controls::plan,
        cluster::plan,
        check::plan,
        clients::plan,
        workbench::plan,
        install::plan,
        bundle::plan,
        recipes::plan,
        hosts::plan,
        efa::plan,
        conda::plan,
        roce::plan,
        packets::plan,
        capture::plan,
        comparison::plan,
        bystander::plan,
        pyverbs::plan,
    ],
);

/// `make quick`, which can build no kernel either.
const QUICK: Set = (
    "quick",
    &[units::plan_host, command::quick, efa::quick, roce::quick],
);

/// `make test-debug`: the fault tests, and all else that needs the debug kernel.
const DEBUG: Set = (
    "debug",
    &[
        units::plan_kunit,
        faults::plan,
        hostile::plan,
        bystander::debug,
        kernels::debug,
    ],
);

/// The parts of `make stress`. Each must stay under 30 minutes on 2 cores, and has a row in
/// Documentation/internals/development.rst.
const STRESS: &[Set] = &[
    ("efa", &[efa::stress, comparison::stress]),
    ("roce", &[roce::stress, packets::stress]),
    ("libraries", &[conda::stress, pyverbs::stress]),
    ("check", &[check::stress]),
    ("check-cost", &[check::stress_slowdown]),
    ("clients", &[clients::stress]),
    ("cfi-nfs", &[clients::stress_cfi_nfs]),
    ("cfi-others", &[clients::stress_cfi_others]),
    ("faults-efa", &[faults::stress_efa]),
    ("faults-roce", &[faults::stress_roce]),
    ("faults-roce-only", &[faults::stress_roce_only]),
    ("soak", &[faults::stress_soak]),
    ("kills", &[faults::stress_kills]),
    ("bystander", &[bystander::stress]),
    ("boots", &[kernels::stress]),
    ("boot-time", &[kernels::stress_boot_time]),
    ("command", &[disturbed::stress, controls::stress]),
    ("roots", &[roots::stress]),
    (
        "install",
        &[install::stress, packages::stress, recipes::stress],
    ),
    ("hosts", &[hosts::stress]),
    ("snapshot", &[mirrors::stress]),
    ("kvm", &[kvm::stress]),
    ("dkms", &[packages::dkms]),
];

const USAGE: &str = "usage: ferry-tests \
    [--quick | --debug | --stress[=PART] | --c-driver | --arm64 | --cfi | --patches] [WORD...]";

fn stress_part(name: &str) -> Result<Set, String> {
    let found = STRESS.iter().find(|(part, _)| *part == name);
    found.copied().ok_or_else(|| {
        let parts = Vec::from_iter(STRESS.iter().map(|(part, _)| *part));
        format!(
            "ferry-tests: there is no part '{name}'; the parts are {}",
            parts.join(", ")
        )
    })
}

/// The sets that a mode runs in turn.
fn sets_of(mode: Option<&str>) -> Result<Vec<Set>, String> {
    let set: Set = match mode {
        None => TEST,
        Some("--quick") => QUICK,
        Some("--debug") => DEBUG,
        Some("--stress") => return Ok(STRESS.to_vec()),
        // This is a comparison, in which failures are to be expected.
        Some("--c-driver") => ("c-driver", &[faults::under_c_driver]),
        Some("--arm64") => ("arm64", &[builds::arm64]),
        Some("--cfi") => ("cfi", &[builds::cfi]),
        Some("--patches") => ("patches", &[builds::patches]),
        Some(other) => stress_part(other.strip_prefix("--stress=").ok_or(USAGE)?)?,
    };
    Ok(vec![set])
}

fn run() -> Result<ExitCode, String> {
    let (modes, words): (Vec<String>, Vec<String>) = std::env::args()
        .skip(1)
        .partition(|word| word.starts_with("--"));
    if modes.len() > 1 {
        return Err(USAGE.into());
    }
    let sets = sets_of(modes.first().map(String::as_str))?;
    let tally = Tally::new();
    let mut has_tests = false;
    for (name, planners) in &sets {
        let mut plan = Plan::new(words.clone());
        for add_tests in *planners {
            add_tests(&mut plan);
        }
        if plan.is_empty() {
            continue;
        }
        has_tests = true;
        if sets.len() > 1 {
            tally.announce(name);
        }
        plan.run(name, &tally);
    }
    if !has_tests {
        return Err(format!(
            "ferry-tests: no test here has '{}' in its name; \
            make test, make test-debug and make stress each have their own",
            words.join("' or '")
        ));
    }
    Ok(tally.finish())
}

fn main() -> ExitCode {
    run().unwrap_or_else(|line| {
        eprintln!("{line}");
        ExitCode::from(2)
    })
}
