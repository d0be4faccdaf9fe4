// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a QP shows the checker.

use super::Qp;
use crate::{
    check::{
        MAX_CHECKED_BYTES, NO_RECEIVE, PostedWr, QpAddress, SHORT_RECEIVE, WRONG_QKEY, WrHandle,
        WrKind, WrOrdering,
    },
    efa::{
        adapter::Adapter,
        failure::Failure,
        request::{Packet, Request},
    },
    nic::Nic,
};
use ferry_abi::{admin::QpType, io::SendOpType};

impl Qp {
    pub(super) fn request_id(&self, serial: u64) -> WrHandle {
        WrHandle {
            qp_num: self.qpn.0.into(),
            serial,
        }
    }

    /// Shows a request that has just been taken, which may be told to place its end first.
    pub(super) fn check_post(
        &self,
        serial: u64,
        request: &mut Request,
        reorders: bool,
        nic: &mut Nic,
    ) {
        let (
            Packet {
                operation,
                length,
                remote,
                qpn,
                ..
            },
            mut spans,
        ) = (request.packet, Vec::new());
        if request
            .gather(length.min(MAX_CHECKED_BYTES), nic, &mut spans)
            .is_err()
        {
            spans.clear();
        }
        let Some(checker) = &mut nic.checker else {
            return;
        };
        let verb = match operation {
            SendOpType::RdmaRead => WrKind::Read,
            SendOpType::RdmaWrite => WrKind::Write,
            _ => WrKind::Send,
        };
        let post = PostedWr {
            handle: self.request_id(serial),
            ordinal: self.sq.taken - 1,
            kind: verb,
            length,
            ordering: if reorders {
                WrOrdering::Unordered
            } else {
                WrOrdering::InOrder { is_fenced: true }
            },
            sg_list: request.buffers(),
            remote: (verb != WrKind::Send).then_some(remote),
            peer: QpAddress {
                gid: request.gid,
                qp_num: qpn.0.into(),
            },
            connection: None,
            ah: Some(request.ah.0),
        };
        checker.on_post_send(
            post,
            request.inline(),
            &spans,
            &nic.host.memory,
            nic.host.now,
        );
        // A send is one packet, and so is what is inline.
        if reorders
            && !nic.config.in_order_128
            && verb != WrKind::Send
            && request.inline().is_none()
        {
            request.cut = checker.draw_split(length).unwrap_or(0);
        }
    }

    /// It has not taken a packet.
    pub(in crate::efa) fn check_drop(&self, packet: &Packet, why: Failure, nic: &Nic) {
        let Some(checker) = nic
            .checker
            .as_ref()
            .filter(|_| packet.transport == QpType::Ud)
        else {
            return;
        };
        let (mistake, detail) = match why {
            Failure::Destination(..)
                if self.transport == QpType::Ud && self.qkey != packet.qkey =>
            {
                (
                    &WRONG_QKEY,
                    format!(
                        "it has {:#x}, and the receiver {:#x}",
                        packet.qkey, self.qkey
                    ),
                )
            }
            Failure::NotReady => (&NO_RECEIVE, String::new()),
            Failure::ReceiveTooShort(length, room) => (
                &SHORT_RECEIVE,
                format!("it needs {length} bytes, and the receive has {room}"),
            ),
            _ => return,
        };
        checker.report_lost_message(
            mistake,
            self.qpn.0.into(),
            packet.source_qpn.0.into(),
            None,
            detail,
        );
    }

    /// Tells the checker how many completions its CQs have had. Once it is gone, a provider may
    /// skip those that were its, so they are not counted on any more if it `is_leaving`.
    pub(in crate::efa) fn suspect_overruns(&self, is_leaving: bool, adapter: &mut Adapter) {
        let Some(checker) = &adapter.nic.checker else {
            return;
        };
        for (sink, is_send) in [
            (self.sq.sink, ferry_abi::io::QueueType::Send),
            (self.rq.sink, ferry_abi::io::QueueType::Recv),
        ] {
            if let Some((depth, written)) = adapter.cqs.take_load(sink, is_leaving) {
                checker.suspect_cq_overrun(
                    crate::check::CqUsage {
                        cqn: sink.cq.0,
                        depth,
                        written,
                    },
                    self.qpn.0.into(),
                    is_send,
                );
            }
        }
    }
}
