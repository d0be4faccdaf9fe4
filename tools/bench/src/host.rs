// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The measurements that are timed on the host: `memcpy`, and starting guests.
//!
//! A *figure* is a quantity that is measured, such as a latency.

use crate::{
    guests,
    samples::{RUNS, Recorder},
};
use anyhow::{Result, ensure};
use std::{hint::black_box, thread, time::Instant};

/// How many guests [`start_many_guests`] starts at once.
pub(crate) const MANY_GUESTS: usize = 16;
/// Starting `MANY_GUESTS` takes long, so that measurement takes fewer samples than the others.
const START_RUNS: usize = 3;

const MIB: usize = 1 << 20;
/// How many buffers of 1 MiB it takes to exceed the CPU's cache. `bench.sh` uses as many QPs.
const BUFFERS_BEYOND_CACHE: usize = 128;
/// Each copy is of 1 MiB. The number is arbitrary, and a multiple of `BUFFERS_BEYOND_CACHE`.
const COPIES_PER_SAMPLE: usize = 6400;

/// Returns the number of the host's cores that this process may use.
pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Records as `figure` the MiB/s at which one thread copies `buffers` buffers of 1 MiB in turn.
fn copy_buffers(figure: &str, buffers: usize, recorder: &mut Recorder<'_>) {
    // The bytes are not zero, so that the pages are really allocated before the clock starts.
    let source = vec![1u8; buffers * MIB];
    let mut destination = vec![2u8; buffers * MIB];
    for _ in 0..RUNS {
        let start = Instant::now();
        for copy in 0..COPIES_PER_SAMPLE {
            let offset = (copy % buffers) * MIB;
            let range = offset..offset + MIB;
            black_box(&mut destination[range.clone()]).copy_from_slice(black_box(&source[range]));
        }
        let seconds = start.elapsed().as_secs_f64();
        recorder.record(figure, COPIES_PER_SAMPLE as f64 / seconds);
    }
}

/// Measures the bandwidth of `memcpy`, which is the limit for the device's copying of the 1 MiB
/// messages that perftest posts.
pub(crate) fn memcpy(recorder: &mut Recorder<'_>) -> Result<()> {
    copy_buffers("bandwidth", 1, recorder);
    copy_buffers("bandwidth/far", BUFFERS_BEYOND_CACHE, recorder);
    Ok(())
}

/// Returns the seconds of a whole run of `guest_count` guests that do nothing.
fn time_empty_run(guest_count: usize) -> Result<f64> {
    let start = Instant::now();
    // With the argument `nothing`, the guests' script exits at once.
    let status = guests::command(&format!("--guests {guest_count}"), "nothing").status()?;
    ensure!(status.success(), "the guests ended with {status}");
    Ok(start.elapsed().as_secs_f64())
}

/// Measures a run of many guests, as the figure `many`. The figure `fair` is how long they would
/// take if each core ran its part of the guests one after the other.
pub(crate) fn start_many_guests(recorder: &mut Recorder<'_>) -> Result<()> {
    let guests_per_core = MANY_GUESTS.div_ceil(cores());
    for _ in 0..START_RUNS {
        recorder.record("fair", time_empty_run(1)? * guests_per_core as f64);
        recorder.record("many", time_empty_run(MANY_GUESTS)?);
    }
    Ok(())
}
