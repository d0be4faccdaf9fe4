// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The binary layout of a journal. It must match `tools/guest/preload/preload.h`, which explains
//! the fields.
//!
//! A *journal* is the file in which, under `ferry run --check`, a preloaded library records the
//! verbs calls of one process. An MR is *stale* if its process has unmapped or replaced its pages
//! since registering them.

use zerocopy::FromBytes;
use zerocopy_derive::{FromBytes, IntoBytes};

pub(super) const CALL_RING_SIZE: usize = 4096;
pub(super) const POST_RING_SIZE: usize = 16384;
/// The value of [`Cq::polled`] if the program reads the CQ's ring directly.
pub(super) const POLLED_UNKNOWN: u64 = u64::MAX;

/// The size of the last union in `struct record`, which is that of its member `path_fragment`.
const PAYLOAD_SIZE: usize = 48;

/// `enum record_kind`.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    // 0 is `RECORD_NONE`, which marks an unused record.
    PostSend = 1,
    ModifyQp,
    RegMr,
    DeregMr,
    DestroyAh,
    StaleSend,
    StaleRecv,
    Cq,
    CallSite,
}

/// `struct caller`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct ReturnAddresses {
    /// Where the preloaded wrapper of the verb returns to.
    pub(super) inner: u64,
    /// A guess at where the wrapper's caller returns to, or 0.
    pub(super) outer: u64,
}

/// `struct record`. `payload` is its last union, which the methods `post`, `qp`, `mr`, `cq` and
/// `stale` decode. They do not check `kind`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Record {
    pub(super) kind: u32,
    pub(super) qp_num: u32,
    pub(super) time_ns: u64,
    pub(super) caller: ReturnAddresses,
    payload: [u8; PAYLOAD_SIZE],
}

/// The payload of a [`Kind::PostSend`].
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct Post {
    pub(super) wr_id: u64,
    pub(super) ordinal: u64,
    pub(super) addr: u64,
}

/// The payload of a [`Kind::ModifyQp`].
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct Qp {
    pub(super) send_cq_id: u64,
    pub(super) recv_cq_id: u64,
}

/// The payload of a [`Kind::RegMr`].
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct Mr {
    _lkey: u64,
    pub(super) iova: u64,
    pub(super) addr: u64,
    is_pinned: u8,
}

impl Mr {
    /// Returns false for an on-demand MR, and for an empty one.
    pub(super) fn is_pinned(&self) -> bool {
        self.is_pinned != 0
    }
}

/// The payload of a [`Kind::Cq`].
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct Cq {
    _id: u64,
    pub(super) polled: u64,
}

/// The payload of a [`Kind::StaleSend`] or a [`Kind::StaleRecv`].
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct Stale {
    pub(super) wr_id: u64,
    pub(super) lkey: u64,
    pub(super) addr: u64,
    pub(super) count: u64,
    pub(super) registrar: ReturnAddresses,
}

/// The contents of a [`Kind::CallSite`].
pub(super) struct Site<'a> {
    pub(super) return_address: u64,
    pub(super) load_base: u64,
    pub(super) path_fragment: &'a [u8],
}

impl Record {
    pub(super) fn is(&self, kind: Kind) -> bool {
        self.kind == kind as u32
    }

    pub(super) fn is_stale_use(&self) -> bool {
        self.is(Kind::StaleSend) || self.is(Kind::StaleRecv)
    }

    fn payload<T: FromBytes>(&self) -> T {
        let (payload, _padding) =
            T::read_from_prefix(&self.payload).expect("every payload type fits in a record");
        payload
    }

    pub(super) fn post(&self) -> Post {
        self.payload()
    }

    pub(super) fn qp(&self) -> Qp {
        self.payload()
    }

    pub(super) fn mr(&self) -> Mr {
        self.payload()
    }

    pub(super) fn cq(&self) -> Cq {
        self.payload()
    }

    pub(super) fn stale(&self) -> Stale {
        self.payload()
    }

    pub(super) fn site(&self) -> Site<'_> {
        // In C, `site` shares a union with `caller`.
        Site {
            return_address: self.caller.inner,
            load_base: self.caller.outer,
            path_fragment: &self.payload,
        }
    }

    /// Returns the number of the object that the record is about: a QP's number, an MR's lkey, an
    /// AH's number or a CQ's id.
    pub(super) fn object_number(&self) -> u64 {
        if self.is(Kind::ModifyQp) {
            self.qp_num.into()
        } else {
            // An lkey, an AH's number and a CQ's id are each the first `u64` of their payload.
            self.payload()
        }
    }

    /// Returns the `wr_id`, if the record is about a WR.
    pub(super) fn wr_id(&self) -> Option<u64> {
        if self.is(Kind::PostSend) {
            Some(self.post().wr_id)
        } else if self.is_stale_use() {
            Some(self.stale().wr_id)
        } else {
            None
        }
    }
}

/// The members of `struct journal` that come before the rings.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Header {
    pub(super) process_name: [u8; 16],
    pub(super) pid: u64,
    pub(super) call_count: u64,
    pub(super) post_count: u64,
    pub(super) slot_count: u64,
}

/// `struct journal`, which serves only to compute offsets. In the file it is followed by the
/// *slots*, an array of the records that newer ones must not displace.
#[repr(C, align(4096))]
pub(super) struct Layout {
    header: Header,
    pub(super) calls: [Record; CALL_RING_SIZE],
    pub(super) posts: [Record; POST_RING_SIZE],
}
