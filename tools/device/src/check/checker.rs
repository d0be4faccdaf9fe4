// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The state of the checker (`ferry run --check`) for a whole network: the outstanding WRs of all
//! NICs.
//!
//! A WR is added at its doorbell, when only its own NIC is locked. The next thread that does any
//! NIC's work *examines* the WR: the thread looks the WR's peer up, and makes the checks that need
//! both ends.
//!
//! The checker *holds* a WR, which means that the NIC does not execute the WR yet. A *snapshot* is
//! a copy of the WR's data from the time of the post. A *question* asks the peer's guest whether
//! the WR's remote memory is still mapped. Holds and questions draw on *budgets* of time, which
//! limit the slowdown. A *finding* is the report of one mistake. The *backlog* is the findings that
//! the device server (`ferry device`) has yet to acknowledge.

use super::{
    access::Access,
    backlog::Backlog,
    budget::TimeBudget,
    connection::{ConnectionAttr, QpAddress},
    finding::{Call, Check, Condition, Finding, Mistake, Participant, Reporter},
    mistakes::STALE_MR,
    race,
    wr::{RemoteAccess, TrackedWr, WrHandle, WrOrdering},
};
use crate::{memory::DmaRange, trace::NicName};
use ferry_abi::io::Sge;
use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

/// In the search for data races, a WR is compared with this many of the newest outstanding WRs.
const COMPARED_WRS: usize = 256;
/// The most WRs that wait at the same time for a guest to tell whether their memory is mapped.
const MAX_OPEN_QUESTIONS: usize = 4;
/// A guest is asked about no more than this many DMA ranges of a WR.
const MAX_RANGES_PER_QUESTION: usize = 1024;
/// A guest is asked only if the budget for questions has at least this much time.
const MIN_QUESTION_CREDIT: Duration = Duration::from_millis(10);
/// The most that the tracked WRs take of this process's memory, 256 MiB. Further WRs go unchecked.
const MAX_MEMORY: usize = 256 << 20;

/// The percentages of all time for which WRs may wait. Unordered WRs get the most, since one can be
/// overtaken only while it is held.
const ORDERED_HOLD_PERCENT: u32 = 10;
const UNORDERED_HOLD_PERCENT: u32 = 32;
const QUESTION_PERCENT: u32 = 3;
/// The most time that a budget saves up. Thanks to the savings, WRs are held for long after a pause
/// and only briefly in steady traffic.
const MAX_HOLD_CREDIT: Duration = Duration::from_millis(100);
const MAX_QUESTION_CREDIT: Duration = Duration::from_millis(200);

/// The memory that a WR's rkey and remote address stand for.
pub(crate) struct RemoteBuffer {
    /// The range within an MR. If the WR's rkey is an MW's, `sge.key` is that of the MW's MR.
    pub(crate) sge: Sge,
    pub(crate) dma_ranges: Vec<DmaRange>,
}

/// What a WR would find at its peer.
pub(crate) struct PeerState {
    pub(crate) nic: usize,
    pub(crate) nic_name: NicName,
    /// `None` for a send, and if the peer cannot resolve the WR's rkey and remote address.
    pub(crate) buffer: Option<RemoteBuffer>,
    /// The first bytes that a read would return.
    pub(crate) snapshot: Vec<u8>,
    /// The attributes of the destination QP, or else of a QP that is connected to the WR's QP.
    pub(crate) connection: Option<ConnectionAttr>,
}

/// What is needed to look up the [`PeerState`] of a WR that has not been examined.
pub(crate) struct UnexaminedWr {
    pub(crate) number: u64,
    pub(crate) nic: usize,
    pub(crate) peer: QpAddress,
    /// The remote address, rkey and length. `None` for a send.
    pub(crate) remote: Option<Sge>,
    /// How many bytes of the remote memory to copy.
    pub(crate) snapshot_length: usize,
    /// The attributes of the WR's QP, if the QP is connected.
    pub(crate) connection: Option<ConnectionAttr>,
}

/// The checker's shared state. A thread that holds its lock takes no other lock.
pub(crate) struct Checker {
    checks: Vec<Check>,
    reporter: Reporter,
    /// The outstanding WRs, by number. The WRs of all NICs are numbered from 1 as they are posted.
    pub(super) wrs: BTreeMap<u64, TrackedWr>,
    /// The number of each outstanding WR, by its NIC's index and its handle.
    numbers: BTreeMap<(usize, WrHandle), u64>,
    last_number: u64,
    pub(super) unexamined: VecDeque<UnexaminedWr>,
    /// The bytes of this process's memory that `wrs` takes.
    memory_used: usize,
    ordered_holds: TimeBudget,
    unordered_holds: TimeBudget,
    questions: TimeBudget,
    pub(crate) backlog: Backlog,
}

