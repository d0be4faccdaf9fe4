// SPDX-License-Identifier: GPL-2.0

//! The doorbell BAR. Each UAR has its own pages of it for QPs, and after all those its own for CQs.
//!
//! A CQ's doorbell is a command that the next write would overwrite, so it can never be polled.

use super::Nic;
use crate::{config::Config, fabric::Fabric, pci::PAGE_SIZE, world::World};
use ferry_abi::admin::UarId;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Doorbell {
    Send(u32),
    Recv(u32),
    Cq(u32),
}

impl Doorbell {
    /// The bytes that one UAR has for its QPs, and for its CQs.
    fn strides(config: &Config) -> [u32; 2] {
        [config.max_qp * 8, config.max_cq * 4].map(|bytes| bytes.next_multiple_of(PAGE_SIZE))
    }

    /// The bytes of all UARs' pages for QPs, and of those for CQs.
    pub(crate) fn sizes(config: &Config) -> [u32; 2] {
        Self::strides(config).map(|stride| stride * config.max_uar)
    }

    pub(crate) fn offset(self, uar: UarId, config: &Config) -> u32 {
        let [qps, cqs] = Self::strides(config).map(|stride| stride * u32::from(uar.0));
        match self {
            Self::Send(qp) => qps + qp * 8,
            Self::Recv(qp) => qps + qp * 8 + 4,
            Self::Cq(cq) => Self::sizes(config)[0] + cqs + cq * 4,
        }
    }

    fn at(offset: usize, config: &Config) -> Option<(UarId, Self)> {
        let offset = u32::try_from(offset).ok().filter(|offset| offset % 4 == 0)?;
        let [qps, cqs] = Self::strides(config);
        let (uar, doorbell) = match offset.checked_sub(Self::sizes(config)[0]) {
            Some(offset) => (offset / cqs, Self::Cq(offset % cqs / 4)),
            None if offset % 8 == 0 => (offset / qps, Self::Send(offset % qps / 8)),
            None => (offset / qps, Self::Recv(offset % qps / 8)),
        };
        Some((UarId(uar.try_into().ok()?), doorbell))
    }
}

impl Nic {
    pub(crate) fn ring(
        &mut self,
        offset: usize,
        value: u32,
        world: &mut World,
        fabric: &mut Fabric,
    ) {
        let owned = Doorbell::at(offset, &self.config).filter(|&(uar, doorbell)| match doorbell {
            Doorbell::Send(qp) | Doorbell::Recv(qp) => {
                self.state.qps.get(qp).is_ok_and(|qp| qp.uar == uar)
            }
            Doorbell::Cq(cq) => self.state.cqs.get(cq).is_ok_and(|cq| cq.uar == uar),
        });
        if let (Some(polling), Some((_, Doorbell::Send(_) | Doorbell::Recv(_)))) =
            (&self.polling, owned)
        {
            return polling.store(offset, value);
        }
        match owned {
            Some((_, Doorbell::Send(qp))) => self.ring_send(qp, value as u16, world, fabric),
            Some((_, Doorbell::Recv(qp))) => self.ring_recv(qp, value as u16, world, fabric),
            Some((_, Doorbell::Cq(cq))) => self.ring_cq(cq, value, world),
            None => {
                trace!(world, self.index, "ignored doorbell {offset:#x}: its UAR has no such queue")
            }
        }
    }
}
