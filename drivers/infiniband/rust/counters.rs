// SPDX-License-Identifier: GPL-2.0

//! The counters in `hw_counters` and `rdma statistic`.

use crate::{
    bindings,
    device::Device,
    Builder,
    Operations, //
};
use core::{ptr, slice};
use kernel::prelude::*;

/// Whose counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The device's as a whole.
    Device,
    /// Those of the port with this number.
    Port(u32),
}

/// A driver that has counters.
pub trait Counters: Operations {
    /// The names of the device's own counters.
    fn device_counters(&self) -> impl Iterator<Item = &'static CStr>;

    /// The names of each port's counters.
    fn port_counters(&self) -> impl Iterator<Item = &'static CStr>;

    /// Fills in `values`, which has an element for each name. It may sleep.
    fn read_counters(&self, scope: Scope, values: &mut [u64]) -> Result;
}

/// The names, as the core wants them for as long as the device is registered.
#[derive(Default)]
pub(crate) struct Names {
    device: KVec<bindings::rdma_stat_desc>,
    port: KVec<bindings::rdma_stat_desc>,
}

// SAFETY: The only pointers that are set lead to static strings.
unsafe impl Send for Names {}
// SAFETY: Likewise.
unsafe impl Sync for Names {}

fn describe(names: impl Iterator<Item = &'static CStr>) -> Result<KVec<bindings::rdma_stat_desc>> {
    let mut list = KVec::new();
    for name in names {
        list.push(
            bindings::rdma_stat_desc {
                name: name.as_char_ptr(),
                flags: 0,
                priv_: ptr::null(),
            },
            GFP_KERNEL,
        )?;
    }
    Ok(list)
}

impl<T: Counters> Builder<'_, T> {
    /// Shows the driver's counters.
    pub fn counters(mut self) -> Result<Self> {
        let driver = &self.state.driver;
        let names = Names {
            device: describe(driver.device_counters())?,
            port: describe(driver.port_counters())?,
        };
        let (has_device, has_port) = (!names.device.is_empty(), !names.port.is_empty());
        *self.state.as_mut().project().counters = names;
        if has_device {
            self = self.with(ops! { alloc_hw_device_stats: Some(alloc_hw_device_stats::<T>), });
        }
        if has_port {
            self = self.with(ops! { alloc_hw_port_stats: Some(alloc_hw_port_stats::<T>), });
        }
        Ok(self.with(ops! { get_hw_stats: Some(get_hw_stats::<T>), }))
    }
}

/// # Safety
///
/// `names` outlives the device's registration.
unsafe fn allocate(names: &[bindings::rdma_stat_desc]) -> *mut bindings::rdma_hw_stats {
    let lifespan = bindings::RDMA_HW_STATS_DEFAULT_LIFESPAN as c_ulong;
    // SAFETY: The core reads that many names, and only while the device is registered.
    unsafe { bindings::rdma_alloc_hw_stats_struct(names.as_ptr(), names.len() as c_int, lifespan) }
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a [`Device<T>`].
unsafe extern "C" fn alloc_hw_device_stats<T: Counters>(
    device: *mut bindings::ib_device,
) -> *mut bindings::rdma_hw_stats {
    // SAFETY: The core passes its device, whose state outlives its registration.
    unsafe { allocate(&Device::<T>::state(device).counters.device) }
}

/// # Safety
///
/// `device` is a [`Device<T>`] that the core is registering or has registered.
unsafe extern "C" fn alloc_hw_port_stats<T: Counters>(
    device: *mut bindings::ib_device,
    _: u32,
) -> *mut bindings::rdma_hw_stats {
    // SAFETY: The core passes its device, whose state outlives its registration.
    unsafe { allocate(&Device::<T>::state(device).counters.port) }
}

/// # Safety
///
/// `device` is a [`Device<T>`] that the core is registering or has registered. `stats` was
/// allocated for `port` of it, and is not shared.
unsafe extern "C" fn get_hw_stats<T: Counters>(
    device: *mut bindings::ib_device,
    stats: *mut bindings::rdma_hw_stats,
    port: u32,
    _: c_int,
) -> c_int {
    // SAFETY: The core passes its device, and zero-initialised counters from `allocate` that it
    // has locked or not yet shown to anyone.
    let (driver, values) = unsafe {
        let values = slice::from_raw_parts_mut(
            (&raw mut (*stats).value).cast(),
            (*stats).num_counters as usize,
        );
        (Device::<T>::driver(device), values)
    };
    let scope = if port == 0 {
        Scope::Device
    } else {
        Scope::Port(port)
    };
    driver
        .read_counters(scope, values)
        .map_or_else(Error::to_errno, |()| values.len() as c_int)
}
