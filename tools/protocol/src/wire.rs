// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The messages between the launcher on the host and the agent in each guest, and the names that
//! the two agree on. [`channel`](crate::channel) frames the messages.
//!
//! A guest's boot has three messages: [`FromGuest::Hello`], [`ToGuest::Boot`],
//! [`FromGuest::Ready`]. After that the launcher starts *jobs*. A job is one command with its
//! input, output and exit status. `ferry on` and `ferry-rsh` exchange the same [`ToJob`] and
//! [`FromJob`] messages over their own connections.
//!
//! The *launcher* is the `ferry` process on the host that supervises the guests, and the *agent* is
//! the process that runs commands for it in each guest. The *device server* is the host process
//! that emulates the RDMA NICs of all guests.

use crate::stdio::Stream;
use serde::{Deserialize, Serialize};
use std::{ffi::OsString, path::PathBuf};

/// The name of the virtio port between the launcher and a guest's agent.
pub const AGENT_PORT: &str = "ferry.agent";
/// The name of the virtio port that leads from a guest to the device server's control socket.
pub const CONTROL_PORT: &str = "ferry.control";

/// Tells `ferry` that it is a guest's init. The launcher sets this variable and the next two on the
/// kernel's command line, from which the kernel passes them to init's environment.
pub const INIT_VARIABLE: &str = "FERRY_INIT";
/// The disks, such as `vda`, that are overlaid to make `/lib/modules`, separated by commas, the top
/// layer first.
pub const MODULES_VARIABLE: &str = "FERRY_MODULES";
/// The disk that holds the root file system. Set only if the root file system is an image.
pub const ROOT_VARIABLE: &str = "FERRY_ROOT";
/// The virtiofs tag by which init mounts a root file system that is a directory of the host.
pub const ROOT_TAG: &str = "root";

/// The path of the `ferry` binary in the initramfs.
pub const INITRAMFS_PROGRAM: &str = "/init";
/// The directory in the initramfs with the kernel modules that are needed to mount the root file
/// system. Init loads them in the order of their names.
pub const INITRAMFS_MODULES: &str = "/modules";
/// The directory in the initramfs with `libferry`, the RoCE device's libibverbs provider. The files
/// lie at the paths where Debian would install them.
pub const INITRAMFS_PROVIDER: &str = "/provider";

/// Two of Debian's directories: first that of the libibverbs library, and then that of the
/// `*.driver` files, which list the providers.
pub const DEBIAN_LIBIBVERBS: [&str; 2] = ["/usr/lib/x86_64-linux-gnu", "/etc/libibverbs.d"];
/// The search path for commands in a guest.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A script for `sh -c` that starts an interactive shell.
pub const SHELL: &str = include_str!("shell.sh");
/// The environment variable that gives a command the emulated device's current random seed.
pub const SEED_VARIABLE: &str = "FERRY_SEED";
/// The line that the agent writes to the kernel log when it gets [`ToGuest::Sync`]. Once the
/// launcher has read this line from the console, it has also read all earlier kernel messages.
pub const LOG_MARKER: &str = "ferry: end of run";

/// The most bytes in one [`ToJob::Input`] or [`FromJob::Output`].
pub const MAX_CHUNK_LEN: usize = 256 << 10;
/// How many [`ToJob::Input`] messages of a job may be unacknowledged.
pub const INPUT_CREDITS: usize = 2;
/// How many [`FromJob::Output`] messages of a job may be unacknowledged.
pub const OUTPUT_CREDITS: usize = 8;
/// How many [`FromJob::Output`] messages one [`ToJob::OutputAck`] acknowledges.
pub const OUTPUT_ACK_BATCH: usize = 4;

/// Serializes a path as bytes, because serde's own form refuses a path that is not UTF-8.
mod path_bytes {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use std::{
        ffi::OsString,
        path::{Path, PathBuf},
    };

    pub(super) fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(serializer)
    }

    pub(super) fn deserialize<'a, D: Deserializer<'a>>(source: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(source).map(PathBuf::from)
    }
}

/// The kind of RDMA device that a guest has.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Device {
    /// Ferry's emulated AWS Elastic Fabric Adapter.
    Efa,
    /// Ferry's emulated RoCE adapter.
    Roce,
    /// The kernel's Soft-RoCE.
    Rxe,
    /// The kernel's Soft-iWARP.
    Siw,
}

impl Device {
    /// Returns the name that `--device` takes. For rxe and siw, `rdma link add` takes it too.
    pub fn name(self) -> &'static str {
        match self {
            Self::Efa => "efa",
            Self::Roce => "roce",
            Self::Rxe => "rxe",
            Self::Siw => "siw",
        }
    }

    /// Returns whether the device server provides this device, rather than the guest's kernel.
    pub fn is_emulated(self) -> bool {
        matches!(self, Self::Efa | Self::Roce)
    }
}

/// A directory of the host that the guests see at the same path, as `--share` asks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    #[serde(with = "path_bytes")]
    pub path: PathBuf,
    pub read_only: bool,
}

/// Returns the virtiofs tag of the share at `index` in [`Boot::shares`].
pub fn share_tag(index: usize) -> String {
    format!("share{index}")
}

/// Where the libibverbs of the guests' root file system looks for providers.
#[derive(Clone, Serialize, Deserialize)]
pub struct LibibverbsDirs {
    /// The directory that holds `libibverbs.so`.
    #[serde(with = "path_bytes")]
    pub library: PathBuf,
    /// The directory of the `*.driver` files, which list the providers to load.
    #[serde(with = "path_bytes")]
    pub config: PathBuf,
}

