// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The virtual machine that every guest of a run gets: its kernel, disks, shares and settings.
//!
//! [`qemu`](super::qemu) turns a [`Machine`] into a command line. The methods here name a guest by
//! its *index*, which counts the guests of this run from 0. The *number* in the guest's name is its
//! index plus `--first-guest`.
//!
//! A *share* is a directory of the host that `--share` mounts in the guests. The *agent* is Ferry's
//! process in each guest, which sets the guest up and runs commands in it.

use super::{disks::Disks, initramfs, join_key, kernel_arguments};
use crate::{
    cli::GuestOptions,
    cpu::Accelerator,
    share::{Access, Export},
};
use anyhow::{Result, ensure};
use ferry_device::Model;
use ferry_protocol::wire::{self, Boot, Device, LibibverbsDirs};
use ferry_setup::{GuestFiles, GuestRoot, HostTools, Setup, boot::BootKernel};
use rustix::process::{Resource, getrlimit};
use std::{
    fs::File,
    path::{Path, PathBuf},
};

/// The files that a run needs from Ferry's installation or its cache directory, and the run's
/// secret for `ferry-rsh`, the command that runs a program in another guest.
pub(super) struct Artifacts {
    /// QEMU and virtiofsd.
    pub(super) tools: HostTools,
    pub(super) kernel: BootKernel,
    /// The root file system, and the libibverbs provider `libferry` that goes with it.
    files: GuestFiles,
    /// The secret with which the guests sign `ferry-rsh` requests.
    join_key: String,
    /// Holds a lock that keeps `ferry cache clean` from deleting `tools`, `kernel` and `files`.
    _setup: Setup,
}

impl Artifacts {
    /// Finds the artifacts, and builds those that are missing or out of date.
    pub(super) fn prepare(options: &GuestOptions) -> Result<Self> {
        let cluster = &options.cluster;
        let join_key = join_key::choose(cluster)?;
        let setup = Setup::locate()?;
        // Only the emulated RoCE device needs `libferry`. An EFA uses rdma-core's own provider.
        let needs_provider = cluster.model() == Some(Model::Roce);
        let files = GuestFiles::prepare(&setup, &options.root.choice(), needs_provider)?;

        // At most one driver has to be built. Guests can have different devices only with a list
        // such as `--device roce,rxe`, and rxe comes with the kernel. If no device is emulated, all
        // guests have the same driver as the guest at index 0.
        let first_emulated = cluster.devices.iter().position(|kind| kind.is_emulated());
        let driver = options.driver_module(first_emulated.unwrap_or(0));
        let kernel = BootKernel::prepare(&setup, &options.kernel.kernel, driver)?;
        if !kernel.config.is_on("VIRTIO_FS") {
            ensure!(
                matches!(files.root, GuestRoot::Image(_)),
                "a directory as --root needs a kernel with CONFIG_VIRTIO_FS"
            );
            ensure!(
                options.shares.is_empty(),
                "--share needs a kernel with CONFIG_VIRTIO_FS"
            );
        }
        Ok(Self {
            tools: setup.host_tools()?,
            kernel,
            files,
            join_key,
            _setup: setup,
        })
    }
}

/// A directory that the guests get over virtiofs.
pub(super) struct TaggedExport {
    /// The name by which a guest mounts the directory.
    pub(super) tag: String,
    pub(super) export: Export,
}

/// Lists the shares, and then the root file system if that is a directory.
fn exports(options: &GuestOptions, root: &GuestRoot) -> Vec<TaggedExport> {
    let mut exports = Vec::new();
    for (index, share) in options.shares.iter().enumerate() {
        exports.push(TaggedExport {
            tag: wire::share_tag(index),
            export: share.into(),
        });
    }
    if let GuestRoot::Directory(path) = root {
        exports.push(TaggedExport {
            tag: wire::ROOT_TAG.into(),
            export: Export {
                path: path.clone(),
                // As a root file system: read-only, and cached by the guest.
                access: Access::Root,
            },
        });
    }
    exports
}

/// What all guests of a run have in common.
pub(super) struct Machine<'a> {
    pub(super) options: &'a GuestOptions,
    pub(super) artifacts: &'a Artifacts,
    /// The run's directory, which holds the sockets.
    pub(super) dir: &'a Path,
    /// The MTU of the guests' Ethernet.
    pub(super) mtu: usize,
    pub(super) accelerator: Accelerator,
    pub(super) initramfs: File,
    pub(super) disks: Disks,
    pub(super) exports: Vec<TaggedExport>,
    pub(super) kernel_command_line: String,
}

