// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Completes the model's findings with what the guests know, and keeps them until the run asks.

use super::engine::Engine;
use anyhow::Result;
use ferry_device::{Condition, Mistake, NicName, Reporter, STALE_MR};
use ferry_protocol::{
    channel,
    check::{BATCH, Call, Caller, Finding, Identity, Lookup, Place, Question, Source, StaleUse},
    run_dir,
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// Findings are gathered for this long, since each question takes a guest's CPU from its program.
const GATHER_TIME: Duration = Duration::from_millis(50);

enum Message {
    Found(ferry_device::Finding),
    Take(mpsc::Sender<Vec<Finding>>),
}

/// The messages that are dealt with together.
#[derive(Default)]
struct Batch {
    findings: Vec<ferry_device::Finding>,
    /// The number of those, and of the suspicions that have come after the first and were false.
    unacknowledged: usize,
    reply: Option<mpsc::Sender<Vec<Finding>>>,
}

/// The way to the thread that has the findings.
pub(super) struct Findings(mpsc::Sender<Message>);

/// That thread, before it starts.
pub(super) struct Collector {
    messages: mpsc::Receiver<Message>,
    /// By the guests' numbers.
    agents: BTreeMap<usize, Arc<Mutex<Option<UnixStream>>>>,
    found: Vec<Finding>,
    /// Where each is in `found`.
    indices: HashMap<Identity, usize>,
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
                listener
                    .incoming()
                    .for_each(|stream| *agent.lock() = stream.ok())
            });
        }
        Ok((
            Self(sender),
            Collector {
                messages,
                agents,
                found: Vec::new(),
                indices: HashMap::new(),
            },
        ))
    }

    pub(super) fn reporter(&self) -> Reporter {
        let sender = self.0.clone();
        Box::new(move |finding| drop(sender.send(Message::Found(finding))))
    }

    pub(super) fn take(&self, engine: &Engine) -> Vec<Finding> {
        engine.network.suspect_cq_overruns();
        let (reply, answer) = mpsc::channel();
        let _ = self.0.send(Message::Take(reply));
        answer.recv().unwrap_or_default()
    }
}

/// The line about who has made a call.
fn by(
    verb: &str,
    Caller {
        process,
        pid,
        file,
        address,
        function,
        ..
    }: &Caller,
) -> String {
    let (process, name) = (
        process.escape_debug(),
        file.rsplit('/').next().unwrap_or(file).escape_debug(),
    );
    let place = match function {
        _ if file.is_empty() => String::new(),
        Some(function) => format!(" in {} ({name}+{address:#x})", function.escape_debug()),
        None => format!(" at {name}+{address:#x}"),
    };
    format!("  {verb} by {process} (pid {pid}){place}")
}

fn verb(call: ferry_device::Call) -> &'static str {
    match call {
        ferry_device::Call::PostSend { .. } => "posted",
        ferry_device::Call::ModifyQp(_) => "set up",
        ferry_device::Call::DeregMr(_) => "deregistered",
        ferry_device::Call::DestroyAh { .. } => "destroyed",
        ferry_device::Call::RegMr(_) => "registered",
    }
}

/// A call in the form that a guest's agent knows.
fn message(call: ferry_device::Call) -> Call {
    match call {
        ferry_device::Call::PostSend {
            qp_num: qp,
            ordinal,
            address,
        } => Call::Post {
            qp,
            ordinal,
            address,
        },
        ferry_device::Call::ModifyQp(qp) => Call::Modify(qp),
        ferry_device::Call::DeregMr(key) => Call::Deregister(key),
        ferry_device::Call::DestroyAh { ah, qp_num: qp } => Call::DestroyAh { ah, qp },
        ferry_device::Call::RegMr(key) => Call::Register(key),
    }
}

fn qp_of(call: ferry_device::Call) -> Option<u32> {
    match call {
        ferry_device::Call::PostSend { qp_num: qp, .. } | ferry_device::Call::ModifyQp(qp) => {
            Some(qp)
        }
        _ => None,
    }
}

fn unmapped(address: u64) -> String {
    format!("the process no longer has the registered page at {address:#x}")
}

/// A request or an object that is involved, with what its guest knows of it.
struct Participant {
    nic: NicName,
    text: String,
    qp: Option<u32>,
    /// What its caller has done to it.
    verb: &'static str,
    source: Source,
}

impl Participant {
    fn caller(&self) -> Option<&Caller> {
        match &self.source {
            Source::Known(caller) => Some(caller),
            _ => None,
        }
    }

    fn place(&self) -> Place {
        let Caller {
            process,
            file,
            address,
            function,
            ..
        } = self.caller().cloned().unwrap_or_default();
        Place {
            process,
            file,
            address,
            function,
        }
    }
}

