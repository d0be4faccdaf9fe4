// SPDX-License-Identifier: GPL-2.0

//! `ferry ctl`: the client of the device's control socket.

use crate::{
    check::Finding,
    cli::{Action, CtlOptions},
    guest, run_dir,
    stdio::Stream,
    wire,
};
use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
};

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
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
pub(crate) struct Inspection {
    /// Each NIC that has reached for memory that was not mapped, and how.
    pub(crate) dma_faults: Vec<(String, String)>,
    /// The failures since the last inspection, and what QPs are waiting for.
    pub(crate) explanation: Vec<String>,
    /// What `--check` has found since the last inspection.
    pub(crate) findings: Vec<Finding>,
    /// Why the file of `--trace` or `--pcap` is incomplete, if one is.
    pub(crate) recording_failure: Option<String>,
    /// By NIC, and by name.
    pub(crate) counters: BTreeMap<String, BTreeMap<String, u64>>,
}

/// A question or its answer. A guest's programs share one channel, so each picks an id.
#[derive(Serialize, Deserialize)]
pub(crate) struct Tagged<T> {
    pub(crate) id: u64,
    pub(crate) body: T,
}

pub(crate) type Answer = Result<String, String>;

const LONGEST_MESSAGE: u64 = 64 << 20;

/// Writes a message. A zero byte ends each, so a reader that starts in mid-stream finds the next.
pub(crate) fn send(mut channel: impl Write, message: &impl Serialize) -> io::Result<()> {
    channel.write_all(&postcard::to_stdvec_cobs(message).map_err(io::Error::other)?)
}

/// Reads a message, skipping what is none. `None` at the channel's end.
pub(crate) fn receive<T: DeserializeOwned>(channel: &mut impl BufRead) -> Option<T> {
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

pub(crate) fn connect(socket: &Path) -> Result<File> {
    let stream = UnixStream::connect(socket)
        .with_context(|| format!("no device answers at {}", socket.display()))?;
    Ok(OwnedFd::from(stream).into())
}

pub(crate) fn ask(channel: &File, question: Question) -> Result<String> {
    const GONE: &str = "the device's process has ended";
    let id = fastrand::u64(..);
    // A virtio port with no one at the other end would block the write for ever.
    let mut state = [rustix::event::PollFd::new(channel, rustix::event::PollFlags::OUT)];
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

pub(crate) fn inspect(socket: &Path) -> Result<Inspection> {
    Ok(serde_json::from_str(&ask(&connect(socket)?, Question::Inspect)?)?)
}

fn find_device() -> Result<File> {
    if guest::is_guest() {
        return guest::open_port(wire::CONTROL_PORT).context("this run has no emulated device");
    }
    let mut sockets = run_dir::live()?;
    sockets.iter_mut().for_each(|dir| dir.push(run_dir::CONTROL_SOCKET));
    sockets.retain(|socket| socket.exists());
    match sockets.as_slice() {
        [] => bail!("no emulated device is running"),
        [socket] => connect(socket),
        several => {
            let paths: Vec<_> = several.iter().map(|socket| socket.to_string_lossy()).collect();
            bail!("several devices are running; give --socket one of: {}", paths.join(" "))
        }
    }
}

pub(crate) fn ctl(options: CtlOptions) -> Result<()> {
    let channel = options.socket.map_or_else(find_device, |socket| connect(&socket))?;
    let text = ask(&channel, Question::User(options.action))?;
    match Stream::Out.write(text.as_bytes()) {
        Err(why) if why.kind() != std::io::ErrorKind::BrokenPipe => Err(why.into()),
        _ => Ok(()),
    }
}
