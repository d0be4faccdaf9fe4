// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The device server's part of `ferry run --check`, which finds mistakes in how programs use RDMA.
//!
//! The model, which is the emulated NICs, reports each mistake as a *finding*, by QP numbers and MR
//! keys. A *suspicion* is a finding that a guest has yet to confirm. An *agent* is Ferry's process
//! in a guest. A thread, the [`Collector`], asks the guests' agents which process and function made
//! the calls involved. The collector merges the occurrences that come from the same place in a
//! program, and keeps the result until `ferry run` asks for it.

mod agents;
mod report;

use agents::Agents;
use anyhow::Result;
use ferry_device::{Check, Condition, Network, Reporter, STALE_MR};
use ferry_protocol::check::{BATCH, Finding, Question, Source, StaleUse};
use report::{Participant, Report};
use std::{
    path::Path,
    sync::mpsc::{self, RecvTimeoutError},
    time::{Duration, Instant},
};

/// How often the agents are told that they may forget the calls of processes that have ended. Such
/// a message is a *sweep*.
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// Findings are gathered for this long, since each question takes a guest's CPU from its program.
const GATHER_TIME: Duration = Duration::from_millis(50);

/// What the collector is sent.
enum Message {
    /// The model has a finding or a suspicion.
    Found(ferry_device::Finding),
    /// `ferry run` wants all findings so far, on this channel.
    Take(mpsc::Sender<Vec<Finding>>),
}

/// The messages that the collector handles together.
#[derive(Default)]
struct Batch {
    findings: Vec<ferry_device::Finding>,
    /// How many findings to acknowledge to the model afterwards. The number includes the suspicions
    /// that have proved false, since the model takes acknowledgements only in order.
    unacknowledged: usize,
    /// Set if `ferry run` has asked for all findings, which are to be sent here.
    reply: Option<mpsc::Sender<Vec<Finding>>>,
}

/// A handle to the [`Collector`], for other threads.
pub(super) struct Findings(mpsc::Sender<Message>);

/// The state of the thread that collects the findings.
pub(super) struct Collector {
    messages: mpsc::Receiver<Message>,
    agents: Agents,
    report: Report,
    /// Whether the check `stale-region` is on. The guests look for that mistake even if the check
    /// is off, and their answers are then dropped.
    reports_stale_mrs: bool,
}

/// Listens in `dir` for the agent of each guest that has emulated NICs. `is_emulated[i]` tells that
/// for the guest with the number `first_guest + i`. Returns a collector, for the caller to run on a
/// thread of its own, and a handle to it.
pub(super) fn open(
    dir: &Path,
    first_guest: usize,
    is_emulated: &[bool],
    checks: &[Check],
) -> Result<(Findings, Collector)> {
    let (sender, messages) = mpsc::channel();
    let collector = Collector {
        messages,
        agents: Agents::listen(dir, first_guest, is_emulated)?,
        report: Report::default(),
        reports_stale_mrs: checks.contains(&Check::StaleRegion),
    };
    Ok((Findings(sender), collector))
}

impl Findings {
    /// Returns the callback through which the model passes its findings to the collector.
    pub(super) fn reporter(&self) -> Reporter {
        let sender = self.0.clone();
        Box::new(move |finding| {
            // The collector ends only with the process.
            let _ = sender.send(Message::Found(finding));
        })
    }

    /// Returns the findings since the last call. This waits for the guests' answers.
    pub(super) fn take(&self, network: &Network) -> Vec<Finding> {
        // An EFA cannot see a CQ overrun, so the model now reports a suspicion for each CQ that may
        // have had one.
        network.suspect_cq_overruns();
        let (reply, answer) = mpsc::channel();
        let _ = self.0.send(Message::Take(reply));
        answer.recv().unwrap_or_default()
    }
}

fn describe_unmapped_page(address: u64) -> String {
    format!("the process no longer has the registered page at {address:#x}")
}

impl Collector {
    /// Handles messages until all senders are gone.
    pub(super) fn run(mut self, network: &Network) {
        let mut last_sweep = Instant::now();
        while let Some(batch) = self.gather(network) {
            self.add_findings(batch.findings);
            // The model delays new WRs while too many of its findings are unacknowledged.
            network.acknowledge_findings(batch.unacknowledged);
            if let Some(reply) = batch.reply {
                let _ = reply.send(self.take_all(network));
            } else if last_sweep.elapsed() >= SWEEP_INTERVAL {
                self.agents.sweep();
                last_sweep = Instant::now();
            }
        }
    }