impl Checker {
    pub(crate) fn new(checks: &[Check], reporter: Reporter) -> Self {
        Self {
            checks: checks.into(),
            reporter,
            wrs: BTreeMap::new(),
            numbers: BTreeMap::new(),
            last_number: 0,
            unexamined: VecDeque::new(),
            memory_used: 0,
            ordered_holds: TimeBudget::new(ORDERED_HOLD_PERCENT, MAX_HOLD_CREDIT),
            unordered_holds: TimeBudget::new(UNORDERED_HOLD_PERCENT, MAX_HOLD_CREDIT),
            questions: TimeBudget::new(QUESTION_PERCENT, MAX_QUESTION_CREDIT),
            backlog: Backlog::default(),
        }
    }

    /// Gives each budget the credit that it has in a new checker.
    pub(super) fn refill_budgets(&mut self) {
        self.ordered_holds.refill();
        self.unordered_holds.refill();
        self.questions.refill();
    }

    pub(super) fn hold_budget(&mut self, ordering: WrOrdering) -> &mut TimeBudget {
        match ordering {
            WrOrdering::Unordered => &mut self.unordered_holds,
            WrOrdering::InOrder { .. } => &mut self.ordered_holds,
        }
    }

    /// Reports a mistake that is certain.
    pub(super) fn report(
        &mut self,
        mistake: &'static Mistake,
        participants: Vec<Participant>,
        detail: String,
    ) {
        self.submit(Finding {
            mistake,
            participants,
            detail,
            condition: None,
        });
    }

    /// Passes a finding to the reporter, if `--check` has selected its kind and the backlog has
    /// room. Returns whether the reporter has got the finding.
    pub(super) fn submit(&mut self, finding: Finding) -> bool {
        if !self.checks.contains(&finding.mistake.check) {
            return false;
        }
        let has_room = self.backlog.try_add(&finding, self.last_number);
        if has_room {
            (self.reporter)(finding);
        }
        has_room
    }

    /// Returns the bytes of this process's memory that are left for tracking further WRs.
    pub(super) fn free_memory(&self) -> usize {
        MAX_MEMORY.saturating_sub(self.memory_used)
    }

    /// Returns the number that the next WR will get.
    pub(super) fn next_number(&self) -> u64 {
        self.last_number + 1
    }

    /// Starts tracking a WR, in place of any earlier WR with the same handle.
    pub(super) fn add(&mut self, wr: TrackedWr) {
        self.remove(wr.nic, wr.posted.handle);
        self.last_number += 1;
        self.memory_used += wr.memory_size();
        self.numbers
            .insert((wr.nic, wr.posted.handle), self.last_number);
        self.wrs.insert(self.last_number, wr);
    }

    pub(super) fn find(&mut self, nic: usize, handle: WrHandle) -> Option<&mut TrackedWr> {
        let number = self.numbers.get(&(nic, handle))?;
        self.wrs.get_mut(number)
    }

    pub(super) fn remove(&mut self, nic: usize, handle: WrHandle) {
        let Some(number) = self.numbers.remove(&(nic, handle)) else {
            return;
        };
        if let Some(wr) = self.wrs.remove(&number) {
            self.memory_used -= wr.memory_size();
        }
    }

    /// Stops tracking the WRs of a NIC's QPs with the numbers `first_qp_num` to `last_qp_num`.
    pub(super) fn remove_qps(&mut self, nic: usize, first_qp_num: u32, last_qp_num: u32) {
        let first = WrHandle {
            qp_num: first_qp_num,
            serial: 0,
        };
        let last = WrHandle {
            qp_num: last_qp_num,
            serial: u64::MAX,
        };
        while let Some((&(_, handle), _)) = self.numbers.range((nic, first)..=(nic, last)).next() {
            self.remove(nic, handle);
        }
    }

    /// Frees a WR's snapshot, so that the WR's buffer is not compared again.
    pub(super) fn drop_snapshot(&mut self, nic: usize, handle: WrHandle) {
        if let Some(wr) = self.find(nic, handle) {
            let snapshot = std::mem::take(&mut wr.snapshot);
            self.memory_used -= snapshot.len();
        }
    }

    /// Returns the next WR to examine, or `None` while many findings are unacknowledged.
    ///
    /// A WR is held until it has been examined. So a long backlog stops the programs, before they
    /// overwrite the records of the calls that the findings refer to.
    pub(crate) fn next_unexamined(&mut self) -> Option<UnexaminedWr> {
        if self.backlog.is_long(self.last_number) {
            return None;
        }
        self.unexamined.pop_front()
    }

    /// Makes the checks of WR `number` that need its peer. `peer` is `None` if no NIC has the WR's
    /// destination GID.
    pub(crate) fn examine(&mut self, number: u64, peer: Option<PeerState>, now: Duration) {
        if let Some(peer) = peer {
            if let Some(connection) = &peer.connection {
                self.compare_connections(number, peer.nic_name, connection);
            }
            self.add_remote_access(number, peer, now);
        }
        self.find_races(number);
    }

