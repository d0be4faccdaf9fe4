// SPDX-License-Identifier: GPL-2.0

//! The Ethernet between the guests. It leads nowhere else.

use anyhow::Result;
pub(super) use ferry_device::mac_address as mac;
use parking_lot::Mutex;
use std::{
    io::{self, BufReader, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::{
        Arc,
        mpsc::{self, SyncSender},
    },
    thread,
};

/// Frames that may wait for a guest. More are dropped, as a switch would.
const QUEUE: usize = 4096;
const LONGEST_FRAME: usize = 1 << 17;
/// QEMU sends each frame after its length.
const HEADER: usize = 4;

pub(super) fn socket(rank: usize) -> String {
    format!("net{rank}")
}

fn forward(rank: usize, stream: &UnixStream, ports: &[SyncSender<Vec<u8>>]) -> io::Result<()> {
    let mut reader = BufReader::with_capacity(LONGEST_FRAME, stream);
    loop {
        let mut header = [0; HEADER];
        reader.read_exact(&mut header)?;
        let mut frame = header.to_vec();
        frame.resize(HEADER + (u32::from_be_bytes(header) as usize).min(LONGEST_FRAME), 0);
        reader.read_exact(&mut frame[HEADER..])?;
        let multicast = frame.get(HEADER).is_some_and(|first| first & 1 == 1);
        for (other, port) in ports.iter().enumerate() {
            if other != rank && (multicast || frame[HEADER..].starts_with(&mac(other))) {
                let _ = port.try_send(frame.clone());
            }
        }
    }
}

pub(super) fn start(dir: &Path, guests: usize) -> Result<()> {
    let (ports, queues): (Vec<SyncSender<Vec<u8>>>, Vec<_>) =
        (0..guests).map(|_| mpsc::sync_channel(QUEUE)).unzip();
    for (rank, queue) in queues.into_iter().enumerate() {
        let (listener, ports) = (UnixListener::bind(dir.join(socket(rank)))?, ports.clone());
        // A guest that is booted again connects again.
        let current = Arc::new(Mutex::new(None::<UnixStream>));
        let writer = current.clone();
        thread::spawn(move || {
            for frame in queue {
                writer.lock().take_if(|stream| stream.write_all(&frame).is_err());
            }
        });
        thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                *current.lock() = stream.try_clone().ok();
                let _ = forward(rank, &stream, &ports);
            }
        });
    }
    Ok(())
}
