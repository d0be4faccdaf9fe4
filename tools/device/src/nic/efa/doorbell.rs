// SPDX-License-Identifier: GPL-2.0

//! The doorbell BAR. Each UAR has its own pages of it: first those for QPs, then those for CQs.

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
    fn cq_start(config: &Config) -> u32 {
        (config.max_qp * 8).next_multiple_of(PAGE_SIZE)
    }

    /// The bytes of one UAR.
    pub(crate) fn stride(config: &Config) -> u32 {
        Self::cq_start(config) + (config.max_cq * 4).next_multiple_of(PAGE_SIZE)
    }

    pub(crate) fn offset(self, uar: UarId, config: &Config) -> u32 {
        u32::from(uar.0) * Self::stride(config)
            + match self {
                Self::Send(qp) => qp * 8,
                Self::Recv(qp) => qp * 8 + 4,
                Self::Cq(cq) => Self::cq_start(config) + cq * 4,
            }
    }

    fn at(offset: usize, config: &Config) -> Option<(UarId, Self)> {
        let offset = u32::try_from(offset).ok().filter(|offset| offset % 4 == 0)?;
        let uar = UarId((offset / Self::stride(config)).try_into().ok()?);
        let within = offset % Self::stride(config);
        let doorbell = match within.checked_sub(Self::cq_start(config)) {
            Some(within) => Self::Cq(within / 4),
            None if within % 8 == 0 => Self::Send(within / 8),
            None => Self::Recv(within / 8),
        };
        Some((uar, doorbell))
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
