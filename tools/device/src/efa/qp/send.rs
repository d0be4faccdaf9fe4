// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Send queues: from the doorbell to the scheduler, and from delivery to the completion.

use super::Qp;
use crate::{
    efa::{
        adapter::Adapter,
        cq::Sink,
        failure::Failure,
        request::{Format, Packet, Request, measure, operation_of, sges},
    },
    fault::{FaultKind, InjectionPoint},
    nic::{Counter, WorkItem},
};
use ferry_abi::{
    admin::{CounterEvent, Key, QpState, QpType},
    io::{CompStatus, Cqe, FastMrRegReq, QueueType, SendOpType, TxWqe, TxWqe128},
    ring::Cursor,
};
use std::{collections::BTreeMap, time::Duration};

/// Requests this close together are part of a burst.
const BURST_GAP: Duration = Duration::from_micros(500);

pub(in crate::efa) struct SendQueue {
    pub(in crate::efa) sink: Sink,
    /// Where the ring is in the descriptor BAR.
    pub(in crate::efa) offset: u32,
    /// By serial number, which is the order of posting.
    pub(in crate::efa) pending: BTreeMap<u64, Request>,
    /// How many descriptors it has ever had.
    pub(super) taken: u64,
    cursor: Cursor,
    /// The size of a descriptor.
    size: usize,
    doorbell: u16,
    /// The id of the last request, and when it was taken up.
    last: Option<(u64, Duration)>,
}

impl SendQueue {
    pub(in crate::efa) fn new(sink: Sink, offset: u32, cursor: Cursor, size: usize) -> Self {
        Self {
            sink,
            offset,
            pending: BTreeMap::new(),
            taken: 0,
            cursor,
            size,
            doorbell: 0,
            last: None,
        }
    }

    pub(in crate::efa) fn bytes(&self) -> u32 {
        (self.cursor.depth() * self.size) as u32
    }

    pub(super) fn reset(&mut self) {
        self.cursor.rewind();
        *self = Self {
            taken: self.taken,
            ..Self::new(self.sink, self.offset, self.cursor, self.size)
        };
    }

    /// Whether the poster has other requests outstanding beside request `id`.
    ///
    /// The device completes a request long before the next is posted, so it often cannot see them.
    /// But a poster that has reaped its last request reuses that one's id, and one in a burst cannot.
    fn has_company(&self, id: u64, now: Duration) -> bool {
        !self.pending.is_empty()
            || self.cursor.distance_to(self.doorbell) > 0
            || self
                .last
                .is_some_and(|(last, then)| last != id && now - then < BURST_GAP)
    }
}

impl Qp {
    pub(in crate::efa) fn ring_send(&mut self, doorbell: u16, adapter: &mut Adapter) {
        let (sq, nic) = (&mut self.sq, &adapter.nic);
        let units = (sq.size / size_of::<TxWqe>()) as u32;
        let batch = u32::from(doorbell.wrapping_sub(sq.doorbell)) * units;
        if self.state == QpState::Reset {
            trace!(
                nic.host,
                "qp {:?} ignored a send doorbell: it is in reset", self.qpn
            );
        } else if sq.cursor.distance_to(doorbell) + sq.pending.len() > sq.cursor.depth() {
            self.fail("its send doorbell overruns the ring", adapter);
        } else if (1..batch).contains(&nic.config.max_tx_batch) && adapter.doorbells.is_none() {
            // Polling cannot tell one doorbell from several.
            self.fail("one doorbell has too many requests", adapter);
        } else {
            sq.doorbell = doorbell;
            self.take_requests(adapter);
        }
    }

    /// Copies every descriptor that has been rung out of the ring, in order.
    pub(super) fn take_requests(&mut self, adapter: &mut Adapter) {
        while self.state != QpState::Sqd && self.sq.cursor.distance_to(self.sq.doorbell) > 0 {
            let sq = &mut self.sq;
            let offset = sq.offset as usize + sq.cursor.index() * sq.size;
            sq.cursor.advance();
            sq.taken += 1;
            let descriptor = adapter.descriptors.read(offset, sq.size);
            match self.start(&descriptor, adapter) {
                Ok(true) => {}
                result => self.complete_send(&descriptor.head, 0, result.map(drop), adapter),
            }
        }
    }

