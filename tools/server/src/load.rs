// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Whether the host has a core for each thread that wants one.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

/// Asking takes a few microseconds.
const INTERVAL: Duration = Duration::from_micros(500);
/// A guest that has only halted for a moment must not be taken for gone.
const FREE_LOOKS: u32 = 4;

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The threads that could run at this moment, from the text of `/proc/loadavg`.
fn runnable(text: &str) -> Option<usize> {
    text.split([' ', '/']).nth(3)?.parse().ok()
}

/// At first the host counts as crowded.
pub(super) struct HostLoad {
    file: Option<File>,
    cores: usize,
    asked: Instant,
    /// The looks in a row that found a core for each thread.
    free: u32,
}

impl HostLoad {
    pub(super) fn new() -> Self {
        Self {
            file: File::open("/proc/loadavg").ok(),
            cores: cores(),
            asked: Instant::now(),
            free: 0,
        }
    }

    /// Whether the host is crowded, if that has changed. In a container the threads are those of the
    /// whole machine, which errs towards sleeping.
    pub(super) fn change(&mut self, now: Instant) -> Option<bool> {
        if now.saturating_duration_since(self.asked) < INTERVAL {
            return None;
        }
        self.asked = now;
        let mut bytes = [0; 128];
        let length = self.file.as_ref()?.read_at(&mut bytes, 0).ok()?;
        self.note(runnable(&String::from_utf8_lossy(&bytes[..length]))?)
    }

    fn note(&mut self, threads: usize) -> Option<bool> {
        let was_crowded = self.free < FREE_LOOKS;
        self.free = if threads > self.cores {
            0
        } else {
            FREE_LOOKS.min(self.free + 1)
        };
        Some(self.free < FREE_LOOKS).filter(|&is_crowded| is_crowded != was_crowded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_is_that_before_the_slash() {
        assert_eq!(runnable("0.52 10.58 0.59 13/1207 4242\n"), Some(13));
        let own = runnable(&std::fs::read_to_string("/proc/loadavg").unwrap());
        assert!(own.is_some_and(|threads| threads > 0));
    }

    #[test]
    fn a_host_is_crowded_at_once_and_free_only_after_a_while() {
        let mut load = HostLoad {
            cores: 2,
            ..HostLoad::new()
        };
        let changes = [2, 2, 3, 1, 2, 2, 2, 2, 3, 3].map(|threads| load.note(threads));
        let expected = [
            None,
            None,
            None,
            None,
            None,
            None,
            Some(false),
            None,
            Some(true),
            None,
        ];
        assert_eq!(changes, expected);
    }
}
