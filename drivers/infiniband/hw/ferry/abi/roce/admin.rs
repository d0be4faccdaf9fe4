// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The admin commands that only the RoCE device has.
//!
//! `CreateCq`, `CreateQp`, `ModifyQp` and `QueryQp` have EFA's opcodes, with the payloads given
//! here. The other commands here have opcodes of their own. For PDs, UARs, MRs and EQs, and to
//! destroy a QP or a CQ, the device has [EFA's commands](crate::admin).
//!
//! A *cookie* is a number that software gives to a work queue, and that the device repeats in each
//! of that queue's CQEs.
//!
//! The device's port is *paired* with an ordinary Ethernet interface, from which it takes its IP
//! addresses and its MTU. A user access region (UAR) holds the doorbell of one process or of all
//! kernel clients, and an event queue (EQ) is the ring on which armed CQs report new completions.
//!
//! `commands!` pairs each command with the type of its reply. In `Name[8]`, the number is the
//! structure's size in bytes.

use super::{io::AddressVector, queue::RingLayout};
use crate::{
    admin::{Command, CqId, CtrlBuffInfo, EqId, Feature, FeatureId, Key, Opcode, PdId, UarId},
    Split64, //
};

pub use super::io::{QpNumber, QpType, SrqNumber};

commands! {
    SetGid -> (),
    SetMtu -> (),
    CreateCq -> CqId,
    ResizeCq -> (),
    ModerateCq -> (),
    CreateQp -> QpNumber,
    ModifyQp -> (),
    QueryQp -> QpAttr,
    CreateSrq -> SrqNumber,
    ModifySrq -> (),
    QuerySrq -> u32,
    DestroySrq -> (),
    AllocXrcd -> XrcdId,
    DeallocXrcd -> (),
    AllocMw -> Key,
    DeallocMw -> (),
    AttachMcast -> (),
    DetachMcast -> (),
    ModifyMr -> (),
    MapPages -> (),
    UnmapPages -> (),
    ResolveFault -> (),
}

ids! {
    /// The number of an XRC domain (XRCD).
    XrcdId(u16);
}

