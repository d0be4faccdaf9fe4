// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A QP of an EFA as a requester: fetches send WQEs at the doorbell, gives them to the scheduler,
//! and completes them. In between, `tools/device/src/efa/delivery.rs` executes them.
//!
//! The scheduler serves the QPs round robin, and a *turn* is the work that one WR gets to do at a
//! time. A WR's *request ID* (`req_id`) is software's number for the WR, which the CQE repeats.
//!
//! An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an EFA
//! and the RoCE device have in common.

use super::Qp;
use crate::{
    config::Config,
    efa::{
        adapter::Adapter,
        cq::SubCq,
        failure::Failure,
        wqe::{self, WqeFormat},
        wr::{Header, SendWr},
    },
    fault::{FaultKind, InjectionPoint},
    nic::{Counter, Nic, WorkItem},
};
use ferry_abi::{
    admin::{CounterEvent, QpState, QpType},
    io::{CompStatus, Cqe, FastMrRegReq, QueueType, SendOpType, TxWqe, TxWqe128},
    ring::Cursor,
};
use std::{collections::BTreeMap, time::Duration};

/// Two WRs that are fetched within this time count as posted back to back.
const MAX_BURST_GAP: Duration = Duration::from_micros(500);

/// The WR that a send queue has scheduled last.
#[derive(Clone, Copy)]
struct LastWr {
    req_id: u64,
    fetched_at: Duration,
}

pub(in crate::efa) struct SendQueue {
    /// The ring, among those that make up a CQ, which gets this queue's CQEs.
    pub(in crate::efa) sub_cq: SubCq,
    /// The offset of the ring in the BAR with the send queues.
    pub(in crate::efa) bar_offset: u32,
    /// The WRs that have been fetched and not completed. Each is stored under its `serial`, a
    /// number from `Nic::next_serial`, so they are in the order of posting.
    pub(in crate::efa) pending: BTreeMap<u64, SendWr>,
    /// The number of WQEs that have ever been fetched, even before a reset of the QP.
    pub(super) fetched_wqes: u64,
    format: WqeFormat,
    /// The next WQE to fetch.
    cursor: Cursor,
    /// The doorbell's last value: the number of WQEs ever posted, modulo 2^16.
    doorbell: u16,
    last_wr: Option<LastWr>,
}

impl SendQueue {
    pub(in crate::efa) fn new(
        sub_cq: SubCq,
        bar_offset: u32,
        cursor: Cursor,
        format: WqeFormat,
    ) -> Self {
        Self {
            sub_cq,
            bar_offset,
            pending: BTreeMap::new(),
            fetched_wqes: 0,
            format,
            cursor,
            doorbell: 0,
            last_wr: None,
        }
    }

    /// Returns the size of the ring, in bytes.
    pub(in crate::efa) fn ring_size(&self) -> u32 {
        (self.cursor.depth() * self.format.wqe_size()) as u32
    }

    pub(super) fn reset(&mut self) {
        self.pending.clear();
        self.cursor.rewind();
        self.doorbell = 0;
        self.last_wr = None;
    }

    fn has_unfetched_wqes(&self) -> bool {
        self.cursor.distance_to(self.doorbell) > 0
    }

    /// Guesses whether the program has other WRs outstanding beside the WR `req_id`. Only then is
    /// it worth delaying the WR for others to overtake it.
    ///
    /// The device often completes a WR before the next is posted, so `pending` does not show all
    /// WRs that the program takes to be outstanding. But a program that has polled its last WR
    /// reuses that WR's request ID, whereas a program that posts back to back needs a new ID for
    /// each WR.
    fn has_concurrent_wrs(&self, req_id: u64, now: Duration) -> bool {
        let is_in_burst = self
            .last_wr
            .is_some_and(|last| last.req_id != req_id && now - last.fetched_at < MAX_BURST_GAP);
        !self.pending.is_empty() || self.has_unfetched_wqes() || is_in_burst
    }
}

/// What has become of a WQE that has not failed.
enum Started {
    /// The WR is pending, and completes later.
    Scheduled,
    /// The WR was a local operation (a fast registration or an invalidation), and needs only its
    /// CQE.
    Finished,
}

