// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The values of the registers in BAR 0. `tools/device/src/nic/mmio.rs` has the effects of writing
//! them.

use super::{host::Host, ring::Ring};
use crate::{config::Config, error::check_value};
use ferry_abi::{Split64, regs};

const REGISTER_SIZE: usize = size_of::<u32>();
/// How long a driver should wait for a reset, 2 s, in the 100 ms units of the capabilities
/// register.
const RESET_TIMEOUT: u32 = 20;

#[derive(Default)]
pub(super) struct Registers {
    /// What the guest has last written to each register.
    written: [u32; regs::SIZE / REGISTER_SIZE],
    pub(super) has_fatal_error: bool,
}

impl Registers {
    /// Returns what the guest has last written to the register at `offset`.
    pub(super) fn get(&self, offset: usize) -> u32 {
        self.written
            .get(offset / REGISTER_SIZE)
            .copied()
            .unwrap_or(0)
    }

    pub(super) fn set(&mut self, offset: usize, value: u32) {
        self.written[offset / REGISTER_SIZE] = value;
    }

    /// Returns the 64-bit address in the two registers at `offset`.
    pub(super) fn address(&self, offset: usize) -> u64 {
        Split64::from_halves(self.get(offset), self.get(offset + REGISTER_SIZE)).get()
    }

    fn is_resetting(&self) -> bool {
        self.get(regs::DEV_CTL) & regs::DEV_CTL_DEV_RESET != 0
    }

    pub(super) fn is_ready(&self) -> bool {
        !self.is_resetting() && !self.has_fatal_error
    }

    /// Returns what a guest reads from the register at `offset`.
    pub(super) fn read(&self, offset: usize, config: &Config) -> u32 {
        match offset {
            regs::VERSION => config.admin_version,
            // The emulated controller has only one version.
            regs::CONTROLLER_VERSION => 1,
            regs::CAPS => {
                regs::CAPS_RESET_TIMEOUT.put(RESET_TIMEOUT)
                    | regs::CAPS_DMA_ADDR_WIDTH.put(config.dma_width)
                    | regs::CAPS_ADMIN_CMD_TO.put(config.admin_timeout_units())
            }
            regs::DEV_STS if self.is_resetting() => regs::DEV_STS_RESET_IN_PROGRESS,
            // Drivers do not reset a device that is not ready, so a failed device still reports
            // ready.
            regs::DEV_STS if self.has_fatal_error => {
                regs::DEV_STS_READY | regs::DEV_STS_FATAL_ERROR
            }
            regs::DEV_STS => regs::DEV_STS_READY,
            _ => self.get(offset),
        }
    }

    /// Returns the ring whose address is in `base_register`, and whose depth and entry size are in
    /// `caps_register`. Returns `None` unless the ring is valid and has entries of `entry_size`.
    pub(super) fn ring(
        &self,
        base_register: usize,
        caps_register: usize,
        entry_size: usize,
        host: &Host,
    ) -> Option<Ring> {
        let caps = self.get(caps_register);
        let depth = regs::QUEUE_DEPTH.get(caps);
        let stated_size = match caps_register {
            regs::AQ_CAPS => regs::AQ_ENTRY_SIZE.get(caps),
            _ => regs::QUEUE_ENTRY_SIZE.get(caps),
        };
        let ring = check_value(
            "a ring's entry size",
            stated_size,
            stated_size as usize == entry_size,
        )
        .and_then(|()| Ring::new(self.address(base_register), depth, entry_size));
        if let Err(error) = &ring {
            trace!(host, "refused register {caps_register:#x}: {error}");
        }
        ring.ok()
    }
}
