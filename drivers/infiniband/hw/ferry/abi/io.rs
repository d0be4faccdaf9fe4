// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The data path: send and receive descriptors, completions and doorbells.
//!
//! The layouts follow `drivers/infiniband/hw/efa/efa_io_defs.h`.

use crate::{
    admin::{AhId, Key, Qpn},
    ring::Phased,
    Field, Split64,
};

/// The most buffers in a send descriptor.
pub const SEND_SGES: usize = 2;
/// The most inline bytes in a send descriptor.
pub const INLINE_SIZE: usize = 32;
/// The most inline bytes in a [`WideDescriptor`].
pub const WIDE_INLINE_SIZE: usize = 80;
/// The bytes in front of a message that a UD receive leaves alone.
pub const UD_HEADROOM: u32 = 40;
/// The bits of a key that a descriptor carries.
pub const KEY: Field = Field::new(23, 0);

/// In a completion queue's doorbell: the entries consumed, in all sub-queues.
pub const CQ_DOORBELL_CONSUMED: Field = Field::new(15, 0);
/// In a completion queue's doorbell: the events seen.
pub const CQ_DOORBELL_SEQUENCE: Field = Field::new(30, 29);
/// In a completion queue's doorbell: asks for an event.
pub const CQ_DOORBELL_ARM: u32 = 1 << 31;

codes! {
    /// What a send descriptor asks for.
    Operation(u8) {
        Send = 0,
        Read = 1,
        Write = 2,
        Register = 3,
        Invalidate = 4,
    }

    /// Which half of a queue pair.
    Queue(u8) {
        Send = 1,
        Recv = 2,
    }

    /// How a request ended. Verbs show it as `vendor_err`.
    Outcome(u8) {
        Success = 0,
        Flushed = 1,
        Internal = 2,
        Unsupported = 3,
        BadAh = 4,
        BadLkey = 5,
        TooLong = 6,
        BadRkey = 7,
        RemoteReset = 8,
        BadDestination = 9,
        ReceiverNotReady = 10,
        ReceiveTooShort = 11,
        BadResponse = 12,
        Unresponsive = 13,
        UnknownPeer = 14,
        Unreachable = 15,
        FeatureMismatch = 18,
    }
}

layout! {
    /// A send descriptor.
    SendDescriptor[64] {
        /// Repeated by the completion.
        id: u16,
        /// [`SendDescriptor::OPERATION`] and the flags after it.
        control: u16,
        qpn: Qpn,
        /// The number of inline bytes, or else of buffers.
        count: u16,
        immediate: u32,
        ah: AhId,
        hints: u8,
        reserved: u8,
        qkey: u32,
        reserved2: [u16; 3],
        /// The rest of an id of 64 bits, from low to high.
        id_high: [u16; 3],
        /// Inline bytes; two [`Sge`]s, of which a read's or write's first is the remote one; a
        /// [`Registration`]; or the key to invalidate.
        body: [u8; 32],
    }

    /// A send descriptor whose inline bytes run on past its body. A write can be inline too: its
    /// bytes follow the remote [`Sge`].
    WideDescriptor[128] {
        head: SendDescriptor,
        tail: [u32; 16],
    }

    /// A buffer in a send descriptor.
    Sge[16] {
        length: u32,
        key: Key,
        address: Split64,
    }

    /// The body of a descriptor that fills a memory region.
    Registration[32] {
        /// The region's key from now on.
        key: Key,
        /// Bits of [`access`](crate::admin::access).
        access: u8,
        /// [`Registration::PAGE_SHIFT`] and [`Registration::DIRECT`].
        flags: u8,
        reserved: u16,
        iova: Split64,
        length: Split64,
        /// The only page, or the address of a direct list.
        pages: Split64,
    }

    /// A buffer of a receive, which takes one descriptor for each.
    RecvDescriptor[16] {
        address: Split64,
        /// In the first descriptor: repeated by the completion.
        id: u16,
        length: u16,
        /// [`KEY`], [`RecvDescriptor::FIRST`] and [`RecvDescriptor::LAST`].
        control: u32,
    }

    /// An entry of a completion queue. Queues of short entries leave out `extra`.
    Cqe[32] {
        id: u16,
        /// An [`Outcome`].
        outcome: u8,
        /// The phase, [`Cqe::QUEUE`] and the flags after it.
        flags: u8,
        qpn: Qpn,
        /// The low half of a receive's length.
        length: u16,
        /// The receiver's handle for the sender.
        ah: AhId,
        source_qpn: Qpn,
        immediate: u32,
        /// The high half of a write's length, or the address of a message's unknown sender.
        extra: [u8; 16],
    }
}