impl Qp {
    /// Handles the send doorbell, whose value `count` is the number of WQEs ever posted, modulo
    /// 2^16.
    pub(in crate::efa) fn ring_send_doorbell(&mut self, count: u16, adapter: &mut Adapter) {
        let sq = &mut self.sq;
        if self.state == QpState::Reset {
            trace!(
                adapter.nic.host,
                "qp {:?} ignored a send doorbell: it is in reset", self.qp_num
            );
            return;
        }
        if sq.cursor.distance_to(count) + sq.pending.len() > sq.cursor.depth() {
            self.reject_doorbell("its send doorbell overruns the ring", adapter);
            return;
        }
        // A WQE of 128 bytes counts twice towards `max_tx_batch`, the limit on WQEs per doorbell.
        // The limit is not enforced on polled doorbells, since polling cannot tell one write from
        // several.
        let slots_per_wqe = (sq.format.wqe_size() / size_of::<TxWqe>()) as u32;
        let batch = u32::from(count.wrapping_sub(sq.doorbell)) * slots_per_wqe;
        let config = &adapter.nic.config;
        if config.limits_batches() && batch > config.max_tx_batch && adapter.doorbells.is_none() {
            self.reject_doorbell("one doorbell has too many requests", adapter);
            return;
        }
        sq.doorbell = count;
        self.fetch_wqes(adapter);
    }

    /// Copies each WQE that the doorbell has announced out of the ring, and starts it. In the SQD
    /// state the WQEs stay in the ring.
    pub(super) fn fetch_wqes(&mut self, adapter: &mut Adapter) {
        while self.state != QpState::Sqd && self.sq.has_unfetched_wqes() {
            let sq = &mut self.sq;
            let wqe_size = sq.format.wqe_size();
            let offset = sq.bar_offset as usize + sq.cursor.index() * wqe_size;
            sq.cursor.advance();
            sq.fetched_wqes += 1;
            let wqe = adapter.sq_bar.read_wqe(offset, wqe_size);
            // A WR that ends at once has moved 0 bytes. `wqe.head` is the WQE's first 64 bytes,
            // which both sizes of WQE have.
            match self.start(&wqe, adapter) {
                Ok(Started::Scheduled) => {}
                Ok(Started::Finished) => self.complete_send(&wqe.head, 0, Ok(()), adapter),
                Err(failure) => self.complete_send(&wqe.head, 0, Err(failure), adapter),
            }
        }
    }

    /// Checks a WQE. Executes a local operation at once, and schedules any other.
    fn start(&mut self, wqe: &TxWqe128, adapter: &mut Adapter) -> Result<Started, Failure> {
        match self.state {
            QpState::Rts => {}
            QpState::Error => return Err(Failure::Flushed),
            state => return Err(Failure::BadState(state)),
        }
        let injected_delay = match adapter.nic.faults.inject_at(InjectionPoint::SendWr) {
            Some(injection) if injection.kind == FaultKind::RequestFail => {
                return Err(Failure::Injected(injection.status));
            }
            Some(injection) => Some(injection.delay),
            None => None,
        };
        let op_type = wqe::check_control(&wqe.head, self.sq.format)?;
        if matches!(op_type, SendOpType::FastReg | SendOpType::FastInv) {
            self.execute_local(&wqe.head, op_type, &mut adapter.nic)?;
            return Ok(Started::Finished);
        }
        let wr = self.decode(wqe, op_type, adapter)?;
        trace!(
            adapter.nic.host,
            "qp {:?} request {}: {wr}",
            self.qp_num,
            wqe.head.req_id_64()
        );
        self.schedule(wr, injected_delay, adapter);
        Ok(Started::Scheduled)
    }

