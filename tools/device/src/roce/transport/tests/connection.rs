// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A simulated connection for the transport's tests: a requester, a responder, a faulty link and a
//! clock. It does for the two state machines what a QP does in the device: it moves the bytes.
//!
//! A *burst* is a run of consecutive packets of one message, or one acknowledgement.

use super::{
    status_of,
    workload::{self, MEMORY_SIZE, Wr},
};
use crate::roce::transport::{
    attr::TransportAttr,
    burst::{Burst, Nak, Response},
    error::RequestError,
    psn::Psn,
    requester::{Requester, Transmission},
    responder::{RequestPart, Responder},
};
use fastrand::Rng;
use ferry_abi::roce::io::{WcStatus, WqeOpcode};
use std::{collections::VecDeque, time::Duration};

/// The link's latency, and the smallest step of the clock.
pub(super) const TICK: Duration = Duration::from_micros(100);

/// The chance of each fault, in percent.
#[derive(Clone, Copy)]
pub(super) struct FaultRates {
    pub(super) loss: u32,
    pub(super) duplicate: u32,
    pub(super) reorder: u32,
    /// A send finds no receive posted.
    pub(super) rnr: u32,
    pub(super) page_fault: u32,
}

/// A burst that is on the link.
struct BurstInTransit {
    arrival: Duration,
    burst: Burst,
    payload: Vec<u8>,
}

pub(super) struct Completion {
    pub(super) wr: Wr,
    status: WcStatus,
}

/// A message that the responder has executed. RDMA reads are not recorded.
pub(super) struct Executed {
    pub(super) id: u32,
    pub(super) payload: Vec<u8>,
}

pub(super) struct Connection {
    pub(super) rng: Rng,
    pub(super) now: Duration,
    faults: FaultRates,
    link: Vec<BurstInTransit>,

    requester: Requester<RequestError>,
    requester_attr: TransportAttr,
    /// The WRs that the requester has not taken yet.
    posted: VecDeque<Wr>,
    /// The WRs of the requester's messages.
    in_flight: VecDeque<Wr>,
    pub(super) max_in_flight: usize,
    pub(super) completions: Vec<Completion>,

    pub(super) responder: Responder,
    responder_attr: TransportAttr,
    responder_has_failed: bool,
    memory: Vec<u8>,
    /// The payload so far of the message that is arriving.
    partial_payload: Vec<u8>,
    pub(super) executed: Vec<Executed>,
}

impl Connection {
    /// Creates a connection whose PSNs wrap after at most 30 packets.
    pub(super) fn new(
        seed: u64,
        requester_attr: TransportAttr,
        responder_attr: TransportAttr,
        faults: FaultRates,
    ) -> Self {
        let mut rng = Rng::with_seed(seed);
        let first_psn = Psn::new((Psn::MAX - rng.u32(..30)).into());
        Self {
            rng,
            now: Duration::ZERO,
            faults,
            link: Vec::new(),
            requester: Requester::new(first_psn),
            requester_attr,
            posted: VecDeque::new(),
            in_flight: VecDeque::new(),
            max_in_flight: 0,
            completions: Vec::new(),
            responder: Responder::new(first_psn),
            responder_attr,
            responder_has_failed: false,
            memory: vec![0; MEMORY_SIZE],
            partial_payload: Vec::new(),
            executed: Vec::new(),
        }
    }

    /// Posts `wrs` and runs until all is quiet. Returns their statuses, up to the first error.
    pub(super) fn run(&mut self, wrs: Vec<Wr>) -> Vec<WcStatus> {
        self.posted = wrs.into();
        while !(self.posted.is_empty() && self.in_flight.is_empty() && self.link.is_empty()) {
            // The limit is in simulated time, and is arbitrary.
            assert!(self.now < Duration::from_secs(100), "the connection hangs");
            self.run_requester();
            self.advance_clock();
            self.deliver_due_bursts();
            self.run_responder();
        }
        self.completions
            .iter()
            .map(|completion| completion.status)
            .collect()
    }

