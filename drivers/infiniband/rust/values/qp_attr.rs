// SPDX-License-Identifier: GPL-2.0

//! The attributes that `modify_qp` sets and `query_qp` reads.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{
    access::AccessFlags,
    ah_attr::AhAttr,
    port_attr::Mtu,
    qp::{Cap, SigType, State, Type}, //
};
use crate::bindings;
use kernel::prelude::*;

c_flags! {
    /// The fields of an [`Attr`] that a call concerns: the `attr_mask` of C's verbs.
    Mask(u32);
    /// A bit of `enum ib_qp_attr_mask`, which selects a field of [`Attr`].
    Field {
        /// Selects [`Attr::qp_state`].
        State = ib_qp_attr_mask_IB_QP_STATE,
        /// Selects [`Attr::cur_qp_state`].
        CurState = ib_qp_attr_mask_IB_QP_CUR_STATE,
        /// Selects [`Attr::en_sqd_async_notify`].
        EnSqdAsyncNotify = ib_qp_attr_mask_IB_QP_EN_SQD_ASYNC_NOTIFY,
        /// Selects [`Attr::pkey_index`].
        PkeyIndex = ib_qp_attr_mask_IB_QP_PKEY_INDEX,
        /// Selects [`Attr::port_num`].
        Port = ib_qp_attr_mask_IB_QP_PORT,
        /// Selects [`Attr::qkey`].
        Qkey = ib_qp_attr_mask_IB_QP_QKEY,
        /// Selects [`Attr::rnr_retry`].
        RnrRetry = ib_qp_attr_mask_IB_QP_RNR_RETRY,
        /// Selects [`Attr::sq_psn`].
        SqPsn = ib_qp_attr_mask_IB_QP_SQ_PSN,
        /// Selects [`Attr::cap`].
        Cap = ib_qp_attr_mask_IB_QP_CAP,
        /// Selects [`Attr::qp_access_flags`].
        AccessFlags = ib_qp_attr_mask_IB_QP_ACCESS_FLAGS,
        /// Selects the address vector, [`Attr::ah_attr`].
        Av = ib_qp_attr_mask_IB_QP_AV,
        /// Selects [`Attr::path_mtu`].
        PathMtu = ib_qp_attr_mask_IB_QP_PATH_MTU,
        /// Selects [`Attr::dest_qp_num`].
        DestQpn = ib_qp_attr_mask_IB_QP_DEST_QPN,
        /// Selects [`Attr::rq_psn`].
        RqPsn = ib_qp_attr_mask_IB_QP_RQ_PSN,
        /// Selects [`Attr::timeout`].
        Timeout = ib_qp_attr_mask_IB_QP_TIMEOUT,
        /// Selects [`Attr::retry_cnt`].
        RetryCnt = ib_qp_attr_mask_IB_QP_RETRY_CNT,
        /// Selects [`Attr::min_rnr_timer`].
        MinRnrTimer = ib_qp_attr_mask_IB_QP_MIN_RNR_TIMER,
        /// Selects [`Attr::max_rd_atomic`].
        MaxQpRdAtomic = ib_qp_attr_mask_IB_QP_MAX_QP_RD_ATOMIC,
        /// Selects [`Attr::max_dest_rd_atomic`].
        MaxDestRdAtomic = ib_qp_attr_mask_IB_QP_MAX_DEST_RD_ATOMIC,
    }
}

