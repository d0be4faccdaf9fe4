// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Waits for something that the guest's kernel is still setting up, such as a virtio port, an
//! Ethernet interface or an RDMA device's port.

use std::{
    io, thread,
    time::{Duration, Instant},
};

const TIMEOUT: Duration = Duration::from_secs(30);
const INTERVAL: Duration = Duration::from_millis(10);

/// Repeats `attempt` for as long as it fails with `transient_error`, up to a timeout.
pub(crate) fn retry_on<T>(
    transient_error: io::ErrorKind,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(error) if error.kind() == transient_error && start.elapsed() < TIMEOUT => {
                thread::sleep(INTERVAL);
            }
            result => return result,
        }
    }
}
