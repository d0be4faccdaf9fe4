// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A send descriptor, checked and decoded.

use super::{
    failure::Failure,
    mw::{Mws, User},
    port::ip,
    queue::Queue,
    transport::{ATOMIC_SIZE, Masks, Message},
};
use crate::{
    error::KeyError,
    memory::{GuestMemory, Span},
    nic::{Mrs, Nic},
};
use ferry_abi::{
    admin::{Key, PdId},
    roce::{
        MAX_MESSAGE,
        admin::{QpAttributes, Transport},
        io::{
            Binding, Datagram, MaskedAtomic, Operation, Registration, Remote, SendDescriptor, Sge,
        },
    },
};
use std::{fmt::Write, time::Duration};
use zerocopy::{FromBytes, IntoBytes};

/// In a datagram's queue key: use the QP's own. Only privileged software can have set such a key.
const CONTROLLED_QKEY: u32 = 1 << 31;

/// A request that has been taken from its ring, and has not ended.
pub(super) struct Work {
    pub(super) descriptor: SendDescriptor,
    /// Buffers, or inline bytes.
    pub(super) body: Vec<Sge>,
    /// The descriptor's count.
    pub(super) tag: u32,
    /// The bytes that it moves.
    pub(super) length: u32,
}

/// What a request is to do.
#[derive(Clone, Copy)]
pub(super) enum Task {
    /// It goes to the peer.
    Transmit(Message),
    /// It changes a key of this NIC.
    Local(Operation),
}

/// A request that waits to be begun.
pub(super) struct Staged {
    pub(super) work: Work,
    pub(super) task: Result<Task, Failure>,
    /// The end of an injected delay, or of the checker's hold.
    pub(super) not_before: Duration,
}

/// Appends the DMA ranges of `length` bytes of `buffers` from `skip`, for a message that ends at
/// `end`. What it does not reach is not checked.
pub(super) fn list_buffers(
    (pd, mrs): (PdId, &Mrs),
    buffers: &[Sge],
    needed: u8,
    (mut skip, mut length, mut end): (u32, u32, u32),
    spans: &mut Vec<Span>,
) -> Result<(), Failure> {
    spans.clear();
    for buffer in buffers {
        let used = Sge {
            length: buffer.length.min(end),
            ..*buffer
        };
        let offset = skip.min(used.length);
        let part = length.min(used.length - offset);
        (skip, length, end) = (skip - offset, length - part, end - used.length);
        mrs.translate(pd, &used, needed, (offset, part), spans)
            .map_err(|why| Failure::Lkey(used.key, why))?;
    }
    Ok(())
}

impl Work {
    /// The request with this count, before it has been read. `body` is only room.
    pub(super) fn new(tag: u32, body: Vec<Sge>) -> Self {
        Self {
            descriptor: SendDescriptor::default(),
            body,
            tag,
            length: 0,
        }
    }

    pub(super) fn has(&self, flag: u8) -> bool {
        self.descriptor.flags & flag != 0
    }

    pub(super) fn inline(&self) -> Option<&[u8]> {
        self.has(SendDescriptor::INLINE)
            .then(|| &self.body.as_bytes()[..self.descriptor.count.into()])
    }

    /// The start of the descriptor's target, as a `T`.
    fn target<T: FromBytes + Default>(&self) -> T {
        T::read_from_prefix(self.descriptor.target.as_bytes()).map_or(T::default(), |(it, _)| it)
    }

    /// Where it goes from a QP with these attributes.
    pub(super) fn destination(&self, transport: Transport, own: &QpAttributes) -> Datagram {
        match self.target() {
            _ if !transport.is_datagram() => Datagram {
                address: own.path,
                qp: own.peer,
                ..Default::default()
            },
            to @ Datagram {
                qkey: CONTROLLED_QKEY..,
                ..
            } => Datagram {
                qkey: own.qkey,
                ..to
            },
            to => to,
        }
    }

    /// Copies its descriptor from `queue`, and checks what all descriptors have in common.
    pub(super) fn read(
        &mut self,
        queue: &Queue,
        memory: &GuestMemory,
    ) -> Result<Operation, Failure> {
        queue.read(memory, (self.tag, 0), self.descriptor.as_mut_bytes())?;
        let SendDescriptor {
            operation,
            flags,
            count,
            ..
        } = self.descriptor;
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
        let bytes = usize::from(count)
            * if self.has(SendDescriptor::INLINE) {
                1
            } else {
                size_of::<Sge>()
            };
        if bytes > queue.shape.inline() as usize {
            return Err(Failure::Malformed("its buffers do not fit in it"));
        }
        self.body
            .resize(bytes.div_ceil(size_of::<Sge>()), Sge::default());
        queue.read(
            memory,
            (self.tag, size_of::<SendDescriptor>()),
            &mut self.body.as_mut_bytes()[..bytes],
        )?;
        Ok(operation)
    }

