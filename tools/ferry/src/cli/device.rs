// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The options of `ferry device` and `ferry ctl`, which serve and control the emulated devices.

use super::{
    cluster::ClusterOptions,
    model::{ModelOptions, exit_if_help_requested},
};
use clap::{Args, Subcommand};
use ferry_device::Fault;
use std::path::PathBuf;

#[derive(Args)]
pub(crate) struct DeviceOptions {
    #[command(flatten)]
    pub(crate) cluster: ClusterOptions,
    #[command(flatten)]
    pub(crate) model: ModelOptions,
    /// Serve the `ferry run` that owns this directory, until standard input ends
    #[arg(long, hide = true)]
    pub(crate) run_dir: Option<PathBuf>,
    /// A kind of check that the `ferry run` was given with --check
    #[arg(long = "run-check", hide = true, requires = "run_dir")]
    checks: Vec<String>,
}

impl DeviceOptions {
    /// Parses the checks, and rejects options that contradict each other.
    pub(super) fn validate(&mut self) -> Result<(), String> {
        self.model.set_checks(&self.checks)?;
        self.model.resolve(&self.cluster)?;
        Ok(())
    }
}

#[derive(Args)]
pub(crate) struct CtlOptions {
    /// The device's control socket; needed only if several devices are running
    #[arg(long, value_name = "PATH", global = true)]
    pub(crate) socket: Option<PathBuf>,
    #[command(subcommand)]
    pub(crate) action: CtlAction,
}

impl CtlOptions {
    /// Answers `ferry ctl fault help`, which needs no running device.
    pub(super) fn exit_if_help_requested(&self) {
        if let CtlAction::Fault { specs } = &self.action {
            exit_if_help_requested(specs, Fault::help);
        }
    }
}

#[derive(Subcommand)]
pub(crate) enum CtlAction {
    /// Print counters as 'guestN NAME VALUE'
    Counters {
        /// Print only the counters of guest N
        #[arg(long, value_name = "N")]
        guest: Option<usize>,
        /// The counters to print [default: all]
        names: Vec<String>,
    },
    /// Print live QPs, CQs, MRs and other objects as 'guestN KIND ID KEY=VALUE...'
    Objects {
        /// Print only the objects of guest N
        #[arg(long, value_name = "N")]
        guest: Option<usize>,
        /// Print only the number of objects of each kind, as 'guestN KIND COUNT'
        #[arg(long)]
        count: bool,
    },
    /// Inject faults; 'help' lists them
    Fault {
        /// A fault, as KIND[,KEY=VALUE...]
        #[arg(value_name = "SPEC", required = true)]
        specs: Vec<String>,
    },
    /// Kill the emulated devices while their guests keep running
    Kill,
}
