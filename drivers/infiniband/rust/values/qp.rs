// SPDX-License-Identifier: GPL-2.0

//! The types, states, events and sizes of queue pairs (QPs).
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::bindings;

c_enum! {
    /// A QP's transport: `enum ib_qp_type`.
    Type {
        /// Reliable connection.
        Rc = ib_qp_type_IB_QPT_RC,
        /// Unreliable connection.
        Uc = ib_qp_type_IB_QPT_UC,
        /// Unreliable datagram.
        Ud = ib_qp_type_IB_QPT_UD,
        /// The general services interface, for management datagrams. Only the RDMA core creates
        /// this QP, and its number must be 1.
        Gsi = ib_qp_type_IB_QPT_GSI,
        /// An XRC initiator. It has no receive queue, and its `recv_cq` is its `send_cq`.
        XrcIni = ib_qp_type_IB_QPT_XRC_INI,
        /// An XRC target. Only [`XrcOperations`](crate::XrcOperations) creates one.
        XrcTgt = ib_qp_type_IB_QPT_XRC_TGT,
        /// A process's QP whose transport is named in the driver's own part of the request, the
        /// udata.
        Driver = ib_qp_type_IB_QPT_DRIVER,
        /// A kernel client's scalable reliable datagram QP, for which `IB_QPT_RESERVED1` stands.
        ///
        /// A send on it is a `struct ib_srd_wr`, and an RDMA read or write is a
        /// `struct ib_srd_rdma_wr`; `include/rdma/efa_verbs.h` declares both. The exception is an
        /// RDMA write without SGEs, which the core posts to drain the queue. That WR has neither a
        /// destination nor a remote address.
        Srd = ib_qp_type_IB_QPT_RESERVED1,
    }
}

c_enum! {
    /// A QP's state: `enum ib_qp_state`.
    #[derive(Default)]
    State {
        /// The QP is new or has been reset, and holds no WRs.
        #[default]
        Reset = ib_qp_state_IB_QPS_RESET,
        /// Initialized: receives can be posted.
        Init = ib_qp_state_IB_QPS_INIT,
        /// Ready to receive.
        Rtr = ib_qp_state_IB_QPS_RTR,
        /// Ready to send.
        Rts = ib_qp_state_IB_QPS_RTS,
        /// Send queue drained: the QP starts no further send WR.
        Sqd = ib_qp_state_IB_QPS_SQD,
        /// Send queue error: a send WR has failed, but the QP still receives.
        Sqe = ib_qp_state_IB_QPS_SQE,
        /// Error: the QP flushes every WR.
        Err = ib_qp_state_IB_QPS_ERR,
    }
}

c_enum! {
    /// The events of `enum ib_event_type` that concern a QP.
    Event {
        /// The QP has entered the error state, and no completion reports the cause.
        Fatal = ib_event_type_IB_EVENT_QP_FATAL,
        /// The QP has entered the error state because a peer's request was invalid.
        ReqErr = ib_event_type_IB_EVENT_QP_REQ_ERR,
        /// The QP has entered the error state because a peer's request violated access rights.
        AccessErr = ib_event_type_IB_EVENT_QP_ACCESS_ERR,
        /// Communication is established: the first request has arrived in [`State::Rtr`].
        CommEst = ib_event_type_IB_EVENT_COMM_EST,
        /// The send queue has drained in [`State::Sqd`].
        SqDrained = ib_event_type_IB_EVENT_SQ_DRAINED,
        /// The QP is in the error state, and will take no further WQE from its SRQ.
        LastWqeReached = ib_event_type_IB_EVENT_QP_LAST_WQE_REACHED,
    }
}

c_enum! {
    /// Which send WRs get a completion when they succeed: `enum ib_sig_type`.
    #[derive(Default)]
    SigType {
        /// Every send WR gets a completion.
        #[default]
        AllWr = ib_sig_type_IB_SIGNAL_ALL_WR,
        /// Only a send WR that is posted as signaled gets a completion.
        ReqWr = ib_sig_type_IB_SIGNAL_REQ_WR,
    }
}

/// The sizes of a QP's queues: `struct ib_qp_cap`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cap {
    /// The largest number of outstanding send WRs.
    pub max_send_wr: u32,
    /// The largest number of outstanding receive WRs.
    pub max_recv_wr: u32,
    /// The largest number of SGEs in a send WR.
    pub max_send_sge: u32,
    /// The largest number of SGEs in a receive WR.
    pub max_recv_sge: u32,
    /// The largest number of inline bytes in a send WR.
    pub max_inline_data: u32,
}

impl Cap {
    pub(crate) fn read(raw: &bindings::ib_qp_cap) -> Self {
        Self {
            max_send_wr: raw.max_send_wr,
            max_recv_wr: raw.max_recv_wr,
            max_send_sge: raw.max_send_sge,
            max_recv_sge: raw.max_recv_sge,
            max_inline_data: raw.max_inline_data,
        }
    }

    pub(crate) fn store(self, out: &mut bindings::ib_qp_cap) {
        out.max_send_wr = self.max_send_wr;
        out.max_recv_wr = self.max_recv_wr;
        out.max_send_sge = self.max_send_sge;
        out.max_recv_sge = self.max_recv_sge;
        out.max_inline_data = self.max_inline_data;
    }
}
