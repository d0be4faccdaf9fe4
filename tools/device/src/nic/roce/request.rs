// SPDX-License-Identifier: GPL-2.0

//! A send descriptor, checked and decoded.

use super::{Failure, Nic, Waiter, qp::Qp, queue::Queue};
use crate::{error::KeyError, memory::GuestMemory, memory::Span, world::World};
use ferry_abi::{
    admin::{Key, PdId},
    roce::{
        MAX_MESSAGE, access,
        admin::{QpNumber, Transport},
        io::{
            Address, Binding, Datagram, MAX_SGES, Operation, Registration, Remote, SendDescriptor,
            Sge,
        },
    },
};
use std::{fmt, net::Ipv6Addr, time::Duration};
use zerocopy::{FromBytes, IntoBytes};

/// The size of an atomic operation.
pub(super) const ATOMIC_SIZE: u32 = 8;
/// In a datagram's queue key: use the QP's own. Only privileged software can have set such a key.
const CONTROLLED_QKEY: u32 = 1 << 31;

/// What a responder learns of a request.
#[derive(Clone, Copy)]
pub(crate) struct Packet {
    pub(crate) transport: Transport,
    pub(crate) operation: Operation,
    pub(crate) length: u32,
    pub(crate) address: Address,
    pub(crate) destination: QpNumber,
    /// Zeros if the sender's entry of the GID table is empty.
    pub(crate) source_gid: [u8; 16],
    pub(crate) remote: Remote,
    pub(super) source: QpNumber,
    pub(super) flags: u8,
    pub(super) immediate: u32,
    pub(super) qkey: u32,
    pub(super) psn: u32,
    /// How many sequence numbers the request takes.
    pub(super) packets: u32,
}

/// The part of a request that moves in one step.
pub(crate) struct Segment<'a> {
    pub(crate) packet: &'a Packet,
    pub(crate) offset: u32,
    pub(crate) length: u32,
    pub(crate) waiter: Waiter,
}

/// How far a request has come with its retries.
#[derive(Clone, Copy, Default)]
pub(super) struct Retries {
    pub(super) unanswered: u8,
    pub(super) not_ready: u8,
    stalled_since: Option<Duration>,
}

/// The request that a send queue is working on.
pub(crate) struct Request {
    pub(super) descriptor: SendDescriptor,
    /// Buffers, or inline bytes.
    body: [Sge; MAX_SGES],
    /// `None` for a request that stays on this NIC.
    pub(crate) packet: Result<Option<Packet>, Failure>,
    pub(super) pd: PdId,
    pub(super) qp: QpNumber,
    /// The descriptor's count.
    pub(super) tag: u32,
    /// Tells it from all others of its NIC.
    pub(crate) serial: u64,
    /// The bytes that have been moved.
    pub(crate) done: u32,
    /// The end of an injected delay.
    pub(crate) not_before: Duration,
    pub(super) retries: Retries,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            descriptor: SendDescriptor::default(),
            body: [Sge::default(); MAX_SGES],
            packet: Ok(None),
            pd: PdId::default(),
            qp: QpNumber::default(),
            tag: 0,
            serial: 0,
            done: 0,
            not_before: Duration::ZERO,
            retries: Retries::default(),
        }
    }
}

impl Request {
    pub(super) fn has(&self, flag: u8) -> bool {
        self.descriptor.flags & flag != 0
    }

    pub(crate) fn inline(&self) -> Option<&[u8]> {
        self.has(SendDescriptor::INLINE)
            .then(|| &self.body.as_bytes()[..self.descriptor.count.into()])
    }

    fn buffers(&self) -> &[Sge] {
        &self.body
            [..if self.has(SendDescriptor::INLINE) { 0 } else { self.descriptor.count.into() }]
    }

    /// The start of the descriptor's target, as a `T`.
    fn target<T: FromBytes + Default>(&self) -> T {
        T::read_from_prefix(self.descriptor.target.as_bytes()).map_or(T::default(), |(it, _)| it)
    }

