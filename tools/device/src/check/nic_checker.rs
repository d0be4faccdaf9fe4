// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! One NIC's interface to the checker (`ferry run --check`), which finds mistakes in how programs
//! use RDMA. A device calls this interface as a WR is posted, executed and completed, and when the
//! device itself notices a mistake.
//!
//! The checker *holds* each send WR: the NIC does not execute the WR for a while, so that a faulty
//! program has the time to make its mistake. Holds are paid for from a *budget* of time, which
//! limits the slowdown. While the budget is low, a WR is held only until it has been examined. A
//! *snapshot* is a copy of a WR's data from the time of the post. A WR has been *examined* once its
//! peer has been looked up, and the WR compared with other WRs. A *participant* is a WR or an
//! object that a report names.

use super::{
    MAX_CHECKED_BYTES,
    access::Access,
    checker::{Checker, UnexaminedWr},
    finding::{Call, Condition, Finding, Mistake, Participant},
    mistakes::{
        AH_IN_USE, BUFFER_CHANGED, CQ_OVERRUN, MR_IN_USE, MR_IN_USE_BY_RECEIVE, QUEUE_STUCK,
    },
    wr::{PostedWr, TrackedWr, WrHandle, WrOrdering},
    wr_kind::WrKind,
};
use crate::{
    error::KeyError,
    memory::{DmaRange, GuestMemory},
    random::Seed,
    trace::NicName,
};
use fastrand::Rng;
use ferry_abi::io::QueueType;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

/// Selects the checker's random stream among those of a NIC. Any number would do that no other call
/// of `Seed::branch` on the NIC's seed uses.
const SEED_BRANCH: u64 = u64::MAX;
/// A WR is held for the time that is left in the budget, divided by this number.
const HOLD_DIVISOR: u32 = 5;
/// A shorter hold is skipped, since a program does too little in it. That saves the time for a
/// later WR.
const MIN_HOLD: Duration = Duration::from_micros(200);
/// A WR whose hold is at least this long gets a snapshot of up to `MAX_CHECKED_BYTES`. The time by
/// which a WR is overtaken, and the gap within a split WR, are at most this long.
const LONG_HOLD: Duration = Duration::from_millis(2);
/// The least time by which a WR is overtaken, and the least between the two parts of a split WR.
const MIN_GAP: Duration = Duration::from_micros(100);
/// One unordered WR in this many, chosen at random, is not made to overtake the WR before it.
const KEEP_ORDER_ONE_IN: u8 = 8;
/// The length of a WR's snapshot, 64 KiB, unless the WR's hold is long.
const SHORT_SNAPSHOT_LENGTH: usize = 64 << 10;
/// How often a held WR looks whether it has been examined, or whether the peer's guest has replied
/// to the question whether the WR's remote memory is still mapped.
const ANSWER_POLL_INTERVAL: Duration = Duration::from_micros(300);
/// A WR waits no longer than this for a guest's answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// What the checker remembers of a send queue. WRs are named by their numbers in the [`Checker`].
#[derive(Default)]
struct QpHistory {
    last_wr: u64,
    /// The newest WR with a fence, or 0 if there has been none.
    last_fence: u64,
    /// How many WRs have been posted since the last signalled one.
    unsignaled: u32,
}

/// How many CQEs a CQ holds, and how many have ever been written to it.
pub(crate) struct CqUsage {
    pub(crate) cqn: u16,
    pub(crate) depth: u32,
    pub(crate) written: u64,
}

/// The part of the checker that belongs to one NIC, and is protected by that NIC's lock.
pub(crate) struct NicChecker {
    shared: Arc<Mutex<Checker>>,
    nic: usize,
    nic_name: NicName,
    rng: Rng,
    /// By QP number.
    qps: BTreeMap<u32, QpHistory>,
    /// The lkeys of the MRs that have been deregistered since the NIC's last reset. Some may be in
    /// use again.
    deregistered_keys: BTreeSet<u32>,
}

