// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A guest's port of the switch: the Unix socket of QEMU's `stream` network backend. In both
//! directions, each frame follows its length, as a big-endian 32-bit number.

use super::MAX_FRAME_SIZE;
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

/// The most frames that wait for a guest. Further ones are dropped, as a real switch would do.
const MAX_QUEUED_FRAMES: usize = 4096;
/// With more frames than this waiting, the port is congested, and RoCE senders pause.
const CONGESTION_THRESHOLD: usize = 256;
/// A guest that leaves a write blocked for this long no longer makes senders pause, so that a stuck
/// guest cannot stall the others.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
const LENGTH_PREFIX_SIZE: usize = size_of::<u32>();

/// The frames on their way to a guest.
#[derive(Default)]
struct Queue {
    /// The frames that the writer thread has not taken yet, each with its length prefix.
    bytes: Vec<u8>,
    /// The number of frames in `bytes`, plus those that are being written.
    frame_count: usize,
    /// When the write in progress began, or `None` if there is none.
    writing_since: Option<Instant>,
    /// `None` while no QEMU is connected.
    stream: Option<Arc<UnixStream>>,
}

/// The direction towards the guest. A thread of its own writes the frames, so that a guest that
/// does not read blocks no sender.
#[derive(Default)]
struct Egress {
    queue: Mutex<Queue>,
    frame_queued: Condvar,
}

impl Egress {
    /// The main loop of the writer thread.
    fn write_frames(&self) {
        let mut bytes = Vec::new();
        loop {
            let mut queue = self.queue.lock();
            self.frame_queued
                .wait_while(&mut queue, |queue| queue.frame_count == 0);
            std::mem::swap(&mut bytes, &mut queue.bytes);
            queue.writing_since = Some(Instant::now());
            let frame_count = queue.frame_count;
            let stream = queue.stream.clone();
            drop(queue);

            if let Some(mut stream) = stream.as_deref() {
                // If the guest is gone, the reader thread notices too, so the error is ignored.
                let _ = stream.write_all(&bytes);
            }
            bytes.clear();

            let mut queue = self.queue.lock();
            queue.frame_count -= frame_count;
            queue.writing_since = None;
        }
    }
}

/// The switch's handle on a guest's port, through which it sends frames to the guest.
struct GuestInterface(Arc<Egress>);

impl Interface for GuestInterface {
    fn deliver(&self, frame: &[u8]) {
        let mut queue = self.0.queue.lock();
        if queue.frame_count >= MAX_QUEUED_FRAMES || queue.stream.is_none() {
            return;
        }
        queue.bytes.extend((frame.len() as u32).to_be_bytes());
        queue.bytes.extend(frame);
        queue.frame_count += 1;
        self.0.frame_queued.notify_one();
    }

    fn is_congested(&self) -> bool {
        let queue = self.0.queue.lock();
        queue.frame_count > CONGESTION_THRESHOLD
            && queue
                .writing_since
                .is_none_or(|since| since.elapsed() < STALL_TIMEOUT)
    }
}

/// Splits the first frame off `bytes`, and returns it with the bytes after it. Returns `None` if
/// the frame is not complete.
fn split_frame(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (prefix, after_prefix) = bytes.split_first_chunk::<LENGTH_PREFIX_SIZE>()?;
    after_prefix.split_at_checked(u32::from_be_bytes(*prefix) as usize)
}

/// Passes the frames from `stream` to `forward`, as many at a time as have arrived. Returns when
/// the stream ends, or at a frame that is too long to come from QEMU.
fn read_frames(mut stream: &UnixStream, forward: impl Fn(&[&[u8]])) {
    let mut buffer = vec![0; LENGTH_PREFIX_SIZE + MAX_FRAME_SIZE];
    let mut filled = 0;
    while let Ok(length @ 1..) = stream.read(&mut buffer[filled..]) {
        let end = filled + length;
        let mut unparsed = &buffer[..end];
        let mut frames = Vec::new();
        while let Some((frame, following)) = split_frame(unparsed) {
            frames.push(frame);
            unparsed = following;
        }
        forward(&frames);
        // The start of an incomplete frame moves to the front, for the next read to complete.
        filled = unparsed.len();
        buffer.copy_within(end - filled..end, 0);
    }
}

/// The socket for one of a guest's network interfaces.
pub(super) struct Socket {
    listener: UnixListener,
    egress: Arc<Egress>,
}

impl Socket {
    pub(super) fn bind(path: &Path) -> io::Result<Self> {
        Ok(Self {
            listener: UnixListener::bind(path)?,
            egress: Arc::default(),
        })
    }

    /// Returns the interface through which the switch sends frames to the guest.
    pub(super) fn interface(&self) -> Box<dyn Interface> {
        Box::new(GuestInterface(self.egress.clone()))
    }

    /// Starts the writer thread, and a reader thread that passes the guest's frames to `forward`.
    pub(super) fn serve(self, forward: impl Fn(&[&[u8]]) + Send + 'static) {
        let egress = self.egress.clone();
        thread::spawn(move || egress.write_frames());
        thread::spawn(move || {
            // A guest that is booted again connects again.
            while let Ok((stream, _)) = self.listener.accept() {
                let stream = Arc::new(stream);
                self.egress.queue.lock().stream = Some(stream.clone());
                read_frames(&stream, &forward);
                self.egress.queue.lock().stream = None;
            }
        });
    }
}