fn identify(mistake: &Mistake, parties: &[Participant]) -> Identity {
    let places = Vec::from_iter(parties.iter().map(Participant::place));
    let unplaced = parties.first().filter(|_| places[0].file.is_empty());
    let qp = unplaced.and_then(|party| Some((party.nic.to_string(), party.qp?)));
    Identity {
        summary: mistake.summary.into(),
        places,
        qp,
    }
}

/// The finding, before any occurrence has been counted.
fn compose(mistake: &Mistake, parties: &[Participant], detail: String) -> Finding {
    let mut details = Vec::new();
    for party in parties {
        let id = party
            .caller()
            .and_then(|it| it.wr_id)
            .map(|id| format!(", wr_id {id:#x}"));
        details.push(format!(
            "{} {}{}",
            party.nic,
            party.text,
            id.unwrap_or_default()
        ));
        details.extend(party.caller().map(|caller| by(party.verb, caller)));
    }
    if !detail.is_empty() {
        details.push(detail);
    }
    details.push(format!("to fix it: {}", mistake.fix));
    Finding {
        kind: mistake.check.name().into(),
        summary: mistake.summary.into(),
        guest: parties
            .first()
            .map_or(String::new(), |party| format!("guest{}", party.nic.guest)),
        details,
        callers: parties
            .iter()
            .filter_map(Participant::caller)
            .cloned()
            .collect(),
        count: 0,
        identity: identify(mistake, parties),
    }
}

/// For each party of a finding: the guest to ask, and what to ask it.
fn lookups(finding: &ferry_device::Finding) -> impl Iterator<Item = (usize, Lookup)> {
    use ferry_device::Call::{DeregMr as Deregister, DestroyAh, PostSend as Post};
    let post = finding
        .participants
        .first()
        .filter(|first| matches!(first.call, Post { .. }));
    finding.participants.iter().map(move |party| {
        let destroys = matches!(party.call, Deregister(_) | DestroyAh { .. });
        let after = post
            .filter(|post| destroys && post.nic == party.nic)
            .map(|it| message(it.call));
        (
            party.nic.guest,
            Lookup {
                call: message(party.call),
                after,
            },
        )
    })
}

impl Collector {
    /// `None` if the guest is down. A slow guest is waited for, since a question that is given up
    /// may be a mistake that goes unreported. The run has its own limit on that wait.
    fn ask<T: DeserializeOwned>(&self, guest: usize, question: Question) -> Option<T> {
        let mut agent = self.agents.get(&guest)?.lock();
        let mut stream = agent.take()?;
        channel::send(&stream, &question).ok()?;
        channel::receive(&mut stream).inspect(|_| *agent = Some(stream))
    }

    fn add(&mut self, mistake: &Mistake, parties: &[Participant], detail: String, count: u64) {
        let index = *self
            .indices
            .entry(identify(mistake, parties))
            .or_insert_with(|| {
                self.found.push(compose(mistake, parties, detail));
                self.found.len() - 1
            });
        self.found[index].count = self.found[index].count.saturating_add(count);
    }

    /// Returns a finding as it is, and a suspicion if it is true.
    fn confirm(
        &self,
        mut finding: ferry_device::Finding,
        engine: &Engine,
    ) -> Option<ferry_device::Finding> {
        let Some(condition) = finding.condition.take() else {
            return Some(finding);
        };
        let guest = finding.participants.last()?.nic.guest;
        finding.detail = match condition {
            Condition::Unmapped {
                wr_number: request,
                key,
                address,
                dma_ranges: parts,
            } => {
                let page: Option<u64> = self
                    .ask(
                        guest,
                        Question::Unmapped {
                            key,
                            address,
                            parts,
                        },
                    )
                    .flatten();
                let has_waited = engine.network.release_wr(request);
                page.filter(|_| has_waited).map(unmapped)?
            }
            Condition::Unpolled {
                qp_num: qp,
                is_send_cq: is_send,
                min_polled: least,
            } => {
                let polled: Option<u64> = self.ask(guest, Question::Polled { qp, is_send })?;
                let polled = polled.filter(|&polled| polled < least)?;
                format!("{}, of which {polled} were polled", finding.detail)
            }
        };
        Some(finding)
    }

    /// Asks about all the findings' calls together, and about each once: a program that makes a
    /// mistake in a loop is much faster than one question to its guest.
    fn find_sources(&self, findings: &[ferry_device::Finding]) -> HashMap<(usize, Lookup), Source> {
        let mut wanted = BTreeMap::<usize, HashSet<Lookup>>::new();
        for (guest, lookup) in findings.iter().flat_map(lookups) {
            wanted.entry(guest).or_default().insert(lookup);
        }
        let mut sources = HashMap::new();
        for (guest, lookups) in wanted {
            for batch in Vec::from_iter(lookups).chunks(BATCH) {
                let answer: Vec<Source> = self
                    .ask(guest, Question::Sources(batch.into()))
                    .unwrap_or_default();
                sources.extend(batch.iter().map(|&lookup| (guest, lookup)).zip(answer));
            }
        }
        sources
    }

