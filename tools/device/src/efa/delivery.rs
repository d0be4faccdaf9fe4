// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Executes a send WR: moves its data between its own NIC and its peer's. This is the only place
//! where two EFAs meet.
//!
//! A NIC serves its QPs round robin, and a *turn* is the work that one WR gets to do at a time.
//! Each turn moves one chunk of at most [`MAX_TURN_BYTES`]. A thread locks only one NIC at a time,
//! so the turn works on a copy of the WR. The turn stores the copy back at its end, unless the WR
//! has been flushed in the meantime.
//!
//! Some RDMA writes are *placed twice*, as after a lost acknowledgement; `--set write-twice` tells
//! how often. The *checker* (`ferry run --check`) may delay a WR, or split it and have the second
//! part moved first.
//!
//! `failure!` only logs a line, which `ferry run` shows if the user's program fails.

use super::{device::Efa, failure::Failure, wr::SendWr};
use crate::{
    fault::InjectionPoint,
    link::{MAX_TURN_BYTES, Payload, PayloadBuffer, RETRY_INTERVAL, Runner, Transmit},
    memory::{DmaDirection, DmaRange},
    nic::{Counter, Device, WorkItem, nic_index_of_gid},
};
use ferry_abi::{
    admin::{CounterEvent, ModifyQp, QpType},
    io::SendOpType,
};
use std::time::Duration;

/// The delay before the first retry for a receiver that is not ready (RNR). Each further retry
/// doubles the delay, [`MAX_RNR_DOUBLINGS`] times at most.
const FIRST_RNR_DELAY: Duration = Duration::from_micros(200);
const MAX_RNR_DOUBLINGS: u32 = 6;
/// The delay between the two placements of a write that is placed twice.
const WRITE_TWICE_DELAY: Duration = Duration::from_micros(200);

/// How a turn ends, if the WR has not failed.
enum Progress {
    Done,
    /// The WR needs another turn, after this delay.
    Again(Duration),
}

/// What has become of a chunk, if the peer has not refused the chunk.
enum Delivery {
    Placed,
    /// A NIC has revoked its `DmaGrant`, the permission for the copy, as it does at every admin
    /// command. The next turn checks the lkey and the rkey again, and retries the chunk.
    Revoked,
    /// The peer is down, or cannot be reached.
    Unanswered,
}

/// Scratch space that is reused from turn to turn.
#[derive(Default)]
pub(crate) struct Buffers {
    dma_ranges: Vec<DmaRange>,
    payloads: PayloadBuffer,
}

/// One turn of one WR.
struct Turn<'a, 'r> {
    /// The thread's access to the NICs. Locking one NIC through it unlocks the previous one.
    runner: &'a mut Runner<'r, Efa>,
    buffers: &'a mut Buffers,
    /// The index of the NIC that the WR was posted to.
    requester: usize,
    /// The number under which the QP's `SendQueue::pending` holds the WR.
    serial: u64,
    /// The turn's copy of the WR.
    wr: SendWr,
    /// The number of bytes that this turn is to move.
    chunk_length: u32,
}

impl Transmit for Efa {
    type Buffers = Buffers;

    fn take_turn(
        runner: &mut Runner<'_, Self>,
        buffers: &mut Buffers,
        requester: usize,
        item: WorkItem,
    ) -> u32 {
        let efa = runner.lock(requester);
        // A NIC that has had work lately polls its doorbells more often.
        efa.poller.last_work = efa.adapter.nic.host.now;
        let Some(&mut wr) = pending_wr(efa, item) else {
            return 0;
        };
        let nic = efa.nic_mut();
        if let Some(checker) = &nic.checker {
            if let Some(hold) = checker.remaining_hold(wr.handle(item.serial), nic.host.now) {
                nic.scheduler.schedule(item, nic.host.now, hold);
                return 0;
            }
        }

        let mut turn = Turn {
            runner,
            buffers,
            requester,
            serial: item.serial,
            wr,
            chunk_length: wr.next_bytes().len().min(MAX_TURN_BYTES as usize) as u32,
        };
        let progress = match wr.unreported_result {
            Some(result) => result.map(|()| Progress::Done),
            None => turn.attempt(),
        };
        let updated_wr = turn.wr;
        end_turn(runner.lock(requester), item, updated_wr, progress);
        updated_wr.bytes_done - wr.bytes_done
    }
}

fn pending_wr(efa: &mut Efa, item: WorkItem) -> Option<&mut SendWr> {
    let qp = efa.qps.get_mut(item.qp_index).ok()?;
    qp.sq.pending.get_mut(&item.serial)
}

