// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Messages over a byte stream, and the windows that bound how many are under way.

use parking_lot::{Condvar, Mutex};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    io::{self, Read, Write},
    sync::mpsc,
    thread,
};

/// Enough for the longest command line that Linux takes.
const LONGEST_MESSAGE: usize = 8 << 20;

/// Writes a message after its length. Bytes are only copied, since an emulated CPU is slow to look
/// at each.
pub fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = (frame.len() as u32 - 4).to_le_bytes();
    frame[..4].copy_from_slice(&length);
    stream.write_all(&frame)
}

/// `None` at the stream's end, or at what is no message.
pub fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> Option<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length).ok()?;
    let length = Some(u32::from_le_bytes(length) as usize).filter(|&it| it <= LONGEST_MESSAGE)?;
    let mut frame = vec![0; length];
    stream.read_exact(&mut frame).ok()?;
    postcard::from_bytes(&frame).ok()
}

/// Starts a thread that sends what it is given, so that the giver never waits.
pub fn sender<T: Serialize + Send + 'static>(
    mut stream: impl Write + Send + 'static,
) -> mpsc::Sender<T> {
    let (sender, messages) = mpsc::channel();
    thread::spawn(move || {
        messages
            .into_iter()
            .try_for_each(|it: T| send(&mut stream, &it))
    });
    sender
}

/// How many more messages may be sent before the receiver has confirmed some.
pub struct Window {
    credit: Mutex<isize>,
    changed: Condvar,
}

impl Window {
    pub fn new(size: usize) -> Self {
        Self {
            credit: Mutex::new(size as isize),
            changed: Condvar::new(),
        }
    }

    pub fn wait(&self) {
        self.changed
            .wait_while(&mut self.credit.lock(), |credit| *credit <= 0);
    }

    pub fn take(&self) {
        *self.credit.lock() -= 1;
    }

    pub fn give(&self, count: usize) {
        let mut credit = self.credit.lock();
        *credit = credit.saturating_add_unsigned(count);
        self.changed.notify_all();
    }

    /// The receiver is gone, and no one waits for it any more.
    pub fn open(&self) {
        self.give(usize::MAX);
    }
}
