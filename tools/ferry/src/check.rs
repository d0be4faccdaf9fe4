// SPDX-License-Identifier: GPL-2.0

//! `--check`: what the device's process asks a guest's agent, and what it tells the run.

mod suppressions;

pub(crate) use suppressions::Suppressions;

use ferry_device::Check;
use serde::{Deserialize, Serialize};

/// The virtio port between a guest's agent and the device's process.
pub(crate) const PORT: &str = "ferry.check";
/// The status of a run that has findings, and has not failed otherwise.
pub(crate) const FOUND: u8 = 123;
/// Longer lists are split over several messages, since the length of a message is limited.
pub(crate) const BATCH: usize = 512;

pub(crate) fn help() -> String {
    Check::ALL
        .iter()
        .flat_map(|(_, name, text)| [format!("{name:16}"), format!("{text}\n")])
        .collect()
}

/// The kinds that a word names: one, or `all`.
pub(crate) fn kinds(word: &str) -> Result<Vec<Check>, String> {
    let name = word.trim().to_lowercase().replace('_', "-");
    let named = Check::ALL.iter().filter(|(_, its, _)| *its == name || name == "all");
    Some(Vec::from_iter(named.map(|&(check, ..)| check)))
        .filter(|found| !found.is_empty())
        .ok_or_else(|| {
            format!("there is no check '{}'; --check=help lists them", word.escape_debug())
        })
}

/// [`ferry_device::Call`], as it travels.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(remote = "ferry_device::Call")]
enum CallForm {
    Post { qp: u32, ordinal: u64, address: u64 },
    Modify(u32),
    Deregister(u32),
    DestroyAh { ah: u16, qp: u32 },
    Register(u32),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Call(#[serde(with = "CallForm")] pub(crate) ferry_device::Call);

/// A call whose [`Source`] is wanted.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Lookup {
    pub(crate) call: Call,
    /// For a call that has destroyed an object: the post, in the same guest, of a request that was
    /// using the object. Only a call after that post can be the one to blame.
    pub(crate) after: Option<Call>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    /// The [`Source`] of each.
    Sources(Vec<Lookup>),
    /// The first address of a region that is no longer mapped to its part, if any.
    Unmapped { key: u32, address: u64, parts: Vec<(u64, u64)> },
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
pub(crate) enum Source {
    Known(Caller),
    /// The kernel has, since the process has ended or closed its device.
    CleanUp,
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Caller {
    pub(crate) process: String,
    pub(crate) pid: u64,
    /// The program or the library, and the address in that.
    pub(crate) file: String,
    pub(crate) address: u64,
    pub(crate) function: Option<String>,
    pub(crate) wr_id: Option<u64>,
}

/// Posts, from one place in a program, of buffers whose pages are not those of their region.
#[derive(Serialize, Deserialize)]
pub(crate) struct StaleUse {
    pub(crate) is_receive: bool,
    /// 0 for a shared queue.
    pub(crate) qp: u32,
    pub(crate) key: u32,
    pub(crate) address: u64,
    pub(crate) count: u64,
    pub(crate) poster: Caller,
    pub(crate) registrar: Caller,
}

/// Where a party to a mistake comes from. It holds all that a suppression can match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) process: String,
    pub(crate) file: String,
    pub(crate) address: u64,
    pub(crate) function: Option<String>,
}

/// Occurrences are merged only if this is the same, in whichever guests and rounds they are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) summary: String,
    /// One for each party.
    pub(crate) places: Vec<Place>,
    /// The NIC and the QP of the first party, if its place in the code is not known. Nothing else
    /// then tells two mistakes apart.
    pub(crate) qp: Option<(String, u32)>,
}

/// All occurrences of one mistake at one place in a program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub(crate) kind: String,
    pub(crate) summary: String,
    pub(crate) guest: String,
    /// The lines about the first.
    pub(crate) details: Vec<String>,
    pub(crate) callers: Vec<Caller>,
    pub(crate) count: u64,
    pub(crate) identity: Identity,
}

impl Finding {
    pub(crate) fn lines(&self) -> impl Iterator<Item = String> {
        let times = if self.count == 1 { "once".into() } else { format!("{} times", self.count) };
        let first = format!("check: {}: {} ({times})", self.kind, self.summary);
        [first].into_iter().chain(self.details.iter().map(|line| format!("  {line}")))
    }
}
