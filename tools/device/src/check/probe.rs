// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What one NIC tells the checker, and asks it.

use super::{
    access::Access,
    finding::{Call, Condition, Finding, Mistake, Party},
    mistakes::{AH_IN_USE, BUFFER_CHANGED, CQ_OVERRUN, QUEUE_STUCK, RECEIVE_IN_USE, REGION_IN_USE},
    request::{Ordering, Post, Request, RequestId, Verb},
    state::{ANSWER_TIMEOUT, Checker, Unexamined},
};
use crate::{
    error::KeyError,
    memory::{GuestMemory, Span},
    random::Seed,
    trace::NicName,
};
use fastrand::Rng;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

/// A request is held for this part of the time that has been saved up.
const HOLD_DIVISOR: u32 = 5;
/// A poster does nothing in less, so the time is rather saved up for a later request.
const SHORTEST_HOLD: Duration = Duration::from_micros(200);
/// The least time by which a request is overtaken, and between the pieces of a message.
const MARGIN: Duration = Duration::from_micros(100);
/// So much of each request is compared. Of one that is held for `LONG_HOLD`, far more is.
const COMPARED: [usize; 2] = [64 << 10, super::LONGEST as usize];
const LONG_HOLD: Duration = Duration::from_millis(2);
/// How often a request looks whether a guest has answered.
const ANSWER_INTERVAL: Duration = Duration::from_micros(300);

#[derive(Default)]
struct QpHistory {
    /// The number of its last request, and of the last that had a fence.
    last: u64,
    fence: u64,
    unsignalled: u32,
}

pub(crate) struct Probe {
    checker: Arc<Mutex<Checker>>,
    nic: usize,
    name: NicName,
    random: Rng,
    qps: BTreeMap<u32, QpHistory>,
    /// The keys that have been deregistered since the last reset. Some may be in use again.
    deregistered: BTreeSet<u32>,
}

impl Probe {
    pub(crate) fn new(checker: Arc<Mutex<Checker>>, nic: usize, name: NicName, seed: Seed) -> Self {
        let (qps, deregistered) = Default::default();
        let mut new = Self {
            checker,
            nic,
            name,
            random: Rng::with_seed(0),
            qps,
            deregistered,
        };
        new.reseed(seed);
        new
    }

    pub(crate) fn reseed(&mut self, seed: Seed) {
        self.random = seed.branch(u64::MAX).stream();
    }

    fn party(&self, text: String, call: Call) -> Party {
        Party {
            nic: self.name,
            text,
            call,
        }
    }

    /// A request has been posted. Its data is `inline`, or else it has the local memory `spans`.
    pub(crate) fn post(
        &mut self,
        post: Post,
        (inline, spans): (Option<&[u8]>, &[Span]),
        memory: &GuestMemory,
        now: Duration,
    ) {
        let (mut checker, history) = (self.checker.lock(), self.qps.entry(post.id.qp).or_default());
        if checker.room() == 0 {
            return;
        }
        let number = checker.posted + 1;
        let hold = checker.holds(post.ordering).credit(now) / HOLD_DIVISOR;
        let hold = if hold < SHORTEST_HOLD {
            Duration::ZERO
        } else {
            hold
        };
        let (release, previous) = (now + hold, std::mem::replace(&mut history.last, number));
        checker.holds(post.ordering).pay(now, release);
        match (post.ordering, checker.requests.get_mut(&previous)) {
            (Ordering::Queue { is_fenced: true }, _) => history.fence = number,
            (Ordering::None, Some(other)) if !other.has_begun && self.random.u8(..8) > 0 => {
                let later = other.release.max(release + hold.clamp(MARGIN, LONG_HOLD));
                other.release = later;
                checker.holds(post.ordering).pay(now, later);
            }
            _ => {}
        }
        let wanted = COMPARED[usize::from(hold >= LONG_HOLD)].min(checker.room() / 2);
        let data = match inline {
            Some(bytes) => bytes.into(),
            None if post.verb.sends_data() => memory.peek(spans, wanted),
            None => Vec::new(),
        };
        let wanted = if post.verb == Verb::Read { wanted } else { 0 };
        let Post {
            peer, remote, path, ..
        } = post;
        checker.unexamined.push_back(Unexamined {
            number,
            nic: self.nic,
            peer,
            remote,
            wanted,
            path,
        });
        checker.add(Request {
            nic: self.nic,
            name: self.name,
            post,
            local: (!spans.is_empty()).then(|| Access::new(self.nic, spans)),
            remote: None,
            data,
            writes_before: memory.finished_writes(),
            fence: history.fence,
            release,
            asked: None,
            is_examined: false,
            has_begun: false,
            psn: None,
        });
    }

