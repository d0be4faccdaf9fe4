// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A requester against a responder, with no NIC, over a link that loses, repeats and reorders.

use super::*;
use crate::roce::failure::Failure;
use fastrand::Rng;
use ferry_abi::roce::io::{RdmaSegment, SendWqe, WcStatus, WqeOpcode};
use std::{collections::VecDeque, time::Duration};

const MEMORY: usize = 8192;
const TICK: Duration = Duration::from_micros(100);
const TIMEOUT: Duration = Duration::from_millis(2);
const RC: Limits = Limits {
    reliable: true,
    mtu: 256,
    timeout: Some(TIMEOUT),
    retries: u8::MAX,
    rnr_retries: None,
    rnr_timer: 10,
    window: 4096,
    backoff: 0,
    page_wait: Duration::from_millis(50),
    max_rd_atomic: 4,
    max_dest_rd_atomic: 4,
    always_fence: true,
};

/// Chances, in percent.
#[derive(Clone, Copy, Default)]
struct Faults {
    loss: u32,
    duplicate: u32,
    reorder: u32,
    not_ready: u32,
    page_fault: u32,
}

/// A message, with the bytes that it sends or has received.
struct PostedWr {
    message: Message,
    data: Vec<u8>,
}

struct Connection {
    rng: Rng,
    faults: Faults,
    now: Duration,
    limits: [Limits; 2],
    requester: Requester,
    responder: Responder,
    /// Bursts on their way, each with when it arrives.
    wire: Vec<(Duration, Burst, Vec<u8>)>,
    posted: VecDeque<PostedWr>,
    begun: VecDeque<PostedWr>,
    ended: Vec<(PostedWr, u8)>,
    /// The responder's memory, the send that it is receiving, and the ids of all it has carried out.
    memory: Vec<u8>,
    partial: Vec<u8>,
    received: Vec<(u32, Vec<u8>)>,
    has_failed: bool,
    most_in_flight: usize,
}

fn post(id: u32, operation: WqeOpcode, length: u32, rng: &mut Rng) -> PostedWr {
    let length = match operation {
        WqeOpcode::FetchAdd => ATOMIC_SIZE,
        WqeOpcode::Flush => 0,
        _ => length,
    };
    let address = rng.u64(..=(MEMORY as u64 - u64::from(length)) / 8) * 8;
    let remote = RdmaSegment {
        remote_addr: address,
        operand: 1 + u64::from(id),
        ..Default::default()
    };
    let data = (0..length)
        .map(|_| {
            if operation.sends_data() {
                rng.u8(..)
            } else {
                0
            }
        })
        .collect();
    PostedWr {
        message: Message {
            operation,
            length,
            flags: 0,
            immediate: id,
            remote,
            masks: Default::default(),
        },
        data,
    }
}

fn random_posts(rng: &mut Rng, operations: &[WqeOpcode]) -> Vec<PostedWr> {
    let lengths = [0, 1, 255, 256, 257, 512, 1000, 3000, 8192];
    let mut draw = |id| {
        let (operation, length) = (
            rng.choice(operations).unwrap(),
            rng.choice(lengths).unwrap(),
        );
        post(id, *operation, length, rng)
    };
    (0..40).map(&mut draw).collect()
}

/// Carries out a whole message on `memory`, and returns what comes back.
fn apply(message: &Message, data: &[u8], memory: &mut [u8]) -> Vec<u8> {
    let target = &mut memory[message.remote.remote_addr as usize..][..message.length as usize];
    let old = target.to_vec();
    match message.operation {
        WqeOpcode::RdmaWrite => target.copy_from_slice(data),
        WqeOpcode::FetchAdd => {
            let sum = u64::from_le_bytes(old[..].try_into().unwrap())
                .wrapping_add(message.remote.operand);
            target.copy_from_slice(&sum.to_le_bytes());
        }
        _ => {}
    }
    if message.awaits_response() {
        old
    } else {
        data.to_vec()
    }
}

impl Connection {
    /// Its PSNs wrap within the first messages.
    fn new(seed: u64, limits: [Limits; 2], faults: Faults) -> Self {
        let mut rng = Rng::with_seed(seed);
        let psn = Psn::new((Psn::MAX - rng.u32(..30)).into());
        Self {
            rng,
            faults,
            now: Duration::ZERO,
            limits,
            requester: Requester::new(psn),
            responder: Responder::new(psn),
            wire: Vec::new(),
            posted: VecDeque::new(),
            begun: VecDeque::new(),
            ended: Vec::new(),
            memory: vec![0; MEMORY],
            partial: Vec::new(),
            received: Vec::new(),
            has_failed: false,
            most_in_flight: 0,
        }
    }

