// SPDX-License-Identifier: GPL-2.0

//! The operations on completion counters, with which a process counts a QP's completions.
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers. An object is *live* while the Rust part that follows its C structure is
//! initialized. `place.fill` builds the driver's data there. `ask_to_destroy` lets the driver
//! refuse a process's call to destroy an object.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{to_status, uobject_context, Adapter};
use crate::{
    bindings,
    device::{operations::comp_cntr::CompCntrOperations, state::Device},
    objects::umem::{BufferAttr, UserBuffer},
    values::comp_cntr::{AttachOps, Entry, ModifyOp, PerEntry}, //
};
use kernel::{error::from_result, prelude::*};

impl<T: CompCntrOperations> Adapter<T> {
    /// # Safety
    ///
    /// `device` is a device of `T`, and `out` is valid for writes.
    pub(super) unsafe extern "C" fn query_comp_cntr_caps(
        device: *mut bindings::ib_device,
        out: *mut bindings::ib_comp_cntr_caps,
        _attrs: *mut bindings::uverbs_attr_bundle,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `device` is a device of `T`, whose driver outlives this callback.
            let driver = unsafe { Device::<T>::driver(device) };
            let caps = driver.query_comp_cntr_caps()?;
            let caps = bindings::ib_comp_cntr_caps {
                max_value: caps.max_value,
                max_counters: caps.max_counters,
                supported_qp_attach_ops: caps.supported_qp_attach_ops.known_bits(),
            };
            // SAFETY: `out` is valid for writes.
            unsafe { out.write(caps) };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `counter` is the core's allocation for a new counter of a device of `T`, and `attrs` belongs
    /// to the running system call.
    pub(super) unsafe extern "C" fn create_comp_cntr(
        counter: *mut bindings::ib_comp_cntr,
        attrs: *mut bindings::uverbs_attr_bundle,
    ) -> c_int {
        let buffer_of = |attr_id: u16| {
            // SAFETY: `attrs` belongs to the running system call, and `Builder::comp_cntr` has
            // added both of `T::BUFFER_ATTR_IDS` to that call's method.
            unsafe { UserBuffer::new(attrs, BufferAttr::Desc(attr_id)) }
        };
        // A counter has two values in the process's memory: the numbers of operations that have
        // succeeded (`comp`) and failed (`err`).
        let buffers = PerEntry {
            comp: buffer_of(T::BUFFER_ATTR_IDS.comp),
            err: buffer_of(T::BUFFER_ATTR_IDS.err),
        };
        // SAFETY: `attrs` belongs to the running system call.
        let udata = unsafe { bindings::uverbs_attr_bundle_udata(attrs) };
        // SAFETY: `counter` is the core's new allocation, and the core destroys a counter before
        // the context of `udata`.
        to_status(unsafe {
            Self::create(counter, udata, (), |driver, user, place| {
                let user = user.ok_or(EINVAL)?;
                place.fill(driver.create_comp_cntr(buffers, user))
            })
        })
    }

    /// # Safety
    ///
    /// `qp` is a live QP of a device of `T`, and not a handle from `ib_open_qp`. `counter` is a
    /// live counter of that device, and `attr` is valid for reads.
    pub(super) unsafe extern "C" fn qp_attach_comp_cntr(
        qp: *mut bindings::ib_qp,
        counter: *mut bindings::ib_comp_cntr,
        attr: *mut bindings::ib_qp_attach_comp_cntr_attr,
    ) -> c_int {
        // SAFETY: The QP belongs to a device of `T`, and the core keeps the device's state until
        // this callback has returned.
        let driver = unsafe { Self::driver(qp) };
        // SAFETY: The QP is live during the call.
        let qp = unsafe { Self::data(qp) };
        // SAFETY: The counter is live during the call.
        let counter = unsafe { Self::data(counter) };
        // SAFETY: `attr` is valid for reads.
        let op_mask = AttachOps::from_raw(unsafe { (*attr).op_mask });
        to_status(driver.qp_attach_comp_cntr(qp, counter, op_mask))
    }

    /// # Safety
    ///
    /// `counter` is a live counter of a device of `T`.
    pub(super) unsafe extern "C" fn modify_comp_cntr(
        counter: *mut bindings::ib_comp_cntr,
        entry: bindings::ib_comp_cntr_entry,
        op: bindings::ib_comp_cntr_modify_op,
        value: u64,
    ) -> c_int {
        from_result(|| {
            // The core passes on whatever numbers the process has given.
            let entry = Entry::try_from(entry.0)?;
            let op = ModifyOp::try_from(op.0)?;
            // SAFETY: The counter belongs to a device of `T`, and the core keeps the device's state
            // until this callback has returned.
            let driver = unsafe { Self::driver(counter) };
            // SAFETY: The counter is live during the call.
            let counter = unsafe { Self::data(counter) };
            driver.modify_comp_cntr(counter, entry, op, value)?;
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `counter` is a live counter of a device of `T`. No QP uses it, and the core does not either
    /// after this has succeeded.
    pub(super) unsafe extern "C" fn destroy_comp_cntr(
        counter: *mut bindings::ib_comp_cntr,
    ) -> c_int {
        from_result(|| {
            // SAFETY: The counter is valid, and its uobject does not change.
            let uobject = unsafe { (*counter).uobject };
            // SAFETY: A counter's uobject is valid for as long as the counter.
            let context = unsafe { uobject_context(uobject) };
            // SAFETY: The counter is live. `context` is the counter's own, which outlives it.
            unsafe { Self::ask_to_destroy(counter, context, T::try_destroy_comp_cntr) }?;
            // SAFETY: The counter is live, and nothing uses it once this verb succeeds.
            unsafe { Self::destroy(counter) };
            Ok(0)
        })
    }
}
