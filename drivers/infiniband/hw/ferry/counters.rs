// SPDX-License-Identifier: GPL-2.0

//! `hw_counters`, under the names that the C driver has given them and monitoring tools expect.

use crate::device::Ferry;
use ferry_abi::admin::{caps, GetStats, StatsKind};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed}, //
};
use rdma::Scope;

macro_rules! counters {
    ($($variant:ident = $name:literal,)*) => {
        /// What the driver counts.
        #[derive(Clone, Copy)]
        pub(crate) enum Counter {
            $($variant,)*
        }

        const NAMES: &[&CStr] = &[$($name,)*];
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
}

impl<O> rdma::Counters for Ferry<'_, O>
where
    Self: rdma::Operations,
{
    fn device_counters(&self) -> impl Iterator<Item = &'static CStr> {
        NAMES.iter().copied()
    }

    fn port_counters(&self) -> impl Iterator<Item = &'static CStr> {
        StatsKind::ALL.iter().flat_map(|kind| kind.names()).copied()
    }

    fn read_counters(&self, scope: Scope, values: &mut [u64]) -> Result {
        let mut values = values.iter_mut();
        if scope == Scope::Device {
            values
                .zip(&self.hardware.counters.0)
                .for_each(|(value, counter)| *value = counter.load(Relaxed));
            return Ok(());
        }
        for &kind in StatsKind::ALL {
            let set = match kind {
                StatsKind::RdmaWrite if !self.features.has(caps::RDMA_WRITE) => Default::default(),
                _ => self.hardware.run(&GetStats {
                    kind: kind as u8,
                    ..Default::default()
                })?,
            };
            values
                .by_ref()
                .take(kind.names().len())
                .zip(set)
                .for_each(|(value, counter)| *value = counter);
        }
        Ok(())
    }
}
