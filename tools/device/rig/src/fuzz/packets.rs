// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Frames that are forged from those that have been on the wire.

use super::Guest;
use crate::wire::{self, BTH};

const KEPT: usize = 16;
/// The longest of a transport's headers.
const HEADERS: usize = 48;

impl Guest<'_> {
    pub(super) fn overhear(&mut self) {
        self.overheard.extend(self.rig.frames());
        self.overheard
            .drain(..self.overheard.len().saturating_sub(KEPT));
    }

    pub(super) fn forge(&mut self) {
        let input = &mut self.input;
        let mut frame = match self.overheard.len() {
            0 => wire::frame(0, 1, &input.array::<HEADERS>()),
            count => self.overheard[input.below(count)].clone(),
        };
        frame.resize(frame.len().max(BTH + 16), 0);
        // Most often the next PSN, which gets past the check for duplicates.
        frame[BTH + 11] = frame[BTH + 11].wrapping_add(input.pick(&[1, 1, 1, 0, 2, 200]));
        for _ in 0..input.below(3) {
            match input.below(6) {
                0 => frame[BTH] = (frame[BTH] & 0xe0) | (input.byte() & 0x1f),
                1 => frame[BTH + input.below(12)] = input.byte(),
                2 => frame.resize(
                    BTH + 16 + 4 * input.pick(&[0, 1, 2, 4, 5, 7, 256, 260, 1024, 2300]),
                    0,
                ),
                3 => frame[input.below(BTH)] = input.byte(),
                _ => {
                    let end = frame.len().min(BTH + HEADERS);
                    let field = frame[BTH + 12..end].iter_mut().skip(4 * input.below(8));
                    let number = input.number().to_be_bytes();
                    field
                        .zip(&number[input.pick(&[0, 4])..])
                        .for_each(|(byte, new)| *byte = *new);
                }
            }
        }
        if input.below(16) == 15 {
            frame.truncate(input.byte().into());
        }
        if input.below(16) < 15 {
            wire::seal(&mut frame);
        }
        let answers = self.rig.arrive(&frame);
        self.overheard.extend(answers);
    }
}
