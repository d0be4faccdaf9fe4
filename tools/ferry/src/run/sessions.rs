// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The background process of `ferry up` uses this module to serve the cluster's clients, such as
//! `ferry on`.
//!
//! Each client's command is one job in one guest, and the client's id is the job's. This module
//! passes the job's messages both ways. [`crate::up`] is the clients' side.
//!
//! A *cluster* is the set of guests that `ferry up` leaves running. The *supervisor* is the state
//! machine that decides what a run does next. To *sync*, a guest writes its shared directories back
//! and flushes its kernel log.

use super::{
    guest::Guest,
    outcome::WENT_DOWN,
    queue::{ClientEvent, Message, Queue, QueueSender},
    supervisor::{Event, ProcessEnd},
};
use crate::{
    cli::UpOptions,
    up::{self, Request},
};
use anyhow::{Result, ensure};
use ferry_protocol::{
    FAILED, channel,
    run_dir::{self, RunDir},
    stdio::Stream,
    wire::{FromJob, SEED_VARIABLE, ToGuest, ToJob},
};
use ferry_server::recording;
use signal_hook::{consts::SIGTERM, low_level::raise};
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io::{self, BufReader},
    ops::Range,
    os::unix::{
        fs::symlink,
        net::{UnixListener, UnixStream},
    },
    path::Path,
    process,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::Sender,
    },
    thread,
    time::Duration,
};

/// How long the cluster's process waits for its clients to read its last messages.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// A connected client.
struct Client {
    replies: Sender<FromJob>,
    /// The index of the guest that runs the client's command. `None` if the client has no command.
    guest: Option<usize>,
}

impl Client {
    fn new(replies: Sender<FromJob>) -> Self {
        Self {
            replies,
            guest: None,
        }
    }

    fn send(&self, message: FromJob) {
        let _ = self.replies.send(message);
    }

    /// Makes the client print `message` and exit with `status`.
    fn fail(&self, status: u8, message: &str) {
        self.send(FromJob::Notice(message.into()));
        self.send(FromJob::Exit(status));
    }
}

/// A command's exit status, held back until its guest has synced. By then the guest's kernel has
/// printed any warning or oops that the command has caused.
pub(super) struct PendingExit {
    guest: usize,
    client_id: u64,
    status: u8,
}

/// The clients of a cluster.
pub(super) struct Sessions {
    /// Holds the cluster's socket. This directory is not the one with the guests' sockets, so that
    /// the cluster's socket can outlive the guests, and the next client can learn of their failure.
    dir: Option<RunDir>,
    /// The numbers in the guests' names. A guest's *index* is its position in this range.
    guest_numbers: Range<usize>,
    seed: u64,
    idle_timeout: Duration,
    /// Set once the guests have booted.
    is_ready: Arc<AtomicBool>,
    clients: BTreeMap<u64, Client>,
    /// Oldest first.
    pending_exits: VecDeque<PendingExit>,
    /// The indices of the guests that are down.
    down_guests: BTreeSet<usize>,
}

/// Makes this process end if the `ferry up` that started it exits before the guests are ready, as
/// it does on Ctrl-C. Returns the flag that [`Sessions::set_ready`] sets.
pub(super) fn exit_with_parent_until_ready() -> Arc<AtomicBool> {
    let is_ready = Arc::new(AtomicBool::new(false));
    let thread_is_ready = is_ready.clone();
    thread::spawn(move || {
        // Standard input is a socket to `ferry up`, which sends nothing.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        if !thread_is_ready.load(Ordering::SeqCst) {
            let _ = raise(SIGTERM);
        }
    });
    is_ready
}

/// Passes one client's messages to the main thread, until the client disconnects.
fn relay_client(id: u64, stream: UnixStream, sender: &QueueSender) {
    let Ok(writer) = stream.try_clone() else {
        return;
    };
    let replies = channel::spawn_sender(writer);
    let mut reader = BufReader::new(stream);

    let Some(version) = channel::receive::<u32>(&mut reader) else {
        return;
    };
    if version != up::PROTOCOL_VERSION {
        let pid = process::id();
        let message =
            format!("another version of ferry started this cluster; end its process, {pid}");
        Client::new(replies).fail(FAILED, &message);
        return;
    }
    let Some(request) = channel::receive(&mut reader) else {
        return;
    };

    let report = |event| sender.send(Message::Client(id, event));
    report(ClientEvent::Connected(request, replies));
    while let Some(message) = channel::receive(&mut reader) {
        report(ClientEvent::Job(message));
    }
    report(ClientEvent::Disconnected);
}

