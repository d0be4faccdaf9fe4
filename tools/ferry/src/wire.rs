// SPDX-License-Identifier: GPL-2.0

//! Messages between `ferry` on the host and its agent in each guest.

use crate::{cli::Device, stdio::Stream};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::{
    ffi::{CStr, OsString},
    path::{Path, PathBuf},
};

/// The virtio port between the host and a guest's agent.
pub(crate) const AGENT_PORT: &str = "ferry.agent";
/// The virtio port between a guest and the device's control socket.
pub(crate) const CONTROL_PORT: &str = "ferry.control";
/// How a guest mounts its files, which never change under it.
pub(crate) const ROOT_OPTIONS: &CStr = c"trans=virtio,cache=loose,msize=512000";
/// Where the user's own root lies among Ferry's files, if there is one.
pub(crate) const FOREIGN_ROOT: &str = "ferry-foreign-root";
/// Where the guests' commands are.
pub(crate) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A script that becomes the best shell which a root has.
pub(crate) const SHELL: &str = "command -v bash >/dev/null && exec bash; exec sh";
/// Set for every command of a run.
pub(crate) const SEED_VARIABLE: &str = "FERRY_SEED";
/// Set for a guest's first process.
pub(crate) const INIT_VARIABLE: &str = "FERRY_INIT";
/// An initramfs' directories of modules, each to load in the order of its names: the machine's,
/// before the other CPUs start, and the RDMA core's.
pub(crate) const EARLY_MODULES: [&str; 2] = ["/machine-modules", "/rdma-modules"];
/// A line that a guest writes to its kernel's log on request. Whatever the kernel had to report
/// stands before it.
pub(crate) const LOG_END: &str = "ferry: end of run";

/// The most bytes in one message of input or output.
pub(crate) const CHUNK: usize = 256 << 10;
/// The messages of a job's input, and of its output, that may be unconfirmed. So a stream that no one
/// reads holds up only its writer, and not the channel.
pub(crate) const INPUT_WINDOW: usize = 2;
pub(crate) const OUTPUT_WINDOW: usize = 8;
/// How many messages of output one [`ToJob::Written`] confirms.
pub(crate) const OUTPUT_BATCH: usize = 4;

/// Sends a path as its bytes. serde's own form for a path refuses one that is not UTF-8.
mod path_bytes {
    use super::*;

    pub(super) fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(serializer)
    }

    pub(super) fn deserialize<'a, D: Deserializer<'a>>(source: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(source).map(PathBuf::from)
    }
}

/// A directory of the host's, at the same path in the guests.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Share {
    #[serde(with = "path_bytes")]
    pub(crate) path: PathBuf,
    pub(crate) read_only: bool,
}

/// The virtiofs tag of a shared directory.
pub(crate) fn share_tag(index: usize) -> String {
    format!("share{index}")
}

/// How to set a guest up.
#[derive(Serialize, Deserialize)]
pub(crate) struct Boot {
    pub(crate) rank: usize,
    /// Those of joined runs too.
    pub(crate) guests: usize,
    /// That of its Ethernet.
    pub(crate) mtu: usize,
    pub(crate) device: Device,
    pub(crate) nics: usize,
    pub(crate) interfaces: usize,
    /// Those to load before the other CPUs start.
    pub(crate) modules: Vec<String>,
    /// The kernel module that drives the device.
    pub(crate) module: String,
    pub(crate) shares: Vec<Share>,
    pub(crate) environment: Vec<(OsString, OsString)>,
    pub(crate) kvm: bool,
    pub(crate) is_checked: bool,
    /// libibverbs' directory, and the one in which it looks for the names of providers.
    pub(crate) libibverbs: [OsString; 2],
    /// Signs the requests of `ferry-rsh`. All guests that may call each other have the same.
    pub(crate) join_key: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Terminal {
    pub(crate) name: OsString,
    pub(crate) rows: u16,
    pub(crate) columns: u16,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Start {
    pub(crate) command: Vec<OsString>,
    pub(crate) terminal: Option<Terminal>,
    /// On top of the guest's.
    pub(crate) environment: Vec<(OsString, OsString)>,
    /// Where it starts, if that is in a shared directory.
    pub(crate) directory: Option<OsString>,
    /// It is the guest's one command of a run.
    pub(crate) is_main: bool,
}

/// To one command in a guest.
#[derive(Serialize, Deserialize)]
pub(crate) enum ToJob {
    Start(Start),
    /// In place of a command: end once something listens at this port.
    AwaitPort(u16),
    /// Empty at the input's end.
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    Resize(Terminal),
    Written,
    /// No one listens any more. If it is still running, it is killed.
    HangUp,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromJob {
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// A message of input has been passed on.
    Read,
    /// Words of Ferry's own.
    Note(String),
    Exit(u8),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToGuest {
    Boot(Boot),
    Job(u64, ToJob),
    /// Lets a caller of `ferry-barrier` go on, or says why it has waited in vain.
    Release(u64, Result<(), String>),
    /// Write [`LOG_END`].
    Settle,
    /// Kill every process, and answer with `Ready`.
    Clean,
    ListProcesses,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Process {
    pub(crate) command: String,
    /// It has been waiting in the kernel, where no signal reaches it.
    pub(crate) is_blocked: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromGuest {
    Hello,
    Ready,
    Failed(String),
    Job(u64, FromJob),
    /// A caller of `ferry-barrier` has come, or has given up.
    Arrived(u64),
    Left(u64),
    /// Those that have no children.
    Processes(Vec<Process>),
}
