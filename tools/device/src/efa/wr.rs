// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A send, an RDMA read or an RDMA write on an EFA, between the fetch of its WQE and its
//! completion.
//!
//! A WR is executed in *turns*, each of which moves one chunk of the message. The *checker* is
//! `ferry run --check`, which delays and reorders WRs to expose programs' mistakes.

use super::{failure::Failure, wqe};
use crate::{
    check::{QpAddress, WrHandle},
    memory::DmaRange,
    nic::{LOCAL_READ, Nic},
};
use ferry_abi::{
    admin::{AhId, PdId, QpType, Qpn, access},
    io::{self, SendOpType, Sge, TxWqe128},
};
use std::{fmt, net::Ipv6Addr, ops::Range, time::Duration};

/// What the responder learns of a WR. On real hardware, the packets' headers would carry these
/// fields.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) qp_type: QpType,
    pub(super) op_type: SendOpType,
    /// The length of the whole message.
    pub(super) length: u32,
    pub(super) src_gid: [u8; 16],
    pub(super) src_qp_num: Qpn,
    pub(super) dest_qp_num: Qpn,
    pub(super) qkey: u32,
    pub(super) imm_data: Option<u32>,
    /// Whether the sender's QP was created with unsolicited writes: RDMA writes with immediate data
    /// that consume no receive WR.
    pub(super) has_unsolicited_writes: bool,
    /// The remote address, the rkey and the length. They have no meaning for a send.
    pub(super) remote: Sge,
}

impl Header {
    /// Returns how many bytes at the start of a receive buffer are left for a GRH. An EFA skips
    /// them on UD, and writes nothing there.
    pub(super) fn grh_size(&self) -> u32 {
        if self.qp_type == QpType::Ud {
            io::GRH_SIZE
        } else {
            0
        }
    }

    /// Returns the length that the receiver's completion reports.
    pub(super) fn byte_len(&self) -> u32 {
        self.grh_size() + self.length
    }
}

/// A send WR that has been fetched and checked, with the progress of its execution.
#[derive(Clone, Copy)]
pub(super) struct SendWr {
    /// The device's copy of the WQE. A WQE of 64 bytes is padded with zeros.
    pub(super) wqe: TxWqe128,
    pub(super) header: Header,
    pub(super) pd: PdId,
    pub(super) ah: AhId,
    pub(super) dest_gid: [u8; 16],
    pub(super) bytes_done: u32,
    /// The bytes from this offset on are moved first, and then those before it. It is 0 unless the
    /// checker has split the WR.
    pub(super) split_offset: u32,
    /// Whether the next chunk of this write is placed twice, as after a lost acknowledgement. Only
    /// a write's first chunk can be, and `--set write-twice` tells how often.
    pub(super) repeats_next_chunk: bool,
    /// The end of the delay that `--fault delay` has injected.
    pub(super) not_before: Duration,
    /// The QP's `rnr_retry` when the WR was fetched.
    pub(super) rnr_retry: u8,
    pub(super) rnr_retries_done: u32,
    /// Since when the peer has not been answering.
    pub(super) unanswered_since: Option<Duration>,
    /// How often the peer had been reset when it first answered. A further reset fails the WR.
    pub(super) peer_reset_count: Option<u32>,
    /// How the WR has ended, if its NIC could not write the CQE at the time.
    pub(super) unreported_result: Option<Result<(), Failure>>,
}

impl SendWr {
    pub(super) fn inline_data(&self) -> Option<&[u8]> {
        wqe::inline_data(&self.wqe, self.header.op_type)
    }

    /// Returns the local SGEs. An inline WR has none.
    pub(super) fn sg_list(&self) -> Vec<Sge> {
        wqe::local_sges(&self.wqe.head, self.header.op_type).collect()
    }

    /// Returns the checker's handle for the WR, which `SendQueue::pending` holds under `serial`.
    pub(super) fn handle(&self, serial: u64) -> WrHandle {
        WrHandle {
            qp_num: self.header.src_qp_num.0.into(),
            serial,
        }
    }

    pub(super) fn destination(&self) -> QpAddress {
        QpAddress {
            gid: self.dest_gid,
            qp_num: self.header.dest_qp_num.0.into(),
        }
    }

    pub(super) fn has_same_destination(&self, other: &Self) -> bool {
        self.ah == other.ah && self.header.dest_qp_num == other.header.dest_qp_num
    }

    /// Returns the offsets in the message of the contiguous bytes that are to be moved next.
    pub(super) fn next_bytes(&self) -> Range<u32> {
        let tail_length = self.header.length - self.split_offset;
        if self.bytes_done < tail_length {
            self.split_offset + self.bytes_done..self.header.length
        } else {
            self.bytes_done - tail_length..self.split_offset
        }
    }

    /// Checks the WR's lkeys, and fills `dma_ranges` with the local memory of the next `length`
    /// bytes. A send is always translated whole.
    ///
    /// Each turn calls this again, since an MR may be deregistered while a WR waits.
    pub(super) fn translate_local(
        &self,
        length: u32,
        nic: &Nic,
        dma_ranges: &mut Vec<DmaRange>,
    ) -> Result<(), Failure> {
        let op_type = self.header.op_type;
        let offset = self.next_bytes().start;
        let mrs = &nic.mrs;
        dma_ranges.clear();
        for sge in wqe::local_sges(&self.wqe.head, op_type) {
            let result = match op_type {
                SendOpType::Send => {
                    mrs.translate(self.pd, &sge, LOCAL_READ, 0, sge.length, dma_ranges)
                }
                SendOpType::RdmaRead => mrs.translate(
                    self.pd,
                    &sge,
                    access::LOCAL_WRITE,
                    offset,
                    length,
                    dma_ranges,
                ),
                // The remaining arms are for an RDMA write. `translate` accepts any lkey in an
                // empty SGE, but a write needs a valid lkey even there.
                _ if sge.length == 0 => mrs.check_key(self.pd, sge.key, LOCAL_READ).map(drop),
                _ => mrs.translate(self.pd, &sge, LOCAL_READ, offset, length, dma_ranges),
            };
            result.map_err(|error| Failure::BadLkey(sge.key, error))?;
        }
        Ok(())
    }
}

/// Describes the WR for the log of `--trace`.
impl fmt::Display for SendWr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Header {
            op_type,
            length,
            dest_qp_num,
            qkey,
            remote,
            ..
        } = self.header;
        let gid = Ipv6Addr::from(self.dest_gid);
        write!(
            f,
            "{op_type:?} of {length} bytes, peer {gid} qp {dest_qp_num:?} qkey {qkey:#x}"
        )?;
        if op_type != SendOpType::Send {
            write!(f, ", rkey {:?} at {:?}", remote.key, remote.addr)?;
        }
        if let Some(imm_data) = self.header.imm_data {
            write!(f, ", immediate {imm_data:#x}")?;
        }
        if self.inline_data().is_some() {
            f.write_str(", inline")?;
        }
        Ok(())
    }
}
