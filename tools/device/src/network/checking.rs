// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The interface between the checker (`ferry run --check`) and the *owner*, which is the program
//! that embeds this crate. This module also looks up each new WR's peer for the checker.
//!
//! A *finding* reports one mistake of a guest's program. A *suspicion* is a finding that a guest
//! has yet to confirm. A WR is *held* while the checker keeps the NIC from executing it.

use super::{Network, nic_seed};
use crate::check::{Check, Checker, Mistake, NicChecker, PeerState, Reporter, UnexaminedWr};
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc};

impl Network {
    /// Turns the checker on, which passes mistakes of the kinds `checks` to `reporter`. The NICs
    /// then delay and reorder as much as their specifications allow. `seed` is the network's.
    ///
    /// The owner has three duties:
    ///
    /// - A guest's doorbell write must not return before [`Self::write`] has returned. Otherwise
    ///   the program could change a buffer before the checker has copied it.
    /// - Each [`Condition::Unmapped`](crate::Condition::Unmapped) needs a call of
    ///   [`Self::release_wr`].
    /// - Each finding has to be [acknowledged](Self::acknowledge_findings).
    pub fn with_checks(mut self, checks: &[Check], seed: u64, reporter: Reporter) -> Self {
        let checker = Arc::new(Mutex::new(Checker::new(checks, reporter)));
        for index in 0..self.nic_count() {
            let mut device = self.lock(index);
            let nic = device.nic_mut();
            let seed = nic_seed(seed, index);
            nic.checker = Some(NicChecker::new(checker.clone(), index, nic.host.name, seed));
            nic.host.memory.enable_write_log();
            // `--set always-fence=on`, the RoCE device's default, would hide a program's missing
            // fence.
            nic.config.always_fence = false;
        }
        self.checker = Some(checker);
        self
    }

    /// Lets a WR proceed that has been held for a guest's answer. Returns whether the WR was still
    /// held. If it was not, an answer of "unmapped" does not prove a mistake: the WR may have
    /// completed before the memory was unmapped.
    pub fn release_wr(&self, wr_number: u64) -> bool {
        match &self.checker {
            Some(checker) => checker.lock().release_wr(wr_number, self.now()),
            None => false,
        }
    }

    /// Reports a suspicion for each existing CQ that may have overrun without the device noticing.
    pub fn suspect_cq_overruns(&self) {
        for nic in 0..self.nic_count() {
            self.lock(nic).suspect_cq_overruns();
        }
    }

    /// Tells the checker that the oldest `count` findings have been dealt with. New WRs are held
    /// while many findings are unacknowledged, or many WRs have been posted since the oldest of
    /// them.
    pub fn acknowledge_findings(&self, count: usize) {
        if let Some(checker) = &self.checker {
            checker.lock().backlog.acknowledge(count);
        }
    }

    /// Returns how often each mistake was counted but not reported since the last call, because too
    /// many findings were unacknowledged.
    pub fn take_unreported(&self) -> BTreeMap<&'static Mistake, u64> {
        match &self.checker {
            Some(checker) => checker.lock().backlog.take_overflow(),
            None => BTreeMap::new(),
        }
    }

    /// Shows the checker the peer of each newly posted WR. The handler of the doorbell could not do
    /// so, since a thread holds only one NIC's lock at a time.
    pub(super) fn examine_posted_wrs(&self) {
        let Some(checker) = &self.checker else {
            return;
        };
        loop {
            // The checker must be unlocked before a NIC is locked.
            let Some(wr) = checker.lock().next_unexamined() else {
                return;
            };
            let peer = self.look_up_peer(&wr);
            checker.lock().examine(wr.number, peer, self.now());
        }
    }

    fn look_up_peer(&self, wr: &UnexaminedWr) -> Option<PeerState> {
        // The WR's own NIC comes first, since a NIC loops back what is for one of its own GIDs.
        let mut candidates = [wr.nic].into_iter().chain(0..self.nic_count());
        let nic = candidates.find(|&nic| self.lock(nic).has_gid(wr.peer.gid))?;
        let mut device = self.lock(nic);
        let buffer = wr
            .remote
            .and_then(|sge| device.resolve_remote_buffer(wr.peer.qp_num, sge));
        let connection = wr
            .connection
            .and_then(|sender| device.connection_attr(sender.remote, sender.local));
        let host = &device.nic().host;
        let snapshot = match &buffer {
            Some(buffer) => host.memory.peek(&buffer.dma_ranges, wr.snapshot_length),
            None => Vec::new(),
        };
        Some(PeerState {
            nic,
            nic_name: host.name,
            buffer,
            snapshot,
            connection,
        })
    }
}
