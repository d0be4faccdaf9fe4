// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The options that `ferry run` and `ferry up` share: the guests' hardware, kernel and files.

use super::{
    cluster::ClusterOptions,
    model::ModelOptions,
    values::{self, Variable},
};
use clap::{
    Args, ValueEnum,
    builder::{OsStringValueParser, TypedValueParser},
};
use ferry_device::Model;
use ferry_protocol::wire::{Device, Share};
use ferry_setup::{Kernel, RootChoice, Suite};
use std::{ffi::OsString, path::PathBuf};

const MAX_CPUS: usize = 64;
/// Each share takes a slot on the guests' PCI bus.
const MAX_SHARES: usize = 10;

/// The kernel driver for an emulated EFA.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Driver {
    /// Ferry's driver, in Rust
    Ferry,
    /// The kernel's driver, in C
    Efa,
}

/// The QEMU accelerator that the user asks for.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Accel {
    /// KVM if the host has it and the guests boot under it, and otherwise tcg
    Auto,
    /// Hardware virtualization
    Kvm,
    /// QEMU's CPU emulation
    Tcg,
}

#[derive(Args)]
pub(crate) struct GuestOptions {
    #[command(flatten)]
    pub(crate) cluster: ClusterOptions,
    /// The kernel driver for --device efa [default: ferry]
    #[arg(long, ignore_case = true)]
    pub(crate) driver: Option<Driver>,
    /// The number of CPUs in each guest
    #[arg(long, value_name = "N", default_value = "2", value_parser = values::count(MAX_CPUS))]
    pub(crate) cpus: usize,
    /// The memory of each guest, such as 512M or 4G
    #[arg(long = "memory", value_name = "SIZE", default_value = "1G")]
    #[arg(value_parser = values::mebibytes)]
    pub(crate) memory_mib: u64,
    /// QEMU's CPU model; 'help' lists them [default: host under KVM, otherwise x86-64-v3]
    #[arg(long, value_name = "MODEL")]
    pub(crate) cpu: Option<String>,
    /// QEMU's accelerator
    #[arg(long, default_value = "auto", ignore_case = true)]
    pub(crate) accel: Accel,
    #[command(flatten)]
    pub(crate) kernel: KernelOptions,
    /// Mount a host directory in the guests at the same path; the first is the working directory;
    /// repeatable
    #[arg(long = "share", value_name = "DIR[:ro]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::share))]
    pub(crate) shares: Vec<Share>,
    /// Set an environment variable in the guests; KEY alone passes on its value from the host;
    /// repeatable
    #[arg(long, value_name = "KEY=VALUE")]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::variable))]
    env: Vec<Variable>,
    /// Add a PCI device with one page that all guests share, for the benchmark's baseline latency
    #[arg(long, hide = true)]
    pub(crate) shared_page: bool,
    #[command(flatten)]
    pub(crate) root: RootOptions,
    #[command(flatten)]
    pub(crate) model: ModelOptions,
}

#[derive(Args)]
pub(crate) struct KernelOptions {
    /// The guests' kernel: debian; fast or debug, which are built on first use; or your own build
    /// tree
    #[arg(long, value_name = "NAME|DIR", default_value = "debian", value_parser = values::kernel)]
    pub(crate) kernel: Kernel,
}

#[derive(Args)]
pub(crate) struct RootOptions {
    /// Add a Debian package to the guests' root file system; repeatable
    #[arg(long = "package", value_name = "NAME", value_parser = values::package)]
    pub(crate) packages: Vec<String>,
    /// The Debian release of the guests' root file system
    #[arg(long, default_value = "trixie", ignore_case = true)]
    pub(crate) suite: Suite,
    /// Use your own root file system: a directory, or a tar archive such as `docker export` writes
    #[arg(long = "root", value_name = "PATH", value_parser = values::root)]
    #[arg(conflicts_with_all = ["packages", "suite"])]
    pub(crate) path: Option<PathBuf>,
}

impl RootOptions {
    /// Returns the options in the form that `ferry-setup` takes.
    pub(crate) fn choice(&self) -> RootChoice<'_> {
        RootChoice {
            suite: self.suite,
            packages: &self.packages,
            path: self.path.as_deref(),
        }
    }
}

impl GuestOptions {
    /// Returns the kernel module that drives the RDMA device of the guest at `index`.
    pub(crate) fn driver_module(&self, index: usize) -> &'static str {
        match self.cluster.device(index) {
            Device::Efa if self.driver == Some(Driver::Efa) => "efa",
            Device::Efa | Device::Roce => "ferry",
            Device::Rxe => "rdma_rxe",
            Device::Siw => "siw",
        }
    }

    /// Returns whether `--check` applies to the guest at `index`.
    pub(crate) fn is_checked(&self, index: usize) -> bool {
        !self.model.checks.is_empty() && self.cluster.device(index).is_emulated()
    }

    /// Returns the variables of `--env`.
    pub(crate) fn environment(&self) -> Vec<(OsString, OsString)> {
        self.env.iter().flatten().cloned().collect()
    }

    /// Rejects options that contradict each other or exceed a limit.
    pub(super) fn validate(&self) -> Result<(), String> {
        self.validate_shares()?;
        let uses_c_driver = self.driver == Some(Driver::Efa);
        if uses_c_driver && self.cluster.model() != Some(Model::Efa) {
            return Err("--driver efa is only for --device efa".into());
        }

        if self.cluster.model().is_none() {
            if let Some(option) = self.option_needing_emulation() {
                return Err(format!(
                    "{option} is only for --device efa and --device roce"
                ));
            }
            return self.cluster.validate(&[]);
        }

        let setup = self.model.resolve(&self.cluster)?;
        // The device reports an admin timeout other than 0 to 1500 ms, or 30000 ms, through EFA's
        // "hardware hints". The C driver takes those milliseconds for microseconds, and would time
        // out far too early.
        if uses_c_driver && setup.config.hints_admin_timeout() {
            return Err(
                "--set: with --driver efa, admin-timeout-ms takes 0 to 1500, or 30000".into(),
            );
        }
        Ok(())
    }

    fn validate_shares(&self) -> Result<(), String> {
        if self.shares.len() > MAX_SHARES {
            return Err(format!(
                "--share: at most {MAX_SHARES} directories can be shared"
            ));
        }
        for (index, share) in self.shares.iter().enumerate() {
            let later_shares = &self.shares[index + 1..];
            if later_shares.iter().any(|other| other.path == share.path) {
                return Err(format!("--share: {} is given twice", share.path.display()));
            }
        }
        Ok(())
    }

    /// Names the first option given that makes sense only for an emulated device.
    fn option_needing_emulation(&self) -> Option<&'static str> {
        let options = [
            ("--driver", self.driver.is_some()),
            ("--doorbell", self.model.doorbell.is_some()),
            ("--profile", self.model.profile.is_some()),
            ("--set", !self.model.set.is_empty()),
            ("--fault", !self.model.fault.is_empty()),
            ("--trace", self.model.trace.is_some()),
            ("--check", !self.model.checks.is_empty()),
        ];
        let (option, _) = options.into_iter().find(|&(_, is_given)| is_given)?;
        Some(option)
    }
}
