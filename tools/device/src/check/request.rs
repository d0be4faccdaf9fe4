// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A request, from its post to its completion.

use super::{
    access::Access,
    finding::{Call, Party},
    path::{Path, QpAddress},
};
use crate::trace::NicName;
use ferry_abi::io::Sge;
use std::{fmt::Write, time::Duration};

/// Tells a request from the others that its NIC has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RequestId {
    pub(crate) qp: u32,
    pub(crate) serial: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verb {
    Send,
    Write,
    Read,
    Atomic,
}

impl Verb {
    /// Whether it reads its local buffers. The others write to them.
    pub(super) fn sends_data(self) -> bool {
        matches!(self, Self::Send | Self::Write)
    }
}

/// How a request stands to the earlier ones of its QP.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ordering {
    /// It may overtake any.
    None,
    /// It follows all, but may pass reads and atomics unless it or one in between has a fence.
    Queue { is_fenced: bool },
}

/// What a descriptor says.
pub(crate) struct Post {
    pub(crate) id: RequestId,
    /// As in [`Call::Post`].
    pub(crate) ordinal: u64,
    pub(crate) verb: Verb,
    pub(crate) length: u32,
    pub(crate) ordering: Ordering,
    /// There are none if it is inline.
    pub(crate) buffers: Vec<Sge>,
    pub(crate) remote: Option<Sge>,
    pub(crate) peer: QpAddress,
    pub(crate) path: Option<Path>,
    /// If the device keeps one for it.
    pub(crate) ah: Option<u16>,
}

impl Post {
    /// The program's address of the byte at `offset` in the message.
    pub(super) fn local_address(&self, mut offset: usize) -> Option<u64> {
        self.buffers
            .iter()
            .find_map(|sge| match offset.checked_sub(sge.length as usize) {
                Some(rest) => {
                    offset = rest;
                    None
                }
                None => Some(sge.addr.get().wrapping_add(offset as u64)),
            })
    }

    pub(super) fn party(&self, nic: NicName) -> Party {
        let (qp, address) = (
            self.id.qp,
            self.buffers.first().map_or(0, |sge| sge.addr.get()),
        );
        let (verb, [near, far]) = match self.verb {
            Verb::Send => ("a send", ["from", "to"]),
            Verb::Write => ("a write", ["from", "to"]),
            Verb::Read => ("a read", ["into", "from"]),
            Verb::Atomic => ("an atomic", ["into", "on"]),
        };
        let mut text = format!("qp {qp:#x}: {verb} of {} bytes", self.length);
        if !self.buffers.is_empty() {
            let _ = write!(text, " {near} {address:#x}");
        }
        let remote = self.remote.map(|sge| format!("{:#x} of ", sge.addr.get()));
        let _ = write!(
            text,
            " {far} {}qp {:#x}",
            remote.unwrap_or_default(),
            self.peer.qp
        );
        Party {
            nic,
            text,
            call: Call::Post {
                qp,
                ordinal: self.ordinal,
                address,
            },
        }
    }
}

pub(super) struct Request {
    pub(super) nic: usize,
    pub(super) name: NicName,
    pub(super) post: Post,
    pub(super) local: Option<Access>,
    /// With the peer's NIC, and the key of the region there.
    pub(super) remote: Option<(Access, usize, u32)>,
    /// The start of what it is to move, as that was when it was posted.
    pub(super) data: Vec<u8>,
    /// How many writes its NIC had made by then.
    pub(super) writes_before: u64,
    /// The number of the last request of its QP, up to itself, that has a fence.
    pub(super) fence: u64,
    pub(super) release: Duration,
    /// Since when it has been waiting for its peer's guest to answer.
    pub(super) asked: Option<Duration>,
    pub(super) is_examined: bool,
    /// Some of it may have reached the peer.
    pub(super) has_begun: bool,
    /// The number of its packet, once it has been sent as one.
    pub(super) psn: Option<u32>,
}

impl Request {
    pub(super) fn party(&self) -> Party {
        self.post.party(self.name)
    }

    /// The bytes that it takes to keep.
    pub(super) fn size(&self) -> usize {
        let accesses = self
            .local
            .iter()
            .chain(self.remote.as_ref().map(|(access, ..)| access));
        size_of::<Self>() + self.data.len() + accesses.map(Access::size).sum::<usize>()
    }

    /// The remote word of an atomic operation is left out: such words are meant to be contended.
    fn remote_access(&self) -> Option<&Access> {
        self.remote
            .as_ref()
            .filter(|_| self.post.verb != Verb::Atomic)
            .map(|(access, ..)| access)
    }

    pub(super) fn source(&self) -> Option<&Access> {
        if self.post.verb.sends_data() {
            self.local.as_ref()
        } else {
            self.remote_access()
        }
    }

    pub(super) fn target(&self) -> Option<&Access> {
        if self.post.verb.sends_data() {
            self.remote_access()
        } else {
            self.local.as_ref()
        }
    }

    /// The address of the byte at `offset` of what it writes, in the program that owns it.
    pub(super) fn target_address(&self, offset: usize) -> u64 {
        match self.post.remote.filter(|_| self.post.verb.sends_data()) {
            Some(remote) => remote.addr.get().wrapping_add(offset as u64),
            None => self.post.local_address(offset).unwrap_or(0),
        }
    }
}
