// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a QP is waiting for.

use super::Qp;
use crate::{check::QpAddress, efa::failure::Failure, nic::QpWait};
use ferry_abi::io::SendOpType;

impl Qp {
    pub(in crate::efa) fn wait(&self) -> Option<QpWait> {
        let qp = self.qpn.0.into();
        let Some(request) = self.sq.pending.values().next() else {
            let receives = self.rq.posted() as u32;
            return (receives > 0).then_some(QpWait::Receives {
                qp_num: qp,
                count: receives,
            });
        };
        let operation = match request.packet.operation {
            SendOpType::RdmaRead => "a read",
            SendOpType::RdmaWrite => "a write",
            _ => "a send",
        };
        let cause = match (request.silent_since, request.rnr_count) {
            (Some(_), _) => Some("the peer does not answer".into()),
            (None, 0) => None,
            (None, _) => Some(Failure::NotReady.to_string()),
        };
        let peer = QpAddress {
            gid: request.gid,
            qp_num: request.packet.qpn.0.into(),
        };
        Some(QpWait::Send(crate::nic::PendingSend {
            qp_num: qp,
            operation,
            peer,
            retries: request.rnr_count.into(),
            cause,
        }))
    }
}
