// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The clients of a cluster that stays: passes their commands to the guests, and the results back.

use super::{
    guest::Guest,
    input::{Input, Inputs, Queue, Visit},
    supervisor::{End, Event, WENT_DOWN},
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
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io::{self, BufReader},
    ops::Range,
    os::unix::{fs::symlink, net::UnixListener, net::UnixStream},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::Sender,
    },
    thread,
    time::Duration,
};

/// For clients to read the last words.
const FAREWELL_TIME: Duration = Duration::from_secs(2);

struct Client {
    replies: Sender<FromJob>,
    /// The index of its command's guest.
    guest: Option<usize>,
}

pub(super) struct Sessions {
    /// Apart from the run's own, so that it can stay to tell of a failure.
    dir: Option<RunDir>,
    numbers: Range<usize>,
    seed: u64,
    idle: Duration,
    is_open: Arc<AtomicBool>,
    clients: BTreeMap<u64, Client>,
    /// The statuses that wait until their guests' kernels have had their say, oldest first.
    settling: VecDeque<(usize, u64, u8)>,
    down: BTreeSet<usize>,
}

fn receive(id: u64, stream: UnixStream, inputs: &Inputs) -> Option<()> {
    let (replies, mut reader) = (
        channel::sender(stream.try_clone().ok()?),
        BufReader::new(stream),
    );
    let version: u32 = channel::receive(&mut reader)?;
    if version != up::VERSION {
        let pid = std::process::id();
        answer(
            &replies,
            &format!("the cluster is another ferry's; end its process, {pid}"),
        );
        return None;
    }
    inputs.send(Input::Client(
        id,
        Visit::Open(channel::receive(&mut reader)?, replies),
    ));
    while let Some(message) = channel::receive(&mut reader) {
        inputs.send(Input::Client(id, Visit::Message(message)));
    }
    inputs.send(Input::Client(id, Visit::Close));
    None
}

/// Refuses a request.
fn answer(replies: &Sender<FromJob>, why: &str) {
    let _ = (
        replies.send(FromJob::Note(why.into())),
        replies.send(FromJob::Exit(FAILED)),
    );
}

impl Sessions {
    pub(super) fn listen(
        options: &UpOptions,
        seed: u64,
        is_open: Arc<AtomicBool>,
        inputs: &Inputs,
    ) -> Result<Self> {
        let (dir, name) = (RunDir::new()?, &options.cluster.name);
        let listener = UnixListener::bind(dir.path().join(run_dir::cluster_socket(name)))?;
        ensure!(
            up::sockets(name)?.len() == 1,
            "another `ferry up` is making the cluster '{name}'"
        );
        let own = inputs.clone();
        thread::spawn(move || {
            for (id, stream) in (0..).zip(listener.incoming().flatten()) {
                let inputs = own.clone();
                thread::spawn(move || receive(id, stream, &inputs));
            }
        });
        let (clients, settling, down) = Default::default();
        let (numbers, idle) = (options.guests.cluster.numbers(), options.idle);
        Ok(Self {
            dir: Some(dir),
            numbers,
            seed,
            idle,
            is_open,
            clients,
            settling,
            down,
        })
    }

