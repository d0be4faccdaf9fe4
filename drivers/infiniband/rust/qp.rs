// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

use crate::{
    bindings,
    cq::CqObject,
    device::Device,
    object::{status, Object},
    pd::PdObject,
    Operations,
    Refused,
    Udata, //
};
use core::ptr;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, //
    },
};

pub(crate) type QpObject<T> = Object<bindings::ib_qp, <T as Operations>::Qp, Anchor>;

c_enum! {
    /// A queue pair's transport.
    #[non_exhaustive]
    Type {
        /// Reliable connection.
        Rc = IB_QPT_RC,
        /// Unreliable connection.
        Uc = IB_QPT_UC,
        /// Unreliable datagram.
        Ud = IB_QPT_UD,
        /// A user's QP whose transport is named in the driver's own request.
        Driver = IB_QPT_DRIVER,
        /// A kernel client's QP of a datagram transport that the driver defines.
        ///
        /// Its send requests are `struct ib_ud_wr`. Reads and writes follow that with a `u64`
        /// address and a `u32` key. A write without buffers, which is how the core drains a queue,
        /// has neither destination nor address.
        DriverDatagram = IB_QPT_RESERVED1,
    }
}

c_enum! {
    /// A queue pair's state.
    #[derive(Default)]
    State {
        /// Empty.
        #[default]
        Reset = IB_QPS_RESET,
        /// Takes receives.
        Init = IB_QPS_INIT,
        /// Ready to receive.
        Rtr = IB_QPS_RTR,
        /// Ready to send.
        Rts = IB_QPS_RTS,
        /// Starts no new sends.
        Sqd = IB_QPS_SQD,
        /// A send has failed.
        Sqe = IB_QPS_SQE,
        /// Flushes every request.
        Error = IB_QPS_ERR,
    }
}

c_flags! {
    /// The attributes that a call is about.
    Mask;
    /// A field of [`Attr`].
    Field {
        /// `state`.
        State = IB_QP_STATE,
        /// `current_state`.
        CurrentState = IB_QP_CUR_STATE,
        /// `notify_drained`.
        NotifyDrained = IB_QP_EN_SQD_ASYNC_NOTIFY,
        /// `pkey_index`.
        PkeyIndex = IB_QP_PKEY_INDEX,
        /// `port`.
        Port = IB_QP_PORT,
        /// `qkey`.
        Qkey = IB_QP_QKEY,
        /// `rnr_retry`.
        RnrRetry = IB_QP_RNR_RETRY,
        /// `sq_psn`.
        SqPsn = IB_QP_SQ_PSN,
        /// `capacity`.
        Capacity = IB_QP_CAP,
    }
}

/// How much a queue pair holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// Outstanding send requests.
    pub send_wr: u32,
    /// Outstanding receives.
    pub recv_wr: u32,
    /// Buffers in a send request.
    pub send_sge: u32,
    /// Buffers in a receive.
    pub recv_sge: u32,
    /// Inline bytes in a send request.
    pub inline: u32,
}

impl Capacity {
    fn store(self, raw: &mut bindings::ib_qp_cap) {
        raw.max_send_wr = self.send_wr;
        raw.max_recv_wr = self.recv_wr;
        raw.max_send_sge = self.send_sge;
        raw.max_recv_sge = self.recv_sge;
        raw.max_inline_data = self.inline;
    }
}

/// A queue pair's attributes.
#[derive(Default)]
#[non_exhaustive]
pub struct Attr {
    /// The state, or the one to go to.
    pub state: State,
    /// The state that the caller takes the QP to be in.
    pub current_state: State,
    /// Whether to raise an event when the send queue has drained.
    pub notify_drained: bool,
    /// Whether sends are still running in [`State::Sqd`].
    pub draining: bool,
    /// The partition.
    pub pkey_index: u16,
    /// The port.
    pub port: u32,
    /// The key that incoming datagrams must carry.
    pub qkey: u32,
    /// How often a send is retried when its receiver is not ready.
    pub rnr_retry: u8,
    /// The next packet's sequence number.
    pub sq_psn: u32,
    /// The sizes.
    pub capacity: Capacity,
}

/// Whether InfiniBand lets a QP go between two states, changing what `mask` names.
///
/// It is always `false` for a driver's own transports.
pub fn is_valid_transition(kind: Type, from: State, to: State, mask: Mask) -> bool {
    (kind as u32) < bindings::IB_QPT_MAX
        // SAFETY: The function indexes its table by all three, and each is in range.
        && unsafe { bindings::ib_modify_qp_is_ok(from as u32, to as u32, kind as u32, mask.0) }
}

/// Names a queue pair in [completions](crate::wc::Completions), for as long as the QP exists.
#[derive(Clone)]
pub struct Ref(Arc<Atomic<*mut bindings::ib_qp>>);

impl Ref {
    /// Null once the QP is destroyed.
    pub(crate) fn raw(&self) -> *mut bindings::ib_qp {
        self.0.load(Relaxed)
    }
}

/// Clears a QP's [`Ref`]s when it is dropped.
pub(crate) struct Anchor(Ref);

