// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The doorbell BAR of an EFA: where each doorbell is, and the polling of those that are shared
//! memory.
//!
//! A *UAR* (user access region) is the part of the BAR that one process maps. The BAR starts with
//! each UAR's pages of QP doorbells, and ends with each UAR's pages of CQ doorbells. A QP's
//! doorbell holds a *count*: the number of entries ever posted to the queue, modulo 2^16. So only
//! its latest value matters, and the doorbell can be plain memory that the device polls. A CQ's
//! doorbell can be a request to arm the CQ, which the next write would overwrite, so its writes
//! always trap.

use crate::{
    bar::{DOORBELL_SIZE, cq_doorbell_stride, qp_doorbell_stride},
    config::Config,
};
use ferry_abi::admin::UarId;
use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering},
};
use vm_memory::{Bytes, MmapRegion, VolatileMemory};

/// The values of a QP's two doorbells, which are adjacent words: `[send, receive]`.
type DoorbellPair = [u32; 2];
const PAIR_SIZE: u32 = 2 * DOORBELL_SIZE;

/// A doorbell, with the index of its QP or CQ.
#[derive(Clone, Copy, Debug)]
pub(super) enum Doorbell {
    Send(u32),
    Recv(u32),
    Cq(u32),
}

/// Returns the offset in the BAR at which the CQ doorbells start.
fn cq_doorbells_start(config: &Config) -> u32 {
    qp_doorbell_stride(config) * config.max_uar
}

impl Doorbell {
    /// Returns the offset in the BAR of this doorbell of `uar`.
    pub(super) fn offset(self, uar: UarId, config: &Config) -> u32 {
        let uar = u32::from(uar.0);
        let qp_doorbells = qp_doorbell_stride(config) * uar;
        let cq_doorbells = cq_doorbells_start(config) + cq_doorbell_stride(config) * uar;
        match self {
            Self::Send(index) => qp_doorbells + index * PAIR_SIZE,
            Self::Recv(index) => qp_doorbells + index * PAIR_SIZE + DOORBELL_SIZE,
            Self::Cq(index) => cq_doorbells + index * DOORBELL_SIZE,
        }
    }

    /// Returns the doorbell at `offset` in the BAR, and its UAR. This undoes [`Self::offset`].
    pub(super) fn at(offset: usize, config: &Config) -> Option<(UarId, Self)> {
        let offset = u32::try_from(offset).ok()?;
        if offset % DOORBELL_SIZE != 0 {
            return None;
        }
        if let Some(offset) = offset.checked_sub(cq_doorbells_start(config)) {
            let stride = cq_doorbell_stride(config);
            let uar = UarId((offset / stride).try_into().ok()?);
            return Some((uar, Self::Cq(offset % stride / DOORBELL_SIZE)));
        }
        let stride = qp_doorbell_stride(config);
        let uar = UarId((offset / stride).try_into().ok()?);
        let index = offset % stride / PAIR_SIZE;
        if offset % PAIR_SIZE == 0 {
            Some((uar, Self::Send(index)))
        } else {
            Some((uar, Self::Recv(index)))
        }
    }
}

/// The new counts in a QP's doorbells. A count is `None` if it has not changed.
pub(super) struct DoorbellChange {
    pub(super) qp_index: u32,
    pub(super) send: Option<u16>,
    pub(super) recv: Option<u16>,
}

/// What the poller knows of one QP's doorbells.
#[derive(Clone, Copy)]
struct PolledPair {
    /// The offset of the send doorbell.
    offset: u32,
    last_seen: DoorbellPair,
}

/// The QPs' doorbells, as memory that the guest writes without a trap.
pub(super) struct SharedDoorbells {
    memory: Arc<MmapRegion>,
    /// By QP index. Every admin command polls all QPs, so this is a compact array of its own, and
    /// not a field of each QP.
    pairs: Vec<Option<PolledPair>>,
}

/// Returns the 16-bit count in the doorbell value `new`, if it differs from that in `old`.
fn changed_count(old: u32, new: u32) -> Option<u16> {
    (new as u16 != old as u16).then_some(new as u16)
}

impl SharedDoorbells {
    pub(super) fn new(memory: Arc<MmapRegion>) -> Self {
        Self {
            memory,
            pairs: Vec::new(),
        }
    }

    pub(super) fn store(&self, offset: u32, value: u32) {
        let memory = self.memory.as_volatile_slice();
        let _ = memory.store(value, offset as usize, Ordering::Release);
    }

    /// Reads the doorbell at `offset`. The WQEs that it announces are visible afterwards.
    pub(super) fn load(&self, offset: u32) -> Option<u32> {
        let memory = self.memory.as_volatile_slice();
        memory.load(offset as usize, Ordering::Acquire).ok()
    }

    /// Zeroes the doorbells of a QP that is new or has been reset, and starts to poll them. Drivers
    /// assume that both counts start at 0, and do not zero the doorbells themselves.
    pub(super) fn clear(&mut self, qp_index: u32, send_offset: u32) {
        self.store(send_offset, 0);
        self.store(send_offset + DOORBELL_SIZE, 0);
        let index = qp_index as usize;
        if self.pairs.len() <= index {
            self.pairs.resize(index + 1, None);
        }
        self.pairs[index] = Some(PolledPair {
            offset: send_offset,
            last_seen: [0; 2],
        });
    }

    /// Returns the first QP among `qp_indices` whose doorbells differ from what was last seen.
    fn find_changed(&self, mut qp_indices: Range<u32>) -> Option<(u32, PolledPair)> {
        let pair_count = self.memory.len() / size_of::<DoorbellPair>();
        let values = self
            .memory
            .get_array_ref::<DoorbellPair>(0, pair_count)
            .ok()?;
        qp_indices.find_map(|qp_index| {
            let pair = (*self.pairs.get(qp_index as usize)?)?;
            let position = pair.offset as usize / size_of::<DoorbellPair>();
            // This plain read is several times faster than `load`, which has acquire ordering.
            let has_changed = position < pair_count && values.load(position) != pair.last_seen;
            has_changed.then_some((qp_index, pair))
        })
    }

    /// Returns the first change to the doorbells of `qp_indices` that has not been returned before.
    pub(super) fn next_change(&mut self, qp_indices: Range<u32>) -> Option<DoorbellChange> {
        let (qp_index, pair) = self.find_changed(qp_indices)?;
        let [old_send, old_recv] = pair.last_seen;
        let send = self.load(pair.offset)?;
        let recv = self.load(pair.offset + DOORBELL_SIZE)?;
        self.pairs[qp_index as usize] = Some(PolledPair {
            last_seen: [send, recv],
            ..pair
        });
        Some(DoorbellChange {
            qp_index,
            send: changed_count(old_send, send),
            recv: changed_count(old_recv, recv),
        })
    }
}
