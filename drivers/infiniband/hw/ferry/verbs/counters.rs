// SPDX-License-Identifier: GPL-2.0

//! The counters in sysfs's `hw_counters` directories, which `rdma statistic` also shows.
//!
//! The device's directory has the driver's own counts of commands and errors. The port's directory
//! has the counts of traffic, which are read from the device.

use super::device::Ferry;
use crate::hw::{
    counters::NAMES,
    hardware::Hardware, //
};
use ferry_abi::admin::{
    caps,
    GetStats,
    StatsType, //
};
use kernel::prelude::*;
use rdma::StatsScope;

/// The port counters that only one kind of device has. They follow the common ones.
pub(crate) trait SpecificCounters {
    fn names(&self) -> impl Iterator<Item = &'static CStr> {
        core::iter::empty()
    }

    /// Reads the counters into `values`, in the order of [`Self::names`].
    fn read(&self, _hardware: &Hardware<'_>, _values: &mut [u64]) -> Result {
        Ok(())
    }
}

impl<S: SpecificCounters> Ferry<'_, S> {
    pub(crate) fn device_counter_names(&self) -> impl Iterator<Item = &'static CStr> {
        NAMES.iter().copied()
    }

    pub(crate) fn port_counter_names(&self) -> impl Iterator<Item = &'static CStr> + '_ {
        let common_names = StatsType::ALL.iter().flat_map(|set| set.names());
        Iterator::chain(common_names.copied(), self.specific.names())
    }

    /// Reads the device's or the port's counters into `values`, in the order of their names.
    pub(crate) fn read_counters(&self, scope: StatsScope, values: &mut [u64]) -> Result {
        if scope != StatsScope::Device {
            return self.read_port_counters(values);
        }
        for (value, count) in values.iter_mut().zip(self.hardware.counters.values()) {
            *value = count;
        }
        Ok(())
    }

    fn read_port_counters(&self, values: &mut [u64]) -> Result {
        let mut unfilled = values.iter_mut();
        for &set in StatsType::ALL {
            let is_supported = set != StatsType::RdmaWrite || self.features.has(caps::RDMA_WRITE);
            let counts = if is_supported {
                self.hardware.run(&GetStats {
                    stats_type: set as u8,
                    ..Default::default()
                })?
            } else {
                // A device without RDMA write has no such counters, so they read as 0.
                Default::default()
            };
            // A reply has its counters in the order of `set.names()`, and any beyond those are left
            // out.
            let values_of_set = unfilled.by_ref().take(set.names().len());
            for (value, count) in values_of_set.zip(counts) {
                *value = count;
            }
        }
        self.specific.read(&self.hardware, unfilled.into_slice())
    }
}