impl Sessions {
    /// Creates the cluster's socket, and starts a thread that accepts clients.
    pub(super) fn listen(
        options: &UpOptions,
        seed: u64,
        is_ready: Arc<AtomicBool>,
        sender: QueueSender,
    ) -> Result<Self> {
        let name = &options.cluster.name;
        let dir = RunDir::new()?;
        let listener = UnixListener::bind(dir.path().join(run_dir::cluster_socket(name)))?;
        ensure!(
            // This process has just made one socket, so any other belongs to another process.
            up::cluster_sockets(name)?.len() == 1,
            "another `ferry up` is making the cluster '{name}'"
        );
        thread::spawn(move || {
            for (id, stream) in (0..).zip(listener.incoming().flatten()) {
                let sender = sender.clone();
                thread::spawn(move || relay_client(id, stream, &sender));
            }
        });
        Ok(Self {
            dir: Some(dir),
            guest_numbers: options.guests.cluster.guest_numbers(),
            seed,
            idle_timeout: options.idle,
            is_ready,
            clients: BTreeMap::new(),
            pending_exits: VecDeque::new(),
            down_guests: BTreeSet::new(),
        })
    }

    /// Links the control socket in `run_dir` next to the cluster's socket, so that a client can ask
    /// the device server, which emulates the NICs, why its command has failed.
    pub(super) fn link_device_socket(&self, run_dir: &Path) -> Result<()> {
        if let Some(dir) = &self.dir {
            let control_socket = run_dir.join(run_dir::CONTROL_SOCKET);
            symlink(control_socket, dir.path().join(up::DEVICE_LINK))?;
        }
        Ok(())
    }

    /// Starts to accept commands, and lets `ferry up` return.
    pub(super) fn set_ready(&self) {
        self.is_ready.store(true, Ordering::SeqCst);
        // Standard input is a socket to `ferry up`, which waits for one byte.
        let _ = rustix::io::write(rustix::stdio::stdin(), b"\n");
    }

