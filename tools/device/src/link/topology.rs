// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Who can reach whom.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(crate) struct Topology {
    down: Vec<AtomicBool>,
    /// For each NIC, a flag for its path to each other.
    cut: Vec<Vec<AtomicBool>>,
}

impl Topology {
    pub(crate) fn new(nics: usize) -> Self {
        let flags = || {
            (0..nics)
                .map(|_| AtomicBool::new(false))
                .collect::<Vec<_>>()
        };
        Self {
            down: flags(),
            cut: (0..nics).map(|_| flags()).collect(),
        }
    }

    pub(crate) fn take_down(&self, nic: usize) {
        self.down[nic].store(true, Relaxed);
    }

    pub(crate) fn set_cut(&self, one: usize, other: usize, cut: bool) {
        self.cut[one][other].store(cut, Relaxed);
        self.cut[other][one].store(cut, Relaxed);
    }

    /// Brings a NIC's link up, and restores its paths to others.
    pub(crate) fn bring_up(&self, nic: usize) {
        self.down[nic].store(false, Relaxed);
        (0..self.down.len()).for_each(|other| self.set_cut(nic, other, false));
    }

    pub(crate) fn connects(&self, from: usize, to: usize) -> bool {
        [&self.down[from], &self.down[to], &self.cut[from][to]]
            .iter()
            .all(|it| !it.load(Relaxed))
    }
}
