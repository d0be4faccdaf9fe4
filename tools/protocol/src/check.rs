// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The messages of `--check`, which finds mistakes in the way a program uses RDMA.
//!
//! The emulated device detects a mistake, but knows only QP numbers, MR keys and addresses. So the
//! device server sends a [`Question`] to the guest's agent, which can tell which process and which
//! function made each verbs call. The server combines both into a [`Finding`] for the launcher.
//!
//! The *device server* is the host process that emulates the NICs, the *agent* is Ferry's process
//! in each guest, and the *launcher* is the `ferry run` process, which prints the findings.

use serde::{Deserialize, Serialize};

/// The name of the virtio port between a guest's agent and the device server.
pub const PORT: &str = "ferry.check";
/// The exit status of a run that has findings and no other failure.
pub const FOUND: u8 = 123;
/// The most entries to put in one message's list, which keeps the message below `MAX_MESSAGE_LEN`
/// in `tools/protocol/src/channel.rs`. A longer list is split over several messages.
pub const BATCH: usize = 512;

/// Identifies one verbs call of a guest's program by values that the device can see.
///
/// `tools/device/src/check/finding.rs` has a type of the same shape, since the crate `ferry-device`
/// does not depend on this one.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Call {
    /// The posting of a send WR, by `ibv_post_send()` or the `ibv_wr_*()` functions.
    PostSend {
        /// The QP's number.
        qp_num: u32,
        /// How many sends, RDMA writes, RDMA reads and atomics were posted to the QP before.
        ordinal: u64,
        /// The address in the WR's first SGE, or 0 if the WR has none or is inline.
        address: u64,
    },
    /// The latest `ibv_modify_qp()` of the QP with this number.
    ModifyQp(u32),
    /// `ibv_dereg_mr()` of the MR with this lkey.
    DeregMr(u32),
    /// `ibv_destroy_ah()` of the AH with number `ah`, which a WR on the QP `qp_num` was using.
    DestroyAh { ah: u16, qp_num: u32 },
    /// `ibv_reg_mr()` of the MR with this lkey.
    RegMr(u32),
}

/// A verbs call whose [`Source`] the device server asks for.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lookup {
    pub call: Call,
    /// If `call` destroyed an object: the posting, in the same guest, of a WR that was using the
    /// object. Object numbers are reused, so only a call made after that posting matches.
    pub after: Option<Call>,
}

/// A request from the device server to a guest's agent.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Who made these calls? The answer is a `Vec<Source>` in the same order.
    Sources(Vec<Lookup>),
    /// Does the process still map the pages that it registered for a buffer? The answer is an
    /// `Option<u64>`: the first virtual address whose page has been unmapped or replaced.
    Unmapped {
        /// The lkey of the MR that holds the buffer.
        lkey: u32,
        /// The buffer's start, as an IOVA of the MR.
        address: u64,
        /// The buffer's DMA ranges, each as an address and a length.
        dma_ranges: Vec<(u64, u64)>,
    },
    /// How many CQEs has the program polled from the send CQ or the receive CQ of a QP? The
    /// answer is an `Option<u64>`, which is `None` if the agent cannot tell.
    Polled { qp_num: u32, is_send_cq: bool },
    /// Which WRs have used *stale* MRs, whose pages the process has unmapped or replaced since it
    /// registered them? The answer is a `Vec<StaleUse>`. If it has [`BATCH`] entries or more,
    /// others may remain. The agent deletes its record of each process that it has searched, so
    /// this question must come after all others about a command.
    StaleUses,
    /// Lets the agent free memory, by deleting records of processes that had exited before the
    /// previous `Sweep`. `tools/guest/src/check/sweeper.rs` chooses which. There is no answer.
    Sweep,
}

/// Who made a verbs call.
#[derive(Clone, Serialize, Deserialize)]
pub enum Source {
    Known(Caller),
    /// The kernel destroyed the object, because its process exited or closed the device.
    CleanUp,
    Unknown,
}

/// The process that made a verbs call, and the call site.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    /// The process's name, as in `/proc/PID/comm`.
    pub process: String,
    pub pid: u64,
    /// The path of the executable or library that holds the call site, and not of a source file.
    /// Empty if the site is unknown.
    pub file: String,
    /// The call site's address relative to where `file` is loaded, as `addr2line` takes it.
    pub address: u64,
    /// The function around the call site, if `file` has a symbol for it.
    pub function: Option<String>,
    /// The WR's `wr_id`, if the call posted one.
    pub wr_id: Option<u64>,
}

/// The WRs, posted at one call site, that used a *stale* MR: one whose pages the process had
/// unmapped or replaced since it registered them. `lkey`, `address` and `qp_num` describe the
/// first WR.
#[derive(Serialize, Deserialize)]
pub struct StaleUse {
    pub is_receive: bool,
    /// The QP's number, or 0 for an SRQ.
    pub qp_num: u32,
    /// The MR's lkey.
    pub lkey: u32,
    /// The first virtual address whose page had changed.
    pub address: u64,
    /// How many uses there were.
    pub count: u64,
    /// Who posted the WRs.
    pub poster: Caller,
    /// Who registered the stale MR.
    pub registrar: Caller,
}

/// A call site: the fields of a [`Caller`] that stay the same from one execution to the next. They
/// include everything that a line of a `--suppress` file can match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    pub process: String,
    pub file: String,
    pub address: u64,
    pub function: Option<String>,
}

/// What occurrences of a mistake must have in common to be merged into one [`Finding`], across
/// guests and across the executions of the command that `--repeat` asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub summary: String,
    /// For each WR or object that is involved, the site of the call that posted, set up or
    /// destroyed it.
    pub places: Vec<Place>,
    /// The NIC's name and the QP's number, if the first call site is unknown. In that case nothing
    /// else tells two mistakes apart.
    pub qp: Option<(String, u32)>,
}

/// All occurrences of one mistake at one place in a program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// The name that `--check=KIND` takes.
    pub kind: String,
    pub summary: String,
    /// The name of the guest in which the mistake first occurred.
    pub guest: String,
    /// The lines that describe the first occurrence.
    pub details: Vec<String>,
    /// The processes and call sites that are involved, which `--suppress` matches its patterns
    /// against.
    pub callers: Vec<Caller>,
    /// The number of occurrences.
    pub count: u64,
    pub identity: Identity,
}

impl Finding {
    /// Formats the finding for the user: a headline, and then the indented details.
    pub fn lines(&self) -> Vec<String> {
        let times = match self.count {
            1 => "once".into(),
            count => format!("{count} times"),
        };
        let mut lines = vec![format!("check: {}: {} ({times})", self.kind, self.summary)];
        lines.extend(self.details.iter().map(|detail| format!("  {detail}")));
        lines
    }
}
