// SPDX-License-Identifier: GPL-2.0

//! The responder: what peers may do to this NIC's queue pairs and memory.

use super::{
    Counter, Failure, Nic, Rebuff, Segment,
    qp::{Qp, Receives},
    request::{ATOMIC_SIZE, Packet},
    states::BITS_24,
};
use crate::{
    fabric::Fabric,
    fault::Site,
    memory::{DmaFault, Span},
    world::World,
};
use ferry_abi::{
    Split64,
    admin::{Key, PdId, QpState},
    roce::{
        access,
        admin::{QpNumber, Transport},
        event::ObjectEvent,
        io::{Address, Cqe, GRH_SIZE, Operation, SendDescriptor, Sge},
    },
};
use std::{net::Ipv6Addr, time::Duration};

/// The UDP header, the base and datagram transport headers, and the checksum at the end.
const DATAGRAM_OVERHEAD: u32 = 8 + 12 + 8 + 4;
const UDP: u8 = 17;

/// What InfiniBand's code for a receiver that is not ready stands for.
fn rnr_delay(code: u8) -> Duration {
    // From 20 µs on, each pair of codes doubles it; 0 comes after 31.
    Duration::from_micros(match if code == 0 { 32 } else { code } {
        1 => 10,
        code => (if code % 2 == 0 { 10 } else { 15 }) << (code / 2),
    })
}

impl Packet {
    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    fn headroom(&self) -> u32 {
        if self.transport.is_datagram() { GRH_SIZE as u32 } else { 0 }
    }

    fn is_ipv4(&self) -> bool {
        Ipv6Addr::from(self.source_gid).to_ipv4_mapped().is_some()
    }

    /// The IP header that the datagram would have had on a wire.
    fn network_header(&self) -> [u8; GRH_SIZE] {
        let Address { gid, flow, hop_limit, .. } = self.address;
        let payload = (self.length.next_multiple_of(4) + DATAGRAM_OVERHEAD) as u16;
        let mut header = [0; GRH_SIZE];
        if self.is_ipv4() {
            let [high, low] = (payload + 20).to_be_bytes();
            let class = Address::TRAFFIC_CLASS.get(flow) as u8;
            header[20..30]
                .copy_from_slice(&[0x45, class, high, low, 0, 0, 0x40, 0, hop_limit, UDP]);
            header[32..36].copy_from_slice(&self.source_gid[12..]);
            header[36..].copy_from_slice(&gid[12..]);
            let words =
                header.chunks(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]])));
            let sum = words.fold(0, |sum, word| (sum + word) % 0xffff);
            header[30..32].copy_from_slice(&(!sum as u16).to_be_bytes());
        } else {
            let first = (6 << 28) | (flow & !Address::SERVICE_LEVEL.mask());
            header[..4].copy_from_slice(&first.to_be_bytes());
            header[4..6].copy_from_slice(&payload.to_be_bytes());
            (header[6], header[7]) = (UDP, hop_limit);
            header[8..24].copy_from_slice(&self.source_gid);
            header[24..].copy_from_slice(&gid);
        }
        header
    }

    /// The permissions that the request needs, of the QP and of the region.
    fn needs(&self) -> Result<u8, Failure> {
        const FLUSHES: u8 = access::FLUSH_GLOBAL | access::FLUSH_PERSISTENT;
        let aligned = self.remote.address % u64::from(ATOMIC_SIZE) == 0;
        match self.operation {
            Operation::Write => Ok(access::REMOTE_WRITE),
            Operation::Read => Ok(access::REMOTE_READ),
            Operation::AtomicWrite if aligned => Ok(access::REMOTE_WRITE),
            Operation::CompareSwap | Operation::FetchAdd if aligned => Ok(access::REMOTE_ATOMIC),
            Operation::Flush => u8::try_from(self.remote.placement)
                .ok()
                .filter(|&kinds| kinds != 0 && kinds & !FLUSHES == 0)
                .ok_or(Failure::Invalid("there is no such kind of flush")),
            _ => Err(Failure::Invalid("the address is not aligned")),
        }
    }
}

