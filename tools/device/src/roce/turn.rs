// SPDX-License-Identifier: GPL-2.0

//! Gives a QP's turn to the link that the network has.

use super::{device::Roce, direct, envelope::Buffers, wire::Wire};
use crate::{
    link::{Runner, Transmit},
    nic::Ticket,
};

impl Transmit for Roce {
    type Buffers = Buffers;

    fn wake_peers(runner: &mut Runner<'_, Self>, nic: usize) {
        for waiter in std::mem::take(&mut runner.lock(nic).adapter.page_faults.wakeups) {
            let Self { adapter, qps, .. } = runner.visit(waiter.nic);
            qps.at(waiter.qp).into_iter().for_each(|qp| qp.resume(adapter));
        }
        if let Some(ethernet) = runner.ethernet {
            Wire::new(runner, ethernet).release(nic);
        }
    }

    fn take_turn(
        runner: &mut Runner<'_, Self>,
        buffers: &mut Buffers,
        nic: usize,
        ticket: Ticket,
    ) -> u32 {
        match runner.ethernet {
            Some(ethernet) => Wire::new(runner, ethernet).take_turn(buffers, nic, ticket),
            None => direct::take_turn(runner, buffers, nic, ticket),
        }
    }
}
