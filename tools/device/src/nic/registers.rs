// SPDX-License-Identifier: GPL-2.0

//! The registers of BAR 0.

use super::Nic;
use crate::{fabric::Fabric, fault::Site, world::World};
use ferry_abi::{Split64, regs};
use zerocopy::IntoBytes;

/// In units of 100 ms.
const RESET_TIMEOUT: u32 = 20;

#[derive(Default)]
pub(crate) struct Registers {
    written: [u32; regs::SIZE / 4],
    pub(crate) fatal: bool,
}

impl Registers {
    pub(crate) fn get(&self, offset: usize) -> u32 {
        self.written.get(offset / 4).copied().unwrap_or(0)
    }

    pub(crate) fn address(&self, offset: usize) -> u64 {
        Split64::from_halves(self.get(offset), self.get(offset + 4)).get()
    }

    fn is_resetting(&self) -> bool {
        self.get(regs::CONTROL) & regs::CONTROL_RESET != 0
    }

    pub(crate) fn is_ready(&self) -> bool {
        !self.is_resetting() && !self.fatal
    }
}

impl Nic {
    pub(crate) fn admin_timeout_units(&self) -> u32 {
        self.config.admin_timeout_units(self.has_admin_faults)
    }

    pub(crate) fn register(&self, offset: usize) -> u32 {
        let registers = &self.state.registers;
        match offset {
            regs::VERSION => self.config.admin_version,
            regs::CONTROLLER_VERSION => 1,
            regs::CAPS => {
                regs::CAPS_RESET_TIMEOUT.put(RESET_TIMEOUT)
                    | regs::CAPS_DMA_WIDTH.put(self.config.dma_width)
                    | regs::CAPS_ADMIN_TIMEOUT.put(self.admin_timeout_units())
            }
            regs::STATUS if registers.is_resetting() => regs::STATUS_RESETTING,
            // Drivers do not reset a device that is not ready, so a failed one stays ready.
            regs::STATUS if registers.fatal => regs::STATUS_READY | regs::STATUS_FATAL,
            regs::STATUS => regs::STATUS_READY,
            _ => registers.get(offset),
        }
    }

    pub(crate) fn set_register(
        &mut self,
        offset: usize,
        value: u32,
        world: &mut World,
        fabric: &mut Fabric,
    ) {
        if offset % 4 != 0 || offset >= regs::SIZE {
            return trace!(
                world,
                self.index, "ignored a write to {offset:#x}, which is no register"
            );
        }
        if offset == regs::CONTROL && value & regs::CONTROL_RESET != 0 {
            match regs::ResetReason::from_raw(regs::CONTROL_RESET_REASON.get(value) as u8) {
                Some(reason) => trace!(world, self.index, "reset: {reason:?}"),
                None => trace!(world, self.index, "reset"),
            }
            self.reset(fabric);
        }
        self.state.registers.written[offset / 4] = value;
        match offset {
            regs::READ_REQUEST if self.pci.is_bus_master() => self.answer_read(value, world),
            regs::AQ_CAPS | regs::ACQ_CAPS => self.set_up_admin_queue(offset, world),
            regs::AENQ_CAPS => self.set_up_async_events(world),
            _ if !self.is_working() => {}
            regs::AQ_DOORBELL => self.take_commands(value as u16, world, fabric),
            regs::INTERRUPT_MASK => self.raise_held_interrupt(),
            regs::EQ_DOORBELL if value & regs::EQ_DOORBELL_ARM != 0 => {
                self.arm_eq(regs::EQ_DOORBELL_NUMBER.get(value), world);
            }
            _ => {}
        }
    }

    fn answer_read(&self, request: u32, world: &mut World) {
        let offset = regs::READ_REQUEST_OFFSET.get(request);
        if world.faults.strike(self.index, Site::RegisterRead).is_some() {
            return trace!(world, self.index, "fault: the read of {offset:#x} is not answered");
        }
        let response = regs::ReadResponse {
            id: regs::READ_REQUEST_ID.get(request) as u16,
            offset: offset as u16,
            value: self.register(offset as usize),
        };
        let address = self.state.registers.address(regs::READ_RESPONSE_BASE);
        if let Err(why) = self.memory.publish(address, response.as_bytes(), 0) {
            trace!(world, self.index, "cannot answer a register read: {why}");
        }
    }
}