layout! {
    /// The attributes and limits that only the RoCE device has.
    RoceAttrDesc[40] {
        /// The device's [`VERSION`](super::VERSION) of the interface.
        version: u8,
        reserved: u8,
        /// The permanent MAC address of the Ethernet interface that the port is paired with.
        mac: [u8; 6],
        max_srq: u32,
        max_xrcd: u32,
        max_mw: u32,
        max_mcast_grp: u32,
        /// The most QPs that can be attached to one multicast group.
        max_mcast_qp_attach: u32,
        gid_tbl_len: u16,
        /// The most RDMA reads and atomic operations that a QP can have outstanding.
        max_qp_rd_atom: u8,
        reserved2: [u8; 9],
    }

    /// Sets an entry of the port's GID table. A GID of all zeros empties the entry.
    SetGid[28] {
        gid: [u8; 16],
        index: u32,
        /// The source MAC address of packets from this GID. It is that of the interface that has
        /// the GID's IP address: the paired interface, or one stacked on it, such as a VLAN.
        mac: [u8; 6],
        /// The VLAN of those packets, or 0 if they are untagged.
        vlan_id: u16,
    }

    /// Sets the port's active MTU, which follows from the MTU of the paired interface.
    SetMtu[4] {
        /// The most bytes of payload in a packet.
        mtu: u32,
    }

    /// Creates a CQ.
    CreateCq[20] {
        /// The CQ's [pages](super::queue).
        memory: CtrlBuffInfo,
        depth: u32,
        eqn: EqId,
        /// [`CreateCq::TIMESTAMPS`], or 0.
        flags: u16,
    }

    /// Moves a CQ to a new ring. The device copies the CQEs that have not been polled to the start
    /// of the new ring.
    ResizeCq[20] {
        /// The new ring's [pages](super::queue).
        memory: CtrlBuffInfo,
        depth: u32,
        cqn: CqId,
        reserved: u16,
    }

    /// Sets a CQ's event moderation, as `ibv_modify_cq()` does.
    ModerateCq[8] {
        cqn: CqId,
        /// A completion event is delayed until there have been this many CQEs since the last event.
        cq_count: u16,
        /// The longest such delay, in microseconds.
        cq_period: u16,
        reserved: u16,
    }

    /// Creates a QP. The fields that do not apply to its type are 0.
    CreateQp[52] {
        /// The [pages](super::queue) of the send queue, followed by the receive queue.
        memory: CtrlBuffInfo,
        sq: RingLayout,
        rq: RingLayout,
        /// The cookie of the QP's send CQEs.
        send_cookie: u32,
        /// The cookie of the QP's receive CQEs, including those for WQEs of its SRQ.
        recv_cookie: u32,
        /// The SRQ that takes the place of the receive queue, or 0.
        srqn: SrqNumber,
        send_cq: CqId,
        recv_cq: CqId,
        pd: PdId,
        uar: UarId,
        xrcd: XrcdId,
        /// A [`QpType`].
        qp_type: u8,
        reserved: u8,
    }

    /// The attributes of a QP, mostly named and encoded as in `struct ib_qp_attr`. But `av` stands
    /// for `ah_attr`, and `sq_draining` has two uses. The bits of `attr_mask`, and the flush bits
    /// of `qp_access_flags`, have values of their own.
    QpAttr[56] {
        /// The path to a connected QP's peer.
        av: AddressVector,
        qkey: u32,
        dest_qp_num: QpNumber,
        sq_psn: u32,
        rq_psn: u32,
        /// For [`ModifyQp`]: the attributes to set, as a combination of [`QpAttr::STATE`],
        /// [`QpAttr::AV`] and so on.
        attr_mask: u16,
        /// A [`QpState`](crate::admin::QpState).
        qp_state: u8,
        /// Bits of [`access::REMOTE`](super::access::REMOTE).
        qp_access_flags: u8,
        /// The path MTU is `128 << path_mtu` bytes, from 256 to 4096.
        path_mtu: u8,
        /// The ACK timeout is 4.096 us times 2 to this power. 0 means no timeout.
        timeout: u8,
        retry_cnt: u8,
        /// 7 means retrying without limit.
        rnr_retry: u8,
        /// InfiniBand's code for how long a peer is asked to wait when no receive is posted.
        min_rnr_timer: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        /// In [`ModifyQp`], 1 asks for an event when the send queue has drained
        /// (`en_sqd_async_notify`). In the reply to [`QueryQp`], 1 means that it is still draining.
        sq_draining: u8,
    }

    /// Sets the attributes of a QP that `attr.attr_mask` selects. If the command fails, no
    /// attribute has changed.
    ModifyQp[60] {
        qp_num: QpNumber,
        attr: QpAttr,
    }

    /// Reads the attributes of a QP.
    QueryQp[4] {
        qp_num: QpNumber,
    }

    /// Creates a shared receive queue (SRQ).
    CreateSrq[32] {
        /// The SRQ's [pages](super::queue).
        memory: CtrlBuffInfo,
        layout: RingLayout,
        /// For an XRC SRQ: the cookie of its CQEs.
        cookie: u32,
        pd: PdId,
        /// For an XRC SRQ: the CQ on which its WQEs complete.
        cqn: CqId,
        /// For an XRC SRQ: the XRCD whose QPs may use it.
        xrcd: XrcdId,
        /// 1 for an XRC SRQ; see [`CreateSrq::is_xrc`].
        xrc: u8,
        reserved: u8,
    }

    /// Moves an SRQ to a larger ring, sets its limit, or both.
    ModifySrq[28] {
        /// The pages of the new ring. That ring has the old ring's stride (entry size), and
        /// software has already copied the posted WQEs there. Each WQE keeps its sequence number,
        /// which modulo the new depth is its index.
        memory: CtrlBuffInfo,
        /// The depth of the new ring, or 0 to keep the present ring.
        depth: u32,
        srqn: SrqNumber,
        /// The device raises one event when fewer WQEs than this are left. 0 disarms that event.
        srq_limit: u32,
        /// 1 if `srq_limit` is valid; see [`ModifySrq::sets_limit`].
        set_limit: u32,
    }

    /// Reads the limit of an SRQ. The reply is the `srq_limit`.
    QuerySrq[4] {
        srqn: SrqNumber,
    }

    /// Destroys an SRQ.
    DestroySrq[4] {
        srqn: SrqNumber,
    }

    /// Allocates an XRCD.
    AllocXrcd[0] {}

    /// Deallocates an XRCD.
    DeallocXrcd[2] {
        xrcd: XrcdId,
    }

    /// Allocates an unbound memory window (MW). The reply is its rkey.
    AllocMw[4] {
        pd: PdId,
        /// 1 or 2, as in `enum ib_mw_type`.
        mw_type: u16,
    }

    /// Deallocates an MW.
    DeallocMw[4] {
        /// The rkey's low byte, its [variant](super::key::VARIANT), is ignored.
        rkey: Key,
    }

    /// Attaches a UD QP to a multicast group. Attaching it twice is not an error.
    AttachMcast[20] {
        gid: [u8; 16],
        qp_num: QpNumber,
    }

    /// Detaches a QP from a multicast group.
    DetachMcast[20] {
        gid: [u8; 16],
        qp_num: QpNumber,
    }

    /// Changes the PD and the access flags of an MR, which keeps its keys. Like
    /// [`DeregMr`](crate::admin::DeregMr), this is refused while an MW is bound to the MR.
    ModifyMr[8] {
        lkey: Key,
        pd: PdId,
        /// Bits of [`access`](super::access). `ON_DEMAND` cannot be changed.
        access: u8,
        reserved: u8,
    }

    /// Adds pages to the device's page table for an on-demand paging MR.
    MapPages[24] {
        /// A 64-bit entry for each page from `iova` on: the page's DMA address with
        /// [`MapPages::PRESENT`] and perhaps [`MapPages::WRITABLE`], or 0 for no page.
        list: CtrlBuffInfo,
        lkey: Key,
        iova: Split64,
    }

    /// Removes the pages that a range touches from the page table of an on-demand paging MR.
    UnmapPages[20] {
        lkey: Key,
        iova: Split64,
        length: Split64,
    }

    /// Answers a [page fault](super::event::PageFault), so that the WR or the peer's request that
    /// has faulted continues.
    ResolveFault[8] {
        /// The number by which the page fault event has identified the fault.
        token: u32,
        /// 1 if the driver could not get the pages; see [`ResolveFault::has_failed`].
        failed: u32,
    }
}

