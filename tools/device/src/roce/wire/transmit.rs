// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Makes frames of bursts, applies the injected packet faults, and switches the frames.
//!
//! A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//!
//! `failure!` only logs a line, which `ferry run` shows if the user's program fails.

use super::Wire;
use crate::{
    fault::{FaultKind, InjectionPoint},
    link::Payload,
    nic::Device,
    roce::{
        batch::{Batch, RoutedBurst},
        packet::{self, Frame},
        wr_error::DropReason,
    },
};
use std::time::Duration;

impl Wire<'_, '_> {
    /// Sends `bursts`, which belong to `batch`, from `nic`. `frame` is scratch space. Returns the
    /// reason for the first burst that could not leave the NIC.
    pub(super) fn send_bursts<'batch>(
        &mut self,
        nic: usize,
        batch: &Batch,
        bursts: impl IntoIterator<Item = &'batch RoutedBurst>,
        frame: &mut Vec<u8>,
    ) -> Option<DropReason> {
        let mut first_drop = None;
        for routed in bursts {
            // The payloads of bursts that go as frames have all been copied to the batch's buffer.
            // None is a reference to guest memory.
            let Payload::Value(range) = &routed.payload else {
                continue;
            };
            match batch.check_sendable(routed) {
                Ok(()) => self.send_burst(nic, routed, batch.payloads.get(range), frame),
                Err(reason) => {
                    if !routed.route.qp_type.is_reliable() {
                        failure!(
                            self.runner.lock(nic).nic().host,
                            "message dropped: {reason}"
                        );
                    }
                    first_drop = first_drop.or(Some(reason));
                }
            }
        }
        first_drop
    }

    /// Sends the frames of one burst. A NIC itself receives those for its own GIDs, and multicasts.
    fn send_burst(
        &mut self,
        nic: usize,
        routed: &RoutedBurst,
        payload: &[u8],
        frame: &mut Vec<u8>,
    ) {
        let route = &routed.route;
        let port = &self.runner.lock(nic).adapter.port;
        // The GID table can also hold the address of a group that the interface has joined. So a
        // multicast must not count as being only for this NIC.
        let is_multicast = route.is_multicast();
        let is_for_self = !is_multicast && port.has_gid(route.av.dgid, route.source.vlan);
        packet::encode(route, &routed.burst, payload, frame, |bytes| {
            if is_for_self {
                // The frame never reaches the Ethernet, but a packet capture should still show it.
                self.ethernet.switch.mirror(bytes);
            } else {
                self.send_frame(nic, bytes);
            }
            if (is_for_self || is_multicast) && self.is_link_up(nic) {
                if let Some(frame) = Frame::parse(bytes) {
                    self.receive_frame(nic, &frame);
                }
            }
        });
    }

    fn is_link_up(&self, port: usize) -> bool {
        // A port reaches itself exactly when its own link is up.
        self.runner.topology.connects(port, port)
    }

    /// Puts a frame on the Ethernet at the switch's `port`. A RoCE frame from a guest can suffer a
    /// fault first.
    pub(super) fn send_frame(&mut self, port: usize, bytes: &[u8]) {
        if self.ethernet.has_faults(port) {
            if let Some(frame) = Frame::parse(bytes) {
                self.send_with_faults(port, &frame);
                return;
            }
        }
        self.switch_frame(port, bytes);
    }

    fn send_with_faults(&mut self, port: usize, frame: &Frame<'_>) {
        let nic = self.runner.visit(port).nic_mut();
        let now = nic.host.now;
        if let Some(mut injection) = nic.faults.inject_at(InjectionPoint::Packet) {
            trace!(nic.host, "fault {}", injection.kind);
            match injection.kind {
                FaultKind::PacketDuplicate => {
                    self.switch_frame(port, frame.bytes);
                    self.switch_frame(port, frame.bytes);
                }
                FaultKind::PacketCorrupt => {
                    let random = usize::from_le_bytes(injection.random_bytes());
                    self.switch_frame(port, &frame.corrupted(random));
                }
                FaultKind::PacketReorder => {
                    // Each port delays one frame at a time.
                    if let Some(displaced) = self.ethernet.delay(port, frame.bytes, now) {
                        self.switch_frame(port, &displaced);
                    }
                    return;
                }
                // The frame is lost.
                _ => return,
            }
        } else {
            self.switch_frame(port, frame.bytes);
        }
        // This frame has overtaken any that was delayed, so the delayed frame follows now.
        // `Duration::MAX` releases it however much of its delay is left.
        if let Some(delayed) = self.ethernet.release(port, Duration::MAX) {
            self.switch_frame(port, &delayed);
        }
    }

    /// Takes a frame through the switch. At each egress port, a RoCE frame that the NIC accepts
    /// goes to the NIC, and any other frame goes to the guest's network interface.
    pub(super) fn switch_frame(&mut self, ingress: usize, bytes: &[u8]) {
        let switch = &self.ethernet.switch;
        let Some(frame) = Frame::parse(bytes) else {
            // The faults `link-down` and `unreachable` apply only to RoCE frames.
            for egress in switch.route(ingress, bytes) {
                switch.deliver(egress, bytes);
            }
            return;
        };
        if !self.is_link_up(ingress) {
            return;
        }
        for egress in switch.route(ingress, bytes) {
            if !self.runner.topology.connects(ingress, egress) {
                continue;
            }
            if self.nic_accepts(egress, &frame) {
                self.receive_frame(egress, &frame);
            } else {
                switch.deliver(egress, bytes);
            }
        }
    }

    /// Returns whether there is a NIC at `port` of the switch, and `frame` is for that NIC.
    fn nic_accepts(&mut self, port: usize, frame: &Frame<'_>) -> bool {
        if port >= self.runner.nic_count() {
            return false;
        }
        self.runner
            .lock(port)
            .adapter
            .port
            .accepts(&frame.av, frame.source.vlan)
    }
}