impl SendDescriptor {
    /// An [`Operation`].
    pub const OPERATION: Field = Field::new(3, 0);
    /// `immediate` goes with the message.
    pub const IMMEDIATE: u16 = 1 << 4;
    /// `body` holds the message.
    pub const INLINE: u16 = 1 << 5;
    /// Flips with each lap of the ring, from 0.
    pub const PHASE: u16 = 1 << 8;
    /// Asks for a completion even on success.
    pub const SIGNALED: u16 = 1 << 12;
    /// Set in every descriptor: it has metadata, and is the first and last of its request.
    pub const REQUIRED: u16 = (1 << 7) | (1 << 10) | (1 << 11);
    /// Clear in every descriptor.
    pub const RESERVED: u16 = (1 << 6) | (1 << 9) | (0b111 << 13);

    /// A signaled descriptor for `operation`.
    pub fn new(operation: Operation) -> Self {
        Self {
            control: Self::REQUIRED | Self::SIGNALED | operation as u16,
            ..Self::default()
        }
    }

    /// The id with its high part.
    pub fn wide_id(&self) -> u64 {
        let [a, b, c] = self.id_high.map(u64::from);
        u64::from(self.id) | (a << 16) | (b << 32) | (c << 48)
    }
}

impl Registration {
    /// The logarithm of the page size.
    pub const PAGE_SHIFT: Field = Field::new(4, 0);
    /// `pages` points to a list.
    pub const DIRECT: u8 = 1 << 5;
}

impl RecvDescriptor {
    /// Starts a receive.
    pub const FIRST: u32 = 1 << 30;
    /// Ends a receive.
    pub const LAST: u32 = 1 << 31;
}

impl Cqe {
    /// The size of an entry without `extra`.
    pub const SHORT_SIZE: usize = 16;
    /// A [`Queue`].
    pub const QUEUE: Field = Field::new(2, 1);
    /// `immediate` is valid.
    pub const IMMEDIATE: u8 = 1 << 3;
    /// An [`Operation`].
    pub const OPERATION: Field = Field::new(6, 4);
    /// No receive was consumed, and `id` means nothing.
    pub const UNSOLICITED: u8 = 1 << 7;

    /// An entry for request `id`.
    pub fn new(qpn: Qpn, queue: Queue, id: u16, operation: u8, outcome: Outcome) -> Self {
        Self {
            id,
            outcome: outcome as u8,
            flags: (Self::QUEUE.put(queue as u8) | Self::OPERATION.put(operation)) as u8,
            qpn,
            ..Self::default()
        }
    }

    /// Puts the high part of a request's id where a receive has its length and its sender.
    pub fn with_id_high(self, [length, ah, qpn]: [u16; 3]) -> Self {
        Self {
            length,
            ah: AhId(ah),
            source_qpn: Qpn(qpn),
            ..self
        }
    }

    /// The queue that the request was posted to.
    pub fn queue(&self) -> Option<Queue> {
        Queue::from_raw(Self::QUEUE.get(self.flags) as u8)
    }

    /// What the request, or the peer's request, asked for.
    pub fn operation(&self) -> Option<Operation> {
        Operation::from_raw(Self::OPERATION.get(self.flags) as u8)
    }

    /// The number of bytes that arrived.
    pub fn byte_len(&self) -> u32 {
        let high = match self.operation() {
            Some(Operation::Write) => u16::from_le_bytes([self.extra[0], self.extra[1]]),
            _ => 0,
        };
        (u32::from(high) << 16) | u32::from(self.length)
    }
}

impl Phased for Cqe {
    const PHASE_BYTE: usize = 3;
}
