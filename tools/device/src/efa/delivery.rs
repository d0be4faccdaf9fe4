// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A request's turn on the direct link: the only place where two EFAs meet.

use super::{device::Efa, failure::Failure, request::Request};
use crate::{
    check::WrHandle,
    fault::InjectionPoint,
    link::{MAX_TURN_BYTES, Payload, PayloadBuffer, RETRY_INTERVAL, Runner, Transmit},
    memory::DmaRange,
    nic::{Counter, Device, WorkItem, nic_index_of_gid},
};
use ferry_abi::{
    admin::{CounterEvent, ModifyQp, QpType},
    io::SendOpType,
};
use std::time::Duration;

/// The first wait for a receiver that is not ready. It doubles, [`RNR_DOUBLINGS`] times at most.
const RNR_DELAY: Duration = Duration::from_micros(200);
const RNR_DOUBLINGS: u32 = 6;
/// Between the two times that a write is placed.
const REPEAT_DELAY: Duration = Duration::from_micros(200);

/// How a request's turn ends, short of failure.
enum Progress {
    Done,
    Again(Duration),
}

/// What has become of a part of a request at its peer.
enum Arrival {
    Placed,
    /// Its memory has to be looked up again.
    Revoked,
    Unanswered,
}

#[derive(Default)]
pub(crate) struct Buffers {
    spans: Vec<DmaRange>,
    payloads: PayloadBuffer,
}

struct Turn<'a, 'l> {
    link: &'a mut Runner<'l, Efa>,
    buffers: &'a mut Buffers,
    from: usize,
    id: WrHandle,
    request: Request,
    /// The bytes that are to move.
    length: u32,
}

impl Transmit for Efa {
    type Buffers = Buffers;

    fn take_turn(
        link: &mut Runner<'_, Self>,
        buffers: &mut Buffers,
        from: usize,
        item: WorkItem,
    ) -> u32 {
        let own = link.lock(from);
        own.poller.last_work = own.adapter.nic.host.now;
        let Some(&mut request) = pending(own, item) else {
            return 0;
        };
        let id = WrHandle {
            qp_num: request.packet.source_qpn.0.into(),
            serial: item.serial,
        };
        let nic = own.nic_mut();
        if let Some(left) = nic
            .checker
            .as_ref()
            .and_then(|checker| checker.remaining_hold(id, nic.host.now))
        {
            nic.scheduler.schedule(item, nic.host.now, left);
            return 0;
        }
        let length = request.next_piece().1.min(MAX_TURN_BYTES);
        let mut turn = Turn {
            link,
            buffers,
            from,
            id,
            request,
            length,
        };
        let result = request
            .result
            .map_or_else(|| turn.attempt(), |it| it.map(|()| Progress::Done));
        let after = turn.request;
        settle(link.lock(from), item, after, result);
        after.done - request.done
    }
}

fn pending(own: &mut Efa, item: WorkItem) -> Option<&mut Request> {
    own.qps
        .get_mut(item.qp_index)
        .ok()?
        .sq
        .pending
        .get_mut(&item.serial)
}

/// Stores what a turn has done, unless the request has ended in another way meanwhile.
fn settle(own: &mut Efa, item: WorkItem, request: Request, result: Result<Progress, Failure>) {
    let (delay, ended) = match result {
        Ok(Progress::Again(delay)) => (delay, None),
        result => (Duration::ZERO, Some(result.map(drop))),
    };
    if let Some(result) = ended.filter(|_| own.nic().is_working()) {
        if let Ok(qp) = own.qps.get_mut(item.qp_index) {
            qp.retire(item.serial, result, &mut own.adapter);
        }
    } else if let Some(stored) = pending(own, item) {
        *stored = Request {
            result: ended,
            ..request
        };
        let nic = own.nic_mut();
        nic.scheduler.schedule(item, nic.host.now, delay);
    }
}