/// Everything that the agent needs to set its guest up.
#[derive(Serialize, Deserialize)]
pub struct Boot {
    /// The number in the guest's name: 1 for `guest1`.
    pub rank: usize,
    /// The number of guests, including those of other runs that `--tap` joins to this one.
    pub total_guests: usize,
    /// The MTU of the guests' Ethernet.
    pub mtu: usize,
    pub device: Device,
    /// The number of RDMA devices in the guest.
    pub nics: usize,
    /// The number of Ethernet interfaces in the guest.
    pub interfaces: usize,
    /// The kernel modules for the virtual machine's other devices, which load first, such as
    /// `virtio_net`.
    pub machine_modules: Vec<String>,
    /// The kernel modules of the RDMA core, which load while the network comes up.
    pub rdma_modules: Vec<String>,
    /// The kernel module that drives the RDMA device.
    pub driver_module: String,
    pub shares: Vec<Share>,
    /// The variables of `--env`.
    pub environment: Vec<(OsString, OsString)>,
    /// If the root file system is virtiofs: how many files its virtiofsd can have open. Each inode
    /// that the guest caches takes one, so the agent limits the inode cache.
    pub root_max_open_files: Option<u64>,
    /// Whether the guest runs under KVM, rather than on emulated CPUs.
    pub has_kvm: bool,
    /// Whether `--check` applies to this guest.
    pub is_checked: bool,
    pub libibverbs: LibibverbsDirs,
    /// The secret that signs the requests of `ferry-rsh`, which runs a command in another guest.
    /// Guests that may call each other have the same secret.
    pub join_key: String,
}

/// The user's terminal, which a job's pseudo-terminal imitates.
#[derive(Clone, Serialize, Deserialize)]
pub struct Terminal {
    /// The value of `TERM`.
    pub name: OsString,
    pub rows: u16,
    pub columns: u16,
}

/// The command that a job runs.
#[derive(Default, Serialize, Deserialize)]
pub struct Start {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// If set, the command gets a pseudo-terminal instead of pipes.
    pub terminal: Option<Terminal>,
    /// Variables that add to or override the guest's default environment.
    pub environment: Vec<(OsString, OsString)>,
    /// The working directory. Unless it lies in a [`Share`], the agent uses the first share
    /// instead, or `/root` if there is none.
    pub directory: Option<OsString>,
    /// Whether this is the command of `ferry run`. If that command fails, any `ferry-wait` that is
    /// waiting for this guest to listen on a port gives up.
    pub is_main: bool,
}

/// A message to one job. A job's first message is `Start` or `AwaitPort`.
#[derive(Serialize, Deserialize)]
pub enum ToJob {
    Start(Start),
    /// Runs no command, but exits once something listens on this TCP or RDMA CM port.
    AwaitPort(u16),
    /// Bytes for the command's standard input.
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The user's terminal has a new size.
    Resize(Terminal),
    /// Acknowledges [`OUTPUT_ACK_BATCH`] messages of output.
    OutputAck,
    /// The job's `ferry on` has gone. The agent kills the command if it is still running, and
    /// forgets the job.
    HangUp,
}

impl ToJob {
    /// Closes the command's standard input.
    pub const END_OF_INPUT: Self = Self::Input(Vec::new());
}

/// A message from one job.
///
/// A variant is encoded as its position in this enum. `Notice` and `Exit` must keep their
/// positions, since the background process of `ferry up` sends these two messages to refuse a
/// client from any other version of Ferry.
#[derive(Serialize, Deserialize)]
pub enum FromJob {
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Acknowledges one message of input.
    InputAck,
    /// A line for the user from Ferry, rather than from the command.
    Notice(String),
    /// The command's exit status.
    Exit(u8),
}

/// A message from the launcher to an agent.
#[derive(Serialize, Deserialize)]
pub enum ToGuest {
    /// Sets the guest up. The agent answers with [`FromGuest::Ready`].
    Boot(Boot),
    /// A message for the job with this id. An unknown id creates a job.
    Job(u64, ToJob),
    /// Ends the wait of one `ferry-barrier` process, a command that returns once every guest has
    /// called it. `waiter` is the id from [`FromGuest::BarrierEnter`]. An error says why the
    /// barrier cannot complete.
    BarrierRelease {
        waiter: u64,
        result: Result<(), String>,
    },
    /// Writes the dirty pages of each [`Share`] back to the host, and then writes [`LOG_MARKER`] to
    /// the kernel log.
    Sync,
    /// Kills all of the user's processes. The agent answers with [`FromGuest::Ready`].
    KillProcesses,
    /// Sent after a timeout. The agent tries briefly to write the shares back, and then answers
    /// with [`FromGuest::Processes`].
    ListProcesses,
}

/// A process that was still running when the run timed out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// The process's name, as in `/proc/PID/comm`.
    pub command: String,
    /// Whether the process is stuck in uninterruptible sleep (state `D`).
    pub is_blocked: bool,
}

/// A message from an agent to the launcher.
#[derive(Serialize, Deserialize)]
pub enum FromGuest {
    /// The agent has started, and waits for [`ToGuest::Boot`].
    Hello,
    /// The guest is ready for commands.
    Ready,
    /// The agent cannot go on, because of this error.
    Failed(String),
    /// A message from the job with this id.
    Job(u64, FromJob),
    /// A `ferry-barrier` process has begun to wait. The agent has given it this id.
    BarrierEnter(u64),
    /// The `ferry-barrier` process with this id has exited before its release.
    BarrierLeave(u64),
    /// A few of the running processes, to explain a timeout.
    Processes(Vec<Process>),
}
