// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Describes a QP, for `ferry ctl objects` and for the lines with which `ferry run` explains a
//! program that hangs.

use super::Qp;
use crate::{
    check::QpAddress,
    memory::GuestMemory,
    nic::{PendingSend, QpWait},
    roce::{packet::gid_to_ip, recv_queue::RecvSource},
};
use ferry_abi::{
    admin::QpState,
    roce::{admin::QpType, io::WqeOpcode},
};

impl Qp {
    /// Returns the QP's line for `ferry ctl objects`.
    pub(crate) fn describe(&self) -> String {
        let mut line = format!("qp {:?}", self.qp_num);
        if let Some(sq) = &self.sq {
            line += &format!(" pd={:?}", sq.pd);
        }
        line += &format!(" transport={:?} state={:?}", self.qp_type, self.state);
        if self.qp_type.is_datagram() {
            line += &format!(" qkey={:#x}", self.attr.qkey);
        } else {
            line += &format!(
                " peer={} peer_qp={:?}",
                gid_to_ip(self.attr.av.dgid),
                self.attr.dest_qp_num
            );
        }
        line.to_lowercase()
    }

    /// Returns the QP's oldest send WR that is in flight, or else its posted receives, if any.
    pub(crate) fn waiting_for(&self, memory: &GuestMemory) -> Option<QpWait> {
        // The kernel's GSI QP always has receives posted.
        if self.qp_type == QpType::Gsi || self.state == QpState::Reset {
            return None;
        }
        let qp_num = self.qp_num.0;
        let sq = self.sq.as_ref()?;
        if let Some(wr) = sq.in_flight.front() {
            let destination = wr.destination(self.qp_type, &self.attr);
            let operation = match wr.opcode() {
                Some(WqeOpcode::Send) => "a send",
                Some(WqeOpcode::RdmaRead) => "a read",
                Some(WqeOpcode::RdmaWrite) => "a write",
                _ => "a request",
            };
            return Some(QpWait::Send(PendingSend {
                qp_num,
                operation,
                peer: QpAddress {
                    gid: destination.av.dgid,
                    qp_num: destination.remote_qpn.0,
                },
                retries: sq.requester.retry_total(),
                cause: sq.requester.stall_reason().map(String::from),
            }));
        }
        let RecvSource::Rq { queue, .. } = &self.rq.source else {
            return None;
        };
        let count = queue.posted_wqes(memory).ok()?;
        (count > 0).then_some(QpWait::Receives { qp_num, count })
    }
}
