// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The RoCE device's own commands.
//!
//! Those for QPs and CQs have EFA's opcodes but not its payloads, except for the two that destroy.
//!
//! The layouts follow `Documentation/reference/roce-device.rst`.

use super::{io::Address, queue::Shape};
use crate::{
    admin::{Buffer, Command, CqId, EqId, Feature, FeatureId, Key, Opcode, PdId, UarId},
    Split64,
};

commands! {
    SetGid -> (),
    CreateCq -> CqId,
    ResizeCq -> (),
    CreateQp -> QpNumber,
    ModifyQp -> (),
    QueryQp -> QpAttributes,
    CreateSrq -> SrqNumber,
    ModifySrq -> (),
    QuerySrq -> u32,
    DestroySrq -> (),
    AllocXrcd -> XrcdId,
    DeallocXrcd -> (),
    AllocMw -> Key,
    DeallocMw -> (),
    AttachGroup -> (),
    DetachGroup -> (),
    MapPages -> (),
    UnmapPages -> (),
    ResolveFault -> (),
    ModifyMr -> (),
    SetOptions -> (),
    SetMtu -> (),
    SetSource -> (),
    ModerateCq -> (),
}

ids! {
    /// A queue pair, to commands and to the network. It has 24 bits.
    QpNumber(u32);
    /// A shared receive queue, to commands and to XRC senders. It has 24 bits.
    SrqNumber(u32);
    /// An XRC domain.
    XrcdId(u16);
}

codes! {
    /// A queue pair's transport.
    Transport(u8) {
        Gsi = 1,
        Rc = 2,
        Uc = 3,
        Ud = 4,
        XrcInitiator = 9,
        XrcTarget = 10,
    }
}

impl Transport {
    /// Whether each request says where it goes.
    pub fn is_datagram(self) -> bool {
        matches!(self, Self::Gsi | Self::Ud)
    }

    /// Whether requests are acknowledged.
    pub fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::XrcInitiator | Self::XrcTarget)
    }
}

