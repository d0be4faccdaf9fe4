// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a QP of an EFA tells the checker of `ferry run --check`, which finds mistakes in how
//! programs use RDMA. Each method in this file does nothing if the checker is off.
//!
//! An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an EFA
//! and the RoCE device have in common.

use super::Qp;
use crate::{
    check::{
        MAX_CHECKED_BYTES, NO_RECEIVE, PostedWr, SHORT_RECEIVE, WRONG_QKEY, WrKind, WrOrdering,
    },
    efa::{
        adapter::Adapter,
        failure::Failure,
        wr::{Header, SendWr},
    },
    nic::Nic,
};
use ferry_abi::{
    admin::QpType,
    io::{QueueType, SendOpType},
};

impl Qp {
    /// Tells the checker of a WR that has just been fetched. `serial` is the number under which
    /// `SendQueue::pending` will hold the WR. The checker may split the message in two, and have
    /// the second part placed first.
    pub(super) fn report_post(&self, serial: u64, wr: &mut SendWr, nic: &mut Nic) {
        if nic.checker.is_none() {
            return;
        }
        let header = wr.header;
        let mut dma_ranges = Vec::new();
        let translated =
            wr.translate_local(header.length.min(MAX_CHECKED_BYTES), nic, &mut dma_ranges);
        if translated.is_err() {
            // The WR will fail before it touches memory, so it is tracked with none.
            dma_ranges.clear();
        }
        let kind = match header.op_type {
            SendOpType::RdmaRead => WrKind::Read,
            SendOpType::RdmaWrite => WrKind::Write,
            _ => WrKind::Send,
        };
        let is_unordered = self.is_unordered(&nic.config);
        let posted = PostedWr {
            handle: wr.handle(serial),
            // The ordinal counts from 0, and `fetched_wqes` includes this WR.
            ordinal: self.sq.fetched_wqes - 1,
            kind,
            length: header.length,
            // A UD QP, or an SRD QP with `--set reorder=off`, finishes each WR before it starts the
            // next to the same destination. So all of its WRs are reported as fenced, even those to
            // different destinations.
            ordering: if is_unordered {
                WrOrdering::Unordered
            } else {
                WrOrdering::InOrder { is_fenced: true }
            },
            sg_list: wr.sg_list(),
            remote: (kind != WrKind::Send).then_some(header.remote),
            peer: wr.destination(),
            connection: None,
            ah: Some(wr.ah.0),
        };
        let Some(checker) = &mut nic.checker else {
            return;
        };
        checker.on_post_send(
            posted,
            wr.inline_data(),
            &dma_ranges,
            &nic.host.memory,
            nic.host.now,
        );

        // A split stands for packets that arrive out of order. So the QP must be one that reorders,
        // and the device must not have promised ascending placement with `--set in-order-128=on`.
        // The message must also be able to span packets, which a send or an inline write cannot.
        let is_one_packet = kind == WrKind::Send || wr.inline_data().is_some();
        if is_unordered && !nic.config.in_order_128 && !is_one_packet {
            wr.split_offset = checker.draw_split(header.length).unwrap_or(0);
        }
    }

    /// Reports a UD message that this QP has dropped with `failure`, if a program's mistake has
    /// caused the drop.
    pub(in crate::efa) fn report_dropped_datagram(
        &self,
        header: &Header,
        failure: Failure,
        nic: &Nic,
    ) {
        let Some(checker) = &nic.checker else {
            return;
        };
        if header.qp_type != QpType::Ud {
            return;
        }
        let has_wrong_qkey = self.qp_type == QpType::Ud && self.qkey != header.qkey;
        let (mistake, detail) = match failure {
            Failure::BadDestQp(..) if has_wrong_qkey => {
                let detail = format!(
                    "the datagram has qkey {:#x}, and the receiver {:#x}",
                    header.qkey, self.qkey
                );
                (&WRONG_QKEY, detail)
            }
            Failure::ReceiverNotReady => (&NO_RECEIVE, String::new()),
            Failure::ReceiveTooShort { length, limit } => {
                let detail =
                    format!("the message needs {length} bytes, and the receive has {limit}");
                (&SHORT_RECEIVE, detail)
            }
            _ => return,
        };
        let src_qp_num = header.src_qp_num.0.into();
        // `None` stands for the PSN, which an emulated EFA's messages do not have.
        checker.report_lost_message(mistake, self.qp_num.0.into(), src_qp_num, None, detail);
    }

    /// Tells the checker how many CQEs the QP's CQs have had, so that it can look for an overrun.
    pub(in crate::efa) fn suspect_cq_overruns(&self, adapter: &mut Adapter) {
        let Some(checker) = &adapter.nic.checker else {
            return;
        };
        for (queue, sub_cq) in [
            (QueueType::Send, self.sq.sub_cq),
            (QueueType::Recv, self.rq.sub_cq),
        ] {
            if let Some(usage) = adapter.cqs.take_new_usage(sub_cq.cqn) {
                checker.suspect_cq_overrun(usage, self.qp_num.0.into(), queue);
            }
        }
    }

    /// Makes the last checks of a QP that is being reset or destroyed, and has the checker forget
    /// the QP.
    pub(in crate::efa) fn leave_checker(&self, adapter: &mut Adapter) {
        self.suspect_cq_overruns(adapter);
        let Some(checker) = &mut adapter.nic.checker else {
            return;
        };
        // The checker infers an overrun when the program has polled too few of a CQ's CQEs. But a
        // provider may skip the CQEs of a QP that is gone, so from here on a low count would not
        // prove an overrun of these two CQs.
        adapter.cqs.stop_checking_usage(self.sq.sub_cq.cqn);
        adapter.cqs.stop_checking_usage(self.rq.sub_cq.cqn);
        checker.forget_qp(self.qp_num.0.into());
    }
}
