// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A guest's reads and writes of a NIC's configuration space and BARs, and what each one starts.

use super::{Nic, admin, device::Device, pci::ConfigSpace};
use crate::{bar::Region, fault::InjectionPoint};
use ferry_abi::regs;
use zerocopy::IntoBytes;

const REGISTER_SIZE: usize = size_of::<u32>();

/// Handles a guest's read. Whatever cannot be read gives zeros.
pub(crate) fn read(device: &dyn Device, region: Region, offset: usize, data: &mut [u8]) {
    data.fill(0);
    let nic = device.nic();
    match region {
        Region::Config => nic.pci.read(offset, data),
        Region::Registers if data.len() == REGISTER_SIZE => {
            data.copy_from_slice(&nic.registers.read(offset, &nic.config).to_le_bytes());
        }
        Region::Doorbells => device.read_doorbell_bar(offset, data),
        Region::Registers | Region::SendQueues => {}
    }
}

/// Handles a guest's write. Registers and doorbells take only writes of 32 bits.
pub(crate) fn write(device: &mut dyn Device, region: Region, offset: usize, data: &[u8]) {
    let word = data.try_into().ok().map(u32::from_le_bytes);
    match (region, word) {
        (Region::Config, _) => write_config_space(device, offset, data),
        (Region::SendQueues, _) => device.write_send_queue_bar(offset, data),
        (Region::Registers, Some(value)) => write_register(device, offset, value),
        (Region::Doorbells, Some(value)) => {
            if device.nic().is_working() {
                device.write_doorbell(offset, value);
            }
        }
        (Region::Registers | Region::Doorbells, None) => {
            trace!(
                device.nic().host,
                "ignored a write of {} bytes to {region:?}",
                data.len()
            );
        }
    }
}

/// Resets a NIC, and its PCI configuration space too.
pub(crate) fn power_cycle(device: &mut dyn Device) {
    reset(device);
    let nic = device.nic_mut();
    nic.pci = ConfigSpace::new(&nic.config);
}

fn reset(device: &mut dyn Device) {
    device.nic_mut().reset();
    device.reset();
}

fn write_config_space(device: &mut dyn Device, offset: usize, data: &[u8]) {
    let nic = device.nic_mut();
    if nic.pci.is_function_level_reset(offset, data) {
        trace!(nic.host, "reset: function level");
        power_cycle(device);
    } else {
        // The write may turn bus mastering off, after which no copy to or from the guest's memory
        // may run.
        nic.host.memory.revoke_grants();
        nic.pci.write(offset, data);
    }
}

fn write_register(device: &mut dyn Device, offset: usize, value: u32) {
    let host = &device.nic().host;
    if offset % REGISTER_SIZE != 0 || offset >= regs::SIZE {
        trace!(host, "ignored a write to {offset:#x}, which is no register");
        return;
    }
    if offset == regs::DEV_CTL && value & regs::DEV_CTL_DEV_RESET != 0 {
        match regs::ResetReason::from_raw(regs::DEV_CTL_RESET_REASON.get(value) as u8) {
            Some(reason) => trace!(host, "reset: {reason:?}"),
            None => trace!(host, "reset"),
        }
        reset(device);
    }

    let nic = device.nic_mut();
    nic.registers.set(offset, value);
    match offset {
        regs::MMIO_REG_READ if nic.pci.is_bus_master() => answer_register_read(nic, value),
        regs::AQ_CAPS => nic.set_up_aq(),
        regs::ACQ_CAPS => nic.set_up_acq(),
        regs::AENQ_CAPS => nic.set_up_aenq(),
        // The registers below have no effect on a NIC that is not working.
        _ if !nic.is_working() => {}
        regs::AQ_PROD_DB => admin::run_commands(device, value as u16),
        regs::AENQ_CONS_DB => nic.check_aenq_doorbell(value),
        regs::INTR_MASK => nic.raise_pending_interrupt(),
        regs::EQ_DB if value & regs::EQ_DB_ARM != 0 => {
            nic.eqs.arm(regs::EQ_DB_EQN.get(value), &nic.host)
        }
        _ => {}
    }
}

/// Answers a driver that reads a register indirectly: it writes the register's offset to
/// `MMIO_REG_READ`, and polls a response in its own memory.
fn answer_register_read(nic: &mut Nic, request: u32) {
    let offset = regs::MMIO_REG_READ_REG_OFF.get(request);
    let injection = nic.faults.inject_at(InjectionPoint::RegisterRead);
    if injection.is_some() {
        trace!(nic.host, "fault: the read of {offset:#x} is not answered");
        return;
    }
    let response = regs::MmioReadResp {
        req_id: regs::MMIO_REG_READ_REQ_ID.get(request) as u16,
        reg_off: offset as u16,
        reg_val: nic.registers.read(offset as usize, &nic.config),
    };
    let address = nic.registers.address(regs::MMIO_RESP);
    // The driver polls the 32-bit word at offset 0, which has the request's ID.
    if let Err(error) = nic.host.memory.publish(address, response.as_bytes(), 0) {
        trace!(nic.host, "cannot answer a register read: {error}");
    }
}
