// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The record that the checker (`ferry run --check`) keeps of a send WR, from the WR's post to its
//! completion.
//!
//! The checker *holds* each WR: the NIC does not execute the WR for a while, so that a faulty
//! program has the time to make its mistake.

use super::{
    access::Access,
    connection::{ConnectionAttr, QpAddress},
    finding::{Call, Participant},
    wr_kind::WrKind,
};
use crate::trace::NicName;
use ferry_abi::io::Sge;
use std::{fmt::Write, time::Duration};

/// Identifies a WR among the outstanding WRs of its NIC. The program's `wr_id` cannot, since it
/// need not be unique, and only an EFA with `--set wide-ids=on` sees it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WrHandle {
    pub(crate) qp_num: u32,
    /// Any number that no other outstanding WR of the QP has.
    pub(crate) serial: u64,
}

/// How a WR is ordered after the earlier WRs of its QP.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WrOrdering {
    /// The WR may overtake any earlier one, as on EFA's SRD.
    Unordered,
    /// The WR starts after all earlier ones. It may still overtake an earlier read or atomic,
    /// unless it is fenced or a WR between the two is.
    InOrder { is_fenced: bool },
}

/// A send WR as a device has decoded it from its WQE.
pub(crate) struct PostedWr {
    pub(crate) handle: WrHandle,
    /// How many sends, writes, reads and atomics had been posted to the QP before this WR.
    pub(crate) ordinal: u64,
    pub(crate) kind: WrKind,
    pub(crate) length: u32,
    pub(crate) ordering: WrOrdering,
    /// Empty if the data is inline.
    pub(crate) sg_list: Vec<Sge>,
    /// The remote address, rkey and length. `None` for a send.
    pub(crate) remote: Option<Sge>,
    pub(crate) peer: QpAddress,
    /// The attributes of the WR's QP, if the QP is connected.
    pub(crate) connection: Option<ConnectionAttr>,
    /// The number of the WR's AH, on a device that has AH objects.
    pub(crate) ah: Option<u16>,
}

impl PostedWr {
    /// Returns the program's address of the byte at `offset` in the message, or 0 if the WR has no
    /// such buffer.
    pub(super) fn local_address(&self, mut offset: usize) -> u64 {
        for sge in &self.sg_list {
            if offset < sge.length as usize {
                return sge.addr.get().wrapping_add(offset as u64);
            }
            offset -= sge.length as usize;
        }
        0
    }

    /// Describes the WR, as in "qp 0x1: a write of 8 bytes from 0x1000 to 0x2000 of qp 0x2".
    fn describe(&self) -> String {
        let name = match self.kind {
            WrKind::Send => "a send",
            WrKind::Write => "a write",
            WrKind::Read => "a read",
            WrKind::Atomic => "an atomic",
        };
        let mut text = format!(
            "qp {:#x}: {name} of {} bytes",
            self.handle.qp_num, self.length
        );
        if let Some(sge) = self.sg_list.first() {
            let preposition = if self.kind.sends_data() {
                "from"
            } else {
                "into"
            };
            let _ = write!(text, " {preposition} {:#x}", sge.addr.get());
        }
        text.push_str(match self.kind {
            WrKind::Send | WrKind::Write => " to",
            WrKind::Read => " from",
            WrKind::Atomic => " on",
        });
        if let Some(remote) = self.remote {
            let _ = write!(text, " {:#x} of", remote.addr.get());
        }
        let _ = write!(text, " qp {:#x}", self.peer.qp_num);
        text
    }
}

/// The memory that a WR accesses at its peer.
pub(super) struct RemoteAccess {
    pub(super) access: Access,
    /// The rkey of the MR. It differs from the WR's rkey if the rkey belongs to an MW.
    pub(super) mr_key: u32,
}

/// An outstanding WR, with all that the checker has learnt about it.
pub(super) struct TrackedWr {
    /// The index of the NIC that the WR was posted to.
    pub(super) nic: usize,
    pub(super) nic_name: NicName,
    pub(super) posted: PostedWr,
    /// The memory of the WR's local buffers, or `None` if the WR accesses none.
    pub(super) local: Option<Access>,
    /// `None` until the checker has looked up the WR's peer, and always for a send.
    pub(super) remote: Option<RemoteAccess>,
    /// A copy of the first bytes that the WR is to move, as they were when it was posted. A read's
    /// bytes are copied from the peer a little later, when the WR is examined.
    pub(super) snapshot: Vec<u8>,
    /// How many of the NIC's own writes had reached memory before the snapshot.
    pub(super) writes_before_snapshot: u64,
    /// The number of the latest fenced WR of the QP, up to and including this WR. The checker
    /// numbers the WRs of all NICs from 1, as they are posted.
    pub(super) last_fence: u64,
    /// When the hold ends, on the network's clock.
    pub(super) held_until: Duration,
    /// When the peer's guest was asked whether the remote memory is still mapped, while the answer
    /// is awaited.
    pub(super) asked_at: Option<Duration>,
    /// Whether the WR's peer has been looked up, and the WR compared with others.
    pub(super) is_examined: bool,
    /// Whether the hold has ended, so that some of the WR may have reached the peer.
    pub(super) has_begun: bool,
    /// The first PSN of the packets that the WR has sent last. Always `None` on an EFA.
    pub(super) psn: Option<u32>,
}

impl TrackedWr {
    /// Describes the WR for the report of a mistake.
    pub(super) fn participant(&self) -> Participant {
        Participant {
            nic: self.nic_name,
            text: self.posted.describe(),
            call: Call::PostSend {
                qp_num: self.posted.handle.qp_num,
                ordinal: self.posted.ordinal,
                address: self.posted.sg_list.first().map_or(0, |sge| sge.addr.get()),
            },
        }
    }

    /// Returns the bytes of this process's memory that this record takes.
    pub(super) fn memory_size(&self) -> usize {
        let local = self.local.as_ref().map_or(0, Access::heap_size);
        let remote = self
            .remote
            .as_ref()
            .map_or(0, |remote| remote.access.heap_size());
        size_of::<Self>() + self.snapshot.len() + local + remote
    }

    /// Returns the remote memory, unless the WR is an atomic: programs contend for an atomic's
    /// target on purpose.
    fn checked_remote(&self) -> Option<&Access> {
        if self.posted.kind == WrKind::Atomic {
            return None;
        }
        Some(&self.remote.as_ref()?.access)
    }

    /// Returns the memory that the WR reads.
    pub(super) fn source(&self) -> Option<&Access> {
        if self.posted.kind.sends_data() {
            self.local.as_ref()
        } else {
            self.checked_remote()
        }
    }

    /// Returns the memory that the WR writes.
    pub(super) fn target(&self) -> Option<&Access> {
        if self.posted.kind.sends_data() {
            self.checked_remote()
        } else {
            self.local.as_ref()
        }
    }

    /// Returns the address to which the WR writes the byte at `offset` of its message, in the
    /// program that owns that memory.
    pub(super) fn target_address(&self, offset: usize) -> u64 {
        match self.posted.remote {
            Some(remote) if self.posted.kind.sends_data() => {
                remote.addr.get().wrapping_add(offset as u64)
            }
            _ => self.posted.local_address(offset),
        }
    }
}
