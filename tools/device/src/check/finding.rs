// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The types in which the checker (`ferry run --check`) reports a program's mistake to the *owner*
//! of the model. The *model* is this crate's emulated NICs, and its owner is the program that
//! embeds the crate: `ferry device`, in `tools/server`.

use crate::trace::NicName;

/// A kind of mistake, as `--check=KIND` selects it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "`Check::ALL` describes each kind")]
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
    /// Each kind, in the order of the variants, with the name that users type and its help text.
    pub const ALL: [(Self, &str, &str); 9] = [
        (
            Self::BufferChanged,
            "buffer-changed",
            "a buffer is written while its WR is outstanding",
        ),
        (
            Self::RegionInUse,
            "region-in-use",
            "an MR or an AH is destroyed while a WR uses it",
        ),
        (
            Self::StaleRegion,
            "stale-region",
            "a WR uses an MR whose memory has been unmapped",
        ),
        (
            Self::CqOverrun,
            "cq-overrun",
            "a CQ gets more completions than it holds",
        ),
        (
            Self::MissingFence,
            "missing-fence",
            "a WR sends data that an earlier read has yet to deliver",
        ),
        (
            Self::DataRace,
            "data-race",
            "two unordered WRs use the same bytes, and one writes them",
        ),
        (
            Self::PathMismatch,
            "path-mismatch",
            "the attributes of two connected QPs disagree",
        ),
        (
            Self::LostMessage,
            "lost-message",
            "a message is dropped for a wrong qkey, or a missing or short receive",
        ),
        (
            Self::QueueStuck,
            "queue-stuck",
            "a send queue is full of unsignalled WRs",
        ),
    ];

    /// Returns the name that users type, such as `data-race`.
    pub fn name(self) -> &'static str {
        let (_, name, _) = Self::ALL[self as usize];
        name
    }
}

/// A specific mistake. One [`Check`] may find several.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mistake {
    /// The check that finds the mistake.
    pub check: Check,
    /// What has happened.
    pub summary: &'static str,
    /// How to fix the program.
    pub fix: &'static str,
}

/// A program's call of a verb, as far as the device can identify it. The guest's agent, which is
/// Ferry's process in the guest, looks the call up, and returns the process and the function that
/// made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    /// The post of a send, an RDMA write, an RDMA read or an atomic operation.
    PostSend {
        /// The QP that the WR was posted to.
        qp_num: u32,
        /// How many WRs of those kinds had been posted to the QP before.
        ordinal: u64,
        /// The address in the WR's first SGE, or 0 if the WR has none.
        address: u64,
    },
    /// `ibv_modify_qp()` on the QP with this number.
    ModifyQp(u32),
    /// `ibv_dereg_mr()` of the MR with this lkey.
    DeregMr(u32),
    /// `ibv_destroy_ah()`.
    DestroyAh {
        /// The AH's number.
        ah: u16,
        /// A QP that was using the AH.
        qp_num: u32,
    },
    /// `ibv_reg_mr()` of the MR with this lkey.
    RegMr(u32),
}

/// A WR or an object that is involved in a mistake.
#[derive(Clone, Debug)]
pub struct Participant {
    /// The NIC that has the WR or the object.
    pub nic: NicName,
    /// A description for the report, such as "mr 0x100".
    pub text: String,
    /// The call to name in the report.
    pub call: Call,
}

/// A fact that only a guest knows, and that has to be true for a suspicion to be a mistake. The
/// guest to ask is that of the finding's last participant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The process has unmapped or replaced some of the pages that its MR pins.
    Unmapped {
        /// The WR whose execution is delayed until the guest has answered. The owner of the model
        /// passes this number to [`Network::release_wr`](crate::Network::release_wr).
        wr_number: u64,
        /// The MR's lkey, which is also its rkey.
        key: u32,
        /// The address in the MR at which the WR's access starts.
        address: u64,
        /// The DMA address and the length of each contiguous part of the access.
        dma_ranges: Vec<(u64, u64)>,
    },
    /// The program has polled fewer than `min_polled` completions from a CQ, so the CQ has overrun.
    /// Overwritten CQEs can never be polled, so the guest may be asked at any later time.
    Unpolled {
        /// A QP that uses the CQ.
        qp_num: u32,
        /// Whether the CQ is the QP's send CQ, and not its receive CQ.
        is_send_cq: bool,
        /// The number of CQEs that have been written, less the depth of the CQ.
        min_polled: u64,
    },
}

/// One occurrence of a mistake, or a suspicion of one.
#[derive(Clone, Debug)]
pub struct Finding {
    /// The mistake.
    pub mistake: &'static Mistake,
    /// The WRs and objects that are involved. The finding is attributed to the first participant.
    pub participants: Vec<Participant>,
    /// The addresses or values in question, for the report. It may be empty.
    pub detail: String,
    /// If there is a condition, the finding is only a suspicion until a guest has confirmed it.
    pub condition: Option<Condition>,
}

/// The owner's callback for findings.
///
/// The callback gets every occurrence of a mistake, since only a guest can tell which occurrences
/// come from the same place in a program. It is called with locks held, so it must neither block
/// nor call a method of the `Network`.
pub type Reporter = Box<dyn Fn(Finding) + Send>;