    /// The bytes that it moves, if they are at most `limit`.
    fn measure(&self, operation: Operation, limit: u32) -> Result<u32, Failure> {
        let listed = || self.body.iter().map(|sge| u64::from(sge.length)).sum();
        let length = self
            .inline()
            .map_or_else(listed, |bytes| bytes.len() as u64);
        match operation {
            _ if operation.is_atomic() && length < ATOMIC_SIZE.into() => {
                Err(Failure::TooLong(ATOMIC_SIZE.into(), length))
            }
            _ if operation.is_atomic() => Ok(ATOMIC_SIZE),
            Operation::AtomicWrite | Operation::Flush if self.descriptor.count != 0 => {
                Err(Failure::Malformed("it must have no buffers"))
            }
            Operation::AtomicWrite => Ok(ATOMIC_SIZE),
            _ if length > limit.into() => Err(Failure::TooLong(length, limit.into())),
            _ => Ok(length as u32),
        }
    }

    /// What it asks of a QP with this `transport`, on a port with this `mtu`.
    pub(super) fn decode(
        &mut self,
        operation: Operation,
        transport: Transport,
        mtu: u32,
    ) -> Result<Task, Failure> {
        let is_datagram = transport.is_datagram();
        if !operation.suits(transport) || (self.has(SendDescriptor::INVALIDATE) && is_datagram) {
            return Err(Failure::Malformed(
                "the QP's transport does not have that operation",
            ));
        }
        if matches!(
            operation,
            Operation::Register | Operation::Invalidate | Operation::Bind
        ) {
            return Ok(Task::Local(operation));
        }
        self.length = self.measure(operation, if is_datagram { mtu } else { MAX_MESSAGE })?;
        if is_datagram && self.target::<Datagram>().reserved != 0 {
            return Err(Failure::Malformed("a reserved bit is set"));
        }
        let SendDescriptor {
            flags, immediate, ..
        } = self.descriptor;
        let remote = if is_datagram {
            Remote::default()
        } else {
            self.target()
        };
        let (length, masks) = (self.length, Masks::default());
        let message = Message {
            operation,
            length,
            flags,
            immediate,
            remote,
            masks,
        };
        Ok(Task::Transmit(if operation.is_masked() {
            self.with_masks(message)
        } else {
            message
        }))
    }

    /// With masks that change nothing it becomes a plain operation, which any peer has.
    fn with_masks(&self, message: Message) -> Message {
        let MaskedAtomic {
            address,
            compare,
            operand,
            compare_mask,
            operand_mask,
        } = self.target();
        let operation = match (message.operation, compare_mask, operand_mask) {
            (Operation::MaskedCompareSwap, u64::MAX, u64::MAX) => Operation::CompareSwap,
            (Operation::MaskedFetchAdd, _, 0) => Operation::FetchAdd,
            (operation, ..) => operation,
        };
        let remote = Remote {
            address,
            key: Key(message.immediate),
            compare,
            operand,
            ..Default::default()
        };
        let masks = Masks {
            compare: compare_mask,
            operand: operand_mask,
        };
        Message {
            operation,
            remote,
            masks,
            immediate: 0,
            ..message
        }
    }

    /// Carries out a request that changes a key.
    pub(super) fn run_locally(
        &self,
        operation: Operation,
        user: User,
        mws: &mut Mws,
        nic: &mut Nic,
    ) -> Result<(), Failure> {
        let (key, result): (Key, Result<(), KeyError>) = match operation {
            Operation::Register => {
                let registration: Registration = self.target();
                (
                    registration.key,
                    nic.mrs
                        .fast_register(user.pd, &registration, &nic.host.memory),
                )
            }
            Operation::Bind => {
                let binding: Binding = self.target();
                (binding.window, mws.bind(user, &binding, nic))
            }
            _ => {
                let key = Key(self.descriptor.immediate);
                (key, mws.invalidate(user, key, false, nic))
            }
        };
        result.map_err(|why| Failure::Management(key, why))
    }

    /// For the trace.
    pub(super) fn describe(&self, task: &Task, transport: Transport, own: &QpAttributes) -> String {
        let Message {
            operation,
            length,
            remote,
            immediate,
            ..
        } = match task {
            Task::Transmit(message) => message,
            Task::Local(operation) => return format!("{operation:?}"),
        };
        let to = self.destination(transport, own);
        let mut text = format!(
            "{operation:?} of {length} bytes, peer {} qp {:?}",
            ip(to.address.gid),
            to.qp
        );
        if transport.is_datagram() {
            let _ = write!(text, " qkey {:#x}", to.qkey);
        } else if *operation != Operation::Send {
            let _ = write!(text, ", rkey {:?} at {:#x}", remote.key, remote.address);
        }
        for (flag, word) in [
            (SendDescriptor::IMMEDIATE, "immediate"),
            (SendDescriptor::INVALIDATE, "invalidate"),
        ] {
            if self.has(flag) {
                let _ = write!(text, ", {word} {immediate:#x}");
            }
        }
        text + if self.has(SendDescriptor::INLINE) {
            ", inline"
        } else {
            ""
        }
    }
}
