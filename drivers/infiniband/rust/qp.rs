// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

mod attr;
mod queues;

pub use attr::{is_valid_transition, Attr, Capacity, Field, Mask, State};
pub(crate) use queues::Queues;

use crate::{
    bindings,
    cq::CqObject,
    device::Device,
    link::{self, Link},
    object::{status, Filled, Object, Place},
    outstanding::Outstanding,
    pd::PdObject,
    Operations,
    Refused,
    Udata,
    User, //
};
use kernel::{prelude::*, sync::Arc};

/// With the queues of a kernel client's QP.
pub(crate) type Anchor = link::Anchor<bindings::ib_qp, Option<KBox<Queues>>>;
pub(crate) type QpObject<T> = Object<bindings::ib_qp, <T as Operations>::Qp, Anchor>;

/// The attributes by which a process offers memory of its own for the rings.
const OWN_BUFFERS: [u32; 3] = [
    bindings::uverbs_attrs_create_qp_cmd_attr_ids_UVERBS_ATTR_CREATE_QP_BUF_UMEM,
    bindings::uverbs_attrs_create_qp_cmd_attr_ids_UVERBS_ATTR_CREATE_QP_RQ_BUF_UMEM,
    bindings::uverbs_attrs_create_qp_cmd_attr_ids_UVERBS_ATTR_CREATE_QP_SQ_BUF_UMEM,
];
const MAX_NUMBER: u32 = (1 << 24) - 1;

c_enum! {
    /// A queue pair's transport.
    #[non_exhaustive]
    Type {
        /// Reliable connection.
        Rc = ib_qp_type_IB_QPT_RC,
        /// Unreliable connection.
        Uc = ib_qp_type_IB_QPT_UC,
        /// Unreliable datagram.
        Ud = ib_qp_type_IB_QPT_UD,
        /// Management datagrams. Only the core makes one, and its number must be 1.
        Gsi = ib_qp_type_IB_QPT_GSI,
        /// The sending half of XRC. It has no receives, and its `recv_cq` is its `send_cq`.
        XrcInitiator = ib_qp_type_IB_QPT_XRC_INI,
        /// The receiving half of XRC. Only [`Xrc`](crate::Xrc) makes one.
        XrcTarget = ib_qp_type_IB_QPT_XRC_TGT,
        /// A user's QP whose transport is named in the driver's own request.
        Driver = ib_qp_type_IB_QPT_DRIVER,
        /// A kernel client's QP of a datagram transport that the driver defines.
        ///
        /// Its sends are `struct ib_srd_wr`, and its reads and writes `struct ib_srd_rdma_wr`, of
        /// `include/rdma/efa_verbs.h`. A write without buffers, which is how the core drains a
        /// queue, has neither destination nor address.
        DriverDatagram = ib_qp_type_IB_QPT_RESERVED1,
    }
}

c_enum! {
    /// What can happen to a queue pair.
    #[non_exhaustive]
    Event {
        /// It has entered the error state, and no completion says why.
        Fatal = ib_event_type_IB_EVENT_QP_FATAL,
        /// The same, because a peer's request was invalid.
        InvalidRequest = ib_event_type_IB_EVENT_QP_REQ_ERR,
        /// The same, because a peer's request had no access.
        AccessError = ib_event_type_IB_EVENT_QP_ACCESS_ERR,
        /// It has had its first request while it was ready to receive.
        Established = ib_event_type_IB_EVENT_COMM_EST,
        /// Its send queue has drained.
        Drained = ib_event_type_IB_EVENT_SQ_DRAINED,
        /// It takes no more receives from its shared queue.
        LastReceive = ib_event_type_IB_EVENT_QP_LAST_WQE_REACHED,
    }
}

/// Names a queue pair in [completions](crate::wc::Completions) and events, for as long as it
/// exists.
#[derive(Clone)]
pub struct Ref(pub(crate) Arc<Link<bindings::ib_qp, Option<KBox<Queues>>>>);