impl NicChecker {
    pub(crate) fn new(
        shared: Arc<Mutex<Checker>>,
        nic: usize,
        nic_name: NicName,
        seed: Seed,
    ) -> Self {
        Self {
            shared,
            nic,
            nic_name,
            rng: seed.branch(SEED_BRANCH).stream(),
            qps: BTreeMap::new(),
            deregistered_keys: BTreeSet::new(),
        }
    }

    /// Makes later holds and random decisions those of a new checker with `seed`. So a round of
    /// `--repeat` is checked as closely as a run of its own.
    pub(crate) fn reseed(&mut self, seed: Seed) {
        self.rng = seed.branch(SEED_BRANCH).stream();
        self.shared.lock().refill_budgets();
    }

    fn participant(&self, text: String, call: Call) -> Participant {
        Participant {
            nic: self.nic_name,
            text,
            call,
        }
    }

    /// Describes the receiving QP `qp_num` for a report.
    fn receiver(&self, qp_num: u32) -> Participant {
        self.participant(
            format!("qp {qp_num:#x}: the receiver"),
            Call::ModifyQp(qp_num),
        )
    }

    fn deregistered_mr(&self, key: u32) -> Participant {
        self.participant(format!("mr {key:#x}"), Call::DeregMr(key))
    }

    /// Starts to track a WR that has just been posted, and decides how long to hold it. The WR has
    /// either `inline_data`, or the local memory `dma_ranges`.
    pub(crate) fn on_post_send(
        &mut self,
        posted: PostedWr,
        inline_data: Option<&[u8]>,
        dma_ranges: &[DmaRange],
        memory: &GuestMemory,
        now: Duration,
    ) {
        let mut checker = self.shared.lock();
        let history = self.qps.entry(posted.handle.qp_num).or_default();
        if checker.free_memory() == 0 {
            return;
        }
        let number = checker.next_number();
        let previous_number = history.last_wr;
        history.last_wr = number;

        let budget = checker.hold_budget(posted.ordering);
        let mut hold = budget.credit(now) / HOLD_DIVISOR;
        if hold < MIN_HOLD {
            hold = Duration::ZERO;
        }
        let held_until = now + hold;
        budget.pay(now, held_until);
        match posted.ordering {
            WrOrdering::InOrder { is_fenced: true } => history.last_fence = number,
            WrOrdering::InOrder { is_fenced: false } => {}
            WrOrdering::Unordered => {
                let until = held_until + hold.clamp(MIN_GAP, LONG_HOLD);
                let_overtake(&mut checker, previous_number, now, until, &mut self.rng);
            }
        }

        let wanted_length = if hold >= LONG_HOLD {
            MAX_CHECKED_BYTES as usize
        } else {
            SHORT_SNAPSHOT_LENGTH
        };
        // One snapshot takes at most half of the free memory, to leave room for later WRs.
        let snapshot_length = wanted_length.min(checker.free_memory() / 2);
        let snapshot = match inline_data {
            Some(bytes) => bytes.into(),
            None if posted.kind.sends_data() => memory.peek(dma_ranges, snapshot_length),
            None => Vec::new(),
        };
        checker.unexamined.push_back(UnexaminedWr {
            number,
            nic: self.nic,
            peer: posted.peer,
            remote: posted.remote,
            snapshot_length: if posted.kind == WrKind::Read {
                snapshot_length
            } else {
                0
            },
            connection: posted.connection,
        });
        checker.add(TrackedWr {
            nic: self.nic,
            nic_name: self.nic_name,
            posted,
            local: (!dma_ranges.is_empty()).then(|| Access::new(self.nic, dma_ranges)),
            remote: None,
            snapshot,
            writes_before_snapshot: memory.finished_writes(),
            last_fence: history.last_fence,
            held_until,
            asked_at: None,
            is_examined: false,
            has_begun: false,
            psn: None,
        });
    }

