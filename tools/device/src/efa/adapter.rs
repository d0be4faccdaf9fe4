// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! All of an EFA that its QPs work with.

use super::{
    ah::Ahs, counters::EventCounters, cq::Cqs, descriptors::DescriptorBar,
    doorbell::SharedDoorbells,
};
use crate::{nic::Nic, random::Seed};
use fastrand::Rng;
use std::time::Duration;

/// The longest that a request is held so that others can overtake it.
const LONGEST_HOLD_MICROS: u64 = 200;

pub(super) struct Adapter {
    pub(super) nic: Nic,
    pub(super) ahs: Ahs,
    pub(super) cqs: Cqs,
    pub(super) event_counters: EventCounters,
    pub(super) descriptors: DescriptorBar,
    pub(super) doorbells: Option<SharedDoorbells>,
    order: Rng,
    /// Apart from `order`, so that turning repeats off leaves a seed's order as it is.
    repeats: Rng,
}

fn streams(seed: Seed) -> (Rng, Rng) {
    (seed.branch(1).stream(), seed.branch(2).stream())
}

impl Adapter {
    pub(super) fn new(mut nic: Nic, seed: Seed) -> Self {
        nic.host.memory.set_write_order(if nic.config.in_order_128 {
            crate::memory::WriteOrder::Ascending
        } else {
            crate::memory::WriteOrder::Any
        });
        let (order, repeats) = streams(seed);
        Self {
            ahs: Ahs::new(&nic.config),
            cqs: Cqs::new(&nic.config),
            event_counters: EventCounters::new(&nic.config),
            descriptors: DescriptorBar::new(&nic.config),
            doorbells: None,
            order,
            repeats,
            nic,
        }
    }

    pub(super) fn reset(&mut self) {
        (self.ahs, self.cqs) = (Ahs::new(&self.nic.config), Cqs::new(&self.nic.config));
        self.event_counters = EventCounters::new(&self.nic.config);
        self.descriptors.reset();
    }

    pub(super) fn reseed(&mut self, seed: Seed) {
        (self.order, self.repeats) = streams(seed);
    }

    /// How long to hold a request that others might overtake: half of them go at once.
    pub(super) fn draw_hold(&mut self) -> Duration {
        let micros = if self.order.bool() {
            self.order.u64(1..=LONGEST_HOLD_MICROS)
        } else {
            0
        };
        Duration::from_micros(micros)
    }

    /// Whether a write is placed twice.
    pub(super) fn draw_repeat(&mut self) -> bool {
        let one_in = self.nic.config.write_twice_one_in;
        one_in != 0 && !self.nic.config.in_order_128 && self.repeats.u32(..one_in) == 0
    }
}