    /// Ends this process if the `ferry up` that waits for it ends before the result is set.
    pub(super) fn watch_parent() -> Arc<AtomicBool> {
        let is_open = Arc::new(AtomicBool::new(false));
        let own = is_open.clone();
        thread::spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            if !own.load(Ordering::SeqCst) {
                let _ = signal_hook::low_level::raise(signal_hook::consts::SIGTERM);
            }
        });
        is_open
    }

    /// Lets clients ask the device of the run in `dir` why their commands have failed.
    pub(super) fn offer_device(&self, dir: &Path) -> Result<()> {
        let link = |own: &RunDir| {
            symlink(
                dir.join(run_dir::CONTROL_SOCKET),
                own.path().join(up::DEVICE),
            )
        };
        Ok(self.dir.as_ref().map_or(Ok(()), link)?)
    }

    pub(super) fn open(&mut self) {
        self.is_open.store(true, Ordering::SeqCst);
        let _ = rustix::io::write(rustix::stdio::stdin(), b"\n");
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open.load(Ordering::SeqCst)
    }

    pub(super) fn say(&self, words: &str) {
        self.clients
            .values()
            .for_each(|it| drop(it.replies.send(FromJob::Note(words.into()))));
    }

    fn admit(&self, number: usize) -> Result<usize, String> {
        let index = number.wrapping_sub(self.numbers.start);
        match self.numbers.contains(&number) {
            false => Err(format!("the cluster has no guest{number}")),
            true if !self.is_open() => Err("the cluster is still booting".into()),
            true if self.down.contains(&index) => Err(format!("guest{number} is down")),
            true => Ok(index),
        }
    }

    pub(super) fn visit(&mut self, id: u64, visit: Visit, guests: &[Guest]) -> Option<Event> {
        let guest = self
            .clients
            .get(&id)
            .and_then(|client| guests.get(client.guest?));
        match visit {
            Visit::Open(Request::Ping, replies) => drop(replies.send(FromJob::Exit(0))),
            Visit::Open(Request::Down, replies) => {
                self.clients.insert(
                    id,
                    Client {
                        replies,
                        guest: None,
                    },
                );
                return Some(Event::Stop);
            }
            Visit::Open(Request::On(number), replies) => match self.admit(number) {
                Ok(index) => drop(self.clients.insert(
                    id,
                    Client {
                        replies,
                        guest: Some(index),
                    },
                )),
                Err(why) => answer(&replies, &why),
            },
            Visit::Message(mut message) => {
                if let ToJob::Start(start) = &mut message {
                    start
                        .environment
                        .insert(0, (SEED_VARIABLE.into(), self.seed.to_string().into()));
                }
                guest?.tell(ToGuest::Job(id, message));
            }
            Visit::Close => {
                guest
                    .into_iter()
                    .for_each(|guest| guest.tell(ToGuest::Job(id, ToJob::HangUp)));
                self.clients.remove(&id)?;
            }
        }
        Some(Event::Clients(self.clients.len()))
    }

    pub(super) fn hear(&mut self, guest: &Guest, id: u64, message: FromJob) {
        match (self.clients.get(&id), message) {
            (None, _) => {}
            (_, FromJob::Exit(status)) => {
                self.settling.push_back((guest.source.guest, id, status));
                guest.tell(ToGuest::Settle);
            }
            (Some(client), message) => drop(client.replies.send(message)),
        }
    }

    /// Takes the end of a guest's log, and says whether a client was waiting for it.
    pub(super) fn settle(&mut self, guest: usize, is_healthy: bool) -> bool {
        let at = self.settling.iter().position(|&(its, ..)| its == guest);
        let Some((_, id, mut status)) = at.and_then(|at| self.settling.remove(at)) else {
            return false;
        };
        let Some(client) = self.clients.get(&id).filter(|_| is_healthy) else {
            return true;
        };
        // A client asks an emulated device about its recordings itself. Without one, this process
        // writes the capture.
        if let Some(why) = recording::failure() {
            let _ = client.replies.send(FromJob::Note(why));
            status = if status == 0 { FAILED } else { status };
        }
        let _ = client.replies.send(FromJob::Exit(status));
        true
    }

    /// A QEMU that has failed ends the whole cluster instead.
    pub(super) fn lose(&mut self, guest: usize, end: End) {
        self.down.insert(guest);
        let words = format!(
            "guest{} went down before the command ended",
            self.numbers.start + guest
        );
        for client in self
            .clients
            .values()
            .filter(|it| end == End::Clean && it.guest == Some(guest))
        {
            let _ = client.replies.send(FromJob::Note(words.clone()));
            let _ = client.replies.send(FromJob::Exit(WENT_DOWN));
        }
    }

    /// Gives the clients the cluster's last words. A failure that no one is there to hear waits for
    /// the next client.
    pub(super) fn close(mut self, words: &str, status: u8, queue: &Queue) {
        let until = queue.now() + self.idle;
        while self.is_open() && self.clients.is_empty() && !words.is_empty() {
            match queue.next(Some(until)) {
                Some(Input::Client(id, Visit::Open(_, replies))) => {
                    self.clients.insert(
                        id,
                        Client {
                            replies,
                            guest: None,
                        },
                    );
                }
                None | Some(Input::Event(Event::Signal(_))) => return,
                Some(_) => {}
            }
        }
        self.dir = None;
        for Client { replies, guest } in self.clients.values() {
            let _ = replies.send(FromJob::Output(Stream::Err, words.into()));
            match guest {
                Some(_) => answer(replies, "the cluster has ended"),
                None => drop(replies.send(FromJob::Exit(status))),
            }
        }
        let until = queue.now() + FAREWELL_TIME;
        while let Some(input) = (!self.clients.is_empty())
            .then(|| queue.next(Some(until)))
            .flatten()
        {
            if let Input::Client(id, Visit::Close) = input {
                self.clients.remove(&id);
            }
        }
    }
}
