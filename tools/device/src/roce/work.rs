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
    memory::{DmaRange, GuestMemory},
    nic::{MrTable, Nic},
};
use ferry_abi::{
    admin::{Key, PdId},
    roce::{
        MAX_MSG_SIZE,
        admin::{QpAttr, QpType},
        io::{
            BindMwSegment, DatagramSegment, FastMrRegReq, MaskedAtomicSegment, RdmaSegment,
            SendWqe, Sge, WqeOpcode,
        },
    },
};
use std::{fmt::Write, time::Duration};
use zerocopy::{FromBytes, IntoBytes};

/// In a datagram's queue key: use the QP's own. Only privileged software can have set such a key.
const CONTROLLED_QKEY: u32 = 1 << 31;

/// A request that has been taken from its ring, and has not ended.
pub(super) struct Work {
    pub(super) descriptor: SendWqe,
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
    Local(WqeOpcode),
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
    (pd, mrs): (PdId, &MrTable),
    buffers: &[Sge],
    needed: u8,
    (mut skip, mut length, mut end): (u32, u32, u32),
    spans: &mut Vec<DmaRange>,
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
        mrs.translate(pd, &used, needed, offset, part, spans)
            .map_err(|why| Failure::Lkey(used.key, why))?;
    }
    Ok(())
}

impl Work {
    /// The request with this count, before it has been read. `body` is only room.
    pub(super) fn new(tag: u32, body: Vec<Sge>) -> Self {
        Self {
            descriptor: SendWqe::default(),
            body,
            tag,
            length: 0,
        }
    }

    pub(super) fn has(&self, flag: u8) -> bool {
        self.descriptor.flags & flag != 0
    }

    pub(super) fn inline(&self) -> Option<&[u8]> {
        self.has(SendWqe::INLINE)
            .then(|| &self.body.as_bytes()[..self.descriptor.count.into()])
    }

    /// The start of the descriptor's target, as a `T`.
    fn target<T: FromBytes + Default>(&self) -> T {
        T::read_from_prefix(self.descriptor.segment.as_bytes()).map_or(T::default(), |(it, _)| it)
    }

