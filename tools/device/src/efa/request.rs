// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A send descriptor, checked and decoded.

use super::failure::Failure;
use crate::{config::Config, memory::DmaRange, nic::Nic};
use ferry_abi::{
    admin::{AhId, PdId, QpType, Qpn, access, caps},
    io::{self, SendOpType, Sge, TxWqe, TxWqe128},
};
use std::{fmt, mem::offset_of, net::Ipv6Addr, time::Duration};
use zerocopy::IntoBytes;

/// What a QP's descriptors look like.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub(super) wide: bool,
    pub(super) wide_ids: bool,
}

/// What a responder learns of a request.
#[derive(Clone, Copy)]
pub(super) struct Packet {
    pub(super) transport: QpType,
    pub(super) operation: SendOpType,
    pub(super) length: u32,
    pub(super) source_gid: [u8; 16],
    pub(super) source_qpn: Qpn,
    pub(super) qpn: Qpn,
    pub(super) qkey: u32,
    pub(super) immediate: Option<u32>,
    /// The sender's QP has unsolicited writes.
    pub(super) unsolicited: bool,
    /// The responder's memory, for a read or a write.
    pub(super) remote: Sge,
}

impl Packet {
    /// The bytes of a receive that are left free in front of the message.
    pub(super) fn headroom(&self) -> u32 {
        if self.transport == QpType::Ud {
            io::GRH_SIZE
        } else {
            0
        }
    }
}

/// A send, read or write that has not ended.
#[derive(Clone, Copy)]
pub(super) struct Request {
    /// A narrow one is filled up with zeros.
    pub(super) descriptor: TxWqe128,
    pub(super) pd: PdId,
    pub(super) packet: Packet,
    pub(super) ah: AhId,
    pub(super) gid: [u8; 16],
    /// The bytes that have been moved.
    pub(super) done: u32,
    /// Its bytes from here on move first.
    pub(super) cut: u32,
    /// The start of this write is yet to be placed one time too many.
    pub(super) twice: bool,
    /// The end of an injected delay.
    pub(super) not_before: Duration,
    pub(super) rnr_retry: u8,
    pub(super) rnr_count: u32,
    pub(super) silent_since: Option<Duration>,
    /// The peer's count of resets when it first answered.
    pub(super) peer_epoch: Option<u32>,
    /// How it ended, if its NIC could not write the completion at the time.
    pub(super) result: Option<Result<(), Failure>>,
}

pub(super) fn sges(descriptor: &TxWqe) -> [Sge; io::TX_DESC_NUM_BUFS] {
    zerocopy::transmute!(descriptor.data)
}

impl Request {
    pub(super) fn inline(&self) -> Option<&[u8]> {
        let TxWqe {
            ctrl: control,
            length: count,
            ..
        } = self.descriptor.head;
        let remote = if self.packet.operation == SendOpType::RdmaWrite {
            size_of::<Sge>()
        } else {
            0
        };
        let bytes = &self.descriptor.as_bytes()[offset_of!(TxWqe, data) + remote..];
        (control & TxWqe::INLINE_MSG != 0).then(|| &bytes[..usize::from(count)])
    }

    /// Its local buffers.
    pub(super) fn buffers(&self) -> Vec<Sge> {
        let count = if self.inline().is_some() {
            0
        } else {
            self.descriptor.head.length
        };
        let remote = usize::from(self.packet.operation != SendOpType::Send);
        sges(&self.descriptor.head)
            .into_iter()
            .skip(remote)
            .take(count.into())
            .collect()
    }

    /// Where the bytes start that are next to move, and how many follow in a row.
    pub(super) fn next_piece(&self) -> (u32, u32) {
        let tail = self.packet.length - self.cut;
        match self.done.checked_sub(tail) {
            Some(offset) => (offset, self.cut - offset),
            None => (self.cut + self.done, tail - self.done),
        }
    }

    /// Whether both go to the same QP.
    pub(super) fn shares_path(&self, other: &Self) -> bool {
        self.ah == other.ah && self.packet.qpn == other.packet.qpn
    }

