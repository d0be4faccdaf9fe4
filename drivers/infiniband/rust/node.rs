// SPDX-License-Identifier: GPL-2.0

//! A device's firmware version and its description, as sysfs has them.

use crate::{bindings, device::Device, Builder, Operations};
use core::{fmt, slice};
use kernel::{prelude::*, str::NullTerminatedFormatter};

/// A driver that knows its device's firmware.
pub trait Firmware: Operations {
    /// Writes its version. The text ends before a write that would take it beyond 31 bytes.
    fn firmware_version(&self, out: &mut dyn fmt::Write) -> fmt::Result;
}

impl<T: Firmware> Builder<'_, T> {
    /// Shows the version in `fw_ver` and in `rdma dev`.
    pub fn firmware(self) -> Self {
        self.with(ops! { get_dev_fw_str: Some(get_dev_fw_str::<T>), })
    }
}

impl<T: Operations> Builder<'_, T> {
    /// Gives the device a `node_desc`, of which 64 bytes are kept. Administrators may change it.
    pub fn description(self, text: &CStr) -> Self {
        // SAFETY: The device is valid, and no one else knows of it yet.
        let kept = unsafe { &mut (*self.raw()).node_desc };
        kept.fill(0);
        kept.iter_mut()
            .zip(text.to_bytes())
            .for_each(|(place, &byte)| *place = byte);
        self.with(ops! { modify_device: Some(modify_device), })
    }
}

/// # Safety
///
/// `device` is a registered [`Device<T>`], and `out` is valid for writes of
/// `IB_FW_VERSION_NAME_MAX` bytes.
unsafe extern "C" fn get_dev_fw_str<T: Firmware>(
    device: *mut bindings::ib_device,
    out: *mut c_char,
) {
    const SIZE: usize = bindings::IB_FW_VERSION_NAME_MAX as usize;
    // SAFETY: The caller vouches for both, and the bytes are initialised before they are borrowed.
    let (driver, out) = unsafe {
        out.write_bytes(0, SIZE);
        (
            Device::<T>::driver(device),
            slice::from_raw_parts_mut(out, SIZE),
        )
    };
    let _ = NullTerminatedFormatter::new(out).map(|mut text| driver.firmware_version(&mut text));
}

/// # Safety
///
/// `device` and `change` are valid.
unsafe extern "C" fn modify_device(
    device: *mut bindings::ib_device,
    mask: c_int,
    change: *mut bindings::ib_device_modify,
) -> c_int {
    if mask != bindings::ib_device_modify_flags_IB_DEVICE_MODIFY_NODE_DESC as c_int {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: The caller vouches for both. The core reads the field at any time, and never past
    // its end, so the write is volatile.
    unsafe { (&raw mut (*device).node_desc).write_volatile((*change).node_desc) };
    0
}