    /// Waits until findings have been gathered, `ferry run` asks for them, or a sweep is due.
    /// Returns `None` if all senders are gone.
    fn gather(&self, network: &Network) -> Option<Batch> {
        let mut batch = Batch::default();
        let mut deadline = Instant::now() + SWEEP_INTERVAL;
        // After the deadline, the loop goes on until the channel is empty. A sweep relies on that,
        // since it deletes records that an earlier finding might need.
        loop {
            let timeout = deadline.saturating_duration_since(Instant::now());
            let finding = match self.messages.recv_timeout(timeout) {
                Ok(Message::Found(finding)) => finding,
                Ok(Message::Take(reply)) => {
                    batch.reply = Some(reply);
                    return Some(batch);
                }
                Err(RecvTimeoutError::Timeout) => return Some(batch),
                Err(RecvTimeoutError::Disconnected) => return None,
            };
            if let Some(confirmed) = self.confirm(finding, network) {
                batch.findings.push(confirmed);
            }
            if batch.findings.is_empty() {
                // The suspicion was false, and no older finding waits to be acknowledged, so this
                // one can be acknowledged at once.
                network.acknowledge_findings(1);
            } else {
                batch.unacknowledged += 1;
                deadline = deadline.min(Instant::now() + GATHER_TIME);
            }
        }
    }

    /// Asks a guest about a finding that is only a suspicion, and returns `None` unless the guest
    /// confirms it. Any other finding is returned as it is.
    fn confirm(
        &self,
        mut finding: ferry_device::Finding,
        network: &Network,
    ) -> Option<ferry_device::Finding> {
        let Some(condition) = finding.condition.take() else {
            return Some(finding);
        };
        // The guest to ask is that of the last of the WRs and objects involved.
        let guest = finding.participants.last()?.nic.guest;
        match condition {
            Condition::Unmapped {
                wr_number,
                key,
                address,
                dma_ranges,
            } => {
                let question = Question::Unmapped {
                    lkey: key,
                    address,
                    dma_ranges,
                };
                let unmapped_page: Option<u64> = self.agents.ask(guest, question).flatten();
                // The NIC holds the WR until this call or a timeout, so the call is needed whatever
                // the answer is. If the WR has gone ahead already, the memory may have been
                // unmapped only after the WR, and the answer proves nothing.
                let was_still_held = network.release_wr(wr_number);
                if !was_still_held {
                    return None;
                }
                finding.detail = describe_unmapped_page(unmapped_page?);
            }
            Condition::Unpolled {
                qp_num,
                is_send_cq,
                min_polled,
            } => {
                let question = Question::Polled { qp_num, is_send_cq };
                let polled: u64 = self.agents.ask(guest, question).flatten()?;
                if polled >= min_polled {
                    return None;
                }
                finding.detail = format!("{}, of which {polled} were polled", finding.detail);
            }
        }
        Some(finding)
    }

    /// Looks up who has made the calls of `findings`, and adds the findings to the report.
    fn add_findings(&mut self, findings: Vec<ferry_device::Finding>) {
        let sources = self.agents.find_sources(&findings);
        for finding in findings {
            let mut participants = Vec::new();
            for participant in &finding.participants {
                let source = sources.of(&finding, participant);
                participants.push(Participant::new(participant, source));
            }
            // A process that ends may leave WRs outstanding. The kernel then destroys its objects,
            // which is no mistake of the program's.
            let is_clean_up = participants
                .iter()
                .any(|participant| matches!(participant.source, Source::CleanUp));
            // The 1 below is the number of occurrences.
            if !is_clean_up {
                self.report
                    .add(finding.mistake, &participants, finding.detail, 1);
            }
        }
    }

    /// Fetches the uses of stale MRs that a guest has found by itself, in its programs' own posts.
    /// An MR is stale if its process has unmapped or replaced the registered pages.
    fn fetch_stale_uses(&mut self, guest: usize) {
        loop {
            let uses: Vec<StaleUse> = self
                .agents
                .ask(guest, Question::StaleUses)
                .unwrap_or_default();
            // An agent ends its answer once it has `BATCH` entries.
            let may_have_more = uses.len() >= BATCH;
            if self.reports_stale_mrs {
                for stale_use in uses {
                    let detail = describe_unmapped_page(stale_use.address);
                    let count = stale_use.count;
                    let participants = Participant::of_stale_use(guest, stale_use);
                    self.report.add(&STALE_MR, &participants, detail, count);
                }
            }
            if !may_have_more {
                return;
            }
        }
    }

    /// Completes the report, and returns its findings.
    fn take_all(&mut self, network: &Network) -> Vec<Finding> {
        for (mistake, count) in network.take_unreported() {
            let detail = "these occurred faster than the guests could look up their callers";
            // The model has only counted these occurrences, so no WRs or objects are known for
            // them.
            self.report.add(mistake, &[], detail.into(), count);
        }
        for guest in self.agents.guests() {
            self.fetch_stale_uses(guest);
        }
        self.report.take()
    }
}
