// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What the checker says of a mistake.

use crate::trace::NicName;

/// A kind of mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "`ALL` says it")]
pub enum Check {
    BufferChanged,
    RegionInUse,
    StaleRegion,
    CqOverrun,
    MissingFence,
    DataRace,
    PathMismatch,
    LostMessage,
    QueueStuck,
}

impl Check {
    /// Each kind, with its name and what it finds.
    pub const ALL: [(Self, &str, &str); 9] = [
        (
            Self::BufferChanged,
            "buffer-changed",
            "a buffer is written while its request is outstanding",
        ),
        (
            Self::RegionInUse,
            "region-in-use",
            "a region or an AH is destroyed under a request",
        ),
        (
            Self::StaleRegion,
            "stale-region",
            "a request uses pinned memory that has been unmapped",
        ),
        (
            Self::CqOverrun,
            "cq-overrun",
            "more completions than the CQ holds",
        ),
        (
            Self::MissingFence,
            "missing-fence",
            "a request reads what an earlier read has yet to deliver",
        ),
        (
            Self::DataRace,
            "data-race",
            "two requests with no order use the same bytes",
        ),
        (
            Self::PathMismatch,
            "path-mismatch",
            "the ends of a connection disagree",
        ),
        (
            Self::LostMessage,
            "lost-message",
            "a datagram is dropped for its qkey or its receive",
        ),
        (
            Self::QueueStuck,
            "queue-stuck",
            "a send queue is full of unsignalled requests",
        ),
    ];

    /// As users write it.
    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

/// One way to make a kind of mistake.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mistake {
    /// Its kind.
    pub check: Check,
    /// What has happened.
    pub summary: &'static str,
    /// What to do about it.
    pub cure: &'static str,
}

/// The call by which a program has taken part in a mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    /// It has posted a send, a write, a read or an atomic operation.
    Post {
        /// The QP's number.
        qp: u32,
        /// How many of those the QP has had before.
        ordinal: u64,
        /// That of its first buffer, or 0 if it has none.
        address: u64,
    },
    /// It has set up the QP with this number.
    Modify(u32),
    /// It has deregistered the region with this key.
    Deregister(u32),
    /// It has destroyed an AH.
    DestroyAh {
        /// The AH's number.
        ah: u16,
        /// The number of a QP that was using the AH.
        qp: u32,
    },
    /// It has registered the region with this key.
    Register(u32),
}

/// A request or an object that is involved.
#[derive(Clone, Debug)]
pub struct Party {
    /// Where it is.
    pub nic: NicName,
    /// What it is.
    pub text: String,
    /// Where it comes from.
    pub call: Call,
}

/// What only the last party's guest can tell, and what makes a suspicion a finding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The process no longer has the pages that its region has.
    Unmapped {
        /// For [`Network::release`](crate::Network::release): the request waits for the answer.
        request: u64,
        /// The region's.
        key: u32,
        /// Where the request starts, in the region's addresses.
        address: u64,
        /// The DMA address and the length of each part of it.
        parts: Vec<(u64, u64)>,
    },
    /// The program has polled too few completions. The lost ones can never be polled, so the
    /// answer may come at any later time.
    Unpolled {
        /// A QP that has the CQ.
        qp: u32,
        /// For its sends, and else for its receives.
        is_send: bool,
        /// The fewest that leave no more than the CQ holds.
        least: u64,
    },
}

/// One occurrence of a mistake.
#[derive(Clone, Debug)]
pub struct Finding {
    /// What it is.
    pub mistake: &'static Mistake,
    /// The first is the one that the mistake is counted for.
    pub parties: Vec<Party>,
    /// The bytes or the values that it is about.
    pub detail: String,
    /// If there is one, it is only a suspicion.
    pub condition: Option<Condition>,
}

/// Takes every occurrence of a mistake, since only a guest can tell which come from one place in a
/// program. It is called with locks held, so it must neither wait nor call the network.
pub type Reporter = Box<dyn Fn(Finding) + Send>;
