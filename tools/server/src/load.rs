// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Watches whether the host has a core for every runnable thread. The device server busy-polls for
//! long only while the host has enough cores.

use procfs::{FromRead, LoadAverage};
use std::{
    fs::File,
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

/// The least time between two samples, each of which takes a few microseconds.
const SAMPLE_INTERVAL: Duration = Duration::from_micros(500);
/// This many samples in a row must find a spare core before the host counts as having a core to
/// spare. A guest that has halted only for a moment will want its core back.
const REQUIRED_GOOD_SAMPLES: u32 = 4;
/// The one line of `/proc/loadavg` is shorter than this.
const LOADAVG_SIZE: usize = 128;

/// Returns the number of cores that this process may use.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Load {
    /// The host has more runnable threads than cores.
    Crowded,
    CoreToSpare,
}

/// The host's load, which starts as [`Load::Crowded`].
pub(super) struct HostLoad {
    /// `/proc/loadavg`, which stays open because it is read so often.
    loadavg: Option<File>,
    cores: usize,
    last_sample: Instant,
    /// How many samples in a row have found a core for each thread.
    good_samples: u32,
}

/// Returns the number of runnable threads, from the contents of `/proc/loadavg`. In a container
/// those are the threads of the whole machine, which errs towards less polling.
fn runnable_threads(loadavg: &[u8]) -> Option<usize> {
    let load = LoadAverage::from_read(loadavg).ok()?;
    Some(load.cur as usize)
}

impl HostLoad {
    pub(super) fn new() -> Self {
        Self {
            loadavg: File::open("/proc/loadavg").ok(),
            cores: cores(),
            last_sample: Instant::now(),
            good_samples: 0,
        }
    }

    /// Takes a sample if one is due, and returns the load if the sample has changed it.
    pub(super) fn poll_change(&mut self, now: Instant) -> Option<Load> {
        if now.saturating_duration_since(self.last_sample) < SAMPLE_INTERVAL {
            return None;
        }
        self.last_sample = now;
        let mut contents = [0; LOADAVG_SIZE];
        let length = self.loadavg.as_ref()?.read_at(&mut contents, 0).ok()?;
        self.add_sample(runnable_threads(&contents[..length])?)
    }

    fn load(&self) -> Load {
        if self.good_samples < REQUIRED_GOOD_SAMPLES {
            Load::Crowded
        } else {
            Load::CoreToSpare
        }
    }

    /// Records a sample, and returns the load if the sample has changed it.
    fn add_sample(&mut self, runnable_threads: usize) -> Option<Load> {
        let old_load = self.load();
        if runnable_threads > self.cores {
            self.good_samples = 0;
        } else if self.good_samples < REQUIRED_GOOD_SAMPLES {
            self.good_samples += 1;
        }
        (self.load() != old_load).then_some(self.load())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runnable_threads_are_the_number_before_the_slash() {
        assert_eq!(
            runnable_threads(b"0.52 10.58 0.59 13/1207 4242\n"),
            Some(13)
        );
        // This test's own thread is runnable.
        let contents = std::fs::read("/proc/loadavg").unwrap();
        assert!(runnable_threads(&contents).is_some_and(|threads| threads > 0));
    }

    #[test]
    fn a_host_is_crowded_at_once_and_has_a_spare_core_only_after_four_samples() {
        let mut load = HostLoad {
            cores: 2,
            ..HostLoad::new()
        };
        // Each sample is a number of runnable threads. The 3 exceeds the two cores, and so restarts
        // the count of good samples.
        for threads in [2, 2, 3, 1, 2, 2] {
            assert_eq!(load.add_sample(threads), None);
        }
        // This is the fourth good sample in a row, as `REQUIRED_GOOD_SAMPLES` demands.
        assert_eq!(load.add_sample(2), Some(Load::CoreToSpare));
        assert_eq!(load.add_sample(2), None);
        assert_eq!(load.add_sample(3), Some(Load::Crowded));
        assert_eq!(load.add_sample(3), None);
    }
}