    /// Executes a fast registration or an invalidation. The WQEs of both operations have the lkey
    /// at the same offset.
    fn execute_local(
        &self,
        wqe: &TxWqe,
        op_type: SendOpType,
        nic: &mut Nic,
    ) -> Result<(), Failure> {
        let qp_num = self.qp_num;
        let req_id = wqe.req_id_64();
        let registration: FastMrRegReq = zerocopy::transmute!(wqe.data);
        let lkey = registration.lkey;
        let result = if op_type == SendOpType::FastReg {
            trace!(nic.host, "qp {qp_num:?} request {req_id}: {registration:?}");
            nic.mrs
                .fast_register(self.pd, &registration, &nic.host.memory)
        } else {
            trace!(
                nic.host,
                "qp {qp_num:?} request {req_id}: Invalidate {lkey:?}"
            );
            nic.mrs.invalidate(self.pd, lkey, &nic.host.memory)
        };
        result.map_err(|error| Failure::BadLkey(lkey, error))
    }

    /// Checks the WQE of a send, a read or a write, and turns it into a WR.
    fn decode(
        &self,
        wqe: &TxWqe128,
        op_type: SendOpType,
        adapter: &Adapter,
    ) -> Result<SendWr, Failure> {
        let head = &wqe.head;
        let length = wqe::message_length(
            head,
            op_type,
            self.sq.format,
            self.qp_type,
            &adapter.nic.config,
        )?;
        let dest_gid = adapter
            .ahs
            .gid(self.pd, head.ah)
            .ok_or(Failure::BadAh(head.ah))?;
        let has_imm = head.ctrl & TxWqe::HAS_IMM != 0;
        let header = Header {
            qp_type: self.qp_type,
            op_type,
            length,
            src_gid: adapter.nic.gid(),
            src_qp_num: self.qp_num,
            dest_qp_num: head.dest_qp_num,
            qkey: head.qkey,
            imm_data: has_imm.then_some(head.immediate_data),
            has_unsolicited_writes: self.has_unsolicited_writes,
            remote: wqe::remote_sge(head),
        };
        Ok(SendWr {
            wqe: *wqe,
            header,
            pd: self.pd,
            ah: head.ah,
            dest_gid,
            bytes_done: 0,
            split_offset: 0,
            repeats_next_chunk: false,
            not_before: Duration::ZERO,
            rnr_retry: self.rnr_retry,
            rnr_retries_done: 0,
            unanswered_since: None,
            peer_reset_count: None,
            unreported_result: None,
        })
    }

    /// Returns whether the QP's WRs to one destination may overtake each other. If not, the QP is
    /// *ordered*: it is UD, or `--set reorder=off` is in effect.
    pub(super) fn is_unordered(&self, config: &Config) -> bool {
        config.reorder && self.qp_type == QpType::Srd
    }

    /// Adds a WR to the pending ones, and asks for its first turn.
    fn schedule(
        &mut self,
        mut wr: SendWr,
        injected_delay: Option<Duration>,
        adapter: &mut Adapter,
    ) {
        let is_unordered = self.is_unordered(&adapter.nic.config);
        let now = adapter.nic.host.now;
        let serial = adapter.nic.next_serial();
        // Under `ferry run --check`, the WR is tracked from here on.
        self.report_post(serial, &mut wr, &mut adapter.nic);

        let sq = &mut self.sq;
        let req_id = wr.wqe.head.req_id_64();
        let reorder_delay = if is_unordered && sq.has_concurrent_wrs(req_id, now) {
            adapter.draw_reorder_delay()
        } else {
            Duration::ZERO
        };
        // On an ordered QP, a WR waits for any earlier one to the same destination. `retire`
        // schedules it when that one completes.
        let must_wait = !is_unordered
            && sq
                .pending
                .values()
                .rev()
                .any(|other| other.has_same_destination(&wr));
        if !must_wait {
            let item = WorkItem {
                qp_index: self.index,
                serial,
            };
            let delay = injected_delay.unwrap_or(reorder_delay);
            adapter.nic.scheduler.schedule(item, now, delay);
        }
        if wr.header.op_type == SendOpType::RdmaWrite {
            // Some writes, chosen at random, are placed twice, as after a lost acknowledgement.
            wr.repeats_next_chunk = adapter.draw_write_twice();
        }
        wr.not_before = now + injected_delay.unwrap_or_default();
        sq.last_wr = Some(LastWr {
            req_id,
            fetched_at: now,
        });
        sq.pending.insert(serial, wr);
    }

