// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The protocol of the device server's control socket, and its client side.
//!
//! The launcher, `ferry ctl` and `ferry on` send a [`Question`], and get an [`Answer`]. In a guest,
//! all programs reach the socket through one virtio port, where a program that was killed may have
//! left half a message or an unread answer. So each frame ends with a zero byte (COBS encoding),
//! which lets a reader find the next frame, and carries an id, which lets a client skip the answers
//! to other programs' questions.
//!
//! The *device server* is the host process that emulates the RDMA NICs of all guests. The
//! *launcher* is the `ferry` process on the host that starts and supervises the guests.

use crate::check::Finding;
use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
};

const MAX_FRAME_LEN: u64 = 64 << 20;
const FRAME_END: u8 = 0;

/// A subcommand of `ferry ctl`. `guest` is the number in a guest's name, or `None` for all guests.
#[derive(Serialize, Deserialize)]
pub enum Action {
    /// Lists the NICs' statistics counters in `names`, or all of them if `names` is empty.
    Counters {
        guest: Option<usize>,
        names: Vec<String>,
    },
    /// Lists the NICs' live QPs, MRs and other objects, or with `count` only how many there are of
    /// each kind.
    Objects { guest: Option<usize>, count: bool },
    /// Injects faults, each written as for `--fault`.
    Fault { specs: Vec<String> },
    /// Stops the emulated devices while their guests run.
    Kill,
}

/// A request to the device server.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// A request from `ferry ctl`. The answer is the text to print.
    User(Action),
    /// The launcher is about to start the user's command in the guests.
    Prepare {
        /// Under `--repeat`, a new random seed for every execution of the command but the first. A
        /// new seed also removes all earlier faults.
        seed: Option<u64>,
        /// The faults to inject, each written as for `--fault`.
        faults: Vec<String>,
    },
    /// Asks for the NICs' errors and counters. The answer is an [`Inspection`], as JSON.
    Inspect,
}

/// The device server's report on a command that has exited or timed out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    /// For each NIC that has tried DMA to unmapped memory: its name, and a description of the
    /// access.
    pub dma_faults: Vec<(String, String)>,
    /// Lines that may explain a failure: the NICs' errors since the last inspection, and what each
    /// stalled QP is waiting for.
    pub explanation: Vec<String>,
    /// The mistakes in the use of RDMA that `--check` has found since the last inspection.
    pub findings: Vec<Finding>,
    /// The error, if the file of `--trace` or `--pcap` could not be written in full.
    pub recording_failure: Option<String>,
    /// The counters' values, by the NIC's name and then by the counter's.
    pub counters: BTreeMap<String, BTreeMap<String, u64>>,
}

/// A [`Question`] or an [`Answer`], with the random id that pairs the two.
#[derive(Serialize, Deserialize)]
pub struct Tagged<T> {
    pub id: u64,
    pub body: T,
}

/// The server's output, or its error message.
pub type Answer = Result<String, String>;

/// Writes one message.
pub fn send(mut channel: impl Write, message: &impl Serialize) -> io::Result<()> {
    let frame = postcard::to_stdvec_cobs(message).map_err(io::Error::other)?;
    channel.write_all(&frame)
}

/// Reads the next well-formed message. Returns `None` once the channel has ended.
pub fn receive<T: DeserializeOwned>(channel: &mut impl BufRead) -> Option<T> {
    loop {
        let mut frame = Vec::new();
        let mut limited = channel.take(MAX_FRAME_LEN);
        limited.read_until(FRAME_END, &mut frame).ok()?;
        if frame.is_empty() {
            return None;
        }
        if let Ok(message) = postcard::from_bytes_cobs(&mut frame) {
            return Some(message);
        }
    }
}

/// Connects to a control socket. The result is a `File`, so that [`ask`] can take either the
/// connection or a guest's virtio port.
pub fn connect(socket: &Path) -> Result<File> {
    let stream = UnixStream::connect(socket)
        .with_context(|| format!("no device answers at {}", socket.display()))?;
    Ok(OwnedFd::from(stream).into())
}

/// Sends `question`, and returns the text of the server's answer.
pub fn ask(channel: &File, question: Question) -> Result<String> {
    const SERVER_GONE: &str = "the device's process has ended";

    // A write to a virtio port whose other end is closed would block forever, so the hang-up is
    // looked for first.
    let mut poll_fds = [PollFd::new(channel, PollFlags::OUT)];
    poll(&mut poll_fds, None)?;
    if poll_fds[0].revents().contains(PollFlags::HUP) {
        bail!(SERVER_GONE);
    }

    let id = fastrand::u64(..);
    send(channel, &Tagged { id, body: question }).context(SERVER_GONE)?;
    let mut reader = BufReader::new(channel);
    loop {
        let answer: Tagged<Answer> = receive(&mut reader).context(SERVER_GONE)?;
        if answer.id == id {
            return answer.body.map_err(anyhow::Error::msg);
        }
    }
}

/// Gets an [`Inspection`] from the device server that listens at `socket`.
pub fn inspect(socket: &Path) -> Result<Inspection> {
    let channel = connect(socket)?;
    let json = ask(&channel, Question::Inspect)?;
    Ok(serde_json::from_str(&json)?)
}
