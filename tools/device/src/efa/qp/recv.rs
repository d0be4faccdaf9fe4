// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The responder: receive queues, and what peers may do to this NIC's memory.

use super::Qp;
use crate::{
    efa::{adapter::Adapter, cq::Sink, failure::Failure, request::Packet},
    fault::InjectionPoint,
    memory::{DmaRange, GuestMemory},
    nic::{Counter, Nic, Ring},
};
use ferry_abi::{
    admin::{AhId, CounterEvent, Key, QpState, QpType, access},
    io::{self, Cqe, QueueType, RxDesc, SendOpType, Sge},
};
use zerocopy::IntoBytes;

pub(in crate::efa) struct RecvQueue {
    pub(in crate::efa) sink: Sink,
    ring: Option<Ring>,
    doorbell: u16,
    /// The buffers of the receive that was taken last.
    buffers: Vec<Sge>,
}

impl RecvQueue {
    pub(in crate::efa) fn new(sink: Sink, ring: Option<Ring>) -> Self {
        Self {
            sink,
            ring,
            doorbell: 0,
            buffers: Vec::new(),
        }
    }

    pub(super) fn reset(&mut self) {
        self.doorbell = 0;
        self.ring.iter_mut().for_each(|ring| ring.cursor.rewind());
    }

    fn fits(&self, doorbell: u16) -> bool {
        let ring = self.ring.as_ref();
        ring.is_some_and(|ring| ring.cursor.distance_to(doorbell) <= ring.cursor.depth())
    }

    /// The number of descriptors that are posted.
    pub(super) fn posted(&self) -> usize {
        self.ring
            .as_ref()
            .map_or(0, |ring| ring.cursor.distance_to(self.doorbell))
    }

    /// Whether a posted receive names the region of `key`.
    pub(in crate::efa) fn names(&self, key: Key, memory: &GuestMemory) -> bool {
        let Some(ring) = &self.ring else { return false };
        let mut posted = vec![RxDesc::default(); self.posted()];
        let to_end = posted.len().min(ring.cursor.depth() - ring.cursor.index());
        let (near, wrapped) = posted.split_at_mut(to_end);
        memory.read(ring.address(0), near.as_mut_bytes()).is_ok()
            && memory
                .read(ring.address(to_end), wrapped.as_mut_bytes())
                .is_ok()
            && posted
                .iter()
                .any(|descriptor| io::LKEY.get(descriptor.lkey_ctrl) == key.0)
    }

    /// Takes the next receive off the ring, and leaves its buffers in `buffers`.
    fn take(&mut self, nic: &Nic) -> Option<(u16, Result<(), Failure>)> {
        let posted = self.posted();
        let ring = self.ring.as_mut().filter(|_| posted > 0)?;
        let (mut id, known) = (0, io::LKEY.mask() | RxDesc::FIRST | RxDesc::LAST);
        self.buffers.clear();
        while self.buffers.len() < posted.min(nic.config.max_recv_sge as usize) {
            let read = nic.host.memory.read_value(ring.address(0));
            ring.cursor.advance();
            let RxDesc {
                buf_addr: address,
                length,
                lkey_ctrl: control,
                req_id: its_id,
            } = match read {
                Ok(descriptor) => descriptor,
                Err(why) => return Some((id, Err(Failure::Dma(why)))),
            };
            let first = self.buffers.is_empty();
            id = if first { its_id } else { id };
            if control & !known != 0 || (control & RxDesc::FIRST != 0) != first {
                return Some((id, Err(Failure::Malformed("its flags are wrong"))));
            }
            let key = Key(io::LKEY.get(control));
            self.buffers.push(Sge {
                length: length.into(),
                key,
                addr: address,
            });
            if control & RxDesc::LAST != 0 {
                return Some((id, Ok(())));
            }
        }
        Some((id, Err(Failure::Malformed("its last buffer is missing"))))
    }
}

