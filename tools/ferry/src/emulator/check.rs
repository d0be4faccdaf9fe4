// SPDX-License-Identifier: GPL-2.0

//! Completes the model's findings with what the guests know, and keeps them until the run asks.

use super::Engine;
use crate::{
    channel,
    check::{Call, Caller, Finding, Question, Source, StaleUse},
    run_dir,
};
use anyhow::Result;
use ferry_device::{Condition, Mistake, NicName, Reporter, STALE_REGION};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use std::{
    collections::{BTreeMap, HashMap},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

/// A guest that takes longer is not asked again.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const MOST_FINDINGS: usize = 200;

enum Message {
    Found(ferry_device::Finding),
    Take(mpsc::Sender<Vec<Finding>>),
}

/// The way to the thread that has the findings.
pub(super) struct Findings(mpsc::Sender<Message>);

/// That thread, before it starts.
pub(super) struct Collector {
    messages: mpsc::Receiver<Message>,
    /// By the guests' numbers.
    agents: BTreeMap<usize, Arc<Mutex<Option<UnixStream>>>>,
    found: Vec<Finding>,
    /// For each of the model's series, the place in `found` of its last finding.
    series: HashMap<usize, usize>,
}

impl Findings {
    /// `guests` has the index and the number of each that is checked.
    pub(super) fn new(
        dir: &Path,
        guests: impl Iterator<Item = (usize, usize)>,
    ) -> Result<(Self, Collector)> {
        let ((sender, messages), mut agents) = (mpsc::channel(), BTreeMap::new());
        for (index, number) in guests {
            let listener = UnixListener::bind(dir.join(run_dir::check_socket(index)))?;
            let agent: Arc<Mutex<_>> = Arc::clone(agents.entry(number).or_default());
            thread::spawn(move || {
                listener.incoming().for_each(|stream| *agent.lock() = stream.ok())
            });
        }
        Ok((
            Self(sender),
            Collector { messages, agents, found: Vec::new(), series: HashMap::new() },
        ))
    }

    pub(super) fn reporter(&self) -> Reporter {
        let sender = self.0.clone();
        Box::new(move |finding| drop(sender.send(Message::Found(finding))))
    }

    pub(super) fn take(&self, engine: &Engine) -> Vec<Finding> {
        engine.network.check_objects();
        let (reply, answer) = mpsc::channel();
        let _ = self.0.send(Message::Take(reply));
        answer.recv().unwrap_or_default()
    }
}

/// The line about who has made a call.
fn by(verb: &str, Caller { process, pid, file, address, function, .. }: &Caller) -> String {
    let (process, name) =
        (process.escape_debug(), file.rsplit('/').next().unwrap_or(file).escape_debug());
    let place = match function {
        _ if file.is_empty() => String::new(),
        Some(function) => format!(" in {} ({name}+{address:#x})", function.escape_debug()),
        None => format!(" at {name}+{address:#x}"),
    };
    format!("  {verb} by {process} (pid {pid}){place}")
}

fn verb(call: ferry_device::Call) -> &'static str {
    match call {
        ferry_device::Call::Post { .. } => "posted",
        ferry_device::Call::Modify(_) => "set up",
        ferry_device::Call::Deregister(_) => "deregistered",
        ferry_device::Call::DestroyAh(_) => "destroyed",
        ferry_device::Call::Register(_) => "registered",
    }
}

fn unmapped(address: u64) -> String {
    format!("the process no longer has the registered page at {address:#x}")
}

/// Each party has its NIC, its words, what was done to it, and by whom.
fn compose(
    mistake: &Mistake,
    parties: Vec<(NicName, String, &str, Source)>,
    detail: String,
) -> Finding {
    let (kind, summary) = (mistake.check.name().into(), mistake.summary.into());
    let guest = parties.first().map_or(String::new(), |(nic, ..)| format!("guest{}", nic.guest));
    let mut finding = Finding { kind, summary, guest, count: 1, ..Default::default() };
    for (nic, text, verb, source) in parties {
        let caller = if let Source::Known(caller) = source { Some(caller) } else { None };
        let id = caller.as_ref().and_then(|it| it.wr_id).map(|id| format!(", wr_id {id:#x}"));
        finding.details.push(format!("{nic} {text}{}", id.unwrap_or_default()));
        finding.details.extend(caller.iter().map(|caller| by(verb, caller)));
        finding.callers.extend(caller);
    }
    finding.details.extend(Some(detail).filter(|detail| !detail.is_empty()));
    finding.details.push(format!("to mend it: {}", mistake.cure));
    finding
}