    /// Records the fence of a WR that is not tracked itself, such as the bind of an MW.
    pub(crate) fn on_fence(&mut self, qp_num: u32) {
        let next_number = self.shared.lock().next_number();
        self.qps.entry(qp_num).or_default().last_fence = next_number;
    }

    /// Reports a send queue of `depth` WRs that has filled up with unsignalled ones. A device calls
    /// this for every WR that is posted, tracked or not.
    pub(crate) fn check_signaling(&mut self, handle: WrHandle, is_signaled: bool, depth: u32) {
        let qp_num = handle.qp_num;
        let history = self.qps.entry(qp_num).or_default();
        history.unsignaled = if is_signaled {
            0
        } else {
            history.unsignaled.saturating_add(1)
        };
        if history.unsignaled != depth {
            return;
        }
        let mut checker = self.shared.lock();
        let participant = match checker.find(self.nic, handle) {
            Some(wr) => wr.participant(),
            None => self.participant(format!("qp {qp_num:#x}"), Call::ModifyQp(qp_num)),
        };
        let detail = format!("the send queue holds {depth} WRs, and only a completion makes room");
        checker.report(&QUEUE_STUCK, vec![participant], detail);
    }

    /// Decides at random whether to split a message of `length` bytes, and place its second part
    /// first. Returns the offset of the second part.
    pub(crate) fn draw_split(&mut self, length: u32) -> Option<u32> {
        if length <= 1 {
            return None;
        }
        let is_split = self.rng.bool();
        if is_split {
            Some(self.rng.u32(length / 2..length))
        } else {
            None
        }
    }

    /// Returns how long to wait between the two parts of a split message, and pays for the wait.
    pub(crate) fn split_gap(&self, now: Duration) -> Duration {
        let mut checker = self.shared.lock();
        let budget = checker.hold_budget(WrOrdering::Unordered);
        let gap = (budget.credit(now) / HOLD_DIVISOR).clamp(MIN_GAP, LONG_HOLD);
        budget.pay(now, now + gap);
        gap
    }

    /// Returns how much longer the device must hold a WR. With `None` the device may execute the
    /// WR, which from then on counts as begun.
    pub(crate) fn remaining_hold(&self, handle: WrHandle, now: Duration) -> Option<Duration> {
        let mut checker = self.shared.lock();
        let wr = checker.find(self.nic, handle)?;
        if wr.has_begun {
            return None;
        }
        if now < wr.held_until {
            return Some(wr.held_until - now);
        }
        let awaits_answer = wr
            .asked_at
            .is_some_and(|asked_at| now < asked_at + ANSWER_TIMEOUT);
        if !wr.is_examined || awaits_answer {
            return Some(ANSWER_POLL_INTERVAL);
        }
        wr.has_begun = true;
        None
    }

    /// Reports a buffer that has changed since its WR was posted. The device is about to read the
    /// WR's bytes from `offset` on, which are in `dma_ranges`.
    pub(crate) fn check_buffer_unchanged(
        &self,
        handle: WrHandle,
        offset: u32,
        dma_ranges: &[DmaRange],
        memory: &GuestMemory,
    ) {
        let mut checker = self.shared.lock();
        let Some(wr) = checker.find(self.nic, handle) else {
            return;
        };
        let old = wr.snapshot.get(offset as usize..).unwrap_or_default();
        let new = memory.peek(dma_ranges, old.len());
        // Comparing whole slices is much faster than the search below.
        if new == old[..new.len()] {
            return;
        }
        let mut changed = (0..new.len()).filter(|&index| new[index] != old[index]);
        let Some(first) = changed.next() else {
            return;
        };
        // A write by the NIC itself, such as the result of a fenced read, is no mistake.
        if !memory.may_have_written(wr.writes_before_snapshot, dma_ranges, first) {
            let detail = format!(
                "{} of its bytes changed, first {:#x} from {:#04x} to {:#04x}",
                1 + changed.count(),
                wr.posted.local_address(offset as usize + first),
                old[first],
                new[first]
            );
            let participants = vec![wr.participant()];
            checker.report(&BUFFER_CHANGED, participants, detail);
        }
        checker.drop_snapshot(self.nic, handle);
    }

