// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Turns a CQ's entries into work completions.

use super::source::Sources;
use crate::{
    bindings as c,
    memory::{Pages, Words},
};
use ferry_abi::roce::{
    io::{Cqe, WcStatus, WqeOpcode},
    queue::CompletionRing,
};

pub(super) struct Reader {
    ring: CompletionRing,
    words: Words,
    pub(super) sources: Sources,
    pages: Pages,
}

impl Reader {
    pub(super) fn new(ring: CompletionRing, words: Words, pages: Pages) -> Self {
        Self {
            ring,
            words,
            sources: Sources::default(),
            pages,
        }
    }

    /// Follows the device to a new ring, and frees the old one.
    pub(super) fn move_to(&mut self, ring: CompletionRing, words: Words, pages: Pages) {
        (self.ring, self.words, self.pages) = (ring, words, pages);
    }

    /// The next completion, and its timestamp if it has one and that is wanted, or else 0.
    /// An entry that names no outstanding request is passed over.
    #[inline(always)]
    pub(super) fn next(&mut self, wants_timestamp: bool) -> Option<(c::ibv_wc, u64)> {
        let words = self.words;
        loop {
            let entry = self.ring.next_cqe(&words)?;
            let timestamp = if wants_timestamp {
                self.ring.timestamp(&words)
            } else {
                0
            };
            // Before the request's place is free, or the next one there could overrun the CQ.
            self.ring.release(&words);
            if let Some((id, is_receive)) = self.sources.complete(entry.cookie, entry.tag) {
                return Some((translate(&entry, id, is_receive), timestamp));
            }
        }
    }

    pub(super) fn purge(&mut self, cookie: u32) {
        self.ring.purge(&self.words, |entry| {
            if entry.cookie == cookie {
                // A shared queue gets its tag back.
                self.sources.complete(cookie, entry.tag);
            }
            entry.cookie == cookie
        });
    }
}

#[inline(always)]
fn opcode(operation: u8, is_receive: bool) -> c::ibv_wc_opcode {
    if is_receive {
        let is_write = operation == WqeOpcode::RdmaWrite as u8;
        return if is_write {
            c::IBV_WC_RECV_RDMA_WITH_IMM
        } else {
            c::IBV_WC_RECV
        };
    }
    match WqeOpcode::from_raw(operation) {
        Some(WqeOpcode::RdmaWrite) => c::IBV_WC_RDMA_WRITE,
        Some(WqeOpcode::RdmaRead) => c::IBV_WC_RDMA_READ,
        Some(WqeOpcode::CompareSwap | WqeOpcode::MaskedCompareSwap) => c::IBV_WC_COMP_SWAP,
        Some(WqeOpcode::FetchAdd | WqeOpcode::MaskedFetchAdd) => c::IBV_WC_FETCH_ADD,
        Some(WqeOpcode::AtomicWrite) => c::IBV_WC_ATOMIC_WRITE,
        Some(WqeOpcode::Flush) => c::IBV_WC_FLUSH,
        Some(WqeOpcode::LocalInv) => c::IBV_WC_LOCAL_INV,
        Some(WqeOpcode::BindMw) => c::IBV_WC_BIND_MW,
        Some(WqeOpcode::Send | WqeOpcode::RegMr) | None => c::IBV_WC_SEND,
    }
}

/// For a datagram this is the kind of its network header, as mlx5 and hns report it on RoCE. UCX
/// finds the destination's address by it, and drops the message otherwise.
#[inline(always)]
fn service_level(entry: &Cqe) -> u8 {
    const IPV6: u8 = 1;
    const IPV4: u8 = 2;
    match (entry.flags & Cqe::GRH != 0, entry.flags & Cqe::IPV4 != 0) {
        (false, _) => entry.sl,
        (true, false) => IPV6,
        (true, true) => IPV4,
    }
}

#[inline(always)]
fn translate(entry: &Cqe, wr_id: u64, is_receive: bool) -> c::ibv_wc {
    let flag = |ours: u8, theirs: u32| if entry.flags & ours != 0 { theirs } else { 0 };
    let has_immediate = entry.flags & Cqe::WITH_IMM != 0;
    let imm_data = if has_immediate {
        entry.imm_data.to_be()
    } else {
        entry.imm_data
    };
    c::ibv_wc {
        wr_id,
        status: WcStatus::from_raw(entry.status)
            .map_or(c::IBV_WC_GENERAL_ERR, |known| known as u32),
        opcode: opcode(entry.opcode, is_receive),
        vendor_err: 0,
        byte_len: entry.byte_len,
        __bindgen_anon_1: c::ibv_wc__bindgen_ty_1 { imm_data },
        qp_num: entry.qp_num.0,
        src_qp: entry.src_qp.0,
        wc_flags: flag(Cqe::GRH, c::IBV_WC_GRH)
            | flag(Cqe::WITH_IMM, c::IBV_WC_WITH_IMM)
            | flag(Cqe::WITH_INV, c::IBV_WC_WITH_INV),
        pkey_index: 0,
        slid: 0,
        sl: service_level(entry),
        dlid_path_bits: 0,
    }
}