    pub(super) fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::SeqCst)
    }

    /// Has every client print a line of Ferry's own.
    pub(super) fn broadcast(&self, text: &str) {
        for client in self.clients.values() {
            client.send(FromJob::Notice(text.into()));
        }
    }

    /// Returns the index of the guest with `number` in its name, or the reason why it cannot run a
    /// command.
    fn usable_guest(&self, number: usize) -> Result<usize, String> {
        if !self.guest_numbers.contains(&number) {
            return Err(format!("the cluster has no guest{number}"));
        }
        if !self.is_ready() {
            return Err("the cluster is still booting".into());
        }
        let index = number - self.guest_numbers.start;
        if self.down_guests.contains(&index) {
            return Err(format!("guest{number} is down"));
        }
        Ok(index)
    }

    /// Handles what a client has done. Returns the event for the supervisor, if there is one.
    pub(super) fn handle_client(
        &mut self,
        id: u64,
        event: ClientEvent,
        guests: &[Guest],
    ) -> Option<Event> {
        match event {
            ClientEvent::Connected(request, replies) => {
                let mut client = Client::new(replies);
                match request {
                    Request::Ping => client.send(FromJob::Exit(0)),
                    // The client gets its answer from `close`.
                    Request::Down => {
                        self.clients.insert(id, client);
                        return Some(Event::ShutdownRequested);
                    }
                    Request::On(number) => match self.usable_guest(number) {
                        Ok(index) => {
                            client.guest = Some(index);
                            self.clients.insert(id, client);
                        }
                        Err(reason) => client.fail(FAILED, &reason),
                    },
                }
            }
            ClientEvent::Job(mut message) => {
                let guest = self.clients.get(&id)?.guest?;
                if let ToJob::Start(start) = &mut message {
                    // The seed goes first, so that `--env` can override it.
                    let seed = (SEED_VARIABLE.into(), self.seed.to_string().into());
                    start.environment.insert(0, seed);
                }
                guests[guest].send(ToGuest::Job(id, message));
            }
            ClientEvent::Disconnected => {
                let client = self.clients.remove(&id)?;
                if let Some(guest) = client.guest {
                    guests[guest].send(ToGuest::Job(id, ToJob::HangUp));
                }
            }
        }
        Some(Event::ClientCount(self.clients.len()))
    }

    /// Passes a job's message on to its client. An exit status first waits for `guest` to sync.
    pub(super) fn handle_job(&mut self, guest: &Guest, client_id: u64, message: FromJob) {
        let Some(client) = self.clients.get(&client_id) else {
            return;
        };
        if let FromJob::Exit(status) = message {
            self.pending_exits.push_back(PendingExit {
                guest: guest.id.guest,
                client_id,
                status,
            });
            guest.send(ToGuest::Sync);
        } else {
            client.send(message);
        }
    }

    /// Removes the oldest exit status that is waiting for the guest at `index` to sync.
    pub(super) fn take_pending_exit(&mut self, index: usize) -> Option<PendingExit> {
        let mut pending_exits = self.pending_exits.iter();
        let position = pending_exits.position(|exit| exit.guest == index)?;
        self.pending_exits.remove(position)
    }

    /// Sends a command's exit status to its client.
    pub(super) fn report_exit(&self, exit: PendingExit) {
        let Some(client) = self.clients.get(&exit.client_id) else {
            return;
        };
        // This process writes the file of `--pcap` only if no device is emulated. Otherwise the
        // client asks the device server whether that file was written in full.
        match recording::failure() {
            Some(message) if exit.status == 0 => client.fail(FAILED, &message),
            Some(message) => client.fail(exit.status, &message),
            None => client.send(FromJob::Exit(exit.status)),
        }
    }

    /// Ends the commands of the guest at `index`, if it has powered off (`ProcessEnd::Clean`). If
    /// its QEMU has failed instead, the supervisor ends the whole cluster.
    pub(super) fn handle_guest_down(&mut self, index: usize, end: ProcessEnd) {
        self.down_guests.insert(index);
        if end != ProcessEnd::Clean {
            return;
        }
        let number = self.guest_numbers.start + index;
        let message = format!("guest{number} went down before the command ended");
        for client in self.clients.values() {
            if client.guest == Some(index) {
                client.fail(WENT_DOWN, &message);
            }
        }
    }

    /// Waits until one client has connected, or until the idle timeout or a signal.
    fn wait_for_one_client(&mut self, queue: &Queue) {
        let deadline = queue.now() + self.idle_timeout;
        loop {
            match queue.receive(Some(deadline)) {
                Some(Message::Client(id, ClientEvent::Connected(_request, replies))) => {
                    self.clients.insert(id, Client::new(replies));
                    return;
                }
                None | Some(Message::Event(Event::Signal(_))) => return,
                Some(_) => {}
            }
        }
    }

    /// Waits until all clients have disconnected, for at most [`DISCONNECT_TIMEOUT`].
    fn wait_for_disconnects(&mut self, queue: &Queue) {
        let deadline = queue.now() + DISCONNECT_TIMEOUT;
        while !self.clients.is_empty() {
            match queue.receive(Some(deadline)) {
                Some(Message::Client(id, ClientEvent::Disconnected)) => {
                    self.clients.remove(&id);
                }
                Some(_) => {}
                None => return,
            }
        }
    }

    /// Sends the clients the cluster's summary and exit status, once the guests are gone.
    pub(super) fn close(mut self, summary: &str, status: u8, queue: &Queue) {
        // A failure must not go unseen because no client was connected at the time.
        if self.is_ready() && self.clients.is_empty() && !summary.is_empty() {
            self.wait_for_one_client(queue);
        }
        // The socket goes first, so that the cluster's name is free when `ferry down` returns.
        self.dir = None;
        for client in self.clients.values() {
            client.send(FromJob::Output(Stream::Err, summary.into()));
            match client.guest {
                Some(_) => client.fail(FAILED, "the cluster has ended"),
                None => client.send(FromJob::Exit(status)),
            }
        }
        self.wait_for_disconnects(queue);
    }
}