/// Completes a WR that has ended, or else stores the turn's copy `wr` and schedules the next turn.
/// Does nothing if the WR has been flushed or its QP destroyed during the turn.
fn end_turn(efa: &mut Efa, item: WorkItem, mut wr: SendWr, progress: Result<Progress, Failure>) {
    let result = match progress {
        Ok(Progress::Again(delay)) => return reschedule(efa, item, wr, delay),
        Ok(Progress::Done) => Ok(()),
        Err(failure) => Err(failure),
    };
    if !efa.nic().is_working() {
        // The NIC cannot write the CQE until it may do DMA again.
        wr.unreported_result = Some(result);
        reschedule(efa, item, wr, Duration::ZERO);
    } else if let Ok(qp) = efa.qps.get_mut(item.qp_index) {
        qp.retire(item.serial, result, &mut efa.adapter);
    }
}

fn reschedule(efa: &mut Efa, item: WorkItem, wr: SendWr, delay: Duration) {
    let Some(stored) = pending_wr(efa, item) else {
        return;
    };
    *stored = wr;
    let nic = efa.nic_mut();
    nic.scheduler.schedule(item, nic.host.now, delay);
}

// The requester's side.
impl Turn<'_, '_> {
    /// Tries to move the WR's next chunk.
    fn attempt(&mut self) -> Result<Progress, Failure> {
        let local = self.local_payload()?;
        let header = self.wr.header;
        if header.op_type != SendOpType::RdmaRead {
            let nic = self.runner.lock(self.requester).nic_mut();
            nic.counters.count_traffic(Counter::TX, self.chunk_length);
        }
        match header.qp_type {
            QpType::Ud => {
                self.send_datagram(&local);
                Ok(Progress::Done)
            }
            QpType::Srd => self.send_reliably(&local),
        }
    }

    /// Returns the data that a send or a write carries, or the memory that a read fills. A
    /// `Payload::Value` is a copy in `Buffers::payloads`. A `Payload::Reference` is a permission to
    /// access the guest's memory directly.
    fn local_payload(&mut self) -> Result<Payload, Failure> {
        let Buffers {
            dma_ranges,
            payloads,
        } = &mut *self.buffers;
        let nic = self.runner.lock(self.requester).nic();
        let memory = &nic.host.memory;
        let wr = &self.wr;
        let op_type = wr.header.op_type;
        payloads.clear();
        wr.translate_local(self.chunk_length, nic, dma_ranges)?;
        if let Some(checker) = &nic.checker {
            if op_type != SendOpType::RdmaRead {
                checker.check_buffer_unchanged(
                    wr.handle(self.serial),
                    wr.next_bytes().start,
                    dma_ranges,
                    memory,
                );
            }
        }
        if let Some(bytes) = wr.inline_data() {
            return Ok(payloads.push(bytes));
        }
        let payload = match op_type {
            SendOpType::RdmaRead => {
                Payload::Reference(memory.grant(dma_ranges, DmaDirection::Write)?)
            }
            // Any QP may send to the receiver, so a receive WR has to be taken, filled and
            // completed under one hold of the receiver's lock. A direct copy between guests would
            // release that lock, so the data is copied to a buffer first.
            SendOpType::Send => payloads.read(memory, dma_ranges)?,
            _ => payloads.gather(memory, dma_ranges)?,
        };
        Ok(payload)
    }

    /// Sends a UD message. The WR succeeds whatever becomes of the message, so a loss is only
    /// logged.
    fn send_datagram(&mut self, local: &Payload) {
        let nic = self.runner.lock(self.requester).nic_mut();
        let delivery = match nic.faults.inject_at(InjectionPoint::Datagram) {
            Some(_) => Ok(Delivery::Unanswered),
            None => self.deliver(local),
        };
        let host = &self.runner.lock(self.requester).nic().host;
        match delivery {
            Ok(Delivery::Placed) => {}
            Ok(Delivery::Revoked | Delivery::Unanswered) => failure!(host, "datagram lost"),
            Err(failure) => failure!(host, "datagram dropped: {failure}"),
        }
    }