impl Qp {
    pub(in crate::efa) fn ring_recv(&mut self, doorbell: u16, adapter: &mut Adapter) {
        if self.state == QpState::Reset {
            trace!(
                adapter.nic.host,
                "qp {:?} ignored a receive doorbell: it is in reset", self.qpn
            );
        } else if self.rq.fits(doorbell) {
            self.rq.doorbell = doorbell;
            if self.state == QpState::Error {
                self.flush_receives(adapter);
            }
        } else {
            self.fail("its receive doorbell overruns the ring", adapter);
        }
    }

    fn has_receive(&mut self, adapter: &Adapter) -> bool {
        // Polling loses the order between doorbells, so this one may be newer than it was found.
        if let Some(shared) = adapter.doorbells.as_ref().filter(|_| self.rq.posted() == 0) {
            let polled = shared
                .load(self.doorbells[1])
                .filter(|&count| self.rq.fits(count));
            self.rq.doorbell = polled.unwrap_or(self.rq.doorbell);
        }
        self.rq.posted() > 0
    }

    pub(super) fn flush_receives(&mut self, adapter: &mut Adapter) {
        self.has_receive(adapter);
        while let Some((id, _)) = self.rq.take(&adapter.nic) {
            self.fail_receive(id, Failure::Flushed, adapter);
        }
    }

    fn fail_receive(&self, id: u16, why: Failure, adapter: &mut Adapter) {
        let Adapter { nic, cqs, .. } = adapter;
        let outcome = self.trace_outcome("receive", id.into(), Err(why), &nic.host);
        nic.counters.add(Counter::FAILED_WRS, 1);
        let entry = Cqe::new(
            self.qpn,
            QueueType::Recv,
            id,
            SendOpType::Send as u8,
            outcome,
        );
        cqs.write(self.rq.sink, entry, nic);
        self.count(CounterEvent::RecvCompErr, adapter);
    }

    /// Whether the QP takes notice of a peer's request. The error is the one that the peer sees.
    pub(in crate::efa) fn accept(&self, packet: &Packet, nic: &mut Nic) -> Result<(), Failure> {
        let why = match self.state {
            _ if self.transport != packet.transport => "has another transport",
            QpState::Error => "is in the error state",
            state if state < QpState::Rtr => "is not ready to receive",
            _ if self.qkey == packet.qkey => return Ok(()),
            _ => {
                nic.counters.add(Counter::QKEY_VIOLATIONS, 1);
                "has another qkey"
            }
        };
        Err(Failure::Destination(packet.qpn, why))
    }

    /// Lists the memory of a `part` of a peer's read or write, which is an offset and a length.
    pub(in crate::efa) fn locate(
        &self,
        packet: &Packet,
        part: (u32, u32),
        spans: &mut Vec<DmaRange>,
        Adapter { nic, ahs, .. }: &Adapter,
    ) -> Result<(), Failure> {
        ahs.find(self.pd, packet.source_gid)
            .ok_or(Failure::UnknownPeer)?;
        let must_agree = packet.immediate.is_some() && nic.config.check_unsolicited;
        if must_agree && self.unsolicited_writes != packet.unsolicited {
            return Err(Failure::FeatureMismatch);
        }
        let needed = match packet.operation {
            SendOpType::RdmaRead => access::REMOTE_READ,
            _ => access::REMOTE_WRITE,
        };
        spans.clear();
        let listed = nic
            .mrs
            .translate(self.pd, &packet.remote, needed, part.0, part.1, spans);
        listed.map_err(|why| Failure::Rkey(packet.remote.key, why))
    }

    fn takes_receive(&self, packet: &Packet) -> bool {
        packet.operation == SendOpType::Send || !self.unsolicited_writes
    }

    /// Whether a send, or a write with immediate data, could be completed now.
    pub(in crate::efa) fn check_ready(
        &mut self,
        packet: &Packet,
        adapter: &mut Adapter,
    ) -> Result<(), Failure> {
        let is_srd = packet.transport == QpType::Srd;
        let is_ready = !self.takes_receive(packet)
            || !(is_srd
                && adapter
                    .nic
                    .faults
                    .inject_at(InjectionPoint::MessageArrival)
                    .is_some())
                && self.has_receive(adapter);
        if is_ready {
            Ok(())
        } else {
            Err(Failure::NotReady)
        }
    }

