// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Copies of large payloads into a QP's memory, which run while no NIC is locked.
//!
//! On the direct link, a large payload stays in the sender's memory. The receiving QP checks the
//! burst and returns a [`PendingCopy`]. The link copies the bytes, and then has the QP finish.
//!
//! Terms:
//!
//! - The *direct link* hands data straight from one NIC to another, without making frames of it.
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - A `DmaGrant` is a NIC's permission for one such copy.

use crate::{
    memory::DmaGrant,
    roce::{
        paging::Role,
        transport::{Placement, RequestPart},
    },
};

/// A copy that the link has to make before it calls `Qp::finish_copy`.
pub(crate) struct PendingCopy {
    pub(crate) target: DmaGrant,
    pub(super) serial: u64,
    pub(super) purpose: CopyPurpose,
}

pub(super) enum CopyPurpose {
    /// The payload of a send or an RDMA write, at the responder.
    Request(RequestPart),
    /// The data of an RDMA read, at the requester.
    Response(Placement),
}

/// The serial number of the copy that the QP's requester waits for, and of the one that its
/// responder waits for. A QP gives up a copy by forgetting its number.
#[derive(Default)]
pub(super) struct RunningCopies {
    pub(super) requester: Option<u64>,
    pub(super) responder: Option<u64>,
}

impl RunningCopies {
    pub(super) fn of(&mut self, role: Role) -> &mut Option<u64> {
        match role {
            Role::Requester => &mut self.requester,
            Role::Responder => &mut self.responder,
        }
    }
}

impl CopyPurpose {
    pub(super) fn role(&self) -> Role {
        match self {
            Self::Request(_) => Role::Responder,
            Self::Response(_) => Role::Requester,
        }
    }
}
