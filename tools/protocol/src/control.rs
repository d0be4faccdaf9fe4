// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The messages of the device's control socket, and the way to ask there.

use crate::check::Finding;
use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
};

/// What `ferry ctl` asks for. Without a guest, a question is about all of them.
#[derive(Serialize, Deserialize)]
pub enum Action {
    Counters {
        guest: Option<usize>,
        names: Vec<String>,
    },
    Objects {
        guest: Option<usize>,
        count: bool,
    },
    Fault {
        specs: Vec<String>,
    },
    Kill,
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    User(Action),
    /// A command is about to start. If it is not the first, it has a seed of its own.
    Prepare {
        seed: Option<u64>,
        faults: Vec<String>,
    },
    /// Asks for an [`Inspection`], as JSON.
    Inspect,
}

/// What the device has to say of a command that has ended, or should have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    /// Each NIC that has reached for memory that was not mapped, and how.
    pub dma_faults: Vec<(String, String)>,
    /// The failures since the last inspection, and what QPs are waiting for.
    pub explanation: Vec<String>,
    /// What `--check` has found since the last inspection.
    pub findings: Vec<Finding>,
    /// Why the file of `--trace` or `--pcap` is incomplete, if one is.
    pub recording_failure: Option<String>,
    /// By NIC, and by name.
    pub counters: BTreeMap<String, BTreeMap<String, u64>>,
}

/// A question or its answer. A guest's programs share one channel, so each picks an id.
#[derive(Serialize, Deserialize)]
pub struct Tagged<T> {
    pub id: u64,
    pub body: T,
}

pub type Answer = Result<String, String>;

const LONGEST_MESSAGE: u64 = 64 << 20;

/// Writes a message. A zero byte ends each, so a reader that starts in mid-stream finds the next.
pub fn send(mut channel: impl Write, message: &impl Serialize) -> io::Result<()> {
    channel.write_all(&postcard::to_stdvec_cobs(message).map_err(io::Error::other)?)
}

/// Reads a message, skipping what is none. `None` at the channel's end.
pub fn receive<T: DeserializeOwned>(channel: &mut impl BufRead) -> Option<T> {
    loop {
        let mut frame = Vec::new();
        channel
            .take(LONGEST_MESSAGE)
            .read_until(0, &mut frame)
            .ok()
            .filter(|&length| length > 0)?;
        if let Ok(message) = postcard::from_bytes_cobs(&mut frame) {
            return Some(message);
        }
    }
}

pub fn connect(socket: &Path) -> Result<File> {
    let stream = UnixStream::connect(socket)
        .with_context(|| format!("no device answers at {}", socket.display()))?;
    Ok(OwnedFd::from(stream).into())
}

pub fn ask(channel: &File, question: Question) -> Result<String> {
    const GONE: &str = "the device's process has ended";
    let id = fastrand::u64(..);
    // A virtio port with no one at the other end would block the write for ever.
    let mut state = [rustix::event::PollFd::new(
        channel,
        rustix::event::PollFlags::OUT,
    )];
    rustix::event::poll(&mut state, None)?;
    if state[0].revents().contains(rustix::event::PollFlags::HUP) {
        bail!(GONE);
    }
    send(channel, &Tagged { id, body: question }).context(GONE)?;
    let mut reader = BufReader::new(channel);
    loop {
        let answer: Tagged<Answer> = receive(&mut reader).context(GONE)?;
        if answer.id == id {
            return answer.body.map_err(|why| anyhow!(why));
        }
    }
}

pub fn inspect(socket: &Path) -> Result<Inspection> {
    Ok(serde_json::from_str(&ask(
        &connect(socket)?,
        Question::Inspect,
    )?)?)
}
