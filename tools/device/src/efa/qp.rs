// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A queue pair: its attributes and states.

mod check;
mod recv;
mod send;
mod wait;

pub(super) use recv::RecvQueue;
pub(super) use send::SendQueue;

use super::{adapter::Adapter, counters::Attachments, doorbell::Changes, failure::Failure};
use crate::{
    error::{AdminError, check_reserved, check_value},
    nic::{Host, is_valid_transition},
};
use ferry_abi::{admin::*, io::CompStatus};

pub(super) struct Qp {
    /// Its place in its table.
    pub(super) index: u32,
    pub(super) qpn: Qpn,
    pub(super) pd: PdId,
    pub(super) uar: UarId,
    pub(super) transport: QpType,
    pub(super) unsolicited_writes: bool,
    pub(super) wide_ids: bool,
    pub(super) counters: Attachments,
    pub(super) state: QpState,
    pub(super) qkey: u32,
    pub(super) rnr_retry: u8,
    pub(super) sq_psn: u32,
    /// Where its send and receive doorbells are in their BAR.
    pub(super) doorbells: [u32; 2],
    pub(super) sq: SendQueue,
    pub(super) rq: RecvQueue,
}

fn state_from(raw: u32) -> Result<QpState, AdminError> {
    QpState::from_raw(raw).ok_or(AdminError::BadValue("a QP's state", raw.into()))
}

impl Qp {
    pub(super) fn query(&self) -> QueryQpResp {
        QueryQpResp {
            qp_state: self.state as u32,
            qkey: self.qkey,
            sq_psn: self.sq_psn,
            sq_draining: (self.state == QpState::Sqd && !self.sq.pending.is_empty()).into(),
            rnr_retry: self.rnr_retry,
            reserved: 0,
        }
    }

    pub(super) fn modify(
        &mut self,
        command: &ModifyQp,
        adapter: &mut Adapter,
    ) -> Result<(), AdminError> {
        check_reserved(command.reserved == 0 && command.modify_mask & !ModifyQp::ALL == 0)?;
        let given = |bit| command.modify_mask & bit != 0;
        let mut next = None;
        if given(ModifyQp::QP_STATE) {
            let to = state_from(command.qp_state)?;
            let stated = given(ModifyQp::CUR_QP_STATE).then(|| state_from(command.cur_qp_state));
            // Only a reset leaves the error state, whatever the driver believes.
            let from = stated
                .transpose()?
                .filter(|_| self.state != QpState::Error)
                .unwrap_or(self.state);
            if !is_valid_transition(from, to) {
                return Err(AdminError::BadTransition(from, to));
            }
            next = Some(to);
        }
        if given(ModifyQp::RNR_RETRY) {
            if !adapter.nic.config.has_cap(caps::RNR_RETRY) || self.transport != QpType::Srd {
                return Err(AdminError::Unsupported("an RNR retry count for this QP"));
            }
            let count = command.rnr_retry;
            check_value(
                "the RNR retry count",
                count,
                count <= ModifyQp::RNR_RETRY_INFINITE,
            )?;
            self.rnr_retry = count;
        }
        if given(ModifyQp::QKEY) {
            self.qkey = command.qkey;
        }
        if given(ModifyQp::SQ_PSN) {
            self.sq_psn = command.sq_psn;
        }
        if let Some(state) = next {
            self.enter(state, adapter);
        }
        Ok(())
    }

    fn enter(&mut self, state: QpState, adapter: &mut Adapter) {
        self.state = state;
        match state {
            QpState::Reset => {
                self.suspect_overruns(true, adapter);
                adapter
                    .nic
                    .checker
                    .iter_mut()
                    .for_each(|it| it.forget_qp(self.qpn.0.into()));
                self.sq.reset();
                self.rq.reset();
                self.rnr_retry = ModifyQp::RNR_RETRY_INFINITE;
                self.clear_doorbells(adapter);
            }
            QpState::Error => {
                adapter.nic.host.memory.revoke_grants();
                self.fail_requests(|_| true, Failure::Flushed, adapter);
                self.take_requests(adapter);
                self.flush_receives(adapter);
            }
            QpState::Rts => return self.take_requests(adapter),
            _ => return,
        }
        adapter.nic.scheduler.cancel(self.index);
    }

    /// Enters the error state, because a doorbell makes no sense.
    fn fail(&mut self, why: &str, adapter: &mut Adapter) {
        failure!(
            adapter.nic.host,
            "qp {:?} enters the error state: {why}",
            self.qpn
        );
        self.enter(QpState::Error, adapter);
    }

    pub(super) fn clear_doorbells(&self, adapter: &mut Adapter) {
        adapter
            .doorbells
            .iter_mut()
            .for_each(|shared| shared.clear(self.index, self.doorbells));
    }

    /// Acts on the counts that polling has found changed.
    pub(super) fn ring(&mut self, [send, recv]: Changes, adapter: &mut Adapter) {
        recv.into_iter()
            .for_each(|count| self.ring_recv(count, adapter));
        send.into_iter()
            .for_each(|count| self.ring_send(count, adapter));
    }

    pub(super) fn count(&self, event: CounterEvent, adapter: &mut Adapter) {
        adapter
            .event_counters
            .count(&self.counters, event, &adapter.nic);
    }

    fn trace_outcome(
        &self,
        what: &str,
        id: u64,
        result: Result<(), Failure>,
        host: &Host,
    ) -> CompStatus {
        let (qpn, outcome) = (
            self.qpn,
            result.map_or_else(Failure::outcome, |()| CompStatus::Ok),
        );
        match result {
            Ok(()) => trace!(host, "qp {qpn:?} {what} {id} completed"),
            Err(why) => {
                let words = format!("{what} {id} failed, vendor_err {}: {why}", outcome as u8);
                match why {
                    Failure::Flushed => trace!(host, "qp {qpn:?} {words}"),
                    _ => failure!(host, "qp {qpn:?} {words}"),
                }
            }
        }
        outcome
    }

    pub(super) fn describe(&self) -> String {
        let Self {
            qpn,
            pd,
            transport,
            state,
            qkey,
            ..
        } = self;
        let (sends, receives) = (self.sq.pending.len(), self.rq.posted());
        format!(
            "qp {qpn:?} pd={pd:?} transport={transport:?} state={state:?} qkey={qkey:#x} \
             sends={sends} receives={receives}"
        )
        .to_lowercase()
    }
}