    /// Sends a chunk over SRD, and acts on the peer's answer.
    fn send_reliably(&mut self, local: &Payload) -> Result<Progress, Failure> {
        let delivery = self.deliver(local);
        if !matches!(delivery, Ok(Delivery::Unanswered)) {
            self.runner
                .lock(self.requester)
                .adapter
                .ahs
                .record_answer(self.wr.ah);
            self.wr.unanswered_since = None;
        }
        match delivery {
            Ok(Delivery::Placed) => Ok(self.advance()),
            Ok(Delivery::Revoked) => Ok(Progress::Again(Duration::ZERO)),
            Ok(Delivery::Unanswered) => self.retry_unanswered(),
            Err(Failure::ReceiverNotReady) => self.retry_after_rnr(),
            Err(failure) => Err(failure),
        }
    }

    /// Moves the WR past the chunk that has just been placed.
    fn advance(&mut self) -> Progress {
        let wr = &mut self.wr;
        let nic = self.runner.lock(self.requester).nic_mut();
        if wr.repeats_next_chunk {
            wr.repeats_next_chunk = false;
            trace!(nic.host, "the write will be placed again");
            nic.counters
                .count_traffic(Counter::RETRANSMITTED, self.chunk_length);
            return Progress::Again(WRITE_TWICE_DELAY);
        }
        wr.bytes_done += self.chunk_length;
        if wr.header.op_type == SendOpType::RdmaRead {
            nic.counters.count_traffic(Counter::RX, self.chunk_length);
        }
        if wr.bytes_done == wr.header.length {
            return Progress::Done;
        }
        let is_between_parts = wr.bytes_done == wr.header.length - wr.split_offset;
        match &nic.checker {
            Some(checker) if is_between_parts => Progress::Again(checker.split_gap(nic.host.now)),
            _ => Progress::Again(Duration::ZERO),
        }
    }

    /// Plans the retry for a receiver that is not ready, or fails the WR once `rnr_retry` is used
    /// up.
    fn retry_after_rnr(&mut self) -> Result<Progress, Failure> {
        let wr = &mut self.wr;
        let is_limited = wr.rnr_retry != ModifyQp::RNR_RETRY_INFINITE;
        if is_limited && wr.rnr_retries_done >= wr.rnr_retry.into() {
            return Err(Failure::ReceiverNotReady);
        }
        let nic = self.runner.lock(self.requester).nic();
        if wr.rnr_retries_done == 0 {
            trace!(nic.host, "retrying: {}", Failure::ReceiverNotReady);
        }
        let delay = FIRST_RNR_DELAY * (1 << wr.rnr_retries_done.min(MAX_RNR_DOUBLINGS));
        wr.rnr_retries_done = wr.rnr_retries_done.saturating_add(1);
        Ok(Progress::Again(delay.max(nic.scheduler.min_retry_delay())))
    }

    /// Plans a retransmit to a peer that does not answer, or fails the WR after the time of
    /// `--set peer-timeout-ms`.
    fn retry_unanswered(&mut self) -> Result<Progress, Failure> {
        let adapter = &mut self.runner.lock(self.requester).adapter;
        let nic = &mut adapter.nic;
        let timeout = Duration::from_millis(nic.config.peer_timeout_ms.into());
        let unanswered_since = *self.wr.unanswered_since.get_or_insert(nic.host.now);
        let remaining = timeout.saturating_sub(nic.host.now - unanswered_since);
        nic.counters.add(Counter::RETRANSMIT_TIMEOUTS, 1);
        if !remaining.is_zero() {
            nic.counters
                .count_traffic(Counter::RETRANSMITTED, self.chunk_length);
            return Ok(Progress::Again(remaining.min(RETRY_INTERVAL)));
        }
        if !adapter.ahs.has_answered(self.wr.ah) {
            return Err(Failure::Unreachable);
        }
        nic.counters.add(Counter::UNRESPONSIVE, 1);
        Err(Failure::Unresponsive)
    }
}

// The responder's side.
impl Turn<'_, '_> {
    /// Returns the index of the NIC with the WR's destination GID, unless `--fault` has cut the
    /// path to it.
    fn find_responder(&self) -> Option<usize> {
        let responder = nic_index_of_gid(self.wr.dest_gid)?;
        let is_reachable = responder < self.runner.nic_count()
            && self.runner.topology.connects(self.requester, responder);
        is_reachable.then_some(responder)
    }