    /// Checks that each successful WR was executed once, in order and intact, and has received the
    /// right data. `seed` is only for the messages of failed assertions.
    pub(super) fn check_successful_wrs(&self, seed: u64) {
        let mut expected_memory = vec![0; MEMORY_SIZE];
        let mut executions = self.executed.iter();
        let mut have_all_succeeded = true;
        for Completion { wr, status } in &self.completions {
            if *status != WcStatus::Success {
                have_all_succeeded = false;
                continue;
            }
            let message = &wr.message;
            let expected_data = workload::execute(message, &wr.data, &mut expected_memory);
            assert!(
                wr.data == expected_data,
                "seed {seed}: {message:?} has other data"
            );
            if message.opcode == WqeOpcode::RdmaRead {
                continue;
            }
            let sent: &[u8] = if message.opcode.sends_data() {
                &wr.data
            } else {
                &[]
            };
            let executed = executions.next().unwrap();
            assert!(
                executed.id == message.imm_data && executed.payload == sent,
                "seed {seed}: {message:?} arrived as WR {}",
                executed.id
            );
        }
        let is_in_order = self
            .executed
            .is_sorted_by(|earlier, later| earlier.id < later.id);
        assert!(is_in_order, "seed {seed}");
        if have_all_succeeded {
            assert!(self.memory == expected_memory, "seed {seed}");
            assert!(executions.next().is_none(), "seed {seed}");
        }
    }

    fn draw_chance(&mut self, percent: u32) -> bool {
        self.rng.u32(..100) < percent
    }

    /// Chooses at random the limit for a burst's bytes. 0 allows one packet, 700 a few at the
    /// tests' usual MTU of 256, and 1 MiB a whole message.
    fn draw_max_bytes(&mut self) -> u32 {
        self.rng.choice([0, 0, 700, 1 << 20]).unwrap()
    }

    /// Puts a burst on the link, which may lose, duplicate or delay it.
    fn send(&mut self, burst: Burst, payload: &[u8]) {
        let mut copies = 1;
        if self.draw_chance(self.faults.loss) {
            copies -= 1;
        }
        if self.draw_chance(self.faults.duplicate) {
            copies += 1;
        }
        for _ in 0..copies {
            let is_delayed = self.draw_chance(self.faults.reorder);
            // A delayed burst takes up to 39 ticks, so that some arrive after the tests' ACK
            // timeout of 20 ticks.
            let ticks = if is_delayed { self.rng.u32(2..40) } else { 1 };
            self.link.push(BurstInTransit {
                arrival: self.now + TICK * ticks,
                burst,
                payload: payload.to_vec(),
            });
        }
    }

    /// Moves the clock to the next arrival or timer, and by at least one tick.
    fn advance_clock(&mut self) {
        let arrivals = self.link.iter().map(|in_transit| in_transit.arrival);
        let next_event = arrivals.chain(self.requester.deadline()).min();
        self.now = next_event.unwrap_or_default().max(self.now + TICK);
    }

    fn deliver_due_bursts(&mut self) {
        for in_transit in std::mem::take(&mut self.link) {
            if in_transit.arrival <= self.now {
                self.deliver(&in_transit.burst, &in_transit.payload);
            } else {
                self.link.push(in_transit);
            }
        }
    }

    fn deliver(&mut self, burst: &Burst, payload: &[u8]) {
        match burst {
            Burst::Request(..) if self.responder_has_failed => {}
            Burst::Request(packets, message) => {
                let attr = self.responder_attr;
                let Ok(Some(part)) = self.responder.validate(packets, message, &attr) else {
                    return;
                };
                match self.execute(&part, payload) {
                    Ok(original) => self.responder.accept(&part, original, &attr),
                    Err(nak) => self.responder.reject(nak, &attr),
                }
            }
            Burst::Response(response) => self.receive_response(response, payload),
        }
    }