/// A QP's attributes: `struct ib_qp_attr`.
///
/// In `modify_qp`, a field that the [`Mask`] does not select has its default value.
#[derive(Default)]
pub struct Attr {
    /// The QP's state. In `modify_qp`, it is the state to go to.
    pub qp_state: State,
    /// The state that the caller of `modify_qp` assumes the QP to be in.
    pub cur_qp_state: State,
    /// Whether the QP raises an event when its send queue has drained.
    pub en_sqd_async_notify: bool,
    /// Whether send WRs are still in progress in [`State::Sqd`]. Only `query_qp` uses it.
    pub sq_draining: bool,
    /// The index of the QP's partition in the port's P_Key table.
    pub pkey_index: u16,
    /// The QP's port.
    pub port_num: u32,
    /// The Q_Key that incoming datagrams must carry.
    pub qkey: u32,
    /// How many times a request is retransmitted after an RNR NAK.
    pub rnr_retry: u8,
    /// The PSN of the next packet that the QP sends.
    pub sq_psn: u32,
    /// The sizes of the QP's queues. Only `query_qp` uses it.
    pub cap: Cap,
    /// Which send WRs get a completion. Only `query_qp` uses it, for `struct ib_qp_init_attr`.
    pub sq_sig_type: SigType,
    /// The operations that peers may run through the QP.
    pub qp_access_flags: AccessFlags,
    /// The path to a connected QP's peer.
    pub ah_attr: AhAttr,
    /// The MTU of the path in `ah_attr`, or `None` if none has been set.
    ///
    /// In `modify_qp`, `None` with [`Field::PathMtu`] in the mask means that the caller's value is
    /// not an MTU. The driver chooses the error, because it may not support that field at all.
    pub path_mtu: Option<Mtu>,
    /// The QP number of a connected QP's peer.
    pub dest_qp_num: u32,
    /// The PSN of the next packet that the QP expects.
    pub rq_psn: u32,
    /// The QP waits 4.096 us times 2 to this power for an acknowledgment. With 0 it waits forever.
    pub timeout: u8,
    /// How many times a request is retransmitted after a timeout.
    pub retry_cnt: u8,
    /// InfiniBand's code for how long the peer must wait after an RNR NAK of this QP.
    pub min_rnr_timer: u8,
    /// The largest number of RDMA reads and atomic operations that the QP has outstanding.
    pub max_rd_atomic: u8,
    /// The largest number of RDMA reads and atomic operations that the peer may have outstanding.
    pub max_dest_rd_atomic: u8,
}

impl Attr {
    /// Returns the states before and after a `modify_qp` with these attributes and `mask`.
    ///
    /// `actual_state` is the state that the QP is in. It counts as the state before the
    /// `modify_qp`, unless `mask` selects `cur_qp_state`.
    pub fn transition(&self, actual_state: State, mask: Mask) -> (State, State) {
        let cur_state = if mask.contains(Field::CurState) {
            self.cur_qp_state
        } else {
            actual_state
        };
        let next_state = if mask.contains(Field::State) {
            self.qp_state
        } else {
            cur_state
        };
        (cur_state, next_state)
    }

