// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Whether the two ends of a connection agree.

use super::{
    finding::Mistake,
    mistakes::{OTHER_MTU, OTHER_PEER, OTHER_PSN, TOO_MANY_READS},
};
use std::{fmt, net::Ipv6Addr};

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct QpAddress {
    pub(crate) gid: [u8; 16],
    pub(crate) qp: u32,
}

impl fmt::Display for QpAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "qp {:#x} at {}",
            self.qp,
            Ipv6Addr::from(self.gid).to_canonical()
        )
    }
}

/// What one end of a connection has been told.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Path {
    pub(crate) own: QpAddress,
    pub(crate) peer: QpAddress,
    pub(crate) is_reliable: bool,
    pub(crate) mtu: u32,
    pub(crate) sq_psn: u32,
    pub(crate) rq_psn: u32,
    pub(crate) max_rd_atomic: u8,
    pub(crate) max_dest_rd_atomic: u8,
}

impl Path {
    /// What is wrong for a request from here to `far`. Limits on reads matter only if it `reads`.
    pub(super) fn disagreements(&self, far: &Self, reads: bool) -> Vec<(&'static Mistake, String)> {
        // The values of a QP that is not the peer say nothing.
        if (self.own, self.peer) != (far.peer, far.own) {
            let detail = format!(
                "{} names {}, and {} names {}",
                self.own, self.peer, far.own, far.peer
            );
            return vec![(&OTHER_PEER, detail)];
        }
        let mut found = Vec::new();
        if self.mtu != far.mtu {
            let detail = format!("path_mtu is {} here, and {} at the peer", self.mtu, far.mtu);
            found.push((&OTHER_MTU, detail));
        }
        if self.is_reliable && self.sq_psn != far.rq_psn {
            let detail = format!(
                "sq_psn is {:#x} here, and rq_psn {:#x} at the peer",
                self.sq_psn, far.rq_psn
            );
            found.push((&OTHER_PSN, detail));
        }
        if reads && self.max_rd_atomic > far.max_dest_rd_atomic {
            let detail = format!(
                "max_rd_atomic is {} here, and max_dest_rd_atomic {} at the peer",
                self.max_rd_atomic, far.max_dest_rd_atomic
            );
            found.push((&TOO_MANY_READS, detail));
        }
        found
    }
}
