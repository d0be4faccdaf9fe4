// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A QP of an EFA: its attributes and its state machine. The child modules have its two queues.
//!
//! A QP is of the type UD, or SRD, which is reliable but keeps no order between WRs.
//!
//! An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an EFA
//! and the RoCE device have in common. `failure!` only logs a line, which `ferry run` shows if the
//! user's program fails.

mod check;
mod recv;
mod recv_queue;
mod send;
mod wait;

pub(super) use recv_queue::RecvQueue;
pub(super) use send::SendQueue;

use super::{
    adapter::Adapter, counters::AttachedCounters, doorbell::DoorbellChange, failure::Failure,
};
use crate::{
    error::{AdminError, check_reserved, check_value},
    nic::{Host, is_valid_transition},
};
use ferry_abi::{admin::*, io::CompStatus};

pub(super) struct Qp {
    /// The QP's index in its table, which is also its handle in admin commands.
    pub(super) index: u32,
    pub(super) qp_num: Qpn,
    pub(super) pd: PdId,
    /// The user access region, one process's part of the doorbell BAR, with the QP's doorbells.
    pub(super) uar: UarId,
    pub(super) qp_type: QpType,
    /// Whether an RDMA write with immediate data completes without consuming a receive WR.
    pub(super) has_unsolicited_writes: bool,
    /// The event counters that the program has attached, and not the NIC's statistics.
    pub(super) counters: AttachedCounters,
    pub(super) state: QpState,
    pub(super) qkey: u32,
    pub(super) rnr_retry: u8,
    /// The device has no packets, and keeps the PSN only for queries.
    pub(super) sq_psn: u32,
    /// The offset of the send doorbell in the doorbell BAR.
    pub(super) sq_db_offset: u32,
    /// The offset of the receive doorbell in the doorbell BAR.
    pub(super) rq_db_offset: u32,
    pub(super) sq: SendQueue,
    pub(super) rq: RecvQueue,
}

fn parse_state(raw: u32) -> Result<QpState, AdminError> {
    QpState::from_raw(raw).ok_or(AdminError::BadValue("a QP's state", raw.into()))
}

impl Qp {
    pub(super) fn query(&self) -> QueryQpResp {
        let is_draining = self.state == QpState::Sqd && !self.sq.pending.is_empty();
        QueryQpResp {
            qp_state: self.state as u32,
            qkey: self.qkey,
            sq_psn: self.sq_psn,
            sq_draining: is_draining.into(),
            rnr_retry: self.rnr_retry,
            reserved: 0,
        }
    }

    pub(super) fn modify(
        &mut self,
        command: &ModifyQp,
        adapter: &mut Adapter,
    ) -> Result<(), AdminError> {
        let mask = command.modify_mask;
        check_reserved(command.reserved == 0 && mask & !ModifyQp::ALL == 0)?;
        let new_state = self.check_transition(command)?;
        if mask & ModifyQp::RNR_RETRY != 0 {
            if !adapter.nic.config.has_cap(caps::RNR_RETRY) || self.qp_type != QpType::Srd {
                return Err(AdminError::Unsupported("an RNR retry count for this QP"));
            }
            let rnr_retry = command.rnr_retry;
            check_value(
                "the RNR retry count",
                rnr_retry,
                rnr_retry <= ModifyQp::RNR_RETRY_INFINITE,
            )?;
            self.rnr_retry = rnr_retry;
        }
        if mask & ModifyQp::QKEY != 0 {
            self.qkey = command.qkey;
        }
        if mask & ModifyQp::SQ_PSN != 0 {
            self.sq_psn = command.sq_psn;
        }
        if let Some(state) = new_state {
            self.enter_state(state, adapter);
        }
        Ok(())
    }

    /// Returns the state that `command` asks for, if any, after a check that the QP may enter it.
    fn check_transition(&self, command: &ModifyQp) -> Result<Option<QpState>, AdminError> {
        if command.modify_mask & ModifyQp::QP_STATE == 0 {
            return Ok(None);
        }
        let to = parse_state(command.qp_state)?;
        let mut from = self.state;
        if command.modify_mask & ModifyQp::CUR_QP_STATE != 0 {
            let assumed = parse_state(command.cur_qp_state)?;
            // The state that the driver assumes is ignored in the error state, so that only a move
            // to the reset state leaves it.
            if self.state != QpState::Error {
                from = assumed;
            }
        }
        if !is_valid_transition(from, to) {
            return Err(AdminError::BadTransition(from, to));
        }
        Ok(Some(to))
    }