layout! {
    /// What only this device has to say about itself.
    RoceFeature[40] {
        major_version: u8,
        minor_version: u8,
        /// The Ethernet address of the port's network interface.
        mac: [u8; 6],
        max_srq: u32,
        max_xrcd: u32,
        max_mw: u32,
        /// Multicast groups.
        max_groups: u32,
        /// QPs in one group.
        max_group_qps: u32,
        /// The length of the GID table.
        gids: u16,
        /// Reads and atomics that a QP may have under way.
        max_rd_atomic: u8,
        reserved: [u8; 9],
    }

    /// Sets an entry of the GID table. Zeros empty it.
    SetGid[20] {
        gid: [u8; 16],
        index: u32,
    }

    /// Like [`SetGid`], for an address of any interface that is stacked on the paired one.
    SetSource[28] {
        gid: [u8; 16],
        index: u32,
        /// That interface's Ethernet address.
        mac: [u8; 6],
        /// Its VLAN, or 0 for no tag.
        vlan: u16,
    }

    /// Lets the device refuse commands that it carries out for a driver of version 1.0.
    SetOptions[4] {
        /// [`SetOptions::BUSY_REGIONS`], or 0.
        options: u32,
    }

    /// Tells the device what fits in a frame of the paired interface.
    SetMtu[4] {
        /// The bytes of payload in a packet.
        mtu: u32,
    }

    /// Makes a completion queue.
    CreateCq[20] {
        /// Its [memory](super::queue).
        memory: Buffer,
        depth: u32,
        eq: EqId,
        /// [`CreateCq::TIMESTAMPS`], or 0.
        options: u16,
    }

    /// Moves a completion queue's unread entries to the start of a new ring.
    ResizeCq[20] {
        memory: Buffer,
        depth: u32,
        cq: CqId,
        reserved: u16,
    }

    /// Has a completion queue's events wait for more completions.
    ModerateCq[8] {
        cq: CqId,
        /// An event waits until there have been so many since the last.
        count: u16,
        /// But for no more microseconds than these.
        period: u16,
        reserved: u16,
    }

    /// Makes a queue pair. What its transport does not have is left at 0.
    CreateQp[52] {
        /// The send queue, then the receive queue.
        memory: Buffer,
        send: Shape,
        recv: Shape,
        /// Repeated by the send queue's completions.
        send_cookie: u32,
        /// Repeated by the completions of receives, also of those from `srq`.
        recv_cookie: u32,
        /// In place of a receive queue, unless it is 0.
        srq: SrqNumber,
        send_cq: CqId,
        recv_cq: CqId,
        pd: PdId,
        uar: UarId,
        xrcd: XrcdId,
        /// A [`Transport`].
        transport: u8,
        reserved: u8,
    }

    /// A queue pair's attributes.
    QpAttributes[56] {
        /// Where a connected QP's requests go.
        path: Address,
        qkey: u32,
        peer: QpNumber,
        sq_psn: u32,
        rq_psn: u32,
        /// In [`ModifyQp`]: which of the others to set, as [`QpAttributes::STATE`] and the next.
        mask: u16,
        /// A [`QpState`](crate::admin::QpState).
        state: u8,
        /// What peers may do, as bits of [`access`](super::access).
        access: u8,
        /// The path's MTU is `128 << mtu` bytes, from 256 to 4096.
        mtu: u8,
        /// An answer is waited for 4.096 µs times 2 to this power; 0 is for ever.
        timeout: u8,
        retry: u8,
        /// 7 is for ever.
        rnr_retry: u8,
        /// InfiniBand's code for how long a peer waits when no receive is posted.
        rnr_timer: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        /// Set: report when the send queue has drained. Read: it has not drained yet.
        draining: u8,
    }

    /// Changes a queue pair's attributes: all that are named, or none.
    ModifyQp[60] {
        qp: QpNumber,
        attributes: QpAttributes,
    }

    /// Reads a queue pair's attributes.
    QueryQp[4] {
        qp: QpNumber,
    }

    /// Makes a shared receive queue.
    CreateSrq[32] {
        memory: Buffer,
        shape: Shape,
        /// For XRC: repeated by its completions.
        cookie: u32,
        pd: PdId,
        /// For XRC: where its receives complete.
        cq: CqId,
        /// For XRC: the domain whose QPs may use it.
        xrcd: XrcdId,
        /// 1 for XRC.
        xrc: u8,
        reserved: u8,
    }

    /// Changes a shared receive queue.
    ModifySrq[28] {
        /// A ring of the same stride, which already holds the posted receives at their counts.
        memory: Buffer,
        /// That ring's depth, or 0 to keep the present ring.
        depth: u32,
        srq: SrqNumber,
        /// Report once when fewer receives than this are left; 0 is never.
        limit: u32,
        /// 1 to set `limit`.
        set_limit: u32,
    }

    /// Reads a shared receive queue's limit.
    QuerySrq[4] {
        srq: SrqNumber,
    }

    /// Destroys a shared receive queue.
    DestroySrq[4] {
        srq: SrqNumber,
    }

    /// Makes an XRC domain.
    AllocXrcd[0] {}

    /// Destroys an XRC domain.
    DeallocXrcd[2] {
        xrcd: XrcdId,
    }

    /// Makes a memory window that is bound to nothing.
    AllocMw[4] {
        pd: PdId,
        /// 1 or 2.
        kind: u16,
    }

    /// Destroys a memory window. The key's variant is ignored.
    DeallocMw[4] {
        key: Key,
    }

    /// Adds a UD QP to a multicast group, unless it is in it.
    AttachGroup[20] {
        gid: [u8; 16],
        qp: QpNumber,
    }

    /// Takes a QP out of a multicast group.
    DetachGroup[20] {
        gid: [u8; 16],
        qp: QpNumber,
    }

    /// Moves a region to another domain, or changes what it allows. Its key stays.
    ModifyMr[8] {
        key: Key,
        pd: PdId,
        /// Bits of [`access`](super::access). Whether it is on demand does not change.
        access: u8,
        reserved: u8,
    }

    /// Gives an on-demand region pages.
    MapPages[24] {
        /// A page's address with [`MapPages::PRESENT`], or else 0, for each page from `address` on.
        list: Buffer,
        key: Key,
        address: Split64,
    }

    /// Takes from an on-demand region the pages that a range touches.
    UnmapPages[20] {
        key: Key,
        address: Split64,
        length: Split64,
    }

    /// Answers a [page fault](super::event::PageFault).
    ResolveFault[8] {
        token: u32,
        /// 1 if the pages cannot be had, which fails the request.
        failed: u32,
    }
}

impl Feature for RoceFeature {
    const ID: FeatureId = FeatureId::Roce;
}

#[allow(missing_docs, reason = "each names the field that it sets")]
impl QpAttributes {
    pub const STATE: u16 = 1 << 0;
    pub const PATH: u16 = 1 << 1;
    pub const QKEY: u16 = 1 << 2;
    pub const PEER: u16 = 1 << 3;
    pub const SQ_PSN: u16 = 1 << 4;
    pub const RQ_PSN: u16 = 1 << 5;
    pub const ACCESS: u16 = 1 << 6;
    pub const MTU: u16 = 1 << 7;
    pub const TIMEOUT: u16 = 1 << 8;
    pub const RETRY: u16 = 1 << 9;
    pub const RNR_RETRY: u16 = 1 << 10;
    pub const RNR_TIMER: u16 = 1 << 11;
    pub const MAX_RD_ATOMIC: u16 = 1 << 12;
    pub const MAX_DEST_RD_ATOMIC: u16 = 1 << 13;
    pub const DRAINING: u16 = 1 << 14;
}

impl SetOptions {
    /// A region cannot be deregistered or modified while a window is bound to it.
    pub const BUSY_REGIONS: u32 = 1 << 0;
}

impl CreateCq {
    /// Each entry has 64 bytes, and its [`Cqe`](super::io::Cqe) is followed by the clock's value.
    pub const TIMESTAMPS: u16 = 1 << 0;
}

impl MapPages {
    /// The entry holds a page.
    pub const PRESENT: u64 = 1 << 0;
    /// The device may write to that page.
    pub const WRITABLE: u64 = 1 << 1;
    /// The most entries in a list.
    pub const MOST: usize = 512;
}
