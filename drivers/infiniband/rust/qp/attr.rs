// SPDX-License-Identifier: GPL-2.0

//! A queue pair's attributes, and their way from and to C.

use super::Type;
use crate::{bindings, AccessFlags, AhAttr};
use kernel::prelude::*;

c_enum! {
    /// A queue pair's state.
    #[derive(Default)]
    State {
        /// Empty.
        #[default]
        Reset = ib_qp_state_IB_QPS_RESET,
        /// Takes receives.
        Init = ib_qp_state_IB_QPS_INIT,
        /// Ready to receive.
        Rtr = ib_qp_state_IB_QPS_RTR,
        /// Ready to send.
        Rts = ib_qp_state_IB_QPS_RTS,
        /// Starts no new sends.
        Sqd = ib_qp_state_IB_QPS_SQD,
        /// A send has failed.
        Sqe = ib_qp_state_IB_QPS_SQE,
        /// Flushes every request.
        Error = ib_qp_state_IB_QPS_ERR,
    }
}

c_flags! {
    /// The attributes that a call is about.
    Mask(u32);
    /// A field of [`Attr`].
    Field {
        /// `state`.
        State = ib_qp_attr_mask_IB_QP_STATE,
        /// `current_state`.
        CurrentState = ib_qp_attr_mask_IB_QP_CUR_STATE,
        /// `notify_drained`.
        NotifyDrained = ib_qp_attr_mask_IB_QP_EN_SQD_ASYNC_NOTIFY,
        /// `pkey_index`.
        PkeyIndex = ib_qp_attr_mask_IB_QP_PKEY_INDEX,
        /// `port`.
        Port = ib_qp_attr_mask_IB_QP_PORT,
        /// `qkey`.
        Qkey = ib_qp_attr_mask_IB_QP_QKEY,
        /// `rnr_retry`.
        RnrRetry = ib_qp_attr_mask_IB_QP_RNR_RETRY,
        /// `sq_psn`.
        SqPsn = ib_qp_attr_mask_IB_QP_SQ_PSN,
        /// `capacity`.
        Capacity = ib_qp_attr_mask_IB_QP_CAP,
        /// `access`.
        Access = ib_qp_attr_mask_IB_QP_ACCESS_FLAGS,
        /// `path`.
        Path = ib_qp_attr_mask_IB_QP_AV,
        /// `path_mtu`.
        PathMtu = ib_qp_attr_mask_IB_QP_PATH_MTU,
        /// `peer`.
        Peer = ib_qp_attr_mask_IB_QP_DEST_QPN,
        /// `rq_psn`.
        RqPsn = ib_qp_attr_mask_IB_QP_RQ_PSN,
        /// `timeout`.
        Timeout = ib_qp_attr_mask_IB_QP_TIMEOUT,
        /// `retry`.
        Retry = ib_qp_attr_mask_IB_QP_RETRY_CNT,
        /// `rnr_timer`.
        RnrTimer = ib_qp_attr_mask_IB_QP_MIN_RNR_TIMER,
        /// `max_rd_atomic`.
        MaxRdAtomic = ib_qp_attr_mask_IB_QP_MAX_QP_RD_ATOMIC,
        /// `max_dest_rd_atomic`.
        MaxDestRdAtomic = ib_qp_attr_mask_IB_QP_MAX_DEST_RD_ATOMIC,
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
    pub(super) fn read(raw: &bindings::ib_qp_cap) -> Self {
        Self {
            send_wr: raw.max_send_wr,
            recv_wr: raw.max_recv_wr,
            send_sge: raw.max_send_sge,
            recv_sge: raw.max_recv_sge,
            inline: raw.max_inline_data,
        }
    }

    pub(super) fn store(self, raw: &mut bindings::ib_qp_cap) {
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
    /// Whether only the sends that ask for it are signaled. It is only read.
    pub signal_selectively: bool,
    /// What peers may do.
    pub access: AccessFlags,
    /// The way to a connected QP's peer.
    pub path: AhAttr,
    /// That way's MTU is `128 << path_mtu` bytes. It has not been checked.
    pub path_mtu: u32,
    /// The peer's number.
    pub peer: u32,
    /// The sequence number of the packet that is expected next.
    pub rq_psn: u32,
    /// An answer is waited for 4.096 µs times 2 to this power; 0 is for ever.
    pub timeout: u8,
    /// How often a request that has had no answer is retried.
    pub retry: u8,
    /// InfiniBand's code for how long a peer waits when no receive is posted.
    pub rnr_timer: u8,
    /// Reads and atomic operations that the QP may have under way.
    pub max_rd_atomic: u8,
    /// The same for its peer.
    pub max_dest_rd_atomic: u8,
}

impl Attr {
    /// The states before and after a change of what `mask` names, for a QP that is in `current`.
    pub fn transition(&self, current: State, mask: Mask) -> (State, State) {
        let named = |field, state| mask.contains(field).then_some(state);
        let from = named(Field::CurrentState, self.current_state).unwrap_or(current);
        (from, named(Field::State, self.state).unwrap_or(from))
    }

    pub(super) fn store(&self, out: &mut bindings::ib_qp_attr) {
        out.qp_state = self.state as u32;
        out.cur_qp_state = self.current_state as u32;
        out.en_sqd_async_notify = self.notify_drained.into();
        out.sq_draining = self.draining.into();
        out.pkey_index = self.pkey_index;
        out.port_num = self.port;
        out.qkey = self.qkey;
        out.rnr_retry = self.rnr_retry;
        out.sq_psn = self.sq_psn;
        out.qp_access_flags = self.access.to_verb();
        out.path_mtu = self.path_mtu;
        out.dest_qp_num = self.peer;
        out.rq_psn = self.rq_psn;
        out.timeout = self.timeout;
        out.retry_cnt = self.retry;
        out.min_rnr_timer = self.rnr_timer;
        out.max_rd_atomic = self.max_rd_atomic;
        out.max_dest_rd_atomic = self.max_dest_rd_atomic;
        self.capacity.store(&mut out.cap);
        self.path.store(&mut out.ah_attr);
    }
}

/// Whether InfiniBand lets a QP go between two states, changing what `mask` names.
///
/// It is always `false` for a driver's own transports.
///
/// # Examples
///
/// ```
/// use rdma::qp::{is_valid_transition, Attr, Field, State, Type};
///
/// let mut attr = Attr::default();
/// attr.state = State::Init;
/// let mask = Field::State | Field::PkeyIndex | Field::Port;
/// let (from, to) = attr.transition(State::Reset, mask);
/// // UD needs a qkey for this step, and RC its access flags.
/// assert!(is_valid_transition(Type::Ud, from, to, mask | Field::Qkey));
/// assert!(!is_valid_transition(Type::Rc, from, to, mask | Field::Qkey));
/// ```
pub fn is_valid_transition(kind: Type, from: State, to: State, mask: Mask) -> bool {
    (kind as u32) < bindings::ib_qp_type_IB_QPT_MAX
        // SAFETY: The function indexes its table by all three, and each is in range.
        && unsafe { bindings::ib_modify_qp_is_ok(from as u32, to as u32, kind as u32, mask.0) }
}

/// Reads the fields that `mask` names. A kernel client need not have initialised the others.
///
/// # Safety
///
/// `raw` is valid, and so are the fields that `mask` names.
pub(super) unsafe fn read(raw: *const bindings::ib_qp_attr, mask: Mask) -> Result<Attr> {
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
        access: AccessFlags::from_verb(named!(Access, qp_access_flags)),
        path: match mask.contains(Field::Path) {
            // SAFETY: The caller vouches for the fields that `mask` names.
            true => unsafe { AhAttr::read(&raw const (*raw).ah_attr) },
            false => AhAttr::default(),
        },
        path_mtu: named!(PathMtu, path_mtu),
        peer: named!(Peer, dest_qp_num),
        rq_psn: named!(RqPsn, rq_psn),
        timeout: named!(Timeout, timeout),
        retry: named!(Retry, retry_cnt),
        rnr_timer: named!(RnrTimer, min_rnr_timer),
        max_rd_atomic: named!(MaxRdAtomic, max_rd_atomic),
        max_dest_rd_atomic: named!(MaxDestRdAtomic, max_dest_rd_atomic),
        ..Attr::default()
    })
}
