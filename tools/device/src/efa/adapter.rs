// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! All parts of an emulated EFA other than its QPs. They are in one struct so that a QP's methods
//! can borrow them while the QP itself is borrowed from its table.

use super::{
    ah::AhTable, counters::EventCounters, cq::CqTable, doorbell::SharedDoorbells,
    sq_bar::SendQueueBar,
};
use crate::{memory::WriteOrder, nic::Nic, random::Seed};
use fastrand::Rng;
use std::time::Duration;

/// The longest that a WR on SRD is delayed so that other WRs can overtake it.
const MAX_REORDER_DELAY_MICROS: u64 = 200;
// These numbers select two random streams of the NIC. The streams are separate, so that
// `--set write-twice=0` does not change the order of WRs that a seed gives. Any numbers would do
// that no other call of `Seed::branch` on the NIC's seed uses.
const REORDER_BRANCH: u64 = 1;
const WRITE_TWICE_BRANCH: u64 = 2;

pub(super) struct Adapter {
    /// What an EFA has in common with the RoCE device, such as the admin queue, PDs and MRs.
    pub(super) nic: Nic,
    pub(super) ahs: AhTable,
    pub(super) cqs: CqTable,
    pub(super) event_counters: EventCounters,
    pub(super) sq_bar: SendQueueBar,
    /// `None` if each write to a QP's doorbell traps, instead of being polled.
    pub(super) doorbells: Option<SharedDoorbells>,
    reorder_rng: Rng,
    write_twice_rng: Rng,
}

impl Adapter {
    pub(super) fn new(mut nic: Nic, seed: Seed) -> Self {
        // `--set in-order-128=on` promises that each aligned block of 128 bytes is placed in order.
        if nic.config.in_order_128 {
            nic.host.memory.set_write_order(WriteOrder::Ascending);
        }
        Self {
            ahs: AhTable::new(&nic.config),
            cqs: CqTable::new(&nic.config),
            event_counters: EventCounters::new(&nic.config),
            sq_bar: SendQueueBar::new(&nic.config),
            doorbells: None,
            reorder_rng: seed.branch(REORDER_BRANCH).stream(),
            write_twice_rng: seed.branch(WRITE_TWICE_BRANCH).stream(),
            nic,
        }
    }

    pub(super) fn reset(&mut self) {
        self.ahs = AhTable::new(&self.nic.config);
        self.cqs = CqTable::new(&self.nic.config);
        self.event_counters = EventCounters::new(&self.nic.config);
        self.sq_bar.reset();
    }

    pub(super) fn reseed(&mut self, seed: Seed) {
        self.reorder_rng = seed.branch(REORDER_BRANCH).stream();
        self.write_twice_rng = seed.branch(WRITE_TWICE_BRANCH).stream();
    }

    /// Chooses at random the delay of a WR that others could overtake. Half of all such WRs have
    /// none.
    pub(super) fn draw_reorder_delay(&mut self) -> Duration {
        let is_delayed = self.reorder_rng.bool();
        if !is_delayed {
            return Duration::ZERO;
        }
        Duration::from_micros(self.reorder_rng.u64(1..=MAX_REORDER_DELAY_MICROS))
    }

    /// Decides at random whether an RDMA write is placed twice, as when its acknowledgement is
    /// lost. `--set in-order-128=on` promises that none is.
    pub(super) fn draw_write_twice(&mut self) -> bool {
        let one_in = self.nic.config.write_twice_one_in;
        if one_in == 0 || self.nic.config.in_order_128 {
            return false;
        }
        self.write_twice_rng.u32(..one_in) == 0
    }
}
