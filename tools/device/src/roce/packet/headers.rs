// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The sizes and the fields of the transport headers.
//!
//! All headers consist of big-endian 32-bit words. `drivers/infiniband/sw/rxe/rxe_hdr.h` has the
//! same layouts.
//!
//! "IBA" is volume 1 of the InfiniBand Architecture Specification.

/// The UDP destination port of RoCE v2.
pub(super) const ROCE_UDP_PORT: u16 = 4791;
/// A payload is padded to a multiple of this size.
pub(super) const WORD_SIZE: usize = 4;

/// The size of the datagram extended header, with the Q_Key and the source QP (IBA 9.3.2).
pub(super) const DETH_SIZE: u32 = 8;
/// The size of the RDMA extended header, with the address, the rkey and the length (IBA 9.3.3).
pub(super) const RETH_SIZE: u32 = 16;
/// The size of the atomic extended header, with the address, the rkey and two operands (IBA 9.3.4).
pub(super) const ATOMIC_ETH_SIZE: u32 = 28;
/// The size of the two masks that follow the atomic extended header of a masked operation.
pub(super) const ATOMIC_MASKS_SIZE: u32 = 16;
/// The size of the atomic acknowledge extended header, with the original value (IBA 9.3.5.4).
pub(super) const ATOMIC_ACK_ETH_SIZE: u32 = 8;
/// The size of the immediate data (IBA 9.3.6), and of the invalidate extended header (IBA 9.3.7).
pub(super) const IMMDT_OR_IETH_SIZE: u32 = 4;
/// The size of the XRC extended header, with the number of an SRQ (IBA 9.3.8).
pub(super) const XRCETH_SIZE: u32 = 4;

/// The place in its word, bits 23 to 0, of a QP number, an SRQ number, a PSN or an MSN.
pub(super) const NUMBER: ferry_abi::Field = ferry_abi::Field::new(23, 0);

/// The base transport header. Its second word has the destination QP, and its third the PSN.
pub(super) mod bth {
    use ferry_abi::Field;

    pub(crate) const SIZE: usize = 12;

    // The first word.
    pub(crate) const OPCODE: Field = Field::new(31, 24);
    pub(crate) const SOLICITED_EVENT: u32 = 1 << 23;
    /// The QP is in the "migrated" state of path migration, as is every QP with only one path.
    pub(crate) const MIG_REQ: u32 = 1 << 22;
    pub(crate) const PAD_COUNT: Field = Field::new(21, 20);
    pub(crate) const VERSION: Field = Field::new(19, 16);
    pub(crate) const PKEY_FULL_MEMBER: u32 = 0x8000;
    /// The rest of the P_Key for the default partition, which is the only one that a port is in.
    pub(crate) const DEFAULT_PARTITION: u32 = 0x7fff;

    /// The offset of the byte in which switches may mark congestion.
    pub(crate) const CONGESTION_BYTE: usize = 4;

    // The third word.
    pub(crate) const ACK_REQ: u32 = 1 << 31;
    /// A reserved bit, with which Ferry marks an RNR NAK that is for a page fault. Other NICs
    /// ignore it.
    pub(crate) const PAGE_FAULT: u32 = 1 << 24;
}

/// The acknowledge extended header: a syndrome (IBA 9.7.5.2), followed by the MSN.
pub(super) mod aeth {
    use ferry_abi::Field;

    pub(crate) const SIZE: u32 = 4;

    pub(crate) const TYPE: Field = Field::new(31, 29);
    pub(crate) const ACK: u32 = 0;
    pub(crate) const RNR_NAK: u32 = 1;
    pub(crate) const NAK: u32 = 3;

    /// The credit count of an ACK, the timer of an RNR NAK, or the code of a NAK.
    pub(crate) const VALUE: Field = Field::new(28, 24);
    /// The credit count of a responder that does not use end-to-end flow control.
    pub(crate) const NO_CREDITS: u32 = 0x1f;
    pub(crate) const NAK_PSN_SEQUENCE: u32 = 0;
    pub(crate) const NAK_INVALID_REQUEST: u32 = 1;
    pub(crate) const NAK_REMOTE_ACCESS: u32 = 2;
    pub(crate) const NAK_REMOTE_OPERATION: u32 = 3;
}

/// The flush extended header.
pub(super) mod feth {
    use ferry_abi::{Field, roce::access};

    pub(crate) const SIZE: u32 = 4;

    pub(crate) const PLACEMENT_TYPE: Field = Field::new(3, 0);
    /// The distance in bits from the placement types to the access flags that allow them.
    pub(crate) const ACCESS_SHIFT: u32 = access::FLUSH_GLOBAL.trailing_zeros();
    /// 0 flushes a range, and 1 the whole MR.
    pub(crate) const SELECTIVITY_LEVEL: Field = Field::new(5, 4);
}