impl Qp {
    /// Why the QP takes no notice of a segment, if it does not.
    fn ignores(&self, segment: &Segment<'_>) -> Option<&'static str> {
        let (packet, own) = (segment.packet, &self.attributes);
        let suits = match self.transport {
            Transport::Gsi | Transport::Ud => packet.transport.is_datagram(),
            Transport::XrcTarget => packet.transport == Transport::XrcInitiator,
            Transport::XrcInitiator => false,
            transport => packet.transport == transport,
        };
        let (datagram, reliable) = (self.transport.is_datagram(), self.transport.is_reliable());
        [
            (!suits, "the peer's QP has another transport"),
            (self.state == QpState::Error, "the peer's QP is in the error state"),
            (self.state < QpState::Rtr, "the peer's QP is not ready to receive"),
            (datagram && packet.qkey != own.qkey, "the peer's QP has another qkey"),
            (!datagram && packet.source_gid != own.path.gid, "the peer's QP has another peer"),
            (reliable && packet.source != own.peer, "the peer's QP has another peer"),
            (reliable && packet.psn != own.rq_psn, "the peer's QP expects another PSN"),
            (segment.offset != 0 && segment.offset != self.arrived, "the peer missed its start"),
        ]
        .into_iter()
        .find_map(|(applies, why)| applies.then_some(why))
    }
}

impl Nic {
    /// Decides on a segment for the QP `number`, and lists the memory that it touches. Returns the
    /// QP's index.
    pub(crate) fn admit_segment(
        &mut self,
        number: QpNumber,
        segment: &Segment<'_>,
        spans: &mut Vec<Span>,
        world: &mut World,
        fabric: &mut Fabric,
    ) -> Result<u32, Rebuff> {
        spans.clear();
        let admitted = self.recipient(number, segment).and_then(|index| {
            match self.place(index, segment, spans, world, fabric) {
                Err(Rebuff::Refused(why)) if segment.packet.transport.is_reliable() => {
                    let event = match why {
                        Failure::Rkey(..) => ObjectEvent::QpAccess,
                        _ => ObjectEvent::QpInvalidRequest,
                    };
                    self.break_down(index, event, &why, world, fabric);
                    Err(why.into())
                }
                result => result.map(|()| index),
            }
        });
        if !matches!(admitted, Ok(_) | Err(Rebuff::Paging)) {
            self.counters.add(Counter::RX_DROPS, 1);
        }
        admitted
    }

    fn recipient(&mut self, number: QpNumber, segment: &Segment<'_>) -> Result<u32, Rebuff> {
        let (roce, missing) =
            (&mut self.state.roce, Rebuff::Dropped("the peer's QP does not exist"));
        let index = roce.find_qp(number).map_err(|_| missing)?;
        let qp = roce.qps.get_mut(index).map_err(|_| missing)?;
        if let Some(why) = qp.ignores(segment) {
            if qp.transport.is_datagram() && segment.packet.qkey != qp.attributes.qkey {
                self.counters.add(Counter::QKEY_VIOLATIONS, 1);
            }
            return Err(Rebuff::Dropped(why));
        }
        if !std::mem::replace(&mut qp.established, true)
            && qp.state == QpState::Rtr
            && !qp.transport.is_datagram()
        {
            roce.notify(ObjectEvent::QpEstablished, number.0);
        }
        Ok(index)
    }

    /// The domain in which a request to `qp` has its keys checked.
    fn domain_of(&self, qp: &Qp, packet: &Packet) -> Result<PdId, Failure> {
        let named = self.state.roce.find_srq(packet.remote.srq).ok();
        match (qp.owner, &qp.receives, named.and_then(|srq| Some((srq.pd, srq.xrc?.0)))) {
            (Some((pd, _)), ..) => Ok(pd),
            (_, Receives::Xrc(own), Some((pd, xrcd))) if *own == xrcd => Ok(pd),
            _ => Err(Failure::Invalid("its XRC domain has no such SRQ")),
        }
    }

