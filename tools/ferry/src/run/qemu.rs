// SPDX-License-Identifier: GPL-2.0

//! One guest's QEMU.

use super::{Abort, Event, console::Log, switch};
use crate::{
    cli::{Kernel, RunOptions},
    emulator, run_dir,
    wire::{self, ToGuest},
    workbench::{KernelTree, Workbench},
};
use anyhow::{Context, Result};
use std::{
    ffi::OsStr,
    fs::{self, File},
    io::BufReader,
    os::unix::{net::UnixListener, net::UnixStream, process::CommandExt},
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, SyncSender},
    thread,
};

/// The run's directory, as QEMU sees it.
const SOCKETS: &str = "/run/ferry";
const MESSAGE_BACKLOG: usize = 16;

/// What the guests of a run have in common.
pub(super) struct Machine<'a> {
    pub(super) options: &'a RunOptions,
    pub(super) bench: &'a Workbench,
    pub(super) kernel: &'a KernelTree<'a>,
    /// The guests' root directory.
    pub(super) files: &'a Path,
    pub(super) modules: &'a Path,
    pub(super) dir: &'a Path,
}

/// Killed on drop.
pub(super) struct Guest {
    rank: usize,
    qemu: Child,
    up: bool,
    log: Log,
    channel: SyncSender<ToGuest>,
}

/// `/dev/kvm` can open on a host where no guest would boot, so the CPU has to say so too.
pub(crate) fn has_kvm() -> bool {
    let flags = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

impl Machine<'_> {
    /// QEMU in the root, where it sees the guests' files at `/guest` and has no network.
    fn sandbox(&self, kvm: bool) -> Result<Command> {
        let (program, provider) = (std::env::current_exe()?, self.bench.provider()?);
        let mut mounts: Vec<[&dyn AsRef<OsStr>; 3]> = vec![
            [&"--ro-bind", &self.files, &"/guest"],
            [&"--ro-bind", &program, &"/guest/usr/local/bin/ferry"],
            [&"--ro-bind", &self.modules, &"/guest/usr/lib/modules"],
            [&"--ro-bind", &provider, &"/guest/opt/ferry"],
            [&"--bind", &self.dir, &SOCKETS],
        ];
        if let Some(share) = &self.options.share {
            mounts.push([&"--bind", share, &"/share"]);
        }
        if kvm {
            mounts.push([&"--dev-bind", &"/dev/kvm", &"/dev/kvm"]);
        }
        Ok(self.bench.enter(mounts.as_flattened(), "qemu-system-x86_64"))
    }

    fn command(&self, rank: usize) -> Result<Command> {
        let (options, kvm) = (self.options, has_kvm());
        let mut qemu = self.sandbox(kvm)?;
        let mut add = |option: &str, value: &str| {
            qemu.args([option, value]);
        };
        add("-machine", "q35,memory-backend=ram,sata=off,smbus=off,i8042=off,vmport=off");
        add("-accel", if kvm { "kvm" } else { "tcg" });
        // Emulating more than Debian needs only makes programs choose slower instructions.
        add("-cpu", if kvm { "host" } else { "qemu64,+pdpe1gb,+popcnt,+ssse3,+sse4.1,+sse4.2" });
        add("-smp", &options.cpus.to_string());
        add("-object", &format!("memory-backend-memfd,id=ram,size={}M,share=on", options.memory));
        add("-display", "none");
        add("-serial", "stdio");
        add("-gdb", &format!("unix:{SOCKETS}/{},server=on,wait=off", run_dir::gdb_socket(rank)));
        add("-kernel", &format!("{}/vmlinux", self.kernel.inside()));
        add(
            "-append",
            "console=ttyS0 loglevel=5 oops=panic panic=-1 no_timer_check tsc=reliable \
             root=/dev/root rootfstype=9p rootflags=trans=virtio,cache=loose,msize=512000 ro \
             init=/usr/local/bin/ferry -- init",
        );
        if options.kernel == Kernel::Debug {
            add("-device", "intel-iommu,caching-mode=on,intremap=off");
        }

        let export = "security_model=none,multidevs=remap";
        add("-fsdev", &format!("local,id=root,path=/guest,readonly=on,{export}"));
        add("-device", "virtio-9p-pci,fsdev=root,mount_tag=/dev/root");
        if options.share.is_some() {
            add("-fsdev", &format!("local,id=share,path=/share,{export}"));
            add("-device", &format!("virtio-9p-pci,fsdev=share,mount_tag={}", wire::SHARE_TAG));
        }

        let mac = switch::mac(rank).map(|byte| format!("{byte:02x}")).join(":");
        add(
            "-netdev",
            &format!("stream,id=net,addr.type=unix,addr.path={SOCKETS}/{}", switch::socket(rank)),
        );
        add(
            "-device",
            &format!("virtio-net-pci,netdev=net,mac={mac},host_mtu={},romfile=", wire::MTU),
        );

        let mut ports = vec![(wire::AGENT_PORT, agent_socket(rank))];
        if options.device.is_emulated() {
            add(
                "-device",
                &emulator::qemu_device(&Path::new(SOCKETS).join(run_dir::nic_socket(rank))),
            );
            ports.push((wire::CONTROL_PORT, run_dir::CONTROL_SOCKET.into()));
        }
        add("-device", "virtio-serial-pci,max_ports=3");
        for (name, socket) in ports {
            add("-chardev", &format!("socket,id={name},path={SOCKETS}/{socket}"));
            add("-device", &format!("virtserialport,chardev={name},name={name}"));
        }
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
        Ok(qemu)
    }

    /// Starts a guest, and the threads that turn what it says into `events`.
    pub(super) fn start(&self, rank: usize, events: &SyncSender<Event>) -> Result<Guest> {
        let socket = self.dir.join(agent_socket(rank));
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
        let mut command = self.command(rank)?;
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
        Ok(Guest { rank, qemu, up: true, log, channel })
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

    pub(super) fn show_log(&self) {
        self.log.show(self.rank);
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