impl Turn<'_, '_> {
    fn attempt(&mut self) -> Result<Progress, Failure> {
        let (local, packet) = (self.gather()?, self.request.packet);
        let nic = self.link.lock(self.from).nic_mut();
        if packet.operation != SendOpType::RdmaRead {
            nic.counters.count_traffic(Counter::TX, self.length);
        }
        if packet.transport == QpType::Ud {
            let lost = nic.faults.inject_at(InjectionPoint::Datagram).is_some();
            let arrival = if lost {
                Ok(Arrival::Unanswered)
            } else {
                self.deliver(&local)
            };
            let host = &self.link.lock(self.from).nic().host;
            match arrival {
                Ok(Arrival::Placed) => {}
                Ok(_) => failure!(host, "datagram lost"),
                Err(why) => failure!(host, "datagram dropped: {why}"),
            }
            return Ok(Progress::Done);
        }

        let arrival = self.deliver(&local);
        if matches!(arrival, Ok(Arrival::Unanswered)) {
            return self.await_peer();
        }
        let (request, adapter) = (&mut self.request, &mut self.link.lock(self.from).adapter);
        adapter.ahs.note_answer(request.ah);
        request.silent_since = None;
        let (nic, may_wait) = (
            &mut adapter.nic,
            request.rnr_retry == ModifyQp::RNR_RETRY_INFINITE,
        );
        match arrival {
            Ok(Arrival::Placed) if std::mem::take(&mut request.twice) => {
                trace!(nic.host, "the write will be placed again");
                nic.counters
                    .count_traffic(Counter::RETRANSMITTED, self.length);
                return Ok(Progress::Again(REPEAT_DELAY));
            }
            Ok(Arrival::Placed) => request.done += self.length,
            Ok(_) => return Ok(Progress::Again(Duration::ZERO)),
            Err(Failure::NotReady) if may_wait || request.rnr_count < request.rnr_retry.into() => {
                if request.rnr_count == 0 {
                    trace!(nic.host, "retrying: {}", Failure::NotReady);
                }
                let delay = RNR_DELAY * (1 << request.rnr_count.min(RNR_DOUBLINGS));
                request.rnr_count = request.rnr_count.saturating_add(1);
                return Ok(Progress::Again(delay.max(nic.scheduler.min_retry_delay())));
            }
            Err(why) => return Err(why),
        }
        if packet.operation == SendOpType::RdmaRead {
            nic.counters.count_traffic(Counter::RX, self.length);
        }
        let is_between_pieces = request.done == packet.length - request.cut;
        Ok(match &nic.checker {
            _ if request.done == packet.length => Progress::Done,
            Some(checker) if is_between_pieces => Progress::Again(checker.split_gap(nic.host.now)),
            _ => Progress::Again(Duration::ZERO),
        })
    }

    /// What a send or a write carries, or where a read's bytes go.
    fn gather(&mut self) -> Result<Payload, Failure> {
        let (Buffers { spans, payloads }, nic) =
            (&mut *self.buffers, self.link.lock(self.from).nic());
        payloads.clear();
        self.request.gather(self.length, nic, spans)?;
        if let Some(checker) = nic
            .checker
            .as_ref()
            .filter(|_| self.request.packet.operation != SendOpType::RdmaRead)
        {
            checker.check_buffer_unchanged(
                self.id,
                self.request.next_piece().0,
                spans,
                &nic.host.memory,
            );
        }
        Ok(
            match (self.request.packet.operation, self.request.inline()) {
                (_, Some(bytes)) => payloads.push(bytes),
                (SendOpType::RdmaRead, _) => Payload::Reference(
                    nic.host
                        .memory
                        .grant(spans, crate::memory::DmaDirection::Write)?,
                ),
                // Receives are taken and completed in one step, since any QP may send to them.
                (SendOpType::Send, _) => payloads.read(&nic.host.memory, spans)?,
                _ => payloads.gather(&nic.host.memory, spans)?,
            },
        )
    }

    fn await_peer(&mut self) -> Result<Progress, Failure> {
        let (request, adapter) = (&mut self.request, &mut self.link.lock(self.from).adapter);
        let nic = &mut adapter.nic;
        let (timeout, now) = (
            Duration::from_millis(nic.config.peer_timeout_ms.into()),
            nic.host.now,
        );
        let left = timeout.saturating_sub(now - *request.silent_since.get_or_insert(now));
        nic.counters.add(Counter::RETRANSMIT_TIMEOUTS, 1);
        if !left.is_zero() {
            nic.counters
                .count_traffic(Counter::RETRANSMITTED, self.length);
            Ok(Progress::Again(left.min(RETRY_INTERVAL)))
        } else if adapter.ahs.has_answered(request.ah) {
            nic.counters.add(Counter::UNRESPONSIVE, 1);
            Err(Failure::Unresponsive)
        } else {
            Err(Failure::Unreachable)
        }
    }