    /// Lists the local memory of the `length` bytes that are next to move.
    ///
    /// It is looked up anew for each turn, since a region may go while a request waits.
    pub(super) fn gather(
        &self,
        length: u32,
        nic: &Nic,
        spans: &mut Vec<DmaRange>,
    ) -> Result<(), Failure> {
        spans.clear();
        let mut add = |sge: &Sge, needed, part: (u32, u32)| {
            nic.mrs
                .translate(self.pd, sge, needed, part.0, part.1, spans)
                .map_err(|why| Failure::Lkey(sge.key, why))
        };
        let (sges, count) = (
            sges(&self.descriptor.head),
            usize::from(self.descriptor.head.length),
        );
        let part = (self.next_piece().0, length);
        match self.packet.operation {
            _ if self.inline().is_some() || count == 0 => Ok(()),
            SendOpType::Send => sges[..count]
                .iter()
                .try_for_each(|sge| add(sge, 0, (0, sge.length))),
            SendOpType::RdmaRead => add(&sges[1], access::LOCAL_WRITE, part),
            _ if sges[1].length == 0 && nic.config.check_empty_write => {
                let key = sges[1].key;
                nic.mrs
                    .check_key(self.pd, key, 0)
                    .map(drop)
                    .map_err(|why| Failure::Lkey(key, why))
            }
            _ => add(&sges[1], 0, part),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Packet {
            operation,
            length,
            qpn,
            qkey,
            remote,
            ..
        } = self.packet;
        let gid = Ipv6Addr::from(self.gid);
        write!(
            f,
            "{operation:?} of {length} bytes, peer {gid} qp {qpn:?} qkey {qkey:#x}"
        )?;
        if operation != SendOpType::Send {
            write!(f, ", rkey {:?} at {:?}", remote.key, remote.addr)?;
        }
        if let Some(immediate) = self.packet.immediate {
            write!(f, ", immediate {immediate:#x}")?;
        }
        f.write_str(if self.inline().is_some() {
            ", inline"
        } else {
            ""
        })
    }
}

/// Checks what all descriptors have in common, and returns the operation.
pub(super) fn operation_of(descriptor: &TxWqe, format: Format) -> Result<SendOpType, Failure> {
    let control = descriptor.ctrl;
    if control & TxWqe::REQUIRED != TxWqe::REQUIRED {
        return Err(Failure::Malformed("a required flag is clear"));
    }
    let reserved = descriptor.ctrl3 >> 2 != 0
        || descriptor.reserved != 0
        || descriptor.reserved2 != [0; 3]
        || (!format.wide_ids && descriptor.req_id_ex != [0; 3]);
    if reserved || control & TxWqe::RESERVED != 0 {
        return Err(Failure::Malformed("a reserved bit is set"));
    }
    let operation = SendOpType::from_raw(TxWqe::OP_TYPE.get(control) as u8)
        .ok_or(Failure::Unsupported("that operation"))?;
    let may_be_inline =
        operation == SendOpType::Send || (operation == SendOpType::RdmaWrite && format.wide);
    if control & TxWqe::INLINE_MSG != 0 && !may_be_inline {
        return Err(Failure::Malformed(
            "only a send, or a write in a wide descriptor, can be inline",
        ));
    }
    if control & TxWqe::HAS_IMM != 0
        && !matches!(operation, SendOpType::Send | SendOpType::RdmaWrite)
    {
        return Err(Failure::Malformed(
            "only a send or a write can have immediate data",
        ));
    }
    Ok(operation)
}

/// The length of a send, read or write.
pub(super) fn measure(
    config: &Config,
    transport: QpType,
    descriptor: &TxWqe,
    format: Format,
    operation: SendOpType,
) -> Result<u32, Failure> {
    let count = descriptor.length;
    let [first, second] = sges(descriptor);
    let is_inline = descriptor.ctrl & TxWqe::INLINE_MSG != 0;
    let max_inline = if format.wide {
        io::TX_DESC_INLINE_MAX_SIZE_128 as u32
    } else {
        config.max_inline
    };
    let (length, limit) = match operation {
        SendOpType::Send if is_inline => (count.into(), max_inline),
        SendOpType::Send if u32::from(count) > config.max_send_sge => {
            return Err(Failure::Malformed("it has too many SGEs"));
        }
        SendOpType::Send => {
            let used = [first, second].into_iter().take(count.into());
            (used.map(|sge| u64::from(sge.length)).sum(), config.mtu)
        }
        _ if transport != QpType::Srd => {
            return Err(Failure::Unsupported("RDMA over UD"));
        }
        SendOpType::RdmaRead if !config.has_cap(caps::RDMA_READ) => {
            return Err(Failure::Unsupported("RDMA read"));
        }
        SendOpType::RdmaWrite if !config.has_cap(caps::RDMA_WRITE) => {
            return Err(Failure::Unsupported("RDMA write"));
        }
        _ if is_inline && first.length == u32::from(count) => (count.into(), max_inline),
        _ if is_inline || count > 1 || first.length != second.length * u32::from(count) => {
            return Err(Failure::Malformed(
                "its local and remote buffers differ in length",
            ));
        }
        _ => (first.length.into(), config.max_rdma_size),
    };
    if length > limit.into() {
        Err(Failure::TooLong(length, limit))
    } else {
        Ok(length as u32)
    }
}