    fn place(
        &mut self,
        index: u32,
        segment: &Segment<'_>,
        spans: &mut Vec<Span>,
        world: &mut World,
        fabric: &mut Fabric,
    ) -> Result<(), Rebuff> {
        let (packet, last) =
            (segment.packet, segment.offset + segment.length == segment.packet.length);
        let qp = self.state.roce.qps.get(index).map_err(|_| Failure::Flushed)?;
        let (number, own, pd) = (qp.number, qp.attributes, self.domain_of(qp, packet)?);
        if packet.operation != Operation::Send {
            let needed = packet.needs()?;
            if own.access & needed != needed {
                return Err(Failure::Invalid("its QP does not allow the operation").into());
            }
            if !packet.operation.sends_data()
                && needed != access::REMOTE_WRITE
                && own.max_dest_rd_atomic == 0
            {
                return Err(Failure::Invalid("its QP has no room for reads and atomics").into());
            }
            match self.reach(pd, number, segment, needed, spans) {
                Err(why) if self.awaits_pages(why, segment.waiter, world) => {
                    return Err(Rebuff::Paging);
                }
                Err(why) => return Err(Failure::Rkey(packet.remote.key, why).into()),
                Ok(()) if last && packet.has(SendDescriptor::IMMEDIATE) => {}
                Ok(()) => return Ok(()),
            }
        }
        let injected = packet.transport.is_reliable()
            && (segment.offset == 0 || packet.operation != Operation::Send)
            && world.faults.strike(self.index, Site::Arrival).is_some();
        match if injected { Ok(false) } else { self.hold_receive(index, packet.remote.srq, world) }
        {
            Ok(true) => {}
            Ok(false) => return Err(Rebuff::NotReady(rnr_delay(own.rnr_timer))),
            Err(why) => {
                self.break_down(index, ObjectEvent::QpFatal, &why, world, fabric);
                return Err(Failure::BadReceive.into());
            }
        }
        match self.fill_receive(index, segment, spans) {
            Ok(()) => Ok(()),
            Err(Failure::Lkey(_, why)) if self.awaits_pages(why, segment.waiter, world) => {
                Err(Rebuff::Paging)
            }
            // The kernel takes a failed receive on the GSI QP for the QP's end.
            Err(Failure::TooLong(..)) if number.0 == ferry_abi::roce::GSI_QPN => {
                Err(Rebuff::Dropped("it is too long for a management datagram"))
            }
            Err(why) => Err(self.spoil_receive(index, packet, why, world, fabric)),
        }
    }

    /// Checks a request's remote range, and lists the part of it that a segment touches.
    fn reach(
        &self,
        pd: PdId,
        qp: QpNumber,
        segment: &Segment<'_>,
        needed: u8,
        spans: &mut Vec<Span>,
    ) -> Result<(), crate::error::KeyError> {
        let (packet, remote) = (segment.packet, &segment.packet.remote);
        let length = match packet.operation {
            Operation::Flush if remote.whole_region != 0 => {
                return self.allows(pd, qp, remote.key, needed);
            }
            Operation::Flush => remote.operand.try_into().unwrap_or(u32::MAX),
            _ => packet.length,
        };
        let range = Sge { length, key: remote.key, address: Split64::new(remote.address) };
        let (range, needed) = self.through_window(pd, qp, range, needed)?;
        self.translate(pd, &range, needed, (segment.offset, segment.length), spans)
    }

    /// Lists where a segment goes in the receive that the QP holds, and writes any network header.
    fn fill_receive(
        &self,
        index: u32,
        segment: &Segment<'_>,
        spans: &mut Vec<Span>,
    ) -> Result<(), Failure> {
        let receive = &self.state.roce.qps.get(index).map_err(|_| Failure::Flushed)?.receive;
        let packet = segment.packet;
        receive.flaw.map_or(Ok(()), Err)?;
        if packet.operation != Operation::Send {
            return Ok(());
        }
        let (headroom, end) = (packet.headroom(), packet.headroom() + packet.length);
        let room = receive.buffers.iter().map(|sge| u64::from(sge.length)).sum();
        if u64::from(end) > room {
            return Err(Failure::TooLong(end.into(), room));
        }
        let list = |skip, length, spans: &mut Vec<Span>| {
            self.list_buffers(
                receive.pd,
                &receive.buffers,
                access::LOCAL_WRITE,
                (skip, length, end),
                spans,
            )
            .map_err(|(key, why)| Failure::Lkey(key, why))
        };
        if headroom > 0 {
            list(0, headroom, spans)?;
            self.memory.scatter(&packet.network_header(), spans)?;
            spans.clear();
        }
        list(headroom + segment.offset, segment.length, spans)
    }