impl Ref {
    /// Tells the QP's owner of an event. This works in any context.
    ///
    /// Events are held until the QP is first modified. Before that the core may still be setting
    /// it up, and a handler may look for it where its creator has not stored it yet.
    pub fn report(&self, event: Event) {
        self.0.report(event as u32);
    }
}

impl link::EventSource for bindings::ib_qp {
    unsafe fn deliver(qp: *mut Self, kind: u32) {
        // SAFETY: The QP is valid, and these fields no longer change once it has been made.
        let owner = unsafe { ((*qp).device, (*qp).event_handler, (*qp).qp_context) };
        // SAFETY: The QP is valid, and the fields are its own.
        unsafe { link::deliver(qp, owner, kind) };
    }
}

/// What a new queue pair should be like.
#[non_exhaustive]
pub struct Init<'a, T: Operations> {
    /// The transport.
    pub kind: Type,
    /// The protection domain.
    pub pd: &'a T::Pd,
    /// Where sends complete.
    pub send_cq: &'a T::Cq,
    /// Where receives complete.
    pub recv_cq: &'a T::Cq,
    /// Whether every send is signaled, whatever its flags.
    pub signal_all: bool,
    /// The least sizes. The driver sets them to those that the QP has.
    pub capacity: Capacity,
    /// For the driver to set: the QP's number, of 24 bits.
    pub number: u32,
    /// The QP, for its completions and events.
    pub reference: Ref,
}

pub(crate) fn ops<T: Operations>() -> &'static bindings::ib_device_ops {
    ops! {
        create_qp: Some(create_qp::<T>),
        modify_qp: Some(modify_qp::<T>),
        query_qp: Some(query_qp::<T>),
        destroy_qp: Some(destroy_qp::<T>),
        size_ib_qp: size_of::<QpObject<T>>(),
    }
}

/// Makes a QP of a kind that a family adds. The arguments are those of `create_qp`.
pub(crate) type Maker = unsafe fn(
    *mut bindings::ib_qp,
    &mut bindings::ib_qp_init_attr,
    *mut bindings::ib_udata,
) -> Result;

/// Gives a QP its `number` and ties its [`Ref`] to it. A QP whose number is too large is destroyed.
///
/// # Safety
///
/// `qp` is a QP of a device of `T` whose Rust part has just been made, and that no one else knows
/// of.
pub(crate) unsafe fn publish<T: Operations>(qp: *mut bindings::ib_qp, number: u32) -> Result {
    // SAFETY: The caller vouches for it, and the anchor is dropped with that Rust part.
    unsafe {
        if number > MAX_NUMBER {
            QpObject::<T>::destroy(qp);
            return Err(EIO);
        }
        (*qp).qp_num = number;
        QpObject::<T>::get(qp).extra.attach(qp);
    }
    Ok(())
}

