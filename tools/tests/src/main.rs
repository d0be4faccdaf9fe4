// SPDX-License-Identifier: GPL-2.0

//! Runs Ferry's tests, on the host and in guests, from the checkout's top directory.
//!
//! `ferry-tests [MODE] [WORD]` runs the tests whose names contain the word.
//! `--quick` runs a few that need no debug kernel. `--stress` runs the long ones.
//! `--c-driver` puts the kernel's C driver through the fault tests; that is a comparison, and
//! failures are to be expected. `--arm64`, `--cfi` and `--patches` build kernels of their own.

mod builds;
mod bystander;
mod capture;
mod check;
mod clients;
mod cluster;
mod command;
mod comparison;
mod conda;
mod controls;
mod disturbed;
mod durations;
mod efa;
mod faults;
mod ferry;
mod hostile;
mod install;
mod kernels;
mod leak_check;
mod packages;
mod packets;
mod plan;
mod pyverbs;
mod report;
mod roce;
mod roots;
mod secrets;
mod shares;
mod suite;
mod units;
mod workbench;

use plan::Plan;
use std::process::ExitCode;

fn main() -> ExitCode {
    let (modes, words): (Vec<String>, Vec<String>) =
        std::env::args().skip(1).partition(|word| word.starts_with("--"));
    let mut plan = Plan::new(words);
    match modes.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => {
            units::plan_host(&mut plan);
            units::plan_kunit(&mut plan);
            faults::plan(&mut plan);
            hostile::plan(&mut plan);
            kernels::plan(&mut plan);
            packages::plan(&mut plan);
            roots::plan(&mut plan);
            command::plan(&mut plan);
            shares::plan(&mut plan);
            secrets::plan(&mut plan);
            leak_check::plan(&mut plan);
            disturbed::plan(&mut plan);
            controls::plan(&mut plan);
            cluster::plan(&mut plan);
            check::plan(&mut plan);
            clients::plan(&mut plan);
            workbench::plan(&mut plan);
            install::plan(&mut plan);
            efa::plan(&mut plan);
            conda::plan(&mut plan);
            roce::plan(&mut plan);
            packets::plan(&mut plan);
            capture::plan(&mut plan);
            comparison::plan(&mut plan);
            bystander::plan(&mut plan);
            pyverbs::plan(&mut plan);
        }
        ["--quick"] => {
            units::plan_host(&mut plan);
            command::quick(&mut plan);
            efa::quick(&mut plan);
            roce::quick(&mut plan);
        }
        ["--stress"] => {
            efa::stress(&mut plan);
            conda::stress(&mut plan);
            roce::stress(&mut plan);
            packets::stress(&mut plan);
            faults::stress(&mut plan);
            bystander::stress(&mut plan);
            comparison::stress(&mut plan);
            pyverbs::stress(&mut plan);
            kernels::stress(&mut plan);
            packages::stress(&mut plan);
            disturbed::stress(&mut plan);
            controls::stress(&mut plan);
            check::stress(&mut plan);
            clients::stress(&mut plan);
            roots::stress(&mut plan);
            install::stress(&mut plan);
        }
        ["--arm64"] => builds::arm64(&mut plan),
        ["--cfi"] => builds::cfi(&mut plan),
        ["--patches"] => builds::patches(&mut plan),
        ["--c-driver"] => faults::under_c_driver(&mut plan),
        _ => {
            let modes = "--quick | --stress | --c-driver | --arm64 | --cfi | --patches";
            eprintln!("usage: ferry-tests [{modes}] [WORD...]");
            return ExitCode::from(2);
        }
    }
    plan.run()
}