    /// Records the first PSN of the packets that a WR has just sent, so that an unreliable receiver
    /// that drops them can name the WR.
    pub(crate) fn on_packet_sent(&self, handle: WrHandle, psn: u32) {
        if let Some(wr) = self.shared.lock().find(self.nic, handle) {
            wr.psn = Some(psn);
        }
    }

    /// Stops tracking a WR that has completed or failed.
    pub(crate) fn on_completion(&self, handle: WrHandle) {
        self.shared.lock().remove(self.nic, handle);
    }

    /// Forgets a QP that has been reset or destroyed.
    pub(crate) fn forget_qp(&mut self, qp_num: u32) {
        self.shared.lock().remove_qps(self.nic, qp_num, qp_num);
        self.qps.remove(&qp_num);
    }

    /// Forgets all about a NIC that has been reset.
    pub(crate) fn forget_all(&mut self) {
        // The range covers every QP number.
        self.shared.lock().remove_qps(self.nic, 0, u32::MAX);
        self.qps.clear();
        self.deregistered_keys.clear();
    }

    /// Reports each outstanding WR that uses an object which has just been destroyed. For such a
    /// WR, `destroyed_object` returns the object.
    fn report_users(
        &self,
        mistake: &'static Mistake,
        destroyed_object: impl Fn(&TrackedWr) -> Option<Participant>,
    ) {
        let mut checker = self.shared.lock();
        let mut findings = Vec::new();
        for wr in checker.wrs.values() {
            if let Some(object) = destroyed_object(wr) {
                findings.push(vec![wr.participant(), object]);
            }
        }
        for participants in findings {
            checker.report(mistake, participants, String::new());
        }
    }

    /// Reports the send WRs, of any NIC, that use the MR which has just been deregistered.
    pub(crate) fn on_dereg_mr(&mut self, key: u32) {
        self.deregistered_keys.insert(key);
        self.report_users(&MR_IN_USE, |wr| {
            let mut sges = wr.posted.sg_list.iter();
            let is_local = wr.nic == self.nic && sges.any(|sge| sge.key.0 == key && sge.length > 0);
            // Once a peer's WR has begun, the program may have seen its data, and is free to
            // deregister the MR although the WR has not completed.
            let is_remote = match &wr.remote {
                Some(remote) => {
                    !wr.has_begun && remote.access.nic == self.nic && remote.mr_key == key
                }
                None => false,
            };
            (is_local || is_remote).then(|| self.deregistered_mr(key))
        });
    }

    /// Reports the WRs that use the AH which has just been destroyed.
    pub(crate) fn on_destroy_ah(&self, ah: u16) {
        self.report_users(&AH_IN_USE, |wr| {
            if wr.nic != self.nic || wr.posted.ah != Some(ah) {
                return None;
            }
            let qp_num = wr.posted.handle.qp_num;
            Some(self.participant(format!("ah {ah:#x}"), Call::DestroyAh { ah, qp_num }))
        });
    }

    /// Reports that a program deregisters the MR `key` while a receive WR of `qp_num` uses it.
    pub(crate) fn report_mr_in_use_by_receive(&self, qp_num: u32, key: u32) {
        let participants = vec![self.receiver(qp_num), self.deregistered_mr(key)];
        self.shared
            .lock()
            .report(&MR_IN_USE_BY_RECEIVE, participants, String::new());
    }