    /// A request that is not checked itself has a fence.
    pub(crate) fn fence(&mut self, qp: u32) {
        self.qps.entry(qp).or_default().fence = self.checker.lock().posted + 1;
    }

    /// Follows every post to a queue of `depth` requests.
    pub(crate) fn count_signal(&mut self, id: RequestId, is_signalled: bool, depth: u32) {
        let run = &mut self.qps.entry(id.qp).or_default().unsignalled;
        *run = if is_signalled {
            0
        } else {
            run.saturating_add(1)
        };
        if *run == depth {
            let mut checker = self.checker.lock();
            let last = checker.find(self.nic, id).map(|request| request.party());
            let queue = self.party(format!("qp {:#x}", id.qp), Call::Modify(id.qp));
            let detail = format!("it holds {depth} requests, and only a completion makes room");
            checker.report(&QUEUE_STUCK, vec![last.unwrap_or(queue)], detail);
        }
    }

    /// Where to cut a message so that its end is placed first, if at all.
    pub(crate) fn draw_cut(&mut self, length: u32) -> Option<u32> {
        (length > 1 && self.random.bool()).then(|| self.random.u32(length / 2..length))
    }

    /// How long to wait between the two pieces.
    pub(crate) fn gap(&self, now: Duration) -> Duration {
        let mut checker = self.checker.lock();
        let holds = checker.holds(Ordering::None);
        let gap = (holds.credit(now) / HOLD_DIVISOR).clamp(MARGIN, LONG_HOLD);
        holds.pay(now, now + gap);
        gap
    }

    /// How much longer a request is held. If it is not, it has begun.
    pub(crate) fn hold(&self, id: RequestId, now: Duration) -> Option<Duration> {
        let mut checker = self.checker.lock();
        let request = checker
            .find(self.nic, id)
            .filter(|request| !request.has_begun)?;
        let awaits =
            !request.is_examined || request.asked.is_some_and(|it| now < it + ANSWER_TIMEOUT);
        let left = Some(request.release.saturating_sub(now)).filter(|left| !left.is_zero());
        let left = left.or(awaits.then_some(ANSWER_INTERVAL));
        request.has_begun = left.is_none();
        left
    }

    /// A request's bytes from `offset` are about to be read from `spans`.
    pub(crate) fn read(&self, id: RequestId, offset: u32, spans: &[Span], memory: &GuestMemory) {
        let mut checker = self.checker.lock();
        let Some(request) = checker.find(self.nic, id) else {
            return;
        };
        let posted = request.data.get(offset as usize..).unwrap_or_default();
        let found = memory.peek(spans, posted.len());
        if found == posted[..found.len()] {
            return;
        }
        let mut changed = (0..found.len()).filter(|&at| found[at] != posted[at]);
        // The NIC's own writes, such as those of a fenced read, are not the program's.
        let is_programs = |&at: &usize| !memory.has_written(request.writes_before, spans, at);
        if let Some(at) = changed.next().filter(is_programs) {
            let address = request
                .post
                .local_address(offset as usize + at)
                .unwrap_or(0);
            let (old, new, count) = (posted[at], found[at], 1 + changed.count());
            let detail = format!(
                "{count} of its bytes changed, first {address:#x} from {old:#04x} to {new:#04x}"
            );
            let parties = vec![request.party()];
            checker.report(&BUFFER_CHANGED, parties, detail);
        }
        checker.drop_data(self.nic, id);
    }

    /// An unreliable request has become the packet `psn`.
    pub(crate) fn send(&self, id: RequestId, psn: u32) {
        self.checker
            .lock()
            .find(self.nic, id)
            .into_iter()
            .for_each(|it| it.psn = Some(psn));
    }

    pub(crate) fn end(&self, id: RequestId) {
        self.checker.lock().remove(self.nic, id);
    }

    /// A QP has been reset or destroyed; without one, all have.
    pub(crate) fn forget(&mut self, qp: Option<u32>) {
        let (first, last) = qp.map_or((0, u32::MAX), |qp| (qp, qp));
        let (first, last) = (
            RequestId {
                qp: first,
                serial: 0,
            },
            RequestId {
                qp: last,
                serial: u64::MAX,
            },
        );
        let mut checker = self.checker.lock();
        while let Some((&(_, id), _)) = checker
            .numbers
            .range((self.nic, first)..=(self.nic, last))
            .next()
        {
            checker.remove(self.nic, id);
        }
        match qp {
            Some(qp) => drop(self.qps.remove(&qp)),
            None => {
                self.qps.clear();
                self.deregistered.clear();
            }
        }
    }

