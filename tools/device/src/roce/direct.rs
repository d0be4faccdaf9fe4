// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A send queue's turn on the direct link, which hands whole bursts from one NIC to another.
//!
//! The turn carries the requester's bursts to the peer, and then carries the peer's responses back.
//! So a responder needs no turns of its own unless it answers in frames, and the bursts of a
//! connection keep their order.
//!
//! The direct link is only a shortcut for frames that the receiving NIC, a *neighbour*, would take
//! straight from the switch. All other bursts become frames and go to the Ethernet, as on the
//! packet link. So routers, bridges and firewalls in the guests have the same effect on both links.
//!
//! Terms:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - A NIC serves its QPs round robin. In one *turn*, a QP sends up to 256 KiB. A turn's *cost* is
//!   the bytes that it counts against the NIC's limit of work at a time.
//! - The *packet link* sends real RoCE v2 frames through an emulated Ethernet switch.
//! - A payload goes *by value* if it is first copied to a buffer. Otherwise it stays in the
//!   sender's memory, to be copied once to the receiver's.
//! - A `Runner` is a thread's access to all NICs, of which it locks one at a time.

mod sender;

use super::{
    batch::TurnBuffers,
    device::Roce,
    paging::Waiter,
    wire::{CONGESTION_PAUSE, Wire},
};
use crate::link::Runner;
use sender::Sender;

/// Runs a turn of the send queue of the QP with `qp_index` on `nic`, and returns its cost in bytes.
///
/// The thread locks one NIC at a time, so the QP is looked up anew each time that another NIC has
/// been locked in between.
pub(crate) fn take_turn(
    runner: &mut Runner<'_, Roce>,
    buffers: &mut TurnBuffers,
    nic: usize,
    qp_index: u32,
) -> u32 {
    let TurnBuffers {
        requests,
        responses,
        dma_ranges,
        ..
    } = buffers;
    let switch = &runner.ethernet.switch;
    let Roce { adapter, qps } = runner.lock(nic);
    let Some(qp) = qps.by_index(qp_index) else {
        return 0;
    };
    if qp.uses_frames && switch.is_congested(nic, qp.next_hop) {
        qp.postpone_turn(CONGESTION_PAUSE, &mut adapter.nic);
        return 0;
    }
    let last_peer = qp.sq.as_ref().map_or(0, |sq| sq.last_peer);
    let is_path_unknown = !qp.has_neighbour && !qp.qp_type.is_datagram();
    let unknown_path = is_path_unknown.then(|| qp.route(adapter));
    // The `Waiter` names this QP as the one to wake if a burst has to wait for a page.
    let mut sender = Sender::new(runner, dma_ranges, nic, Waiter { nic, qp_index }, last_peer);

    // A frame needs its payload by value, so a connected QP must know its path before it fetches
    // any. The payload of a datagram is always by value.
    let needs_frames = match unknown_path {
        Some(path) => sender.find_neighbour(&path).is_none(),
        None => false,
    };
    requests.payloads.by_value = needs_frames;
    let Roce { adapter, qps } = sender.runner.lock(nic);
    let Some(qp) = qps.by_index(qp_index) else {
        return 0;
    };
    if needs_frames {
        qp.set_uses_frames(needs_frames, adapter);
    }
    qp.transmit(requests, adapter);
    let route_to_responder = qp.awaits_response().then(|| qp.route(adapter));

    let mut outcome = sender.send_batch(requests);
    if let Some(route) = route_to_responder {
        sender.fetch_responses(&route, responses, &mut outcome);
    }
    // Clearing a batch of bursts returns its cost.
    let mut cost = responses.clear();

    let report = sender.finish();
    // `report.framed` has the indices of the bursts that are for no neighbour, and go as frames.
    let last_framed = report.framed.last();
    let next_hop = last_framed.map(|&index| requests.bursts[index].route.av.dmac);
    if last_framed.is_some() {
        cost += Wire::new(runner).send_requests(buffers, nic, &report.framed);
    }

    let Roce { adapter, qps } = runner.lock(nic);
    if let Some(qp) = qps.by_index(qp_index) {
        if let Some(sq) = &mut qp.sq {
            sq.last_peer = report.last_peer;
        }
        if let Some(has_neighbour) = report.has_neighbour {
            qp.has_neighbour = has_neighbour;
            qp.next_hop = next_hop.unwrap_or(qp.next_hop);
            let uses_frames = !has_neighbour || next_hop.is_some() || report.is_answered_in_frames;
            qp.set_uses_frames(uses_frames, adapter);
        }
        qp.end_turn(&outcome, adapter);
    }
    cost + buffers.requests.clear()
}