    /// Completes with `failure` each pending WR for which `is_affected` returns true.
    pub(in crate::efa) fn fail_pending_wrs(
        &mut self,
        is_affected: impl Fn(&SendWr) -> bool,
        failure: Failure,
        adapter: &mut Adapter,
    ) {
        let affected = self.sq.pending.iter().filter(|(_, wr)| is_affected(wr));
        let serials: Vec<u64> = affected.map(|(&serial, _)| serial).collect();
        for serial in serials {
            self.retire(serial, Err(failure), adapter);
        }
    }

    /// Completes the WR `serial`, if it is still pending. On an ordered QP, also schedules the next
    /// WR to the same destination.
    pub(in crate::efa) fn retire(
        &mut self,
        serial: u64,
        result: Result<(), Failure>,
        adapter: &mut Adapter,
    ) {
        let Some(wr) = self.sq.pending.remove(&serial) else {
            return;
        };
        let nic = &mut adapter.nic;
        if let Some(checker) = &nic.checker {
            checker.on_completion(wr.handle(serial));
        }
        if self.is_unordered(&nic.config) {
            let mut older_wrs = self.sq.pending.range(..serial);
            if result.is_ok() && older_wrs.any(|(_, older)| older.has_same_destination(&wr)) {
                nic.counters.add(Counter::REORDERED_WRS, 1);
            }
        } else {
            let mut later_wrs = self.sq.pending.range(serial..);
            if let Some((&serial, next)) =
                later_wrs.find(|(_, later)| later.has_same_destination(&wr))
            {
                let now = nic.host.now;
                let item = WorkItem {
                    qp_index: self.index,
                    serial,
                };
                nic.scheduler
                    .schedule(item, now, next.not_before.saturating_sub(now));
            }
        }
        self.complete_send(&wr.wqe.head, wr.header.length, result, adapter);
    }

    /// Counts and logs a send WR that has ended. Writes its CQE if the WR is signalled or has
    /// failed.
    fn complete_send(
        &self,
        wqe: &TxWqe,
        length: u32,
        result: Result<(), Failure>,
        adapter: &mut Adapter,
    ) {
        let Adapter { nic, cqs, .. } = adapter;
        // The WQE may be malformed, and its CQE then repeats the unknown operation.
        let raw_op_type = TxWqe::OP_TYPE.get(wqe.ctrl) as u8;
        let op_type = SendOpType::from_raw(raw_op_type);
        let counters = match op_type {
            Some(SendOpType::Send) => Some(Counter::SENDS),
            Some(SendOpType::RdmaRead) => Some(Counter::READS),
            Some(SendOpType::RdmaWrite) => Some(Counter::WRITES),
            _ => None,
        };
        match result {
            Ok(()) => nic.counters.count_successful_wr(counters, length),
            Err(_) => nic.counters.count_failed_wr(counters),
        }

        let status = self.log_completion("request", wqe.req_id_64(), result, &nic.host);
        // `COMP_REQ` is the WQE's flag for a signalled WR.
        if status != CompStatus::Ok || wqe.ctrl & TxWqe::COMP_REQ != 0 {
            let mut cqe = Cqe::new(
                self.qp_num,
                QueueType::Send,
                wqe.req_id,
                raw_op_type,
                status,
            );
            if self.sq.format.has_64_bit_req_ids {
                cqe = cqe.with_req_id_ex(wqe.req_id_ex);
            }
            cqs.write_cqe(self.sq.sub_cq, cqe, nic);
        }

        let event = match (op_type, result) {
            (Some(SendOpType::Send), Ok(())) => CounterEvent::SendComp,
            (Some(SendOpType::Send), Err(_)) => CounterEvent::SendCompErr,
            (Some(SendOpType::RdmaRead), Ok(())) => CounterEvent::ReadComp,
            (Some(SendOpType::RdmaRead), Err(_)) => CounterEvent::ReadCompErr,
            (Some(SendOpType::RdmaWrite), Ok(())) => CounterEvent::WriteComp,
            (Some(SendOpType::RdmaWrite), Err(_)) => CounterEvent::WriteCompErr,
            _ => return,
        };
        self.count_event(event, adapter);
    }
}
