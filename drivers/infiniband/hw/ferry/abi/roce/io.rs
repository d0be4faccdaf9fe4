// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The RoCE device's descriptors and completions.
//!
//! The layouts follow `Documentation/reference/roce-device.rst`.

use super::admin::{QpNumber, SrqNumber, Transport};
use crate::{admin::Key, ring::Phased, Field, Split64};

pub use crate::io::{Registration, Sge};

/// The most buffers that a descriptor can have.
pub const MAX_SGES: usize = 32;
/// The most inline bytes that a send descriptor can have.
pub const MAX_INLINE: usize = MAX_SGES * core::mem::size_of::<Sge>();
/// The bytes of network header in front of a received datagram.
pub const GRH_SIZE: usize = 40;

codes! {
    /// What a send descriptor asks for.
    Operation(u8) {
        Send = 0,
        Write = 1,
        Read = 2,
        CompareSwap = 3,
        FetchAdd = 4,
        AtomicWrite = 5,
        Flush = 6,
        Register = 7,
        Invalidate = 8,
        Bind = 9,
        MaskedCompareSwap = 10,
        MaskedFetchAdd = 11,
    }

    /// How a request ended, numbered as in verbs.
    Status(u8) {
        Success = 0,
        LocalLength = 1,
        LocalQpOperation = 2,
        LocalProtection = 4,
        Flushed = 5,
        WindowBind = 6,
        BadResponse = 7,
        LocalAccess = 8,
        RemoteInvalidRequest = 9,
        RemoteAccess = 10,
        RemoteOperation = 11,
        RetryExceeded = 12,
        RnrRetryExceeded = 13,
    }
}

impl Operation {
    /// Whether a QP of `transport` can be asked for it.
    pub fn suits(self, transport: Transport) -> bool {
        match transport {
            Transport::Rc => true,
            Transport::XrcInitiator => !self.is_masked(),
            Transport::Uc => matches!(
                self,
                Self::Send | Self::Write | Self::Register | Self::Invalidate | Self::Bind
            ),
            Transport::Ud | Transport::Gsi => self == Self::Send,
            Transport::XrcTarget => false,
        }
    }

    /// Whether its target is a [`MaskedAtomic`].
    pub fn is_masked(self) -> bool {
        matches!(self, Self::MaskedCompareSwap | Self::MaskedFetchAdd)
    }

    /// Whether it changes a peer's word, and reads what that held.
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd) || self.is_masked()
    }

    /// Whether its buffers are read, and so can be inline.
    pub fn sends_data(self) -> bool {
        matches!(self, Self::Send | Self::Write)
    }
}

