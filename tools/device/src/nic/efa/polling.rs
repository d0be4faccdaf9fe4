// SPDX-License-Identifier: GPL-2.0

//! Send and receive doorbells that are shared memory, and so have to be looked at.
//!
//! An EFA's driver cannot be asked to trap, so the looking never stops while there are QPs. It only
//! becomes rarer.

use super::{Doorbell, Nic};
use crate::{fabric::Fabric, world::World};
use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};
use vm_memory::{Bytes, MmapRegion, VolatileMemory};

/// How long after its last doorbell a QP is looked at in every run.
const HOT_TIME: Duration = Duration::from_millis(10);
/// How many others are looked at in a run, while there is work.
const COLD_PER_RUN: u32 = 4;
/// Times the number of QPs, the least time between two looks at all of them. So those looks take a
/// small share of the time, however many QPs are idle.
const SWEEP_PAUSE: Duration = Duration::from_nanos(500);
/// The sleeps between looks, which are an eighth of the time since there was work.
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(4);

pub(crate) struct Polling {
    bar: Arc<MmapRegion>,
    /// QPs, each with when it last rang.
    hot: Vec<(u32, Duration)>,
    next_cold: u32,
    /// When all were last looked at.
    swept: Duration,
}

impl Polling {
    pub(crate) fn new(bar: Arc<MmapRegion>) -> Self {
        Self { bar, hot: Vec::new(), next_cold: 0, swept: Duration::ZERO }
    }

    pub(crate) fn store(&self, offset: usize, value: u32) {
        let _ = self.bar.as_volatile_slice().store(value, offset, Ordering::Release);
    }
}

impl Nic {
    /// What a doorbell of the QP `index` holds, if doorbells are polled.
    pub(crate) fn polled(&self, index: u32, which: fn(u32) -> Doorbell) -> Option<u16> {
        let (bar, qp) = (&self.polling.as_ref()?.bar, self.state.qps.get(index).ok()?);
        let offset = which(index).offset(qp.uar, &self.config) as usize;
        bar.as_volatile_slice().load(offset, Ordering::Acquire).ok().map(|word: u32| word as u16)
    }

    /// Both counts of a QP start at 0, but its driver does not write that.
    pub(crate) fn clear_doorbells(&mut self, index: u32) {
        if let (Some(polling), Ok(qp)) = (&self.polling, self.state.qps.get_mut(index)) {
            qp.polled = [0; 2];
            for doorbell in [Doorbell::Send(index), Doorbell::Recv(index)] {
                polling.store(doorbell.offset(qp.uar, &self.config) as usize, 0);
            }
        }
    }

    /// Acts on a QP's doorbells if they have changed, and says whether they have.
    fn take_up(&mut self, index: u32, world: &mut World, fabric: &mut Fabric) -> bool {
        let counts = self.polled(index, Doorbell::Send).zip(self.polled(index, Doorbell::Recv));
        let (Some((send, recv)), Ok(qp)) = (counts, self.state.qps.get_mut(index)) else {
            return false;
        };
        let before = std::mem::replace(&mut qp.polled, [send, recv]);
        if recv != before[1] {
            self.ring_recv(index, recv, world, fabric);
        }
        if send != before[0] {
            self.ring_send(index, send, world, fabric);
        }
        before != [send, recv]
    }

    /// Looks at the doorbells: at `all`, or at those that are likely to have changed.
    pub(crate) fn poll_doorbells(&mut self, all: bool, world: &mut World, fabric: &mut Fabric) {
        let span = self.state.qps.span();
        let Some(polling) = self.polling.as_mut().filter(|_| span > 0) else { return };
        let (mut hot, first) = (std::mem::take(&mut polling.hot), polling.next_cold);
        let due = !world.is_lingering() && world.now - polling.swept >= SWEEP_PAUSE * span;
        let count = if all || due { span } else { COLD_PER_RUN.min(span) };
        if count == span {
            polling.swept = world.now;
        }
        polling.next_cold = (first + count) % span;
        hot.retain_mut(|(index, rung)| {
            if self.take_up(*index, world, fabric) {
                (*rung, world.last_work) = (world.now, world.now);
            }
            world.now - *rung < HOT_TIME
        });
        for index in (first..first + count).map(|index| index % span) {
            if self.take_up(index, world, fabric) {
                world.last_work = world.now;
                hot.retain(|&(other, _)| other != index);
                hot.push((index, world.now));
            }
        }
        if let Some(polling) = &mut self.polling {
            polling.hot = hot;
        }
    }

    /// How long until the doorbells should be looked at again.
    pub(crate) fn next_poll(&self, world: &World) -> Option<Duration> {
        (self.polling.is_some() && self.state.qps.len() > 0 && self.is_working()).then(|| {
            match world.is_lingering() {
                true => World::NEXT_RUN,
                false => ((world.now - world.last_work) / 8).clamp(SHORTEST_SLEEP, LONGEST_SLEEP),
            }
        })
    }
}
