// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Unbuffered access to the standard streams and to output files.
//!
//! Unlike `std::io::stdout`, these functions also work on a descriptor that another process has
//! made non-blocking, as some CI runners do.

use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{Stat, fstat},
    io::Errno,
    stdio::{stderr, stdin, stdout},
};
use serde::{Deserialize, Serialize};
use std::{
    fs::File,
    io::{self, Write},
    os::fd::{AsFd, BorrowedFd},
    path::Path,
};

/// Standard output or standard error.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stream {
    Out,
    Err,
}

impl Stream {
    /// Writes all of `bytes` to this process's standard output or standard error.
    pub fn write(self, bytes: &[u8]) -> io::Result<()> {
        let fd = match self {
            Self::Out => stdout(),
            Self::Err => stderr(),
        };
        Blocking(fd).write_all(bytes)
    }
}

/// Repeats `operation` until it gives neither `EINTR` nor `EAGAIN`. After `EAGAIN` it first waits
/// for `events` on `fd`.
fn retry_until_ready<T>(
    fd: BorrowedFd<'_>,
    events: PollFlags,
    mut operation: impl FnMut() -> rustix::io::Result<T>,
) -> io::Result<T> {
    loop {
        match operation() {
            Err(Errno::AGAIN) => {
                let _ = poll(&mut [PollFd::new(&fd, events)], None);
            }
            Err(Errno::INTR) => {}
            result => return Ok(result?),
        }
    }
}

/// A writer that blocks until there is room, even if its descriptor is non-blocking.
pub struct Blocking<F>(F);

impl<F: AsFd> Write for Blocking<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let fd = self.0.as_fd();
        retry_until_ready(fd, PollFlags::OUT, || rustix::io::write(fd, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads from standard input, and returns the number of bytes read. An error counts as the end of
/// file.
pub fn read(buffer: &mut [u8]) -> usize {
    let read_once = || rustix::io::read(stdin(), &mut *buffer);
    retry_until_ready(stdin(), PollFlags::IN, read_once).unwrap_or(0)
}

/// Creates or truncates an output file.
///
/// If `path` is the file behind standard output or standard error, the result shares that stream's
/// descriptor. A second descriptor would have its own offset, and the two would overwrite each
/// other.
pub fn create(path: &Path) -> io::Result<Blocking<File>> {
    if let Ok(target) = rustix::fs::stat(path) {
        for stream in [stdout(), stderr()] {
            if fstat(stream).is_ok_and(|stat| is_same_file(&stat, &target)) {
                return Ok(Blocking(stream.try_clone_to_owned()?.into()));
            }
        }
    }
    Ok(Blocking(File::create(path)?))
}

/// Returns whether standard output and standard error are the same file, as after `2>&1`.
pub fn stderr_is_stdout() -> bool {
    match (fstat(stdout()), fstat(stderr())) {
        (Ok(stdout), Ok(stderr)) => is_same_file(&stdout, &stderr),
        _ => false,
    }
}

fn is_same_file(first: &Stat, second: &Stat) -> bool {
    first.st_dev == second.st_dev && first.st_ino == second.st_ino
}