    fn chance(&mut self, percent: u32) -> bool {
        self.rng.u32(..100) < percent
    }

    /// From one packet to many.
    fn room(&mut self) -> u32 {
        self.rng.choice([0, 0, 700, 1 << 20]).unwrap()
    }

    fn send(&mut self, burst: Burst, payload: &[u8]) {
        for _ in 0..u8::from(!self.chance(self.faults.loss))
            + u8::from(self.chance(self.faults.duplicate))
        {
            let ticks = if self.chance(self.faults.reorder) {
                self.rng.u32(2..40)
            } else {
                1
            };
            self.wire
                .push((self.now + TICK * ticks, burst, payload.to_vec()));
        }
    }

    fn run_requester(&mut self) {
        let limits = self.limits[0];
        self.requester.resume_if_due(self.now);
        self.requester.time_out(&limits, self.now, "");
        loop {
            let room = self.room();
            if let Some(next) = self.requester.poll(&limits, room) {
                let payload = self.begun[next.index].data[next.offset as usize..]
                    [..next.extent.length as usize]
                    .to_vec();
                self.requester.transmitted(&next, &limits, self.now);
                self.send(Burst::Request(next.extent, next.message), &payload);
                if !limits.reliable {
                    self.requester.receive(
                        &Response::Ack(next.extent.last_psn()),
                        &limits,
                        self.now,
                    );
                }
            } else if let Some(post) = self
                .requester
                .wants_more(&limits)
                .then(|| self.posted.pop_front())
                .flatten()
            {
                self.requester.push(post.message, &limits);
                self.begun.push_back(post);
            } else {
                break;
            }
        }
        self.most_in_flight = self.most_in_flight.max(self.begun.len());
        while let Some(result) = self.requester.complete() {
            self.ended.push((
                self.begun.pop_front().unwrap(),
                result.map_or_else(Failure::status, |()| 0),
            ));
            if result.is_err() {
                self.begun.clear();
                self.posted.clear();
            }
        }
    }

    fn carry_out(&mut self, step: &Step, payload: &[u8]) -> Result<Option<u64>, Nak> {
        let Step {
            message,
            offset,
            extent,
        } = *step;
        if message.operation == WqeOpcode::Send
            && extent.first
            && self.chance(self.faults.not_ready)
        {
            return Err(Nak::NotReady(self.limits[1].rnr_timer));
        } else if self.chance(self.faults.page_fault) {
            return Err(Nak::PageFault);
        }
        if extent.first {
            self.partial.clear();
        }
        assert_eq!(self.partial.len(), offset as usize);
        self.partial.extend(payload);
        if !extent.last {
            return Ok(None);
        }
        self.received
            .push((message.immediate, self.partial.clone()));
        let old = apply(&message, &self.partial, &mut self.memory);
        Ok(message
            .is_atomic()
            .then(|| u64::from_le_bytes(old.try_into().unwrap())))
    }

    fn run_responder(&mut self) {
        loop {
            let room = self.room();
            let Some((response, step)) = self.responder.respond(room) else {
                return;
            };
            match step {
                Some(step) if self.chance(self.faults.page_fault) => {
                    self.responder.abort_read(&step, Nak::PageFault)
                }
                Some(Step {
                    message,
                    offset,
                    extent,
                }) => {
                    let start = message.remote.remote_addr as usize + offset as usize;
                    let payload = self.memory[start..][..extent.length as usize].to_vec();
                    self.send(Burst::Response(response), &payload);
                }
                None => self.send(Burst::Response(response), &[]),
            }
            self.has_failed |= matches!(response, Response::Nak(_, Nak::Error(_)));
        }
    }

    fn deliver(&mut self, burst: &Burst, payload: &[u8]) {
        let [near, far] = self.limits;
        match burst {
            Burst::Request(..) if self.has_failed => {}
            Burst::Request(extent, message) => {
                if let Ok(Some(step)) = self.responder.admit(extent, message, &far) {
                    match self.carry_out(&step, payload) {
                        Ok(old) => self.responder.accept(&step, old, &far),
                        Err(nak) => self.responder.reject(nak, &far),
                    }
                }
            }
            Burst::Response(response) => {
                if let Some(place) = self.requester.receive(response, &near, self.now) {
                    let target = &mut self.begun[place.index].data[place.offset as usize..]
                        [..place.length as usize];
                    match response {
                        Response::Atomic(_, old) => target.copy_from_slice(&old.to_le_bytes()),
                        _ => target.copy_from_slice(payload),
                    }
                    self.requester.placed(&place, &near, self.now);
                }
            }
        }
    }

