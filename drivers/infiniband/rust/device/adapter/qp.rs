// SPDX-License-Identifier: GPL-2.0

//! The operations that create, change and destroy queue pairs (QPs).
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
    device::{
        operations::{qp_init::Init, user::User, Operations, Refused},
        state::{CreateQp, Features}, //
    },
    objects::{
        driver_attrs::DriverAttrs,
        object::{Filled, Place},
        outstanding::Outstanding,
        qp::{self, Extra},
        qp_ref::Ref,
        udata::Udata,
        work_queues::WorkQueues, //
    },
    values::{
        gid::Gid,
        qp::{Cap, SigType, Type},
        qp_attr::{Attr, Field, Mask}, //
    },
};
use kernel::{error::from_result, prelude::*, sync::Arc};

/// The ioctl attributes by which a process offers its own memory for a QP's rings.
const BUFFER_ATTRS: [u32; 3] = [
    bindings::uverbs_attrs_create_qp_cmd_attr_ids_UVERBS_ATTR_CREATE_QP_BUF_UMEM,
    bindings::uverbs_attrs_create_qp_cmd_attr_ids_UVERBS_ATTR_CREATE_QP_RQ_BUF_UMEM,
    bindings::uverbs_attrs_create_qp_cmd_attr_ids_UVERBS_ATTR_CREATE_QP_SQ_BUF_UMEM,
];

impl<T: Operations> Adapter<T> {
    /// # Safety
    ///
    /// `qp` is the core's allocation for a new QP of a device of `T`. `attr` is valid, nothing else
    /// uses it, and the objects that it names are live objects of that device. `udata` is null, or
    /// belongs to the running system call.
    pub(super) unsafe extern "C" fn create_qp(
        qp: *mut bindings::ib_qp,
        attr: *mut bindings::ib_qp_init_attr,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        // SAFETY: The core has set the QP's device, and the core keeps the device's state until
        // this callback has returned.
        let state = unsafe { Self::state(qp) };
        // SAFETY: `attr` is valid, and nothing else uses it.
        let attr = unsafe { &mut *attr };
        // SAFETY: `udata` is null, or belongs to the running system call.
        let offers_buffers = unsafe { Udata::has_any_attr(udata, &BUFFER_ATTRS) };

        // A driver is not told of offered buffers, creation flags or an indirection table, so it
        // would ignore what the caller asks for.
        let create = if offers_buffers || attr.create_flags != 0 || !attr.rwq_ind_tbl.is_null() {
            None
        } else {
            Self::find_qp_creator(&state.features, attr)
        };
        let Some(create) = create else {
            state.driver.note_refusal(Refused::CreateQp);
            return EOPNOTSUPP.to_errno();
        };
        // SAFETY: The function is the one of this device's driver for this kind of QP, and the
        // arguments are those of `create_qp`.
        to_status(unsafe { create(qp, attr, udata) })
    }

    /// Returns the function that creates the kind of QP that `attr` asks for, if the driver has it.
    fn find_qp_creator(features: &Features, attr: &bindings::ib_qp_init_attr) -> Option<CreateQp> {
        let qp_type = Type::try_from(attr.qp_type).ok()?;
        if qp_type == Type::XrcTgt {
            features.create_xrc_tgt_qp
        } else if !attr.srq.is_null() {
            features.create_qp_with_srq
        } else {
            Some(Self::create_qp_without_srq)
        }
    }

    /// # Safety
    ///
    /// The arguments meet the requirements of [`Self::create_qp`].
    unsafe fn create_qp_without_srq(
        qp: *mut bindings::ib_qp,
        attr: &mut bindings::ib_qp_init_attr,
        udata: *mut bindings::ib_udata,
    ) -> Result {
        // SAFETY: The arguments meet the requirements of `create_qp`.
        unsafe {
            Self::create_qp_in_pd(qp, attr, udata, None, |driver, init, user, place| {
                place.fill(driver.create_qp(init, user))
            })
        }
    }

