// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs a QP's turn on the kind of link that the network has, and wakes QPs between turns.
//!
//! A NIC serves its QPs round robin. In one *turn*, a QP sends up to 256 KiB. A *link* carries
//! traffic between NICs. The *packet link* sends real RoCE v2 frames through an emulated switch.
//! The *direct link* hands data straight from one NIC to another.
//!
//! A `Runner` is a thread's access to all NICs, of which it locks one at a time.

use super::{batch::TurnBuffers, device::Roce, direct, qp::RESPONDER_TURN, wire::Wire};
use crate::{
    link::{Runner, Transmit},
    nic::WorkItem,
};

impl Transmit for Roce {
    type Buffers = TurnBuffers;

    /// Wakes the QPs whose page faults on `nic` have been answered. Also sends the frame that the
    /// injected fault `packet-reorder` has delayed, if its delay is over.
    fn wake_peers(runner: &mut Runner<'_, Self>, nic: usize) {
        let waiters = std::mem::take(&mut runner.lock(nic).adapter.page_faults.to_wake);
        for waiter in waiters {
            let Self { adapter, qps } = runner.visit(waiter.nic);
            if let Some(qp) = qps.by_index(waiter.qp_index) {
                qp.resume_after_page_fault(&mut adapter.nic);
            }
        }
        if runner.ethernet.has_faults(nic) {
            Wire::new(runner).send_delayed_frame(nic);
        }
    }

    fn take_turn(
        runner: &mut Runner<'_, Self>,
        buffers: &mut TurnBuffers,
        nic: usize,
        item: WorkItem,
    ) -> u32 {
        // Even on the direct link, a responder has turns of its own only for traffic in frames.
        if item.serial == RESPONDER_TURN {
            Wire::new(runner).take_responder_turn(buffers, nic, item.qp_index)
        } else if runner.lock(nic).adapter.port.is_on_packet_link {
            Wire::new(runner).take_requester_turn(buffers, nic, item.qp_index)
        } else {
            direct::take_turn(runner, buffers, nic, item.qp_index)
        }
    }
}
