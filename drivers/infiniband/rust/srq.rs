// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use crate::{
    bindings,
    device::Device,
    link::{self, Anchor, Link},
    object::{status, Filled, Object, Place},
    outstanding::Outstanding,
    pd::PdObject,
    qp,
    wr::{self, Chain},
    Builder,
    Operations,
    Udata,
    User, //
};
use kernel::{prelude::*, sync::Arc};

/// Those of a kernel client's queue.
type Receives = Option<Arc<Outstanding>>;
pub(crate) type SrqObject<T> =
    Object<bindings::ib_srq, <T as SharedReceive>::Srq, Anchor<bindings::ib_srq, Receives>>;

/// A driver whose queue pairs can share their receives.
pub trait SharedReceive: Operations {
    /// A shared receive queue.
    type Srq: Send + Sync;

    /// Makes a shared receive queue.
    fn create_srq(
        &self,
        init: &mut Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Srq, Error>;

    /// Changes what is not `None`: the least number of receives, and the limit.
    fn modify_srq(
        &self,
        srq: &Self::Srq,
        requests: Option<u32>,
        limit: Option<u32>,
        udata: Option<&Udata>,
    ) -> Result;

    /// [May refuse](crate#destruction) a process's call to destroy a shared receive queue.
    fn try_destroy_srq(&self, _srq: &Self::Srq) -> Result {
        Ok(())
    }

    /// Reads the queue's attributes.
    fn query_srq(&self, srq: &Self::Srq) -> Result<Attr>;

    /// Posts a kernel client's receives, under the rules of
    /// [`KernelVerbs`](crate::KernelVerbs).
    fn post_srq_recv<'a>(srq: &Self::Srq, requests: impl Iterator<Item = wr::Recv<'a>>) -> Result;

    /// Makes a queue pair that takes its receives from `srq`.
    fn create_qp_on(
        &self,
        srq: &Self::Srq,
        init: &mut qp::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Qp, Error>;
}

/// A shared receive queue's attributes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attr {
    /// Outstanding receives.
    pub requests: u32,
    /// Buffers in a receive.
    pub buffers: u32,
    /// [`Event::LimitReached`] is due when fewer receives are left; 0 is never.
    pub limit: u32,
}

c_enum! {
    /// What can happen to a shared receive queue.
    #[non_exhaustive]
    Event {
        /// Fewer receives are left than its limit, which is now 0.
        LimitReached = ib_event_type_IB_EVENT_SRQ_LIMIT_REACHED,
        /// It can no longer be used.
        Fatal = ib_event_type_IB_EVENT_SRQ_ERR,
    }
}

/// Names a shared receive queue, for as long as it exists.
#[derive(Clone)]
pub struct Ref(Arc<Link<bindings::ib_srq, Receives>>);

impl Ref {
    /// Tells the queue's owner of an event. This works in any context.
    ///
    /// The events of a kernel client's queue are held until the client modifies it or makes a QP
    /// on it. Before that a handler may look for it where the client has not stored it yet.
    pub fn report(&self, event: Event) {
        self.0.report(event as u32);
    }
}

impl link::EventSource for bindings::ib_srq {
    unsafe fn deliver(srq: *mut Self, kind: u32) {
        // SAFETY: The SRQ is valid, and these fields do not change.
        let owner = unsafe { ((*srq).device, (*srq).event_handler, (*srq).srq_context) };
        // SAFETY: The SRQ is valid, and the fields are its own.
        unsafe { link::deliver(srq, owner, kind) };
    }
}

/// What a new shared receive queue should be like.
#[non_exhaustive]
pub struct Init<'a, T: Operations> {
    /// The protection domain.
    pub pd: &'a T::Pd,
    /// The least sizes. The driver sets them to those that the queue has, and ignores the limit.
    pub attr: Attr,
    /// For the driver to set: the number by which XRC senders name the queue.
    pub number: u32,
    /// The queue, for its events.
    pub reference: Ref,
}

/// Makes an SRQ of a kind that a family adds. The arguments are those of `create_srq`.
pub(crate) type Maker = unsafe fn(
    *mut bindings::ib_srq,
    &mut bindings::ib_srq_init_attr,
    *mut bindings::ib_udata,
) -> Result<u32>;