    pub(crate) fn note_progress(&mut self) {
        self.retries = Retries::default();
    }

    /// How long it is since the first call after the request last moved.
    pub(crate) fn waited(&mut self, now: Duration) -> Duration {
        now - *self.retries.stalled_since.get_or_insert(now)
    }

    /// Copies the next descriptor of `queue`, and checks what all descriptors have in common.
    pub(super) fn read(
        &mut self,
        queue: &Queue,
        memory: &GuestMemory,
    ) -> Result<Operation, Failure> {
        queue.read(memory, 0, self.descriptor.as_mut_bytes())?;
        let SendDescriptor { operation, flags, count, .. } = self.descriptor;
        let operation =
            Operation::from_raw(operation).ok_or(Failure::Malformed("no such operation"))?;
        let mut allowed =
            SendDescriptor::SIGNALED | SendDescriptor::FENCE | SendDescriptor::SOLICITED;
        if operation.sends_data() {
            allowed |= SendDescriptor::INLINE | SendDescriptor::IMMEDIATE;
        }
        if operation == Operation::Send && !self.has(SendDescriptor::IMMEDIATE) {
            allowed |= SendDescriptor::INVALIDATE;
        }
        if flags & !allowed != 0 {
            return Err(Failure::Malformed("a flag does not suit the operation"));
        }
        let unit = if self.has(SendDescriptor::INLINE) { 1 } else { size_of::<Sge>() };
        let body = (self.body.as_mut_bytes()[..queue.shape.inline() as usize])
            .get_mut(..usize::from(count) * unit)
            .ok_or(Failure::Malformed("its buffers do not fit in it"))?;
        queue.read(memory, size_of::<SendDescriptor>(), body)?;
        Ok(operation)
    }

    /// The bytes that it moves, if they are at most `limit`.
    fn measure(&self, operation: Operation, limit: u32) -> Result<u32, Failure> {
        let listed = self.buffers().iter().map(|sge| u64::from(sge.length)).sum();
        let length = self.inline().map_or(listed, |bytes| bytes.len() as u64);
        match operation {
            Operation::CompareSwap | Operation::FetchAdd if length < ATOMIC_SIZE.into() => {
                Err(Failure::TooLong(ATOMIC_SIZE.into(), length))
            }
            Operation::CompareSwap | Operation::FetchAdd => Ok(ATOMIC_SIZE),
            Operation::AtomicWrite | Operation::Flush if self.descriptor.count != 0 => {
                Err(Failure::Malformed("it must have no buffers"))
            }
            Operation::AtomicWrite => Ok(ATOMIC_SIZE),
            _ if length > limit.into() => Err(Failure::TooLong(length, limit.into())),
            _ => Ok(length as u32),
        }
    }

    /// What goes to the peer of `qp`, on a port with this `mtu`. Its source GID is left out.
    pub(super) fn decode(
        &self,
        operation: Operation,
        qp: &Qp,
        mtu: u32,
    ) -> Result<Option<Packet>, Failure> {
        let (transport, attributes) = (qp.transport, &qp.attributes);
        if !operation.suits(transport)
            || (self.has(SendDescriptor::INVALIDATE) && transport.is_datagram())
        {
            return Err(Failure::Malformed("the QP's transport does not have that operation"));
        }
        if matches!(operation, Operation::Register | Operation::Invalidate | Operation::Bind) {
            return Ok(None);
        }
        let length =
            self.measure(operation, if transport.is_datagram() { mtu } else { MAX_MESSAGE })?;
        let (remote, datagram) = match transport.is_datagram() {
            true => (Remote::default(), self.target()),
            false => (
                self.target(),
                Datagram { address: attributes.path, qp: attributes.peer, ..Default::default() },
            ),
        };
        if datagram.reserved != 0 {
            return Err(Failure::Malformed("a reserved bit is set"));
        }
        let path_mtu = if transport.is_datagram() { mtu } else { 128 << attributes.mtu };
        Ok(Some(Packet {
            transport,
            operation,
            length,
            address: datagram.address,
            destination: datagram.qp,
            source_gid: [0; 16],
            remote,
            source: qp.number,
            flags: self.descriptor.flags,
            immediate: self.descriptor.immediate,
            qkey: if datagram.qkey & CONTROLLED_QKEY != 0 {
                attributes.qkey
            } else {
                datagram.qkey
            },
            psn: attributes.sq_psn,
            packets: length.div_ceil(path_mtu).max(1),
        }))
    }
}

impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operation, length, destination, remote, .. } = self;
        let gid = Ipv6Addr::from(self.address.gid).to_canonical();
        write!(f, "{operation:?} of {length} bytes, peer {gid} qp {destination:?}")?;
        if self.transport.is_datagram() {
            write!(f, " qkey {:#x}", self.qkey)?;
        } else if *operation != Operation::Send {
            write!(f, ", rkey {:?} at {:#x}", remote.key, remote.address)?;
        }
        for (flag, word) in
            [(SendDescriptor::IMMEDIATE, "immediate"), (SendDescriptor::INVALIDATE, "invalidate")]
        {
            if self.flags & flag != 0 {
                write!(f, ", {word} {:#x}", self.immediate)?;
            }
        }
        f.write_str(if self.flags & SendDescriptor::INLINE != 0 { ", inline" } else { "" })
    }
}

impl Nic {
    /// Appends the DMA ranges of `length` bytes of `buffers` from `skip`, for a message that ends
    /// at `end`. What it does not reach is not checked.
    pub(super) fn list_buffers(
        &self,
        pd: PdId,
        buffers: &[Sge],
        needed: u8,
        (mut skip, mut length, mut end): (u32, u32, u32),
        spans: &mut Vec<Span>,
    ) -> Result<(), (Key, KeyError)> {
        for buffer in buffers {
            let used = Sge { length: buffer.length.min(end), ..*buffer };
            let offset = skip.min(used.length);
            let part = length.min(used.length - offset);
            (skip, length, end) = (skip - offset, length - part, end - used.length);
            self.translate(pd, &used, needed, (offset, part), spans)
                .map_err(|why| (used.key, why))?;
        }
        Ok(())
    }

    /// Lists a segment's local memory, and says whether its pages are there.
    ///
    /// It is looked up anew for each turn, since a region may go while a request waits.
    pub(crate) fn gather_request(
        &mut self,
        request: &Request,
        segment: &Segment<'_>,
        spans: &mut Vec<Span>,
        world: &mut World,
    ) -> Result<bool, Failure> {
        spans.clear();
        let packet = segment.packet;
        let needed = if packet.operation.sends_data() { 0 } else { access::LOCAL_WRITE };
        let range = (segment.offset, segment.length, packet.length);
        match self.list_buffers(request.pd, request.buffers(), needed, range, spans) {
            Ok(()) => Ok(true),
            Err((_, why)) if self.awaits_pages(why, segment.waiter, world) => Ok(false),
            Err((key, why)) => Err(Failure::Lkey(key, why)),
        }
    }

    /// Carries out a request that changes a key.
    pub(crate) fn work_locally(&mut self, request: &Request) -> Result<(), Failure> {
        let (pd, SendDescriptor { operation, immediate, .. }) = (request.pd, request.descriptor);
        let (key, result) = match Operation::from_raw(operation) {
            Some(Operation::Register) => {
                let registration: Registration = request.target();
                (registration.key, self.fast_register(pd, &registration))
            }
            Some(Operation::Bind) => {
                let binding: Binding = request.target();
                (binding.window, self.bind_window(pd, request.qp, &binding))
            }
            _ => (Key(immediate), self.invalidate_key(pd, Key(immediate), None)),
        };
        result.map_err(|why| Failure::Management(key, why))
    }
}
