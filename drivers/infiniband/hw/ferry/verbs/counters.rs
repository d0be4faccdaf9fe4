// SPDX-License-Identifier: GPL-2.0

//! `hw_counters`: the driver's and the device's.

use super::device::Ferry;
use crate::hw::{counters::NAMES, hardware::Hardware};
use ferry_abi::admin::{caps, GetStats, StatsType};
use kernel::prelude::*;
use rdma::StatsScope;

/// The port's counters that only one kind of device has.
pub(crate) trait OwnCounters {
    fn names(&self) -> impl Iterator<Item = &'static CStr> {
        core::iter::empty()
    }

    /// Fills in a value for each name.
    fn read(&self, _: &Hardware<'_>, _values: &mut [u64]) -> Result {
        Ok(())
    }
}

impl<O: OwnCounters> Ferry<'_, O> {
    pub(crate) fn device_counters(&self) -> impl Iterator<Item = &'static CStr> {
        NAMES.iter().copied()
    }

    pub(crate) fn port_counters(&self) -> impl Iterator<Item = &'static CStr> + '_ {
        let shared = StatsType::ALL.iter().flat_map(|kind| kind.names());
        Iterator::chain(shared.copied(), self.specific.names())
    }

    pub(crate) fn read_counters(&self, scope: StatsScope, values: &mut [u64]) -> Result {
        let mut values = values.iter_mut();
        if scope == StatsScope::Device {
            values
                .zip(self.hardware.counters.values())
                .for_each(|(value, counter)| *value = counter);
            return Ok(());
        }
        for &kind in StatsType::ALL {
            let set = match kind {
                StatsType::RdmaWrite if !self.features.has(caps::RDMA_WRITE) => Default::default(),
                _ => self.hardware.run(&GetStats {
                    stats_type: kind as u8,
                    ..Default::default()
                })?,
            };
            values
                .by_ref()
                .take(kind.names().len())
                .zip(set)
                .for_each(|(value, counter)| *value = counter);
        }
        self.specific.read(&self.hardware, values.into_slice())
    }
}