    fn take_in(&mut self, findings: Vec<ferry_device::Finding>) {
        let sources = self.find_sources(&findings);
        for finding in findings {
            let describe = |(party, lookup): (&ferry_device::Participant, _)| Participant {
                nic: party.nic,
                text: party.text.clone(),
                qp: qp_of(party.call),
                verb: verb(party.call),
                source: sources.get(&lookup).cloned().unwrap_or(Source::Unknown),
            };
            let parties = Vec::from_iter(
                finding
                    .participants
                    .iter()
                    .zip(lookups(&finding))
                    .map(describe),
            );
            // A process that ends, or is killed, may leave requests outstanding.
            if !parties
                .iter()
                .any(|party| matches!(party.source, Source::CleanUp))
            {
                self.add(finding.mistake, &parties, finding.detail, 1);
            }
        }
    }

    fn add_stale_use(&mut self, guest: usize, stale: StaleUse) {
        let StaleUse {
            is_receive,
            qp,
            key,
            address,
            count,
            poster,
            registrar,
        } = stale;
        let nic = NicName { guest, unit: None };
        let queue = if qp == 0 {
            "srq".into()
        } else {
            format!("qp {qp:#x}")
        };
        let what = if is_receive { "a receive" } else { "a request" };
        let request = Participant {
            nic,
            text: format!("{queue}: {what}"),
            qp: Some(qp),
            verb: "posted",
            source: Source::Known(poster),
        };
        let region = Participant {
            nic,
            text: format!("mr {key:#x}"),
            qp: None,
            verb: "registered",
            source: Source::Known(registrar),
        };
        self.add(&STALE_MR, &[request, region], unmapped(address), count);
    }

    fn take_stale_uses(&mut self, guest: usize, is_wanted: bool) {
        loop {
            let uses: Vec<StaleUse> = self.ask(guest, Question::StaleUses).unwrap_or_default();
            let is_last = uses.len() < BATCH;
            for stale in uses.into_iter().filter(|_| is_wanted) {
                self.add_stale_use(guest, stale);
            }
            if is_last {
                return;
            }
        }
    }

    fn take_all(&mut self, engine: &Engine, wants_stale: bool) -> Vec<Finding> {
        for (mistake, count) in engine.network.take_unreported() {
            let detail = "these came faster than the guests could say who had made them";
            self.add(mistake, &[], detail.into(), count);
        }
        for guest in Vec::from_iter(self.agents.keys().copied()) {
            self.take_stale_uses(guest, wants_stale);
        }
        self.indices.clear();
        std::mem::take(&mut self.found)
    }

    fn sweep(&self) {
        for agent in self.agents.values() {
            if let Some(stream) = &*agent.lock() {
                // A guest that is down has nothing to sweep.
                let _ = channel::send(stream, &Question::Sweep);
            }
        }
    }

    /// Waits until there is something to do, or it is time for a sweep. `None` if the device has ended.
    fn gather(&self, engine: &Engine) -> Option<Batch> {
        let mut batch = Batch::default();
        let mut end = Instant::now() + SWEEP_INTERVAL;
        // Once the time is up, this goes on until the queue is empty, which a sweep relies on.
        loop {
            match self
                .messages
                .recv_timeout(end.saturating_duration_since(Instant::now()))
            {
                Ok(Message::Found(finding)) => {
                    batch.unacknowledged += 1;
                    batch.findings.extend(self.confirm(finding, engine));
                    if batch.findings.is_empty() {
                        engine
                            .network
                            .acknowledge_findings(std::mem::take(&mut batch.unacknowledged));
                    } else {
                        end = end.min(Instant::now() + GATHER_TIME);
                    }
                }
                Ok(Message::Take(reply)) => {
                    return Some(Batch {
                        reply: Some(reply),
                        ..batch
                    });
                }
                Err(RecvTimeoutError::Timeout) => return Some(batch),
                Err(RecvTimeoutError::Disconnected) => return None,
            }
        }
    }

    /// `wants_stale` says whether that kind is checked, which the guests find by themselves.
    pub(super) fn run(mut self, engine: &Engine, wants_stale: bool) {
        let mut swept = Instant::now();
        while let Some(batch) = self.gather(engine) {
            self.take_in(batch.findings);
            engine.network.acknowledge_findings(batch.unacknowledged);
            if let Some(reply) = batch.reply {
                let _ = reply.send(self.take_all(engine, wants_stale));
            } else if swept.elapsed() >= SWEEP_INTERVAL {
                self.sweep();
                swept = Instant::now();
            }
        }
    }
}
