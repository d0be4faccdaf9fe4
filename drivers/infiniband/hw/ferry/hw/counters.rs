// SPDX-License-Identifier: GPL-2.0

//! What the driver counts, under the names that the C driver has given them and monitoring tools
//! expect.

use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed}, //
};

macro_rules! counters {
    ($($variant:ident = $name:literal,)*) => {
        /// What the driver counts.
        #[derive(Clone, Copy)]
        pub(crate) enum Counter {
            $($variant,)*
        }

        pub(crate) const NAMES: &[&CStr] = &[$($name,)*];
    };
}

counters! {
    Submitted = c"submitted_cmds",
    Completed = c"completed_cmds",
    Failed = c"cmds_err",
    Unanswered = c"no_completion_cmds",
    KeepAlives = c"keep_alive_rcvd",
    PdErrors = c"alloc_pd_err",
    QpErrors = c"create_qp_err",
    CqErrors = c"create_cq_err",
    MrErrors = c"reg_mr_err",
    ContextErrors = c"alloc_ucontext_err",
    AhErrors = c"create_ah_err",
    MmapErrors = c"mmap_err",
}

pub(crate) struct Counters([Atomic<u64>; NAMES.len()]);

impl Counters {
    pub(crate) fn new() -> Self {
        Self([const { Atomic::new(0) }; NAMES.len()])
    }

    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        self.0[counter as usize].add(amount, Relaxed);
    }

    /// In the order of [`NAMES`].
    pub(crate) fn values(&self) -> impl Iterator<Item = u64> + '_ {
        self.0.iter().map(|counter| counter.load(Relaxed))
    }
}