impl Feature for RoceAttrDesc {
    const ID: FeatureId = FeatureId::RoceAttr;
}

impl CreateCq {
    /// The CQ's entries are [`CqeFormat::Timestamped`](super::queue::CqeFormat::Timestamped).
    pub const TIMESTAMPS: u16 = 1 << 0;
}

impl CreateQp {
    /// Returns the type of the QP, if it is a known one.
    pub fn qp_type(&self) -> Option<QpType> {
        QpType::from_raw(self.qp_type)
    }
}

#[allow(missing_docs, reason = "each is named after the field that it selects")]
impl QpAttr {
    pub const STATE: u16 = 1 << 0;
    pub const AV: u16 = 1 << 1;
    pub const QKEY: u16 = 1 << 2;
    pub const DEST_QPN: u16 = 1 << 3;
    pub const SQ_PSN: u16 = 1 << 4;
    pub const RQ_PSN: u16 = 1 << 5;
    pub const ACCESS_FLAGS: u16 = 1 << 6;
    pub const PATH_MTU: u16 = 1 << 7;
    pub const TIMEOUT: u16 = 1 << 8;
    pub const RETRY_CNT: u16 = 1 << 9;
    pub const RNR_RETRY: u16 = 1 << 10;
    pub const MIN_RNR_TIMER: u16 = 1 << 11;
    pub const MAX_RD_ATOMIC: u16 = 1 << 12;
    pub const MAX_DEST_RD_ATOMIC: u16 = 1 << 13;
    /// Selects `sq_draining`.
    pub const EN_SQD_ASYNC_NOTIFY: u16 = 1 << 14;
}

impl CreateSrq {
    /// Returns whether the command creates an XRC SRQ.
    pub fn is_xrc(&self) -> bool {
        self.xrc != 0
    }
}

impl ModifySrq {
    /// Returns whether the command sets the SRQ's limit.
    pub fn sets_limit(&self) -> bool {
        self.set_limit != 0
    }
}

impl MapPages {
    /// The entry holds a page.
    pub const PRESENT: u64 = 1 << 0;
    /// The device may write to the page.
    pub const WRITABLE: u64 = 1 << 1;
    /// The most entries that one command can have. That many fill 4 KiB.
    pub const MAX_PAGES: usize = 512;
}

impl ResolveFault {
    /// Returns whether the driver could not get the pages, so that the request must fail.
    pub fn has_failed(&self) -> bool {
        self.failed != 0
    }
}
