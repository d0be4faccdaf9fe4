// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Random streams that do not depend on each other.

use fastrand::Rng;

/// A place in a tree of streams, whose root is the run's seed.
#[derive(Clone, Copy)]
pub(crate) struct Seed(pub(crate) u64);

impl Seed {
    pub(crate) fn branch(self, label: u64) -> Self {
        Self(Rng::with_seed(self.stream().u64(..) ^ label).u64(..))
    }

    pub(crate) fn stream(self) -> Rng {
        Rng::with_seed(self.0)
    }
}
