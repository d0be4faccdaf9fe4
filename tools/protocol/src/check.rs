// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--check`: what the device's process asks a guest's agent, and what it tells the run.

use serde::{Deserialize, Serialize};

/// The virtio port between a guest's agent and the device's process.
pub const PORT: &str = "ferry.check";
/// The status of a run that has findings, and has not failed otherwise.
pub const FOUND: u8 = 123;
/// Longer lists are split over several messages, since the length of a message is limited.
pub const BATCH: usize = 512;

/// A program's call of a verb, by what the device has seen of it. The model has the same type.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Call {
    Post { qp: u32, ordinal: u64, address: u64 },
    Modify(u32),
    Deregister(u32),
    DestroyAh { ah: u16, qp: u32 },
    Register(u32),
}

/// A call whose [`Source`] is wanted.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lookup {
    pub call: Call,
    /// For a call that has destroyed an object: the post, in the same guest, of a request that was
    /// using the object. Only a call after that post can be the one to blame.
    pub after: Option<Call>,
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// The [`Source`] of each.
    Sources(Vec<Lookup>),
    /// The first address of a region that is no longer mapped to its part, if any.
    Unmapped {
        key: u32,
        address: u64,
        parts: Vec<(u64, u64)>,
    },
    /// How many completions have been polled from a QP's CQ, if that is known.
    Polled { qp: u32, is_send: bool },
    /// Each [`StaleUse`], which the guest then forgets with the rest of its process's journal. If
    /// the answer has [`BATCH`] or more, there may be others.
    StaleUses,
    /// The device has asked all that it wants to know of the time before the last `Sweep`. This has
    /// no answer.
    Sweep,
}

/// Who has made a call.
#[derive(Clone, Serialize, Deserialize)]
pub enum Source {
    Known(Caller),
    /// The kernel has, since the process has ended or closed its device.
    CleanUp,
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    pub process: String,
    pub pid: u64,
    /// The program or the library, and the address in that.
    pub file: String,
    pub address: u64,
    pub function: Option<String>,
    pub wr_id: Option<u64>,
}

/// Posts, from one place in a program, of buffers whose pages are not those of their region.
#[derive(Serialize, Deserialize)]
pub struct StaleUse {
    pub is_receive: bool,
    /// 0 for a shared queue.
    pub qp: u32,
    pub key: u32,
    pub address: u64,
    pub count: u64,
    pub poster: Caller,
    pub registrar: Caller,
}

/// Where a party to a mistake comes from. It holds all that a suppression can match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    pub process: String,
    pub file: String,
    pub address: u64,
    pub function: Option<String>,
}

/// Occurrences are merged only if this is the same, in whichever guests and rounds they are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub summary: String,
    /// One for each party.
    pub places: Vec<Place>,
    /// The NIC and the QP of the first party, if its place in the code is not known. Nothing else
    /// then tells two mistakes apart.
    pub qp: Option<(String, u32)>,
}

/// All occurrences of one mistake at one place in a program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: String,
    pub summary: String,
    pub guest: String,
    /// The lines about the first.
    pub details: Vec<String>,
    pub callers: Vec<Caller>,
    pub count: u64,
    pub identity: Identity,
}

impl Finding {
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let times = if self.count == 1 {
            "once".into()
        } else {
            format!("{} times", self.count)
        };
        let first = format!("check: {}: {} ({times})", self.kind, self.summary);
        [first]
            .into_iter()
            .chain(self.details.iter().map(|line| format!("  {line}")))
    }
}