impl Collector {
    fn ask<T: DeserializeOwned>(&self, guest: usize, question: Question) -> Option<T> {
        let mut agent = self.agents.get(&guest)?.lock();
        let mut stream = agent.take()?;
        stream
            .set_read_timeout(Some(ANSWER_TIMEOUT))
            .and_then(|()| channel::send(&stream, &question))
            .ok()?;
        channel::receive(&mut stream).inspect(|_| *agent = Some(stream))
    }

    /// Returns its place.
    fn add(&mut self, finding: Finding) -> Option<usize> {
        let place = self.found.iter().position(|other| other.is_like(&finding));
        match place {
            Some(place) => self.found[place].count += finding.count,
            None if self.found.len() < MOST_FINDINGS => self.found.push(finding),
            None => return None,
        }
        place.or(Some(self.found.len() - 1))
    }

    /// Returns what there is to say of a suspicion, if it is true.
    fn confirm(
        &self,
        guest: usize,
        condition: Condition,
        detail: String,
        engine: &Engine,
    ) -> Option<String> {
        match condition {
            Condition::Unmapped { request, key, address, parts } => {
                let page: Option<u64> =
                    self.ask(guest, Question::Unmapped { key, address, parts }).flatten();
                let has_waited = engine.network.release(request);
                page.filter(|_| has_waited).map(unmapped)
            }
            Condition::Unpolled { qp, is_send, least } => {
                let polled: u64 =
                    self.ask::<Option<_>>(guest, Question::Polled { qp, is_send })??;
                (polled < least).then(|| format!("{detail}, of which {polled} were polled"))
            }
        }
    }

    fn take_in(&mut self, finding: ferry_device::Finding, engine: &Engine) -> Option<()> {
        let ferry_device::Finding { mistake, series, parties, mut detail, condition } = finding;
        if let Some(condition) = condition {
            detail = self.confirm(parties.last()?.nic.guest, condition, detail, engine)?;
        }
        let mut described = Vec::new();
        for group in parties.chunk_by(|one, other| one.nic == other.nic) {
            let calls = group.iter().map(|party| Call(party.call)).collect();
            let sources: Vec<Source> =
                self.ask(group[0].nic.guest, Question::Sources(calls)).unwrap_or_default();
            let sources = sources.into_iter().chain(std::iter::repeat_with(|| Source::Unknown));
            described.extend(
                group
                    .iter()
                    .zip(sources)
                    .map(|(it, by)| (it.nic, it.text.clone(), verb(it.call), by)),
            );
        }
        // A process that ends, or is killed, may leave requests outstanding.
        if described.iter().any(|(.., source)| matches!(source, Source::CleanUp)) {
            return None;
        }
        let place = self.add(compose(mistake, described, detail))?;
        self.series.insert(series, place).map(drop)
    }

    fn take_stale_uses(&mut self, guest: usize, is_wanted: bool) {
        let uses: Vec<StaleUse> = self.ask(guest, Question::StaleUses).unwrap_or_default();
        for StaleUse { is_receive, qp, key, address, count, poster, registrar } in
            uses.into_iter().filter(|_| is_wanted)
        {
            let queue = if qp == 0 { "srq".into() } else { format!("qp {qp:#x}") };
            let (nic, what) =
                (NicName { guest, unit: None }, if is_receive { "a receive" } else { "a request" });
            let parties = vec![
                (nic, format!("{queue}: {what}"), "posted", Source::Known(poster)),
                (nic, format!("region {key:#x}"), "registered", registrar),
            ];
            self.add(Finding { count, ..compose(&STALE_REGION, parties, unmapped(address)) });
        }
    }

    /// `wants_stale` says whether that kind is checked, which the guests find by themselves.
    pub(super) fn run(mut self, engine: &Engine, wants_stale: bool) {
        while let Ok(message) = self.messages.recv() {
            match message {
                Message::Found(finding) => drop(self.take_in(finding, engine)),
                Message::Take(reply) => {
                    for (series, count) in engine.network.take_repeats() {
                        self.series
                            .get(&series)
                            .into_iter()
                            .for_each(|&it| self.found[it].count += count);
                    }
                    self.series.clear();
                    for guest in Vec::from_iter(self.agents.keys().copied()) {
                        self.take_stale_uses(guest, wants_stale);
                    }
                    let _ = reply.send(std::mem::take(&mut self.found));
                }
            }
        }
    }
}