    /// Where it goes from a QP with these attributes.
    pub(super) fn destination(&self, transport: QpType, own: &QpAttr) -> DatagramSegment {
        match self.target() {
            _ if !transport.is_datagram() => DatagramSegment {
                av: own.av,
                remote_qpn: own.dest_qp_num,
                ..Default::default()
            },
            to @ DatagramSegment {
                remote_qkey: CONTROLLED_QKEY..,
                ..
            } => DatagramSegment {
                remote_qkey: own.qkey,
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
    ) -> Result<WqeOpcode, Failure> {
        queue.read(memory, (self.tag, 0), self.descriptor.as_mut_bytes())?;
        let SendWqe {
            opcode: operation,
            flags,
            count,
            ..
        } = self.descriptor;
        let operation =
            WqeOpcode::from_raw(operation).ok_or(Failure::Malformed("no such operation"))?;
        let mut allowed = SendWqe::SIGNALED | SendWqe::FENCE | SendWqe::SOLICITED;
        if operation.sends_data() {
            allowed |= SendWqe::INLINE | SendWqe::WITH_IMM;
        }
        if operation == WqeOpcode::Send && !self.has(SendWqe::WITH_IMM) {
            allowed |= SendWqe::WITH_INV;
        }
        if flags & !allowed != 0 {
            return Err(Failure::Malformed("a flag does not suit the operation"));
        }
        let bytes = usize::from(count)
            * if self.has(SendWqe::INLINE) {
                1
            } else {
                size_of::<Sge>()
            };
        if bytes > queue.shape.max_inline_data() as usize {
            return Err(Failure::Malformed("its buffers do not fit in it"));
        }
        self.body
            .resize(bytes.div_ceil(size_of::<Sge>()), Sge::default());
        queue.read(
            memory,
            (self.tag, size_of::<SendWqe>()),
            &mut self.body.as_mut_bytes()[..bytes],
        )?;
        Ok(operation)
    }

    /// The bytes that it moves, if they are at most `limit`.
    fn measure(&self, operation: WqeOpcode, limit: u32) -> Result<u32, Failure> {
        let listed = || self.body.iter().map(|sge| u64::from(sge.length)).sum();
        let length = self
            .inline()
            .map_or_else(listed, |bytes| bytes.len() as u64);
        match operation {
            _ if operation.is_atomic() && length < ATOMIC_SIZE.into() => {
                Err(Failure::TooLong(ATOMIC_SIZE.into(), length))
            }
            _ if operation.is_atomic() => Ok(ATOMIC_SIZE),
            WqeOpcode::AtomicWrite | WqeOpcode::Flush if self.descriptor.count != 0 => {
                Err(Failure::Malformed("it must have no buffers"))
            }
            WqeOpcode::AtomicWrite => Ok(ATOMIC_SIZE),
            _ if length > limit.into() => Err(Failure::TooLong(length, limit.into())),
            _ => Ok(length as u32),
        }
    }

    /// What it asks of a QP with this `transport`, on a port with this `mtu`.
    pub(super) fn decode(
        &mut self,
        operation: WqeOpcode,
        transport: QpType,
        mtu: u32,
    ) -> Result<Task, Failure> {
        let is_datagram = transport.is_datagram();
        if !operation.is_supported_on(transport) || (self.has(SendWqe::WITH_INV) && is_datagram) {
            return Err(Failure::Malformed(
                "the QP's transport does not have that operation",
            ));
        }
        if matches!(
            operation,
            WqeOpcode::RegMr | WqeOpcode::LocalInv | WqeOpcode::BindMw
        ) {
            return Ok(Task::Local(operation));
        }
        self.length = self.measure(operation, if is_datagram { mtu } else { MAX_MSG_SIZE })?;
        if is_datagram && self.target::<DatagramSegment>().reserved != 0 {
            return Err(Failure::Malformed("a reserved bit is set"));
        }
        let SendWqe {
            flags,
            imm_data: immediate,
            ..
        } = self.descriptor;
        let remote = if is_datagram {
            RdmaSegment::default()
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
        let MaskedAtomicSegment {
            remote_addr: address,
            compare,
            operand,
            compare_mask,
            operand_mask,
        } = self.target();
        let operation = match (message.operation, compare_mask, operand_mask) {
            (WqeOpcode::MaskedCompareSwap, u64::MAX, u64::MAX) => WqeOpcode::CompareSwap,
            (WqeOpcode::MaskedFetchAdd, _, 0) => WqeOpcode::FetchAdd,
            (operation, ..) => operation,
        };
        let remote = RdmaSegment {
            remote_addr: address,
            rkey: Key(message.immediate),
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
        operation: WqeOpcode,
        user: User,
        mws: &mut Mws,
        nic: &mut Nic,
    ) -> Result<(), Failure> {
        let (key, result): (Key, Result<(), KeyError>) = match operation {
            WqeOpcode::RegMr => {
                let registration: FastMrRegReq = self.target();
                (
                    registration.lkey,
                    nic.mrs
                        .fast_register(user.pd, &registration, &nic.host.memory),
                )
            }
            WqeOpcode::BindMw => {
                let binding: BindMwSegment = self.target();
                (binding.mw_rkey, mws.bind(user, &binding, nic))
            }
            _ => {
                let key = Key(self.descriptor.imm_data);
                (key, mws.invalidate(user, key, false, nic))
            }
        };
        result.map_err(|why| Failure::Management(key, why))
    }

    /// For the trace.
    pub(super) fn describe(&self, task: &Task, transport: QpType, own: &QpAttr) -> String {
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
            ip(to.av.dgid),
            to.remote_qpn
        );
        if transport.is_datagram() {
            let _ = write!(text, " qkey {:#x}", to.remote_qkey);
        } else if *operation != WqeOpcode::Send {
            let _ = write!(
                text,
                ", rkey {:?} at {:#x}",
                remote.rkey, remote.remote_addr
            );
        }
        for (flag, word) in [
            (SendWqe::WITH_IMM, "immediate"),
            (SendWqe::WITH_INV, "invalidate"),
        ] {
            if self.has(flag) {
                let _ = write!(text, ", {word} {immediate:#x}");
            }
        }
        text + if self.has(SendWqe::INLINE) {
            ", inline"
        } else {
            ""
        }
    }
}