/// Has `build` make the driver's part of a QP that has a PD.
///
/// `shared` has the receives of its SRQ, if that is a kernel client's.
///
/// # Safety
///
/// The arguments are those that the core gave to `create_qp` of a device of `T`.
pub(crate) unsafe fn create<T: Operations>(
    qp: *mut bindings::ib_qp,
    attr: &mut bindings::ib_qp_init_attr,
    udata: *mut bindings::ib_udata,
    shared: Option<Arc<Outstanding>>,
    build: impl FnOnce(
        &T,
        &mut Init<'_, T>,
        Option<&mut User<'_, T>>,
        Place<'_, T::Qp>,
    ) -> Result<Filled>,
) -> Result {
    // SAFETY: The core has set both fields.
    let (device, pd, kind) = unsafe { ((*qp).device, (*qp).pd, attr.qp_type.try_into()?) };
    let recv_cq = if kind == Type::XrcInitiator {
        attr.send_cq
    } else {
        attr.recv_cq
    };
    if pd.is_null() || attr.send_cq.is_null() || recv_cq.is_null() {
        return Err(EINVAL);
    }
    // SAFETY: The three are of this device, and the core keeps them live while it makes the QP.
    let (pd, cqs) = unsafe {
        (
            PdObject::<T>::data(pd),
            [attr.send_cq, recv_cq].map(|cq| CqObject::<T>::data(cq)),
        )
    };
    let signal_all = attr.sq_sig_type == bindings::ib_sig_type_IB_SIGNAL_ALL_WR;
    let queues = || Queues::new([attr.send_cq, recv_cq], shared, signal_all);
    let anchor = Anchor::new(udata.is_null().then(queues).transpose()?)?;
    let mut init = Init::<T> {
        kind,
        pd,
        send_cq: cqs[0],
        recv_cq: cqs[1],
        signal_all,
        capacity: Capacity::read(&attr.cap),
        number: 0,
        reference: Ref(anchor.link()),
    };
    let link = anchor.link();
    // SAFETY: The core passes an allocation of the size that the table names, which it does not
    // touch meanwhile, and this call's udata or null. It destroys a user's QP before its context.
    unsafe {
        QpObject::<T>::create(qp, device, udata, anchor, |driver: &T, user, place| {
            build(driver, &mut init, user, place)
        })?;
        publish::<T>(qp, init.number)?;
    }
    if let Some(queues) = &link.extra {
        queues.reserve(&init.capacity);
    }
    init.capacity.store(&mut attr.cap);
    Ok(())
}

/// # Safety
///
/// `qp` is the core's allocation for a new QP of a device of `T`. `attr` names live objects of that
/// device, and `udata` is null or belongs to the running system call.
unsafe fn create_plain<T: Operations>(
    qp: *mut bindings::ib_qp,
    attr: &mut bindings::ib_qp_init_attr,
    udata: *mut bindings::ib_udata,
) -> Result {
    // SAFETY: The requirements are the same.
    unsafe {
        create(qp, attr, udata, None, |driver: &T, init, user, place| {
            place.fill(driver.create_qp(init, user))
        })
    }
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn create_qp<T: Operations>(
    qp: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core has set the device. The attributes are the caller's own, for us to update.
    let (state, attr) = unsafe { (Device::<T>::state((*qp).device), &mut *attr) };
    // SAFETY: The core passes this call's udata or null.
    let own_buffers = unsafe { Udata::refuse_attributes(udata, &OWN_BUFFERS) }.is_err();
    let maker = match Type::try_from(attr.qp_type) {
        // A driver is told of none of these, so it would ignore what the caller asked for.
        _ if attr.create_flags != 0 || !attr.rwq_ind_tbl.is_null() || own_buffers => None,
        Err(_) => None,
        Ok(Type::XrcTarget) => state.makers.xrc_target,
        Ok(_) if !attr.srq.is_null() => state.makers.qp_on_srq,
        Ok(_) => Some(create_plain::<T> as Maker),
    };
    let Some(maker) = maker else {
        state.driver.note_refusal(Refused::CreateQp);
        return EOPNOTSUPP.to_errno();
    };
    // SAFETY: The arguments are the core's, and the maker is for this device's driver.
    status(unsafe { maker(qp, attr, udata) })
}

/// The driver and its part of a QP.
///
/// # Safety
///
/// `qp` is a live QP of a device of `T`, and an operation on it runs for `'a`.
pub(crate) unsafe fn parts<'a, T: Operations>(qp: *mut bindings::ib_qp) -> (&'a T, &'a T::Qp) {
    // SAFETY: The caller vouches for the QP, and so for its device.
    unsafe { (Device::<T>::driver((*qp).device), QpObject::<T>::data(qp)) }
}

