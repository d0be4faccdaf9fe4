// SPDX-License-Identifier: GPL-2.0

//! The operations that create, change and destroy completion queues (CQs).
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers. An object is *live* while the Rust part that follows its C structure is
//! initialized. That part holds this crate's data (`extra`) and the driver's (`data`), which
//! `place.fill` builds. `ask_to_destroy` lets the driver refuse a process's call to destroy an
//! object.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{to_status, Adapter};
use crate::{
    bindings,
    device::operations::Operations,
    objects::{
        cq::{CqInit, Extra},
        driver_attrs::DriverAttrs,
        udata::Udata,
        umem::{BufferAttr, UserBuffer}, //
    },
};
use core::ptr;
use kernel::{error::from_result, prelude::*};

/// The ioctl attributes by which a process offers its own memory for a CQ's ring.
const BUFFER_ATTRS: [u32; 5] = [
    bindings::uverbs_attrs_create_cq_cmd_attr_ids_UVERBS_ATTR_CREATE_CQ_BUFFER_LENGTH,
    bindings::uverbs_attrs_create_cq_cmd_attr_ids_UVERBS_ATTR_CREATE_CQ_BUFFER_OFFSET,
    bindings::uverbs_attrs_create_cq_cmd_attr_ids_UVERBS_ATTR_CREATE_CQ_BUFFER_VA,
    bindings::uverbs_attrs_create_cq_cmd_attr_ids_UVERBS_ATTR_CREATE_CQ_BUFFER_FD,
    bindings::uverbs_attrs_create_cq_cmd_attr_ids_UVERBS_ATTR_CREATE_CQ_BUF_UMEM,
];

const TIMESTAMP_COMPLETION: u32 =
    bindings::ib_uverbs_ex_create_cq_flags_IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION;

/// Converts a number of CQEs to the type of `ib_cq.cqe`.
fn cqe_to_c_int(cqe: u32) -> c_int {
    cqe.try_into().unwrap_or(c_int::MAX)
}

/// Returns the memory that a process offers for the ring of a new CQ, if it offers any.
///
/// # Safety
///
/// `attrs` is null, or belongs to the running system call. That call creates a CQ on one of this
/// crate's devices, and outlasts `'a`. `udata` is null if `attrs` is, and is part of it otherwise.
unsafe fn offered_buffer<'a>(
    attrs: *mut bindings::uverbs_attr_bundle,
    udata: *mut bindings::ib_udata,
) -> Option<UserBuffer<'a>> {
    // SAFETY: `udata` is null, or belongs to the running system call.
    let is_offered = unsafe { Udata::has_any_attr(udata, &BUFFER_ATTRS) };
    if !is_offered {
        return None;
    }
    // SAFETY: There are attributes, so `attrs` belongs to the running call, which creates a CQ.
    Some(unsafe { UserBuffer::new(attrs, BufferAttr::CqRing) })
}

