// SPDX-License-Identifier: GPL-2.0

//! The operations behind a device's `hw_counters`, and behind a port's standard `counters`.
//!
//! The RDMA core reads the standard counters by handing the driver a management datagram (MAD) for
//! the port's performance management agent. This module is that agent.
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers.
//!
//! C headers:
//! - [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//! - [`include/rdma/ib_mad.h`](srctree/include/rdma/ib_mad.h)
//! - [`include/rdma/ib_pma.h`](srctree/include/rdma/ib_pma.h)

use super::Adapter;
use crate::{
    bindings,
    device::{
        operations::{Operations, StatsScope},
        state::Device, //
    },
};
use core::{mem, slice};
use kernel::{error::from_result, prelude::*};

// `ib_pma.h` has the `IB_PMA_` constants in network byte order, which bindgen cannot evaluate.
const IB_PMA_CLASS_PORT_INFO: u16 = 0x0001;
const IB_PMA_PORT_COUNTERS: u16 = 0x0012;
const IB_PMA_PORT_COUNTERS_EXT: u16 = 0x001d;
const IB_PMA_CLASS_CAP_EXT_WIDTH: u16 = 1 << 9;

/// The number of reserved bytes between the header of a `struct ib_pma_mad` and its attribute.
const PMA_RESERVED_BYTES: usize = 40;

const MAD_SUCCESS: c_int = bindings::ib_mad_result_IB_MAD_RESULT_SUCCESS as c_int;
const MAD_REPLY: c_int = bindings::ib_mad_result_IB_MAD_RESULT_REPLY as c_int;
const MAD_FAILURE: c_int = bindings::ib_mad_result_IB_MAD_RESULT_FAILURE as c_int;

/// Writes the attribute of a performance management MAD.
///
/// # Safety
///
/// `A` has no padding.
unsafe fn write_pma_attr<A>(mad: &mut bindings::ib_mad, attr: A) {
    let target = &mut mad.data[PMA_RESERVED_BYTES..][..size_of::<A>()];
    // SAFETY: `target` has the size of an `A`. Its bytes stay initialized, as `A` has no padding.
    unsafe { target.as_mut_ptr().cast::<A>().write_unaligned(attr) };
}

impl<T: Operations> Adapter<T> {
    /// # Safety
    ///
    /// `device` is a device of `T`.
    pub(super) unsafe extern "C" fn alloc_hw_device_stats(
        device: *mut bindings::ib_device,
    ) -> *mut bindings::rdma_hw_stats {
        // SAFETY: `device` is a device of `T`, and the core keeps the device's state until this
        // callback has returned.
        let state = unsafe { Device::<T>::state(device) };
        // SAFETY: The core uses the result only until the device has been unregistered, and the
        // state outlives that.
        unsafe { state.device_stats.alloc_hw_stats() }
    }

    /// # Safety
    ///
    /// `device` is a device of `T`.
    pub(super) unsafe extern "C" fn alloc_hw_port_stats(
        device: *mut bindings::ib_device,
        _port_num: u32,
    ) -> *mut bindings::rdma_hw_stats {
        // SAFETY: `device` is a device of `T`, and the core keeps the device's state until this
        // callback has returned.
        let state = unsafe { Device::<T>::state(device) };
        // SAFETY: The core uses the result only until the device has been unregistered, and the
        // state outlives that.
        unsafe { state.port_stats.alloc_hw_stats() }
    }

