// SPDX-License-Identifier: GPL-2.0

//! A send descriptor, checked and decoded.

use super::{Nic, qp::Qp};
use crate::{error::Failure, memory::Span};
use ferry_abi::{
    admin::{AhId, PdId, Qpn, Transport, access, caps},
    io::{self, Operation, SendDescriptor, Sge},
};
use std::{fmt, net::Ipv6Addr, time::Duration};

/// What a responder learns of a request.
#[derive(Clone, Copy)]
pub(crate) struct Packet {
    pub(crate) transport: Transport,
    pub(crate) operation: Operation,
    pub(crate) length: u32,
    pub(crate) source_gid: [u8; 16],
    pub(crate) source_qpn: Qpn,
    pub(crate) qpn: Qpn,
    pub(crate) qkey: u32,
    pub(crate) immediate: Option<u32>,
    /// The sender's QP has unsolicited writes.
    pub(crate) unsolicited: bool,
    /// The responder's memory, for a read or a write.
    pub(crate) remote: Sge,
}

/// A send, read or write that has not ended.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) descriptor: SendDescriptor,
    pd: PdId,
    pub(crate) packet: Packet,
    pub(crate) ah: AhId,
    pub(crate) gid: [u8; 16],
    /// The bytes that have been moved.
    pub(crate) done: u32,
    /// The start of this write is yet to be placed one time too many.
    pub(crate) twice: bool,
    /// The end of an injected delay.
    pub(crate) not_before: Duration,
    pub(crate) rnr_retry: u8,
    pub(crate) rnr_count: u32,
    pub(crate) silent_since: Option<Duration>,
    /// The peer's count of resets when it first answered.
    pub(crate) peer_epoch: Option<u32>,
}

fn sges(descriptor: &SendDescriptor) -> [Sge; io::SEND_SGES] {
    zerocopy::transmute!(descriptor.body)
}

impl Request {
    pub(crate) fn inline(&self) -> Option<&[u8]> {
        let SendDescriptor { control, count, body, .. } = &self.descriptor;
        (control & SendDescriptor::INLINE != 0).then(|| &body[..usize::from(*count)])
    }

    /// Whether both go to the same QP.
    pub(crate) fn shares_path(&self, other: &Self) -> bool {
        self.ah == other.ah && self.packet.qpn == other.packet.qpn
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Packet { operation, length, qpn, qkey, remote, .. } = self.packet;
        let gid = Ipv6Addr::from(self.gid);
        write!(f, "{operation:?} of {length} bytes, peer {gid} qp {qpn:?} qkey {qkey:#x}")?;
        if operation != Operation::Send {
            write!(f, ", rkey {:?} at {:?}", remote.key, remote.address)?;
        }
        if let Some(immediate) = self.packet.immediate {
            write!(f, ", immediate {immediate:#x}")?;
        }
        f.write_str(if self.inline().is_some() { ", inline" } else { "" })
    }
}

/// Checks what all descriptors have in common, and returns the operation.
pub(crate) fn operation_of(descriptor: &SendDescriptor) -> Result<Operation, Failure> {
    let control = descriptor.control;
    if control & SendDescriptor::REQUIRED != SendDescriptor::REQUIRED {
        return Err(Failure::Malformed("a required flag is clear"));
    }
    let reserved =
        descriptor.hints >> 2 != 0 || descriptor.reserved != 0 || descriptor.reserved2 != [0; 3];
    if reserved || control & SendDescriptor::RESERVED != 0 {
        return Err(Failure::Malformed("a reserved bit is set"));
    }
    let operation = Operation::from_raw(SendDescriptor::OPERATION.get(control) as u8)
        .ok_or(Failure::Unsupported("that operation"))?;
    if control & SendDescriptor::INLINE != 0 && operation != Operation::Send {
        return Err(Failure::Malformed("only a send can be inline"));
    }
    if control & SendDescriptor::IMMEDIATE != 0
        && !matches!(operation, Operation::Send | Operation::Write)
    {
        return Err(Failure::Malformed("only a send or a write can have immediate data"));
    }
    Ok(operation)
}

