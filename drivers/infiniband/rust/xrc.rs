// SPDX-License-Identifier: GPL-2.0

//! Extended reliable connections: domains, their shared receive queues and their target QPs.
//!
//! A domain and its targets can outlive the process that made them, so neither gets a [`User`]. An
//! initiator is an ordinary QP, of [`qp::Type::XrcInitiator`].

use crate::{
    bindings,
    cq::CqObject,

    object::{status, Object},
    qp::{self, QpObject},
    srq::{self, SharedReceive},
    Builder,
    Udata,
    User, //
};
use core::ptr;
use kernel::prelude::*;

type XrcdObject<T> = Object<bindings::ib_xrcd, <T as Xrc>::Xrcd>;

/// A driver that has XRC.
pub trait Xrc: SharedReceive {
    /// An XRC domain.
    ///
    /// Its destruction cannot be refused: the core would count it as in use for ever.
    type Xrcd: Send + Sync;

    /// Makes a domain.
    fn alloc_xrcd(&self) -> impl PinInit<Self::Xrcd, Error>;

    /// Makes a shared receive queue that the domain's targets fill, and that completes on `cq`.
    fn create_xrc_srq(
        &self,
        xrcd: &Self::Xrcd,
        cq: &Self::Cq,
        init: &mut srq::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Srq, Error>;

    /// Makes a target QP, and sets its `number`.
    fn create_target_qp(
        &self,
        xrcd: &Self::Xrcd,
        reference: qp::Ref,
        number: &mut u32,
    ) -> impl PinInit<Self::Qp, Error>;
}

impl<T: Xrc> Builder<'_, T> {
    /// Offers XRC, and with it shared receive queues.
    pub fn xrc(mut self) -> Self {
        self.makers().xrc_srq = Some(create_srq::<T>);
        self.makers().xrc_target = Some(create_target::<T>);
        self.shared_receive().with(ops! {
            alloc_xrcd: Some(alloc_xrcd::<T>),
            dealloc_xrcd: Some(dealloc_xrcd::<T>),
            size_ib_xrcd: size_of::<XrcdObject<T>>(),
        })
    }
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn alloc_xrcd<T: Xrc>(
    xrcd: *mut bindings::ib_xrcd,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes this call's udata or null.
    if let Err(why) = unsafe { Udata::refuse_request(udata) } {
        return why.to_errno();
    }
    // SAFETY: The core passes an allocation of the size that the table names with its device set.
    status(unsafe {
        XrcdObject::<T>::create(
            xrcd,
            (*xrcd).device,
            ptr::null_mut(),
            (),
            |driver: &T, _, place| place.fill(driver.alloc_xrcd()),
        )
    })
}

/// # Safety
///
/// `xrcd` is a live XRC domain of a device of `T` that no queue uses, and the core does not use it
/// again.
unsafe extern "C" fn dealloc_xrcd<T: Xrc>(
    xrcd: *mut bindings::ib_xrcd,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a domain that nothing uses, and frees it next.
    unsafe { XrcdObject::<T>::destroy(xrcd) }
}

/// # Safety
///
/// `srq` is the core's allocation for a new XRC SRQ of a device of `T`. `attr` names a live domain
/// and CQ of that device, and `udata` is null or belongs to the running system call.
unsafe fn create_srq<T: Xrc>(
    srq: *mut bindings::ib_srq,
    attr: &mut bindings::ib_srq_init_attr,
    udata: *mut bindings::ib_udata,
) -> Result<u32> {
    // SAFETY: For this type the union holds a domain.
    let xrcd = unsafe { attr.ext.__bindgen_anon_1.xrc.xrcd };
    let cq = attr.ext.cq;
    if xrcd.is_null() || cq.is_null() {
        return Err(EINVAL);
    }
    // SAFETY: Both are of this device, and the core keeps them live while it makes the SRQ, which
    // no one else knows of yet.
    unsafe {
        let (xrcd, cq) = (XrcdObject::<T>::data(xrcd), CqObject::<T>::data(cq));
        let number = srq::create(
            srq,
            &mut attr.attr,
            udata,
            |driver: &T, init, user, place| place.fill(driver.create_xrc_srq(xrcd, cq, init, user)),
        )?;
        (*srq).ext.__bindgen_anon_1.xrc.srq_num = number;
        Ok(number)
    }
}

/// # Safety
///
/// `qp` is the core's allocation for a new XRC target of a device of `T`. `attr` names a live
/// domain of that device, and `udata` is null or belongs to the running system call.
unsafe fn create_target<T: Xrc>(
    qp: *mut bindings::ib_qp,
    attr: &mut bindings::ib_qp_init_attr,
    udata: *mut bindings::ib_udata,
) -> Result {
    if attr.xrcd.is_null() {
        return Err(EINVAL);
    }
    let (mut number, anchor) = (0, qp::Anchor::new(None)?);
    let reference = qp::Ref(anchor.link());
    // SAFETY: The core keeps the domain live, and passes this call's udata or null, and an
    // allocation of the size that the table names with its device set.
    unsafe {
        Udata::refuse_request(udata)?;
        let xrcd = XrcdObject::<T>::data(attr.xrcd);
        QpObject::<T>::create(
            qp,
            (*qp).device,
            ptr::null_mut(),
            anchor,
            |driver: &T, _, place| {
                place.fill(driver.create_target_qp(xrcd, reference, &mut number))
            },
        )?;
        qp::publish::<T>(qp, number)
    }
}
