// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a guest's CPU sees while the device is placing a message. Many programs poll a message's
//! last byte, and assume that the whole message has arrived once that byte has.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `statuses_after_us(qp, micros)` lets `micros` microseconds pass, and polls the QP's CQ.

use ferry_abi::roce::{
    admin::QpType,
    io::{WcStatus, WqeOpcode},
};
use ferry_rig::{
    NICS, Ram, Rig,
    roce::{Endpoint, wqe},
    sub_sge,
};
use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst, fence},
    thread,
};

const ROUNDS: u32 = 6000;
/// Lengths on both sides of the path MTU of 1024 bytes, and of the 2048 bytes above which the
/// direct link copies straight from guest to guest instead of through a buffer.
const LENGTHS: [u32; 6] = [200, 600, 1000, 1500, 3000, 9000];
const BUFFER_SIZE: u32 = 16 << 10;

/// The message of one round. All of its bytes are `byte`, which differs from the last round's.
struct Message {
    offset: u64,
    length: u32,
    byte: u8,
}

impl Message {
    fn of_round(round: u32) -> Self {
        Self {
            // 61 is prime, so that each length meets many alignments.
            offset: (round % 61).into(),
            length: LENGTHS[round as usize % LENGTHS.len()],
            byte: (round % 255 + 1) as u8,
        }
    }
}

/// Polls the last byte of each round's message in the buffer at `address`. Returns how often that
/// byte was there before an earlier one.
fn count_early_last_bytes(ram: &Ram, address: u64, current_round: &AtomicU32) -> u32 {
    let mut early_count = 0;
    loop {
        let round = current_round.load(SeqCst);
        if round >= ROUNDS {
            return early_count;
        }
        let message = Message::of_round(round);
        let has_arrived =
            |offset: u64| ram.load_acquire(address + message.offset + offset) == message.byte;
        let last = u64::from(message.length) - 1;
        if !has_arrived(last) {
            continue;
        }
        // The first byte, the middle one, and one in the cache line before the last.
        let is_complete = [0, last / 2, last - 70].into_iter().all(has_arrived);
        // A byte that the next round has overwritten proves nothing.
        fence(SeqCst);
        if !is_complete && current_round.load(SeqCst) == round {
            early_count += 1;
        }
    }
}

/// Transfers the message of each round, and publishes the round's number just before.
fn transfer_all(
    rig: &mut Rig,
    endpoints: [Endpoint; 2],
    opcode: WqeOpcode,
    source_nic: usize,
    current_round: &AtomicU32,
) {
    let [mut local, mut peer] = endpoints;
    for round in 0..ROUNDS {
        let message = Message::of_round(round);
        let sges =
            endpoints.map(|endpoint| sub_sge(endpoint.buffer, message.offset, message.length));
        let [local_sge, remote] = sges;
        rig.write(
            source_nic,
            sges[source_nic],
            &vec![message.byte; message.length as usize],
        );
        current_round.store(round, SeqCst);
        if opcode == WqeOpcode::Send {
            rig.roce_post_recv(&mut peer, &[remote]);
        }
        rig.roce_post_send(&mut local, wqe(opcode, remote), &[local_sge]);
        assert_eq!(
            rig.statuses_after_us(&mut local, 100_000),
            [WcStatus::Success]
        );
        // Keep the receiver's CQ from overrunning.
        rig.roce_poll_cq(&mut peer);
    }
}

/// Returns how often the last byte of a message with `opcode` has arrived before an earlier one.
fn early_last_bytes(settings: &str, opcode: WqeOpcode) -> u32 {
    const SEED: u64 = 1;
    const RAM_SIZE: usize = 1 << 20;
    // Unlike `Rig::roce`, `Rig::powered_on` does not record the NICs' log, which would grow large.
    let mut rig = Rig::powered_on(&format!("roce {settings}"), SEED, RAM_SIZE);
    for nic in NICS {
        rig.boot(nic);
        rig.start_port(nic);
    }
    let endpoints = rig.roce_pair(QpType::Rc, BUFFER_SIZE);
    let source_nic = if opcode == WqeOpcode::RdmaRead { 1 } else { 0 };
    let target = endpoints[1 - source_nic];
    let target_ram = rig.ram[target.nic].clone();
    let round = AtomicU32::new(0);
    thread::scope(|scope| {
        let poller =
            scope.spawn(|| count_early_last_bytes(&target_ram, target.buffer.addr.get(), &round));
        // The sender has its own thread, so that the poller is stopped even if the sender panics.
        let sender = scope.spawn(|| transfer_all(&mut rig, endpoints, opcode, source_nic, &round));
        let sender_result = sender.join();
        round.store(ROUNDS, SeqCst);
        sender_result.unwrap();
        poller.join().unwrap()
    })
}

#[test]
fn the_last_byte_of_a_message_is_written_last() {
    let mut failures = Vec::new();
    // The default is the direct link. `packets` makes the NICs exchange real frames instead, and
    // `check` is `ferry run --check`.
    for settings in ["", "packets", "check", "packets check"] {
        for opcode in [WqeOpcode::RdmaWrite, WqeOpcode::RdmaRead, WqeOpcode::Send] {
            let early_count = early_last_bytes(settings, opcode);
            if early_count > 0 {
                failures.push(format!("{opcode:?} {settings}: {early_count} times"));
            }
        }
    }
    assert!(
        failures.is_empty(),
        "the last byte came early: {failures:#?}"
    );
}
