// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Builds the command line of one guest's QEMU. `guest` is always the guest's index in the run,
//! counted from 0, rather than the number in its name. A [`Machine`] has what all guests of the run
//! have in common.
//!
//! The *device server* is the host process that emulates the RDMA NICs of all guests. The
//! *launcher* is the `ferry` process on the host that starts and supervises the guests.

use super::{disks, machine::Machine};
use crate::{
    confinement::Confinement,
    cpu::{self, Accelerator},
    pci::{self, NicWiring},
    qemu_options::QemuOptions,
};
use anyhow::Result;
use ferry_device::Config;
use ferry_protocol::{check, run_dir, wire};
use ferry_setup::HostTools;
use std::{path::Path, process::Command};

/// A q35 without the devices that no guest needs. The HPET would keep ticking after the kernel has
/// masked it, which wakes the QEMU of an idle guest.
const MACHINE: &str = "q35,memory-backend=ram,sata=off,smbus=off,i8042=off,vmport=off,hpet=off";
/// QEMU's own seccomp filter, which among other things keeps it from starting programs.
const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
/// QEMU's nice value when the device server polls the guests' queues. The server must be able to
/// preempt a guest that is busy-polling a CQ, rather than wait for the end of the guest's time
/// slice.
const NICENESS_WITH_POLLING: i32 = 5;

/// Returns the value of `-gdb` or `-qmp` that has QEMU listen on a Unix socket.
fn listen_on(socket: &Path) -> String {
    format!("unix:{},server=on,wait=off", socket.display())
}

/// Returns the value of `-chardev` that has QEMU connect to a Unix socket.
fn connect_to(id: &str, socket: &Path) -> String {
    format!("socket,id={id},path={}", socket.display())
}

/// Adds the chipset, CPUs, memory and console, and the sockets that control QEMU.
fn add_platform(options: &mut QemuOptions, machine: &Machine<'_>, guest: usize) {
    let settings = machine.options;
    let (accelerator, default_cpu) = match machine.accelerator {
        Accelerator::Kvm => ("kvm", "host"),
        Accelerator::Tcg => ("tcg", cpu::EMULATED_MODEL),
    };
    options.add("-machine", MACHINE);
    options.add("-L", HostTools::FIRMWARE);
    // This firmware goes straight to the kernel, and leaves the PCI devices for Linux to configure.
    options.add("-bios", "qboot.rom");
    options.add("-accel", accelerator);
    options.add("-cpu", settings.cpu.as_deref().unwrap_or(default_cpu));
    options.add("-smp", settings.cpus.to_string());
    // The device server and virtiofsd map the guest's memory, which must therefore be shared.
    let mib = settings.memory_mib;
    options.add(
        "-object",
        format!("memory-backend-memfd,id=ram,size={mib}M,share=on"),
    );
    options.add("-display", "none");
    options.add("-serial", "stdio");
    let gdb_socket = run_dir::gdb_socket(settings.cluster.guest_number(guest));
    options.add("-gdb", listen_on(&machine.dir.join(gdb_socket)));
    options.add("-qmp", listen_on(&machine.qmp_socket(guest)));

    // A kernel that turns the IOMMU on by default gets one, so that it catches stray DMA.
    let kernel_config = &machine.artifacts.kernel.config;
    if kernel_config.is_on("INTEL_IOMMU_DEFAULT_ON") {
        options.add("-device", "intel-iommu,caching-mode=on,intremap=off");
    }
}

/// Adds the kernel and the disks. QEMU inherits them as open files, so their paths need no quoting.
fn add_images(
    options: &mut QemuOptions,
    machine: &Machine<'_>,
    confinement: &mut Confinement,
) -> Result<()> {
    let kernel = confinement.inherit_readable(&machine.artifacts.kernel.image())?;
    options.add("-kernel", kernel);
    let initramfs = confinement.inherit(&machine.initramfs)?;
    options.add("-initrd", initramfs);
    options.add("-append", &machine.kernel_command_line);
    for (index, image) in machine.disks.images.iter().enumerate() {
        let path = confinement.inherit_readable(image)?;
        disks::add_disk(options, index, &path);
    }
    Ok(())
}

