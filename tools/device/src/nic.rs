// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What both devices share. Each part owns its objects and the commands that concern them.

mod admin;
mod counters;
mod device;
mod eq;
mod events;
mod features;
mod host;
mod mr;
pub(crate) mod pages;
mod pci;
mod registers;
mod ring;
mod scheduler;
mod use_counts;
mod wait;

pub(crate) use admin::Exchange;
pub(crate) use counters::{Counter, Frames};
pub(crate) use device::{Device, power_cycle, write};
pub(crate) use features::give_feature;
pub(crate) use host::Host;
pub use host::{Clock, InterruptLine, MessageSink};
pub(crate) use mr::{Mr, Mrs, RegionId};
pub(crate) use ring::Ring;
pub(crate) use scheduler::{Scheduler, Ticket};
pub(crate) use use_counts::UseCounts;
pub(crate) use wait::Wait;

use crate::{
    bar::Region,
    check::Probe,
    config::{Config, Model},
    error::Refusal,
    fault::{Faults, Site},
    random::Seed,
};
use ferry_abi::{
    admin::{DeregMr, QpState},
    regs,
};
use std::time::Duration;
use zerocopy::IntoBytes;

/// The start of every NIC's address: link-local, then a locally administered interface.
const GID_PREFIX: [u8; 14] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0xfe, 0x44, 0xff, 0xfe, 0];
/// A wait that lasts only until the NIC is next run.
pub(crate) const NEXT_RUN: Duration = Duration::from_nanos(1);

pub(crate) struct Nic {
    pub(crate) host: Host,
    pub(crate) config: Config,
    pub(crate) counters: counters::Counters,
    pub(crate) faults: Faults,
    /// `None` unless programs are checked.
    pub(crate) probe: Option<Probe>,
    /// How long after its last work a queue is still watched without a pause.
    pub(crate) linger: Duration,
    /// The number of resets so far.
    pub(crate) epoch: u32,
    serial: u64,
    pci: pci::ConfigSpace,

    // A reset forgets the rest.
    registers: registers::Registers,
    admin: admin::AdminQueue,
    events: events::AsyncEvents,
    pub(crate) eqs: eq::Eqs,
    pub(crate) uars: UseCounts,
    pub(crate) pds: UseCounts,
    pub(crate) mrs: Mrs,
    pub(crate) scheduler: Scheduler,
}

/// Whether a driver may move a QP between two states.
pub(crate) fn may_go(from: QpState, to: QpState) -> bool {
    use QpState::*;
    matches!(
        (from, to),
        (_, Reset)
            | (Init | Rtr | Rts | Sqd | Sqe | Error, Error)
            | (Reset | Init, Init)
            | (Init, Rtr)
            | (Rtr | Rts | Sqd | Sqe, Rts)
            | (Rts | Sqd, Sqd)
    )
}

/// The number that the NIC with this built-in address has, if the network has so many.
pub(crate) fn owner_of(gid: [u8; 16]) -> Option<usize> {
    let number = usize::from(u16::from_be_bytes([gid[14], gid[15]])).checked_sub(1)?;
    gid.starts_with(&GID_PREFIX).then_some(number)
}

impl Nic {
    pub(crate) fn new(
        index: usize,
        config: &Config,
        seed: Seed,
        interrupt: InterruptLine,
        clock: Clock,
    ) -> Self {
        Self {
            host: Host::new(index, interrupt, clock),
            config: config.clone(),
            counters: counters::Counters::new(config),
            faults: Faults::new(seed),
            probe: None,
            linger: Duration::ZERO,
            epoch: 0,
            serial: 0,
            pci: pci::ConfigSpace::new(config),
            registers: Default::default(),
            admin: Default::default(),
            events: Default::default(),
            eqs: eq::Eqs::new(config),
            uars: UseCounts::new("UAR", config.max_uar),
            pds: UseCounts::new("PD", config.max_pd),
            mrs: Mrs::new(config),
            scheduler: Default::default(),
        }
    }

    fn reset(&mut self) {
        self.host.memory.revoke_leases();
        self.probe.iter_mut().for_each(|probe| probe.forget(None));
        self.epoch = self.epoch.wrapping_add(1);
        (self.registers, self.admin, self.events, self.scheduler) = Default::default();
        (self.eqs, self.mrs) = (eq::Eqs::new(&self.config), Mrs::new(&self.config));
        self.uars.clear();
        self.pds.clear();
    }

