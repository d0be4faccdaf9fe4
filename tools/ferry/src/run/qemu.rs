// SPDX-License-Identifier: GPL-2.0

//! One guest's QEMU.

use super::{Abort, Event, console::Log, initramfs, kernel_arguments};
use crate::{
    cli::{Device, RunOptions},
    cpu, emulator, ethernet, run_dir,
    wire::{self, Boot, ToGuest},
    workbench::{BOOT_MODULES, GuestFiles, GuestKernel, Modules, Sandbox, Workbench},
};
use anyhow::{Context, Result};
use std::{
    fs,
    io::BufReader,
    os::unix::{net::UnixListener, net::UnixStream, process::CommandExt},
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, SyncSender},
    thread,
};

pub(super) const PROGRAM: &str = "qemu-system-x86_64";
/// The run's directory, as QEMU sees it.
const SOCKETS: &str = "/run/ferry";
const KERNEL: &str = "/run/kernel";
const INITRAMFS: &str = "initramfs";
const MESSAGE_BACKLOG: usize = 16;

/// What the guests of a run have in common.
pub(super) struct Machine<'a> {
    options: &'a RunOptions,
    bench: &'a Workbench,
    kernel: &'a GuestKernel<'a>,
    files: &'a GuestFiles,
    dir: &'a Path,
    mtu: usize,
    kvm: bool,
    initramfs: bool,
    /// QEMU's, in which it sees the guests' files at `/guest`.
    sandbox: Sandbox,
    kernel_arguments: String,
    /// For the agent to load, if there is no initramfs.
    modules: Vec<&'static str>,
}

/// Killed on drop.
pub(super) struct Guest {
    rank: usize,
    pub(super) name: String,
    qemu: Child,
    up: bool,
    log: Log,
    channel: SyncSender<ToGuest>,
}

/// The modules that udev would load on a stock system: the machine's, and the RDMA core's.
fn usual_modules(options: &RunOptions, kernel: &GuestKernel<'_>) -> [Vec<&'static str>; 2] {
    let config = &kernel.config;
    let mut machine = BOOT_MODULES.to_vec();
    machine.extend([("virtio_net", "VIRTIO_NET"), ("configfs", "CONFIGFS_FS")]);
    let mut rdma = vec![("ib_uverbs", "INFINIBAND_USER_ACCESS")];
    // EFA has neither management datagrams nor connections.
    if options.cluster.device(0) != Device::Efa && config.is_on("INFINIBAND_ADDR_TRANS") {
        rdma.extend([("ib_umad", "INFINIBAND_USER_MAD"), ("rdma_ucm", "INFINIBAND_USER_ACCESS")]);
    }
    [machine, rdma].map(|group| {
        let modular = group.into_iter().filter(|(_, setting)| config.is_module(setting));
        modular.map(|(name, _)| name).collect()
    })
}

