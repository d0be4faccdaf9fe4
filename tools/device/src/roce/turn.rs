// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Gives a QP's turn to the link that the network has.

use super::{device::Roce, direct, envelope::Buffers, qp::RESPONDER, wire::Wire};
use crate::{
    link::{Runner, Transmit},
    nic::WorkItem,
};

impl Transmit for Roce {
    type Buffers = Buffers;

    fn wake_peers(runner: &mut Runner<'_, Self>, nic: usize) {
        for waiter in std::mem::take(&mut runner.lock(nic).adapter.page_faults.wakeups) {
            let Self { adapter, qps, .. } = runner.visit(waiter.nic);
            qps.at(waiter.qp)
                .into_iter()
                .for_each(|qp| qp.resume(adapter));
        }
        if runner.ethernet.has_faults(nic) {
            Wire::new(runner).release(nic);
        }
    }

    fn take_turn(
        runner: &mut Runner<'_, Self>,
        buffers: &mut Buffers,
        nic: usize,
        item: WorkItem,
    ) -> u32 {
        // On the direct link a responder has turns only for what it sends or receives as frames.
        if item.serial == RESPONDER || runner.lock(nic).adapter.port.has_wire {
            Wire::new(runner).take_turn(buffers, nic, item)
        } else {
            direct::take_turn(runner, buffers, nic, item)
        }
    }
}