impl Nic {
    /// The length of a send, read or write.
    fn measure(
        &self,
        qp: &Qp,
        descriptor: &SendDescriptor,
        operation: Operation,
    ) -> Result<u32, Failure> {
        let (config, count) = (&self.config, descriptor.count);
        let [first, second] = sges(descriptor);
        let (length, limit) = match operation {
            Operation::Send if descriptor.control & SendDescriptor::INLINE != 0 => {
                (count.into(), config.max_inline)
            }
            Operation::Send if u32::from(count) > config.max_send_sge => {
                return Err(Failure::Malformed("it has too many buffers"));
            }
            Operation::Send => {
                let used = [first, second].into_iter().take(count.into());
                (used.map(|sge| u64::from(sge.length)).sum(), config.mtu)
            }
            _ if qp.transport != Transport::Srd => {
                return Err(Failure::Unsupported("RDMA over UD"));
            }
            Operation::Read if !config.has(caps::RDMA_READ) => {
                return Err(Failure::Unsupported("RDMA read"));
            }
            Operation::Write if !config.has(caps::RDMA_WRITE) => {
                return Err(Failure::Unsupported("RDMA write"));
            }
            _ if count > 1 || first.length != second.length * u32::from(count) => {
                return Err(Failure::Malformed("its local and remote buffers differ in length"));
            }
            _ => (first.length.into(), config.max_rdma_size),
        };
        if length > limit.into() { Err(Failure::TooLong(length, limit)) } else { Ok(length as u32) }
    }

    pub(crate) fn decode(
        &self,
        qp: &Qp,
        descriptor: SendDescriptor,
        operation: Operation,
    ) -> Result<Request, Failure> {
        let length = self.measure(qp, &descriptor, operation)?;
        let ah = self.state.ahs.get(descriptor.ah.0).ok().filter(|ah| ah.pd == qp.pd);
        let has_immediate = descriptor.control & SendDescriptor::IMMEDIATE != 0;
        Ok(Request {
            descriptor,
            pd: qp.pd,
            packet: Packet {
                transport: qp.transport,
                operation,
                length,
                source_gid: self.gid(),
                source_qpn: qp.qpn,
                qpn: descriptor.qpn,
                qkey: descriptor.qkey,
                immediate: has_immediate.then_some(descriptor.immediate),
                unsolicited: qp.unsolicited_writes,
                remote: sges(&descriptor)[0],
            },
            ah: descriptor.ah,
            gid: ah.ok_or(Failure::Ah(descriptor.ah))?.gid,
            done: 0,
            twice: false,
            not_before: Duration::ZERO,
            rnr_retry: qp.rnr_retry,
            rnr_count: 0,
            silent_since: None,
            peer_epoch: None,
        })
    }

    /// Lists the local memory of `length` bytes of a request, from `offset`.
    ///
    /// It is looked up anew for each turn, since a region may go while a request waits.
    pub(crate) fn gather(
        &self,
        request: &Request,
        offset: u32,
        length: u32,
        spans: &mut Vec<Span>,
    ) -> Result<(), Failure> {
        spans.clear();
        let mut add = |sge: &Sge, needed, part| {
            self.translate(request.pd, sge, needed, part, spans)
                .map_err(|why| Failure::Lkey(sge.key, why))
        };
        let (sges, count) = (sges(&request.descriptor), usize::from(request.descriptor.count));
        match request.packet.operation {
            _ if request.inline().is_some() || count == 0 => Ok(()),
            Operation::Send => {
                sges[..count].iter().try_for_each(|sge| add(sge, 0, (0, sge.length)))
            }
            Operation::Read => add(&sges[1], access::LOCAL_WRITE, (offset, length)),
            _ if sges[1].length == 0 && self.config.check_empty_write != 0 => {
                let key = sges[1].key;
                self.region(request.pd, key, 0).map(drop).map_err(|why| Failure::Lkey(key, why))
            }
            _ => add(&sges[1], 0, (offset, length)),
        }
    }
}