impl<'a> Machine<'a> {
    /// `dir` is the run's.
    pub(super) fn new(
        options: &'a RunOptions,
        bench: &'a Workbench,
        kernel: &'a GuestKernel<'a>,
        (files, modules): (&'a GuestFiles, &Modules),
        dir: &'a Path,
        mtu: usize,
    ) -> Result<Self> {
        let (kvm, mut sandbox) = (cpu::has_kvm(), Sandbox::default());
        if files.is_foreign {
            sandbox.add(&[&"--tmpfs", &"/guest", &"--dir", &"/guest/run", &"--dir", &"/guest/dev"]);
            sandbox.add(&[&"--dir", &"/guest/opt/ferry"]);
            sandbox.read_only(&files.root, Path::new("/guest").join(wire::FOREIGN_ROOT));
        } else {
            sandbox.read_only(&files.root, "/guest");
        }
        sandbox.read_only(&kernel.image, KERNEL).writable(dir, SOCKETS);
        sandbox.read_only(std::env::current_exe()?, "/guest/usr/local/bin/ferry");
        if let Some(provider) = &files.provider {
            sandbox.read_only(provider, "/guest/opt/ferry");
        }
        modules.mount(&mut sandbox, "/guest/usr/lib/modules");
        if let Some(share) = &options.share {
            sandbox.writable(share, "/share");
        }
        if kvm {
            sandbox.add(&[&"--dev-bind", &"/dev/kvm", &"/dev/kvm"]);
        }
        let mut groups = usual_modules(options, kernel);
        groups[0].extend((!kvm && options.cpus > 1).then_some("ferry_retranslate"));
        let initramfs = BOOT_MODULES.iter().any(|(_, setting)| kernel.config.is_module(setting));
        if initramfs {
            initramfs::write(&dir.join(INITRAMFS), &modules.files(&groups)?)?;
        }
        Ok(Self {
            options,
            bench,
            kernel,
            files,
            dir,
            mtu,
            kvm,
            initramfs,
            sandbox,
            kernel_arguments: kernel_arguments::all(kernel, kvm, initramfs),
            modules: if initramfs { Vec::new() } else { groups.concat() },
        })
    }

    /// What a guest's agent is told first.
    pub(super) fn boot_message(&self, rank: usize) -> ToGuest {
        let (options, libibverbs) = (self.options, &self.files.libibverbs);
        ToGuest::Boot(Boot {
            rank: options.cluster.number(rank),
            guests: options.cluster.total(),
            mtu: self.mtu,
            device: options.cluster.device(rank),
            modules: self.modules.iter().map(|&name| name.into()).collect(),
            module: options.module(rank).into(),
            share: options.share.clone().map(Into::into),
            kvm: self.kvm,
            libibverbs: [libibverbs.directory.clone(), libibverbs.drivers.clone()],
        })
    }

    fn command(&self, rank: usize) -> Command {
        let (options, kvm) = (self.options, self.kvm);
        let mut qemu = self.bench.enter(&self.sandbox.words(), PROGRAM);
        let mut add = |option: &str, value: &str| {
            qemu.args([option, value]);
        };
        add("-machine", "q35,memory-backend=ram,sata=off,smbus=off,i8042=off,vmport=off");
        add("-accel", if kvm { "kvm" } else { "tcg" });
        add("-cpu", options.cpu.as_deref().unwrap_or(if kvm { "host" } else { cpu::EMULATED }));
        add("-smp", &options.cpus.to_string());
        add("-object", &format!("memory-backend-memfd,id=ram,size={}M,share=on", options.memory));
        add("-display", "none");
        add("-serial", "stdio");
        add(
            "-gdb",
            &format!(
                "unix:{SOCKETS}/{},server=on,wait=off",
                run_dir::gdb_socket(options.cluster.number(rank))
            ),
        );
        add("-kernel", KERNEL);
        add("-append", &self.kernel_arguments);
        if self.initramfs {
            add("-initrd", &format!("{SOCKETS}/{INITRAMFS}"));
        }
        if self.kernel.config.is_on("INTEL_IOMMU_DEFAULT_ON") {
            add("-device", "intel-iommu,caching-mode=on,intremap=off");
        }

        let export = "security_model=none,multidevs=remap";
        add("-fsdev", &format!("local,id=root,path=/guest,readonly=on,{export}"));
        add("-device", "virtio-9p-pci,fsdev=root,mount_tag=/dev/root");
        if options.share.is_some() {
            add("-fsdev", &format!("local,id=share,path=/share,{export}"));
            add("-device", &format!("virtio-9p-pci,fsdev=share,mount_tag={}", wire::SHARE_TAG));
        }

        let (cluster, socket) =
            (&options.cluster, Path::new(SOCKETS).join(run_dir::ethernet_socket(rank)));
        let [backend, interface] =
            ethernet::qemu_interface(&socket, cluster.number(rank), self.mtu);
        add("-netdev", &backend);
        add("-device", &interface);

        let mut ports = vec![(wire::AGENT_PORT, agent_socket(rank))];
        if cluster.device(rank).is_emulated() {
            // On the root bus, QEMU would hide an endpoint's link.
            let config = options.model.parse(cluster);
            let port = config.is_ok_and(|(config, _)| config.is_express()).then_some("root-port");
            if let Some(id) = port {
                add("-device", &format!("pcie-root-port,id={id},hotplug=off,io-reserve=0"));
            }
            let socket = Path::new(SOCKETS).join(run_dir::nic_socket(rank));
            add("-device", &emulator::qemu_device(&socket, port));
        }
        ports.extend(cluster.model().map(|_| (wire::CONTROL_PORT, run_dir::CONTROL_SOCKET.into())));
        add("-device", "virtio-serial-pci,max_ports=3");
        for (name, socket) in ports {
            add("-chardev", &format!("socket,id={name},path={SOCKETS}/{socket}"));
            add("-device", &format!("virtserialport,chardev={name},name={name}"));
        }
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
        qemu
    }

    /// Starts a guest, and the threads that turn what it says into `events`.
    pub(super) fn start(&self, rank: usize, events: &SyncSender<Event>) -> Result<Guest> {
        let socket = self.dir.join(agent_socket(rank));
        let _ = fs::remove_file(&socket);
        let listener = UnixListener::bind(&socket)?;
        let (channel, messages) = mpsc::sync_channel(MESSAGE_BACKLOG);
        let relay = events.clone();
        let agent = thread::spawn(move || -> std::io::Result<()> {
            let (stream, _) = listener.accept()?;
            let writer = stream.try_clone()?;
            thread::spawn(move || {
                messages.into_iter().try_for_each(|message: ToGuest| wire::send(&writer, &message))
            });
            let mut reader = BufReader::new(stream);
            while let Some(message) = wire::receive(&mut reader) {
                let _ = relay.send(Event::Message(rank, message));
            }
            Ok(())
        });

        // In a group of its own, so that Ctrl-C reaches only `ferry`, which ends it in good order.
        let mut command = self.command(rank);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut qemu = command.spawn().context("cannot start QEMU")?;
        let (console, complaints) =
            qemu.stdout.take().zip(qemu.stderr.take()).context("QEMU has no output")?;
        let log = Log::default();
        let (kernel_log, qemu_log, events) = (log.clone(), log.clone(), events.clone());
        let complaints = thread::spawn(move || qemu_log.follow(rank, complaints, drop));
        thread::spawn(move || {
            kernel_log.follow(rank, console, |event| drop(events.send(event)));
            // All that the guest said comes before the news of its end, even if it never connected.
            drop(UnixStream::connect(socket));
            let _ = (agent.join(), complaints.join(), events.send(Event::Down(rank)));
        });
        let name = format!("guest{}", self.options.cluster.number(rank));
        Ok(Guest { rank, name, qemu, up: true, log, channel })
    }
}

fn agent_socket(rank: usize) -> String {
    format!("agent{rank}")
}

impl Guest {
    /// A guest that is down misses the message; its end is an event of its own.
    pub(super) fn tell(&self, message: ToGuest) {
        let channel = self.channel();
        // Unread input may fill the channel, and the run must not wait behind it.
        if let Err(mpsc::TrySendError::Full(message)) = channel.try_send(message) {
            thread::spawn(move || channel.send(message));
        }
    }

