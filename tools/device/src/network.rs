// SPDX-License-Identifier: GPL-2.0

//! The model as its owner sees it.

use crate::{
    config::Config,
    delivery::Courier,
    fabric::Fabric,
    fault::{Fault, Faults, Kind},
    memory::GuestMemory,
    nic::Nic,
    pci::Region,
    world::World,
};
use std::{io::Write, sync::Arc, time::Duration};
use vm_memory::MmapRegion;

/// Tells the time since any fixed moment.
pub type Clock = Box<dyn Fn() -> Duration + Send>;

/// Raises the MSI-X vector that it is given.
pub type InterruptLine = Box<dyn Fn(u32) + Send>;

/// The most work that one call of [`Network::run`] does, in bytes moved.
const RUN_BUDGET: usize = 1 << 20;
/// What a turn costs, however little it moves.
const TURN_COST: usize = 4096;

/// NICs, numbered from 0, and the fabric between them.
///
/// Methods that take a NIC's number panic if there is no such NIC. Nothing that a guest does can
/// make them panic.
pub struct Network {
    clock: Clock,
    world: World,
    fabric: Fabric,
    nics: Vec<Nic>,
    courier: Courier,
}

impl Network {
    /// Makes a NIC for each interrupt line. `seed` decides orders and chances.
    pub fn new(config: &Config, seed: u64, clock: Clock, lines: Vec<InterruptLine>) -> Self {
        Self {
            world: World {
                now: clock(),
                linger: Duration::ZERO,
                last_work: Duration::ZERO,
                nics: lines.len(),
                faults: Faults::new(seed, lines.len()),
                trace: None,
            },
            clock,
            fabric: Fabric::new(seed),
            nics: (lines.into_iter().enumerate())
                .map(|(index, line)| Nic::new(index, config, line))
                .collect(),
            courier: Courier::default(),
        }
    }

    /// From now on, describes commands, requests and completions to `trace`.
    pub fn set_trace(&mut self, trace: Box<dyn Write + Send>) {
        self.world.trace = Some(trace);
    }

    /// Has the model look for posts without a pause, for `time` after the last.
    ///
    /// Meanwhile [`Self::run`] asks to be called again within a microsecond, and the RoCE device's
    /// posters need no doorbell.
    pub fn set_linger(&mut self, time: Duration) {
        self.world.linger = time;
    }

    /// Makes the [shareable](Region::shareable) start of a BAR `memory`, which the guest writes
    /// without telling. This must come before the guest's first access.
    pub fn share_bar(&mut self, nic: usize, region: Region, memory: Arc<MmapRegion>) {
        self.nics[nic].share_bar(region, memory);
    }

    /// The number of NICs.
    pub fn nics(&self) -> usize {
        self.nics.len()
    }

    /// A NIC's view of its guest's memory.
    pub fn memory(&mut self, nic: usize) -> &mut GuestMemory {
        &mut self.nics[nic].memory
    }

    /// A guest reads. What is not there reads as zero.
    pub fn read(&self, nic: usize, region: Region, offset: u64, data: &mut [u8]) {
        data.fill(0);
        self.nics[nic].read(region, offset as usize, data);
    }

    /// A guest writes.
    pub fn write(&mut self, nic: usize, region: Region, offset: u64, data: &[u8]) {
        self.world.now = (self.clock)();
        self.nics[nic].write(region, offset as usize, data, &mut self.world, &mut self.fabric);
    }

    /// Resets a NIC as a reset of its machine does.
    pub fn power_cycle(&mut self, nic: usize) {
        self.nics[nic].power_cycle(&mut self.fabric);
    }

    /// Does a bounded amount of the work that is due, and says how long it is until there is more.
    pub fn run(&mut self) -> Option<Duration> {
        let now = (self.clock)();
        self.world.now = now;
        for (nic, fault) in std::mem::take(&mut self.world.faults.due) {
            self.befall(nic, &fault);
        }
        for nic in &mut self.nics {
            nic.tick(&mut self.world, &mut self.fabric);
        }
        let mut spent = 0;
        while spent < RUN_BUDGET {
            let Some(ticket) = self.fabric.next(now) else { break };
            let (nics, world, fabric) = (&mut self.nics, &mut self.world, &mut self.fabric);
            spent += TURN_COST + self.courier.turn(ticket, nics, world, fabric);
        }
        if spent > 0 {
            self.world.last_work = now;
        }
        for nic in self.nics.iter_mut().filter(|nic| nic.is_working()) {
            nic.announce_news(&mut self.world);
        }
        let timers = self.nics.iter().filter_map(Nic::deadline);
        let waits = timers.chain(self.fabric.deadline(now)).map(|due| due.saturating_sub(now));
        waits.chain(self.nics.iter().filter_map(|nic| nic.next_poll(&self.world))).min()
    }

    /// Makes a fault happen, or sets it to wait for its occasion.
    pub fn inject(&mut self, fault: &Fault) {
        self.world.now = (self.clock)();
        for nic in (0..self.nics.len()).filter(|&nic| fault.guest.is_none_or(|guest| guest == nic))
        {
            if fault.is_immediate() {
                self.befall(nic, fault);
            } else {
                self.nics[nic].has_admin_faults |= fault.kind.is_admin();
                self.world.faults.arm(nic, fault.clone());
            }
        }
    }

    fn befall(&mut self, nic: usize, fault: &Fault) {
        trace!(self.world, nic, "fault {:?}", fault.kind);
        match fault.kind {
            Kind::LinkDown => {
                self.fabric.take_down(nic);
                self.nics[nic].set_link(false);
            }
            Kind::LinkUp => {
                self.fabric.mend(nic);
                self.nics[nic].set_link(true);
            }
            Kind::Unreachable if fault.peer != nic => self.fabric.cut(nic, fault.peer),
            Kind::Fatal => self.nics[nic].fail(&mut self.world),
            Kind::Warning => self.nics[nic].warn(&mut self.world),
            Kind::EventWild => self.nics[nic].report_nonsense(&mut self.world),
            Kind::Clear => self.world.faults.disarm(nic),
            _ => {}
        }
    }

    /// A NIC's counters, by name. They run on through resets.
    pub fn counters(&self, nic: usize) -> Vec<(&'static str, u64)> {
        let mut counters = self.nics[nic].counters.list(self.nics[nic].config.model);
        counters.push(("dma_faults", self.nics[nic].memory.faults().0));
        counters.push(("injected_faults", self.world.faults.struck(nic)));
        counters
    }

    /// How many objects of each kind a NIC holds.
    pub fn census(&self, nic: usize) -> Vec<(&'static str, u64)> {
        self.nics[nic].census()
    }

    /// A line about each object that a NIC holds.
    pub fn objects(&self, nic: usize) -> Vec<String> {
        self.nics[nic].describe()
    }
}