    /// Creates any QP but an XRC target, which has no PD. `init_data` makes the driver's part.
    ///
    /// `srq_wrs` holds the outstanding WRs of the QP's SRQ, if the QP has an SRQ and that SRQ is a
    /// kernel client's.
    ///
    /// # Safety
    ///
    /// `qp`, `attr` and `udata` meet the requirements of [`Self::create_qp`].
    pub(super) unsafe fn create_qp_in_pd(
        qp: *mut bindings::ib_qp,
        attr: &mut bindings::ib_qp_init_attr,
        udata: *mut bindings::ib_udata,
        srq_wrs: Option<Arc<Outstanding>>,
        init_data: impl FnOnce(
            &T,
            &mut Init<'_, T>,
            Option<&mut User<'_, T>>,
            Place<'_, T::Qp>,
        ) -> Result<Filled>,
    ) -> Result {
        let qp_type = Type::try_from(attr.qp_type)?;
        // SAFETY: The QP is valid, and the core has set its PD.
        let pd = unsafe { (*qp).pd };
        let send_cq = attr.send_cq;
        // An XRC initiator has no receive CQ, but `Init` must name one.
        let recv_cq = match qp_type {
            Type::XrcIni => send_cq,
            _ => attr.recv_cq,
        };
        if pd.is_null() || send_cq.is_null() || recv_cq.is_null() {
            return Err(EINVAL);
        }
        let sq_sig_type = SigType::try_from(attr.sq_sig_type).unwrap_or(SigType::ReqWr);

        // Only a kernel client's WRs pass through this crate, which records them in these queues.
        let kernel_queues = if udata.is_null() {
            Some(WorkQueues::new(send_cq, recv_cq, srq_wrs, sq_sig_type)?)
        } else {
            None
        };
        let extra = Extra::new(kernel_queues)?;
        // The link is the weak reference by which the driver names the QP. Its `payload` is
        // `kernel_queues`. The driver could replace `init.qp_ref`, so this function keeps a clone
        // of its own.
        let link = extra.link();
        let mut init = Init::<T> {
            qp_type,
            // SAFETY: The PD belongs to the same device, and is live during the call.
            pd: unsafe { Self::data(pd) },
            // SAFETY: The send CQ belongs to the same device, and is live during the call.
            send_cq: unsafe { Self::data(send_cq) },
            // SAFETY: The receive CQ belongs to the same device, and is live during the call.
            recv_cq: unsafe { Self::data(recv_cq) },
            sq_sig_type,
            cap: Cap::read(&attr.cap),
            qp_num: 0,
            qp_ref: Ref(link.clone()),
        };
        // SAFETY: `qp` is the core's new allocation, and the core destroys a process's QP before
        // the context of `udata`.
        unsafe {
            Self::create(qp, udata, extra, |driver, user, place| {
                init_data(driver, &mut init, user, place)
            })
        }?;
        // Set the QP's number, and attach the link to the QP.
        // SAFETY: The QP has just become live, and the core learns that only from our result.
        unsafe { qp::publish::<T::Qp>(qp, init.qp_num) }?;

        // A kernel client's QP gets room to record as many WRs as the driver has granted.
        if let Some(queues) = &link.payload {
            queues.reserve(&init.cap);
        }
        init.cap.store(&mut attr.cap);
        Ok(())
    }

