// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Answers `ferry ctl`.

use super::{check::Findings, engine::Engine, recording, vfio};
use anyhow::{Context, Result};
use ferry_device::{Fault, FaultError};
use ferry_protocol::control::{self, Action, Answer, Inspection, Question, Tagged};
use std::{
    io::BufReader,
    ops::Range,
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

/// How long the answer to `kill` is given to reach a guest, before its channel breaks.
const LAST_WORDS: Duration = Duration::from_millis(200);

pub(super) struct Server {
    pub(super) engine: Arc<Engine>,
    /// The numbers of the NICs' guests.
    pub(super) guests: Range<usize>,
    pub(super) per_guest: usize,
    /// The NICs that their guests have.
    pub(super) served: Vec<usize>,
    pub(super) findings: Option<Findings>,
    /// The process is also a run's switch, so `kill` ends only the NICs.
    pub(super) has_ethernet_of_a_run: bool,
    pub(super) is_killed: AtomicBool,
}

fn figures(figures: impl IntoIterator<Item = (&'static str, u64)>) -> Vec<String> {
    figures
        .into_iter()
        .map(|(name, value)| format!("{name} {value}"))
        .collect()
}

impl Server {
    /// The lines that `describe` gives for one guest's NICs or for all, each with its NIC's name.
    fn per_guest(&self, wanted: Option<usize>, describe: impl Fn(usize) -> Vec<String>) -> Answer {
        let mut nics: Vec<_> = self
            .served
            .iter()
            .map(|&nic| (nic, self.engine.network.name(nic)))
            .collect();
        if let Some(wanted) = wanted {
            nics.retain(|(_, name)| name.guest == wanted);
            if !self.guests.contains(&wanted) {
                return Err(FaultError::Guest(wanted).to_string());
            } else if nics.is_empty() {
                return Err(format!("guest{wanted} has no emulated device"));
            }
        }
        let lines = nics.into_iter().flat_map(|(nic, name)| {
            describe(nic)
                .into_iter()
                .map(move |line| format!("{name} {line}\n"))
        });
        Ok(lines.collect())
    }

    fn inject(&self, specs: &[String]) -> Answer {
        let network = &self.engine.network;
        let faults = specs
            .iter()
            .map(|spec| Fault::parse(spec, self.guests.clone())?.check_nics(self.per_guest));
        let faults: Vec<_> = faults
            .collect::<Result<_, _>>()
            .map_err(|why| why.to_string())?;
        if faults.iter().any(Fault::needs_packets) && !network.has_packets() {
            return Err("a packet fault needs a run with --device roce --link packets".into());
        }
        faults.iter().for_each(|fault| network.inject(fault));
        Ok(String::new())
    }

    fn inspect(&self) -> Inspection {
        if self.is_killed.load(Relaxed) {
            return Inspection {
                recording_failure: recording::failure(),
                ..Default::default()
            };
        }
        let network = &self.engine.network;
        let explanation = [network.take_failures(), network.describe_waits()].concat();
        let findings = self
            .findings
            .iter()
            .flat_map(|it| it.take(&self.engine))
            .collect();
        let mut found = Inspection {
            explanation,
            findings,
            ..Default::default()
        };
        found.recording_failure = recording::failure();
        for &nic in &self.served {
            let name = network.name(nic).to_string();
            if let Some(fault) = network.memory(nic).faults().first {
                found
                    .dma_faults
                    .push((name.clone(), format!("made its device try a {fault}")));
            }
            let counters = network.counters(nic).into_iter();
            found.counters.insert(
                name,
                counters.map(|(key, value)| (key.into(), value)).collect(),
            );
        }
        found
    }

    fn answer(&self, question: &Question) -> Answer {
        let network = &self.engine.network;
        if self.is_killed.load(Relaxed) && !matches!(question, Question::Inspect) {
            return Err("the device has been killed".into());
        }
        match question {
            Question::Prepare { seed, faults } => {
                seed.iter().for_each(|&seed| network.reseed(seed));
                network.take_failures();
                self.inject(faults)
            }
            Question::Inspect => {
                serde_json::to_string(&self.inspect()).map_err(|why| why.to_string())
            }
            Question::User(Action::Counters { guest, names }) => {
                let known = network.counters(0);
                if let Some(name) = names
                    .iter()
                    .find(|name| known.iter().all(|counter| counter.0 != *name))
                {
                    return Err(format!("there is no counter '{name}'"));
                }
                let wanted = |counter: &(&str, u64)| {
                    names.is_empty() || names.iter().any(|name| name == counter.0)
                };
                self.per_guest(*guest, |nic| {
                    figures(network.counters(nic).into_iter().filter(wanted))
                })
            }
            Question::User(Action::Objects { guest, count }) => self.per_guest(*guest, |nic| {
                if *count {
                    figures(network.object_counts(nic))
                } else {
                    network.describe_objects(nic)
                }
            }),
            Question::User(Action::Fault { specs }) => self.inject(specs),
            Question::User(Action::Kill) => Ok(String::new()),
        }
    }

    fn kill(&self) {
        self.is_killed.store(true, Relaxed);
        let _ = vfio::hang_up();
        if !self.has_ethernet_of_a_run {
            thread::sleep(LAST_WORDS);
            // No inspection can follow, so the status has to tell of an incomplete trace.
            if let Some(why) = recording::failure() {
                print_notice!("{why}");
                std::process::exit(ferry_protocol::FAILED.into());
            }
            std::process::exit(0);
        }
    }

    fn converse(&self, stream: &UnixStream) {
        let mut reader = BufReader::new(stream);
        while let Some(Tagged { id, body: question }) = control::receive(&mut reader) {
            let body = self.answer(&question);
            // A fault may have made work.
            self.engine.wake();
            let sent = control::send(stream, &Tagged { id, body });
            if matches!(question, Question::User(Action::Kill)) {
                self.kill();
            } else if sent.is_err() {
                return;
            }
        }
    }

    pub(super) fn serve(self, socket: &Path) -> Result<()> {
        let listener = UnixListener::bind(socket)
            .with_context(|| format!("cannot listen at {}", socket.display()))?;
        let server = Arc::new(self);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = server.clone();
                thread::spawn(move || server.converse(&stream));
            }
        });
        Ok(())
    }
}
