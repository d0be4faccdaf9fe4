// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! An open device: its doorbell, its limits and its table of verbs.

use crate::{
    ah, bindings as c,
    command::Message,
    cq,
    error::{EOPNOTSUPP, Errno, Result, check, ensure, pointer, status},
    memory::Mapping,
    mr, mw, pd, qp, srq, xrcd,
};
use ferry_abi::roce::{
    CLOCK_OFFSET,
    user::{AllocUcontextCmd, AllocUcontextResp, DRIVER_ID},
};
use std::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
    io::Write,
    mem::offset_of,
    ptr,
};
use zerocopy::IntoBytes;

/// libibverbs allocates it, with `malloc`.
#[repr(C)]
pub(crate) struct Context {
    verbs: UnsafeCell<c::verbs_context>,
    doorbell: Mapping,
    /// As they were when the device was opened.
    pub(crate) attributes: c::ibv_device_attr,
    pub(crate) max_inline: u32,
    pub(crate) has_clock: bool,
}

/// Tells the device to look at a QP's queues.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell(*mut u32);

impl Doorbell {
    #[inline]
    pub(crate) fn ring(self, qp: u32) {
        // SAFETY: The page is mapped, by the promise made to `Context::doorbell`.
        unsafe { self.0.write_volatile(qp) }
    }
}

impl Context {
    /// # Safety
    ///
    /// `context` is this provider's, and open for `'a`.
    #[inline]
    pub(crate) unsafe fn from_verbs<'a>(context: *mut c::ibv_context) -> &'a Self {
        // SAFETY: It lies in a `verbs_context`, with which `Self` starts.
        unsafe {
            &*context
                .byte_sub(offset_of!(c::verbs_context, context))
                .cast()
        }
    }

    /// # Safety
    ///
    /// The result is used only while the context is open.
    pub(crate) unsafe fn doorbell(&self) -> Doorbell {
        Doorbell(self.doorbell.start().cast())
    }
}

/// Fails unless `size` is within one of the device's limits.
pub(crate) fn ensure_within(size: u32, limit: c_int) -> Result {
    ensure(i64::from(size) <= limit.into(), crate::error::EINVAL)
}

fn verbs() -> c::verbs_context_ops {
    c::verbs_context_ops {
        advise_mr: Some(c::ibv_cmd_advise_mr),
        alloc_mw: Some(mw::alloc),
        alloc_parent_domain: Some(pd::alloc_parent),
        alloc_pd: Some(pd::alloc),
        alloc_td: Some(pd::alloc_td),
        attach_mcast: Some(c::ibv_cmd_attach_mcast),
        bind_mw: Some(mw::bind),
        close_xrcd: Some(xrcd::close),
        create_ah: Some(ah::create),
        create_cq: Some(cq::create),
        create_cq_ex: Some(cq::create_ex),
        create_qp: Some(qp::create),
        create_qp_ex: Some(qp::create_ex),
        create_srq: Some(srq::create),
        create_srq_ex: Some(srq::create_ex),
        dealloc_mw: Some(mw::dealloc),
        dealloc_pd: Some(pd::dealloc),
        dealloc_td: Some(pd::dealloc_td),
        dereg_mr: Some(mr::deregister),
        destroy_ah: Some(ah::destroy),
        destroy_cq: Some(cq::destroy),
        destroy_qp: Some(qp::destroy),
        destroy_srq: Some(srq::destroy),
        detach_mcast: Some(c::ibv_cmd_detach_mcast),
        free_context: Some(free),
        get_srq_num: Some(srq::number),
        import_mr: Some(mr::import),
        import_pd: Some(pd::import),
        modify_cq: Some(cq::modify),
        modify_qp: Some(qp::modify),
        modify_srq: Some(srq::modify),
        open_qp: Some(qp::open),
        open_xrcd: Some(xrcd::open),
        poll_cq: Some(cq::poll),
        post_recv: Some(qp::post_recv),
        post_send: Some(qp::post_send),
        post_srq_recv: Some(srq::post),
        query_device_ex: Some(query_device),
        query_port: Some(query_port),
        query_qp: Some(qp::query),
        query_rt_values: Some(query_clock),
        query_srq: Some(srq::query),
        reg_dmabuf_mr: Some(mr::register_dmabuf),
        reg_mr: Some(mr::register),
        req_notify_cq: Some(cq::arm),
        rereg_mr: Some(mr::reregister),
        resize_cq: Some(cq::resize),
        unimport_mr: Some(mr::unimport),
        unimport_pd: Some(pd::unimport),
        ..Default::default()
    }
}