    /// # Safety
    ///
    /// `qp` is a live QP of a device of `T`. `attr` is valid for reads of the fields that `mask`
    /// selects. `udata` is null, or belongs to the running system call.
    pub(super) unsafe extern "C" fn modify_qp(
        qp: *mut bindings::ib_qp,
        attr: *mut bindings::ib_qp_attr,
        mask: c_int,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        from_result(|| {
            // The events of a new QP and of its CQs are held back until the QP is first modified.
            // SAFETY: The QP is live and of `T`, as are its CQs. Its creator is modifying it, and
            // so has finished setting it up.
            unsafe { qp::release_events::<T::Qp, T::Cq>(qp) };

            // SAFETY: The QP belongs to a device of `T`, and the core keeps the device's state
            // until this callback has returned.
            let driver = unsafe { Self::driver(qp) };
            // SAFETY: The QP is live during the call.
            let qp = unsafe { Self::object(qp) };
            // SAFETY: `udata` is null, or belongs to the running system call.
            let udata = unsafe { Udata::from_raw(udata) };
            let mask = Mask::from_raw(mask as u32);
            // SAFETY: `attr` is valid for reads of the fields that `mask` selects.
            let attr = unsafe { Attr::read(attr, mask) }?;
            driver.modify_qp(&qp.data, &attr, mask, udata)?;

            if mask.contains(Field::State) {
                if let Some(queues) = qp.extra.payload() {
                    queues.set_state(attr.qp_state);
                }
            }
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `qp` is a live QP of a device of `T`. `out_attr` and `out_init_attr` are valid for writes,
    /// and nothing else uses them.
    pub(super) unsafe extern "C" fn query_qp(
        qp: *mut bindings::ib_qp,
        out_attr: *mut bindings::ib_qp_attr,
        mask: c_int,
        out_init_attr: *mut bindings::ib_qp_init_attr,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `out_attr` is valid for writes.
            unsafe { out_attr.write_bytes(0, 1) };
            // SAFETY: Zeros are a valid `ib_qp_attr`, and nothing else uses `out_attr`.
            let out_attr = unsafe { &mut *out_attr };
            // SAFETY: `out_init_attr` is valid for writes.
            unsafe { out_init_attr.write_bytes(0, 1) };
            // SAFETY: Zeros are a valid `ib_qp_init_attr`, and nothing else uses `out_init_attr`.
            let out_init_attr = unsafe { &mut *out_init_attr };

            // SAFETY: The QP belongs to a device of `T`, and the core keeps the device's state
            // until this callback has returned.
            let driver = unsafe { Self::driver(qp) };
            // SAFETY: The QP is live during the call.
            let data = unsafe { Self::data(qp) };
            let attr = driver.query_qp(data, Mask::from_raw(mask as u32))?;

            attr.store(out_attr);
            attr.cap.store(&mut out_init_attr.cap);
            out_init_attr.sq_sig_type = attr.sq_sig_type as u32;
            // SAFETY: The QP is valid, and its type does not change.
            out_init_attr.qp_type = unsafe { (*qp).qp_type };
            // SAFETY: The QP is valid, and its handler's context does not change.
            out_init_attr.qp_context = unsafe { (*qp).qp_context };
            // SAFETY: The QP is valid, and its send CQ does not change.
            out_init_attr.send_cq = unsafe { (*qp).send_cq };
            // SAFETY: The QP is valid, and its receive CQ does not change.
            out_init_attr.recv_cq = unsafe { (*qp).recv_cq };
            // SAFETY: The QP is valid, and its SRQ does not change.
            out_init_attr.srq = unsafe { (*qp).srq };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `qp` is a live QP of a device of `T`, and `gid` is valid for reads.
    pub(super) unsafe extern "C" fn attach_mcast(
        qp: *mut bindings::ib_qp,
        gid: *mut bindings::ib_gid,
        _lid: u16,
    ) -> c_int {
        // SAFETY: The QP belongs to a device of `T`, and the core keeps the device's state until
        // this callback has returned.
        let driver = unsafe { Self::driver(qp) };
        // SAFETY: The QP is live during the call.
        let qp = unsafe { Self::data(qp) };
        // SAFETY: `gid` is valid for reads.
        let gid = unsafe { Gid::read(gid) };
        to_status(driver.attach_mcast(qp, gid))
    }

    /// # Safety
    ///
    /// `qp` is a live QP of a device of `T`, and `gid` is valid for reads.
    pub(super) unsafe extern "C" fn detach_mcast(
        qp: *mut bindings::ib_qp,
        gid: *mut bindings::ib_gid,
        _lid: u16,
    ) -> c_int {
        // SAFETY: The QP belongs to a device of `T`, and the core keeps the device's state until
        // this callback has returned.
        let driver = unsafe { Self::driver(qp) };
        // SAFETY: The QP is live during the call.
        let qp = unsafe { Self::data(qp) };
        // SAFETY: `gid` is valid for reads.
        let gid = unsafe { Gid::read(gid) };
        driver.detach_mcast(qp, gid);
        0
    }

    /// # Safety
    ///
    /// `qp` is a live QP of a device of `T`, and not a handle from `ib_open_qp`. `message` is
    /// valid, and nothing else uses it.
    pub(super) unsafe extern "C" fn fill_res_qp_entry(
        message: *mut bindings::sk_buff,
        qp: *mut bindings::ib_qp,
    ) -> c_int {
        // SAFETY: The QP belongs to a device of `T`, and the core keeps the device's state until
        // this callback has returned.
        let driver = unsafe { Self::driver(qp) };
        // SAFETY: The core holds the QP's restrack entry, which keeps the QP live.
        let qp = unsafe { Self::data(qp) };
        let put_attrs = |attrs: &mut DriverAttrs| driver.fill_res_qp_entry(qp, attrs);
        // SAFETY: `message` is valid, and nothing else uses it.
        to_status(unsafe { DriverAttrs::fill(message, put_attrs) })
    }

    /// # Safety
    ///
    /// `qp` is a live QP of a device of `T`. Nothing uses it after this has succeeded. `udata` is
    /// null, or belongs to the running system call.
    pub(super) unsafe extern "C" fn destroy_qp(
        qp: *mut bindings::ib_qp,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `udata` is null, or belongs to the running system call.
            let context = unsafe { Udata::context_of(udata) };
            // SAFETY: The QP is live. `context` is null, or is that of the running system call on
            // the QP's device.
            unsafe { Self::ask_to_destroy(qp, context, T::try_destroy_qp) }?;
            // SAFETY: The QP is live, and nothing uses it once this verb succeeds.
            unsafe { Self::destroy(qp) };
            Ok(0)
        })
    }
}
