// SPDX-License-Identifier: GPL-2.0

//! The operations on a device as a whole.
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::Adapter;
use crate::{
    bindings,
    device::{operations::Operations, state::Device},
    objects::udata::Udata, //
};
use core::slice;
use kernel::{error::from_result, prelude::*, str::NullTerminatedFormatter};

impl<T: Operations> Adapter<T> {
    /// # Safety
    ///
    /// `device` is a device of `T`. `out` is zeroed, and nothing else uses it. `udata` is null, or
    /// belongs to the running system call.
    pub(super) unsafe extern "C" fn query_device(
        device: *mut bindings::ib_device,
        out: *mut bindings::ib_device_attr,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `device` is a device of `T`, and the core keeps the device's state until this
            // callback has returned.
            let state = unsafe { Device::<T>::state(device) };
            // SAFETY: `udata` is null, or belongs to the running system call.
            let udata = unsafe { Udata::from_raw(udata) };
            let attr = state.driver.query_device(udata)?;

            // SAFETY: The device is valid, and its GUID does not change.
            let node_guid = unsafe { (*device).node_guid };
            // SAFETY: `out` is zeroed, and nothing else uses it.
            let out = unsafe { &mut *out };
            attr.store(node_guid, out);
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            if state.features.odp_mrs.is_some() {
                attr.odp_caps.store(out);
            }
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `device` is a device of `T`, and `out` is valid for writes of `IB_FW_VERSION_NAME_MAX`
    /// bytes.
    pub(super) unsafe extern "C" fn get_dev_fw_str(
        device: *mut bindings::ib_device,
        out: *mut c_char,
    ) {
        const SIZE: usize = bindings::IB_FW_VERSION_NAME_MAX as usize;

        // SAFETY: `device` is a device of `T`, whose driver outlives this callback.
        let driver = unsafe { Device::<T>::driver(device) };
        // SAFETY: `out` is valid for writes of `SIZE` bytes.
        unsafe { out.write_bytes(0, SIZE) };
        // SAFETY: The `SIZE` bytes have just been initialized, and are ours during the call.
        let out = unsafe { slice::from_raw_parts_mut(out, SIZE) };
        if let Some(mut formatter) = NullTerminatedFormatter::new(out) {
            // This callback has no way to report an error, such as a version that is too long. The
            // core then gets the text that the driver has written so far.
            let _ = driver.get_dev_fw_str(&mut formatter);
        }
    }

    /// Sets the device's description, which is all that can be modified.
    ///
    /// # Safety
    ///
    /// `device` is valid, and `modify` is valid for reads of the fields that `mask` selects.
    pub(super) unsafe extern "C" fn modify_device(
        device: *mut bindings::ib_device,
        mask: c_int,
        modify: *mut bindings::ib_device_modify,
    ) -> c_int {
        if mask != bindings::ib_device_modify_flags_IB_DEVICE_MODIFY_NODE_DESC as c_int {
            return EOPNOTSUPP.to_errno();
        }
        // SAFETY: `modify` is valid, and `mask` selects this field.
        let node_desc = unsafe { (*modify).node_desc };
        // SAFETY: The device is valid, so its field is in bounds.
        let field = unsafe { &raw mut (*device).node_desc };
        // SAFETY: The field is valid for writes. sysfs reads it without a lock, so the write is
        // volatile. That read is limited to the field's size, so the text needs no final NUL.
        unsafe { field.write_volatile(node_desc) };
        0
    }

    /// Calls [`Operations::is_alive`] for the health monitor, the periodic job that notices a dead
    /// device.
    ///
    /// # Safety
    ///
    /// `device` is a `Device<T>` whose state has been set, and whose driver has not been dropped.
    pub(in crate::device) unsafe fn is_alive(device: *mut bindings::ib_device) -> bool {
        // SAFETY: The device's state has been set, and its driver has not been dropped.
        let driver = unsafe { Device::<T>::driver(device) };
        driver.is_alive()
    }
}
