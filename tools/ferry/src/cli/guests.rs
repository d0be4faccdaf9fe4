// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The options that say what the guests are like.

use super::{
    ClusterOptions, ModelOptions,
    values::{Variable, count, kernel, mebibytes, package, root, share, variable},
};
use clap::{
    Args, ValueEnum,
    builder::{OsStringValueParser, TypedValueParser},
};
use ferry_device::Model;
use ferry_protocol::wire::{Device, Share};
use ferry_setup::{Kernel, RootChoice, Suite};
use std::{ffi::OsString, path::PathBuf};

/// Each takes a slot of the guests' PCI bus.
const MAX_SHARES: usize = 10;
/// The device can name any other only in a hint, whose milliseconds that takes for microseconds.
const C_DRIVERS_TIMEOUTS: &str =
    "--set: with --driver efa, admin-timeout-ms takes 0 to 1500, or 30000";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Driver {
    /// Ferry's driver, in Rust
    Ferry,
    /// The kernel's driver, in C
    Efa,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Accel {
    /// KVM if the host has it and the guests start under it, and else tcg
    Auto,
    /// The host's own CPUs
    Kvm,
    /// QEMU's emulation
    Tcg,
}

#[derive(Args)]
pub(crate) struct GuestOptions {
    #[command(flatten)]
    pub(crate) cluster: ClusterOptions,
    /// The driver of an EFA [default: ferry]
    #[arg(long, ignore_case = true)]
    pub(crate) driver: Option<Driver>,
    /// CPUs for each guest
    #[arg(long, value_name = "N", default_value = "2", value_parser = count(64))]
    pub(crate) cpus: usize,
    /// Memory for each guest, such as 512M or 4G
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = mebibytes)]
    pub(crate) memory: u64,
    /// The guests' CPU, as for QEMU; 'help' lists them [default: the host's under KVM, else x86-64-v3]
    #[arg(long, value_name = "MODEL")]
    pub(crate) cpu: Option<String>,
    /// What runs the guests' CPUs
    #[arg(long, default_value = "auto", ignore_case = true)]
    pub(crate) accel: Accel,
    #[command(flatten)]
    pub(crate) kernel: KernelOptions,
    /// A directory that the guests see at the same path; they start in the first; repeatable
    #[arg(long = "share", value_name = "DIR[:ro]", value_parser = OsStringValueParser::new().try_map(share))]
    pub(crate) shares: Vec<Share>,
    /// Set a variable in the guests; KEY alone passes on this one's value, if it has one; repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<Variable>,
    /// For the benchmark's floor: a PCI device whose page all guests share.
    #[arg(long, hide = true)]
    pub(crate) shared_page: bool,
    #[command(flatten)]
    pub(crate) root: RootOptions,
    #[command(flatten)]
    pub(crate) model: ModelOptions,
}

#[derive(Args)]
pub(crate) struct KernelOptions {
    /// The guests' kernel: debian; fast or debug, which are built on first use; or a built tree
    #[arg(long, value_name = "NAME|DIR", default_value = "debian", value_parser = kernel)]
    pub(crate) kernel: Kernel,
}

#[derive(Args)]
pub(crate) struct RootOptions {
    /// Add a Debian package to the guests' files; repeatable
    #[arg(long = "package", value_name = "NAME", value_parser = package)]
    pub(crate) packages: Vec<String>,
    /// The Debian that the guests' files come from
    #[arg(long, default_value = "trixie", ignore_case = true)]
    pub(crate) suite: Suite,
    /// The guests' files instead: a directory or a tar archive, such as `docker export` gives
    #[arg(long = "root", value_name = "PATH", value_parser = root, conflicts_with_all = ["packages", "suite"])]
    pub(crate) path: Option<PathBuf>,
}

impl RootOptions {
    pub(crate) fn choice(&self) -> RootChoice<'_> {
        RootChoice {
            suite: self.suite,
            packages: &self.packages,
            path: self.path.as_deref(),
        }
    }
}

impl GuestOptions {
    /// The kernel module that drives a guest's device.
    pub(crate) fn module(&self, index: usize) -> &'static str {
        match (self.cluster.device(index), self.driver) {
            (Device::Efa, Some(Driver::Efa)) => "efa",
            (Device::Efa | Device::Roce, _) => "ferry",
            (Device::Rxe, _) => "rdma_rxe",
            (Device::Siw, _) => "siw",
        }
    }

    pub(crate) fn is_checked(&self, index: usize) -> bool {
        !self.model.checks.is_empty() && self.cluster.device(index).is_emulated()
    }

    pub(crate) fn environment(&self) -> Vec<(OsString, OsString)> {
        self.env.iter().flatten().cloned().collect()
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let shares = &self.shares;
        if shares.len() > MAX_SHARES {
            return Err(format!(
                "--share: at most {MAX_SHARES} directories can be shared"
            ));
        }
        let is_twice = |one: &&Share| shares.iter().filter(|it| it.path == one.path).count() > 1;
        if let Some(share) = shares.iter().find(is_twice) {
            return Err(format!("--share: {} is given twice", share.path.display()));
        }
        if self.driver == Some(Driver::Efa) && self.cluster.model() != Some(Model::Efa) {
            return Err("--driver efa is only for --device efa".into());
        }
        let emulated_only = [
            ("--driver", self.driver.is_some()),
            ("--doorbell", self.model.doorbell.is_some()),
            ("--profile", self.model.profile.is_some()),
            ("--set", !self.model.set.is_empty()),
            ("--fault", !self.model.fault.is_empty()),
            ("--trace", self.model.trace.is_some()),
            ("--check", !self.model.checks.is_empty()),
        ];
        match emulated_only.iter().find(|(_, given)| *given) {
            _ if self.cluster.model().is_some() => {
                let (config, _) = self.model.parse(&self.cluster)?;
                match self.driver == Some(Driver::Efa) && config.hints_admin_timeout() {
                    true => Err(C_DRIVERS_TIMEOUTS.into()),
                    false => Ok(()),
                }
            }
            Some((option, _)) => Err(format!(
                "{option} is only for --device efa and --device roce"
            )),
            None => self.cluster.check(&[]),
        }
    }
}