    /// Completes a send, whose `message` it places, or a write with immediate data.
    pub(in crate::efa) fn receive(
        &mut self,
        packet: &Packet,
        message: &[u8],
        spans: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Result<(), Failure> {
        if !self.takes_receive(packet) {
            self.complete_receive(packet, None, adapter);
            return Ok(());
        }
        let (id, taken) = self.rq.take(&adapter.nic).ok_or(Failure::NotReady)?;
        let placed = taken.and_then(|()| match packet.operation {
            SendOpType::Send => self.scatter(packet, message, spans, &adapter.nic),
            _ => Ok(()),
        });
        match placed {
            Ok(()) => self.complete_receive(packet, Some(id), adapter),
            Err(why) => {
                if let (Failure::Lkey(key, error), Some(checker)) = (why, &adapter.nic.checker) {
                    checker.on_bad_receive_lkey(self.qpn.0.into(), key.0, error);
                }
                self.fail_receive(id, why, adapter)
            }
        }
        placed.map_err(|why| match why {
            Failure::TooLong(length, room) => Failure::ReceiveTooShort(length, room),
            _ => Failure::BadReceive,
        })
    }

    /// Writes a message to the receive that was taken last.
    fn scatter(
        &self,
        packet: &Packet,
        message: &[u8],
        spans: &mut Vec<DmaRange>,
        nic: &Nic,
    ) -> Result<(), Failure> {
        let (mut skip, mut left) = (packet.headroom(), packet.length);
        let room = self.rq.buffers.iter().map(|sge| sge.length).sum();
        if skip + left > room {
            return Err(Failure::TooLong((skip + left).into(), room));
        }
        spans.clear();
        for sge in &self.rq.buffers {
            let offset = skip.min(sge.length);
            let length = left.min(sge.length - offset);
            (skip, left) = (skip - offset, left - length);
            if length > 0 {
                (nic.mrs
                    .translate(self.pd, sge, access::LOCAL_WRITE, offset, length, spans))
                .map_err(|why| Failure::Lkey(sge.key, why))?;
            }
        }
        Ok(nic.host.memory.scatter(message, spans)?)
    }

    /// `id` is that of the receive that was consumed, if one was.
    fn complete_receive(&self, packet: &Packet, id: Option<u16>, adapter: &mut Adapter) {
        let Adapter { nic, ahs, cqs, .. } = adapter;
        let what = if id.is_some() {
            "receive"
        } else {
            "unsolicited write"
        };
        let outcome = self.trace_outcome(what, id.unwrap_or(0).into(), Ok(()), &nic.host);
        let (length, ah) = (
            packet.length + packet.headroom(),
            ahs.find(self.pd, packet.source_gid),
        );
        let mut entry = Cqe {
            length: length as u16,
            ah: ah.unwrap_or(AhId::UNKNOWN),
            src_qp_num: packet.source_qpn,
            imm: packet.immediate.unwrap_or(0),
            ..Cqe::new(
                self.qpn,
                QueueType::Recv,
                id.unwrap_or(0),
                packet.operation as u8,
                outcome,
            )
        };
        if packet.immediate.is_some() {
            entry.flags |= Cqe::HAS_IMM;
        }
        match id {
            Some(_) => nic.counters.add(Counter::RECV_WRS, 1),
            None => entry.flags |= Cqe::UNSOLICITED,
        }
        if packet.operation == SendOpType::RdmaWrite {
            entry.extension[..2].copy_from_slice(&((length >> 16) as u16).to_le_bytes());
        } else if ah.is_none() && cqs.wants_source_gid(self.rq.sink) {
            entry.extension = packet.source_gid;
        }
        cqs.write(self.rq.sink, entry, nic);
        if id.is_some() {
            self.count(CounterEvent::RecvComp, adapter);
        }
    }
}