/// Adds a virtiofs device for each host directory that the guest mounts.
fn add_virtiofs_devices(options: &mut QemuOptions, machine: &Machine<'_>, guest: usize) {
    for (index, export) in machine.exports.iter().enumerate() {
        let tag = &export.tag;
        let socket = machine.virtiofs_socket(guest, index);
        options.add("-chardev", connect_to(tag, &socket));
        // A FUSE request takes one virtqueue entry per page, so a longer queue allows larger
        // requests.
        options.add(
            "-device",
            format!("vhost-user-fs-pci,chardev={tag},tag={tag},queue-size=1024"),
        );
    }
}

/// Adds a PCI device whose one page all guests share, over which `tools/bench/guest/floor.c`
/// measures the benchmark's baseline latency.
fn add_shared_page(options: &mut QemuOptions, machine: &Machine<'_>) {
    let dir = machine.dir.display();
    options.add(
        "-object",
        format!("memory-backend-file,id=page,mem-path={dir}/page,size=4K,share=on"),
    );
    options.add("-device", "ivshmem-plain,memdev=page");
}

/// Adds the virtio ports that lead to the launcher and to the device server.
fn add_virtio_ports(options: &mut QemuOptions, machine: &Machine<'_>, guest: usize) {
    let mut ports = vec![(wire::AGENT_PORT, machine.agent_socket(guest))];
    if machine.options.cluster.model().is_some() {
        let socket = machine.dir.join(run_dir::CONTROL_SOCKET);
        ports.push((wire::CONTROL_PORT, socket));
    }
    if machine.options.is_checked(guest) {
        let socket = machine.dir.join(run_dir::check_socket(guest));
        ports.push((check::PORT, socket));
    }

    // Virtio port 0 is reserved for a console, so the virtio-serial device needs one port more.
    let max_ports = ports.len() + 1;
    options.add(
        "-device",
        format!("virtio-serial-pci,max_ports={max_ports}"),
    );
    for (name, socket) in ports {
        options.add("-chardev", connect_to(name, &socket));
        options.add(
            "-device",
            format!("virtserialport,chardev={name},name={name}"),
        );
    }
}

/// Returns the files that QEMU may open and its nice value. `add_images` later adds the files that
/// QEMU inherits. `device_config` is that of the emulated device, if there is one.
fn confinement(machine: &Machine<'_>, device_config: Option<&Config>) -> Confinement {
    let mut confinement = Confinement::default();
    let tools_prefix = machine.artifacts.tools.prefix();
    confinement.readable.push(tools_prefix.into());
    confinement.writable.push(machine.dir.into());
    if machine.accelerator == Accelerator::Kvm {
        confinement.writable.push(cpu::KVM_DEVICE.into());
    }
    if device_config.is_some_and(|config| machine.options.model.polls(config)) {
        confinement.niceness = NICENESS_WITH_POLLING;
    }
    confinement
}

/// Returns the command of a guest's QEMU, confined to the files of the run. The process dies with
/// the thread that spawns it.
pub(super) fn command(machine: &Machine<'_>, guest: usize) -> Result<Command> {
    let cluster = &machine.options.cluster;
    // The options have been validated, so `resolve` fails only if no device is emulated.
    let model_setup = machine.options.model.resolve(cluster).ok();
    let device_config = model_setup.as_ref().map(|setup| &setup.config);
    let wiring = NicWiring {
        has_root_ports: device_config
            .is_some_and(|config| pci::wants_root_ports(config, cluster.nics)),
        waits_for_writes: machine.options.is_checked(guest),
    };
    let mut confinement = confinement(machine, device_config);

    let mut options = QemuOptions::default();
    options.add("-sandbox", SANDBOX);
    // This names the process. QEMU is started through a dynamic loader that Ferry ships, and `ps`
    // would otherwise show the loader's name.
    options.add("-name", "ferry,process=qemu-system-x86");
    add_platform(&mut options, machine, guest);
    add_images(&mut options, machine, &mut confinement)?;
    add_virtiofs_devices(&mut options, machine, guest);
    pci::add_interfaces(&mut options, cluster, guest, machine.dir, machine.mtu);
    pci::add_nics(&mut options, cluster, guest, machine.dir, wiring)?;
    if machine.options.shared_page {
        add_shared_page(&mut options, machine);
    }
    add_virtio_ports(&mut options, machine, guest);

    let mut qemu = machine.artifacts.tools.command(HostTools::QEMU);
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
    options.append_to(&mut qemu);
    confinement.apply(&mut qemu)?;
    Ok(qemu)
}