    /// Reports a receive WR that has failed with `error`, if its `lkey` has been deregistered.
    pub(crate) fn on_bad_receive_lkey(&self, qp_num: u32, lkey: u32, error: KeyError) {
        // Another MR, of any PD, may have taken the table index of the deregistered one. The error
        // is then `Stale` or `WrongPd` instead of `Unknown`.
        let may_be_gone = matches!(
            error,
            KeyError::Unknown | KeyError::Stale(_) | KeyError::WrongPd
        );
        if may_be_gone && self.deregistered_keys.contains(&lkey) {
            self.report_mr_in_use_by_receive(qp_num, lkey);
        }
    }

    /// Reports that this NIC's QP `qp_num` has dropped a message from the QP `src_qp_num`.
    ///
    /// The sender's WR is the one that was sent as the packet `psn`. On a device without PSNs, it
    /// is the oldest WR between the two QPs that has begun.
    pub(crate) fn report_lost_message(
        &self,
        mistake: &'static Mistake,
        qp_num: u32,
        src_qp_num: u32,
        psn: Option<u32>,
        detail: String,
    ) {
        let mut checker = self.shared.lock();
        let sent_wr = checker.wrs.values().find(|wr| {
            wr.has_begun
                && wr.posted.peer.qp_num == qp_num
                && wr.posted.handle.qp_num == src_qp_num
                && wr.psn == psn
        });
        let mut participants = Vec::new();
        if let Some(wr) = sent_wr {
            participants.push(wr.participant());
        }
        participants.push(self.receiver(qp_num));
        checker.report(mistake, participants, detail);
    }

    /// Reports that the CQ `cqn`, of `depth` CQEs, has no room for a completion of the QP `qp_num`.
    /// `serial` is the field [`WrHandle::serial`] of the send WR, or `None` for a receive.
    pub(crate) fn report_cq_overrun(&self, cqn: u16, depth: u32, qp_num: u32, serial: Option<u64>) {
        let mut checker = self.shared.lock();
        let wr = serial.and_then(|serial| checker.find(self.nic, WrHandle { qp_num, serial }));
        let participant = match wr {
            Some(wr) => wr.participant(),
            None => self.receiver(qp_num),
        };
        let detail = format!("cq {cqn:#x} holds {depth} completions");
        checker.report(&CQ_OVERRUN, vec![participant], detail);
    }

    /// Reports a possible overrun of the CQ that serves one `queue` of the QP `qp_num`. This is for
    /// a device that is not told how many CQEs have been polled, so the guest has to be asked.
    pub(crate) fn suspect_cq_overrun(&self, usage: CqUsage, qp_num: u32, queue: QueueType) {
        let CqUsage {
            cqn,
            depth,
            written,
        } = usage;
        let min_polled = written.saturating_sub(depth.into());
        if min_polled == 0 {
            return;
        }
        let qp = self.participant(
            format!("qp {qp_num:#x}: a user of the CQ"),
            Call::ModifyQp(qp_num),
        );
        self.shared.lock().submit(Finding {
            mistake: &CQ_OVERRUN,
            participants: vec![qp],
            detail: format!("cq {cqn:#x} holds {depth} completions, and has had {written}"),
            condition: Some(Condition::Unpolled {
                qp_num,
                is_send_cq: queue == QueueType::Send,
                min_polled,
            }),
        });
    }
}

/// Holds the unordered WR `number` until `until` at least, so that the WR after it overtakes it.
/// A few WRs, chosen at random, are left as they are.
fn let_overtake(checker: &mut Checker, number: u64, now: Duration, until: Duration, rng: &mut Rng) {
    let Some(wr) = checker.wrs.get_mut(&number).filter(|wr| !wr.has_begun) else {
        return;
    };
    let keeps_order = rng.u8(..KEEP_ORDER_ONE_IN) == 0;
    if keeps_order {
        return;
    }
    let held_until = wr.held_until.max(until);
    wr.held_until = held_until;
    checker
        .hold_budget(WrOrdering::Unordered)
        .pay(now, held_until);
}