    /// Takes the chunk to the peer. An error is the peer's refusal.
    fn deliver(&mut self, local: &Payload) -> Result<Delivery, Failure> {
        let Some(responder) = self.find_responder() else {
            return Ok(Delivery::Unanswered);
        };
        let peer = self.runner.visit(responder);
        let nic = &peer.adapter.nic;
        if !nic.is_online() {
            return Ok(Delivery::Unanswered);
        }
        // The peer's program may answer soon, so the peer is to poll its doorbells often.
        peer.poller.last_work = nic.host.now;
        // The WR remembers how often the peer had been reset at their first contact, and fails
        // after a further reset.
        let first_reset_count = *self.wr.peer_reset_count.get_or_insert(nic.reset_count);
        if first_reset_count != nic.reset_count {
            return Err(Failure::PeerReset);
        }

        let delivery = self.place(responder, local);
        if let Err(failure) = delivery {
            let Efa { adapter, qps, .. } = self.runner.lock(responder);
            adapter.nic.counters.add(Counter::RX_DROPS, 1);
            if let Ok(qp) = qps.find(self.wr.header.dest_qp_num) {
                qp.report_dropped_datagram(&self.wr.header, failure, &adapter.nic);
            }
        }
        delivery
    }

    /// Has the destination QP check the chunk, moves the data, and completes the receive if the
    /// message has one.
    fn place(&mut self, responder: usize, local: &Payload) -> Result<Delivery, Failure> {
        let header = self.wr.header;
        let Buffers {
            dma_ranges,
            payloads,
        } = &mut *self.buffers;
        let is_send = header.op_type == SendOpType::Send;
        // The first of two placements completes nothing, as when an acknowledgement is lost.
        let is_last_chunk =
            self.wr.bytes_done + self.chunk_length == header.length && !self.wr.repeats_next_chunk;
        let has_recv_cqe = is_send || (header.imm_data.is_some() && is_last_chunk);

        let Efa { adapter, qps, .. } = self.runner.lock(responder);
        let qp = qps.find(header.dest_qp_num)?;
        qp.check_header(&header, &mut adapter.nic)?;
        if !is_send {
            let offset = self.wr.next_bytes().start;
            qp.translate_remote(&header, offset, self.chunk_length, dma_ranges, adapter)?;
        }
        if has_recv_cqe {
            qp.check_ready(&header, adapter)?;
        }

        let memory = &adapter.nic.host.memory;
        let mut send_data: &[u8] = &[];
        match local {
            Payload::Value(range) if is_send => send_data = payloads.get(range),
            Payload::Value(range) => memory.scatter(payloads.get(range), dma_ranges)?,
            Payload::Reference(local) => {
                let copied = if header.op_type == SendOpType::RdmaRead {
                    let remote = memory.grant(dma_ranges, DmaDirection::Read)?;
                    self.runner.copy(&remote, local)
                } else {
                    let remote = memory.grant(dma_ranges, DmaDirection::Write)?;
                    self.runner.copy(local, &remote)
                };
                if copied.is_err() {
                    return Ok(Delivery::Revoked);
                }
                if has_recv_cqe && !self.runner.lock(responder).nic().is_online() {
                    return Ok(Delivery::Unanswered);
                }
            }
        }

        let peer = self.runner.lock(responder);
        if has_recv_cqe {
            // The QP is looked up and checked again, since its NIC was unlocked during a copy.
            let qp = peer.qps.find(header.dest_qp_num)?;
            qp.check_header(&header, &mut peer.adapter.nic)?;
            qp.receive(&header, send_data, dma_ranges, &mut peer.adapter)?;
        }
        if is_last_chunk && !is_send {
            count_remote_completion(peer, &self.wr);
        }
        if !self.wr.repeats_next_chunk {
            count_responder_traffic(peer, header.op_type, self.chunk_length);
        }
        Ok(Delivery::Placed)
    }
}

/// Increments the responder's event counter for an RDMA read or write that has ended.
fn count_remote_completion(responder: &mut Efa, wr: &SendWr) {
    let event = match wr.header.op_type {
        SendOpType::RdmaRead => CounterEvent::RemoteReadComp,
        _ => CounterEvent::RemoteWriteComp,
    };
    if let Ok(qp) = responder.qps.find(wr.header.dest_qp_num) {
        qp.count_event(event, &mut responder.adapter);
    }
}

fn count_responder_traffic(responder: &mut Efa, op_type: SendOpType, length: u32) {
    let (traffic, bytes) = match op_type {
        SendOpType::RdmaRead => (Counter::TX, Counter::READ_RESP_BYTES),
        SendOpType::RdmaWrite => (Counter::RX, Counter::WRITE_RECV_BYTES),
        _ => (Counter::RX, Counter::RECV_BYTES),
    };
    let counters = &mut responder.adapter.nic.counters;
    counters.count_traffic(traffic, length);
    counters.add(bytes, length);
}
