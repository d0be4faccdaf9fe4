// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! One running guest: its QEMU, its virtiofsd processes, and the threads that listen to its agent
//! and its console.
//!
//! The *agent* is Ferry's process in each guest, which sets the guest up and runs commands in it.
//! The *launcher* is the `ferry` process on the host that starts and supervises the guests.

use super::{
    console::Log,
    machine::Machine,
    process_group::ProcessGroup,
    qemu,
    queue::{BootId, Message, QueueSender},
    supervisor::GuestEvent,
    virtiofsd,
};
use anyhow::{Context, Result};
use ferry_protocol::{
    channel,
    wire::{FromGuest, ToGuest},
};
use rustix::net::{Shutdown, shutdown};
use std::{
    fs,
    io::{self, BufRead, BufReader},
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    process::Stdio,
    sync::mpsc,
    thread,
};

/// The launcher's handle on a guest. Dropping it kills the guest.
pub(super) struct Guest {
    /// The guest's index in the run, and which attempt to boot it this is.
    pub(super) id: BootId,
    pub(super) qemu: ProcessGroup,
    /// This field is declared after `qemu`, so that QEMU is killed first.
    pub(super) virtiofsds: Vec<ProcessGroup>,
    /// The last lines of the guest's console.
    pub(super) log: Log,
    /// The queue of messages to the guest's agent.
    pub(super) agent: mpsc::Sender<ToGuest>,
    pub(super) qmp_socket: PathBuf,
}

/// Converts a message from the agent of the guest `id` into one for the launcher's main thread.
fn to_message(id: BootId, from_agent: FromGuest) -> Message {
    let event = match from_agent {
        FromGuest::Job(job, message) => return Message::Job(id, job, message),
        FromGuest::Hello => GuestEvent::AgentStarted,
        FromGuest::Ready => GuestEvent::Ready,
        FromGuest::Failed(error) => GuestEvent::Failed(error),
        FromGuest::BarrierEnter(waiter) => GuestEvent::BarrierEnter(waiter),
        FromGuest::BarrierLeave(waiter) => GuestEvent::BarrierLeave(waiter),
        FromGuest::Processes(processes) => GuestEvent::Processes(processes),
    };
    Message::Guest(id, event)
}

/// Accepts QEMU's connection for the agent's virtio port, and relays messages both ways until it
/// closes.
fn relay_agent(
    listener: &UnixListener,
    to_agent: mpsc::Receiver<ToGuest>,
    id: BootId,
    sender: &QueueSender,
) -> io::Result<()> {
    let (stream, _address) = listener.accept()?;
    let writer = stream.try_clone()?;
    thread::spawn(move || channel::send_all(writer, to_agent));

    let mut reader = BufReader::new(stream);
    while let Some(message) = channel::receive(&mut reader) {
        sender.send(to_message(id, message));
    }
    let is_end_of_stream = reader.fill_buf()?.is_empty();
    if !is_end_of_stream {
        let event = GuestEvent::Failed("its agent sent a malformed message".into());
        sender.send(Message::Guest(id, event));
    }
    Ok(())
}

/// Listens on `path`, where an earlier boot of the guest may have left a socket.
fn listen(path: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(path);
    UnixListener::bind(path)
}

impl Guest {
    /// Starts the guest's processes. Everything that happens to the guest is reported to `sender`.
    pub(super) fn start(machine: &Machine<'_>, id: BootId, sender: &QueueSender) -> Result<Self> {
        let agent_listener = listen(&machine.agent_socket(id.guest))?;
        let (agent, to_agent) = mpsc::channel();
        let agent_thread = thread::spawn({
            let listener = agent_listener.try_clone()?;
            let sender = sender.clone();
            move || relay_agent(&listener, to_agent, id, &sender)
        });

        let log = Log::default();
        let mut virtiofsds = Vec::new();
        // Each host directory that the guest mounts has a virtiofsd of its own.
        for (index, share) in machine.exports.iter().enumerate() {
            let listener = listen(&machine.virtiofs_socket(id.guest, index))?;
            let tools = &machine.artifacts.tools;
            let group = virtiofsd::start(tools, &share.export, listener, id, &log, sender)?;
            virtiofsds.push(group);
        }

        let mut command = qemu::command(machine, id.guest)?;
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let (qemu, mut child) = ProcessGroup::spawn(&mut command).context("cannot start QEMU")?;
        let console = child.stdout.take().context("QEMU has no output")?;
        let stderr = child.stderr.take().context("QEMU has no output")?;

        let stderr_thread = thread::spawn({
            let log = log.clone();
            let sender = sender.clone();
            move || log.watch_qemu(stderr, |event| sender.send(Message::Guest(id, event)))
        });
        thread::spawn({
            let log = log.clone();
            let sender = sender.clone();
            let waiter = qemu.waiter();
            move || {
                log.watch(console, |event| sender.send(Message::Guest(id, event)));
                // QEMU has exited. `Down` must be the guest's last event, so the other threads
                // finish first. The shutdown wakes the agent's thread if QEMU never connected.
                let _ = shutdown(&agent_listener, Shutdown::Both);
                let _ = agent_thread.join();
                let _ = stderr_thread.join();
                sender.send(Message::Guest(id, GuestEvent::Down(waiter.wait())));
            }
        });

        Ok(Self {
            id,
            qemu,
            virtiofsds,
            log,
            agent,
            qmp_socket: machine.qmp_socket(id.guest),
        })
    }

    /// Queues a message for the agent. If the guest is down the message is lost, and the run's
    /// state machine gets a [`GuestEvent::Down`] instead of an answer.
    pub(super) fn send(&self, message: ToGuest) {
        let _ = self.agent.send(message);
    }
}
