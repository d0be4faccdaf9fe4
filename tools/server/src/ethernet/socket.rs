// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A guest's port: the socket of QEMU's `stream` network backend.

use super::LONGEST_FRAME;
use ferry_device::Interface;
use parking_lot::{Condvar, Mutex};
use std::{
    io::{self, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

/// Frames that may wait for a guest. More are dropped, as a switch would.
const QUEUE: usize = 4096;
/// With more than these, senders that can wait do.
const CONGESTION: usize = 256;
/// A guest that takes nothing for so long holds up no one any more.
const WATCHDOG: Duration = Duration::from_secs(1);
/// QEMU sends each frame after its length.
const HEADER: usize = 4;

/// What is on its way to the guest.
#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    /// Those in `bytes`, and those that are being written.
    frames: usize,
    writing_since: Option<Instant>,
    stream: Option<Arc<UnixStream>>,
}

#[derive(Clone, Default)]
struct Outgoing(Arc<(Mutex<Queue>, Condvar)>);

impl Interface for Outgoing {
    fn deliver(&self, frame: &[u8]) {
        let (mut queue, filled) = (self.0.0.lock(), &self.0.1);
        if queue.frames < QUEUE && queue.stream.is_some() {
            queue.bytes.extend((frame.len() as u32).to_be_bytes());
            queue.bytes.extend(frame);
            queue.frames += 1;
            filled.notify_one();
        }
    }

    fn is_congested(&self) -> bool {
        let queue = self.0.0.lock();
        queue.frames > CONGESTION
            && queue
                .writing_since
                .is_none_or(|since| since.elapsed() < WATCHDOG)
    }
}

impl Outgoing {
    fn drain(&self) {
        let ((queue, filled), mut bytes) = (&*self.0, Vec::new());
        loop {
            let mut waiting = queue.lock();
            filled.wait_while(&mut waiting, |it| it.frames == 0);
            std::mem::swap(&mut bytes, &mut waiting.bytes);
            waiting.writing_since = Some(Instant::now());
            let (frames, stream) = (waiting.frames, waiting.stream.clone());
            drop(waiting);
            // The reader learns of a guest's end too.
            let _ = stream.as_deref().map(|mut stream| stream.write_all(&bytes));
            bytes.clear();
            let mut waiting = queue.lock();
            (waiting.frames, waiting.writing_since) = (waiting.frames - frames, None);
        }
    }
}

pub(super) struct Socket {
    listener: UnixListener,
    outgoing: Outgoing,
}

/// The whole frames at the start of `bytes`, and what is left.
fn split(mut bytes: &[u8]) -> (Vec<&[u8]>, &[u8]) {
    let frames = std::iter::from_fn(|| {
        let (header, rest) = bytes.split_first_chunk::<HEADER>()?;
        let frame;
        (frame, bytes) = rest.split_at_checked(u32::from_be_bytes(*header) as usize)?;
        Some(frame)
    });
    (frames.collect(), bytes)
}

/// Ends with the stream, or at a frame that is longer than QEMU makes them.
fn read_frames(mut stream: &UnixStream, forward: impl Fn(&[&[u8]])) {
    let (mut buffer, mut filled) = (vec![0; HEADER + LONGEST_FRAME], 0);
    while let Ok(length @ 1..) = stream.read(&mut buffer[filled..]) {
        let end = filled + length;
        let (frames, rest) = split(&buffer[..end]);
        forward(&frames);
        filled = rest.len();
        buffer.copy_within(end - filled..end, 0);
    }
}

impl Socket {
    pub(super) fn bind(path: &Path) -> io::Result<Self> {
        Ok(Self {
            listener: UnixListener::bind(path)?,
            outgoing: Outgoing::default(),
        })
    }

    pub(super) fn interface(&self) -> Box<dyn Interface> {
        Box::new(self.outgoing.clone())
    }

    pub(super) fn serve(self, forward: impl Fn(&[&[u8]]) + Send + 'static) {
        let outgoing = self.outgoing.clone();
        thread::spawn(move || outgoing.drain());
        thread::spawn(move || {
            let queue = &self.outgoing.0.0;
            // A guest that is booted again connects again.
            for stream in self.listener.incoming().map_while(Result::ok).map(Arc::new) {
                queue.lock().stream = Some(stream.clone());
                read_frames(&stream, &forward);
                queue.lock().stream = None;
            }
        });
    }
}
