// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The requests that are outstanding in a whole network, and the findings about them.

use super::{
    access::Access,
    backlog::Backlog,
    budget::Budget,
    finding::{Call, Check, Condition, Finding, Mistake, Party, Reporter},
    mistakes::STALE_REGION,
    path::{Path, QpAddress},
    race,
    request::{Ordering, Request, RequestId, Verb},
};
use crate::{memory::Span, trace::NicName};
use ferry_abi::io::Sge;
use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

/// A request is compared with so many of the newest.
const WINDOW: usize = 256;
/// A request waits no longer than this for a guest's answer.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
const MOST_QUESTIONS: usize = 4;
/// Of a long request, a guest is asked about so many parts.
const MOST_PARTS: usize = 1024;
/// Requests that would take more memory than this together go unchecked.
const MOST_BYTES: usize = 256 << 20;

/// What a request finds at its peer.
#[derive(Default)]
pub(crate) struct Target {
    /// The range in its region, which is not a window, and its memory.
    pub(crate) range: Option<(Sge, Vec<Span>)>,
    /// The start of what a read would return.
    pub(crate) data: Vec<u8>,
    /// That of the QP which it goes to, or else of one that names its QP.
    pub(crate) path: Option<Path>,
}

/// A request whose peer has not been looked at.
pub(crate) struct Unexamined {
    pub(crate) number: u64,
    pub(crate) nic: usize,
    pub(crate) peer: QpAddress,
    pub(crate) remote: Option<Sge>,
    /// How many bytes of the peer's are wanted.
    pub(crate) wanted: usize,
    pub(crate) path: Option<Path>,
}

/// Its lock is the last that anyone takes.
pub(crate) struct Checker {
    checks: Vec<Check>,
    reporter: Reporter,
    /// By their numbers, which are in the order of posting, and start at 1.
    pub(super) requests: BTreeMap<u64, Request>,
    pub(super) numbers: BTreeMap<(usize, RequestId), u64>,
    pub(super) posted: u64,
    pub(super) unexamined: VecDeque<Unexamined>,
    /// The memory that they take.
    bytes: usize,
    /// After a pause requests are held for long, and in steady traffic briefly.
    ordered_holds: Budget,
    /// These get more, since a request is overtaken only while it is held.
    unordered_holds: Budget,
    pub(super) questions: Budget,
    pub(crate) backlog: Backlog,
}

impl Checker {
    pub(crate) fn new(checks: &[Check], reporter: Reporter) -> Self {
        Self {
            checks: checks.into(),
            reporter,
            requests: BTreeMap::new(),
            numbers: BTreeMap::new(),
            posted: 0,
            unexamined: VecDeque::new(),
            bytes: 0,
            ordered_holds: Budget::new(10, Duration::from_millis(100)),
            unordered_holds: Budget::new(32, Duration::from_millis(100)),
            questions: Budget::new(3, Duration::from_millis(200)),
            backlog: Backlog::default(),
        }
    }

    pub(super) fn holds(&mut self, ordering: Ordering) -> &mut Budget {
        match ordering {
            Ordering::None => &mut self.unordered_holds,
            Ordering::Queue { .. } => &mut self.ordered_holds,
        }
    }

    pub(super) fn report(
        &mut self,
        mistake: &'static Mistake,
        parties: Vec<Party>,
        detail: String,
    ) {
        self.submit(Finding {
            mistake,
            parties,
            detail,
            condition: None,
        });
    }

    /// Gives a finding or a suspicion to the reporter, and says whether the reporter has got it.
    pub(super) fn submit(&mut self, finding: Finding) -> bool {
        let is_taken =
            self.checks.contains(&finding.mistake.check) && self.backlog.add(&finding, self.posted);
        if is_taken {
            (self.reporter)(finding);
        }
        is_taken
    }

    /// The memory that is left for more requests.
    pub(super) fn room(&self) -> usize {
        MOST_BYTES.saturating_sub(self.bytes)
    }

    pub(super) fn add(&mut self, request: Request) {
        self.remove(request.nic, request.post.id);
        self.posted += 1;
        self.bytes += request.size();
        self.numbers
            .insert((request.nic, request.post.id), self.posted);
        self.requests.insert(self.posted, request);
    }

    pub(super) fn find(&mut self, nic: usize, id: RequestId) -> Option<&mut Request> {
        self.requests.get_mut(self.numbers.get(&(nic, id))?)
    }

    pub(super) fn remove(&mut self, nic: usize, id: RequestId) {
        let request = self
            .numbers
            .remove(&(nic, id))
            .and_then(|it| self.requests.remove(&it));
        self.bytes -= request.map_or(0, |request| request.size());
    }