    /// Starts on a descriptor, and says whether it is now pending.
    fn start(&mut self, whole: &TxWqe128, adapter: &mut Adapter) -> Result<bool, Failure> {
        match self.state {
            QpState::Rts => {}
            QpState::Error => return Err(Failure::Flushed),
            state => return Err(Failure::State(state)),
        }
        let nic = &mut adapter.nic;
        let injection = nic.faults.inject_at(InjectionPoint::SendWr);
        if let Some(injection) = injection
            .as_ref()
            .filter(|injection| injection.kind == FaultKind::RequestFail)
        {
            return Err(Failure::Injected(injection.status));
        }

        let descriptor = &whole.head;
        let (qpn, id) = (self.qpn, descriptor.req_id_64());
        let registration: FastMrRegReq = zerocopy::transmute!(descriptor.data);
        let key: Key = registration.lkey;
        let local = match operation_of(descriptor, self.format())? {
            SendOpType::FastReg => {
                trace!(nic.host, "qp {qpn:?} request {id}: {registration:?}");
                nic.mrs
                    .fast_register(self.pd, &registration, &nic.host.memory)
            }
            SendOpType::FastInv => {
                trace!(nic.host, "qp {qpn:?} request {id}: Invalidate {key:?}");
                nic.mrs.invalidate(self.pd, key, &nic.host.memory)
            }
            operation => {
                let request = self.decode(whole, operation, adapter)?;
                trace!(adapter.nic.host, "qp {qpn:?} request {id}: {request}");
                self.launch(request, injection.map(|injection| injection.delay), adapter);
                return Ok(true);
            }
        };
        local.map(|()| false).map_err(|why| Failure::Lkey(key, why))
    }

    fn format(&self) -> Format {
        Format {
            wide: self.sq.size == size_of::<TxWqe128>(),
            wide_ids: self.wide_ids,
        }
    }

    fn decode(
        &self,
        whole: &TxWqe128,
        operation: SendOpType,
        adapter: &Adapter,
    ) -> Result<Request, Failure> {
        let descriptor = &whole.head;
        let has_immediate = descriptor.ctrl & TxWqe::HAS_IMM != 0;
        Ok(Request {
            descriptor: *whole,
            pd: self.pd,
            packet: Packet {
                transport: self.transport,
                operation,
                length: measure(
                    &adapter.nic.config,
                    self.transport,
                    descriptor,
                    self.format(),
                    operation,
                )?,
                source_gid: adapter.nic.gid(),
                source_qpn: self.qpn,
                qpn: descriptor.dest_qp_num,
                qkey: descriptor.qkey,
                immediate: has_immediate.then_some(descriptor.immediate_data),
                unsolicited: self.unsolicited_writes,
                remote: sges(descriptor)[0],
            },
            ah: descriptor.ah,
            gid: adapter
                .ahs
                .address(self.pd, descriptor.ah)
                .ok_or(Failure::Ah(descriptor.ah))?,
            done: 0,
            cut: 0,
            twice: false,
            not_before: Duration::ZERO,
            rnr_retry: self.rnr_retry,
            rnr_count: 0,
            silent_since: None,
            peer_epoch: None,
            result: None,
        })
    }

    fn reorders(&self, adapter: &Adapter) -> bool {
        adapter.nic.config.reorder && self.transport == QpType::Srd
    }

