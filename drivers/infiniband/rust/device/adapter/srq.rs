// SPDX-License-Identifier: GPL-2.0

//! The operations on shared receive queues (SRQs).
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers. An object is *live* while the Rust part that follows its C structure is
//! initialized. That part holds this crate's data (`extra`) and the driver's (`data`), which
//! `place.fill` builds. `ask_to_destroy` lets the driver refuse a process's call to destroy an
//! object.
//!
//! The `extra` of an SRQ owns a *link*: the weak reference through which the driver reports events.
//! The link holds events back until `release_events`, and its `payload` records the outstanding WRs
//! of a kernel client's SRQ.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{to_status, Adapter};
use crate::{
    bindings,
    device::operations::{
        srq::{Init, SrqOperations},
        user::User, //
    },
    objects::{
        driver_attrs::DriverAttrs,
        object::{Filled, Place},
        outstanding::{Outstanding, QueueKind},
        srq::{Extra, Ref},
        udata::Udata,
        work_queues::PostTarget,
        wr_list::WrList, //
    },
    values::srq::Attr,
};
use kernel::{error::from_result, prelude::*};

/// The ioctl attributes by which a process offers its own memory for an SRQ's ring.
const BUFFER_ATTRS: [u32; 1] =
    [bindings::uverbs_attrs_create_srq_cmd_attr_ids_UVERBS_ATTR_CREATE_SRQ_BUF_UMEM];

const IB_SRQ_MAX_WR: u32 = bindings::ib_srq_attr_mask::IB_SRQ_MAX_WR.0;
const IB_SRQ_LIMIT: u32 = bindings::ib_srq_attr_mask::IB_SRQ_LIMIT.0;

