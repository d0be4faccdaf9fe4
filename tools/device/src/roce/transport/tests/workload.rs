// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The WRs that the transport's tests post, and what each should do to the responder's memory.

use crate::roce::transport::message::{ATOMIC_SIZE, AtomicMasks, Message};
use fastrand::Rng;
use ferry_abi::roce::io::{RdmaSegment, WqeOpcode};

/// The size of the responder's memory.
pub(super) const MEMORY_SIZE: usize = 8192;
/// The number of WRs that [`random_wrs`] returns.
pub(super) const RANDOM_WRS: usize = 40;

/// A message with its local buffer. The message's `imm_data` identifies the WR.
pub(super) struct Wr {
    pub(super) message: Message,
    /// The bytes that the WR sends, or that it has received.
    pub(super) data: Vec<u8>,
}

impl Wr {
    /// Returns a WR at a random aligned address, with random bytes if it sends any. `length`
    /// applies only to the opcodes whose length is not fixed.
    pub(super) fn new(id: u32, opcode: WqeOpcode, length: u32, rng: &mut Rng) -> Self {
        let length = match opcode {
            WqeOpcode::FetchAdd => ATOMIC_SIZE,
            WqeOpcode::Flush => 0,
            _ => length,
        };
        // The address is a multiple of 8, as an atomic operation needs.
        let last_word = (MEMORY_SIZE as u64 - u64::from(length)) / 8;
        let remote = RdmaSegment {
            remote_addr: rng.u64(..=last_word) * 8,
            // Each fetch-and-add adds a different amount, and none adds 0.
            operand: 1 + u64::from(id),
            ..Default::default()
        };
        let mut data = vec![0; length as usize];
        if opcode.sends_data() {
            data.fill_with(|| rng.u8(..));
        }
        let message = Message {
            opcode,
            length,
            flags: 0,
            imm_data: id,
            remote,
            masks: AtomicMasks::default(),
        };
        Self { message, data }
    }
}

/// Returns WRs with random `opcodes`, and with lengths around the multiples of an MTU of 256.
pub(super) fn random_wrs(rng: &mut Rng, opcodes: &[WqeOpcode]) -> Vec<Wr> {
    let lengths = [0, 1, 255, 256, 257, 512, 1000, 3000, 8192];
    let mut wrs = Vec::new();
    for id in 0..RANDOM_WRS as u32 {
        let opcode = *rng.choice(opcodes).unwrap();
        let length = rng.choice(lengths).unwrap();
        wrs.push(Wr::new(id, opcode, length, rng));
    }
    wrs
}

/// Returns `count` WRs with the same opcode, length, address and payload. They are the same because
/// each is made from the same, arbitrary, seed.
pub(super) fn identical_wrs(opcode: WqeOpcode, length: u32, count: u32) -> Vec<Wr> {
    (0..count)
        .map(|id| Wr::new(id, opcode, length, &mut Rng::with_seed(1)))
        .collect()
}

/// Executes a whole message on `memory`. Returns what the WR's local buffer holds afterwards.
pub(super) fn execute(message: &Message, payload: &[u8], memory: &mut [u8]) -> Vec<u8> {
    let start = message.remote.remote_addr as usize;
    let target = &mut memory[start..][..message.length as usize];
    let original = target.to_vec();
    match message.opcode {
        WqeOpcode::RdmaWrite => target.copy_from_slice(payload),
        WqeOpcode::FetchAdd => {
            let word = u64::from_le_bytes(original[..].try_into().unwrap());
            let sum = word.wrapping_add(message.remote.operand);
            target.copy_from_slice(&sum.to_le_bytes());
        }
        _ => {}
    }
    if message.opcode.sends_data() {
        payload.to_vec()
    } else {
        original
    }
}
