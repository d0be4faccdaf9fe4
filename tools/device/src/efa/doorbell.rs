// SPDX-License-Identifier: GPL-2.0

//! The doorbell BAR. Each UAR has its own pages of it for QPs, and after all those its own for CQs.
//!
//! A CQ's doorbell is a command that the next write would overwrite, so it can never be polled.

use crate::{bar::doorbell_strides, config::Config};
use ferry_abi::admin::UarId;
use std::sync::{Arc, atomic::Ordering};
use vm_memory::{Bytes, MmapRegion, VolatileMemory};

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
        let offset = u32::try_from(offset).ok().filter(|offset| offset % 4 == 0)?;
        let [qps, cqs] = doorbell_strides(config);
        let (uar, doorbell) = match offset.checked_sub(qps * config.max_uar) {
            Some(offset) => (offset / cqs, Self::Cq(offset % cqs / 4)),
            None if offset % 8 == 0 => (offset / qps, Self::Send(offset % qps / 8)),
            None => (offset / qps, Self::Recv(offset % qps / 8)),
        };
        Some((UarId(uar.try_into().ok()?), doorbell))
    }
}

/// The QPs' doorbells, as memory that the guest writes without telling.
pub(super) struct SharedDoorbells(pub(super) Arc<MmapRegion>);

impl SharedDoorbells {
    pub(super) fn store(&self, offset: u32, value: u32) {
        let _ = self.0.as_volatile_slice().store(value, offset as usize, Ordering::Release);
    }

    pub(super) fn load(&self, offset: u32) -> Option<u16> {
        let word = self.0.as_volatile_slice().load(offset as usize, Ordering::Acquire);
        word.ok().map(|word: u32| word as u16)
    }
}
