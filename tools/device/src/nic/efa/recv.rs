// SPDX-License-Identifier: GPL-2.0

//! The responder: receive queues, and what peers may do to this NIC's memory.

use super::{Counter, Doorbell, Nic, Packet, cq::Sink, ring::Ring};
use crate::{error::Failure, fabric::Fabric, fault::Site, memory::Span, world::World};
use ferry_abi::{
    admin::{AhId, Key, PdId, QpState, Transport, access},
    io::{self, Cqe, Operation, Queue, RecvDescriptor, Sge},
};
use zerocopy::IntoBytes;

pub(crate) struct RecvQueue {
    pub(crate) sink: Sink,
    ring: Option<Ring>,
    doorbell: u16,
    /// The buffers of the receive that was taken last.
    buffers: Vec<Sge>,
}

impl RecvQueue {
    pub(crate) fn new(sink: Sink, ring: Option<Ring>) -> Self {
        Self { sink, ring, doorbell: 0, buffers: Vec::new() }
    }

    pub(crate) fn reset(&mut self) {
        self.doorbell = 0;
        self.ring.iter_mut().for_each(|ring| ring.cursor.rewind());
    }

    fn fits(&self, doorbell: u16) -> bool {
        self.ring
            .as_ref()
            .is_some_and(|ring| ring.cursor.distance_to(doorbell) <= ring.cursor.depth())
    }

    /// The number of descriptors that are posted.
    pub(crate) fn posted(&self) -> usize {
        self.ring.as_ref().map_or(0, |ring| ring.cursor.distance_to(self.doorbell))
    }
}

/// A completion that is due once a request's data has been copied.
pub(crate) struct Receipt {
    qp: u32,
    /// The receive that was consumed, if one was.
    id: Option<u16>,
    ah: AhId,
}

impl Nic {
    pub(crate) fn ring_recv(
        &mut self,
        index: u32,
        doorbell: u16,
        world: &mut World,
        fabric: &mut Fabric,
    ) {
        let Ok(qp) = self.state.qps.get_mut(index) else { return };

        if qp.state == QpState::Reset {
            trace!(world, self.index, "qp {:?} ignored a receive doorbell: it is in reset", qp.qpn);
        } else if qp.rq.fits(doorbell) {
            qp.rq.doorbell = doorbell;
            if qp.state == QpState::Error {
                self.flush_receives(index, world);
            }
        } else {
            self.break_qp(index, "its receive doorbell overruns the ring", world, fabric);
        }
    }

    /// Whether a receive that is posted in `pd` names the region of `key`.
    pub(crate) fn has_receive_in(&self, pd: PdId, key: Key) -> bool {
        let mut posted = Vec::new();
        self.state.qps.iter().filter(|(_, qp)| qp.pd == pd).any(|(_, qp)| {
            let Some(ring) = &qp.rq.ring else { return false };
            posted.resize(qp.rq.posted(), RecvDescriptor::default());
            let to_end = posted.len().min(ring.cursor.depth() - ring.cursor.index());
            let (near, wrapped) = posted.split_at_mut(to_end);
            self.memory.read(ring.address(0), near.as_mut_bytes()).is_ok()
                && self.memory.read(ring.address(to_end), wrapped.as_mut_bytes()).is_ok()
                && posted.iter().any(|descriptor| io::KEY.get(descriptor.control) == key.0)
        })
    }

    /// Takes the next receive off the ring, and leaves its buffers in the queue's `buffers`.
    fn take_receive(&mut self, index: u32) -> Option<(u16, Result<(), Failure>)> {
        // Polling loses the order between doorbells, so this one may be newer than it was found.
        let polled = self.polled(index, Doorbell::Recv);
        let rq = &mut self.state.qps.get_mut(index).ok()?.rq;
        if rq.posted() == 0 {
            rq.doorbell = polled.filter(|&count| rq.fits(count)).unwrap_or(rq.doorbell);
        }
        let posted = rq.posted();
        let ring = rq.ring.as_mut().filter(|_| posted > 0)?;
        let (mut id, known) = (0, io::KEY.mask() | RecvDescriptor::FIRST | RecvDescriptor::LAST);
        rq.buffers.clear();
        while rq.buffers.len() < posted.min(self.config.max_recv_sge as usize) {
            let read = self.memory.read_value(ring.address(0));
            ring.cursor.advance();
            let RecvDescriptor { address, length, control, id: its_id } = match read {
                Ok(descriptor) => descriptor,
                Err(why) => return Some((id, Err(Failure::Dma(why)))),
            };
            let first = rq.buffers.is_empty();
            id = if first { its_id } else { id };
            if control & !known != 0 || (control & RecvDescriptor::FIRST != 0) != first {
                return Some((id, Err(Failure::Malformed("its flags are wrong"))));
            }
            rq.buffers.push(Sge { length: length.into(), key: Key(io::KEY.get(control)), address });
            if control & RecvDescriptor::LAST != 0 {
                return Some((id, Ok(())));
            }
        }
        Some((id, Err(Failure::Malformed("its last buffer is missing"))))
    }

