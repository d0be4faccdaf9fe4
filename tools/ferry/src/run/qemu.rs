// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The machine that QEMU emulates for each guest.

use super::{disks::Disks, initramfs, kernel_arguments};
use crate::{
    cli::GuestOptions,
    confinement::Confinement,
    cpu,
    pci::{self, Options},
    share::{Access, Export},
};
use anyhow::Result;
use ferry_device::Config;
use ferry_protocol::{
    check, run_dir,
    wire::{self, Boot, Device, ToGuest},
};
use ferry_setup::{GuestFiles, GuestRoot, HostTools, Setup, boot::BootKernel};
use rustix::process::{Resource, getrlimit};
use std::{fs::File, path::Path, process::Command};

/// QEMU's HPET goes on ticking once the kernel has masked it, which wakes an idle guest's QEMU.
const MACHINE: &str = "q35,memory-backend=ram,sata=off,smbus=off,i8042=off,vmport=off,hpet=off";
/// QEMU's own seccomp filter, which keeps it from starting programs, among other things.
const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
/// A device that polls has to get a core from a spinning guest at once, and not after its slice.
const NICENESS: i32 = 5;

/// What the guests of a run have in common.
pub(super) struct Machine<'a> {
    pub(super) options: &'a GuestOptions,
    pub(super) parts: &'a Parts,
    pub(super) dir: &'a Path,
    mtu: usize,
    kvm: bool,
    initramfs: File,
    disks: Disks,
    /// The directories that the guests get by virtiofs, each with its tag.
    pub(super) exports: Vec<(String, Export)>,
    kernel_arguments: String,
}

/// All that has been built for a run.
pub(super) struct Parts {
    pub(super) tools: HostTools,
    pub(super) kernel: BootKernel,
    pub(super) files: GuestFiles,
    pub(super) join_key: String,
    /// Keeps the cache from being cleaned, if the parts are in it.
    pub(super) _setup: Setup,
}

fn exports(options: &GuestOptions, root: &GuestRoot) -> Vec<(String, Export)> {
    let shares = options.shares.iter().enumerate();
    let mut all = Vec::from_iter(shares.map(|(index, it)| (wire::share_tag(index), it.into())));
    if let GuestRoot::Directory(path) = root {
        all.push((
            wire::ROOT_TAG.into(),
            Export {
                path: path.clone(),
                access: Access::Root,
            },
        ));
    }
    all
}

impl<'a> Machine<'a> {
    /// `dir` is the run's.
    pub(super) fn new(
        options: &'a GuestOptions,
        parts: &'a Parts,
        dir: &'a Path,
        mtu: usize,
        kvm: bool,
    ) -> Result<Self> {
        let Parts { kernel, files, .. } = parts;
        let initramfs = initramfs::make(&kernel.boot_modules(), files.provider.as_deref())?;
        let disks = Disks::new(kernel, &files.root);
        let exports = exports(options, &files.root);
        let usual = kernel_arguments::all(&kernel.config, kvm, !exports.is_empty());
        let kernel_arguments = format!("{usual} {}", disks.kernel_arguments());
        Ok(Self {
            options,
            parts,
            dir,
            mtu,
            kvm,
            initramfs,
            disks,
            exports,
            kernel_arguments,
        })
    }

    /// Those of `modules` that the kernel has as modules. Each is a name and its setting.
    fn modular(&self, modules: &[(&str, &str)]) -> Vec<String> {
        let config = &self.parts.kernel.config;
        let modular = modules
            .iter()
            .filter(|(_, setting)| config.is_module(setting));
        modular.map(|&(name, _)| name.into()).collect()
    }

    /// The modules that udev would load for the machine, on a stock system.
    fn machine_modules(&self) -> Vec<String> {
        let mut names = self.modular(&[("virtio_net", "VIRTIO_NET"), ("configfs", "CONFIGFS_FS")]);
        if !self.kvm && self.options.cpus > 1 {
            names.push("ferry_retranslate".into());
        }
        names
    }

    /// The same for the RDMA core.
    fn rdma_modules(&self) -> Vec<String> {
        let mut modules = vec![("ib_uverbs", "INFINIBAND_USER_ACCESS")];
        // EFA has neither management datagrams nor connections.
        let is_efa = self.options.cluster.device(0) == Device::Efa;
        if !is_efa && self.parts.kernel.config.is_on("INFINIBAND_ADDR_TRANS") {
            modules.push(("ib_umad", "INFINIBAND_USER_MAD"));
            modules.push(("rdma_ucm", "INFINIBAND_USER_ACCESS"));
        }
        self.modular(&modules)
    }

    pub(super) fn without_kvm(&self) -> Result<Self> {
        Self::new(self.options, self.parts, self.dir, self.mtu, false)
    }

    /// What a guest's agent is told first.
    pub(super) fn boot_message(&self, rank: usize) -> ToGuest {
        let options = self.options;
        ToGuest::Boot(Boot {
            rank: options.cluster.number(rank),
            guests: options.cluster.total(),
            mtu: self.mtu,
            device: options.cluster.device(rank),
            modules: self.machine_modules(),
            rdma_modules: self.rdma_modules(),
            module: options.module(rank).into(),
            nics: options.cluster.nics,
            interfaces: options.cluster.interfaces(),
            shares: options.shares.clone(),
            environment: options.environment(),
            root_open_files: match self.parts.files.root {
                GuestRoot::Directory(_) => getrlimit(Resource::Nofile).maximum,
                GuestRoot::Image(_) => None,
            },
            kvm: self.kvm,
            is_checked: options.is_checked(rank),
            libibverbs: self.parts.files.libibverbs.clone().map(Into::into),
            join_key: self.parts.join_key.clone(),
        })
    }

