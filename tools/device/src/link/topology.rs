// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Which NICs can reach each other. `--fault` changes the topology, with `link-down`, `unreachable`
//! and `link-up`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Whether each NIC's link is up, and whether the path between each pair of NICs is cut. "Link"
/// here is a NIC's cable, and not the direct link or the packet link. It needs no lock.
pub(crate) struct Topology {
    is_down: Vec<AtomicBool>,
    /// A symmetric matrix, with a row and a column for each NIC.
    is_cut: Vec<Vec<AtomicBool>>,
}

fn cleared_flags(count: usize) -> Vec<AtomicBool> {
    (0..count).map(|_| AtomicBool::new(false)).collect()
}

impl Topology {
    /// Makes a topology in which every NIC reaches every other.
    pub(crate) fn new(nic_count: usize) -> Self {
        Self {
            is_down: cleared_flags(nic_count),
            is_cut: (0..nic_count).map(|_| cleared_flags(nic_count)).collect(),
        }
    }

    /// Takes a NIC's link down.
    pub(crate) fn take_down(&self, nic: usize) {
        self.is_down[nic].store(true, Relaxed);
    }

    /// Cuts the path between two NICs, in both directions.
    pub(crate) fn cut(&self, nic: usize, peer: usize) {
        self.is_cut[nic][peer].store(true, Relaxed);
        self.is_cut[peer][nic].store(true, Relaxed);
    }

    /// Brings a NIC's link up, and restores its paths to all other NICs.
    pub(crate) fn bring_up(&self, nic: usize) {
        self.is_down[nic].store(false, Relaxed);
        for peer in 0..self.is_down.len() {
            self.is_cut[nic][peer].store(false, Relaxed);
            self.is_cut[peer][nic].store(false, Relaxed);
        }
    }

    /// Returns whether NIC `from` can reach NIC `to`.
    pub(crate) fn connects(&self, from: usize, to: usize) -> bool {
        !self.is_down[from].load(Relaxed)
            && !self.is_down[to].load(Relaxed)
            && !self.is_cut[from][to].load(Relaxed)
    }
}