impl Drop for Anchor {
    fn drop(&mut self) {
        self.0 .0.store(ptr::null_mut(), Relaxed);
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
    /// For the driver to set: the QP's number.
    pub number: u32,
    /// The QP, for its completions.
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

/// # Safety
///
/// As for [`create_qp`].
unsafe fn create<T: Operations>(
    qp: *mut bindings::ib_qp,
    attr: &mut bindings::ib_qp_init_attr,
    udata: *mut bindings::ib_udata,
) -> Result {
    // SAFETY: The core has set both fields.
    let (device, pd) = unsafe { ((*qp).device, (*qp).pd) };
    // A driver is told of none of these, so it would ignore what the caller asked for.
    let plain = attr.create_flags == 0 && attr.srq.is_null() && attr.rwq_ind_tbl.is_null();
    let Some(kind) = Type::try_from(attr.qp_type).ok().filter(|_| plain) else {
        // SAFETY: This is the device whose operation is running.
        unsafe { Device::<T>::driver(device) }.note_refusal(Refused::CreateQp);
        return Err(EOPNOTSUPP);
    };
    if pd.is_null() || attr.send_cq.is_null() || attr.recv_cq.is_null() {
        return Err(EINVAL);
    }
    let reference = Ref(Arc::new(Atomic::new(qp), GFP_KERNEL)?);
    let anchor = Anchor(reference.clone());
    let cap = &attr.cap;
    // SAFETY: The three are of this device, and the core keeps them live while it makes the QP.
    let (pd, send_cq, recv_cq) = unsafe {
        (
            PdObject::<T>::data(pd),
            CqObject::<T>::data(attr.send_cq),
            CqObject::<T>::data(attr.recv_cq),
        )
    };
    let mut init = Init::<T> {
        kind,
        pd,
        send_cq,
        recv_cq,
        signal_all: attr.sq_sig_type == bindings::IB_SIGNAL_ALL_WR,
        capacity: Capacity {
            send_wr: cap.max_send_wr,
            recv_wr: cap.max_recv_wr,
            send_sge: cap.max_send_sge,
            recv_sge: cap.max_recv_sge,
            inline: cap.max_inline_data,
        },
        number: 0,
        reference,
    };
    // SAFETY: The core passes an allocation of the size that the table names, which it does not
    // touch meanwhile, and this call's udata or null. It destroys a user's QP before its context.
    unsafe {
        QpObject::<T>::create(qp, device, udata, anchor, |driver: &T, user, place| {
            place.fill(driver.create_qp(&mut init, user))
        })?;
        (*qp).qp_num = init.number;
    }
    init.capacity.store(&mut attr.cap);
    Ok(())
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn create_qp<T: Operations>(
    qp: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The attributes are the caller's own, for the driver to update.
    status(unsafe { create::<T>(qp, &mut *attr, udata) })
}

/// Reads the fields that `mask` names. A kernel client need not have initialised the others.
///
/// # Safety
///
/// `raw` is valid, and so are the fields that `mask` names.
unsafe fn read_attr(raw: *const bindings::ib_qp_attr, mask: Mask) -> Result<Attr> {
    macro_rules! named {
        ($field:ident, $c:ident) => {
            if mask.contains(Field::$field) {
                // SAFETY: The caller vouches for the fields that `mask` names.
                unsafe { (*raw).$c }
            } else {
                0
            }
        };
    }
    Ok(Attr {
        state: named!(State, qp_state).try_into()?,
        current_state: named!(CurrentState, cur_qp_state).try_into()?,
        notify_drained: named!(NotifyDrained, en_sqd_async_notify) != 0,
        pkey_index: named!(PkeyIndex, pkey_index),
        port: named!(Port, port_num),
        qkey: named!(Qkey, qkey),
        rnr_retry: named!(RnrRetry, rnr_retry),
        sq_psn: named!(SqPsn, sq_psn),
        ..Attr::default()
    })
}

/// The driver and its part of a QP.
///
/// # Safety
///
/// `qp` is a live QP of a device of `T`, and an operation on it runs for `'a`.
unsafe fn parts<'a, T: Operations>(qp: *mut bindings::ib_qp) -> (&'a T, &'a T::Qp) {
    // SAFETY: The caller vouches for the QP, and so for its device.
    unsafe { (Device::<T>::driver((*qp).device), QpObject::<T>::data(qp)) }
}

/// # Safety
///
/// As for [`create_qp`].
unsafe extern "C" fn modify_qp<T: Operations>(
    qp: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_attr,
    mask: c_int,
    udata: *mut bindings::ib_udata,
) -> c_int {
    let mask = Mask::from_raw(mask as u32);
    // SAFETY: The core passes a live QP, the attributes for `mask`, and this call's udata or null.
    let ((driver, qp), attr, udata) = unsafe {
        (
            parts::<T>(qp),
            read_attr(attr, mask),
            Udata::from_raw(udata),
        )
    };
    status(attr.and_then(|attr| driver.modify_qp(qp, &attr, mask, udata)))
}

/// # Safety
///
/// As for [`create_qp`].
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
                out.qp_state = attr.state as u32;
                out.cur_qp_state = attr.current_state as u32;
                out.en_sqd_async_notify = attr.notify_drained.into();
                out.sq_draining = attr.draining.into();
                out.pkey_index = attr.pkey_index;
                out.port_num = attr.port;
                out.qkey = attr.qkey;
                out.rnr_retry = attr.rnr_retry;
                out.sq_psn = attr.sq_psn;
                attr.capacity.store(&mut out.cap);
                attr.capacity.store(&mut init.cap);
                // SAFETY: The QP is live, and these fields do not change.
                unsafe {
                    init.qp_type = (*qp).qp_type;
                    init.qp_context = (*qp).qp_context;
                    init.send_cq = (*qp).send_cq;
                    init.recv_cq = (*qp).recv_cq;
                }
            }),
    )
}

/// # Safety
///
/// As for [`create_qp`].
unsafe extern "C" fn destroy_qp<T: Operations>(
    qp: *mut bindings::ib_qp,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a QP that nothing uses, and frees it next.
    unsafe { QpObject::<T>::destroy(qp) }
}
