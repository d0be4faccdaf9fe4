// SPDX-License-Identifier: GPL-2.0

//! Messages between `ferry` on the host, its agent in each guest, and the device's process.

use crate::cli::Device;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    ffi::{CStr, OsString},
    io::{self, BufRead, Read, Write},
    path::PathBuf,
};

/// The virtio port between the host and a guest's agent.
pub(crate) const AGENT_PORT: &str = "ferry.agent";
/// The virtio port between a guest and the device's control socket.
pub(crate) const CONTROL_PORT: &str = "ferry.control";
/// The 9p tag of the shared directory.
pub(crate) const SHARE_TAG: &str = "share";
/// How a guest mounts its files, which never change under it.
pub(crate) const ROOT_OPTIONS: &CStr = c"trans=virtio,cache=loose,msize=512000";
/// Where the user's own root lies among Ferry's files, if there is one.
pub(crate) const FOREIGN_ROOT: &str = "ferry-foreign-root";
/// Where the guests' commands are.
pub(crate) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A script that becomes the best shell which a root has.
pub(crate) const SHELL: &str = "command -v bash >/dev/null && exec bash; exec sh";
/// Set for a guest's first process.
pub(crate) const INIT_VARIABLE: &str = "FERRY_INIT";
/// An initramfs' directories of modules, each to load in the order of its names: the machine's,
/// before the other CPUs start, and the RDMA core's.
pub(crate) const EARLY_MODULES: [&str; 2] = ["/machine-modules", "/rdma-modules"];
/// The last line of a guest's kernel log. Whatever the kernel had to report stands before it.
pub(crate) const LOG_END: &str = "ferry: end of run";

const MAX_MESSAGE: u64 = 64 << 20;

/// How to set a guest up.
#[derive(Serialize, Deserialize)]
pub(crate) struct Boot {
    pub(crate) rank: usize,
    /// Those of joined runs too.
    pub(crate) guests: usize,
    /// That of its Ethernet.
    pub(crate) mtu: usize,
    pub(crate) device: Device,
    /// Those to load before the other CPUs start.
    pub(crate) modules: Vec<String>,
    /// The kernel module that drives the device.
    pub(crate) module: String,
    pub(crate) share: Option<OsString>,
    pub(crate) kvm: bool,
    /// libibverbs' directory, and the one in which it looks for the names of providers.
    pub(crate) libibverbs: [PathBuf; 2],
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Terminal {
    pub(crate) name: OsString,
    pub(crate) rows: u16,
    pub(crate) columns: u16,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToGuest {
    Boot(Boot),
    Start {
        command: Vec<OsString>,
        terminal: Option<Terminal>,
    },
    /// Empty at the input's end.
    Input(Vec<u8>),
    Resize(Terminal),
    /// The run is over: write [`LOG_END`].
    Finish,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Stream {
    Out,
    Err,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromGuest {
    Hello,
    Ready,
    Failed(String),
    Output(Stream, Vec<u8>),
    Exit(u8),
}

/// Writes a message. A zero byte ends each, so a reader that starts in mid-stream finds the next.
pub(crate) fn send(mut channel: impl Write, message: &impl Serialize) -> io::Result<()> {
    channel.write_all(&postcard::to_stdvec_cobs(message).map_err(io::Error::other)?)
}

/// Reads a message, skipping what is none. `None` at the channel's end.
pub(crate) fn receive<T: DeserializeOwned>(channel: &mut impl BufRead) -> Option<T> {
    loop {
        let mut frame = Vec::new();
        channel.take(MAX_MESSAGE).read_until(0, &mut frame).ok().filter(|&length| length > 0)?;
        if let Ok(message) = postcard::from_bytes_cobs(&mut frame) {
            return Some(message);
        }
    }
}

/// Passes standard input to `deliver` until either ends.
pub(crate) fn forward_input(mut deliver: impl FnMut(ToGuest) -> io::Result<()>) {
    let mut buffer = [0; 16 << 10];
    loop {
        let length = io::stdin().read(&mut buffer).unwrap_or(0);
        if deliver(ToGuest::Input(buffer[..length].into())).is_err() || length == 0 {
            return;
        }
    }
}

impl Stream {
    /// Writes to this process's stream of the same name.
    pub(crate) fn write(self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Out => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Self::Err => io::stderr().write_all(bytes),
        }
    }
}
