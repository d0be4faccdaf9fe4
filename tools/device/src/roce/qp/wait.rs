// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a QP is waiting for.

use super::Qp;
use crate::{check::QpAddress, memory::GuestMemory, nic::QpWait, roce::receives::Source};
use ferry_abi::{
    admin::QpState,
    roce::{admin::QpType, io::WqeOpcode},
};

impl Qp {
    pub(in crate::roce) fn wait(&self, memory: &GuestMemory) -> Option<QpWait> {
        // The kernel's management QP always has receives posted.
        if self.transport == QpType::Gsi || self.state == QpState::Reset {
            return None;
        }
        let (qp, send) = (self.number.0, self.send.as_ref()?);
        if let Some(work) = send.in_flight.front() {
            let to = work.destination(self.transport, &self.attributes);
            let (retries, cause) = send.requester.setback();
            let operation = match WqeOpcode::from_raw(work.descriptor.opcode) {
                Some(WqeOpcode::Send) => "a send",
                Some(WqeOpcode::RdmaRead) => "a read",
                Some(WqeOpcode::RdmaWrite) => "a write",
                _ => "a request",
            };
            let peer = QpAddress {
                gid: to.av.dgid,
                qp_num: to.remote_qpn.0,
            };
            return Some(QpWait::Send(crate::nic::PendingSend {
                qp_num: qp,
                operation,
                peer,
                retries,
                cause,
            }));
        }
        let Source::Own(queue, ..) = &self.receives.source else {
            return None;
        };
        let receives = queue.posted(memory).ok().filter(|&posted| posted > 0)?;
        Some(QpWait::Receives {
            qp_num: qp,
            count: receives,
        })
    }
}
