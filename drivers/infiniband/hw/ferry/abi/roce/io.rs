// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The layouts of the RoCE device's WQEs and CQEs.
//!
//! [`wqe`](super::wqe) builds send WQEs, and [`queue`](super::queue) posts to and polls the rings
//! that hold WQEs and CQEs.
//!
//! In `Name[8]`, the number is the structure's size in bytes.

use crate::{admin::Key, ring::Phased, Field, Split64};
use core::mem::size_of;
use zerocopy::{Immutable, IntoBytes};

pub use crate::io::{FastMrRegReq, Sge};

/// The most SGEs that a WQE can have.
pub const MAX_SGE: usize = 32;
/// The most bytes of inline data that a send WQE can have.
pub const MAX_INLINE_DATA: usize = MAX_SGE * size_of::<Sge>();
/// The size of the global route header (GRH) that precedes a datagram in its receive buffer.
pub const GRH_SIZE: usize = 40;

/// The size of [`SendWqe::segment`] in 64-bit words.
const SEGMENT_WORDS: usize = 5;

ids! {
    /// The number of a QP, in admin commands and on the wire. It has 24 bits.
    QpNumber(u32);
    /// The number of an SRQ, in admin commands and on the wire for XRC. It has 24 bits.
    SrqNumber(u32);
}

codes! {
    /// The type of a QP, numbered as in `enum ib_qp_type`.
    QpType(u8) {
        Gsi = 1,
        Rc = 2,
        Uc = 3,
        Ud = 4,
        XrcInitiator = 9,
        XrcTarget = 10,
    }

    /// The operation of a send WQE. Immediate data and remote invalidation are flags of the WQE.
    /// `Flush` is `IBV_WR_FLUSH`, and has nothing to do with the flushing of WRs after an error.
    WqeOpcode(u8) {
        Send = 0,
        RdmaWrite = 1,
        RdmaRead = 2,
        CompareSwap = 3,
        FetchAdd = 4,
        AtomicWrite = 5,
        Flush = 6,
        RegMr = 7,
        LocalInv = 8,
        BindMw = 9,
        MaskedCompareSwap = 10,
        MaskedFetchAdd = 11,
    }

    /// The status in a CQE, named and numbered as in `enum ib_wc_status`.
    WcStatus(u8) {
        Success = 0,
        LocLenErr = 1,
        LocQpOpErr = 2,
        LocProtErr = 4,
        WrFlushErr = 5,
        MwBindErr = 6,
        BadRespErr = 7,
        LocAccessErr = 8,
        RemInvReqErr = 9,
        RemAccessErr = 10,
        RemOpErr = 11,
        RetryExcErr = 12,
        RnrRetryExcErr = 13,
    }
}

impl QpType {
    /// Returns whether the QP is unconnected, so that each WQE names its own destination.
    pub fn is_datagram(self) -> bool {
        matches!(self, Self::Gsi | Self::Ud)
    }

    /// Returns whether the QP's requests are acknowledged and retransmitted.
    pub fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::XrcInitiator | Self::XrcTarget)
    }
}

impl WqeOpcode {
    /// Returns whether the operation can be posted to a QP of `qp_type`.
    pub fn is_supported_on(self, qp_type: QpType) -> bool {
        match qp_type {
            QpType::Rc => true,
            QpType::XrcInitiator => !self.is_masked(),
            QpType::Uc => matches!(
                self,
                Self::Send | Self::RdmaWrite | Self::RegMr | Self::LocalInv | Self::BindMw
            ),
            QpType::Ud | QpType::Gsi => self == Self::Send,
            QpType::XrcTarget => false,
        }
    }

    /// Returns whether this is a masked atomic operation, which has a [`MaskedAtomicSegment`].
    pub fn is_masked(self) -> bool {
        matches!(self, Self::MaskedCompareSwap | Self::MaskedFetchAdd)
    }

    /// Returns whether the operation changes a remote 64-bit word and returns the value that it
    /// had.
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd) || self.is_masked()
    }

    /// Returns whether the operation sends local data to the peer. Only such data can be inline.
    pub fn sends_data(self) -> bool {
        matches!(self, Self::Send | Self::RdmaWrite)
    }
}

