// SPDX-License-Identifier: GPL-2.0

//! Turns the checker on, and shows it the far ends of requests.

use super::Network;
use crate::{
    check::{Check, Checker, Probe, Reporter, Target},
    random::Seed,
};
use parking_lot::Mutex;
use std::sync::Arc;

impl Network {
    /// Has programs' mistakes of the kinds `checks` reported, and makes the NICs as unkind as their
    /// contracts allow. `seed` is the network's.
    ///
    /// A poster has to wait until its doorbell has been [written](Self::write), and each
    /// [`Condition::Unmapped`](crate::Condition::Unmapped) must be followed by [`Self::release`].
    pub fn with_checks(self, checks: &[Check], seed: u64, reporter: Reporter) -> Self {
        let checker = Arc::new(Mutex::new(Checker::new(checks, reporter)));
        for index in 0..self.nics() {
            let (mut device, seed) = (self.lock(index), Seed(seed).branch(index as u64));
            let nic = device.nic_mut();
            nic.probe = Some(Probe::new(checker.clone(), index, nic.host.name, seed));
            nic.host.memory.start_watching();
            nic.config.always_fence = 0;
        }
        Self { checker: Some(checker), ..self }
    }

    /// Lets a request go on that has waited for a guest's answer. Says whether it was still waiting,
    /// without which the answer proves nothing.
    pub fn release(&self, request: u64) -> bool {
        self.checker.as_ref().is_some_and(|checker| checker.lock().release(request, (self.clock)()))
    }

    /// Reports what is suspected of the objects that are still there.
    pub fn check_objects(&self) {
        (0..self.nics()).for_each(|nic| self.lock(nic).suspect_overruns());
    }

    /// For each series of findings, how many were only counted. After this, all series start anew.
    pub fn take_repeats(&self) -> Vec<(usize, u64)> {
        self.checker.iter().flat_map(|checker| checker.lock().take_repeats()).collect()
    }

    /// A doorbell holds only its own NIC's lock, so the peers' are taken here.
    pub(super) fn examine_requests(&self, checker: &Mutex<Checker>) {
        let next = || checker.lock().next_unexamined();
        while let Some(request) = next() {
            let mut nics = [request.nic].into_iter().chain(0..self.nics());
            let to = nics.find(|&nic| self.lock(nic).has_address(request.peer.gid)).map(|nic| {
                let mut device = self.lock(nic);
                let range = request.remote.and_then(|range| device.locate(request.peer.qp, range));
                let path = request.path.and_then(|path| device.path(path.peer, path.own));
                let host = &device.nic().host;
                let data = range.as_ref().map(|(_, spans)| host.memory.peek(spans, request.wanted));
                (nic, host.name, Target { range, data: data.unwrap_or_default(), path })
            });
            checker.lock().examine(request.number, to, (self.clock)());
        }
    }
}
