// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The entry point for every burst that arrives at a QP.
//!
//! A QP checks that the burst is meant for it, and passes the burst to its responder or to its
//! requester. A burst that fails these checks is dropped without a response (IBA 9.6).
//!
//! Terms:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - A long payload is copied from guest to guest while no NIC is locked. Whatever can take access
//!   away, such as an admin command, *revokes* the copies that have not begun.
//! - The *checker* looks for a program's mistakes under `ferry run --check`.
//! - "IBA" is volume 1 of the InfiniBand Architecture Specification.
//! - An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an
//!   EFA and the RoCE device have in common.

use super::{
    Qp,
    copy::{CopyPurpose, PendingCopy},
};
use crate::{
    check::WRONG_QKEY,
    memory::{DmaRange, Revoked},
    nic::{Counter, Nic},
    roce::{
        adapter::Adapter,
        batch::{IncomingBurst, RoutedBurst},
        packet::Route,
        paging::Role,
        transport::Burst,
        wr_error::DropReason,
    },
};
use ferry_abi::{admin::QpState, roce::admin::QpType};

impl Qp {
    /// Acts on a burst. If its payload is still in the sender's memory, this returns the copy that
    /// the caller has to make. `dma_ranges` is scratch space.
    pub(crate) fn receive(
        &mut self,
        incoming: &IncomingBurst<'_>,
        dma_ranges: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Result<Option<PendingCopy>, DropReason> {
        let routed = incoming.routed;
        let role = match routed.burst {
            Burst::Request(..) => Role::Responder,
            Burst::Response(_) => Role::Requester,
        };
        if let Err(reason) = self.check_headers(&routed.route, role, adapter) {
            self.report_wrong_qkey(routed, &mut adapter.nic);
            return Err(DropReason::Discarded(reason));
        }
        if self.running_copies.of(role).is_some() {
            return Err(DropReason::Discarded(
                "the peer's QP is busy with another sender",
            ));
        }
        let copy = match &routed.burst {
            Burst::Request(packets, message) => {
                self.receive_request(packets, message, incoming, dma_ranges, adapter)?
            }
            Burst::Response(response) => {
                self.receive_response(response, incoming, dma_ranges, adapter)
            }
        };
        let Some((target, purpose)) = copy else {
            return Ok(None);
        };
        let serial = adapter.nic.next_serial();
        *self.running_copies.of(role) = Some(serial);
        Ok(Some(PendingCopy {
            target,
            serial,
            purpose,
        }))
    }

    /// Finishes the burst whose payload `copy` was for, unless the QP has given that copy up
    /// meanwhile. If the copy was revoked, the burst counts as lost.
    pub(crate) fn finish_copy(
        &mut self,
        copy: PendingCopy,
        result: &Result<(), Revoked>,
        route: &Route,
        adapter: &mut Adapter,
    ) -> Result<(), DropReason> {
        let running = self.running_copies.of(copy.purpose.role());
        if *running != Some(copy.serial) {
            return Err(DropReason::Discarded("the peer's QP has stopped"));
        }
        *running = None;
        if !adapter.nic.is_online() {
            return Err(DropReason::Discarded("the peer has stopped"));
        }
        match (copy.purpose, result) {
            (CopyPurpose::Request(part), Ok(())) => {
                self.finish_request(&part, route, None, adapter)?
            }
            (CopyPurpose::Request(_), Err(Revoked)) => {}
            (CopyPurpose::Response(placement), Ok(())) => self.finish_response(&placement, adapter),
            (CopyPurpose::Response(_), Err(Revoked)) => self.lose_response(adapter),
        }
        Ok(())
    }

    /// Returns whether a QP of type `sender` can talk to the half of this QP that `role` names: its
    /// requester or its responder.
    fn matches_service(&self, sender: QpType, role: Role) -> bool {
        match self.qp_type {
            QpType::Gsi | QpType::Ud => sender.is_datagram(),
            QpType::XrcTarget => role == Role::Responder && sender == QpType::XrcInitiator,
            QpType::XrcInitiator => role == Role::Requester && sender == QpType::XrcTarget,
            QpType::Rc | QpType::Uc => sender == self.qp_type,
        }
    }

    /// Checks a burst's addresses against the QP. The error is the reason for the sender's log, so
    /// "the peer" in it is this QP's side.
    fn check_headers(
        &self,
        route: &Route,
        role: Role,
        adapter: &Adapter,
    ) -> Result<(), &'static str> {
        if !self.matches_service(route.qp_type, role) {
            return Err("the peer's QP has another transport");
        }
        if self.state == QpState::Error {
            return Err("the peer's QP is in the error state");
        }
        if self.state < QpState::Rtr {
            return Err("the peer's QP is not ready to receive");
        }
        if self.qp_type.is_datagram() {
            // IBA C9-50.
            if route.qkey != self.attr.qkey {
                return Err("the peer's QP has another qkey");
            }
            return Ok(());
        }
        // A connected QP takes only packets between the two GIDs of its path (IBA C9-47.1.1).
        let local = adapter.port.gid_entry(self.attr.av.sgid_index);
        let is_on_path = route.source.gid == self.attr.av.dgid
            && route.av.dgid == local.gid
            && route.source.vlan == local.vlan;
        if !is_on_path {
            return Err("the peer's QP has another peer");
        }
        Ok(())
    }

    /// If a dropped burst has the wrong Q_Key, counts it and tells the checker.
    fn report_wrong_qkey(&self, routed: &RoutedBurst, nic: &mut Nic) {
        let route = &routed.route;
        if !self.qp_type.is_datagram() || route.qkey == self.attr.qkey {
            return;
        }
        nic.counters.add(Counter::QKEY_VIOLATIONS, 1);
        if !route.qp_type.is_datagram() || self.state < QpState::Rtr {
            return;
        }
        if let Some(packets) = routed.burst.packets() {
            let detail = format!(
                "it has {:#x}, and the receiver {:#x}",
                route.qkey, self.attr.qkey
            );
            self.report_lost_message(&WRONG_QKEY, route, packets.psn, detail, nic);
        }
    }
}