    fn enter_state(&mut self, state: QpState, adapter: &mut Adapter) {
        self.state = state;
        match state {
            QpState::Reset => {
                // Under `ferry run --check`, this ends the tracking of the QP's WRs.
                self.leave_checker(adapter);
                self.sq.reset();
                self.rq.reset();
                self.rnr_retry = ModifyQp::RNR_RETRY_INFINITE;
                self.clear_doorbells(adapter);
                adapter.nic.scheduler.cancel(self.index);
            }
            QpState::Error => {
                // No copy may touch a buffer after its WR has been flushed.
                adapter.nic.host.memory.revoke_grants();
                self.fail_pending_wrs(|_| true, Failure::Flushed, adapter);
                // This flushes the WQEs that were posted in the SQD state.
                self.fetch_wqes(adapter);
                self.flush_receives(adapter);
                adapter.nic.scheduler.cancel(self.index);
            }
            QpState::Rts => self.fetch_wqes(adapter),
            _ => {}
        }
    }

    /// Enters the error state because of an invalid doorbell, and logs the `reason`.
    fn reject_doorbell(&mut self, reason: &str, adapter: &mut Adapter) {
        failure!(
            adapter.nic.host,
            "qp {:?} enters the error state: {reason}",
            self.qp_num
        );
        self.enter_state(QpState::Error, adapter);
    }

    /// Zeroes the QP's doorbells, if they are shared memory.
    pub(super) fn clear_doorbells(&self, adapter: &mut Adapter) {
        if let Some(doorbells) = &mut adapter.doorbells {
            doorbells.clear(self.index, self.sq_db_offset);
        }
    }

    /// Acts on the doorbells that polling has found changed. A doorbell's `count` is the number of
    /// entries ever posted to its queue, modulo 2^16.
    pub(super) fn ring_doorbells(&mut self, change: &DoorbellChange, adapter: &mut Adapter) {
        if let Some(count) = change.recv {
            self.ring_recv_doorbell(count, adapter);
        }
        if let Some(count) = change.send {
            self.ring_send_doorbell(count, adapter);
        }
    }

    /// Increments the event counter that is attached to `event`, if there is one.
    pub(super) fn count_event(&self, event: CounterEvent, adapter: &mut Adapter) {
        adapter
            .event_counters
            .increment(&self.counters, event, &adapter.nic);
    }

    /// Logs how a WR has ended, and returns the status for its CQE. `kind` is what the log of
    /// `--trace` calls the WR, such as "receive", and `req_id` is software's number for the WR.
    fn log_completion(
        &self,
        kind: &str,
        req_id: u64,
        result: Result<(), Failure>,
        host: &Host,
    ) -> CompStatus {
        let qp_num = self.qp_num;
        let Err(failure) = result else {
            trace!(host, "qp {qp_num:?} {kind} {req_id} completed");
            return CompStatus::Ok;
        };
        let status = failure.status();
        let line = format!(
            "qp {qp_num:?} {kind} {req_id} failed, vendor_err {}: {failure}",
            status as u8
        );
        match failure {
            // A flush is only a consequence, and would push its cause out of the few recent
            // failures that a NIC keeps to show to the user.
            Failure::Flushed => trace!(host, "{line}"),
            _ => failure!(host, "{line}"),
        }
        status
    }

    pub(super) fn describe(&self) -> String {
        let Self {
            qp_num,
            pd,
            qp_type,
            state,
            qkey,
            ..
        } = self;
        let sends = self.sq.pending.len();
        let receives = self.rq.posted();
        let line = format!(
            "qp {qp_num:?} pd={pd:?} transport={qp_type:?} state={state:?} qkey={qkey:#x} \
             sends={sends} receives={receives}"
        );
        line.to_lowercase()
    }
}
