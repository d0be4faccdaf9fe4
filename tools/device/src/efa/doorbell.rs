// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The doorbell BAR. Each UAR has its own pages of it for QPs, and after all those its own for CQs.
//!
//! A CQ's doorbell is a command that the next write would overwrite, so it can never be polled.

use crate::{bar, config::Config};
use ferry_abi::admin::UarId;
use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering},
};
use vm_memory::{Bytes, MmapRegion, VolatileMemory};

fn doorbell_strides(config: &Config) -> [u32; 2] {
    [
        bar::qp_doorbell_stride(config),
        bar::cq_doorbell_stride(config),
    ]
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Doorbell {
    Send(u32),
    Recv(u32),
    Cq(u32),
}

impl Doorbell {
    pub(super) fn offset(self, uar: UarId, config: &Config) -> u32 {
        let ([qps, cqs], uar) = (doorbell_strides(config), u32::from(uar.0));
        match self {
            Self::Send(qp) => qps * uar + qp * 8,
            Self::Recv(qp) => qps * uar + qp * 8 + 4,
            Self::Cq(cq) => qps * config.max_uar + cqs * uar + cq * 4,
        }
    }

    pub(super) fn at(offset: usize, config: &Config) -> Option<(UarId, Self)> {
        let offset = u32::try_from(offset)
            .ok()
            .filter(|offset| offset % 4 == 0)?;
        let [qps, cqs] = doorbell_strides(config);
        let (uar, doorbell) = match offset.checked_sub(qps * config.max_uar) {
            Some(offset) => (offset / cqs, Self::Cq(offset % cqs / 4)),
            None if offset % 8 == 0 => (offset / qps, Self::Send(offset % qps / 8)),
            None => (offset / qps, Self::Recv(offset % qps / 8)),
        };
        Some((UarId(uar.try_into().ok()?), doorbell))
    }
}

/// A QP's send doorbell, and its receive doorbell right after it.
type Pair = [u32; 2];

/// The counts of a [`Pair`] that have changed.
pub(super) type Changes = [Option<u16>; 2];

/// The QPs' doorbells, as memory that the guest writes without telling.
pub(super) struct SharedDoorbells {
    memory: Arc<MmapRegion>,
    /// By a QP's index: the offset of its pair, and what that held when it was last polled. Every
    /// command polls them all, so they lie close together here and not in the QPs.
    polled: Vec<Option<(u32, Pair)>>,
}

impl SharedDoorbells {
    pub(super) fn new(memory: Arc<MmapRegion>) -> Self {
        Self {
            memory,
            polled: Vec::new(),
        }
    }

    pub(super) fn store(&self, offset: u32, value: u32) {
        let _ = self
            .memory
            .as_volatile_slice()
            .store(value, offset as usize, Ordering::Release);
    }

    fn word(&self, offset: u32) -> Option<u32> {
        self.memory
            .as_volatile_slice()
            .load(offset as usize, Ordering::Acquire)
            .ok()
    }

    pub(super) fn load(&self, offset: u32) -> Option<u16> {
        self.word(offset).map(|word| word as u16)
    }

    /// Both counts of a QP start at 0, but its driver does not write that.
    pub(super) fn clear(&mut self, qp: u32, offsets: [u32; 2]) {
        offsets.into_iter().for_each(|offset| self.store(offset, 0));
        self.polled
            .resize(self.polled.len().max(qp as usize + 1), None);
        self.polled[qp as usize] = Some((offsets[0], [0; 2]));
    }

    /// Finds the first of `qps` whose doorbells have changed since it was last found.
    pub(super) fn poll(&mut self, mut qps: Range<u32>) -> Option<(u32, Changes)> {
        let count = self.memory.len() / size_of::<Pair>();
        let pairs = self.memory.get_array_ref::<Pair>(0, count).ok()?;
        // These reads are several times quicker than the ordered ones, which follow for one pair.
        let (qp, offset, before) = qps.find_map(|qp| {
            let (offset, before) = (*self.polled.get(qp as usize)?)?;
            let at = offset as usize / size_of::<Pair>();
            (at < count && pairs.load(at) != before).then_some((qp, offset, before))
        })?;
        let now = [self.word(offset)?, self.word(offset + 4)?];
        self.polled[qp as usize] = Some((offset, now));
        Some((
            qp,
            [0, 1].map(|it| Some(now[it] as u16).filter(|&new| new != before[it] as u16)),
        ))
    }
}
