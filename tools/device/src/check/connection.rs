// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The check `path-mismatch` of `ferry run --check`: whether the attributes of two connected QPs
//! agree.

use super::{
    finding::Mistake,
    mistakes::{MTU_MISMATCH, PEER_MISMATCH, PSN_MISMATCH, TOO_MANY_READS},
    wr_kind::WrKind,
};
use std::{fmt, net::Ipv6Addr};

/// Identifies a QP in the network.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct QpAddress {
    pub(crate) gid: [u8; 16],
    pub(crate) qp_num: u32,
}

impl fmt::Display for QpAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ip = Ipv6Addr::from(self.gid).to_canonical();
        write!(f, "qp {:#x} at {ip}", self.qp_num)
    }
}

/// The attributes of a connected QP that have to agree with those of its peer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ConnectionAttr {
    pub(crate) local: QpAddress,
    pub(crate) remote: QpAddress,
    pub(crate) is_reliable: bool,
    /// In bytes.
    pub(crate) path_mtu: u32,
    pub(crate) sq_psn: u32,
    pub(crate) rq_psn: u32,
    pub(crate) max_rd_atomic: u8,
    pub(crate) max_dest_rd_atomic: u8,
}

/// An attribute on which two QPs disagree.
pub(super) struct Mismatch {
    pub(super) mistake: &'static Mistake,
    /// The two values, for the report.
    pub(super) detail: String,
}

impl ConnectionAttr {
    /// Returns the disagreements with `peer` that affect a WR of `kind` from this QP.
    pub(super) fn mismatches(&self, peer: &Self, kind: WrKind) -> Vec<Mismatch> {
        // Comparing the other attributes makes no sense unless the two QPs are each other's peers.
        if self.local != peer.remote || self.remote != peer.local {
            return vec![Mismatch {
                mistake: &PEER_MISMATCH,
                detail: format!(
                    "{} is connected to {}, and {} to {}",
                    self.local, self.remote, peer.local, peer.remote
                ),
            }];
        }
        let mut mismatches = Vec::new();
        if self.path_mtu != peer.path_mtu {
            mismatches.push(Mismatch {
                mistake: &MTU_MISMATCH,
                detail: format!(
                    "path_mtu is {} here, and {} at the peer",
                    self.path_mtu, peer.path_mtu
                ),
            });
        }
        if self.is_reliable && self.sq_psn != peer.rq_psn {
            mismatches.push(Mismatch {
                mistake: &PSN_MISMATCH,
                detail: format!(
                    "sq_psn is {:#x} here, and rq_psn {:#x} at the peer",
                    self.sq_psn, peer.rq_psn
                ),
            });
        }
        let is_read_or_atomic = matches!(kind, WrKind::Read | WrKind::Atomic);
        if is_read_or_atomic && self.max_rd_atomic > peer.max_dest_rd_atomic {
            mismatches.push(Mismatch {
                mistake: &TOO_MANY_READS,
                detail: format!(
                    "max_rd_atomic is {} here, and max_dest_rd_atomic {} at the peer",
                    self.max_rd_atomic, peer.max_dest_rd_atomic
                ),
            });
        }
        mismatches
    }
}
