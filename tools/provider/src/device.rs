// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How libibverbs finds the provider, and matches it with devices.

use crate::{
    bindings as c, context,
    error::pointer,
    object::{Heap, Object},
};
use ferry_abi::roce::user;
use std::{cell::UnsafeCell, ptr};

struct Constant<T>(T);

// SAFETY: The tables below, and all that they point to, are never written.
unsafe impl<T> Sync for Constant<T> {}

const fn entry(kind: u32, driver_id: u32) -> c::verbs_match_ent {
    c::verbs_match_ent {
        driver_data: ptr::null_mut(),
        u: c::verbs_match_ent__bindgen_ty_1 {
            driver_id: driver_id as u64,
        },
        vendor: 0,
        device: 0,
        kind: kind as u8,
    }
}

static MATCHES: Constant<[c::verbs_match_ent; 2]> = Constant([
    entry(c::VERBS_MATCH_DRIVER_ID, user::DRIVER_ID),
    entry(c::VERBS_MATCH_SENTINEL, 0),
]);

static DRIVER: Constant<c::verbs_device_ops> = Constant(c::verbs_device_ops {
    name: c"ferry".as_ptr(),
    match_min_abi_version: user::UVERBS_ABI_VERSION,
    match_max_abi_version: user::UVERBS_ABI_VERSION,
    match_table: MATCHES.0.as_ptr(),
    static_providers: ptr::null_mut(),
    match_device: None,
    alloc_context: Some(context::alloc),
    import_context: Some(context::import),
    alloc_device: Some(alloc),
    uninit_device: Some(free),
});

#[used]
// SAFETY: The section holds functions to call when the library is loaded, and this is one.
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = register;

extern "C" fn register() {
    // SAFETY: The table lasts, because the library is linked so that it is never unloaded.
    unsafe { c::ferry_register_driver(&DRIVER.0) };
}

#[repr(C)]
#[derive(Default)]
struct Device(UnsafeCell<c::verbs_device>);

// SAFETY: See its definition.
unsafe impl Object for Device {
    type Verbs = c::verbs_device;
}

extern "C" fn alloc(_: *mut c::verbs_sysfs_dev) -> *mut c::verbs_device {
    pointer(|| Ok(Heap::new(Device::default())?.into_verbs()))
}

unsafe extern "C" fn free(device: *mut c::verbs_device) {
    // SAFETY: libibverbs has dropped its last reference to what `alloc` gave it.
    unsafe { Device::free(device) }
}

/// Whether a context is this provider's.
///
/// # Safety
///
/// It is open.
#[inline]
pub(crate) unsafe fn is_ours(context: *mut c::ibv_context) -> bool {
    // SAFETY: Every provider's `ibv_device` is the start of a `verbs_device`.
    ptr::eq(
        unsafe { (*(*context).device.cast::<c::verbs_device>()).ops },
        &DRIVER.0,
    )
}
