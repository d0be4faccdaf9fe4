// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a QP shows the checker.

use super::Qp;
use crate::{
    check::{
        LONGEST, NO_RECEIVE, Ordering, Post, QpAddress, RequestId, SHORT_RECEIVE, Verb, WRONG_QKEY,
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
    pub(super) fn request_id(&self, serial: u64) -> RequestId {
        RequestId {
            qp: self.qpn.0.into(),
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
            .gather(length.min(LONGEST), nic, &mut spans)
            .is_err()
        {
            spans.clear();
        }
        let Some(probe) = &mut nic.probe else { return };
        let verb = match operation {
            SendOpType::RdmaRead => Verb::Read,
            SendOpType::RdmaWrite => Verb::Write,
            _ => Verb::Send,
        };
        let post = Post {
            id: self.request_id(serial),
            ordinal: self.sq.taken - 1,
            verb,
            length,
            ordering: if reorders {
                Ordering::None
            } else {
                Ordering::Queue { is_fenced: true }
            },
            buffers: request.buffers(),
            remote: (verb != Verb::Send).then_some(remote),
            peer: QpAddress {
                gid: request.gid,
                qp: qpn.0.into(),
            },
            path: None,
            ah: Some(request.ah.0),
        };
        probe.post(
            post,
            (request.inline(), &spans),
            &nic.host.memory,
            nic.host.now,
        );
        // A send is one packet, and so is what is inline.
        if reorders && nic.config.in_order == 0 && verb != Verb::Send && request.inline().is_none()
        {
            request.cut = probe.draw_cut(length).unwrap_or(0);
        }
    }

    /// It has not taken a packet.
    pub(in crate::efa) fn check_drop(&self, packet: &Packet, why: Failure, nic: &Nic) {
        let Some(probe) = nic
            .probe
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
        probe.lose(
            mistake,
            self.qpn.0.into(),
            (packet.source_qpn.0.into(), None),
            detail,
        );
    }

    /// Tells the checker how many completions its CQs have had. Once it is gone, a provider may
    /// skip those that were its, so they are not counted on any more if it `is_leaving`.
    pub(in crate::efa) fn suspect_overruns(&self, is_leaving: bool, adapter: &mut Adapter) {
        let Some(probe) = &adapter.nic.probe else {
            return;
        };
        for (sink, is_send) in [(self.sq.sink, true), (self.rq.sink, false)] {
            if let Some((depth, written)) = adapter.cqs.take_load(sink, is_leaving) {
                probe.suspect_overrun((sink.cq.0, depth), (self.qpn.0.into(), is_send), written);
            }
        }
    }
}