    fn compare_connections(&mut self, number: u64, peer_nic: NicName, peer: &ConnectionAttr) {
        let Some(wr) = self.wrs.get(&number) else {
            return;
        };
        let Some(connection) = wr.posted.connection else {
            return;
        };
        let mismatches = connection.mismatches(peer, wr.posted.kind);
        if mismatches.is_empty() {
            return;
        }
        let qp = |nic, qp_num: u32, role: &str| Participant {
            nic,
            text: format!("qp {qp_num:#x}: {role}"),
            call: Call::ModifyQp(qp_num),
        };
        let participants = vec![
            wr.participant(),
            qp(wr.nic_name, connection.local.qp_num, "this end"),
            qp(peer_nic, peer.local.qp_num, "the peer"),
        ];
        for mismatch in mismatches {
            self.report(mismatch.mistake, participants.clone(), mismatch.detail);
        }
    }

    /// Records the memory that WR `number` accesses at its peer.
    fn add_remote_access(&mut self, number: u64, peer: PeerState, now: Duration) {
        if self.free_memory() == 0 {
            return;
        }
        let (Some(wr), Some(buffer)) = (self.wrs.get_mut(&number), peer.buffer) else {
            return;
        };
        self.memory_used -= wr.memory_size();
        wr.remote = Some(RemoteAccess {
            access: Access::new(peer.nic, &buffer.dma_ranges),
            mr_key: buffer.sge.key.0,
        });
        wr.snapshot.extend(peer.snapshot);
        self.memory_used += wr.memory_size();
        self.ask_whether_mapped(number, peer.nic_name, &buffer, now);
    }

    /// Submits a question for the peer's guest: whether its process still maps the remote memory of
    /// WR `number`. The WR is held until the answer. The WR's local buffers are not asked about,
    /// since the guest that posts the WR checks them itself.
    fn ask_whether_mapped(
        &mut self,
        number: u64,
        peer_nic: NicName,
        buffer: &RemoteBuffer,
        now: Duration,
    ) {
        let Some(wr) = self.wrs.get(&number) else {
            return;
        };
        let newest = self.wrs.values().rev().take(COMPARED_WRS);
        let open_questions = newest.filter(|other| other.asked_at.is_some()).count();
        if open_questions >= MAX_OPEN_QUESTIONS || wr.has_begun || buffer.dma_ranges.is_empty() {
            return;
        }
        let credit = self.questions.credit(now);
        if credit < MIN_QUESTION_CREDIT {
            return;
        }

        let key = buffer.sge.key.0;
        let mr = Participant {
            nic: peer_nic,
            text: format!("mr {key:#x}"),
            call: Call::RegMr(key),
        };
        let asked_ranges = buffer.dma_ranges.iter().take(MAX_RANGES_PER_QUESTION);
        let condition = Condition::Unmapped {
            wr_number: number,
            key,
            address: buffer.sge.addr.get(),
            dma_ranges: asked_ranges
                .map(|range| (range.address, range.length as u64))
                .collect(),
        };
        let is_asked = self.submit(Finding {
            mistake: &STALE_MR,
            participants: vec![wr.participant(), mr],
            detail: String::new(),
            condition: Some(condition),
        });
        if is_asked {
            if let Some(wr) = self.wrs.get_mut(&number) {
                wr.asked_at = Some(now);
            }
        }
    }

    /// Ends the wait of WR `number` for a guest's answer. Returns `true` if the WR has not begun to
    /// execute, so that the answer still applies to it.
    pub(crate) fn release_wr(&mut self, number: u64, now: Duration) -> bool {
        let Some(wr) = self.wrs.get_mut(&number) else {
            return false;
        };
        if let Some(asked_at) = wr.asked_at.take() {
            self.questions.pay(asked_at, now);
        }
        !wr.has_begun
    }

    /// Marks WR `number` as examined, and reports each of its races with a held WR among the newest
    /// `COMPARED_WRS`. One report would not do, since the other WRs may come from different places
    /// in a program.
    fn find_races(&mut self, number: u64) {
        let Some(wr) = self.wrs.get_mut(&number) else {
            return;
        };
        wr.is_examined = true;
        if wr.has_begun {
            return;
        }
        let wr = &self.wrs[&number];
        let mut races = Vec::new();
        for (&other_number, other) in self.wrs.iter().rev().take(COMPARED_WRS) {
            if other_number == number || !other.is_examined || other.has_begun {
                continue;
            }
            let earlier = if other_number < number { other } else { wr };
            let later = if other_number < number { wr } else { other };
            if let Some(race) = race::between(number.min(other_number), earlier, later) {
                races.push((race, vec![later.participant(), earlier.participant()]));
            }
        }
        for (race, participants) in races {
            let detail = format!("they first overlap at {:#x}", race.address);
            self.report(race.mistake, participants, detail);
        }
    }
}
