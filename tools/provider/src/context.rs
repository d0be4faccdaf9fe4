// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! An open device: its doorbell and its limits, and the verbs that query it.
//!
//! [`device`](crate::device) creates and frees contexts.

use crate::{
    bindings as c,
    command::UverbsBuffer,
    error::{EINVAL, Result, ensure, return_status, to_result},
    mapping::Mapping,
};
use ferry_abi::roce::CLOCK_OFFSET;
use std::{cell::UnsafeCell, ffi::c_int, io::Write, mem::offset_of};
use zerocopy::IntoBytes;

/// An open device. libibverbs allocates this structure with `calloc()`, and initialises `verbs`.
#[repr(C)]
pub(crate) struct Context {
    verbs: UnsafeCell<c::verbs_context>,
    pub(crate) device: DeviceInfo,
}

/// The provider's part of a [`Context`].
pub(crate) struct DeviceInfo {
    /// The first page of the context's user access region (UAR), with the doorbell and the clock.
    pub(crate) uar: Mapping,
    /// The device's attributes, as they were when the context was opened.
    pub(crate) attr: c::ibv_device_attr,
    pub(crate) max_inline_data: u32,
}

/// The register that tells the device to look at a QP's work queues.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell(*mut u32);

impl Doorbell {
    /// Tells the device that the QP `qp_num` has new WQEs.
    #[inline]
    pub(crate) fn ring(self, qp_num: u32) {
        // SAFETY: `Context::doorbell` requires the context to be open, so its UAR is mapped.
        unsafe { self.0.write_volatile(qp_num) }
    }
}

impl Context {
    /// Returns the address of the `Context` that contains `context`, as `container_of()` does.
    #[inline]
    pub(crate) fn container_of(context: *mut c::ibv_context) -> *mut Self {
        let offset = offset_of!(c::verbs_context, context);
        context.wrapping_byte_sub(offset).cast()
    }

    /// Returns the `Context` that contains `context`.
    ///
    /// # Safety
    ///
    /// `context` must be a context of this provider that stays open for `'a`.
    #[inline]
    pub(crate) unsafe fn from_verbs<'a>(context: *mut c::ibv_context) -> &'a Self {
        // SAFETY: An open context of this provider lies in an initialised `Context`.
        unsafe { &*Self::container_of(context) }
    }

    /// Returns the context's doorbell.
    ///
    /// # Safety
    ///
    /// The result must be used only while the context is open.
    pub(crate) unsafe fn doorbell(&self) -> Doorbell {
        Doorbell(self.device.uar.start().cast())
    }

    /// Reads the device's clock.
    fn read_clock(&self) -> i64 {
        let clock = self.device.uar.start().wrapping_byte_add(CLOCK_OFFSET);
        // SAFETY: The clock is an aligned word in the UAR page, which `self` keeps mapped.
        unsafe { clock.cast::<i64>().read_volatile() }
    }
}

#[cfg(test)]
impl Context {
    /// Creates a context that libibverbs has not initialised, for the unit tests.
    pub(crate) fn without_kernel(device: DeviceInfo) -> Self {
        Self {
            verbs: UnsafeCell::default(),
            device,
        }
    }

    /// Returns the pointer by which verbs refer to this context.
    pub(crate) fn as_verbs(&self) -> *mut c::ibv_context {
        let offset = offset_of!(c::verbs_context, context);
        (&raw const *self)
            .cast_mut()
            .wrapping_byte_add(offset)
            .cast()
    }
}

/// Fails with `EINVAL` unless `size` is within `limit`, which is one of the device's attributes.
pub(crate) fn ensure_within(size: u32, limit: c_int) -> Result {
    ensure(i64::from(size) <= limit.into(), EINVAL)
}

/// Implements `ibv_query_device()` and `ibv_query_device_ex()`.
///
/// # Safety
///
/// `context` must be open, or far enough into its opening that the kernel has its user context:
/// `read_device_info` calls this before the `Context` is complete. `input` must be null or
/// readable, and `attr` must be valid for writing `attr_size` bytes.
pub(crate) unsafe extern "C" fn query_device_ex(
    context: *mut c::ibv_context,
    input: *const c::ibv_query_device_ex_input,
    attr: *mut c::ibv_device_attr_ex,
    attr_size: usize,
) -> c_int {
    return_status(|| {
        let mut resp = c::ib_uverbs_ex_query_device_resp::default();
        let mut resp_size = size_of_val(&resp);
        // SAFETY: `context`, `input` and `attr` are valid, and `resp` has `resp_size` bytes.
        to_result(unsafe {
            c::ibv_cmd_query_device_any(context, input, attr, attr_size, &mut resp, &mut resp_size)
        })?;

        // The kernel packs three numbers, of 32, 16 and 16 bits, into the firmware version, and
        // programs expect text.
        let fw_ver = resp.base.fw_ver;
        let major = fw_ver >> 32;
        let minor = (fw_ver >> 16) as u16;
        let sub_minor = fw_ver as u16;
        // SAFETY: `ibv_cmd_query_device_any` has checked that `attr_size` covers `orig_attr`.
        let fw_ver_text = unsafe { &mut (*attr).orig_attr.fw_ver };
        // `write!` adds no terminating NUL. The string has one all the same, because libibverbs has
        // zeroed the field, and the text is too short to fill it.
        let _ = write!(fw_ver_text.as_mut_bytes(), "{major}.{minor}.{sub_minor}");
        Ok(())
    })
}

/// Implements `ibv_query_port()`.
///
/// # Safety
///
/// `context` must be open, and `attr` must be valid for writing.
pub(crate) unsafe extern "C" fn query_port(
    context: *mut c::ibv_context,
    port_num: u8,
    attr: *mut c::ibv_port_attr,
) -> c_int {
    let mut cmd = UverbsBuffer::core_only();
    // SAFETY: `context` is open, `attr` is writable, and `cmd` is passed with its size.
    unsafe { c::ibv_cmd_query_port(context, port_num, attr, cmd.as_mut_ptr(), cmd.size()) }
}

/// Implements `ibv_query_rt_values_ex()`, which reads the device's clock.
///
/// # Safety
///
/// `context` must be an open context of this provider, and `values` must be valid for reading and
/// writing.
pub(crate) unsafe extern "C" fn query_rt_values(
    context: *mut c::ibv_context,
    values: *mut c::ibv_values_ex,
) -> c_int {
    // SAFETY: `context` is an open context of this provider.
    let context = unsafe { Context::from_verbs(context) };
    // SAFETY: `values` is valid, and the program leaves it alone during the verb.
    let values = unsafe { &mut *values };
    return_status(|| {
        ensure(
            values.comp_mask & !c::IBV_VALUES_MASK_RAW_CLOCK == 0,
            EINVAL,
        )?;
        if values.comp_mask & c::IBV_VALUES_MASK_RAW_CLOCK != 0 {
            // Programs expect all the ticks in `tv_nsec`, where other providers put them.
            values.raw_clock.tv_sec = 0;
            values.raw_clock.tv_nsec = context.read_clock();
        }
        Ok(())
    })
}