    /// Whether the peer answers, and has not been reset since it first did.
    fn reaches(&mut self, to: usize) -> Result<bool, Failure> {
        let peer = self.link.visit(to);
        let nic = &peer.adapter.nic;
        if !nic.is_online() {
            return Ok(false);
        }
        peer.poller.last_work = nic.host.now;
        let is_same = *self.request.peer_epoch.get_or_insert(nic.reset_count) == nic.reset_count;
        if is_same {
            Ok(true)
        } else {
            Err(Failure::PeerReset)
        }
    }

    fn deliver(&mut self, local: &Payload) -> Result<Arrival, Failure> {
        let is_linked =
            |&to: &usize| to < self.link.nic_count() && self.link.topology.connects(self.from, to);
        match nic_index_of_gid(self.request.gid).filter(is_linked) {
            Some(to) if self.reaches(to)? => self.place(to, local).inspect_err(|&why| {
                let (Efa { adapter, qps, .. }, packet) = (self.link.lock(to), &self.request.packet);
                adapter.nic.counters.add(Counter::RX_DROPS, 1);
                qps.find(packet.qpn)
                    .into_iter()
                    .for_each(|qp| qp.check_drop(packet, why, &adapter.nic));
            }),
            _ => Ok(Arrival::Unanswered),
        }
    }

    fn place(&mut self, to: usize, local: &Payload) -> Result<Arrival, Failure> {
        let Request {
            packet,
            done,
            twice,
            ..
        } = self.request;
        let Buffers { spans, payloads } = &mut *self.buffers;
        // The first of two placements completes nothing, as when an acknowledgement is lost.
        let is_last = done + self.length == packet.length && !twice;
        let completes =
            packet.operation == SendOpType::Send || (packet.immediate.is_some() && is_last);
        let Efa { adapter, qps, .. } = self.link.lock(to);
        let qp = qps.find(packet.qpn)?;
        qp.accept(&packet, &mut adapter.nic)?;
        if packet.operation != SendOpType::Send {
            qp.locate(
                &packet,
                (self.request.next_piece().0, self.length),
                spans,
                adapter,
            )?;
        }
        if completes {
            qp.check_ready(&packet, adapter)?;
        }

        let (memory, mut message) = (&adapter.nic.host.memory, &[][..]);
        match local {
            Payload::Value(range) if packet.operation == SendOpType::Send => {
                message = payloads.get(range)
            }
            Payload::Value(range) => memory.scatter(payloads.get(range), spans)?,
            Payload::Reference(local) => {
                let is_read = packet.operation == SendOpType::RdmaRead;
                let remote = memory.grant(
                    spans,
                    if is_read {
                        crate::memory::DmaDirection::Read
                    } else {
                        crate::memory::DmaDirection::Write
                    },
                )?;
                let (source, target) = if is_read {
                    (&remote, local)
                } else {
                    (local, &remote)
                };
                if self.link.copy(source, target).is_err() {
                    return Ok(Arrival::Revoked);
                }
                if completes && !self.link.lock(to).nic().is_online() {
                    return Ok(Arrival::Unanswered);
                }
            }
        }

        let Efa { adapter, qps, .. } = self.link.lock(to);
        if completes {
            // The QP may have changed during a copy.
            let qp = qps.find(packet.qpn)?;
            qp.accept(&packet, &mut adapter.nic)?;
            qp.receive(&packet, message, spans, adapter)?;
        }
        let served = match packet.operation {
            SendOpType::RdmaRead if is_last => Some(CounterEvent::RemoteReadComp),
            SendOpType::RdmaWrite if is_last => Some(CounterEvent::RemoteWriteComp),
            _ => None,
        };
        if let (Some(event), Ok(qp)) = (served, qps.find(packet.qpn)) {
            qp.count(event, adapter);
        }
        if !twice {
            let (traffic, bytes) = match packet.operation {
                SendOpType::RdmaRead => (Counter::TX, Counter::READ_RESP_BYTES),
                SendOpType::RdmaWrite => (Counter::RX, Counter::WRITE_RECV_BYTES),
                _ => (Counter::RX, Counter::RECV_BYTES),
            };
            adapter.nic.counters.count_traffic(traffic, self.length);
            adapter.nic.counters.add(bytes, self.length);
        }
        Ok(Arrival::Placed)
    }
}