impl<T: SharedReceive> Builder<'_, T> {
    /// Offers shared receive queues.
    pub fn shared_receive(mut self) -> Self {
        self.makers().qp_on_srq = Some(create_qp_on::<T>);
        self.with(ops! {
            create_srq: Some(create_srq::<T>),
            modify_srq: Some(modify_srq::<T>),
            query_srq: Some(query_srq::<T>),
            destroy_srq: Some(destroy_srq::<T>),
            post_srq_recv: Some(post_srq_recv::<T>),
            size_ib_srq: size_of::<SrqObject<T>>(),
        })
    }
}

/// Has `build` make the driver's part of an SRQ, and returns the SRQ's number.
///
/// # Safety
///
/// The arguments are those that the core gave to `create_srq` of a device of `T`.
pub(crate) unsafe fn create<T: SharedReceive>(
    srq: *mut bindings::ib_srq,
    raw: &mut bindings::ib_srq_attr,
    udata: *mut bindings::ib_udata,
    build: impl FnOnce(
        &T,
        &mut Init<'_, T>,
        Option<&mut User<'_, T>>,
        Place<'_, T::Srq>,
    ) -> Result<Filled>,
) -> Result<u32> {
    // SAFETY: The core has set the PD, and keeps it live. It passes this call's udata or null.
    let pd = unsafe {
        Udata::refuse_attributes(
            udata,
            &[bindings::uverbs_attrs_create_srq_cmd_attr_ids_UVERBS_ATTR_CREATE_SRQ_BUF_UMEM],
        )?;
        PdObject::<T>::data((*srq).pd)
    };
    let receives = udata
        .is_null()
        .then(|| Outstanding::new(true))
        .transpose()?;
    let anchor = Anchor::new(receives.clone())?;
    let attr = Attr {
        requests: raw.max_wr,
        buffers: raw.max_sge,
        limit: raw.srq_limit,
    };
    let mut init = Init {
        pd,
        attr,
        number: 0,
        reference: Ref(anchor.link()),
    };
    // SAFETY: The core passes an allocation of the size that the table names with its device set,
    // and this call's udata or null. It destroys a user's SRQ before its context.
    unsafe {
        SrqObject::<T>::create(
            srq,
            (*srq).device,
            udata,
            anchor,
            |driver: &T, user, place| build(driver, &mut init, user, place),
        )
    }?;
    // SAFETY: The SRQ is now live.
    let anchor = &unsafe { SrqObject::<T>::get(srq) }.extra;
    // SAFETY: The anchor is dropped with the SRQ's Rust part.
    unsafe { anchor.attach(srq) };
    if !udata.is_null() {
        // SAFETY: It is attached. The core has set up all that its handler for a process uses
        // before calling the driver.
        unsafe { anchor.release_events() };
    }
    receives.inspect(|receives| receives.reserve(init.attr.requests));
    (raw.max_wr, raw.max_sge) = (init.attr.requests, init.attr.buffers);
    Ok(init.number)
}

