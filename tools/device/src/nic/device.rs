// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What each kind of device adds to a [`Nic`], and the guest's writes that reach it.

use super::{Exchange, Nic, Wait, admin, pci::ConfigSpace};
use crate::{
    bar::Region,
    check::{Path, QpAddress},
    error::Refusal,
    memory::Span,
    random::Seed,
};
use ferry_abi::{admin::Opcode, io::Sge, regs};
use std::{sync::Arc, time::Duration};
use vm_memory::MmapRegion;

pub(crate) trait Device {
    fn nic(&self) -> &Nic;

    fn nic_mut(&mut self) -> &mut Nic;

    /// Forgets its own objects.
    fn reset(&mut self);

    /// Carries out its own commands, and passes the rest to [`Nic::execute`].
    fn execute(&mut self, opcode: Opcode, exchange: &mut Exchange<'_>) -> Result<(), Refusal>;

    fn ring(&mut self, offset: usize, value: u32);

    fn read_doorbells(&self, _offset: usize, _data: &mut [u8]) {}

    fn write_descriptors(&mut self, _offset: usize, _data: &[u8]) {}

    fn share_bar(&mut self, _region: Region, _memory: Arc<MmapRegion>) {}

    /// Looks at doorbells that are shared memory: at all, or at those likely to have changed.
    fn poll_doorbells(&mut self, _all: bool) {}

    /// How long until it wants to be run, apart from what its [`Nic`] has scheduled.
    fn next_poll(&self) -> Option<Duration>;

    /// Raises the events for all that has happened since the last call, so one interrupt does.
    fn announce(&mut self) {}

    fn set_link(&mut self, _up: bool) {}

    /// Starts its own random streams anew.
    fn reseed(&mut self, _seed: Seed) {}

    fn has_address(&self, gid: [u8; 16]) -> bool {
        self.nic().gid() == gid
    }

    /// What its QPs are waiting for.
    fn waits(&self) -> Vec<Wait>;

    /// For the checker: what a peer's request to `qp` names, as a range of a region, and its memory.
    fn locate(&mut self, qp: u32, range: Sge) -> Option<(Sge, Vec<Span>)>;

    /// For the checker: the path of the connected QP at `to`, or else of one that names `from`.
    fn path(&mut self, _to: QpAddress, _from: QpAddress) -> Option<Path> {
        None
    }

    /// Tells the checker of the CQs that may have overrun unnoticed.
    fn suspect_overruns(&mut self) {}

    /// How many objects of each kind it holds.
    fn census(&self) -> Vec<(&'static str, usize)>;

    /// A line about each object.
    fn describe(&self) -> Vec<String>;
}

fn reset(device: &mut dyn Device) {
    device.nic_mut().reset();
    device.reset();
}

pub(crate) fn power_cycle(device: &mut dyn Device) {
    reset(device);
    let nic = device.nic_mut();
    nic.pci = ConfigSpace::new(&nic.config);
}

fn write_register(device: &mut dyn Device, offset: usize, value: u32) {
    let host = &device.nic().host;
    if offset % 4 != 0 || offset >= regs::SIZE {
        return trace!(host, "ignored a write to {offset:#x}, which is no register");
    }
    if offset == regs::DEV_CTL && value & regs::DEV_CTL_DEV_RESET != 0 {
        match regs::ResetReason::from_raw(regs::DEV_CTL_RESET_REASON.get(value) as u8) {
            Some(reason) => trace!(host, "reset: {reason:?}"),
            None => trace!(host, "reset"),
        }
        reset(device);
    }
    device.nic_mut().set_register(offset, value);
    if offset == regs::AQ_PROD_DB && device.nic().is_working() {
        admin::take_commands(device, value as u16);
    }
}

pub(crate) fn write(device: &mut dyn Device, region: Region, offset: usize, data: &[u8]) {
    let nic = device.nic_mut();
    match (region, data.try_into().map(u32::from_le_bytes)) {
        (Region::Config, _) if nic.pci.starts_reset(offset, data) => {
            trace!(nic.host, "reset: function level");
            power_cycle(device);
        }
        (Region::Config, _) => {
            // It may turn bus mastering off.
            nic.host.memory.revoke_leases();
            nic.pci.write(offset, data);
        }
        (Region::Descriptors, _) => device.write_descriptors(offset, data),
        (Region::Registers, Ok(value)) => write_register(device, offset, value),
        (Region::Doorbells, Ok(_)) if !nic.is_working() => {}
        (Region::Doorbells, Ok(value)) => device.ring(offset, value),
        (_, Err(_)) => trace!(
            nic.host,
            "ignored a write of {} bytes to {region:?}",
            data.len()
        ),
    }
}