layout! {
    /// An address vector (AV): the path to a peer. It has the contents of a `struct rdma_ah_attr`.
    AddressVector[28] {
        dgid: [u8; 16],
        /// [`AddressVector::FLOW_LABEL`], [`AddressVector::TRAFFIC_CLASS`] and
        /// [`AddressVector::SL`].
        sl_tclass_flowlabel: u32,
        /// The MAC address of the next hop.
        dmac: [u8; 6],
        sgid_index: u8,
        hop_limit: u8,
    }

    /// The fixed part of a send WQE. Its [`Sge`]s or its inline data follow.
    SendWqe[48] {
        /// A [`WqeOpcode`].
        opcode: u8,
        /// [`SendWqe::SIGNALED`] and the other flags up to [`SendWqe::WITH_INV`].
        flags: u8,
        /// The number of inline bytes with [`SendWqe::INLINE`], and otherwise of SGEs.
        count: u16,
        /// The immediate data in the CPU's byte order, the rkey to invalidate, or the rkey of a
        /// masked atomic operation.
        imm_data: u32,
        /// On a datagram QP, a [`DatagramSegment`]. On other QPs the opcode determines whether this
        /// is a [`FastMrRegReq`], a [`BindMwSegment`], a [`MaskedAtomicSegment`] or an
        /// [`RdmaSegment`].
        segment: [u64; SEGMENT_WORDS],
    }

    /// The remote side of an operation on a connected QP.
    RdmaSegment[40] {
        remote_addr: u64,
        rkey: Key,
        /// On an XRC QP: the SRQ at the peer.
        remote_srqn: SrqNumber,
        /// The value that a compare-and-swap expects.
        compare: u64,
        /// The value that an atomic operation swaps in, adds or writes, or the length of a flush.
        operand: u64,
        /// For a flush: `FLUSH_GLOBAL`, `FLUSH_PERSISTENT` or both, of [`access`](super::access).
        placement_type: u32,
        /// For a flush: 1 if it covers the whole MR; see [`RdmaSegment::flushes_whole_mr`].
        whole_mr: u32,
    }

    /// The remote side of a masked atomic operation. The rkey is in [`SendWqe::imm_data`].
    MaskedAtomicSegment[40] {
        remote_addr: u64,
        /// The value that a compare-and-swap expects.
        compare: u64,
        /// The value to swap in or to add.
        operand: u64,
        /// The bits that a compare-and-swap compares.
        compare_mask: u64,
        /// The bits that a compare-and-swap replaces, or out of which an addition does not carry.
        operand_mask: u64,
    }

    /// The destination of a datagram.
    DatagramSegment[40] {
        av: AddressVector,
        remote_qpn: QpNumber,
        /// If the top bit is set, the device sends the QP's own Q_Key instead.
        remote_qkey: u32,
        reserved: u32,
    }

    /// The range of an MR that a memory window (MW) is to be bound to.
    BindMwSegment[40] {
        /// The rkey that the MW has after the bind.
        mw_rkey: Key,
        mr_lkey: Key,
        addr: Split64,
        /// 0 unbinds an MW of type 1.
        length: Split64,
        /// Bits of [`access::REMOTE`](super::access::REMOTE).
        access: u8,
        /// 1 or 2, as in `enum ib_mw_type`.
        mw_type: u8,
        /// 1 for a zero-based MW; see [`BindMwSegment::is_zero_based`].
        zero_based: u8,
        reserved: [u8; 13],
    }

    /// The fixed part of a receive WQE. Its [`Sge`]s follow.
    RecvWqe[16] {
        /// Software's number for the WR, which the CQE repeats.
        tag: u32,
        num_sge: u32,
        reserved: u64,
    }

    /// A CQE. Fields that `struct ib_wc` also has mean the same as there.
    Cqe[32] {
        /// The [phase bit](crate::ring::Cursor) in bit 0, [`Cqe::WITH_IMM`], [`Cqe::WITH_INV`],
        /// [`Cqe::GRH`] and [`Cqe::IPV4`].
        flags: u8,
        /// A [`WcStatus`].
        status: u8,
        /// The [`WqeOpcode`] of the WQE or, for a receive, of the peer's WQE.
        opcode: u8,
        sl: u8,
        /// Identifies the work queue, by the number that software gave it at its creation.
        cookie: u32,
        /// Identifies the WR: the sequence number of a send WQE in its queue (its
        /// [count](super::queue)), or [`RecvWqe::tag`].
        tag: u32,
        byte_len: u32,
        /// The immediate data in the CPU's byte order, or the rkey that was invalidated.
        imm_data: u32,
        qp_num: QpNumber,
        src_qp: QpNumber,
        /// The VLAN on which a datagram arrived, or 0.
        vlan_id: u16,
        reserved: u16,
    }
}

impl AddressVector {
    /// The flow label.
    pub const FLOW_LABEL: Field = Field::new(19, 0);
    /// The traffic class.
    pub const TRAFFIC_CLASS: Field = Field::new(27, 20);
    /// The service level.
    pub const SL: Field = Field::new(31, 28);
}

impl SendWqe {
    /// Asks for a CQE even if the WR succeeds.
    pub const SIGNALED: u8 = 1 << 0;
    /// The WR waits for earlier RDMA reads and atomic operations.
    pub const FENCE: u8 = 1 << 1;
    /// The message raises an event at a receiver that waits for solicited completions.
    pub const SOLICITED: u8 = 1 << 2;
    /// The data itself follows, in place of SGEs.
    pub const INLINE: u8 = 1 << 3;
    /// `imm_data` is sent with the message.
    pub const WITH_IMM: u8 = 1 << 4;
    /// The receiver invalidates the rkey in `imm_data`.
    pub const WITH_INV: u8 = 1 << 5;

    /// Stores `segment` in the WQE, padded with zeros.
    #[inline]
    pub fn set_segment<T: IntoBytes + Immutable>(&mut self, segment: &T) {
        const { assert!(size_of::<T>() <= size_of::<[u64; SEGMENT_WORDS]>()) };
        self.segment = [0; SEGMENT_WORDS];
        self.segment.as_mut_bytes()[..size_of::<T>()].copy_from_slice(segment.as_bytes());
    }
}

impl RdmaSegment {
    /// Returns whether a flush covers the whole MR, and not just the given range.
    pub fn flushes_whole_mr(&self) -> bool {
        self.whole_mr != 0
    }
}

impl BindMwSegment {
    /// Returns whether peers address the MW by offsets from its start.
    pub fn is_zero_based(&self) -> bool {
        self.zero_based != 0
    }
}

impl Cqe {
    /// `imm_data` holds immediate data.
    pub const WITH_IMM: u8 = 1 << 1;
    /// `imm_data` holds an rkey that the message has invalidated.
    pub const WITH_INV: u8 = 1 << 2;
    /// The receive buffer starts with a GRH.
    pub const GRH: u8 = 1 << 3;
    /// The last 20 bytes of the receive buffer's GRH are an IPv4 header.
    pub const IPV4: u8 = 1 << 4;

    /// Returns whether the CQE has `flag`.
    #[inline]
    pub fn has_flag(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

impl Phased for Cqe {
    const PHASE_BYTE: usize = core::mem::offset_of!(Self, flags);
}
