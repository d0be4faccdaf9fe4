// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a guest's CPU sees while the RoCE device is placing a message.

use ferry_abi::roce::{admin::QpType, io::WqeOpcode};
use ferry_rig::{Ram, Rig, part, roce::request};
use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst, fence},
    thread,
};

const ROUNDS: u32 = 6000;
/// By value and by reference, and in one packet and in several.
const LENGTHS: [u32; 6] = [200, 600, 1000, 1500, 3000, 9000];
const SIZE: u32 = 16 << 10;

/// A round's message. Each of its bytes differs from what the round before has left there.
struct Message {
    offset: u64,
    length: u32,
    byte: u8,
}

impl Message {
    fn of(round: u32) -> Self {
        Self {
            offset: (round % 61).into(),
            length: LENGTHS[round as usize % LENGTHS.len()],
            byte: (round % 255 + 1) as u8,
        }
    }
}

/// Polls each round's last byte, and counts the times that it was there before an earlier one.
fn count_early(ram: &Ram, buffer: u64, round: &AtomicU32) -> u32 {
    let mut early = 0;
    while let current @ ..ROUNDS = round.load(SeqCst) {
        let Message {
            offset,
            length,
            byte,
        } = Message::of(current);
        let last = u64::from(length) - 1;
        let has_come = |at: u64| ram.byte(buffer + offset + at) == byte;
        if has_come(last) {
            let is_whole = [0, last / 2, last - 70].into_iter().all(has_come);
            fence(SeqCst);
            early += u32::from(!is_whole && round.load(SeqCst) == current);
        }
    }
    early
}

fn early_last_bytes(settings: &str, operation: WqeOpcode) -> u32 {
    let mut rig = Rig::cold(&format!("roce {settings}"), 1, 1 << 20);
    for nic in 0..2 {
        rig.boot(nic);
        rig.start_port(nic);
    }
    let [mut one, mut other] = rig.roce_pair(QpType::Rc, SIZE);
    let (source, target) = if operation == WqeOpcode::RdmaRead {
        (other, one)
    } else {
        (one, other)
    };
    let ram = rig.ram[target.nic].clone();
    let round = AtomicU32::new(0);
    thread::scope(|scope| {
        let poller = scope.spawn(|| count_early(&ram, target.buffer.addr.get(), &round));
        let sender = scope.spawn(|| {
            for current in 0..ROUNDS {
                let Message {
                    offset,
                    length,
                    byte,
                } = Message::of(current);
                let [near, far] = [one, other].map(|end| part(end.buffer, offset, length));
                let data = vec![byte; length as usize];
                rig.ram[source.nic].write(source.buffer.addr.get() + offset, &data);
                round.store(current, SeqCst);
                if operation == WqeOpcode::Send {
                    rig.roce_receive(&mut other, &[far]);
                }
                rig.roce_send(&mut one, request(operation, far), &[near]);
                assert_eq!(rig.statuses(&mut one, 100_000), [0]);
                rig.roce_poll(&mut other);
            }
        });
        let sent = sender.join();
        round.store(ROUNDS, SeqCst);
        sent.unwrap();
        poller.join().unwrap()
    })
}

#[test]
fn the_last_byte_of_a_message_lands_last() {
    let mut failures = Vec::new();
    for settings in ["", "packets", "check", "packets check"] {
        for operation in [WqeOpcode::RdmaWrite, WqeOpcode::RdmaRead, WqeOpcode::Send] {
            match early_last_bytes(settings, operation) {
                0 => {}
                early => failures.push(format!("{operation:?} {settings}: {early} times")),
            }
        }
    }
    assert!(
        failures.is_empty(),
        "the last byte came early: {failures:#?}"
    );
}