    /// Drops the data of a request, which has then been compared for the last time.
    pub(super) fn drop_data(&mut self, nic: usize, id: RequestId) {
        let data = self
            .find(nic, id)
            .map(|request| std::mem::take(&mut request.data));
        self.bytes -= data.map_or(0, |data| data.len());
    }

    /// A request is held until it has been examined. So none is given out while the backlog is
    /// long, which stops the programs before they overwrite the records that the findings need.
    pub(crate) fn next_unexamined(&mut self) -> Option<Unexamined> {
        if self.backlog.is_long(self.posted) {
            return None;
        }
        self.unexamined.pop_front()
    }

    /// Looks at a request together with what it finds at the NIC `to`, if there is one.
    pub(crate) fn examine(
        &mut self,
        number: u64,
        to: Option<(usize, NicName, Target)>,
        now: Duration,
    ) {
        if let Some((nic, name, target)) = to {
            target
                .path
                .into_iter()
                .for_each(|far| self.compare_paths(number, name, &far));
            let range = target.range.filter(|_| self.room() > 0);
            let Some(request) = self.requests.get_mut(&number) else {
                return;
            };
            if let Some((range, spans)) = range {
                self.bytes -= request.size();
                request.remote = Some((Access::new(nic, &spans), nic, range.key.0));
                request.data.extend(target.data);
                self.bytes += request.size();
                self.ask_about_mapping(number, name, (range, &spans), now);
            }
        }
        self.find_races(number);
    }

    fn compare_paths(&mut self, number: u64, nic: NicName, far: &Path) {
        let Some(request) = self.requests.get(&number) else {
            return;
        };
        let Some(near) = request.post.path else {
            return;
        };
        let reads = matches!(request.post.verb, Verb::Read | Verb::Atomic);
        let disagreements = near.disagreements(far, reads);
        if disagreements.is_empty() {
            return;
        }
        let end = |nic, QpAddress { qp, .. }, which| Party {
            nic,
            text: format!("qp {qp:#x}: {which}"),
            call: Call::Modify(qp),
        };
        let parties = vec![
            request.party(),
            end(request.name, near.own, "this end"),
            end(nic, far.own, "the peer"),
        ];
        for (mistake, detail) in disagreements {
            self.report(mistake, parties.clone(), detail);
        }
    }

    /// Only its guest knows what a process has mapped. The poster's own buffers are looked at there.
    fn ask_about_mapping(
        &mut self,
        number: u64,
        nic: NicName,
        (range, spans): (Sge, &[Span]),
        now: Duration,
    ) {
        let newest = self.requests.values().rev().take(WINDOW);
        let is_busy = newest.filter(|it| it.asked.is_some()).count() >= MOST_QUESTIONS;
        let Some(request) = self.requests.get(&number) else {
            return;
        };
        if is_busy
            || request.has_begun
            || spans.is_empty()
            || self.questions.credit(now) < Duration::from_millis(10)
        {
            return;
        }
        let (key, address) = (range.key.0, range.addr.get());
        let text = format!("region {key:#x}");
        let parties = vec![
            request.party(),
            Party {
                nic,
                text,
                call: Call::Register(key),
            },
        ];
        let parts = spans
            .iter()
            .take(MOST_PARTS)
            .map(|it| (it.address, it.length as u64))
            .collect();
        let condition = Some(Condition::Unmapped {
            request: number,
            key,
            address,
            parts,
        });
        if self.submit(Finding {
            mistake: &STALE_REGION,
            parties,
            detail: String::new(),
            condition,
        }) {
            self.requests
                .entry(number)
                .and_modify(|request| request.asked = Some(now));
        }
    }

    /// A guest has answered. Says whether the request has been waiting for that all the time.
    pub(crate) fn release(&mut self, number: u64, now: Duration) -> bool {
        let Some(request) = self.requests.get_mut(&number) else {
            return false;
        };
        request
            .asked
            .take()
            .into_iter()
            .for_each(|asked| self.questions.pay(asked, now));
        !request.has_begun
    }

    /// Reports the request with each other that it races with, since those may come from several
    /// places in a program.
    fn find_races(&mut self, number: u64) {
        let Some(request) = self.requests.get_mut(&number) else {
            return;
        };
        request.is_examined = true;
        if request.has_begun {
            return;
        }
        let request = &self.requests[&number];
        let mut races = Vec::new();
        for (&its, other) in self.requests.iter().rev().take(WINDOW) {
            if its == number || !other.is_examined || other.has_begun {
                continue;
            }
            let (earlier, later) = if its < number {
                ((its, other), request)
            } else {
                ((number, request), other)
            };
            if let Some((mistake, address)) = race::between(earlier, later) {
                races.push((mistake, vec![later.party(), earlier.1.party()], address));
            }
        }
        for (mistake, parties, address) in races {
            self.report(mistake, parties, format!("they meet at {address:#x}"));
        }
    }
}