impl<T: SrqOperations> Adapter<T> {
    /// # Safety
    ///
    /// `srq` is the core's allocation for a new SRQ in a live PD of a device of `T`. `attr` is
    /// valid, nothing else uses it, and the objects that it names are live objects of that device.
    /// `udata` is null, or belongs to the running system call.
    pub(super) unsafe extern "C" fn create_srq(
        srq: *mut bindings::ib_srq,
        attr: *mut bindings::ib_srq_init_attr,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        from_result(|| {
            // SAFETY: The core has set the SRQ's device, and the core keeps the device's state
            // until this callback has returned.
            let state = unsafe { Self::state(srq) };
            // SAFETY: `attr` is valid, and nothing else uses it.
            let attr = unsafe { &mut *attr };
            let create = match attr.srq_type {
                bindings::ib_srq_type_IB_SRQT_BASIC => Self::create_basic_srq,
                bindings::ib_srq_type_IB_SRQT_XRC => {
                    state.features.create_xrc_srq.ok_or(EOPNOTSUPP)?
                }
                _ => return Err(EOPNOTSUPP),
            };
            // SAFETY: The function is the one of this device's driver for this type of SRQ, and the
            // arguments are those of `create_srq`.
            unsafe { create(srq, attr, udata) }?;
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// The arguments meet the requirements of [`Self::create_srq`].
    unsafe fn create_basic_srq(
        srq: *mut bindings::ib_srq,
        attr: &mut bindings::ib_srq_init_attr,
        udata: *mut bindings::ib_udata,
    ) -> Result {
        // SAFETY: The arguments meet the requirements of `create_srq`.
        let _srq_num = unsafe {
            Self::create_any_srq(srq, &mut attr.attr, udata, |driver, init, user, place| {
                place.fill(driver.create_srq(init, user))
            })
        }?;
        Ok(())
    }

    /// Creates an SRQ of either type, and returns its number. `init_data` makes the driver's part.
    ///
    /// # Safety
    ///
    /// `srq` and `udata` meet the requirements of [`Self::create_srq`].
    pub(super) unsafe fn create_any_srq(
        srq: *mut bindings::ib_srq,
        attr: &mut bindings::ib_srq_attr,
        udata: *mut bindings::ib_udata,
        init_data: impl FnOnce(
            &T,
            &mut Init<'_, T>,
            Option<&mut User<'_, T>>,
            Place<'_, T::Srq>,
        ) -> Result<Filled>,
    ) -> Result<u32> {
        // SAFETY: `udata` is null, or belongs to the running system call.
        let offers_buffer = unsafe { Udata::has_any_attr(udata, &BUFFER_ATTRS) };
        if offers_buffer {
            // A driver is not told of the buffer, so it would ignore what the process asks for.
            return Err(EOPNOTSUPP);
        }
        // SAFETY: The SRQ is valid, and the core has set its PD.
        let pd = unsafe { (*srq).pd };

        let is_for_process = !udata.is_null();
        let kernel_wrs = if is_for_process {
            None
        } else {
            Some(Outstanding::new(QueueKind::Recv)?)
        };
        let extra = Extra::new(kernel_wrs)?;
        let mut init = Init::<T> {
            // SAFETY: The PD belongs to the same device, and is live during the call.
            pd: unsafe { Self::data(pd) },
            attr: Attr {
                max_wr: attr.max_wr,
                max_sge: attr.max_sge,
                srq_limit: attr.srq_limit,
            },
            srq_num: 0,
            srq_ref: Ref(extra.link()),
        };
        // SAFETY: `srq` is the core's new allocation, and the core destroys a process's SRQ before
        // the context of `udata`.
        unsafe {
            Self::create(srq, udata, extra, |driver, user, place| {
                init_data(driver, &mut init, user, place)
            })
        }?;

        // SAFETY: The SRQ has just become live.
        let extra = &unsafe { Self::object(srq) }.extra;
        // SAFETY: `extra` is in the SRQ's Rust part, which is dropped before the SRQ is freed.
        unsafe { extra.attach(srq) };
        if is_for_process {
            // SAFETY: The link has just been attached. For a process's SRQ, the core sets up all
            // that its handler uses before it calls the driver.
            unsafe { extra.release_events() };
        }
        if let Some(wrs) = extra.payload() {
            wrs.reserve(init.attr.max_wr);
        }
        attr.max_wr = init.attr.max_wr;
        attr.max_sge = init.attr.max_sge;
        Ok(init.srq_num)
    }

    /// # Safety
    ///
    /// The arguments meet the requirements of [`Self::create_qp`], and `attr` names an SRQ.
    pub(in crate::device) unsafe fn create_qp_with_srq(
        qp: *mut bindings::ib_qp,
        attr: &mut bindings::ib_qp_init_attr,
        udata: *mut bindings::ib_udata,
    ) -> Result {
        // SAFETY: The SRQ belongs to the same device, and is live during the call.
        let srq = unsafe { Self::object(attr.srq) };
        // SAFETY: The link of a created SRQ is attached. The SRQ's creator is using it here, and so
        // has finished setting it up.
        unsafe { srq.extra.release_events() };
        let srq_wrs = srq.extra.payload().clone();
        // SAFETY: The arguments meet the requirements of `create_qp`.
        unsafe {
            Self::create_qp_in_pd(qp, attr, udata, srq_wrs, |driver, init, user, place| {
                place.fill(driver.create_qp_with_srq(&srq.data, init, user))
            })
        }
    }

    /// # Safety
    ///
    /// `srq` is a live SRQ of a device of `T`. `attr` is valid for reads of the fields that `mask`
    /// selects. `udata` is null, or belongs to the running system call.
    pub(super) unsafe extern "C" fn modify_srq(
        srq: *mut bindings::ib_srq,
        attr: *mut bindings::ib_srq_attr,
        mask: bindings::ib_srq_attr_mask,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        from_result(|| {
            if mask.0 & !(IB_SRQ_MAX_WR | IB_SRQ_LIMIT) != 0 {
                return Err(EOPNOTSUPP);
            }
            let mut max_wr = None;
            if mask.0 & IB_SRQ_MAX_WR != 0 {
                // SAFETY: `attr` is valid, and the field is initialized since `mask` selects it.
                max_wr = Some(unsafe { (*attr).max_wr });
            }
            let mut srq_limit = None;
            if mask.0 & IB_SRQ_LIMIT != 0 {
                // SAFETY: `attr` is valid, and the field is initialized since `mask` selects it.
                srq_limit = Some(unsafe { (*attr).srq_limit });
            }

            // SAFETY: The SRQ belongs to a device of `T`, and the core keeps the device's state
            // until this callback has returned.
            let driver = unsafe { Self::driver(srq) };
            // SAFETY: The SRQ is live during the call.
            let srq = unsafe { Self::object(srq) };
            // SAFETY: `udata` is null, or belongs to the running system call.
            let udata = unsafe { Udata::from_raw(udata) };
            // SAFETY: The link of a created SRQ is attached. The SRQ's creator is modifying it, and
            // so has finished setting it up.
            unsafe { srq.extra.release_events() };
            driver.modify_srq(&srq.data, max_wr, srq_limit, udata)?;

            if let (Some(wrs), Some(max_wr)) = (srq.extra.payload(), max_wr) {
                wrs.reserve(max_wr);
            }
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `srq` is a live SRQ of a device of `T`, and `out` is valid for writes.
    pub(super) unsafe extern "C" fn query_srq(
        srq: *mut bindings::ib_srq,
        out: *mut bindings::ib_srq_attr,
    ) -> c_int {
        from_result(|| {
            // SAFETY: The SRQ belongs to a device of `T`, and the core keeps the device's state
            // until this callback has returned.
            let driver = unsafe { Self::driver(srq) };
            // SAFETY: The SRQ is live during the call.
            let srq = unsafe { Self::data(srq) };
            let attr = driver.query_srq(srq)?;
            let attr = bindings::ib_srq_attr {
                max_wr: attr.max_wr,
                max_sge: attr.max_sge,
                srq_limit: attr.srq_limit,
            };
            // SAFETY: `out` is valid for writes.
            unsafe { out.write(attr) };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `srq` is a live SRQ of a device of `T`. `first_wr` is null, or starts a list of WRs that are
    /// valid until they complete. `bad_wr` is valid for writes.
    pub(super) unsafe extern "C" fn post_srq_recv(
        srq: *mut bindings::ib_srq,
        first_wr: *const bindings::ib_recv_wr,
        bad_wr: *mut *const bindings::ib_recv_wr,
    ) -> c_int {
        // SAFETY: The SRQ is live during the call.
        let srq = unsafe { Self::object(srq) };
        let Some(outstanding) = srq.extra.payload() else {
            // SAFETY: `bad_wr` is valid for writes.
            unsafe { bad_wr.write(first_wr) };
            return EINVAL.to_errno();
        };
        let target = PostTarget::srq(outstanding);
        // SAFETY: The list is being posted to this SRQ, and `bad_wr` is valid for writes.
        unsafe {
            WrList::<T, _>::post(first_wr, target, bad_wr, |wrs| {
                T::post_srq_recv(&srq.data, wrs)
            })
        }
    }

    /// # Safety
    ///
    /// `srq` is a live SRQ of a device of `T`. `message` is valid, and nothing else uses it.
    pub(super) unsafe extern "C" fn fill_res_srq_entry(
        message: *mut bindings::sk_buff,
        srq: *mut bindings::ib_srq,
    ) -> c_int {
        // SAFETY: The SRQ belongs to a device of `T`, and the core keeps the device's state until
        // this callback has returned.
        let driver = unsafe { Self::driver(srq) };
        // SAFETY: The core holds the SRQ's restrack entry, which keeps the SRQ live.
        let srq = unsafe { Self::data(srq) };
        let put_attrs = |attrs: &mut DriverAttrs| driver.fill_res_srq_entry(srq, attrs);
        // SAFETY: `message` is valid, and nothing else uses it.
        to_status(unsafe { DriverAttrs::fill(message, put_attrs) })
    }

    /// # Safety
    ///
    /// `srq` is a live SRQ of a device of `T`. No QP uses it, and the core does not either after
    /// this has succeeded. `udata` is null, or belongs to the running system call.
    pub(super) unsafe extern "C" fn destroy_srq(
        srq: *mut bindings::ib_srq,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `udata` is null, or belongs to the running system call.
            let context = unsafe { Udata::context_of(udata) };
            // SAFETY: The SRQ is live. `context` is null or the SRQ's own, which outlives it.
            unsafe { Self::ask_to_destroy(srq, context, T::try_destroy_srq) }?;
            // SAFETY: The SRQ is live, and nothing uses it once this verb succeeds.
            unsafe { Self::destroy(srq) };
            Ok(0)
        })
    }
}
