// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Waits for what a guest's kernel is still setting up.

use std::{
    io, thread,
    time::{Duration, Instant},
};

const RETRY_TIMEOUT: Duration = Duration::from_secs(30);

/// Repeats `attempt` for a while, for as long as its error is one that `passes`.
pub(crate) fn retry<T>(
    passes: io::ErrorKind,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(why) if why.kind() == passes && start.elapsed() < RETRY_TIMEOUT => {
                thread::sleep(Duration::from_millis(10))
            }
            result => return result,
        }
    }
}