    /// Reads all the counters of a port or, if `port_num` is 0, of the device. Returns how many
    /// counters there are.
    ///
    /// # Safety
    ///
    /// `device` is a device of `T`. `alloc_hw_device_stats` or `alloc_hw_port_stats` has allocated
    /// `stats` for it, and nothing else uses the values during the call.
    pub(super) unsafe extern "C" fn get_hw_stats(
        device: *mut bindings::ib_device,
        stats: *mut bindings::rdma_hw_stats,
        port_num: u32,
        _index: c_int,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `device` is a device of `T`, whose driver outlives this callback.
            let driver = unsafe { Device::<T>::driver(device) };
            // SAFETY: `stats` is valid, and its number of counters does not change.
            let num_counters = unsafe { (*stats).num_counters };
            // SAFETY: `stats` is valid, so its flexible array starts in bounds.
            let values = unsafe { &raw mut (*stats).value }.cast::<u64>();
            // SAFETY: The array has `num_counters` values, which were zeroed when it was allocated.
            // Nothing else uses them during the call.
            let values = unsafe { slice::from_raw_parts_mut(values, num_counters as usize) };

            let scope = match port_num {
                0 => StatsScope::Device,
                _ => StatsScope::Port(port_num),
            };
            driver.get_hw_stats(scope, values)?;
            Ok(num_counters)
        })
    }

    /// Answers the core's own queries of a port's counters, and passes every other MAD on.
    ///
    /// # Safety
    ///
    /// `device` is a device of `T`, and `in_mad` is valid for reads. If `in_wc` is null, `out_mad`
    /// is zeroed, and nothing else uses it.
    pub(super) unsafe extern "C" fn process_mad(
        device: *mut bindings::ib_device,
        _flags: c_int,
        port_num: u32,
        in_wc: *const bindings::ib_wc,
        _in_grh: *const bindings::ib_grh,
        in_mad: *const bindings::ib_mad,
        out_mad: *mut bindings::ib_mad,
        _out_mad_size: *mut usize,
        _out_mad_pkey_index: *mut u16,
    ) -> c_int {
        // SAFETY: `in_mad` is valid for reads during the call.
        let header = unsafe { &(*in_mad).mad_hdr };
        // Only a MAD from the network has a work completion, so a null `in_wc` means a local one.
        let is_local_pma_get = in_wc.is_null()
            && u32::from(header.mgmt_class) == bindings::IB_MGMT_CLASS_PERF_MGMT
            && u32::from(header.method) == bindings::IB_MGMT_METHOD_GET;
        if !is_local_pma_get {
            // Success without `MAD_REPLY` leaves the MAD to the core.
            return MAD_SUCCESS;
        }

        // SAFETY: `device` is a device of `T`, whose driver outlives this callback.
        let driver = unsafe { Device::<T>::driver(device) };
        // SAFETY: `in_wc` is null, so `out_mad` is zeroed and nothing else uses it.
        let out_mad = unsafe { &mut *out_mad };
        match Self::get_pma_attr(driver, port_num, u16::from_be(header.attr_id), out_mad) {
            Ok(()) => MAD_SUCCESS | MAD_REPLY,
            Err(_) => MAD_FAILURE,
        }
    }

    /// Writes the performance management attribute `attr_id` of a port to `out_mad`.
    fn get_pma_attr(
        driver: &T,
        port_num: u32,
        attr_id: u16,
        out_mad: &mut bindings::ib_mad,
    ) -> Result {
        match attr_id {
            IB_PMA_CLASS_PORT_INFO => {
                let info = bindings::ib_class_port_info {
                    base_version: 1,
                    class_version: 1,
                    capability_mask: IB_PMA_CLASS_CAP_EXT_WIDTH.to_be(),
                    // SAFETY: `ib_class_port_info` holds only integers.
                    ..unsafe { mem::zeroed() }
                };
                // SAFETY: Each field of `ib_class_port_info` follows the last without a gap.
                unsafe { write_pma_attr(out_mad, info) };
            }
            IB_PMA_PORT_COUNTERS => {
                let counters = driver.query_port_counters(port_num)?.to_portcounters();
                // SAFETY: `ib_pma_portcounters` is packed.
                unsafe { write_pma_attr(out_mad, counters) };
            }
            IB_PMA_PORT_COUNTERS_EXT => {
                let counters = driver.query_port_counters(port_num)?.to_portcounters_ext();
                // SAFETY: `ib_pma_portcounters_ext` is packed.
                unsafe { write_pma_attr(out_mad, counters) };
            }
            _ => return Err(EOPNOTSUPP),
        }
        Ok(())
    }
}
