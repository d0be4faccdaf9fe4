// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The *packet link*, on which NICs exchange real RoCE v2 frames through an emulated Ethernet
//! switch. Bursts leave a NIC as frames, and frames from anywhere come to its QPs.
//!
//! The thread that delivers a request also sends the first responses to it. Any further responses
//! are left to the responder's own turns. The direct link uses this module too, for the bursts that
//! it cannot hand straight to a NIC.
//!
//! This file has the turns of the requester and of the responder. [`transmit`] takes frames to the
//! switch, and [`receive`] to the QPs.
//!
//! Terms:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - A NIC serves its QPs round robin. In one *turn*, a QP sends up to 256 KiB. A turn's *cost* is
//!   the bytes that it counts against the NIC's limit of work at a time.
//! - The *direct link* hands data straight from one NIC to another, without making frames of it.
//! - A payload goes *by value* if it is first copied to a buffer. A frame needs that.
//! - A `Runner` is a thread's access to all NICs, of which it locks one at a time.

mod receive;
mod transmit;

use super::{batch::TurnBuffers, device::Roce, paging::Waiter, qp::TurnOutcome};
use crate::{
    link::{Ethernet, Runner},
    memory::DmaRange,
    nic::Device,
};
use std::time::Duration;

/// How long a QP pauses when the switch port that it sends to is congested.
pub(crate) const CONGESTION_PAUSE: Duration = Duration::from_micros(500);
/// The most that responses add to the cost of a turn, so that sums of costs cannot overflow.
const MAX_RESPONSE_COST: u32 = u32::MAX / 4;

/// Where a QP is in the network.
#[derive(Clone, Copy, PartialEq)]
struct QpLocation {
    nic: usize,
    qp_index: u32,
}

/// One thread's access to the Ethernet, for one turn or for one group of frames from outside.
pub(crate) struct Wire<'a, 'network> {
    runner: &'a mut Runner<'network, Roce>,
    ethernet: &'network Ethernet,
    /// Scratch space for the receiving QP.
    dma_ranges: Vec<DmaRange>,
    /// The reliable QPs that have received requests, and so may owe responses.
    responders: Vec<QpLocation>,
    /// The reliable QPs that have received responses, and so may be able to send more.
    requesters: Vec<QpLocation>,
}

impl<'a, 'network> Wire<'a, 'network> {
    pub(crate) fn new(runner: &'a mut Runner<'network, Roce>) -> Self {
        Self {
            ethernet: runner.ethernet,
            runner,
            dma_ranges: Vec::new(),
            responders: Vec::new(),
            requesters: Vec::new(),
        }
    }