    /// Copies the fields that `mask` selects. A kernel client need not have initialized the others.
    ///
    /// Fails with `EINVAL` if a state is not a value of `enum ib_qp_state`.
    ///
    /// # Safety
    ///
    /// `raw` is valid for reads, and the fields that `mask` selects are initialized.
    pub(crate) unsafe fn read(raw: *const bindings::ib_qp_attr, mask: Mask) -> Result<Self> {
        /// Reads the C field `$name` if the mask has `$bit`, and gives 0 otherwise. As a state, 0
        /// is `IB_QPS_RESET`, the default.
        macro_rules! selected {
            ($bit:ident, $name:ident) => {
                if mask.contains(Field::$bit) {
                    // SAFETY: `raw` is valid, and the field is initialized since `mask` selects it.
                    unsafe { (*raw).$name }
                } else {
                    0
                }
            };
        }

        let mut attr = Self {
            qp_state: selected!(State, qp_state).try_into()?,
            cur_qp_state: selected!(CurState, cur_qp_state).try_into()?,
            en_sqd_async_notify: selected!(EnSqdAsyncNotify, en_sqd_async_notify) != 0,
            pkey_index: selected!(PkeyIndex, pkey_index),
            port_num: selected!(Port, port_num),
            qkey: selected!(Qkey, qkey),
            rnr_retry: selected!(RnrRetry, rnr_retry),
            sq_psn: selected!(SqPsn, sq_psn),
            qp_access_flags: AccessFlags::from_c_int(selected!(AccessFlags, qp_access_flags)),
            dest_qp_num: selected!(DestQpn, dest_qp_num),
            rq_psn: selected!(RqPsn, rq_psn),
            timeout: selected!(Timeout, timeout),
            retry_cnt: selected!(RetryCnt, retry_cnt),
            min_rnr_timer: selected!(MinRnrTimer, min_rnr_timer),
            max_rd_atomic: selected!(MaxQpRdAtomic, max_rd_atomic),
            max_dest_rd_atomic: selected!(MaxDestRdAtomic, max_dest_rd_atomic),
            ..Self::default()
        };
        if mask.contains(Field::PathMtu) {
            // SAFETY: `raw` is valid, and the field is initialized since `mask` selects it.
            let path_mtu = unsafe { (*raw).path_mtu };
            attr.path_mtu = path_mtu.try_into().ok();
        }
        if mask.contains(Field::Av) {
            // SAFETY: `raw` is valid, so its field is in bounds.
            let ah_attr = unsafe { &raw const (*raw).ah_attr };
            // SAFETY: The address vector is initialized since `mask` selects it.
            attr.ah_attr = unsafe { AhAttr::read(ah_attr) };
        }
        Ok(attr)
    }

    /// Fills in a zeroed `out`.
    pub(crate) fn store(&self, out: &mut bindings::ib_qp_attr) {
        out.qp_state = self.qp_state as u32;
        out.cur_qp_state = self.cur_qp_state as u32;
        out.en_sqd_async_notify = self.en_sqd_async_notify.into();
        out.sq_draining = self.sq_draining.into();
        out.pkey_index = self.pkey_index;
        out.port_num = self.port_num;
        out.qkey = self.qkey;
        out.rnr_retry = self.rnr_retry;
        out.sq_psn = self.sq_psn;
        out.qp_access_flags = self.qp_access_flags.to_c_int();
        if let Some(path_mtu) = self.path_mtu {
            out.path_mtu = path_mtu as u32;
        }
        out.dest_qp_num = self.dest_qp_num;
        out.rq_psn = self.rq_psn;
        out.timeout = self.timeout;
        out.retry_cnt = self.retry_cnt;
        out.min_rnr_timer = self.min_rnr_timer;
        out.max_rd_atomic = self.max_rd_atomic;
        out.max_dest_rd_atomic = self.max_dest_rd_atomic;
        self.cap.store(&mut out.cap);
        self.ah_attr.store(&mut out.ah_attr);
    }
}

/// Returns whether InfiniBand allows a transition, with the attributes that `mask` selects.
///
/// This is `ib_modify_qp_is_ok`. It gives `false` for [`Type::Driver`] and [`Type::Srd`], whose
/// rules only the driver knows.
///
/// # Examples
///
/// ```
/// use rdma::qp::{modify_qp_is_ok, Field, State, Type};
///
/// // To go from RESET to INIT, a UD QP needs a Q_Key, and an RC QP needs access flags instead.
/// let mask = Field::State | Field::PkeyIndex | Field::Port | Field::Qkey;
/// assert!(modify_qp_is_ok(State::Reset, State::Init, Type::Ud, mask));
/// assert!(!modify_qp_is_ok(State::Reset, State::Init, Type::Rc, mask));
/// ```
pub fn modify_qp_is_ok(cur_state: State, next_state: State, qp_type: Type, mask: Mask) -> bool {
    let qp_type = qp_type as u32;
    if qp_type >= bindings::ib_qp_type_IB_QPT_MAX {
        return false;
    }
    // SAFETY: The function indexes its table by both states and the type. Every `State` is in
    // range, and the type has been checked.
    unsafe { bindings::ib_modify_qp_is_ok(cur_state as u32, next_state as u32, qp_type, mask.0) }
}