impl<T: Operations> Adapter<T> {
    /// Serves both `create_cq` and `create_user_cq`.
    ///
    /// # Safety
    ///
    /// `cq` is the core's allocation for a new CQ of a device of `T`, and `attr` is valid for
    /// reads. `attrs` is null, or belongs to the running system call.
    pub(super) unsafe extern "C" fn create_cq(
        cq: *mut bindings::ib_cq,
        attr: *const bindings::ib_cq_init_attr,
        attrs: *mut bindings::uverbs_attr_bundle,
    ) -> c_int {
        from_result(|| {
            let is_for_process = !attrs.is_null();
            let udata = if is_for_process {
                // SAFETY: `attrs` belongs to the running system call.
                unsafe { bindings::uverbs_attr_bundle_udata(attrs) }
            } else {
                ptr::null_mut()
            };
            // SAFETY: `attrs` is null or this call's, and `udata` has just been taken from it.
            let buffer = unsafe { offered_buffer(attrs, udata) };
            if buffer.is_some() && !T::HAS_CREATE_CQ_WITH_BUFFER {
                return Err(EOPNOTSUPP);
            }

            // SAFETY: `attr` is valid for reads during the call.
            let attr = unsafe { &*attr };
            // SAFETY: The CQ is valid, and the core has set its device.
            let device = unsafe { (*cq).device };
            // SAFETY: The device is valid, and its attributes are constant after registration.
            let has_clock = unsafe { (*device).attrs.timestamp_mask } != 0;
            let timestamp_completion = match attr.flags {
                0 => false,
                TIMESTAMP_COMPLETION if has_clock && is_for_process => true,
                // A driver is told of no other flag, so it would ignore what the caller asks for.
                _ => return Err(EOPNOTSUPP),
            };

            let extra = if is_for_process {
                Extra::for_process()?
            } else {
                Extra::for_kernel_client(cq)?
            };
            let mut init = CqInit {
                cqe: attr.cqe,
                comp_vector: attr.comp_vector,
                timestamp_completion,
                notifier: extra.subscription.notifier().clone(),
            };
            // SAFETY: `cq` is the core's new allocation, and the core destroys a process's CQ
            // before the context of `udata`.
            unsafe {
                Self::create(cq, udata, extra, |driver, user, place| match buffer {
                    Some(buffer) => {
                        let user = user.ok_or(EINVAL)?;
                        place.fill(driver.create_cq_with_buffer(buffer, &mut init, user))
                    }
                    None => place.fill(driver.create_cq(&mut init, user)),
                })
            }?;
            // SAFETY: The CQ is valid, and the core does not read it until this verb returns.
            unsafe { (*cq).cqe = cqe_to_c_int(init.cqe) };

            // SAFETY: The CQ belongs to a device of `T`, and the core keeps the device's state
            // until this callback has returned.
            let state = unsafe { Self::state(cq) };
            // SAFETY: The CQ has just become live.
            let subscription = &unsafe { Self::object(cq) }.extra.subscription;
            // The subscription is the CQ's end of the notifier, by which the driver reports events.
            // From here on, the notifier reaches this CQ's handlers.
            // SAFETY: The subscription is dropped with the CQ's Rust part. That is before the CQ is
            // freed, and before the device's state is dropped.
            unsafe { subscription.open(cq, &state.notify_queue) };
            // A new CQ's events are held back until its handlers can safely run. For a process's
            // CQ, the core sets up all that they use before this verb, so they can run at once. A
            // kernel client's CQ waits for `qp::release_events`.
            if is_for_process {
                subscription.release_events();
            }
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `cq` is a live CQ of a device of `T`, and `udata` belongs to the running system call.
    pub(super) unsafe extern "C" fn resize_user_cq(
        cq: *mut bindings::ib_cq,
        cqe: c_uint,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        from_result(|| {
            // SAFETY: The CQ belongs to a device of `T`, and the core keeps the device's state
            // until this callback has returned.
            let driver = unsafe { Self::driver(cq) };
            // SAFETY: The CQ is live during the call.
            let data = unsafe { Self::data(cq) };
            // SAFETY: `udata` belongs to the running system call.
            let udata = unsafe { Udata::from_raw(udata) }.ok_or(EINVAL)?;
            let new_cqe = driver.resize_user_cq(data, cqe, udata)?;

            // SAFETY: The CQ is valid, so its field is in bounds.
            let field = unsafe { &raw mut (*cq).cqe };
            // SAFETY: The field is valid for writes. The core reads it at any time, so the write is
            // volatile.
            unsafe { field.write_volatile(cqe_to_c_int(new_cqe)) };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `cq` is a live CQ of a device of `T`.
    pub(super) unsafe extern "C" fn modify_cq(
        cq: *mut bindings::ib_cq,
        cq_count: u16,
        cq_period: u16,
    ) -> c_int {
        // SAFETY: The CQ belongs to a device of `T`, and the core keeps the device's state until
        // this callback has returned.
        let driver = unsafe { Self::driver(cq) };
        // SAFETY: The CQ is live during the call.
        let cq = unsafe { Self::data(cq) };
        to_status(driver.modify_cq(cq, cq_count, cq_period))
    }

    /// # Safety
    ///
    /// `cq` is a live CQ of a device of `T`. `message` is valid, and nothing else uses it.
    pub(super) unsafe extern "C" fn fill_res_cq_entry(
        message: *mut bindings::sk_buff,
        cq: *mut bindings::ib_cq,
    ) -> c_int {
        // SAFETY: The CQ belongs to a device of `T`, and the core keeps the device's state until
        // this callback has returned.
        let driver = unsafe { Self::driver(cq) };
        // SAFETY: The core holds the CQ's restrack entry, which keeps the CQ live.
        let cq = unsafe { Self::data(cq) };
        let put_attrs = |attrs: &mut DriverAttrs| driver.fill_res_cq_entry(cq, attrs);
        // SAFETY: `message` is valid, and nothing else uses it.
        to_status(unsafe { DriverAttrs::fill(message, put_attrs) })
    }

    /// Waits for a CQ's handlers, and makes sure that none is called again.
    ///
    /// # Safety
    ///
    /// `cq` is a live CQ of a device of `T`.
    pub(super) unsafe extern "C" fn pre_destroy_cq(cq: *mut bindings::ib_cq) -> c_int {
        // SAFETY: The CQ is live during the call.
        let cq = unsafe { Self::object(cq) };
        cq.extra.subscription.close();
        0
    }

    /// # Safety
    ///
    /// `cq` is a live CQ of a device of `T`. No queue uses it, and the core does not either after
    /// this has succeeded. `udata` is null, or belongs to the running system call.
    pub(super) unsafe extern "C" fn destroy_cq(
        cq: *mut bindings::ib_cq,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `udata` is null, or belongs to the running system call.
            let context = unsafe { Udata::context_of(udata) };
            // SAFETY: The CQ is live. `context` is null or the CQ's own, which outlives it.
            unsafe { Self::ask_to_destroy(cq, context, T::try_destroy_cq) }?;
            // The core calls `pre_destroy_cq` only from `ib_free_cq`. On any other path to here, a
            // handler may still be polling, so call the function here too. Twice does no harm.
            // SAFETY: The CQ is live.
            unsafe { Self::pre_destroy_cq(cq) };
            // SAFETY: The CQ is live, its handlers have returned, and nothing else uses it.
            unsafe { Self::destroy(cq) };
            Ok(0)
        })
    }
}
