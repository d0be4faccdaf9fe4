// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Seeds for random streams that do not depend on each other.
//!
//! Each kind of random decision that an emulated NIC makes has a stream of its own. So an extra
//! fault, or a feature that is turned off, does not change what a given seed decides elsewhere.

use fastrand::Rng;

/// A node in a tree of seeds, whose root is the value of `--seed`.
#[derive(Clone, Copy)]
pub(crate) struct Seed(pub(crate) u64);

impl Seed {
    /// Derives the child seed with the number `label`, which the caller picks. Equal labels give
    /// equal streams, so the children of one seed need different labels. Those for a NIC's seed are
    /// the constants `*_BRANCH`, in several modules of this crate.
    pub(crate) fn branch(self, label: u64) -> Self {
        let mixed = self.stream().u64(..) ^ label;
        Self(Rng::with_seed(mixed).u64(..))
    }

    /// Returns a random generator that starts from this seed.
    pub(crate) fn stream(self) -> Rng {
        Rng::with_seed(self.0)
    }
}
