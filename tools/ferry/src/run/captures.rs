// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Keeps the end of each command's output for `--report`, in bounded memory.
//!
//! A *round* is one execution of the user's command in all guests; `--repeat` asks for several.

use ferry_protocol::stdio::Stream;
use std::collections::BTreeMap;

/// How much of the end of each stream is kept.
const KEPT_BYTES: usize = 64 << 10;
/// Output is kept for the last round, and for this many rounds that have failed.
const KEPT_FAILED_ROUNDS: usize = 20;

/// The end of one stream.
#[derive(Clone, Default)]
struct Tail {
    /// Up to twice [`KEPT_BYTES`], so that bytes are moved only now and then.
    bytes: Vec<u8>,
    /// The length of the whole stream.
    total_len: u64,
}

impl Tail {
    fn kept(&self) -> &[u8] {
        &self.bytes[self.bytes.len().saturating_sub(KEPT_BYTES)..]
    }

    fn append(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        self.total_len += bytes.len() as u64;
        if self.bytes.len() > 2 * KEPT_BYTES {
            self.bytes = self.kept().into();
        }
    }

    fn text(&self) -> String {
        let text = String::from_utf8_lossy(self.kept());
        match self.total_len - self.kept().len() as u64 {
            0 => text.into(),
            missing => format!("[{missing} earlier bytes are left out]\n{text}"),
        }
    }
}

/// The ends of one command's two streams.
#[derive(Clone, Default)]
pub(super) struct Capture {
    stdout: Tail,
    stderr: Tail,
}

impl Capture {
    pub(super) fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub(super) fn stderr(&self) -> String {
        self.stderr.text()
    }
}

/// The output of a run's commands.
#[derive(Default)]
pub(super) struct Captures {
    /// For each round that is kept, by its number: one capture for each guest.
    rounds: BTreeMap<usize, Vec<Capture>>,
    current_round_failed: bool,
}

impl Captures {
    /// Starts to capture a new round, and discards the previous round unless it is among the first
    /// `KEPT_FAILED_ROUNDS` that have failed.
    pub(super) fn begin_round(&mut self, round: usize, guest_count: usize) {
        if !self.current_round_failed || self.rounds.len() > KEPT_FAILED_ROUNDS {
            self.rounds.pop_last();
        }
        self.current_round_failed = false;
        self.rounds
            .insert(round, vec![Capture::default(); guest_count]);
    }

    pub(super) fn mark_round_failed(&mut self) {
        self.current_round_failed = true;
    }

    /// Adds output of the guest at index `guest` to the current round. Does nothing if no round has
    /// begun, as without `--report`.
    pub(super) fn add(&mut self, guest: usize, stream: Stream, bytes: &[u8]) {
        let Some(captures) = self.rounds.values_mut().next_back() else {
            return;
        };
        match stream {
            Stream::Out => captures[guest].stdout.append(bytes),
            Stream::Err => captures[guest].stderr.append(bytes),
        }
    }

    /// Returns a guest's output in a round, unless that round has been discarded.
    pub(super) fn get(&self, round: usize, guest: usize) -> Option<&Capture> {
        Some(&self.rounds.get(&round)?[guest])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ends_of_the_first_failed_rounds_and_of_the_last_round_are_kept() {
        let mut captures = Captures::default();
        // There is one guest, with index 0. Every odd round fails, which is more failures than are
        // kept, and every round prints more than is kept.
        for round in 0..100 {
            captures.begin_round(round, 1);
            for _ in 0..3 {
                captures.add(0, Stream::Out, &[b'a'; KEPT_BYTES]);
            }
            captures.add(0, Stream::Out, b"end\xff");
            if round % 2 == 1 {
                captures.mark_round_failed();
            }
        }
        let first_failed_rounds = (1..2 * KEPT_FAILED_ROUNDS).step_by(2);
        let expected_rounds = first_failed_rounds.chain([99]);
        assert!(captures.rounds.keys().copied().eq(expected_rounds));

        let capture = captures.get(1, 0).expect("round 1 is lost");
        // Of the 3 * KEPT_BYTES + 4 bytes written, 2 * KEPT_BYTES + 4 = 131076 are left out.
        assert!(capture.stdout().starts_with("[131076 earlier bytes"));
        // The last byte, 0xff, is not UTF-8, and becomes the replacement character.
        assert!(capture.stdout().ends_with("aend\u{fffd}"));
        assert_eq!(capture.stderr(), "");
    }
}
