// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a QP tells the checker, which looks for a program's mistakes under `ferry run --check`.
//!
//! A send WR's *tag* is its sequence number in the send queue, also called its *count*.
//!
//! An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an EFA
//! and the RoCE device have in common.

use super::Qp;
use crate::{
    check::{
        ConnectionAttr, MAX_CHECKED_BYTES, Mistake, PostedWr, QpAddress, RemoteBuffer, WrHandle,
        WrKind, WrOrdering,
    },
    nic::{LOCAL_READ, Nic},
    roce::{
        adapter::Adapter,
        mw::KeyScope,
        packet::Route,
        send_wr::{SendWr, WrAction},
        sg_list::{MessageRange, translate_sg_list},
        transport::{Message, Psn},
    },
};
use ferry_abi::{
    Split64,
    admin::QpState,
    roce::{
        admin::QpType,
        io::{SendWqe, Sge, WqeOpcode},
    },
};

/// Returns the kind of a WR, if the checker tracks WRs of that kind until they complete.
fn checked_kind(wr: &SendWr) -> Option<WrKind> {
    match wr.opcode()? {
        WqeOpcode::Send => Some(WrKind::Send),
        WqeOpcode::RdmaWrite => Some(WrKind::Write),
        WqeOpcode::RdmaRead => Some(WrKind::Read),
        opcode if opcode.is_atomic() => Some(WrKind::Atomic),
        _ => None,
    }
}

impl Qp {
    /// Returns the checker's name for the send WR with `tag`.
    pub(super) fn wr_handle(&self, tag: u32) -> WrHandle {
        WrHandle {
            qp_num: self.qp_num.0,
            serial: tag.into(),
        }
    }

    /// Returns whether the checker is on for this QP. The kernel's GSI QP is never checked.
    fn is_checked(&self, nic: &Nic) -> bool {
        nic.checker.is_some() && self.qp_type != QpType::Gsi
    }

    /// Shows the checker the send WQEs that have been posted since the last call. The WQEs stay in
    /// the ring, for the device to fetch later.
    pub(super) fn check_new_wqes(&mut self, adapter: &mut Adapter) {
        if !self.is_checked(&adapter.nic) || self.state < QpState::Rts {
            return;
        }
        while let Some(sq) = &mut self.sq {
            let Some(tag) = sq.queue.next_unchecked_wqe(&adapter.nic.host.memory) else {
                return;
            };
            self.check_wqe(tag, adapter);
        }
    }

    /// Shows the checker the posted send WQE whose count is `tag`.
    fn check_wqe(&mut self, tag: u32, adapter: &mut Adapter) {
        let Some(sq) = &mut self.sq else { return };
        let depth = sq.queue.layout.depth;
        let mut wr = SendWr::new(tag, Vec::new());
        let opcode = wr.read(&sq.queue, &adapter.nic.host.memory);
        let kind = checked_kind(&wr);
        let ordinal = sq.checked_wrs;
        if kind.is_some() {
            sq.checked_wrs += 1;
        }
        // A WR that will be flushed uses no buffers, and gets a CQE even if it is unsignaled.
        if self.is_flushing_sends() {
            return;
        }
        let action = opcode.and_then(|opcode| wr.decode(opcode, self.qp_type, adapter.port.mtu));
        if let (Some(kind), Ok(WrAction::Transmit(message))) = (kind, &action) {
            self.report_posted_wr(&wr, message, kind, ordinal, adapter);
        }
        let Some(checker) = &mut adapter.nic.checker else {
            return;
        };
        // A WR of a kind that the checker does not track can still order the WRs that it does
        // track. A local WR (a registration, a bind or an invalidation) waits for all earlier WRs,
        // as if it had the fence flag.
        let is_fence = wr.has_flag(SendWqe::FENCE) || matches!(action, Ok(WrAction::Local(_)));
        if kind.is_none() && is_fence {
            checker.on_fence(self.qp_num.0);
        }
        checker.check_signaling(self.wr_handle(tag), wr.has_flag(SendWqe::SIGNALED), depth);
    }

