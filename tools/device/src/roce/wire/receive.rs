// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Decodes the frames that arrive at a NIC, and gives each to its QP or to a multicast group's QPs.
//!
//! Each frame becomes a *burst*, the transport's unit of consecutive packets, of just one packet.
//!
//! `failure!` only logs a line, which `ferry run` shows if the user's program fails.

use super::{QpLocation, Wire};
use crate::{
    link::Payload,
    nic::Counter,
    roce::{
        batch::{IncomingBurst, RoutedBurst},
        device::Roce,
        packet::{self, Frame, Packet, PacketError},
        paging::Waiter,
        transport::Burst,
        wr_error::DropReason,
    },
};
use ferry_abi::roce::{MULTICAST_QPN, admin::QpNumber};

impl Wire<'_, '_> {
    /// Has `nic` receive a frame that its port has accepted.
    pub(super) fn receive_frame(&mut self, nic: usize, frame: &Frame<'_>) {
        let adapter = &mut self.runner.visit(nic).adapter;
        if !adapter.nic.is_online() {
            return;
        }
        let routed = match packet::decode(frame) {
            Ok(Packet::Transport {
                route,
                burst,
                payload,
            }) => RoutedBurst::new(route, burst, Payload::Value(payload)),
            Ok(Packet::CongestionNotification(qp_num)) => {
                trace!(
                    adapter.nic.host,
                    "qp {qp_num:?} ignores a congestion notification"
                );
                let frames = 1;
                let bytes = frame.bytes.len() as u32;
                let is_multicast = false;
                adapter
                    .nic
                    .counters
                    .count_frames(Counter::FRAMES_IN, frames, bytes, is_multicast);
                return;
            }
            Err(error) => {
                trace!(adapter.nic.host, "packet dropped: {error}");
                let counter = match error {
                    PacketError::Malformed(_) => Counter::MALFORMED_PACKETS,
                    PacketError::Icrc => Counter::ICRC_ERRORS,
                    PacketError::Pkey => Counter::PKEY_VIOLATIONS,
                };
                adapter.nic.counters.add(counter, 1);
                return;
            }
        };

        let route = &routed.route;
        if !route.is_multicast() {
            routed.count_frames(Counter::FRAMES_IN, &mut adapter.nic);
            self.deliver(nic, route.dest_qp_num, &routed, frame);
            return;
        }
        if route.dest_qp_num.0 != MULTICAST_QPN || !route.qp_type.is_datagram() {
            return;
        }
        let members = adapter.port.mcast_members(route);
        if !members.is_empty() {
            routed.count_frames(Counter::FRAMES_IN, &mut adapter.nic);
        }
        for qp_num in members {
            self.deliver(nic, qp_num, &routed, frame);
        }
    }

    /// Gives the packet in `frame` to a QP, and reports it if it is dropped.
    fn deliver(&mut self, nic: usize, qp_num: QpNumber, routed: &RoutedBurst, frame: &Frame<'_>) {
        let Err(reason) = self.try_deliver(nic, qp_num, routed, frame) else {
            return;
        };
        let nic = &mut self.runner.lock(nic).adapter.nic;
        failure!(
            nic.host,
            "packet for qp {qp_num:?} dropped: {}",
            reason.text_for_receiver()
        );
        nic.counters.add(Counter::RX_DROPS, 1);
    }

    fn try_deliver(
        &mut self,
        nic: usize,
        qp_num: QpNumber,
        routed: &RoutedBurst,
        frame: &Frame<'_>,
    ) -> Result<(), DropReason> {
        let Roce { adapter, qps } = self.runner.lock(nic);
        if routed.exceeds_mtu(adapter.port.mtu) {
            return Err(DropReason::EXCEEDS_MTU);
        }
        let qp = qps.find(qp_num).map_err(|_| DropReason::NO_SUCH_QP)?;
        let qp_index = qp.index;
        let result = if qp.responder_turn.held_frames.is_empty() {
            let incoming = IncomingBurst {
                routed,
                payload_bytes: frame.bytes,
                waiter: Waiter { nic, qp_index },
            };
            qp.receive(&incoming, &mut self.dma_ranges, adapter)
        } else {
            // The packet must not overtake those that wait for a page.
            Err(DropReason::PageFault)
        };

        let is_reliable = routed.route.qp_type.is_reliable();
        // Note the QP, so that it gets to send its responses or its next requests afterwards.
        if is_reliable {
            let location = QpLocation { nic, qp_index };
            let receivers = match routed.burst {
                Burst::Request(..) => &mut self.responders,
                Burst::Response(_) => &mut self.requesters,
            };
            if receivers.last() != Some(&location) {
                receivers.push(location);
            }
        }
        match result {
            // The QP has copied the payload out of the frame, so there is no copy left to make.
            Ok(_) => Ok(()),
            // A reliable requester retransmits the packet.
            Err(DropReason::PageFault) if is_reliable => Ok(()),
            Err(DropReason::PageFault) => {
                let is_held = qp.hold_frame(frame.bytes, adapter);
                if is_held {
                    Ok(())
                } else {
                    Err(DropReason::PageFault)
                }
            }
            Err(reason) => Err(reason),
        }
    }

    /// Offers an unreliable QP the frames again that it has held back for a page fault.
    pub(super) fn retry_held_frames(&mut self, location: QpLocation) {
        let QpLocation { nic, qp_index } = location;
        let Roce { adapter, qps } = self.runner.lock(nic);
        let Some(qp) = qps.by_index(qp_index) else {
            return;
        };
        while let Some(held) = qp.responder_turn.held_frames.pop_front() {
            let Some(frame) = Frame::parse(&held.bytes) else {
                continue;
            };
            let Ok(Packet::Transport {
                route,
                burst,
                payload,
            }) = packet::decode(&frame)
            else {
                continue;
            };
            let incoming = IncomingBurst {
                routed: &RoutedBurst::new(route, burst, Payload::Value(payload)),
                payload_bytes: &held.bytes,
                waiter: Waiter { nic, qp_index },
            };
            match qp.receive(&incoming, &mut self.dma_ranges, adapter) {
                Ok(_) => {}
                Err(DropReason::PageFault) if adapter.nic.host.now < held.deadline => {
                    qp.responder_turn.held_frames.push_front(held);
                    return;
                }
                Err(_) => adapter.nic.counters.add(Counter::RX_DROPS, 1),
            }
        }
    }
}
