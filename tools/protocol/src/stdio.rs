// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Standard streams and output files, however the caller has set them up.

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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stream {
    Out,
    Err,
}

/// Repeats `attempt` until it neither is interrupted nor would block.
fn blocking<T>(
    fd: BorrowedFd<'_>,
    ready: PollFlags,
    mut attempt: impl FnMut() -> rustix::io::Result<T>,
) -> io::Result<T> {
    loop {
        match attempt() {
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&fd, ready)], None)),
            Err(Errno::INTR) => {}
            result => return Ok(result?),
        }
    }
}

/// Waits for room, even if another process has made the descriptor non-blocking.
pub struct Blocking<F>(F);

impl<F: AsFd> Write for Blocking<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        blocking(self.0.as_fd(), PollFlags::OUT, || {
            rustix::io::write(&self.0, bytes)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream {
    /// Writes to this process's stream of the same name.
    pub fn write(self, bytes: &[u8]) -> io::Result<()> {
        Blocking(if self == Self::Out {
            stdout()
        } else {
            stderr()
        })
        .write_all(bytes)
    }
}

/// Reads from standard input. An input that cannot be read has ended.
pub fn read(buffer: &mut [u8]) -> usize {
    blocking(stdin(), PollFlags::IN, || {
        rustix::io::read(stdin(), &mut *buffer)
    })
    .unwrap_or(0)
}

/// Opens a file to write anew. One that is a standard stream is shared with that, since opening it
/// again would have the two overwrite each other.
pub fn create(path: &Path) -> io::Result<Blocking<File>> {
    let wanted = identity(rustix::fs::stat(path));
    let is_it = |fd: &BorrowedFd<'_>| wanted.is_some() && identity(fstat(fd)) == wanted;
    Ok(Blocking(
        match [stdout(), stderr()].into_iter().find(is_it) {
            Some(stream) => stream.try_clone_to_owned()?.into(),
            None => File::create(path)?,
        },
    ))
}

/// Whether standard output and standard error lead to the same file.
pub fn is_one_file() -> bool {
    identity(fstat(stdout())) == identity(fstat(stderr()))
}

fn identity(found: rustix::io::Result<Stat>) -> Option<(u64, u64)> {
    found.ok().map(|its| (its.st_dev, its.st_ino))
}