    pub(crate) fn flush_receives(&mut self, index: u32, world: &mut World) {
        // One ring's worth at most: a polled doorbell can move on all the time.
        for _ in 0..self.config.max_rq_depth {
            let Some((id, _)) = self.take_receive(index) else { return };
            self.fail_receive(index, id, Failure::Flushed, world);
        }
    }

    fn fail_receive(&mut self, index: u32, id: u16, why: Failure, world: &mut World) {
        let Ok(qp) = self.state.qps.get(index) else { return };
        let (qpn, sink) = (qp.qpn, qp.rq.sink);
        let outcome = self.trace_outcome(qpn, "receive", id, Err(why), world);
        self.counters.add(Counter::FAILED_WRS, 1);
        self.write_cqe(sink, Cqe::new(qpn, Queue::Recv, id, Operation::Send as u8, outcome), world);
    }

    /// Whether the QP that a request is for and its sender agree on what a write consumes.
    pub(crate) fn agrees_with(&self, packet: &Packet) -> bool {
        let qp = self.state.qps.get(self.qp_index(packet.qpn));
        packet.immediate.is_none()
            || self.config.check_unsolicited == 0
            || qp.is_ok_and(|qp| qp.unsolicited_writes == packet.unsolicited)
    }

    /// Decides on `length` bytes of a peer's request, from `offset`, and lists the memory that
    /// they touch. The error is the one that the peer sees.
    pub(crate) fn admit(
        &mut self,
        packet: &Packet,
        offset: u32,
        length: u32,
        spans: &mut Vec<Span>,
        world: &mut World,
    ) -> Result<Option<Receipt>, Failure> {
        spans.clear();
        let index = self.qp_index(packet.qpn);
        let refuse = |why| Err(Failure::Destination(packet.qpn, why));
        let qp = match self.state.qps.get(index).ok().filter(|qp| qp.qpn == packet.qpn) {
            None => return refuse("does not exist"),
            Some(qp) if qp.transport != packet.transport => return refuse("has another transport"),
            Some(qp) if qp.state == QpState::Error => return refuse("is in the error state"),
            Some(qp) if qp.state < QpState::Rtr => return refuse("is not ready to receive"),
            Some(qp) if qp.qkey != packet.qkey => {
                self.counters.add(Counter::QKEY_VIOLATIONS, 1);
                return refuse("has another qkey");
            }
            Some(qp) => qp,
        };
        let (pd, unsolicited) = (qp.pd, qp.unsolicited_writes);
        let ah =
            self.state.pds.get(pd.0).ok().and_then(|pd| pd.ahs.get(&packet.source_gid).copied());
        let receipt = |id| Ok(Some(Receipt { qp: index, id, ah: ah.unwrap_or(AhId::UNKNOWN) }));

        if packet.operation != Operation::Send {
            ah.ok_or(Failure::UnknownPeer)?;
            if !self.agrees_with(packet) {
                return Err(Failure::FeatureMismatch);
            }
            let needed = if packet.operation == Operation::Read {
                access::REMOTE_READ
            } else {
                access::REMOTE_WRITE
            };
            self.translate(pd, &packet.remote, needed, (offset, length), spans)
                .map_err(|why| Failure::Rkey(packet.remote.key, why))?;
            if packet.immediate.is_none() || offset + length < packet.length {
                return Ok(None);
            } else if unsolicited {
                return receipt(None);
            }
        }

        if packet.transport == Transport::Srd
            && world.faults.strike(self.index, Site::Arrival).is_some()
        {
            return Err(Failure::NotReady);
        }
        let (id, taken) = self.take_receive(index).ok_or(Failure::NotReady)?;
        let placed = taken.and_then(|()| match packet.operation {
            Operation::Send => self.scatter(index, pd, packet, spans),
            _ => Ok(()),
        });
        if let Err(why) = placed {
            self.fail_receive(index, id, why, world);
            return Err(match why {
                Failure::TooLong(length, room) => Failure::ReceiveTooShort(length, room),
                _ => Failure::BadReceive,
            });
        }
        receipt(Some(id))
    }

