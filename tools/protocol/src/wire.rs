// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Messages between `ferry` on the host and its agent in each guest.

use crate::stdio::Stream;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

/// The virtio port between the host and a guest's agent.
pub const AGENT_PORT: &str = "ferry.agent";
/// The virtio port between a guest and the device's control socket.
pub const CONTROL_PORT: &str = "ferry.control";
/// Set for init: the disks that make up `/lib/modules`, the uppermost first, joined by commas.
pub const MODULES_VARIABLE: &str = "FERRY_MODULES";
/// Set for init if the root is an image: its disk.
pub const ROOT_VARIABLE: &str = "FERRY_ROOT";
/// The virtiofs tag of a root that is a directory.
pub const ROOT_TAG: &str = "root";
/// Where Debian has libibverbs, and the files which name its providers.
pub const DEBIAN_LIBIBVERBS: [&str; 2] = ["/usr/lib/x86_64-linux-gnu", "/etc/libibverbs.d"];
/// Where the guests' commands are.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A script that becomes the best shell which a root has.
pub const SHELL: &str = "command -v bash >/dev/null && exec bash; exec sh";
/// Set for every command of a run.
pub const SEED_VARIABLE: &str = "FERRY_SEED";
/// Set for a guest's first process.
pub const INIT_VARIABLE: &str = "FERRY_INIT";
/// In the initramfs: `ferry` itself.
pub const INITRAMFS_PROGRAM: &str = "/init";
/// There too: the modules that reach the root, to be loaded in the order of their names.
pub const INITRAMFS_MODULES: &str = "/modules";
/// There too: `libferry`, laid out as it is installed.
pub const INITRAMFS_PROVIDER: &str = "/provider";
/// A line that a guest writes to its kernel's log on request. Whatever the kernel had to report
/// stands before it.
pub const LOG_END: &str = "ferry: end of run";

/// The most bytes in one message of input or output.
pub const CHUNK: usize = 256 << 10;
/// The messages of a job's input, and of its output, that may be unconfirmed. So a stream that no one
/// reads holds up only its writer, and not the channel.
pub const INPUT_WINDOW: usize = 2;
pub const OUTPUT_WINDOW: usize = 8;
/// How many messages of output one [`ToJob::Written`] confirms.
pub const OUTPUT_BATCH: usize = 4;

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

/// A guest's RDMA device.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Device {
    Efa,
    Roce,
    Rxe,
    Siw,
}

impl Device {
    /// As the user writes it. For a software device it is also the kernel's type of link.
    pub fn name(self) -> &'static str {
        match self {
            Self::Efa => "efa",
            Self::Roce => "roce",
            Self::Rxe => "rxe",
            Self::Siw => "siw",
        }
    }

    pub fn is_emulated(self) -> bool {
        matches!(self, Self::Efa | Self::Roce)
    }
}

/// A directory of the host's, at the same path in the guests.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    #[serde(with = "path_bytes")]
    pub path: PathBuf,
    pub read_only: bool,
}

/// The virtiofs tag of a shared directory.
pub fn share_tag(index: usize) -> String {
    format!("share{index}")
}

/// How to set a guest up.
#[derive(Serialize, Deserialize)]
pub struct Boot {
    pub rank: usize,
    /// Those of joined runs too.
    pub guests: usize,
    /// That of its Ethernet.
    pub mtu: usize,
    pub device: Device,
    pub nics: usize,
    pub interfaces: usize,
    /// The modules for the machine's devices.
    pub modules: Vec<String>,
    /// Those of the RDMA core, which load while the network comes up.
    pub rdma_modules: Vec<String>,
    /// The kernel module that drives the device.
    pub module: String,
    pub shares: Vec<Share>,
    pub environment: Vec<(OsString, OsString)>,
    /// If the root is a directory: how many files its server on the host can have open.
    pub root_open_files: Option<u64>,
    pub kvm: bool,
    pub is_checked: bool,
    /// libibverbs' directory, and the one in which it looks for the names of providers.
    pub libibverbs: [OsString; 2],
    /// Signs the requests of `ferry-rsh`. All guests that may call each other have the same.
    pub join_key: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Terminal {
    pub name: OsString,
    pub rows: u16,
    pub columns: u16,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Start {
    pub command: Vec<OsString>,
    pub terminal: Option<Terminal>,
    /// On top of the guest's.
    pub environment: Vec<(OsString, OsString)>,
    /// Where it starts, if that is in a shared directory.
    pub directory: Option<OsString>,
    /// It is the guest's one command of a run.
    pub is_main: bool,
}

/// To one command in a guest.
#[derive(Serialize, Deserialize)]
pub enum ToJob {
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
pub enum FromJob {
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// A message of input has been passed on.
    Read,
    /// Words of Ferry's own.
    Note(String),
    Exit(u8),
}

#[derive(Serialize, Deserialize)]
pub enum ToGuest {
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
pub struct Process {
    pub command: String,
    /// It has been waiting in the kernel, where no signal reaches it.
    pub is_blocked: bool,
}

#[derive(Serialize, Deserialize)]
pub enum FromGuest {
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