    /// The machine itself, its console, and the ways to control QEMU.
    fn board(&self, rank: usize) -> Options {
        let options = self.options;
        let cpu = options
            .cpu
            .as_deref()
            .unwrap_or(if self.kvm { "host" } else { cpu::EMULATED });
        let server = |socket| format!("unix:{}/{socket},server=on,wait=off", self.dir.display());
        let mut board = vec![
            ("-machine", MACHINE.into()),
            ("-L", HostTools::FIRMWARE.into()),
            // This firmware goes straight to the kernel, and leaves the PCI devices to Linux.
            ("-bios", "qboot.rom".into()),
            ("-accel", if self.kvm { "kvm" } else { "tcg" }.into()),
            ("-cpu", cpu.into()),
            ("-smp", options.cpus.to_string()),
            (
                "-object",
                format!(
                    "memory-backend-memfd,id=ram,size={}M,share=on",
                    options.memory
                ),
            ),
            ("-display", "none".into()),
            ("-serial", "stdio".into()),
            (
                "-gdb",
                server(run_dir::gdb_socket(options.cluster.number(rank))),
            ),
            ("-qmp", server(monitor_socket(rank))),
        ];
        if self.parts.kernel.config.is_on("INTEL_IOMMU_DEFAULT_ON") {
            board.push(("-device", "intel-iommu,caching-mode=on,intremap=off".into()));
        }
        board
    }

    /// The kernel and the disks. QEMU gets them as open files, so their paths can be anything.
    fn images(&self, confinement: &mut Confinement) -> Result<Options> {
        let mut images = vec![
            (
                "-kernel",
                confinement.inherit_readable(&self.parts.kernel.image())?,
            ),
            ("-initrd", confinement.inherit(&self.initramfs)?),
            ("-append", self.kernel_arguments.clone()),
        ];
        for (index, image) in self.disks.images.iter().enumerate() {
            images.extend(Disks::options(index, &confinement.inherit_readable(image)?));
        }
        Ok(images)
    }

    /// The devices that are served over the run's sockets.
    fn devices(&self, rank: usize, config: Option<&Config>) -> Options {
        let options = self.options;
        let cluster = &options.cluster;
        let dir = self.dir.display();
        let mut devices = Options::new();
        for (index, (tag, _)) in self.exports.iter().enumerate() {
            let socket = share_socket(rank, index);
            devices.push(("-chardev", format!("socket,id={tag},path={dir}/{socket}")));
            // A request has a descriptor for each page, so a longer queue allows larger requests.
            let device = format!("vhost-user-fs-pci,chardev={tag},tag={tag},queue-size=1024");
            devices.push(("-device", device));
        }

        let has_ports = config.is_some_and(|config| pci::wants_ports(config, cluster.nics));
        devices.extend(pci::interfaces(cluster, rank, self.dir, self.mtu));
        devices.extend(pci::nics(
            cluster,
            rank,
            self.dir,
            has_ports,
            options.is_checked(rank),
        ));

        if options.shared_page {
            let file = format!("mem-path={dir}/page,size=4K,share=on");
            devices.push(("-object", format!("memory-backend-file,id=page,{file}")));
            devices.push(("-device", "ivshmem-plain,memdev=page".into()));
        }

        let mut ports = vec![(wire::AGENT_PORT, agent_socket(rank))];
        ports.extend(
            cluster
                .model()
                .map(|_| (wire::CONTROL_PORT, run_dir::CONTROL_SOCKET.into())),
        );
        ports.extend(
            options
                .is_checked(rank)
                .then(|| (check::PORT, run_dir::check_socket(rank))),
        );
        devices.push((
            "-device",
            format!("virtio-serial-pci,max_ports={}", ports.len() + 1),
        ));
        for (name, socket) in ports {
            devices.push(("-chardev", format!("socket,id={name},path={dir}/{socket}")));
            devices.push((
                "-device",
                format!("virtserialport,chardev={name},name={name}"),
            ));
        }
        devices
    }

    /// A guest's QEMU, confined to the files of this run. It dies with the thread that spawns it.
    pub(super) fn command(&self, rank: usize) -> Result<Command> {
        let model = &self.options.model;
        let config = model
            .parse(&self.options.cluster)
            .ok()
            .map(|(config, _)| config);
        let mut confinement = Confinement::default();
        confinement.readable.push(self.parts.tools.prefix().into());
        confinement.writable.push(self.dir.into());
        if self.kvm {
            confinement.writable.push(cpu::KVM_DEVICE.into());
        }
        if config.as_ref().is_some_and(|config| model.polls(config)) {
            confinement.niceness = NICENESS;
        }

        let mut qemu = self.parts.tools.command(HostTools::QEMU);
        qemu.args([
            "-nodefaults",
            "-no-user-config",
            "-no-reboot",
            "-sandbox",
            SANDBOX,
        ]);
        // Else the process would have the loader's name.
        qemu.args(["-name", "ferry,process=qemu-system-x86"]);
        let images = self.images(&mut confinement)?;
        for (option, value) in [
            self.board(rank),
            images,
            self.devices(rank, config.as_ref()),
        ]
        .concat()
        {
            qemu.arg(option).arg(value);
        }
        confinement.apply(&mut qemu)?;
        Ok(qemu)
    }
}

pub(super) fn agent_socket(rank: usize) -> String {
    format!("agent{rank}")
}

pub(super) fn share_socket(rank: usize, share: usize) -> String {
    format!("share{rank}-{share}")
}

pub(super) fn monitor_socket(rank: usize) -> String {
    format!("monitor{rank}")
}