layout! {
    /// A way to a peer.
    Address[28] {
        gid: [u8; 16],
        /// [`Address::FLOW_LABEL`] and the fields after it.
        flow: u32,
        /// The next hop.
        mac: [u8; 6],
        /// The entry of the GID table to send from.
        source_index: u8,
        hop_limit: u8,
    }

    /// Starts a send descriptor. Buffers or inline bytes follow.
    SendDescriptor[48] {
        /// An [`Operation`].
        operation: u8,
        /// [`SendDescriptor::SIGNALED`] and the flags after it.
        flags: u8,
        /// The number of inline bytes, or else of buffers.
        count: u16,
        /// Immediate data, or the key to invalidate.
        immediate: u32,
        /// A [`Datagram`] on a datagram QP. Else a [`Registration`], a [`Binding`] or a [`Remote`].
        target: [u64; 5],
    }

    /// The peer's side of a request on a connected QP.
    Remote[40] {
        address: u64,
        key: Key,
        /// For XRC: the peer's queue.
        srq: SrqNumber,
        /// What a compare-and-swap expects.
        compare: u64,
        /// What an atomic operation swaps in, adds or writes; or the length of a flush.
        operand: u64,
        /// For a flush: its kinds, as bits of [`access`](super::access).
        placement: u32,
        /// For a flush: 1 if it is of the whole region.
        whole_region: u32,
    }

    /// The peer's side of a masked atomic operation. Its key is in the descriptor's `immediate`.
    MaskedAtomic[40] {
        address: u64,
        compare: u64,
        operand: u64,
        /// The bits that are compared.
        compare_mask: u64,
        /// The bits that are swapped, or those from which an addition does not carry.
        operand_mask: u64,
    }

    /// Where a datagram goes.
    Datagram[40] {
        address: Address,
        qp: QpNumber,
        /// With its top bit set, it stands for the sending QP's own.
        qkey: u32,
        reserved: u32,
    }

    /// Points a window at part of a region.
    Binding[40] {
        /// The window's key from now on.
        window: Key,
        region: Key,
        address: Split64,
        /// 0 unbinds a window of type 1.
        length: Split64,
        /// Bits of [`access`](super::access).
        access: u8,
        /// The window's type.
        kind: u8,
        /// 1 if peers address the window from 0.
        zero_based: u8,
        reserved: [u8; 13],
    }

    /// Starts a receive descriptor. Buffers follow.
    RecvDescriptor[16] {
        /// Repeated by the completion.
        tag: u32,
        /// The number of buffers.
        count: u32,
        reserved: u64,
    }

    /// An entry of a completion queue.
    Cqe[32] {
        /// The phase, and [`Cqe::IMMEDIATE`] and the flags after it.
        flags: u8,
        /// A [`Status`].
        status: u8,
        /// The request's [`Operation`]; for a receive, the peer's.
        operation: u8,
        service_level: u8,
        /// The queue, as its maker named it.
        cookie: u32,
        /// A send descriptor's count, or a receive descriptor's tag.
        tag: u32,
        /// The bytes that were moved.
        length: u32,
        /// Immediate data, or the key that was invalidated.
        immediate: u32,
        qp: QpNumber,
        source: QpNumber,
        /// A datagram's VLAN, or 0.
        vlan: u16,
        reserved: u16,
    }
}

impl Address {
    /// The flow label.
    pub const FLOW_LABEL: Field = Field::new(19, 0);
    /// The traffic class.
    pub const TRAFFIC_CLASS: Field = Field::new(27, 20);
    /// The service level.
    pub const SERVICE_LEVEL: Field = Field::new(31, 28);
}

impl SendDescriptor {
    /// Asks for a completion even on success.
    pub const SIGNALED: u8 = 1 << 0;
    /// Waits for earlier reads and atomic operations.
    pub const FENCE: u8 = 1 << 1;
    /// Wakes a receiver that waits for solicited completions.
    pub const SOLICITED: u8 = 1 << 2;
    /// The message itself follows.
    pub const INLINE: u8 = 1 << 3;
    /// `immediate` goes with the message.
    pub const IMMEDIATE: u8 = 1 << 4;
    /// The receiver invalidates the key in `immediate`.
    pub const INVALIDATE: u8 = 1 << 5;

    /// Sets `target`, and fills it up with zeros.
    #[inline]
    pub fn aim<T: zerocopy::IntoBytes + zerocopy::Immutable>(&mut self, target: &T) {
        use zerocopy::IntoBytes;
        const { assert!(core::mem::size_of::<T>() <= core::mem::size_of::<[u64; 5]>()) };
        self.target = [0; 5];
        self.target.as_mut_bytes()[..core::mem::size_of::<T>()].copy_from_slice(target.as_bytes());
    }
}

impl Cqe {
    /// `immediate` is immediate data.
    pub const IMMEDIATE: u8 = 1 << 1;
    /// `immediate` is a key that has been invalidated.
    pub const INVALIDATED: u8 = 1 << 2;
    /// The message starts with a network header.
    pub const GRH: u8 = 1 << 3;
    /// That header is IPv4's, in its last 20 bytes.
    pub const IPV4: u8 = 1 << 4;
}

impl Phased for Cqe {
    const PHASE_BYTE: usize = 0;
}