    /// Lists where a message goes in the receive that was taken last.
    fn scatter(
        &self,
        index: u32,
        pd: PdId,
        packet: &Packet,
        spans: &mut Vec<Span>,
    ) -> Result<(), Failure> {
        let buffers = &self.state.qps.get(index).map_err(|_| Failure::Flushed)?.rq.buffers;
        let (mut skip, mut left) = (packet.headroom(), packet.length);
        let room = buffers.iter().map(|sge| sge.length).sum();
        if skip + left > room {
            return Err(Failure::TooLong((skip + left).into(), room));
        }
        for sge in buffers {
            let offset = skip.min(sge.length);
            let length = left.min(sge.length - offset);
            (skip, left) = (skip - offset, left - length);
            if length > 0 {
                self.translate(pd, sge, access::LOCAL_WRITE, (offset, length), spans)
                    .map_err(|why| Failure::Lkey(sge.key, why))?;
            }
        }
        Ok(())
    }

    /// Finishes what [`Self::admit`] let in, once `length` bytes have been `copied`.
    pub(crate) fn conclude(
        &mut self,
        packet: &Packet,
        length: u32,
        receipt: Option<Receipt>,
        copied: Result<(), Failure>,
        world: &mut World,
    ) {
        match (copied, receipt) {
            (Err(why), Some(Receipt { qp, id: Some(id), .. })) => {
                return self.fail_receive(qp, id, why, world);
            }
            (Err(_), _) => return,
            (Ok(()), Some(receipt)) => self.complete_receive(packet, &receipt, world),
            (Ok(()), None) => {}
        }
        let (traffic, bytes) = match packet.operation {
            Operation::Read => (Counter::TX, Counter::READ_SERVED_BYTES),
            Operation::Write => (Counter::RX, Counter::WRITE_SERVED_BYTES),
            _ => (Counter::RX, Counter::RECV_BYTES),
        };
        self.count_traffic(traffic, length);
        self.counters.add(bytes, length);
    }

    fn complete_receive(&mut self, packet: &Packet, receipt: &Receipt, world: &mut World) {
        let Ok(qp) = self.state.qps.get(receipt.qp) else { return };
        let (qpn, sink, id) = (qp.qpn, qp.rq.sink, receipt.id.unwrap_or(0));
        let what = if receipt.id.is_some() { "receive" } else { "unsolicited write" };
        let outcome = self.trace_outcome(qpn, what, id, Ok(()), world);
        let length = packet.length + packet.headroom();
        let mut entry = Cqe {
            length: length as u16,
            ah: receipt.ah,
            source_qpn: packet.source_qpn,
            immediate: packet.immediate.unwrap_or(0),
            ..Cqe::new(qpn, Queue::Recv, id, packet.operation as u8, outcome)
        };
        if packet.immediate.is_some() {
            entry.flags |= Cqe::IMMEDIATE;
        }
        match receipt.id {
            Some(_) => self.counters.add(Counter::RECV_WRS, 1),
            None => entry.flags |= Cqe::UNSOLICITED,
        }
        if packet.operation == Operation::Write {
            entry.extra[..2].copy_from_slice(&((length >> 16) as u16).to_le_bytes());
        } else if receipt.ah == AhId::UNKNOWN
            && self.state.cqs.get(sink.cq.0).is_ok_and(|cq| cq.source_gid)
        {
            entry.extra = packet.source_gid;
        }
        self.write_cqe(sink, entry, world);
    }
}

impl Packet {
    fn headroom(&self) -> u32 {
        if self.transport == Transport::Ud { io::UD_HEADROOM } else { 0 }
    }
}
