// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs a NIC. The thread that does hands its traffic to the peers itself.

use super::{Activity, Ethernet, Topology};
use crate::{
    memory::{Lease, Revoked},
    nic::{Device, Ticket},
};
use parking_lot::{Mutex, MutexGuard};
use std::time::Duration;

/// The most bytes that a queue sends in one turn.
pub(crate) const BURST: u32 = 256 << 10;
/// How often a request looks again at what gives no sign when it changes.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// The most work that one run of a NIC does, in bytes moved.
const RUN_BUDGET: u32 = 1 << 20;
/// What a turn costs, however little it moves.
const TURN_COST: u32 = 4096;

/// A kind of NIC that can send over the link.
pub(crate) trait Transmit: Device + Sized {
    /// What a turn keeps for the next, so that it need not allocate.
    type Buffers: Default;

    /// Passes on what peers have been waiting for from `nic`.
    fn wake_peers(_link: &mut Runner<'_, Self>, _nic: usize) {}

    /// Moves a queue of `nic` along, and returns what that cost, in bytes.
    fn take_turn(
        link: &mut Runner<'_, Self>,
        buffers: &mut Self::Buffers,
        nic: usize,
        ticket: Ticket,
    ) -> u32;
}

/// A NIC and its lock.
pub(crate) struct Endpoint<D: Transmit> {
    pub(crate) device: Mutex<D>,
    pub(crate) activity: Activity,
    /// Whoever holds these runs the NIC. They are only ever tried, under the NIC's lock.
    buffers: Mutex<D::Buffers>,
}

impl<D: Transmit> Endpoint<D> {
    pub(crate) fn new(device: D) -> Self {
        Self {
            device: Mutex::new(device),
            activity: Activity::default(),
            buffers: Mutex::default(),
        }
    }
}

/// One thread's way to all NICs. It holds at most one lock, so there is no order to keep.
pub(crate) struct Runner<'a, D: Transmit> {
    endpoints: &'a [Endpoint<D>],
    pub(crate) topology: &'a Topology,
    pub(crate) ethernet: &'a Ethernet,
    now: Duration,
    held: Option<(usize, MutexGuard<'a, D>)>,
    /// The NICs that may have been given news or work.
    visited: Vec<usize>,
}

impl<'a, D: Transmit> Runner<'a, D> {
    pub(crate) fn new(
        endpoints: &'a [Endpoint<D>],
        topology: &'a Topology,
        ethernet: &'a Ethernet,
        now: Duration,
    ) -> Self {
        Self {
            endpoints,
            topology,
            ethernet,
            now,
            held: None,
            visited: Vec::new(),
        }
    }

    pub(crate) fn nics(&self) -> usize {
        self.endpoints.len()
    }

    /// Locks `nic` in place of the last one, which other threads may change from then on.
    pub(crate) fn lock(&mut self, nic: usize) -> &mut D {
        self.held.take_if(|(held, _)| *held != nic);
        let lock = || {
            let mut device = self.endpoints[nic].device.lock();
            device.nic_mut().host.advance(self.now);
            (nic, device)
        };
        &mut self.held.get_or_insert_with(lock).1
    }

    /// The same for a peer that is given something.
    pub(crate) fn visit(&mut self, nic: usize) -> &mut D {
        if !self.visited.contains(&nic) {
            self.visited.push(nic);
        }
        self.lock(nic)
    }

    /// Copies with no NIC locked.
    pub(crate) fn copy(&mut self, from: &Lease, to: &Lease) -> Result<(), Revoked> {
        self.held = None;
        from.copy_to(to)
    }

    /// Raises a NIC's interrupts, and says how long it is until it has work.
    fn conclude(&mut self, nic: usize) -> Option<Duration> {
        let delayed = self.ethernet.deadline(nic);
        let activity = &self.endpoints[nic].activity;
        let device = self.lock(nic);
        if device.nic().is_working() {
            device.announce();
        }
        let own = device.nic();
        let timer = own
            .deadline()
            .into_iter()
            .chain(delayed)
            .map(|due| due.saturating_sub(own.host.now));
        let wait = timer
            .chain(device.next_poll().filter(|_| own.is_working()))
            .min();
        activity.set_due(wait.map(|wait| own.host.now + wait));
        wait
    }

    /// The NICs that need a run, after something has been done outside of one.
    pub(crate) fn into_visited(self) -> Vec<usize> {
        self.visited
    }

    /// Does a bounded amount of a NIC's work, and says how long it is until it or a peer has more.
    pub(crate) fn run(mut self, nic: usize) -> Option<Duration> {
        self.lock(nic);
        // A thread that is running the NIC already looks for work once more before it stops.
        let mut buffers = self.endpoints[nic].buffers.try_lock()?;
        let device = self.lock(nic);
        if device.nic().is_working() {
            device.poll_doorbells(false);
            device.nic_mut().run_timers();
        }
        D::wake_peers(&mut self, nic);
        let (mut spent, mut moved) = (0, 0);
        while spent + moved < RUN_BUDGET {
            let own = self.lock(nic).nic_mut();
            let now = own.host.now;
            let Some(ticket) = own.scheduler.next(now) else {
                break;
            };
            spent += TURN_COST;
            if own.is_paused() {
                own.scheduler.schedule(ticket, now, RETRY_INTERVAL);
            } else if own.is_working() {
                moved += D::take_turn(&mut self, &mut buffers, nic, ticket);
            }
        }
        if moved > 0 {
            self.endpoints[nic].activity.note_traffic(self.now);
        }
        let peers = std::mem::take(&mut self.visited)
            .into_iter()
            .filter(|&peer| peer != nic);
        let wait = peers
            .chain([nic])
            .filter_map(|each| self.conclude(each))
            .min();
        drop(buffers);
        // A thread that polls comes straight back, and must not keep a guest's access waiting.
        self.held
            .into_iter()
            .for_each(|(_, device)| MutexGuard::unlock_fair(device));
        wait
    }
}