    /// Passes on frames that have come in at `port` of the switch.
    pub(crate) fn forward<'frame>(
        mut self,
        port: usize,
        frames: impl Iterator<Item = &'frame [u8]>,
    ) {
        for frame in frames {
            self.send_frame(port, frame);
        }
        self.run_receivers(&mut TurnBuffers::default());
    }

    /// Sends the frame of `nic` that the fault `packet-reorder` has delayed, if its time is up.
    pub(super) fn send_delayed_frame(mut self, nic: usize) {
        let now = self.runner.lock(nic).nic().host.now;
        if let Some(frame) = self.ethernet.release(nic, now) {
            self.switch_frame(nic, &frame);
            self.run_receivers(&mut TurnBuffers::default());
        }
    }

    /// Runs a turn of a QP's send queue, and returns its cost in bytes.
    pub(super) fn take_requester_turn(
        mut self,
        buffers: &mut TurnBuffers,
        nic: usize,
        qp_index: u32,
    ) -> u32 {
        let Roce { adapter, qps } = self.runner.lock(nic);
        let Some(qp) = qps.by_index(qp_index) else {
            return 0;
        };
        if self.ethernet.switch.is_congested(nic, qp.next_hop) {
            qp.postpone_turn(CONGESTION_PAUSE, &mut adapter.nic);
            return 0;
        }
        let requests = &mut buffers.requests;
        requests.payloads.by_value = true;
        qp.transmit(requests, adapter);
        if let Some(last) = requests.bursts.last() {
            qp.next_hop = last.route.av.dmac;
        }
        let first_drop = self.send_bursts(nic, requests, &requests.bursts, &mut buffers.frame);
        let outcome = TurnOutcome {
            link_response: requests.link_ack(),
            first_drop,
            ..Default::default()
        };
        // Clearing a batch of bursts returns its cost.
        let mut cost = requests.clear();
        cost += self.run_receivers(buffers);
        let Roce { adapter, qps } = self.runner.lock(nic);
        if let Some(qp) = qps.by_index(qp_index) {
            qp.end_turn(&outcome, adapter);
        }
        cost
    }

    /// Runs a turn of a QP's responder, and returns its cost in bytes.
    pub(super) fn take_responder_turn(
        mut self,
        buffers: &mut TurnBuffers,
        nic: usize,
        qp_index: u32,
    ) -> u32 {
        let Some(qp) = self.runner.lock(nic).qps.by_index(qp_index) else {
            return 0;
        };
        qp.responder_turn.is_scheduled = false;
        let location = QpLocation { nic, qp_index };
        self.retry_held_frames(location);
        let cost = self.send_responses(buffers, location);
        cost + self.run_receivers(buffers)
    }

    /// For the direct link: sends the bursts at `indices` of `buffers.requests` as frames. Returns
    /// the cost of their responses.
    pub(super) fn send_requests(
        mut self,
        buffers: &mut TurnBuffers,
        nic: usize,
        indices: &[usize],
    ) -> u32 {
        let requests = &buffers.requests;
        let bursts = indices.iter().map(|&index| &requests.bursts[index]);
        self.send_bursts(nic, requests, bursts, &mut buffers.frame);
        self.run_receivers(buffers)
    }

    /// Lets the QPs that have received frames act on them. Returns the cost of their responses.
    fn run_receivers(&mut self, buffers: &mut TurnBuffers) -> u32 {
        let mut cost = 0u32;
        for location in std::mem::take(&mut self.responders) {
            let response_cost = self.send_responses(buffers, location);
            cost = cost.saturating_add(response_cost);
        }
        // Sending the responses above can have released a request that the fault `packet-reorder`
        // had delayed. The responder of that request is given a turn instead of answering now, so
        // that this function does a bounded amount of work.
        for location in std::mem::take(&mut self.responders) {
            let Roce { adapter, qps } = self.runner.lock(location.nic);
            if let Some(qp) = qps.by_index(location.qp_index) {
                qp.schedule_responder_turn(Duration::ZERO, &mut adapter.nic);
            }
        }
        for location in std::mem::take(&mut self.requesters) {
            let Roce { adapter, qps } = self.runner.lock(location.nic);
            if let Some(qp) = qps.by_index(location.qp_index) {
                qp.schedule_next_turn(&mut adapter.nic);
            }
        }
        cost.min(MAX_RESPONSE_COST)
    }

    /// Sends one batch of a QP's responses, and returns its cost in bytes.
    fn send_responses(&mut self, buffers: &mut TurnBuffers, location: QpLocation) -> u32 {
        let QpLocation { nic, qp_index } = location;
        let Roce { adapter, qps } = self.runner.lock(nic);
        let Some(qp) = qps.by_index(qp_index) else {
            return 0;
        };
        // The thread that is sending this QP's responses schedules a turn for any that are left.
        if qp.responder_turn.is_sending {
            return 0;
        }
        if self
            .ethernet
            .switch
            .is_congested(nic, qp.route(adapter).av.dmac)
        {
            qp.schedule_responder_turn(CONGESTION_PAUSE, &mut adapter.nic);
            return 0;
        }
        qp.responder_turn.is_sending = true;
        let responses = &mut buffers.responses;
        responses.payloads.by_value = true;
        qp.respond(Waiter { nic, qp_index }, responses, adapter);
        self.send_bursts(nic, responses, &responses.bursts, &mut buffers.frame);

        let Roce { adapter, qps } = self.runner.lock(nic);
        if let Some(qp) = qps.by_index(qp_index) {
            qp.responder_turn.is_sending = false;
            qp.schedule_responder_turn(Duration::ZERO, &mut adapter.nic);
        }
        responses.clear()
    }
}
