// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Sends and receives messages over a byte stream, such as a socket or a virtio port.
//!
//! A frame is a 32-bit little-endian length, followed by the message in postcard's encoding. No
//! byte is escaped, because an emulated CPU copies bytes much faster than it examines them.

use serde::{Serialize, de::DeserializeOwned};
use std::{
    io::{self, Read, Write},
    sync::mpsc,
    thread,
};

const HEADER_LEN: usize = size_of::<u32>();
/// Large enough for the longest command line that Linux accepts.
const MAX_MESSAGE_LEN: usize = 8 << 20;

/// Writes one message.
pub fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER_LEN]).map_err(io::Error::other)?;
    let length = (frame.len() - HEADER_LEN) as u32;
    frame[..HEADER_LEN].copy_from_slice(&length.to_le_bytes());
    stream.write_all(&frame)
}

/// Reads one message. Returns `None` if the stream has ended or the frame is malformed.
pub fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> Option<T> {
    let mut header = [0; HEADER_LEN];
    stream.read_exact(&mut header).ok()?;
    let length = u32::from_le_bytes(header) as usize;
    if length > MAX_MESSAGE_LEN {
        return None;
    }
    let mut payload = vec![0; length];
    stream.read_exact(&mut payload).ok()?;
    postcard::from_bytes(&payload).ok()
}

/// Sends each of `messages` as it arrives, until the queue is closed or a write fails.
pub fn send_all<T: Serialize>(
    mut stream: impl Write,
    messages: mpsc::Receiver<T>,
) -> io::Result<()> {
    for message in messages {
        send(&mut stream, &message)?;
    }
    Ok(())
}

/// Starts a thread that writes to `stream`, and returns its queue. Sending to the queue never
/// blocks.
pub fn spawn_sender<T: Serialize + Send + 'static>(
    stream: impl Write + Send + 'static,
) -> mpsc::Sender<T> {
    let (sender, messages) = mpsc::channel();
    thread::spawn(move || send_all(stream, messages));
    sender
}
