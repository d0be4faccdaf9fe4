// SPDX-License-Identifier: GPL-2.0

//! Merges what the guests print, without mixing their lines.

use super::Abort;
use crate::wire::Stream;
use std::io::ErrorKind;

/// A line that grows beyond this is written in pieces.
const LONGEST_LINE: usize = 16 << 20;

/// The unfinished line of each guest's two streams.
pub(super) struct Output(Vec<[Vec<u8>; 2]>);

fn write(stream: Stream, bytes: &[u8]) -> Result<(), Abort> {
    stream.write(bytes).map_err(|why| match why.kind() {
        ErrorKind::BrokenPipe => Abort::Signal(signal_hook::consts::SIGPIPE),
        _ => Abort::Host(anyhow::Error::new(why).context("cannot write the command's output")),
    })
}

impl Output {
    pub(super) fn new(guests: usize) -> Self {
        Self(vec![Default::default(); guests])
    }

    pub(super) fn add(&mut self, rank: usize, stream: Stream, bytes: &[u8]) -> Result<(), Abort> {
        let alone = self.0.len() == 1;
        let Some(held) = self.0.get_mut(rank).map(|streams| &mut streams[stream as usize]) else {
            return Ok(());
        };
        let unfinished = match alone || held.len() > LONGEST_LINE {
            true => 0,
            false => bytes
                .iter()
                .rev()
                .position(|&byte| byte == b'\n')
                .unwrap_or(held.len() + bytes.len()),
        };
        held.extend(bytes);
        let ready = held.len() - unfinished;
        write(stream, &held[..ready])?;
        held.drain(..ready);
        Ok(())
    }

    /// Writes the lines that never ended.
    pub(super) fn finish(&mut self) -> Result<(), Abort> {
        self.0
            .drain(..)
            .try_for_each(|[out, err]| write(Stream::Out, &out).and(write(Stream::Err, &err)))
    }
}