    fn launch(&mut self, mut request: Request, delay: Option<Duration>, adapter: &mut Adapter) {
        let (reorders, now) = (self.reorders(adapter), adapter.nic.host.now);
        let item = WorkItem {
            qp_index: self.index,
            serial: adapter.nic.next_serial(),
        };
        if adapter.nic.checker.is_some() {
            self.check_post(item.serial, &mut request, reorders, &mut adapter.nic);
        }
        let (sq, id) = (&mut self.sq, request.descriptor.head.req_id_64());
        let hold = if reorders && sq.has_company(id, now) {
            adapter.draw_hold()
        } else {
            Duration::ZERO
        };
        // In order, a request gets its item when the one before it on its path ends.
        if reorders
            || !sq
                .pending
                .values()
                .rev()
                .any(|other| other.shares_path(&request))
        {
            adapter
                .nic
                .scheduler
                .schedule(item, now, delay.unwrap_or(hold));
        }
        request.twice = request.packet.operation == SendOpType::RdmaWrite && adapter.draw_repeat();
        sq.last = Some((id, now));
        request.not_before = now + delay.unwrap_or_default();
        sq.pending.insert(item.serial, request);
    }

    /// Ends the pending requests that `pick` wants.
    pub(in crate::efa) fn fail_requests(
        &mut self,
        pick: impl Fn(&Request) -> bool,
        why: Failure,
        adapter: &mut Adapter,
    ) {
        let picked = self.sq.pending.iter().filter(|(_, request)| pick(request));
        for serial in Vec::from_iter(picked.map(|(&serial, _)| serial)) {
            self.retire(serial, Err(why), adapter);
        }
    }

    /// Ends a request, if it is still pending.
    pub(in crate::efa) fn retire(
        &mut self,
        serial: u64,
        result: Result<(), Failure>,
        adapter: &mut Adapter,
    ) {
        let Some(request) = self.sq.pending.remove(&serial) else {
            return;
        };
        adapter
            .nic
            .checker
            .iter()
            .for_each(|checker| checker.on_completion(self.request_id(serial)));
        let (pending, now) = (&self.sq.pending, adapter.nic.host.now);
        let on_its_path = |(_, other): &(&u64, &Request)| other.shares_path(&request);
        if !self.reorders(adapter) {
            if let Some((&serial, next)) = pending.range(serial..).find(on_its_path) {
                let delay = next.not_before.saturating_sub(now);
                adapter.nic.scheduler.schedule(
                    WorkItem {
                        qp_index: self.index,
                        serial,
                    },
                    now,
                    delay,
                );
            }
        } else if result.is_ok() && pending.range(..serial).any(|older| on_its_path(&older)) {
            adapter.nic.counters.add(Counter::REORDERED_WRS, 1);
        }
        self.complete_send(
            &request.descriptor.head,
            request.packet.length,
            result,
            adapter,
        );
    }

    fn complete_send(
        &self,
        descriptor: &TxWqe,
        length: u32,
        result: Result<(), Failure>,
        adapter: &mut Adapter,
    ) {
        use CounterEvent::*;
        let Adapter { nic, cqs, .. } = adapter;
        let operation = TxWqe::OP_TYPE.get(descriptor.ctrl) as u8;
        let (kind, events) = match SendOpType::from_raw(operation) {
            Some(SendOpType::Send) => Some((Counter::SENDS, [SendComp, SendCompErr])),
            Some(SendOpType::RdmaRead) => Some((Counter::READS, [ReadComp, ReadCompErr])),
            Some(SendOpType::RdmaWrite) => Some((Counter::WRITES, [WriteComp, WriteCompErr])),
            _ => None,
        }
        .unzip();
        match result {
            Ok(()) => nic.counters.count_successful_wr(kind, length),
            Err(_) => nic.counters.count_failed_wr(kind),
        }
        let outcome = self.trace_outcome("request", descriptor.req_id_64(), result, &nic.host);
        if outcome != CompStatus::Ok || descriptor.ctrl & TxWqe::COMP_REQ != 0 {
            let entry = Cqe::new(
                self.qpn,
                QueueType::Send,
                descriptor.req_id,
                operation,
                outcome,
            );
            let id_high = if self.wide_ids {
                descriptor.req_id_ex
            } else {
                [0; 3]
            };
            cqs.write(self.sq.sink, entry.with_req_id_ex(id_high), nic);
        }
        if let Some([done, failed]) = events {
            self.count(if result.is_ok() { done } else { failed }, adapter);
        }
    }
}
