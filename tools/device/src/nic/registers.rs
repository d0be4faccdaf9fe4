// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The registers of BAR 0.

use super::{Host, Ring};
use crate::{config::Config, error::check};
use ferry_abi::{Split64, regs};

/// In units of 100 ms.
const RESET_TIMEOUT: u32 = 20;

#[derive(Default)]
pub(super) struct Registers {
    written: [u32; regs::SIZE / 4],
    pub(super) fatal: bool,
}

impl Registers {
    /// What was last written.
    pub(super) fn get(&self, offset: usize) -> u32 {
        self.written.get(offset / 4).copied().unwrap_or(0)
    }

    pub(super) fn set(&mut self, offset: usize, value: u32) {
        self.written[offset / 4] = value;
    }

    pub(super) fn address(&self, offset: usize) -> u64 {
        Split64::from_halves(self.get(offset), self.get(offset + 4)).get()
    }

    fn is_resetting(&self) -> bool {
        self.get(regs::DEV_CTL) & regs::DEV_CTL_DEV_RESET != 0
    }

    pub(super) fn is_ready(&self) -> bool {
        !self.is_resetting() && !self.fatal
    }

    /// What the guest reads.
    pub(super) fn read(&self, offset: usize, config: &Config, admin_timeout_units: u32) -> u32 {
        match offset {
            regs::VERSION => config.admin_version,
            regs::CONTROLLER_VERSION => 1,
            regs::CAPS => {
                regs::CAPS_RESET_TIMEOUT.put(RESET_TIMEOUT)
                    | regs::CAPS_DMA_ADDR_WIDTH.put(config.dma_width)
                    | regs::CAPS_ADMIN_CMD_TO.put(admin_timeout_units)
            }
            regs::DEV_STS if self.is_resetting() => regs::DEV_STS_RESET_IN_PROGRESS,
            // Drivers do not reset a device that is not ready, so a failed one stays ready.
            regs::DEV_STS if self.fatal => regs::DEV_STS_READY | regs::DEV_STS_FATAL_ERROR,
            regs::DEV_STS => regs::DEV_STS_READY,
            _ => self.get(offset),
        }
    }

    /// Makes a ring from the registers at `base` and `caps`, whose entries must be of `size`.
    pub(super) fn ring(&self, base: usize, caps: usize, size: usize, host: &Host) -> Option<Ring> {
        let field = if caps == regs::AQ_CAPS {
            regs::AQ_ENTRY_SIZE
        } else {
            regs::QUEUE_ENTRY_SIZE
        };
        let (depth, given) = (
            regs::QUEUE_DEPTH.get(self.get(caps)),
            field.get(self.get(caps)),
        );
        check("a ring's entry size", given, given as usize == size)
            .and_then(|()| Ring::new(self.address(base), depth, size))
            .inspect_err(|why| trace!(host, "refused register {caps:#x}: {why}"))
            .ok()
    }
}