    pub(super) fn channel(&self) -> SyncSender<ToGuest> {
        self.channel.clone()
    }

    pub(super) fn is_up(&self) -> bool {
        self.up
    }

    /// Fails unless the guest went down by its own wish.
    pub(super) fn note_down(&mut self) -> Result<(), Abort> {
        self.up = false;
        match self.qemu.wait() {
            Ok(status) if !status.success() => {
                Err(Abort::Guest(self.rank, format!("QEMU ended with {status}")))
            }
            _ => Ok(()),
        }
    }

    /// How a guest that is down has died. `None` if QEMU has refused to run it.
    pub(super) fn cause_of_death(&mut self) -> Option<String> {
        self.up = false;
        match self.qemu.wait().ok()?.code() {
            Some(0) => Some(self.log.first_report().unwrap_or("it reset itself".into())),
            // The sandbox passes a signal on as a shell does.
            Some(..128) => None,
            _ => Some("a signal ended QEMU".into()),
        }
    }

    pub(super) fn has_reported(&self) -> bool {
        self.log.first_report().is_some()
    }

    pub(super) fn show_log(&self) {
        self.log.show(&self.name);
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // The child is bwrap. Its own child, the sandbox's init, ends only after QEMU has.
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.qemu.id()));
        let init = children.ok().filter(|_| self.up).and_then(|pids| pids.trim().parse().ok());
        match init.and_then(rustix::process::Pid::from_raw) {
            Some(init) => drop(rustix::process::kill_process(init, rustix::process::Signal::KILL)),
            None => drop(self.qemu.kill()),
        }
        let _ = self.qemu.wait();
    }
}
