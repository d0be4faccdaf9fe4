// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Gives the faults of `--fault` to a network's NICs, and carries out the device-wide ones, such as
//! `link-down`.

use super::{Network, nic_seed};
use crate::{
    fault::{Fault, FaultKind, Injection},
    nic::LinkState,
};
use std::sync::atomic::Ordering;

impl Network {
    /// Carries a fault out if it [is immediate](Fault::is_immediate), and otherwise arms it: the
    /// fault then waits for a matching operation, such as a send WR.
    pub fn inject(&self, fault: &Fault) {
        if self.has_packets && fault.needs_packets() {
            self.ethernet.enable_faults();
        }
        for nic in 0..self.nic_count() {
            if !self.is_affected(nic, fault) {
                continue;
            }
            if fault.is_immediate() {
                let injection = self.lock(nic).nic_mut().faults.inject_now(fault);
                self.apply_device_wide_fault(nic, injection);
                continue;
            }
            if fault.kind.is_device_wide() {
                self.has_deferred_faults.store(true, Ordering::Relaxed);
            }
            self.lock(nic).nic_mut().faults.arm(fault.clone());
        }
    }

    fn is_affected(&self, nic: usize, fault: &Fault) -> bool {
        fault
            .guest
            .is_none_or(|guest| guest == nic / self.nics_per_guest)
            && fault
                .unit
                .is_none_or(|unit| unit == nic % self.nics_per_guest)
    }

    /// Removes all faults, and undoes `link-down` and `unreachable`. Later random decisions are
    /// those of a new network with `seed`.
    pub fn reseed(&self, seed: u64) {
        for nic in 0..self.nic_count() {
            let seed = nic_seed(seed, nic);
            let mut device = self.lock(nic);
            self.topology.bring_up(nic);
            device.set_link(LinkState::Up);
            device.nic_mut().faults.reseed(seed);
            if let Some(checker) = &mut device.nic_mut().checker {
                checker.reseed(seed);
            }
            device.reseed(seed);
        }
    }

    /// Carries out the device-wide faults that a NIC's send WRs have triggered. Returns their
    /// number.
    pub(super) fn apply_deferred_faults(&self, nic: usize) -> usize {
        if !self.has_deferred_faults.load(Ordering::Relaxed) {
            return 0;
        }
        let injections = std::mem::take(&mut self.lock(nic).nic_mut().faults.deferred);
        let count = injections.len();
        for injection in injections {
            self.apply_device_wide_fault(nic, injection);
        }
        count
    }

    fn apply_device_wide_fault(&self, nic: usize, mut injection: Injection) {
        let mut device = self.lock(nic);
        trace!(device.nic().host, "fault {}", injection.kind);
        match injection.kind {
            FaultKind::LinkDown => {
                self.topology.take_down(nic);
                device.set_link(LinkState::Down);
            }
            FaultKind::LinkUp => {
                self.topology.bring_up(nic);
                device.set_link(LinkState::Up);
            }
            // `injection.peer` is the index of a guest. A guest is never cut off from itself.
            FaultKind::Unreachable if injection.peer != nic / self.nics_per_guest => {
                let first_peer_nic = injection.peer * self.nics_per_guest;
                for peer_nic in first_peer_nic..first_peer_nic + self.nics_per_guest {
                    self.topology.cut(nic, peer_nic);
                }
            }
            FaultKind::Fatal => device.nic_mut().enter_fatal_state(),
            FaultKind::Warning => device.nic_mut().report_warning(),
            FaultKind::GarbageEvents => device.nic_mut().report_garbage_events(&mut injection),
            FaultKind::Clear => device.nic_mut().faults.disarm_all(),
            _ => {}
        }
    }
}