    /// Sends all that the requester has to send, and collects its completions.
    fn run_requester(&mut self) {
        let attr = self.requester_attr;
        self.requester.resume_if_due(self.now);
        // The empty string is the timeout's reason, which only a log would show.
        self.requester.retry_if_timed_out(&attr, self.now, "");
        loop {
            let max_bytes = self.draw_max_bytes();
            if let Some(transmission) = self.requester.poll(&attr, max_bytes) {
                self.transmit(&transmission);
                continue;
            }
            if !self.requester.wants_message(&attr) {
                break;
            }
            let Some(wr) = self.posted.pop_front() else {
                break;
            };
            self.requester.push(wr.message, &attr);
            self.in_flight.push_back(wr);
        }
        self.max_in_flight = self.max_in_flight.max(self.in_flight.len());
        while let Some(result) = self.requester.pop_completed() {
            self.completions.push(Completion {
                wr: self.in_flight.pop_front().unwrap(),
                status: status_of(result),
            });
            if result.is_err() {
                self.in_flight.clear();
                self.posted.clear();
            }
        }
    }

    fn transmit(&mut self, transmission: &Transmission) {
        let attr = self.requester_attr;
        let packets = transmission.packets;
        let data = &self.in_flight[transmission.index].data;
        let payload = data[transmission.offset as usize..][..packets.length as usize].to_vec();
        self.requester.transmitted(transmission, &attr, self.now);
        self.send(Burst::Request(packets, transmission.message), &payload);
        if !attr.is_reliable {
            // No peer acknowledges an unreliable packet, so the requester is given an ACK here.
            let link_ack = Response::Ack(packets.last_psn());
            self.requester.receive(&link_ack, &attr, self.now);
        }
    }

    fn receive_response(&mut self, response: &Response, payload: &[u8]) {
        let attr = self.requester_attr;
        let Some(placement) = self.requester.receive(response, &attr, self.now) else {
            return;
        };
        let data = &mut self.in_flight[placement.index].data;
        let target = &mut data[placement.offset as usize..][..placement.length as usize];
        match response {
            Response::AtomicAck(_, original) => target.copy_from_slice(&original.to_le_bytes()),
            _ => target.copy_from_slice(payload),
        }
        self.requester.placed(&placement, &attr, self.now);
    }

    /// Executes a part of a request, unless a fault prevents that. Returns the value that an atomic
    /// operation has found.
    fn execute(&mut self, part: &RequestPart, payload: &[u8]) -> Result<Option<u64>, Nak> {
        let message = &part.message;
        let needs_receive = message.opcode == WqeOpcode::Send && part.packets.starts_message;
        if needs_receive && self.draw_chance(self.faults.rnr) {
            let timer = self.responder_attr.min_rnr_timer;
            return Err(Nak::Rnr { timer });
        }
        if self.draw_chance(self.faults.page_fault) {
            return Err(Nak::PageFault);
        }
        if part.packets.starts_message {
            self.partial_payload.clear();
        }
        assert_eq!(self.partial_payload.len(), part.offset as usize);
        self.partial_payload.extend(payload);
        if !part.packets.ends_message {
            return Ok(None);
        }
        self.executed.push(Executed {
            id: message.imm_data,
            payload: self.partial_payload.clone(),
        });
        let returned = workload::execute(message, &self.partial_payload, &mut self.memory);
        if !message.opcode.is_atomic() {
            return Ok(None);
        }
        Ok(Some(u64::from_le_bytes(returned.try_into().unwrap())))
    }

    /// Sends all of the responder's responses.
    fn run_responder(&mut self) {
        loop {
            let max_bytes = self.draw_max_bytes();
            let Some((response, read_part)) = self.responder.next_response(max_bytes) else {
                return;
            };
            match read_part {
                Some(part) => self.send_read_response(response, &part),
                None => self.send(Burst::Response(response), &[]),
            }
            if matches!(response, Response::Nak(_, Nak::Fatal(_))) {
                self.responder_has_failed = true;
            }
        }
    }

    fn send_read_response(&mut self, response: Response, part: &RequestPart) {
        if self.draw_chance(self.faults.page_fault) {
            self.responder.abort_read(part, Nak::PageFault);
            return;
        }
        let start = part.message.remote.remote_addr as usize + part.offset as usize;
        let payload = self.memory[start..][..part.packets.length as usize].to_vec();
        self.send(Burst::Response(response), &payload);
    }
}
