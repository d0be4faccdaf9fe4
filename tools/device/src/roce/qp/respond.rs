// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Sends the responder's responses, and fetches the data for RDMA reads.
//!
//! Terms:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - A NIC serves its QPs round robin. In one *turn*, a QP sends up to 256 KiB.
//! - A *batch* is the bursts that a QP sends in one turn.
//! - A *DMA grant* lets a long payload be copied from guest to guest while no NIC is locked.
//!   Whatever can take access away, such as an admin command, *revokes* the NIC's grants.
//! - An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an
//!   EFA and the RoCE device have in common.

use super::{Qp, rejection::Rejection};
use crate::{
    link::Payload,
    nic::Counter,
    roce::{
        adapter::Adapter,
        batch::{Batch, RoutedBurst, nak_counters},
        packet::Route,
        paging::Waiter,
        transport::{Burst, FatalNak, Nak, RequestPart, Response},
        wr_error::DropReason,
    },
};
use ferry_abi::roce::event::ObjectEvent;

impl Qp {
    /// Adds the responses that the responder owes to `batch`, and returns whether more are left.
    /// `waiter` is the QP to wake if an RDMA read has to wait for a page.
    pub(crate) fn respond(
        &mut self,
        waiter: Waiter,
        batch: &mut Batch,
        adapter: &mut Adapter,
    ) -> bool {
        batch.port_mtu = adapter.port.mtu;
        while let Some(max_bytes) = batch.bytes_left() {
            // A fatal NAK puts the QP in the error state, which would revoke the grants of the
            // responses in this batch. So the NAK waits for the next batch.
            if self.responder.is_fatal_nak_next() && batch.holds_grants() {
                break;
            }
            let route = self.route(adapter);
            let Some((response, read_part)) = self.responder.next_response(max_bytes) else {
                break;
            };
            let Some(part) = read_part else {
                self.send_acknowledgement(route, response, batch, adapter);
                continue;
            };
            match self.fetch_read_data(&part, waiter, batch, adapter) {
                Ok(payload) => {
                    let routed = RoutedBurst::new(route, Burst::Response(response), payload);
                    batch.push(routed, &mut adapter.nic);
                }
                Err(rejection) => {
                    self.responder
                        .abort_read(&part, rejection.nak(self.transport_attr.min_rnr_timer));
                    self.rejection = Some(rejection);
                }
            }
        }
        self.responder.has_response()
    }

    /// Sends a response without a payload. After a fatal NAK, the QP enters the error state.
    fn send_acknowledgement(
        &mut self,
        route: Route,
        response: Response,
        batch: &mut Batch,
        adapter: &mut Adapter,
    ) {
        if let Some(counters) = nak_counters(&response) {
            adapter.nic.counters.add(counters.sent, 1);
        }
        let mut routed = RoutedBurst::new(route, Burst::Response(response), Payload::EMPTY);
        let Response::Nak(_, Nak::Fatal(fatal)) = response else {
            batch.push(routed, &mut adapter.nic);
            return;
        };
        if let Some(DropReason::Rkey(violation)) = self.rejection.map(Rejection::drop_reason) {
            routed.rkey_violation = Some(Box::new(violation));
        }
        batch.push(routed, &mut adapter.nic);
        match (fatal, self.rejection) {
            (_, Some(rejection @ (Rejection::ReceiveFails(_) | Rejection::QpFails(_)))) => {
                self.report_local_error(rejection, adapter)
            }
            (FatalNak::RemoteAccess, Some(Rejection::Rkey(violation))) => {
                self.fail_with_event(ObjectEvent::QpAccessErr, &violation, adapter)
            }
            _ => self.fail_with_event(ObjectEvent::QpReqErr, &fatal, adapter),
        }
    }

    /// Returns the payload for a part of an RDMA read response.
    fn fetch_read_data(
        &mut self,
        part: &RequestPart,
        waiter: Waiter,
        batch: &mut Batch,
        adapter: &mut Adapter,
    ) -> Result<Payload, Rejection> {
        self.translate_remote_access(part, waiter, &mut batch.dma_ranges, adapter)?;
        let payload = batch
            .payloads
            .gather(&adapter.nic.host.memory, &batch.dma_ranges)?;
        self.responder.mark_read_checked(part);
        let counters = &mut adapter.nic.counters;
        counters.count_traffic(Counter::TX, part.packets.length);
        counters.add(Counter::READ_RESP_BYTES, part.packets.length);
        Ok(payload)
    }
}