/// Lets the driver reach the handlers of a QP and of its CQs, if it cannot yet.
///
/// # Safety
///
/// `qp` is a live QP of a device of `T`, and its creator has finished making it.
unsafe fn release_events<T: Operations>(qp: *mut bindings::ib_qp) {
    // SAFETY: The QP is live.
    let anchor = &unsafe { QpObject::<T>::get(qp) }.extra;
    // SAFETY: A live QP has been attached, and its creator has finished.
    if !unsafe { anchor.release_events() } {
        return;
    }
    if let Some(queues) = anchor.extra() {
        queues.note_first_modify();
    }
    // SAFETY: The QP is live, and these fields no longer change.
    let cqs = unsafe { [(*qp).send_cq, (*qp).recv_cq] };
    // The QPs of XRC lack one CQ or both.
    for cq in cqs.into_iter().filter(|cq| !cq.is_null()) {
        // SAFETY: A QP's CQs are of its device, and outlive it.
        unsafe { CqObject::<T>::get(cq) }
            .extra
            .subscription
            .release_events();
    }
}

/// # Safety
///
/// `qp` is a live QP of a device of `T`, `attr` is valid for reads, and `udata` is null or belongs
/// to the running system call.
unsafe extern "C" fn modify_qp<T: Operations>(
    qp: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_attr,
    mask: c_int,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a live QP, which its creator has had back since it modifies it.
    unsafe { release_events::<T>(qp) };
    let mask = Mask::from_raw(mask as u32);
    // SAFETY: The core passes a live QP, the attributes for `mask`, and this call's udata or null.
    let ((driver, data), object, attr, udata) = unsafe {
        (
            parts::<T>(qp),
            QpObject::<T>::get(qp),
            attr::read(attr, mask),
            Udata::from_raw(udata),
        )
    };
    status(attr.and_then(|attr| {
        driver.modify_qp(data, &attr, mask, udata)?;
        if let (Some(queues), true) = (object.extra.extra(), mask.contains(Field::State)) {
            queues.enter(attr.state);
        }
        Ok(())
    }))
}

/// # Safety
///
/// `qp` is a live QP of a device of `T`, and `out` and `init` are valid and not shared.
unsafe extern "C" fn query_qp<T: Operations>(
    qp: *mut bindings::ib_qp,
    out: *mut bindings::ib_qp_attr,
    mask: c_int,
    init: *mut bindings::ib_qp_init_attr,
) -> c_int {
    // SAFETY: The core passes a live QP and two places of the caller's own, which hold only
    // integers and pointers and so can be zeroed.
    let ((driver, data), out, init) = unsafe {
        out.write_bytes(0, 1);
        init.write_bytes(0, 1);
        (parts::<T>(qp), &mut *out, &mut *init)
    };
    status(
        driver
            .query_qp(data, Mask::from_raw(mask as u32))
            .map(|attr| {
                attr.store(out);
                if attr.signal_selectively {
                    init.sq_sig_type = bindings::ib_sig_type_IB_SIGNAL_REQ_WR;
                }
                attr.capacity.store(&mut init.cap);
                // SAFETY: The QP is live, and these fields do not change.
                unsafe {
                    init.qp_type = (*qp).qp_type;
                    init.qp_context = (*qp).qp_context;
                    init.send_cq = (*qp).send_cq;
                    init.recv_cq = (*qp).recv_cq;
                    init.srq = (*qp).srq;
                }
            }),
    )
}

/// # Safety
///
/// `qp` is a live QP of a device of `T`, and `udata` is null or belongs to the running system call.
/// Once this succeeds, the core does not use it again.
unsafe extern "C" fn destroy_qp<T: Operations>(
    qp: *mut bindings::ib_qp,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a QP that nothing uses, and frees it next unless this fails.
    unsafe {
        match QpObject::<T>::ask(qp, (*qp).device, udata, T::try_destroy_qp) {
            Ok(()) => QpObject::<T>::destroy(qp),
            Err(why) => why.to_errno(),
        }
    }
}