    /// Has the checker track `wr`. `ordinal` is the number of tracked WRs on this QP before it.
    fn report_posted_wr(
        &self,
        wr: &SendWr,
        message: &Message,
        kind: WrKind,
        ordinal: u64,
        adapter: &mut Adapter,
    ) {
        let Some(sq) = &self.sq else { return };
        let sg_list = if wr.has_flag(SendWqe::INLINE) {
            Vec::new()
        } else {
            wr.sg_list.clone()
        };
        let range = MessageRange {
            offset: 0,
            length: wr.length.min(MAX_CHECKED_BYTES),
            message_length: wr.length,
        };
        let mut dma_ranges = Vec::new();
        // `LOCAL_READ` demands no access flag. A WR whose lkeys are bad fails later, and so is
        // tracked with no memory.
        let translated = translate_sg_list(
            &adapter.nic.mrs,
            sq.pd,
            &sg_list,
            LOCAL_READ,
            range,
            &mut dma_ranges,
        );
        if translated.is_err() {
            dma_ranges.clear();
        }
        let remote = Sge {
            length: wr.length,
            key: message.remote.rkey,
            addr: Split64::new(message.remote.remote_addr),
        };
        let destination = wr.destination(self.qp_type, &self.attr);
        let posted = PostedWr {
            handle: self.wr_handle(wr.tag),
            ordinal,
            kind,
            length: wr.length,
            ordering: WrOrdering::InOrder {
                is_fenced: wr.has_flag(SendWqe::FENCE),
            },
            sg_list,
            remote: (kind != WrKind::Send).then_some(remote),
            peer: QpAddress {
                gid: destination.av.dgid,
                qp_num: destination.remote_qpn.0,
            },
            connection: self.connection_attr(adapter),
            ah: None,
        };
        let nic = &mut adapter.nic;
        if let Some(checker) = &mut nic.checker {
            checker.on_post_send(
                posted,
                wr.inline_data(),
                &dma_ranges,
                &nic.host.memory,
                nic.host.now,
            );
        }
    }

    /// Returns the attributes that must agree with the peer's, if the QP is connected.
    pub(crate) fn connection_attr(&self, adapter: &Adapter) -> Option<ConnectionAttr> {
        if self.qp_type.is_datagram() || !(QpState::Rtr..QpState::Error).contains(&self.state) {
            return None;
        }
        let attr = &self.attr;
        Some(ConnectionAttr {
            local: QpAddress {
                gid: adapter.port.gid_entry(attr.av.sgid_index).gid,
                qp_num: self.qp_num.0,
            },
            remote: QpAddress {
                gid: attr.av.dgid,
                qp_num: attr.dest_qp_num.0,
            },
            is_reliable: self.transport_attr.is_reliable,
            path_mtu: self.transport_attr.path_mtu,
            sq_psn: attr.sq_psn,
            rq_psn: attr.rq_psn,
            max_rd_atomic: attr.max_rd_atomic,
            max_dest_rd_atomic: attr.max_dest_rd_atomic,
        })
    }

    /// Returns the memory that a peer's WR would access through this QP, whatever the access flags
    /// are. An XRC target has no PD of its own, and returns `None`.
    pub(crate) fn resolve_remote_buffer(
        &self,
        remote: Sge,
        adapter: &Adapter,
    ) -> Option<RemoteBuffer> {
        let scope = KeyScope {
            pd: self.sq.as_ref()?.pd,
            qp_num: self.qp_num,
        };
        let mrs = &adapter.nic.mrs;
        let sge = adapter
            .mws
            .resolve(scope, remote, LOCAL_READ, mrs)
            .ok()?
            .sge;
        let length = sge.length.min(MAX_CHECKED_BYTES);
        let mut dma_ranges = Vec::new();
        mrs.translate(scope.pd, &sge, LOCAL_READ, 0, length, &mut dma_ranges)
            .ok()?;
        Some(RemoteBuffer { sge, dma_ranges })
    }

    /// Reports that the QP has dropped the message with `psn`, if the QP is unreliable. A multicast
    /// is not reported, since a member of a group need not receive every datagram.
    pub(super) fn report_lost_message(
        &self,
        mistake: &'static Mistake,
        route: &Route,
        psn: Psn,
        detail: String,
        nic: &Nic,
    ) {
        let Some(checker) = &nic.checker else { return };
        if self.transport_attr.is_reliable
            || !self.is_checked(nic)
            || route.dest_qp_num != self.qp_num
        {
            return;
        }
        let src_qp_num = if self.qp_type.is_datagram() {
            route.src_qp_num
        } else {
            self.attr.dest_qp_num
        };
        checker.report_lost_message(
            mistake,
            self.qp_num.0,
            src_qp_num.0,
            Some(psn.get()),
            detail,
        );
    }
}
