// SPDX-License-Identifier: GPL-2.0

//! The operations of the XRC transport: on domains (XRCDs), their SRQs and their target QPs.
//!
//! An XRCD or a target QP can outlive the context that has created it. An mmap entry must not
//! outlive its context, so these two kinds of object must not own one. A driver inserts mmap
//! entries through the udata, and therefore gets no udata for them. Since the driver cannot read
//! the udata, `refuse_request` fails the verb if the process has sent driver data.
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers. An object is *live* while the Rust part that follows its C structure is
//! initialized. That part holds this crate's data (`extra`) and the driver's (`data`), which
//! `place.fill` builds.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::Adapter;
use crate::{
    bindings,
    device::operations::xrc::XrcOperations,
    objects::{qp, qp_ref::Ref, udata::Udata}, //
};
use core::ptr;
use kernel::{error::from_result, prelude::*};

impl<T: XrcOperations> Adapter<T> {
    /// # Safety
    ///
    /// `xrcd` is the core's allocation for a new XRCD of a device of `T`. `udata` is null, or
    /// belongs to the running system call.
    pub(super) unsafe extern "C" fn alloc_xrcd(
        xrcd: *mut bindings::ib_xrcd,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `udata` is null, or belongs to the running system call.
            unsafe { Udata::refuse_request(udata) }?;
            // SAFETY: `xrcd` is the core's new allocation, and the udata is null.
            unsafe {
                Self::create(xrcd, ptr::null_mut(), (), |driver, _, place| {
                    place.fill(driver.alloc_xrcd())
                })
            }?;
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `xrcd` is a live XRCD of a device of `T`. No queue uses it, and the core does not use it
    /// again.
    pub(super) unsafe extern "C" fn dealloc_xrcd(
        xrcd: *mut bindings::ib_xrcd,
        _udata: *mut bindings::ib_udata,
    ) -> c_int {
        // SAFETY: The XRCD is live, and nothing uses it any more.
        unsafe { Self::destroy(xrcd) };
        0
    }

    /// # Safety
    ///
    /// The arguments meet the requirements of [`Self::create_srq`], and the type is `IB_SRQT_XRC`.
    pub(in crate::device) unsafe fn create_xrc_srq(
        srq: *mut bindings::ib_srq,
        attr: &mut bindings::ib_srq_init_attr,
        udata: *mut bindings::ib_udata,
    ) -> Result {
        // SAFETY: For `IB_SRQT_XRC`, the union holds the XRCD.
        let xrcd = unsafe { attr.ext.__bindgen_anon_1.xrc.xrcd };
        let cq = attr.ext.cq;
        if xrcd.is_null() || cq.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: The XRCD belongs to the same device, and is live during the call.
        let xrcd = unsafe { Self::data(xrcd) };
        // SAFETY: The CQ belongs to the same device, and is live during the call.
        let cq = unsafe { Self::data(cq) };

        // SAFETY: The arguments meet the requirements of `create_srq`.
        let srq_num = unsafe {
            Self::create_any_srq(srq, &mut attr.attr, udata, |driver, init, user, place| {
                place.fill(driver.create_xrc_srq(xrcd, cq, init, user))
            })
        }?;
        // SAFETY: The SRQ is valid, and the core does not read `ext` until this verb returns.
        let ext = unsafe { &mut (*srq).ext };
        ext.__bindgen_anon_1.xrc.srq_num = srq_num;
        Ok(())
    }

    /// # Safety
    ///
    /// The arguments meet the requirements of [`Self::create_qp`], and the type is
    /// `IB_QPT_XRC_TGT`.
    pub(in crate::device) unsafe fn create_xrc_tgt_qp(
        qp: *mut bindings::ib_qp,
        attr: &mut bindings::ib_qp_init_attr,
        udata: *mut bindings::ib_udata,
    ) -> Result {
        if attr.xrcd.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: `udata` is null, or belongs to the running system call.
        unsafe { Udata::refuse_request(udata) }?;
        // SAFETY: The XRCD belongs to the same device, and is live during the call.
        let xrcd = unsafe { Self::data(attr.xrcd) };

        // `None` means that the crate keeps no work queues for this QP: a target QP has none that a
        // kernel client could post to.
        let extra = qp::Extra::new(None)?;
        // This is the weak reference by which the driver reports the QP's events. `qp::publish`
        // attaches it to the QP, and sets the QP's number.
        let qp_ref = Ref(extra.link());
        let mut qp_num = 0;
        // SAFETY: `qp` is the core's new allocation, and the udata is null.
        unsafe {
            Self::create(qp, ptr::null_mut(), extra, |driver, _, place| {
                place.fill(driver.create_xrc_tgt_qp(xrcd, qp_ref, &mut qp_num))
            })
        }?;
        // SAFETY: `create` has just made the QP live, with a `T::Qp`. This function has not
        // returned yet, so nothing else can be using the QP.
        unsafe { qp::publish::<T::Qp>(qp, qp_num) }
    }
}
