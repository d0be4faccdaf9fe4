// SPDX-License-Identifier: GPL-2.0

//! What a QP is waiting for.

/// The other end of a request.
#[derive(Clone, Copy)]
pub(crate) struct Peer {
    pub(crate) gid: [u8; 16],
    pub(crate) qp: u32,
}

pub(crate) enum Wait {
    /// Its oldest request that has not ended. `cause` speaks of "the peer".
    Request { qp: u32, operation: &'static str, peer: Peer, retries: u64, cause: Option<String> },
    /// It has so many receives posted.
    Message { qp: u32, receives: u32 },
}