impl<'a> Machine<'a> {
    pub(super) fn new(
        options: &'a GuestOptions,
        artifacts: &'a Artifacts,
        dir: &'a Path,
        mtu: usize,
        accelerator: Accelerator,
    ) -> Result<Self> {
        let Artifacts { kernel, files, .. } = artifacts;
        let initramfs = initramfs::build(&kernel.boot_modules(), files.provider.as_deref())?;
        let disks = Disks::new(kernel, &files.root);
        let exports = exports(options, &files.root);

        let mut arguments = kernel_arguments::common();
        if accelerator == Accelerator::Tcg {
            arguments.extend(kernel_arguments::for_tcg(&kernel.config, exports.len()));
        }
        arguments.extend(disks.kernel_arguments());

        Ok(Self {
            options,
            artifacts,
            dir,
            mtu,
            accelerator,
            initramfs,
            disks,
            exports,
            kernel_command_line: arguments.join(" "),
        })
    }

    /// Returns the same machine with emulated CPUs.
    pub(super) fn with_tcg(&self) -> Result<Self> {
        let accelerator = Accelerator::Tcg;
        Self::new(
            self.options,
            self.artifacts,
            self.dir,
            self.mtu,
            accelerator,
        )
    }

    /// Returns the socket behind the virtio port of a guest's agent.
    pub(super) fn agent_socket(&self, guest: usize) -> PathBuf {
        self.dir.join(format!("agent{guest}"))
    }

    /// Returns the socket of the virtiofsd that serves `self.exports[export]` to a guest.
    pub(super) fn virtiofs_socket(&self, guest: usize, export: usize) -> PathBuf {
        self.dir.join(format!("share{guest}-{export}"))
    }

    /// Returns the socket of QMP, the monitor of a guest's QEMU.
    pub(super) fn qmp_socket(&self, guest: usize) -> PathBuf {
        self.dir.join(format!("monitor{guest}"))
    }

    /// Takes pairs of a module's name and its Kconfig symbol, and returns the names whose symbol is
    /// `m`.
    fn built_as_modules(&self, candidates: &[(&str, &str)]) -> Vec<String> {
        let config = &self.artifacts.kernel.config;
        candidates
            .iter()
            .filter(|(_name, symbol)| config.is_module(symbol))
            .map(|&(name, _symbol)| name.into())
            .collect()
    }

    /// Returns the modules for the virtual machine itself. On a stock system, udev would load them.
    fn machine_modules(&self) -> Vec<String> {
        let candidates = [("virtio_net", "VIRTIO_NET"), ("configfs", "CONFIGFS_FS")];
        let mut modules = self.built_as_modules(&candidates);
        // `tools/retranslate/ferry_retranslate.c` explains why several emulated CPUs need this
        // module.
        if self.accelerator == Accelerator::Tcg && self.options.cpus > 1 {
            modules.push("ferry_retranslate".into());
        }
        modules
    }

    /// Returns the modules that give programs access to the RDMA core.
    fn rdma_modules(&self) -> Vec<String> {
        let mut candidates = vec![("ib_uverbs", "INFINIBAND_USER_ACCESS")];
        // An EFA has neither MADs nor the RDMA CM. `--device` cannot mix an EFA with other devices,
        // so the guest at index 0 stands for all.
        let is_efa = self.options.cluster.device(0) == Device::Efa;
        if !is_efa && self.artifacts.kernel.config.is_on("INFINIBAND_ADDR_TRANS") {
            candidates.push(("ib_umad", "INFINIBAND_USER_MAD"));
            candidates.push(("rdma_ucm", "INFINIBAND_USER_ACCESS"));
        }
        self.built_as_modules(&candidates)
    }

    /// Returns the settings that a guest's agent needs to set the guest up.
    pub(super) fn boot_settings(&self, guest: usize) -> Boot {
        let options = self.options;
        let cluster = &options.cluster;
        let files = &self.artifacts.files;
        // The directories of libibverbs and of its `*.driver` files, in the root file system.
        let [library, config] = files.libibverbs.clone();
        Boot {
            rank: cluster.guest_number(guest),
            total_guests: cluster.total_guests(),
            mtu: self.mtu,
            device: cluster.device(guest),
            nics: cluster.nics,
            interfaces: cluster.interfaces(),
            machine_modules: self.machine_modules(),
            rdma_modules: self.rdma_modules(),
            driver_module: options.driver_module(guest).into(),
            shares: options.shares.clone(),
            environment: options.environment(),
            root_max_open_files: match files.root {
                // virtiofsd inherits this process's limit.
                GuestRoot::Directory(_) => getrlimit(Resource::Nofile).maximum,
                GuestRoot::Image(_) => None,
            },
            has_kvm: self.accelerator == Accelerator::Kvm,
            is_checked: options.is_checked(guest),
            libibverbs: LibibverbsDirs { library, config },
            join_key: self.artifacts.join_key.clone(),
        }
    }
}
