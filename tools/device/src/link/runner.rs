// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs a NIC: does a bounded amount of the work that the NIC's scheduler holds.
//!
//! A NIC's send queues are served round robin. A *turn* is the work that one queue, or on an EFA
//! one WR, gets to do at a time. The thread that runs a NIC also delivers the NIC's messages to the
//! peers, by locking each peer in place of the sender.

use super::{activity::Activity, ethernet::Ethernet, topology::Topology};
use crate::{
    memory::{DmaGrant, Revoked},
    nic::{Device, PollScope, WorkItem},
};
use parking_lot::{Mutex, MutexGuard};
use std::time::Duration;

/// The most bytes that a send queue moves in one turn, 256 KiB.
pub(crate) const MAX_TURN_BYTES: u32 = 256 << 10;
/// How often a WR is retried while it waits for something that signals no change, such as a peer
/// that is down.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// A run of a NIC starts no further turn once it has done this much work: 1 MiB of data moved.
const RUN_BUDGET: u32 = 1 << 20;
/// What each turn takes of [`RUN_BUDGET`], in addition to the bytes that it moves.
const TURN_COST: u32 = 4096;

/// A device's protocol for sending to other devices of its kind.
pub(crate) trait Transmit: Device + Sized {
    /// Scratch space that is reused from turn to turn, so that a turn need not allocate.
    type Buffers: Default;

    /// Resumes the send queues, of any NIC, that have been waiting for something from NIC `nic`.
    /// This is called at the start of each run of that NIC.
    fn wake_peers(_runner: &mut Runner<'_, Self>, _nic: usize) {}

    /// Gives one turn to the queue of NIC `nic` that `item` names. Returns the work done, in bytes.
    fn take_turn(
        runner: &mut Runner<'_, Self>,
        buffers: &mut Self::Buffers,
        nic: usize,
        item: WorkItem,
    ) -> u32;
}

/// A NIC as the threads of a network share it.
pub(crate) struct Endpoint<D: Transmit> {
    pub(crate) device: Mutex<D>,
    pub(crate) activity: Activity,
    /// The scratch space for turns. The thread that holds this lock is the one that runs the NIC.
    /// No thread ever waits for the lock: it is taken with `try_lock`, while `device` is locked.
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

/// One thread's access to all NICs of a network. A runner holds at most one NIC's lock at a time,
/// so the NICs need no lock order.
pub(crate) struct Runner<'a, D: Transmit> {
    endpoints: &'a [Endpoint<D>],
    pub(crate) topology: &'a Topology,
    pub(crate) ethernet: &'a Ethernet,
    now: Duration,
    /// The index and the lock of the NIC that is locked.
    locked: Option<(usize, MutexGuard<'a, D>)>,
    /// The NICs that [`Self::visit`] has locked, which may have interrupts to raise or new work.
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
            locked: None,
            visited: Vec::new(),
        }
    }

    pub(crate) fn nic_count(&self) -> usize {
        self.endpoints.len()
    }

    /// Locks NIC `nic`. Any other NIC is unlocked first, and other threads may then change it.
    pub(crate) fn lock(&mut self, nic: usize) -> &mut D {
        if matches!(self.locked, Some((other, _)) if other != nic) {
            self.locked = None;
        }
        let (_, device) = self.locked.get_or_insert_with(|| {
            let mut device = self.endpoints[nic].device.lock();
            device.nic_mut().host.advance(self.now);
            (nic, device)
        });
        device
    }

    /// Locks a peer in order to deliver something to it. The peer's interrupts are raised at the
    /// end of the run.
    pub(crate) fn visit(&mut self, nic: usize) -> &mut D {
        if !self.visited.contains(&nic) {
            self.visited.push(nic);
        }
        self.lock(nic)
    }

    /// Copies between guests with no NIC locked, so that a long copy delays no other thread.
    pub(crate) fn copy(&mut self, source: &DmaGrant, target: &DmaGrant) -> Result<(), Revoked> {
        self.locked = None;
        source.copy_to(target)
    }

    /// Returns the NICs that have been visited. A caller that has delivered frames outside of
    /// [`Self::run`] has to run each of them.
    pub(crate) fn into_visited(self) -> Vec<usize> {
        self.visited
    }

    /// Does a bounded amount of the work of NIC `nic`. Returns how long it is until that NIC, or a
    /// peer that it has sent to, has more work.
    ///
    /// Returns `None` at once if another thread is running the NIC.
    pub(crate) fn run(mut self, nic: usize) -> Option<Duration> {
        // The `try_lock` of `buffers` below is allowed only while the NIC is locked.
        self.lock(nic);
        // Giving up loses no work: the other thread looks at the NIC once more, under the NIC's
        // lock, before it stops.
        let mut buffers = self.endpoints[nic].buffers.try_lock()?;
        let device = self.lock(nic);
        if device.nic().is_working() {
            device.poll_doorbells(PollScope::Likely);
            device.nic_mut().run_timers();
        }
        D::wake_peers(&mut self, nic);
        self.take_turns(nic, &mut buffers);

        let mut wait = None;
        for peer in std::mem::take(&mut self.visited) {
            if peer != nic {
                wait = shorter(wait, self.finish_run(peer));
            }
        }
        wait = shorter(wait, self.finish_run(nic));
        drop(buffers);
        if let Some((_, device)) = self.locked {
            // A polling thread locks the NIC again at once. A fair unlock lets a thread that is
            // waiting with a guest's MMIO access go first.
            MutexGuard::unlock_fair(device);
        }
        wait
    }

    /// Gives turns to the queues of NIC `index`, until none is ready or [`RUN_BUDGET`] is spent.
    fn take_turns(&mut self, index: usize, buffers: &mut D::Buffers) {
        let mut overhead = 0;
        let mut bytes_moved = 0;
        while overhead + bytes_moved < RUN_BUDGET {
            let nic = self.lock(index).nic_mut();
            let now = nic.host.now;
            let Some(item) = nic.scheduler.next(now) else {
                break;
            };
            overhead += TURN_COST;
            // A NIC is paused while its bus mastering is off, and keeps its work for later.
            if nic.is_paused() {
                nic.scheduler.schedule(item, now, RETRY_INTERVAL);
            } else if nic.is_working() {
                bytes_moved += D::take_turn(self, buffers, index, item);
            }
        }
        if bytes_moved > 0 {
            self.endpoints[index].activity.set_last_traffic(self.now);
        }
    }

    /// Raises the pending interrupts of NIC `index`. Publishes and returns how long it is until the
    /// NIC has more work.
    fn finish_run(&mut self, index: usize) -> Option<Duration> {
        let frame_deadline = self.ethernet.deadline(index);
        let activity = &self.endpoints[index].activity;
        let device = self.lock(index);
        if device.nic().is_working() {
            device.raise_events();
        }
        let nic = device.nic();
        let now = nic.host.now;
        let deadline = shorter(nic.deadline(), frame_deadline);
        let mut wait = deadline.map(|deadline| deadline.saturating_sub(now));
        if nic.is_working() {
            wait = shorter(wait, device.next_poll());
        }
        activity.set_due(wait.map(|wait| now + wait));
        wait
    }
}

/// Returns the shorter of two times, where `None` means forever.
fn shorter(first: Option<Duration>, second: Option<Duration>) -> Option<Duration> {
    first.into_iter().chain(second).min()
}