    /// Runs until all have ended, and returns their statuses up to the first failure.
    fn run(&mut self, posts: Vec<PostedWr>) -> Vec<u8> {
        self.posted = posts.into();
        while !(self.posted.is_empty() && self.begun.is_empty() && self.wire.is_empty()) {
            assert!(self.now < Duration::from_secs(100), "it hangs");
            self.run_requester();
            let next = self
                .wire
                .iter()
                .map(|it| it.0)
                .chain(self.requester.deadline())
                .min();
            self.now = next.unwrap_or_default().max(self.now + TICK);
            let (due, later) = std::mem::take(&mut self.wire)
                .into_iter()
                .partition(|it| it.0 <= self.now);
            self.wire = later;
            Vec::into_iter(due).for_each(|(_, burst, payload)| self.deliver(&burst, &payload));
            self.run_responder();
        }
        self.ended.iter().map(|(_, status)| *status).collect()
    }

    /// What has succeeded was carried out once, in order and intact, and has returned what it should.
    fn check_successes(&self, seed: u64) {
        let (mut memory, mut received) = (vec![0; MEMORY], self.received.iter());
        for (PostedWr { message, data }, _) in self.ended.iter().filter(|(_, status)| *status == 0)
        {
            assert!(
                apply(message, data, &mut memory) == *data,
                "seed {seed}: {message:?} has other data"
            );
            if message.operation != WqeOpcode::RdmaRead {
                let sent = if message.awaits_response() {
                    &[][..]
                } else {
                    data
                };
                let (id, got) = received.next().unwrap();
                assert!(
                    *id == message.immediate && got == sent,
                    "seed {seed}: {message:?} came as {id}"
                );
            }
        }
        assert!(
            self.received.is_sorted_by(|one, other| one.0 < other.0),
            "seed {seed}"
        );
        if self.ended.iter().all(|(_, status)| *status == 0) {
            assert!(
                memory == self.memory && received.next().is_none(),
                "seed {seed}"
            );
        }
    }
}

const ALL: &[WqeOpcode] = &[
    WqeOpcode::Send,
    WqeOpcode::RdmaWrite,
    WqeOpcode::RdmaRead,
    WqeOpcode::FetchAdd,
    WqeOpcode::Flush,
];
const ROUGH: Faults = Faults {
    loss: 10,
    duplicate: 10,
    reorder: 10,
    not_ready: 10,
    page_fault: 2,
};

fn same(operation: WqeOpcode, length: u32, count: u32) -> Vec<PostedWr> {
    (0..count)
        .map(|id| post(id, operation, length, &mut Rng::with_seed(1)))
        .collect()
}

fn statuses(near: Limits, far: Limits, faults: Faults, posts: Vec<PostedWr>) -> Vec<u8> {
    Connection::new(1, [near, far], faults).run(posts)
}

#[test]
fn every_message_arrives_once_in_order_and_intact() {
    for seed in 0..300 {
        let depth = 1 << (seed % 4);
        let limits = Limits {
            max_rd_atomic: depth,
            max_dest_rd_atomic: depth,
            ..RC
        };
        let mut connection = Connection::new(seed, [limits; 2], ROUGH);
        let posts = random_posts(&mut connection.rng, ALL);
        assert_eq!(connection.run(posts), [0; 40], "seed {seed}");
        connection.check_successes(seed);
        assert!(
            connection.responder.psn().get() < 1000,
            "seed {seed} has not wrapped"
        );
    }
}

#[test]
fn with_few_retries_a_message_arrives_or_fails_with_their_status() {
    let mut seen = Vec::new();
    for seed in 0..300 {
        let limits = Limits {
            retries: seed as u8 % 4,
            rnr_retries: Some(seed as u8 % 3),
            ..RC
        };
        let mut connection = Connection::new(seed, [limits; 2], ROUGH);
        let posts = random_posts(&mut connection.rng, ALL);
        seen.extend(connection.run(posts).last().copied());
        connection.check_successes(seed);
    }
    seen.sort();
    seen.dedup();
    assert_eq!(
        seen,
        [
            WcStatus::Success,
            WcStatus::RetryExcErr,
            WcStatus::RnrRetryExcErr
        ]
        .map(|it| it as u8)
    );
}

#[test]
fn a_fence_holds_where_others_may_pass() {
    let mut passed = 0;
    for (seed, flags) in (0..200).zip([SendWqe::FENCE, 0].into_iter().cycle()) {
        let mut connection = Connection::new(
            seed,
            [Limits {
                always_fence: false,
                ..RC
            }; 2],
            ROUGH,
        );
        let mut posts = vec![
            post(0, WqeOpcode::RdmaRead, 8192, &mut connection.rng),
            post(1, WqeOpcode::RdmaWrite, 8192, &mut connection.rng),
        ];
        posts[1].message.flags = flags;
        assert_eq!(connection.run(posts), [0, 0]);
        let has_passed = connection.ended[0].0.data != [0; MEMORY];
        assert!(!has_passed || flags == 0, "seed {seed}");
        passed += u32::from(has_passed);
    }
    assert!(passed > 0);
}

