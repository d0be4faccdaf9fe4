// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Forges RoCE frames for the fuzzer, by changing frames that have recently been on the emulated
//! Ethernet.
//!
//! A `Guest` is the fuzzer's hostile guest. It holds the input and the *rig*, a test bench with two
//! emulated NICs. `input` is the fuzzer's input, read as a series of choices: `below(n)` gives a
//! number below `n`, `one_in(n)` is true once in `n` times, and `pick` takes one of a list, in
//! which a repeated entry is more likely.

use super::{
    guest::Guest,
    input::{Input, overwrite},
};
use crate::{
    Rig,
    wire::{self, BTH, BTH_SIZE, ICRC_SIZE},
};

const MAX_RECENT_FRAMES: usize = 16;
/// The size of a BTH and the extended headers that the forger changes.
const MAX_HEADERS_SIZE: usize = 48;
/// The size of a frame that has only a BTH.
const MIN_FRAME_SIZE: usize = BTH + BTH_SIZE + ICRC_SIZE;
/// The offset in a frame of the PSN's lowest byte.
const PSN_LOW_BYTE: usize = BTH + BTH_SIZE - 1;
/// The bits of the BTH's opcode that give the transport service.
const OPCODE_SERVICE_BITS: u8 = 0xe0;

/// Keeps copies of recent frames, from which it makes forged ones.
#[derive(Default)]
pub(super) struct Forger {
    recent_frames: Vec<Vec<u8>>,
}

impl Forger {
    /// Remembers the newest frames that have been on the Ethernet.
    pub(super) fn capture(&mut self, rig: &Rig) {
        self.recent_frames.extend(rig.take_frames());
        let excess = self.recent_frames.len().saturating_sub(MAX_RECENT_FRAMES);
        self.recent_frames.drain(..excess);
    }

    /// Delivers a forged frame as if from another machine. Most forged frames have valid lengths
    /// and a valid CRC.
    pub(super) fn send_forged_frame(&mut self, guest: &mut Guest<'_>) {
        let input = &mut guest.input;
        let mut frame = match self.recent_frames.len() {
            // With no frame to start from, send random headers from NIC 0's address to NIC 1.
            0 => wire::build_frame(0, 1, &input.bytes::<MAX_HEADERS_SIZE>()),
            count => self.recent_frames[input.below(count)].clone(),
        };
        frame.resize(frame.len().max(MIN_FRAME_SIZE), 0);
        // Most often the next PSN, which is not taken for a duplicate.
        let psn_step = input.pick(&[1, 1, 1, 0, 2, 200]);
        frame[PSN_LOW_BYTE] = frame[PSN_LOW_BYTE].wrapping_add(psn_step);
        let changes = input.below(3);
        for _ in 0..changes {
            change_frame(input, &mut frame);
        }
        let is_truncated = input.one_in(16);
        if is_truncated {
            frame.truncate(input.byte().into());
        }
        let keeps_wrong_icrc = input.one_in(16);
        if !keeps_wrong_icrc {
            wire::fix_lengths_and_icrc(&mut frame);
        }
        self.recent_frames
            .extend(guest.rig.receive_from_uplink(&frame));
    }
}

fn change_frame(input: &mut Input<'_>, frame: &mut Vec<u8>) {
    match input.below(6) {
        // Another operation of the same service.
        0 => {
            frame[BTH] = (frame[BTH] & OPCODE_SERVICE_BITS) | (input.byte() & !OPCODE_SERVICE_BITS)
        }
        // Any byte of the BTH.
        1 => {
            let byte = input.byte();
            frame[BTH + input.below(BTH_SIZE)] = byte;
        }
        // The number of 32-bit words behind the BTH: the sizes of extended headers, of payloads of
        // one MTU, and more.
        2 => {
            let words = input.pick(&[0, 1, 2, 4, 5, 7, 256, 260, 1024, 2300]);
            frame.resize(MIN_FRAME_SIZE + 4 * words, 0);
        }
        // Any byte of the Ethernet, IP and UDP headers.
        3 => {
            let byte = input.byte();
            frame[input.below(BTH)] = byte;
        }
        // A field of 64 or 32 bits in the extended headers.
        _ => {
            let headers_end = frame.len().min(BTH + MAX_HEADERS_SIZE);
            let offset = (BTH + BTH_SIZE + 4 * input.below(8)).min(headers_end);
            let number = input.number().to_be_bytes();
            let skipped_bytes = input.pick(&[0, 4]);
            overwrite(&mut frame[offset..headers_end], &number[skipped_bytes..]);
        }
    }
}