/// # Safety
///
/// `qp` is the core's allocation for a new QP of a device of `T`. `attr` names live objects of that
/// device, and `udata` is null or belongs to the running system call. The QP has an SRQ.
unsafe fn create_qp_on<T: SharedReceive>(
    qp: *mut bindings::ib_qp,
    attr: &mut bindings::ib_qp_init_attr,
    udata: *mut bindings::ib_udata,
) -> Result {
    // SAFETY: The SRQ is of this device, and the core keeps it live while it makes the QP.
    let srq = unsafe { SrqObject::<T>::get(attr.srq) };
    // SAFETY: A live SRQ is attached, and its creator has had it back since it names it here.
    unsafe { srq.extra.release_events() };
    let shared = srq.extra.extra().clone();
    // SAFETY: The arguments are those that the core gave to `create_qp`.
    unsafe {
        qp::create(qp, attr, udata, shared, |driver: &T, init, user, place| {
            place.fill(driver.create_qp_on(&srq.data, init, user))
        })
    }
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn create_srq<T: SharedReceive>(
    srq: *mut bindings::ib_srq,
    attr: *mut bindings::ib_srq_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The attributes are the caller's own, for the driver to update. The rest is the
    // core's.
    let made = unsafe {
        let attr = &mut *attr;
        match (
            attr.srq_type,
            Device::<T>::state((*srq).device).makers.xrc_srq,
        ) {
            (bindings::ib_srq_type_IB_SRQT_BASIC, _) => create(
                srq,
                &mut attr.attr,
                udata,
                |driver: &T, init, user, place| place.fill(driver.create_srq(init, user)),
            ),
            (bindings::ib_srq_type_IB_SRQT_XRC, Some(make)) => make(srq, attr, udata),
            _ => Err(EOPNOTSUPP),
        }
    };
    status(made.map(drop))
}

/// # Safety
///
/// `srq` is a live SRQ of a device of `T`, `attr` is valid and not shared, and `udata` is null or
/// belongs to the running system call.
unsafe extern "C" fn modify_srq<T: SharedReceive>(
    srq: *mut bindings::ib_srq,
    attr: *mut bindings::ib_srq_attr,
    mask: bindings::ib_srq_attr_mask,
    udata: *mut bindings::ib_udata,
) -> c_int {
    let mask = mask.0;
    let max_wr = bindings::ib_srq_attr_mask::IB_SRQ_MAX_WR.0;
    let limit = bindings::ib_srq_attr_mask::IB_SRQ_LIMIT.0;
    if mask & !(max_wr | limit) != 0 {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: The core passes a live SRQ, the attributes for `mask`, and this call's udata or null.
    let (driver, srq, requests, limit, udata) = unsafe {
        (
            Device::<T>::driver((*srq).device),
            SrqObject::<T>::get(srq),
            (mask & max_wr != 0).then(|| (*attr).max_wr),
            (mask & limit != 0).then(|| (*attr).srq_limit),
            Udata::from_raw(udata),
        )
    };
    // SAFETY: A live SRQ is attached, and its creator has had it back since it modifies it.
    unsafe { srq.extra.release_events() };
    status(
        driver
            .modify_srq(&srq.data, requests, limit, udata)
            .map(|()| {
                if let (Some(receives), Some(requests)) = (srq.extra.extra(), requests) {
                    receives.reserve(requests);
                }
            }),
    )
}

/// # Safety
///
/// `srq` is a live SRQ of a device of `T`, and `out` is valid and not shared.
unsafe extern "C" fn query_srq<T: SharedReceive>(
    srq: *mut bindings::ib_srq,
    out: *mut bindings::ib_srq_attr,
) -> c_int {
    // SAFETY: The core passes a live SRQ.
    let attr = unsafe { Device::<T>::driver((*srq).device).query_srq(SrqObject::<T>::data(srq)) };
    status(attr.map(|attr| {
        let raw = bindings::ib_srq_attr {
            max_wr: attr.requests,
            max_sge: attr.buffers,
            srq_limit: attr.limit,
        };
        // SAFETY: The core passes a place for the answer.
        unsafe { out.write(raw) }
    }))
}

/// # Safety
///
/// `srq` is a live SRQ of a device of `T` that no QP uses, and `udata` is null or belongs to the
/// running system call. Once this succeeds, the core does not use it again.
unsafe extern "C" fn destroy_srq<T: SharedReceive>(
    srq: *mut bindings::ib_srq,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes an SRQ that nothing uses, and frees it next unless this fails.
    unsafe {
        match SrqObject::<T>::ask(srq, (*srq).device, udata, T::try_destroy_srq) {
            Ok(()) => SrqObject::<T>::destroy(srq),
            Err(why) => why.to_errno(),
        }
    }
}

/// # Safety
///
/// `srq` is a live kernel client's SRQ of a device of `T`. `first` is null or starts a valid list
/// of requests, and `bad` is valid for writes.
unsafe extern "C" fn post_srq_recv<T: SharedReceive>(
    srq: *mut bindings::ib_srq,
    first: *const bindings::ib_recv_wr,
    bad: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: The SRQ is live, the client keeps its list valid during the call, and the core always
    // passes a place for the faulty request. A receive is the same on every kind of QP.
    unsafe {
        let srq = SrqObject::<T>::get(srq);
        let Some(outstanding) = srq.extra.extra() else {
            bad.write(first);
            return EINVAL.to_errno();
        };
        let queue = wr::Queue {
            outstanding,
            kind: bindings::ib_qp_type_IB_QPT_RC,
            signal_all: true,
            in_error: false,
        };
        Chain::<T, _>::post(first, queue, bad, |chain| {
            T::post_srq_recv(&srq.data, chain)
        })
    }
}