#[test]
fn an_unreliable_message_arrives_whole_or_not_at_all() {
    let (limits, mut lost) = (
        Limits {
            reliable: false,
            timeout: None,
            ..RC
        },
        0,
    );
    for seed in 0..100 {
        let mut connection = Connection::new(
            seed,
            [limits; 2],
            Faults {
                page_fault: 0,
                ..ROUGH
            },
        );
        let posts = random_posts(&mut connection.rng, &[WqeOpcode::Send]);
        assert_eq!(connection.run(posts), [0; 40]);
        for (id, data) in &connection.received {
            assert!(
                *data == connection.ended[*id as usize].0.data,
                "seed {seed}"
            );
        }
        lost += (0..40)
            .filter(|id| connection.received.iter().all(|it| it.0 != *id))
            .count();
    }
    assert!((400..3000).contains(&lost), "{lost}");
}

#[test]
fn many_requests_are_in_flight_and_reads_keep_to_their_limit() {
    for (operation, most) in [(WqeOpcode::RdmaWrite, 100), (WqeOpcode::RdmaRead, 4 + 1)] {
        let mut connection = Connection::new(1, [RC; 2], Faults::default());
        assert_eq!(connection.run(same(operation, 8, 100)), [0; 100]);
        assert!(
            (most..2 * most).contains(&connection.most_in_flight),
            "{}",
            connection.most_in_flight
        );
    }
}

#[test]
fn retries_are_counted_exactly() {
    let limits = Limits {
        retries: 3,
        rnr_retries: Some(2),
        ..RC
    };
    let mut silent = Connection::new(
        1,
        [limits; 2],
        Faults {
            loss: 100,
            ..Default::default()
        },
    );
    assert_eq!(
        silent.run(same(WqeOpcode::Send, 8, 2)),
        [WcStatus::RetryExcErr as u8]
    );
    assert_eq!(silent.now, TIMEOUT * 4 + TICK);
    let mut busy = Connection::new(
        1,
        [limits; 2],
        Faults {
            not_ready: 100,
            ..Default::default()
        },
    );
    assert_eq!(
        busy.run(same(WqeOpcode::Send, 8, 2)),
        [WcStatus::RnrRetryExcErr as u8]
    );
    assert_eq!(
        busy.now,
        (Duration::from_micros(320) + 2 * TICK) * 2 + 3 * TICK
    );
}

#[test]
fn page_faults_spend_no_retry() {
    let limits = Limits {
        retries: 0,
        rnr_retries: Some(0),
        ..RC
    };
    let (faults, posts) = (
        Faults {
            page_fault: 50,
            ..Default::default()
        },
        random_posts(&mut Rng::with_seed(1), ALL),
    );
    assert_eq!(statuses(limits, limits, faults, posts), [0; 40]);
}

#[test]
fn ends_that_disagree_on_the_mtu_fail_as_packets_would() {
    let (invalid, bad_response) = (WcStatus::RemInvReqErr as u8, WcStatus::BadRespErr as u8);
    for (near, far, operation, length, status) in [
        (1024, 256, WqeOpcode::Send, 256, 0),
        (1024, 256, WqeOpcode::Send, 257, invalid),
        (1024, 256, WqeOpcode::RdmaWrite, 2048, invalid),
        (256, 1024, WqeOpcode::RdmaWrite, 256, 0),
        (256, 1024, WqeOpcode::RdmaWrite, 257, invalid),
        (1024, 256, WqeOpcode::RdmaRead, 256, 0),
        (1024, 256, WqeOpcode::RdmaRead, 257, bad_response),
        (256, 1024, WqeOpcode::RdmaRead, 257, bad_response),
    ] {
        let [near, far] = [near, far].map(|mtu| Limits { mtu, ..RC });
        assert_eq!(
            statuses(near, far, Faults::default(), same(operation, length, 1)),
            [status],
            "{near:?} {operation:?} {length}"
        );
    }
}

#[test]
fn more_reads_than_the_responder_takes_are_an_invalid_request() {
    for operation in [WqeOpcode::RdmaRead, WqeOpcode::FetchAdd] {
        for takes in 0..4 {
            let near = Limits {
                always_fence: false,
                ..RC
            };
            let far = Limits {
                max_dest_rd_atomic: takes,
                ..RC
            };
            let mut expected = vec![0; takes.into()];
            expected.push(WcStatus::RemInvReqErr as u8);
            assert_eq!(
                statuses(near, far, Faults::default(), same(operation, 8, 8)),
                expected
            );
        }
    }
}
