// SPDX-License-Identifier: GPL-2.0

//! The driver's own counts of admin commands, keep-alives and failed verbs, for the device's
//! `hw_counters` directory in sysfs.
//!
//! They have the same names as in the kernel's `efa` driver, because monitoring tools expect those.

use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed}, //
};

/// Declares [`Counter`] and [`NAMES`] together, so that their orders cannot differ.
macro_rules! counters {
    ($($variant:ident = $name:literal,)*) => {
        /// One of the driver's counters.
        #[derive(Clone, Copy)]
        pub(crate) enum Counter {
            $($variant,)*
        }

        /// The counters' names in sysfs, in the order of [`Counter`].
        pub(crate) const NAMES: &[&CStr] = &[$($name,)*];
    };
}

counters! {
    SubmittedCmds = c"submitted_cmds",
    CompletedCmds = c"completed_cmds",
    CmdsErr = c"cmds_err",
    NoCompletionCmds = c"no_completion_cmds",
    KeepAliveRcvd = c"keep_alive_rcvd",
    AllocPdErr = c"alloc_pd_err",
    CreateQpErr = c"create_qp_err",
    CreateCqErr = c"create_cq_err",
    RegMrErr = c"reg_mr_err",
    AllocUcontextErr = c"alloc_ucontext_err",
    CreateAhErr = c"create_ah_err",
    MmapErr = c"mmap_err",
}

/// The values of one device's counters.
pub(crate) struct Counters([Atomic<u64>; NAMES.len()]);

impl Counters {
    pub(crate) fn new() -> Self {
        Self([const { Atomic::new(0) }; NAMES.len()])
    }

    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        self.0[counter as usize].add(amount, Relaxed);
    }

    /// Returns the present values, in the order of [`NAMES`].
    pub(crate) fn values(&self) -> impl Iterator<Item = u64> + '_ {
        self.0.iter().map(|counter| counter.load(Relaxed))
    }
}