    /// Fails the receive that a QP holds, and returns what its sender is told.
    fn spoil_receive(
        &mut self,
        index: u32,
        packet: &Packet,
        why: Failure,
        world: &mut World,
        fabric: &mut Fabric,
    ) -> Rebuff {
        let too_long = matches!(why, Failure::TooLong(..));
        if !self.fail_receive_held(index, why, world) {
            self.break_down(index, ObjectEvent::QpFatal, &"its CQ is broken", world, fabric);
        }
        // Anyone can send a datagram that is too long, so that must not end the QP.
        if !(too_long && packet.transport.is_datagram()) {
            self.enter_state(index, QpState::Error, world, fabric);
        }
        (if too_long {
            Failure::Invalid("it is longer than the receive")
        } else {
            Failure::BadReceive
        })
        .into()
    }

    /// Finishes what [`Self::admit_segment`] let in, once its bytes have been `copied`.
    pub(crate) fn conclude_segment(
        &mut self,
        index: u32,
        segment: &Segment<'_>,
        copied: Result<(), DmaFault>,
        world: &mut World,
        fabric: &mut Fabric,
    ) -> Result<(), Rebuff> {
        let packet = segment.packet;
        if let Err(why) = copied {
            self.break_down(index, ObjectEvent::QpFatal, &why, world, fabric);
            return Err(Failure::BadReceive.into());
        }
        let (traffic, bytes) = match packet.operation {
            Operation::Read => (Counter::TX, Counter::READ_SERVED_BYTES),
            Operation::Send => (Counter::RX, Counter::RECV_BYTES),
            _ => (Counter::RX, Counter::WRITE_SERVED_BYTES),
        };
        self.count_traffic(traffic, segment.length);
        self.counters.add(bytes, segment.length);
        let qp = self.state.roce.qps.get_mut(index).map_err(|_| Failure::Flushed)?;
        qp.arrived = segment.offset + segment.length;
        if qp.arrived < packet.length {
            return Ok(());
        }
        qp.arrived = 0;
        if !packet.transport.is_datagram() {
            qp.attributes.rq_psn = (packet.psn + packet.packets) & BITS_24;
        }
        if packet.operation != Operation::Send && !packet.has(SendDescriptor::IMMEDIATE) {
            return Ok(());
        }
        if packet.has(SendDescriptor::INVALIDATE) {
            let (number, key) = (qp.number, Key(packet.immediate));
            let pd = qp.owner.map_or(qp.receive.pd, |(pd, _)| pd);
            if let Err(why) = self.invalidate_key(pd, key, Some(number)) {
                self.spoil_receive(index, packet, Failure::Management(key, why), world, fabric);
                return Err(Failure::Rkey(key, why).into());
            }
        }
        if self.end_receive(
            index,
            completion_of(packet),
            packet.has(SendDescriptor::SOLICITED),
            world,
        ) {
            return Ok(());
        }
        self.break_down(index, ObjectEvent::QpFatal, &"its CQ is broken", world, fabric);
        Err(Failure::BadReceive.into())
    }
}

fn completion_of(packet: &Packet) -> Cqe {
    let datagram = packet.transport.is_datagram();
    let flags = [
        (packet.has(SendDescriptor::IMMEDIATE), Cqe::IMMEDIATE),
        (packet.has(SendDescriptor::INVALIDATE), Cqe::INVALIDATED),
        (datagram, Cqe::GRH),
        (datagram && packet.is_ipv4(), Cqe::IPV4),
    ];
    Cqe {
        flags: flags.into_iter().fold(0, |all, (set, flag)| if set { all | flag } else { all }),
        operation: packet.operation as u8,
        service_level: Address::SERVICE_LEVEL.get(packet.address.flow) as u8,
        length: packet.headroom() + packet.length,
        immediate: packet.immediate,
        source: packet.source,
        ..Default::default()
    }
}