    /// Reports each request that `uses` an object, which a call has destroyed.
    fn report_users(
        &self,
        mistake: &'static Mistake,
        text: String,
        uses: impl Fn(&Request) -> Option<Call>,
    ) {
        let mut checker = self.checker.lock();
        let parties_of = |request: &Request| {
            let call = uses(request)?;
            Some(vec![request.party(), self.party(text.clone(), call)])
        };
        let found = Vec::from_iter(checker.requests.values().filter_map(parties_of));
        for parties in found {
            checker.report(mistake, parties, String::new());
        }
    }

    pub(crate) fn deregister(&mut self, key: u32) {
        self.deregistered.insert(key);
        self.report_users(&REGION_IN_USE, format!("region {key:#x}"), |request| {
            let is_local = request.nic == self.nic
                && request
                    .post
                    .buffers
                    .iter()
                    .any(|it| it.key.0 == key && it.length > 0);
            // A program may have seen the data of a peer's request that has not ended.
            let is_remote = !request.has_begun
                && request
                    .remote
                    .as_ref()
                    .is_some_and(|&(_, nic, its)| (nic, its) == (self.nic, key));
            (is_local || is_remote).then_some(Call::Deregister(key))
        });
    }

    pub(crate) fn destroy_ah(&self, ah: u16) {
        self.report_users(&AH_IN_USE, format!("ah {ah:#x}"), |request| {
            let is_named = request.nic == self.nic && request.post.ah == Some(ah);
            is_named.then_some(Call::DestroyAh {
                ah,
                qp: request.post.id.qp,
            })
        });
    }

    fn receiver(&self, qp: u32) -> Party {
        self.party(format!("qp {qp:#x}: the receiver"), Call::Modify(qp))
    }

    /// A posted receive names the region of `key`, which is to be deregistered.
    pub(crate) fn report_receive(&self, qp: u32, key: u32) {
        let parties = vec![
            self.receiver(qp),
            self.party(format!("region {key:#x}"), Call::Deregister(key)),
        ];
        self.checker
            .lock()
            .report(&RECEIVE_IN_USE, parties, String::new());
    }

    /// A message has come for a receive whose `key` cannot be used.
    pub(crate) fn miss_region(&self, qp: u32, key: u32, why: KeyError) {
        // Another region, of any PD, may have taken the place of the one that is gone.
        let is_gone = matches!(
            why,
            KeyError::Unknown | KeyError::Stale(_) | KeyError::ForeignPd
        );
        if is_gone && self.deregistered.contains(&key) {
            self.report_receive(qp, key);
        }
    }

    /// The QP `qp` of this NIC has dropped a message. That is the request `psn` of the QP `from`,
    /// or without a PSN the oldest of that QP that has begun.
    pub(crate) fn lose(
        &self,
        mistake: &'static Mistake,
        qp: u32,
        (from, psn): (u32, Option<u32>),
        detail: String,
    ) {
        let mut checker = self.checker.lock();
        let sender = checker.requests.values().find(|it| {
            it.has_begun && it.post.peer.qp == qp && it.post.id.qp == from && it.psn == psn
        });
        let parties = sender
            .map(Request::party)
            .into_iter()
            .chain([self.receiver(qp)])
            .collect();
        checker.report(mistake, parties, detail);
    }

    /// The CQ `cq`, which holds `depth` entries, has no room for a completion of `qp`.
    pub(crate) fn overrun(&self, (cq, depth): (u16, u32), qp: u32, serial: Option<u64>) {
        let mut checker = self.checker.lock();
        let request = serial.and_then(|serial| checker.find(self.nic, RequestId { qp, serial }));
        let party = request.map_or_else(|| self.receiver(qp), |request| request.party());
        let detail = format!("cq {cq:#x} holds {depth} completions");
        checker.report(&CQ_OVERRUN, vec![party], detail);
    }

    /// The same for a device that is not told what has been polled, and has written `written`.
    pub(crate) fn suspect_overrun(
        &self,
        (cq, depth): (u16, u32),
        (qp, is_send): (u32, bool),
        written: u64,
    ) {
        if let Some(least @ 1..) = written.checked_sub(depth.into()) {
            let party = self.party(format!("qp {qp:#x}: a user of the CQ"), Call::Modify(qp));
            let detail = format!("cq {cq:#x} holds {depth} completions, and has had {written}");
            let condition = Some(Condition::Unpolled { qp, is_send, least });
            let parties = vec![party];
            self.checker.lock().submit(Finding {
                mistake: &CQ_OVERRUN,
                parties,
                detail,
                condition,
            });
        }
    }
}
