// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reports what a QP of an EFA is waiting for, so that `ferry run` can explain a program that
//! hangs.

use super::Qp;
use crate::{
    efa::failure::Failure,
    nic::{PendingSend, QpWait},
};
use ferry_abi::io::SendOpType;

impl Qp {
    /// Returns the QP's oldest pending send WR, or else its posted receives, if it has either.
    pub(in crate::efa) fn wait(&self) -> Option<QpWait> {
        let qp_num = self.qp_num.0.into();
        let Some(wr) = self.sq.pending.values().next() else {
            let count = self.rq.posted() as u32;
            return (count > 0).then_some(QpWait::Receives { qp_num, count });
        };
        let operation = match wr.header.op_type {
            SendOpType::RdmaRead => "a read",
            SendOpType::RdmaWrite => "a write",
            _ => "a send",
        };
        let cause = if wr.unanswered_since.is_some() {
            Some("the peer does not answer".into())
        } else if wr.rnr_retries_done > 0 {
            Some(Failure::ReceiverNotReady.to_string())
        } else {
            None
        };
        Some(QpWait::Send(PendingSend {
            qp_num,
            operation,
            peer: wr.destination(),
            retries: wr.rnr_retries_done.into(),
            cause,
        }))
    }
}