/// Makes a context of `fd`, which it takes over. `greet` asks the kernel about it.
///
/// # Safety
///
/// `device` is this provider's, and `fd` is its file.
unsafe fn open(
    device: *mut c::ibv_device,
    fd: c_int,
    greet: impl FnOnce(*mut c::verbs_context) -> Result<AllocUcontextResp>,
) -> Result<*mut c::verbs_context> {
    let (size, offset) = (size_of::<Context>(), ptr::null_mut());
    // SAFETY: A `Context` starts with its `verbs_context`.
    let place = unsafe { c::_verbs_init_and_alloc_context(device, fd, size, offset, DRIVER_ID) };
    ensure(!place.is_null(), Errno::last())?;
    let (context, head) = (place.cast::<Context>(), place.cast::<c::verbs_context>());
    let opened = greet(head).and_then(|response| {
        let mut all = c::ibv_device_attr_ex::default();
        let size = size_of_val(&all);
        // SAFETY: The query needs only the `verbs_context`, which is ready.
        check(unsafe { query_device(&raw mut (*head).context, ptr::null(), &mut all, size) })?;
        let doorbell = Mapping::registers(fd, response.db_mmap_key)?;
        // SAFETY: Nothing else has the context yet. The table is copied.
        unsafe {
            (&raw mut (*context).doorbell).write(doorbell);
            (*context).attributes = all.orig_attr;
            (*context).max_inline = response.max_inline_data;
            (*context).has_clock = all.completion_timestamp_mask != 0;
            c::verbs_set_ops(head, &verbs());
        }
        Ok(head)
    });
    // SAFETY: After a failure only libibverbs' part has been set up.
    opened.inspect_err(|_| unsafe { discard(head) })
}

/// # Safety
///
/// `context` came from libibverbs' allocation in [`open`], and is not used again.
unsafe fn discard(context: *mut c::verbs_context) {
    // SAFETY: By the caller's promise.
    unsafe {
        c::verbs_uninit_context(context);
        libc::free(context.cast());
    }
}

pub(crate) unsafe extern "C" fn alloc(
    device: *mut c::ibv_device,
    fd: c_int,
    _: *mut c_void,
) -> *mut c::verbs_context {
    let greet = |context| {
        let mut command = Message::new(AllocUcontextCmd {
            interface_version: ferry_abi::roce::VERSION.into(),
            reserved: 0,
        });
        let mut response = Message::new(AllocUcontextResp::default());
        let (size, room) = (command.size(), response.size());
        // SAFETY: `open` has set the context up, and the buffers have these sizes.
        check(unsafe {
            c::ferry_get_context(context, command.as_ptr(), size, response.as_ptr(), room)
        })?;
        Ok(response.driver)
    };
    // SAFETY: libibverbs has opened a device that it matched with us.
    pointer(|| unsafe { open(device, fd, greet) })
}

pub(crate) unsafe extern "C" fn import(
    device: *mut c::ibv_device,
    fd: c_int,
) -> *mut c::verbs_context {
    let greet = |context: *mut c::verbs_context| {
        let mut response = AllocUcontextResp::default();
        let (buffer, size) = ((&raw mut response).cast(), size_of_val(&response));
        // SAFETY: `open` has set the context up, and the buffer has this size.
        check(unsafe { c::ferry_query_context(&raw mut (*context).context, buffer, size) })?;
        Ok(response)
    };
    // SAFETY: libibverbs has found `fd` to be of a device that it matched with us.
    pointer(|| unsafe { open(device, fd, greet) })
}

unsafe extern "C" fn free(context: *mut c::ibv_context) {
    // SAFETY: The verbs' contract: `open` made it, and this is its last use.
    unsafe {
        let context = context.byte_sub(offset_of!(c::verbs_context, context));
        context.cast::<Context>().drop_in_place();
        discard(context.cast());
    }
}

unsafe extern "C" fn query_device(
    context: *mut c::ibv_context,
    input: *const c::ibv_query_device_ex_input,
    attributes: *mut c::ibv_device_attr_ex,
    size: usize,
) -> c_int {
    status(|| {
        let mut response = c::ib_uverbs_ex_query_device_resp::default();
        let mut room = size_of_val(&response);
        // SAFETY: The verbs' contract.
        check(unsafe {
            c::ibv_cmd_query_device_any(context, input, attributes, size, &mut response, &mut room)
        })?;
        let version = response.base.fw_ver;
        // SAFETY: The command has checked that `size` covers the field, and has zeroed it.
        let mut text = unsafe { (*attributes).orig_attr.fw_ver.as_mut_bytes() };
        let _ = write!(
            text,
            "{}.{}.{}",
            version >> 32,
            (version >> 16) as u16,
            version as u16
        );
        Ok(())
    })
}

unsafe extern "C" fn query_port(
    context: *mut c::ibv_context,
    port: u8,
    attributes: *mut c::ibv_port_attr,
) -> c_int {
    let mut command = Message::new(());
    // SAFETY: The verbs' contract.
    unsafe { c::ibv_cmd_query_port(context, port, attributes, command.as_ptr(), command.size()) }
}

unsafe extern "C" fn query_clock(
    context: *mut c::ibv_context,
    values: *mut c::ibv_values_ex,
) -> c_int {
    // SAFETY: The verbs' contract.
    let (context, values) = unsafe { (Context::from_verbs(context), &mut *values) };
    status(|| {
        ensure(context.has_clock, EOPNOTSUPP)?;
        ensure(
            values.comp_mask & !c::IBV_VALUES_MASK_RAW_CLOCK == 0,
            crate::error::EINVAL,
        )?;
        if values.comp_mask != 0 {
            // SAFETY: The word is aligned and in the page, which is mapped while the context is open.
            let ticks = unsafe {
                context
                    .doorbell
                    .start()
                    .byte_add(CLOCK_OFFSET)
                    .cast::<i64>()
                    .read_volatile()
            };
            // Programs take this field for the ticks, as other providers give them.
            (values.raw_clock.tv_sec, values.raw_clock.tv_nsec) = (0, ticks);
        }
        Ok(())
    })
}