    /// Its built-in address.
    pub(crate) fn gid(&self) -> [u8; 16] {
        let mut gid = [0; 16];
        gid[..14].copy_from_slice(&GID_PREFIX);
        gid[14..].copy_from_slice(&(self.host.index as u16 + 1).to_be_bytes());
        gid
    }

    /// A number that this NIC has not given before, even before a reset.
    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Whether the NIC may touch memory, and so do anything at all.
    pub(crate) fn is_working(&self) -> bool {
        self.pci.is_bus_master() && self.registers.is_ready()
    }

    /// Whether the NIC has stopped, but goes on without a reset once it may touch memory again.
    pub(crate) fn is_paused(&self) -> bool {
        !self.pci.is_bus_master() && self.registers.is_ready()
    }

    /// Whether the NIC answers peers.
    pub(crate) fn is_online(&self) -> bool {
        self.is_working() && self.admin.is_set_up()
    }

    /// Deregisters a region, unless it `is_busy`.
    pub(crate) fn deregister(
        &mut self,
        command: &DeregMr,
        is_busy: impl FnOnce(&Mr, &Host) -> bool,
    ) -> Result<(), Refusal> {
        self.mrs
            .deregister(command, &mut self.pds, |mr| is_busy(mr, &self.host))?;
        self.probe
            .iter_mut()
            .for_each(|probe| probe.deregister(command.lkey.0));
        Ok(())
    }

    fn admin_timeout_units(&self) -> u32 {
        self.config
            .admin_timeout_units(self.faults.has_had_admin_faults())
    }

    fn register(&self, offset: usize) -> u32 {
        self.registers
            .read(offset, &self.config, self.admin_timeout_units())
    }

    pub(crate) fn read(&self, region: Region, offset: usize, data: &mut [u8]) {
        match (region, data.len()) {
            (Region::Config, _) => self.pci.read(offset, data),
            (Region::Registers, 4) => data.copy_from_slice(&self.register(offset).to_le_bytes()),
            _ => {}
        }
    }

    /// Stores a register, and does what that starts, unless it involves a device's own objects.
    fn set_register(&mut self, offset: usize, value: u32) {
        self.registers.set(offset, value);
        match offset {
            regs::MMIO_REG_READ if self.pci.is_bus_master() => self.answer_read(value),
            regs::AQ_CAPS | regs::ACQ_CAPS => self.set_up_admin_queue(offset),
            regs::AENQ_CAPS => self.set_up_async_events(),
            _ if !self.is_working() => {}
            regs::AENQ_CONS_DB => self.check_event_doorbell(value),
            regs::INTR_MASK => self.raise_held_interrupt(),
            regs::EQ_DB if value & regs::EQ_DB_ARM != 0 => {
                self.eqs.arm(regs::EQ_DB_EQN.get(value), &self.host);
            }
            _ => {}
        }
    }

    fn answer_read(&mut self, request: u32) {
        let offset = regs::MMIO_REG_READ_REG_OFF.get(request);
        if self.faults.strike(Site::RegisterRead).is_some() {
            return trace!(self.host, "fault: the read of {offset:#x} is not answered");
        }
        let response = regs::MmioReadResp {
            req_id: regs::MMIO_REG_READ_REQ_ID.get(request) as u16,
            reg_off: offset as u16,
            reg_val: self.register(offset as usize),
        };
        let address = self.registers.address(regs::MMIO_RESP);
        if let Err(why) = self.host.memory.publish(address, response.as_bytes(), 0) {
            trace!(self.host, "cannot answer a register read: {why}");
        }
    }

    pub(crate) fn run_timers(&mut self) {
        self.send_late_completions();
        self.keep_alive();
    }

    /// When a timer or a queue is next due.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        let timers = [self.admin.deadline(), self.events.deadline()];
        let timers = timers.into_iter().flatten().filter(|_| self.is_working());
        timers.chain(self.scheduler.deadline(self.host.now)).min()
    }

    pub(crate) fn list_counters(&self) -> Vec<(&'static str, u64)> {
        let mut counters = self.counters.list(self.config.model);
        counters.push(("dma_faults", self.host.memory.faults().0));
        counters.push(("injected_faults", self.faults.struck()));
        if self.config.model == Model::Roce {
            counters.extend(self.counters.list_port());
        }
        counters
    }

    /// The counts of UARs, PDs, regions, their pages and event queues.
    pub(crate) fn census(&self) -> [(&'static str, usize); 5] {
        [
            ("uar", self.uars.len()),
            ("pd", self.pds.len()),
            ("mr", self.mrs.len()),
            ("mr_pages", self.mrs.pages() as usize),
            ("eq", self.eqs.len()),
        ]
    }
}
