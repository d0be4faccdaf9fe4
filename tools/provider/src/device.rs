// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The provider's entry point: the provider registers with libibverbs, which matches it with the
//! devices of `ferry.ko`, and calls this module to open and close them.

use crate::{
    bindings as c,
    command::UverbsBuffer,
    context::{self, Context, DeviceInfo},
    error::{EOPNOTSUPP, EPROTO, Errno, Result, return_pointer, to_result},
    mapping::Mapping,
    object::{HeapBox, VerbsObject},
    ops,
};
use ferry_abi::roce::{
    self,
    user::{AllocUcontextCmd, AllocUcontextResp, DRIVER_ID, UVERBS_ABI_VERSION},
};
use std::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
    io::{self, Write},
    ptr,
};

/// Lets a C table that holds pointers be a `static`.
struct ReadOnly<T>(T);

// SAFETY: The only values of this type are `MATCH_TABLE` and `DEVICE_OPS`. Neither they nor what
// they point to is ever written.
unsafe impl<T> Sync for ReadOnly<T> {}

const fn match_entry(kind: u32, driver_id: u32) -> c::verbs_match_ent {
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

/// Matches the devices whose driver has Ferry's ID. The sentinel ends the table, and its ID is not
/// used.
static MATCH_TABLE: ReadOnly<[c::verbs_match_ent; 2]> = ReadOnly([
    match_entry(c::VERBS_MATCH_DRIVER_ID, DRIVER_ID),
    match_entry(c::VERBS_MATCH_SENTINEL, 0),
]);

static DEVICE_OPS: ReadOnly<c::verbs_device_ops> = ReadOnly(c::verbs_device_ops {
    name: c"ferry".as_ptr(),
    match_min_abi_version: UVERBS_ABI_VERSION,
    match_max_abi_version: UVERBS_ABI_VERSION,
    match_table: MATCH_TABLE.0.as_ptr(),
    static_providers: ptr::null_mut(),
    match_device: None,
    alloc_context: Some(alloc_context),
    import_context: Some(import_context),
    alloc_device: Some(alloc_device),
    uninit_device: Some(uninit_device),
});

/// Has the dynamic loader call [`register_driver`] when it loads the library.
#[cfg(not(test))]
#[used]
// SAFETY: `.init_array` holds pointers to C functions that need no arguments, and this is one.
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = register_driver;

#[cfg(not(test))]
extern "C" fn register_driver() {
    // SAFETY: libibverbs may keep the pointer, because `scripts/provider` links this library with
    // `-z nodelete`, so it is never unloaded.
    unsafe { c::ferry_register_driver(&DEVICE_OPS.0) };
}

/// A device that libibverbs has matched with this provider.
#[repr(C)]
#[derive(Default)]
struct Device(UnsafeCell<c::verbs_device>);

// SAFETY: `Device` is `repr(C)`, and its only field is a `verbs_device` in an `UnsafeCell`.
unsafe impl VerbsObject for Device {
    type Verbs = c::verbs_device;
}

extern "C" fn alloc_device(_sysfs_dev: *mut c::verbs_sysfs_dev) -> *mut c::verbs_device {
    return_pointer(|| Ok(HeapBox::new(Device::default())?.into_verbs()))
}

/// # Safety
///
/// `device` must come from [`alloc_device`], and must not be used again.
unsafe extern "C" fn uninit_device(device: *mut c::verbs_device) {
    // SAFETY: `alloc_device` got `device` from `into_verbs`, and libibverbs has dropped its last
    // reference to it.
    unsafe { Device::free(device) }
}

/// Returns whether `context` belongs to this provider.
///
/// # Safety
///
/// `context` must be an open context of any provider.
#[inline]
pub(crate) unsafe fn is_ferry_context(context: *mut c::ibv_context) -> bool {
    // SAFETY: `context` is open, and its `device` never changes.
    let device = unsafe { (*context).device };
    // SAFETY: Every provider's `ibv_device` is the start of a `verbs_device`, which an open context
    // holds a reference to.
    let device_ops = unsafe { (*device.cast::<c::verbs_device>()).ops };
    ptr::eq(device_ops, &DEVICE_OPS.0)
}

/// Returns the `ibv_context` within `verbs_context`.
fn ibv_context_of(verbs_context: *mut c::verbs_context) -> *mut c::ibv_context {
    let offset = std::mem::offset_of!(c::verbs_context, context);
    verbs_context.wrapping_byte_add(offset).cast()
}

/// Queries the device's attributes, and maps the context's doorbell.
///
/// # Safety
///
/// `verbs_context` must be initialised, and the kernel must have a user context for its file,
/// `cmd_fd`.
unsafe fn read_device_info(
    verbs_context: *mut c::verbs_context,
    cmd_fd: c_int,
    resp: &AllocUcontextResp,
) -> Result<DeviceInfo> {
    let context = ibv_context_of(verbs_context);
    let mut attr = c::ibv_device_attr_ex::default();
    let attr_size = size_of_val(&attr);
    // SAFETY: The kernel has the context's user context, and `attr` has `attr_size` bytes.
    to_result(unsafe { context::query_device_ex(context, ptr::null(), &mut attr, attr_size) })?;
    Ok(DeviceInfo {
        uar: Mapping::device_page(cmd_fd, resp.db_mmap_key)?,
        attr: attr.orig_attr,
        max_inline_data: resp.max_inline_data,
    })
}

/// Creates a context that takes over `cmd_fd`. `connect` is given the initialised `verbs_context`,
/// and creates or queries the kernel's user context.
///
/// # Safety
///
/// `device` must be a device of this provider, and `cmd_fd` an open file of that device.
unsafe fn open_context(
    device: *mut c::ibv_device,
    cmd_fd: c_int,
    connect: impl FnOnce(*mut c::verbs_context) -> Result<AllocUcontextResp>,
) -> Result<*mut c::verbs_context> {
    let size = size_of::<Context>();
    // libibverbs takes the offset of the `verbs_context` in the allocation as a pointer. The offset
    // is 0.
    let offset = ptr::null_mut();
    // SAFETY: `cmd_fd` is a file of `device`, and a `Context` starts with its `verbs_context`.
    let allocation =
        unsafe { c::_verbs_init_and_alloc_context(device, cmd_fd, size, offset, DRIVER_ID) };
    if allocation.is_null() {
        return Err(Errno::last());
    }
    let verbs_context = allocation.cast::<c::verbs_context>();

    let device_info = connect(verbs_context).and_then(|resp| {
        // SAFETY: libibverbs has initialised the context, and `connect` has created or found the
        // kernel's user context.
        unsafe { read_device_info(verbs_context, cmd_fd, &resp) }
    });
    let device_info = match device_info {
        Ok(device_info) => device_info,
        Err(error) => {
            // SAFETY: The context comes from the allocation above, and is not returned.
            unsafe { free_verbs_context(verbs_context) };
            return Err(error);
        }
    };

    // SAFETY: The allocation has the size of a `Context`, so the field lies within it.
    let field = unsafe { &raw mut (*allocation.cast::<Context>()).device };
    // SAFETY: No other thread knows the context yet, and the field holds no value to drop.
    unsafe { field.write(device_info) };
    let context_ops = c::verbs_context_ops {
        free_context: Some(free_context),
        ..ops::context_ops()
    };
    // SAFETY: The context is initialised, and libibverbs copies the table.
    unsafe { c::verbs_set_ops(verbs_context, &context_ops) };
    Ok(verbs_context)
}

/// Closes the file of a context and frees its memory, without dropping its [`DeviceInfo`].
///
/// # Safety
///
/// `verbs_context` must have been allocated by [`open_context`], and must not be used again.
unsafe fn free_verbs_context(verbs_context: *mut c::verbs_context) {
    // SAFETY: `_verbs_init_and_alloc_context` has initialised the context.
    unsafe { c::verbs_uninit_context(verbs_context) };
    // SAFETY: `_verbs_init_and_alloc_context` allocated the context with `calloc`, and nothing uses
    // it again.
    unsafe { libc::free(verbs_context.cast()) };
}

/// Returns the message for the user if `error`, from the uverbs command `GET_CONTEXT`, means that
/// the driver is built for another version of the device's interface.
pub(crate) fn version_mismatch_message(error: Errno) -> Option<String> {
    // `ferry.ko` refuses another version than its own with `EPROTO`, and an `AllocUcontextCmd` that
    // has fields which it does not know with `EOPNOTSUPP`.
    if error != EPROTO && error != EOPNOTSUPP {
        return None;
    }
    Some(format!(
        "libferry: this library is built for version {} of the RoCE device's interface, and the \
         driver is not: rebuild libferry and ferry.ko from the same release of Ferry",
        roce::VERSION
    ))
}

/// Implements `ibv_open_device()`.
///
/// # Safety
///
/// `device` must be a device of this provider, and `cmd_fd` a newly opened file of that device.
unsafe extern "C" fn alloc_context(
    device: *mut c::ibv_device,
    cmd_fd: c_int,
    _private_data: *mut c_void,
) -> *mut c::verbs_context {
    let get_context = |verbs_context| {
        let mut cmd = UverbsBuffer::new(AllocUcontextCmd {
            interface_version: roce::VERSION.into(),
            reserved: 0,
        });
        let mut resp = UverbsBuffer::new(AllocUcontextResp::default());
        // SAFETY: `open_context` has initialised the context, and each buffer is passed with its
        // size.
        let status = unsafe {
            c::ferry_get_context(
                verbs_context,
                cmd.as_mut_ptr(),
                cmd.size(),
                resp.as_mut_ptr(),
                resp.size(),
            )
        };
        if let Some(message) = version_mismatch_message(Errno(status)) {
            // `eprintln!` would abort the program if its standard error cannot be written.
            let _ = writeln!(io::stderr(), "{message}");
        }
        to_result(status)?;
        Ok(resp.driver)
    };
    // SAFETY: `device` belongs to this provider, and `cmd_fd` is a file of it.
    return_pointer(|| unsafe { open_context(device, cmd_fd, get_context) })
}

/// Implements `ibv_import_device()`.
///
/// # Safety
///
/// `device` must be a device of this provider, and `cmd_fd` the file of a context of that device.
unsafe extern "C" fn import_context(
    device: *mut c::ibv_device,
    cmd_fd: c_int,
) -> *mut c::verbs_context {
    let query_context = |verbs_context| {
        let context = ibv_context_of(verbs_context);
        let mut resp = AllocUcontextResp::default();
        let resp_size = size_of_val(&resp);
        // SAFETY: `open_context` has initialised the context, and `resp` has `resp_size` bytes.
        to_result(unsafe { c::ferry_query_context(context, (&raw mut resp).cast(), resp_size) })?;
        Ok(resp)
    };
    // SAFETY: `device` belongs to this provider, and `cmd_fd` is a file of it.
    return_pointer(|| unsafe { open_context(device, cmd_fd, query_context) })
}

/// Implements `ibv_close_device()`.
///
/// # Safety
///
/// `context` must be an open context of this provider. Neither it nor its objects may be used
/// again.
unsafe extern "C" fn free_context(context: *mut c::ibv_context) {
    let context = Context::container_of(context);
    // SAFETY: `open_context` has initialised the whole `Context`, and this is its last use.
    unsafe { context.drop_in_place() };
    // SAFETY: `open_context` has allocated the context, which starts with its `verbs_context`.
    unsafe { free_verbs_context(context.cast()) };
}
