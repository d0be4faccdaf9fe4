// SPDX-License-Identifier: GPL-2.0

//! One adapter. Its parts are in the modules below, each with the commands that concern it.

mod admin;
mod counters;
pub(crate) mod efa;
mod events;
mod features;
mod inventory;
mod mr;
mod pages;
mod pd;
mod registers;
mod ring;
pub(crate) mod roce;
mod uar;

pub(crate) use counters::Counter;

use crate::{
    config::{Config, Model},
    fabric::Fabric,
    memory::GuestMemory,
    network::InterruptLine,
    pci::{ConfigSpace, Region},
    table::Table,
    world::World,
};
use efa::{ah, cq, qp};
use ferry_abi::admin::QpState;
use std::{sync::Arc, time::Duration};
use vm_memory::MmapRegion;

/// The start of every NIC's address: link-local, then a locally administered interface.
const GID_PREFIX: [u8; 14] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0xfe, 0x44, 0xff, 0xfe, 0];

pub(crate) struct Nic {
    index: usize,
    pub(crate) config: Config,
    pub(crate) memory: GuestMemory,
    pub(crate) counters: counters::Counters,
    /// The number of resets so far.
    pub(crate) epoch: u32,
    interrupt: InterruptLine,
    link_up: bool,
    /// An admin fault has been injected, which shortens the timeout that the device names.
    pub(crate) has_admin_faults: bool,
    /// The descriptor BAR. Only the pages that are used take memory.
    descriptor_bar: Option<Arc<MmapRegion>>,
    polling: Option<efa::Polling>,
    pci: ConfigSpace,
    /// The serial number of the next request.
    serial: u64,
    state: State,
}

/// All that a reset forgets.
struct State {
    registers: registers::Registers,
    admin: admin::AdminQueue,
    events: events::AsyncEvents,
    descriptors: uar::DescriptorBar,
    uars: Table<uar::Uar>,
    pds: Table<pd::Pd>,
    ahs: Table<ah::Ah>,
    mrs: Table<mr::Mr>,
    mr_pages: u64,
    eqs: Table<events::Eq>,
    cqs: Table<cq::Cq>,
    qps: Table<qp::Qp>,
    roce: roce::State,
}

impl State {
    fn new(config: &Config) -> Self {
        Self {
            registers: Default::default(),
            admin: Default::default(),
            events: Default::default(),
            descriptors: uar::DescriptorBar::new(Region::Descriptors.size(config)),
            uars: Table::new("UAR", config.max_uar),
            pds: Table::new("PD", config.max_pd),
            ahs: Table::new("AH", config.max_ah),
            mrs: Table::new("MR", config.max_mr),
            mr_pages: 0,
            eqs: Table::new("EQ", config.max_eq),
            cqs: Table::new("CQ", config.max_cq),
            qps: Table::new("QP", config.max_qp),
            roce: roce::State::new(config),
        }
    }
}

/// Whether a driver may move a QP between two states.
fn may_go(from: QpState, to: QpState) -> bool {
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

impl Nic {
    pub(crate) fn new(index: usize, config: &Config, interrupt: InterruptLine) -> Self {
        Self {
            index,
            config: config.clone(),
            memory: GuestMemory::default(),
            counters: Default::default(),
            epoch: 0,
            interrupt,
            link_up: true,
            has_admin_faults: false,
            descriptor_bar: MmapRegion::new(Region::Descriptors.size(config) as usize)
                .ok()
                .map(Arc::new),
            polling: None,
            pci: ConfigSpace::new(config),
            serial: 0,
            state: State::new(config),
        }
    }

    fn gid(&self) -> [u8; 16] {
        let mut gid = [0; 16];
        gid[..14].copy_from_slice(&GID_PREFIX);
        gid[14..].copy_from_slice(&(self.index as u16 + 1).to_be_bytes());
        gid
    }

    /// The number that the NIC with this address has, if the network has so many.
    pub(crate) fn owner_of(gid: [u8; 16]) -> Option<usize> {
        let number = usize::from(u16::from_be_bytes([gid[14], gid[15]])).checked_sub(1)?;
        gid.starts_with(&GID_PREFIX).then_some(number)
    }

    /// Whether the NIC may touch memory, and so do anything at all.
    pub(crate) fn is_working(&self) -> bool {
        self.pci.is_bus_master() && self.state.registers.is_ready()
    }

    /// Whether the NIC has stopped, but goes on without a reset once it may touch memory again.
    pub(crate) fn is_paused(&self) -> bool {
        !self.pci.is_bus_master() && self.state.registers.is_ready()
    }

    /// Whether the NIC answers peers.
    pub(crate) fn is_online(&self) -> bool {
        self.is_working() && self.state.admin.is_set_up()
    }

    fn reset(&mut self, fabric: &mut Fabric) {
        self.state = State::new(&self.config);
        self.epoch = self.epoch.wrapping_add(1);
        fabric.cancel(|source| source.nic == self.index);
    }

    pub(crate) fn power_cycle(&mut self, fabric: &mut Fabric) {
        self.reset(fabric);
        self.pci = ConfigSpace::new(&self.config);
    }

    pub(crate) fn share_bar(&mut self, region: Region, memory: Arc<MmapRegion>) {
        match region {
            Region::Descriptors => self.descriptor_bar = Some(memory),
            Region::Doorbells => self.polling = Some(efa::Polling::new(memory)),
            _ => {}
        }
    }

    pub(crate) fn read(&self, region: Region, offset: usize, data: &mut [u8]) {
        match (region, data.len()) {
            (Region::Config, _) => self.pci.read(offset, data),
            (Region::Registers, 4) => data.copy_from_slice(&self.register(offset).to_le_bytes()),
            _ => {}
        }
    }

    pub(crate) fn write(
        &mut self,
        region: Region,
        offset: usize,
        data: &[u8],
        world: &mut World,
        fabric: &mut Fabric,
    ) {
        match (region, data.try_into().map(u32::from_le_bytes)) {
            (Region::Config, _) if self.pci.starts_reset(offset, data) => {
                trace!(world, self.index, "reset: function level");
                self.power_cycle(fabric);
            }
            (Region::Config, _) => self.pci.write(offset, data),
            (Region::Descriptors, _) => self.write_descriptors(offset, data),
            (Region::Registers, Ok(value)) => self.set_register(offset, value, world, fabric),
            (Region::Doorbells, Ok(_)) if !self.is_working() => {}
            (Region::Doorbells, Ok(value)) => match self.config.model {
                Model::Efa => self.ring(offset, value, world, fabric),
                Model::Roce => self.ring_roce(offset, value, world, fabric),
            },
            (_, Err(_)) => {
                trace!(world, self.index, "ignored a write of {} bytes to {region:?}", data.len());
            }
        }
    }

    /// Does what the time calls for.
    pub(crate) fn tick(&mut self, world: &mut World, fabric: &mut Fabric) {
        if self.is_working() {
            self.poll_doorbells(false, world, fabric);
        }
        if self.deadline().is_some_and(|due| due <= world.now) {
            self.send_late_completions(world);
            self.keep_alive(world);
        }
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        let timers = [self.state.admin.deadline(), self.state.events.deadline()];
        timers.into_iter().flatten().min().filter(|_| self.is_working())
    }
}
