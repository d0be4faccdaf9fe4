// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Turns the checker on, and shows it the far ends of requests.

use super::Network;
use crate::{
    check::{Check, Checker, Mistake, Probe, Reporter, Target},
    random::Seed,
};
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc};

impl Network {
    /// Has programs' mistakes of the kinds `checks` reported, and makes the NICs as unkind as their
    /// contracts allow. `seed` is the network's.
    ///
    /// A poster has to wait until its doorbell has been [written](Self::write), and each
    /// [`Condition::Unmapped`](crate::Condition::Unmapped) must be followed by [`Self::release`].
    /// All that the reporter gets must be [acknowledged](Self::acknowledge_findings).
    pub fn with_checks(self, checks: &[Check], seed: u64, reporter: Reporter) -> Self {
        let checker = Arc::new(Mutex::new(Checker::new(checks, reporter)));
        for index in 0..self.nics() {
            let (mut device, seed) = (self.lock(index), Seed(seed).branch(index as u64));
            let nic = device.nic_mut();
            nic.probe = Some(Probe::new(checker.clone(), index, nic.host.name, seed));
            nic.host.memory.start_watching();
            nic.config.always_fence = 0;
        }
        Self {
            checker: Some(checker),
            ..self
        }
    }

    /// Lets a request go on that has waited for a guest's answer. Says whether it was still waiting,
    /// without which the answer proves nothing.
    pub fn release(&self, request: u64) -> bool {
        self.checker
            .as_ref()
            .is_some_and(|checker| checker.lock().release(request, (self.clock)()))
    }

    /// Reports what is suspected of the objects that are still there.
    pub fn check_objects(&self) {
        (0..self.nics()).for_each(|nic| self.lock(nic).suspect_overruns());
    }

    /// The oldest `count` findings have been dealt with. New requests are held while many findings
    /// are waiting for this, or one has been waiting for long.
    pub fn acknowledge_findings(&self, count: usize) {
        if let Some(checker) = &self.checker {
            checker.lock().backlog.acknowledge(count);
        }
    }

    /// How often each mistake was only counted since the last call, because the reporter had
    /// stopped acknowledging.
    pub fn take_unreported(&self) -> BTreeMap<&'static Mistake, u64> {
        let overflow = self
            .checker
            .as_ref()
            .map(|checker| checker.lock().backlog.take_overflow());
        overflow.unwrap_or_default()
    }

    /// A doorbell holds only its own NIC's lock, so the peers' are taken here.
    pub(super) fn examine_requests(&self, checker: &Mutex<Checker>) {
        let next = || checker.lock().next_unexamined();
        while let Some(request) = next() {
            let mut nics = [request.nic].into_iter().chain(0..self.nics());
            let to = nics
                .find(|&nic| self.lock(nic).has_address(request.peer.gid))
                .map(|nic| {
                    let mut device = self.lock(nic);
                    let range = request
                        .remote
                        .and_then(|range| device.locate(request.peer.qp, range));
                    let path = request
                        .path
                        .and_then(|path| device.path(path.peer, path.own));
                    let host = &device.nic().host;
                    let data = range
                        .as_ref()
                        .map(|(_, spans)| host.memory.peek(spans, request.wanted));
                    (
                        nic,
                        host.name,
                        Target {
                            range,
                            data: data.unwrap_or_default(),
                            path,
                        },
                    )
                });
            checker.lock().examine(request.number, to, (self.clock)());
        }
    }
}
