// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The model as its owner sees it.

mod checking;
mod explanation;

use crate::{
    bar::Region,
    check::Checker,
    config::{Config, Model},
    efa::Efa,
    fault::{Fault, Kind, Strike},
    link::{Activity, Endpoint, Ethernet, Runner, Switch, Topology},
    memory::GuestMemory,
    nic::{self, Clock, Device, InterruptLine, MessageSink, Nic},
    random::Seed,
    roce::{Roce, Wire},
    trace::{NicName, Trace},
};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use std::{
    io::Write,
    ops::DerefMut,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};
use vm_memory::MmapRegion;

enum Nics {
    Efa(Vec<Endpoint<Efa>>),
    Roce(Vec<Endpoint<Roce>>),
}

/// NICs, numbered from 0, and the link between them. Threads may share it: each NIC has its own
/// lock, and long copies hold none.
///
/// Methods that take a NIC's number panic if there is no such NIC. Nothing that a guest does can
/// make them panic.
pub struct Network {
    clock: Clock,
    nics: Nics,
    /// How many NICs in a row are one guest's.
    per_guest: usize,
    topology: Topology,
    ethernet: Ethernet,
    has_packets: bool,
    /// A fault has been armed that a request sets off.
    has_deferred_faults: AtomicBool,
    checker: Option<Arc<Mutex<Checker>>>,
}

impl Network {
    /// Makes a NIC for each interrupt line. `seed` decides orders and chances.
    pub fn new(config: &Config, seed: u64, clock: Clock, lines: Vec<InterruptLine>) -> Self {
        let count = lines.len();
        let seeds = (0..).map(|index| Seed(seed).branch(index));
        let parts = lines.into_iter().zip(seeds).enumerate();
        let nics = parts.map(|(index, (line, seed))| {
            (Nic::new(index, config, seed, line, clock.clone()), seed)
        });
        let nics = match config.model {
            Model::Efa => Nics::Efa(
                nics.map(|(nic, seed)| Endpoint::new(Efa::new(nic, seed, count)))
                    .collect(),
            ),
            Model::Roce => Nics::Roce(nics.map(|(nic, _)| Endpoint::new(Roce::new(nic))).collect()),
        };
        // One more for an uplink.
        let topology = Topology::new(count + 1);
        Self {
            clock,
            nics,
            per_guest: 1,
            topology,
            ethernet: Ethernet::new(Switch::unplugged(count, None), count),
            has_packets: false,
            has_deferred_faults: false.into(),
            checker: None,
        }
    }

    /// Gives each guest `per_guest` NICs in a row. The first guest has the number `first`.
    pub fn with_guests(self, first: usize, per_guest: usize) -> Self {
        for nic in 0..self.nics() {
            let unit = (per_guest > 1).then_some(nic % per_guest);
            self.lock(nic).nic_mut().host.name = NicName {
                guest: first + nic / per_guest,
                unit,
            };
        }
        Self { per_guest, ..self }
    }

    /// Has each RoCE NIC share a port of `switch`, from 0 on, with its guest's network interface.
    /// One more port may be an uplink.
    ///
    /// The direct link sends there what is not for a neighbouring NIC, such as frames for a router.
    pub fn with_ethernet(self, switch: Switch) -> Self {
        Self {
            ethernet: Ethernet::new(switch, self.nics()),
            ..self
        }
    }

    /// Puts RoCE NICs on the packet link, which sends everything to the switch.
    pub fn with_packets(mut self) -> Self {
        let Nics::Roce(all) = &mut self.nics else {
            panic!("only RoCE has packets")
        };
        for endpoint in all {
            endpoint.device.get_mut().use_wire();
        }
        Self {
            has_packets: true,
            ..self
        }
    }

    /// Whether its NICs are on the packet link.
    pub fn has_packets(&self) -> bool {
        self.has_packets
    }

    /// Passes on frames that have come in at a port of the switch. Then runs the NICs that they have
    /// reached, and says how long it is until [`Self::run`] has more to do because of them.
    pub fn forward<'a>(
        &self,
        port: usize,
        frames: impl Iterator<Item = &'a [u8]>,
    ) -> Option<Duration> {
        let Nics::Roce(all) = &self.nics else {
            return None;
        };
        let mut runner = Runner::new(all, &self.topology, &self.ethernet, (self.clock)());
        Wire::new(&mut runner).forward(port, frames);
        runner
            .into_visited()
            .into_iter()
            .filter_map(|nic| self.run_nic(nic))
            .min()
    }

    fn lock(&self, nic: usize) -> MappedMutexGuard<'_, dyn Device> {
        let mut device: MappedMutexGuard<'_, dyn Device> = match &self.nics {
            Nics::Efa(all) => MutexGuard::map(all[nic].device.lock(), |it| it as &mut dyn Device),
            Nics::Roce(all) => MutexGuard::map(all[nic].device.lock(), |it| it as &mut dyn Device),
        };
        device.nic_mut().host.advance((self.clock)());
        self.activity(nic).set_due(Some(Duration::ZERO));
        device
    }

    /// What can be known of a NIC without its lock.
    pub fn activity(&self, nic: usize) -> &Activity {
        match &self.nics {
            Nics::Efa(all) => &all[nic].activity,
            Nics::Roce(all) => &all[nic].activity,
        }
    }

    /// The time on its clock.
    pub fn now(&self) -> Duration {
        (self.clock)()
    }

    /// Whether a run of one NIC can give another work that its [`Activity`] does not show.
    pub fn needs_whole_runs(&self) -> bool {
        self.checker.is_some() || self.has_deferred_faults.load(Ordering::Relaxed)
    }

    /// From now on, describes commands, requests and completions to `trace`.
    pub fn set_trace(&self, trace: Box<dyn Write + Send>) {
        let trace = Trace::new(trace);
        (0..self.nics()).for_each(|nic| self.lock(nic).nic_mut().host.trace = Some(trace.clone()));
    }

    /// Has `report` called, at most once for each NIC, when a guest's RoCE driver turns out to be
    /// built for another version of the device's interface.
    pub fn on_driver_mismatch(&self, report: MessageSink) {
        for nic in 0..self.nics() {
            self.lock(nic).nic_mut().host.report_driver_mismatch = Some(report.clone());
        }
    }

    /// Has the model look for posts without a pause, for `time` after the last.
    ///
    /// Meanwhile [`Self::run`] asks to be called again within a microsecond, and the RoCE device's
    /// posters need no doorbell.
    pub fn set_linger(&self, time: Duration) {
        (0..self.nics()).for_each(|nic| self.lock(nic).nic_mut().linger = time);
    }

    /// Makes the [shareable](Region::shareable) start of a BAR `memory`, which the guest writes
    /// without telling. This must come before the guest's first access.
    pub fn share_bar(&self, nic: usize, region: Region, memory: Arc<MmapRegion>) {
        self.lock(nic).share_bar(region, memory);
    }

    /// The number of NICs.
    pub fn nics(&self) -> usize {
        match &self.nics {
            Nics::Efa(all) => all.len(),
            Nics::Roce(all) => all.len(),
        }
    }

    /// A NIC's view of its guest's memory. The NIC is locked until the result is dropped.
    pub fn memory(&self, nic: usize) -> impl DerefMut<Target = GuestMemory> {
        MappedMutexGuard::map(self.lock(nic), |device| &mut device.nic_mut().host.memory)
    }

    /// A guest reads. What is not there reads as zero.
    pub fn read(&self, nic: usize, region: Region, offset: u64, data: &mut [u8]) {
        data.fill(0);
        match region {
            Region::Doorbells => self.lock(nic).read_doorbells(offset as usize, data),
            _ => self.lock(nic).nic().read(region, offset as usize, data),
        }
    }

    /// A guest writes.
    pub fn write(&self, nic: usize, region: Region, offset: u64, data: &[u8]) {
        nic::write(&mut *self.lock(nic), region, offset as usize, data);
    }

    /// Resets a NIC as a reset of its machine does.
    pub fn power_cycle(&self, nic: usize) {
        nic::power_cycle(&mut *self.lock(nic));
    }

    /// Does a bounded amount of a NIC's work, and says how long it is until [`Self::run`] has more
    /// to do because of that NIC. If another thread is running the NIC, that one will say.
    pub fn run_nic(&self, nic: usize) -> Option<Duration> {
        self.apply_deferred_faults(nic);
        self.checker
            .iter()
            .for_each(|checker| self.examine_requests(checker));
        let now = (self.clock)();
        let wait = match &self.nics {
            Nics::Efa(all) => Runner::new(all, &self.topology, &self.ethernet, now).run(nic),
            Nics::Roce(all) => Runner::new(all, &self.topology, &self.ethernet, now).run(nic),
        };
        if self.apply_deferred_faults(nic) {
            Some(Duration::ZERO)
        } else {
            wait
        }
    }

    /// Carries out the faults that requests have set off, and says whether there were any.
    fn apply_deferred_faults(&self, nic: usize) -> bool {
        if !self.has_deferred_faults.load(Ordering::Relaxed) {
            return false;
        }
        let due = std::mem::take(&mut self.lock(nic).nic_mut().faults.due);
        let has_any = !due.is_empty();
        due.into_iter().for_each(|strike| self.apply(nic, strike));
        has_any
    }

    /// Runs every NIC, and says how long it is until there is more to do.
    pub fn run(&self) -> Option<Duration> {
        (0..self.nics()).filter_map(|nic| self.run_nic(nic)).min()
    }

    /// Makes a fault happen, or sets it to wait for its occasion.
    pub fn inject(&self, fault: &Fault) {
        if self.has_packets && fault.needs_packets() {
            self.ethernet.expect_faults();
        }
        let is_hit = |nic: &usize| {
            fault
                .guest
                .is_none_or(|guest| guest == nic / self.per_guest)
                && fault.unit.is_none_or(|unit| unit == nic % self.per_guest)
        };
        for nic in (0..self.nics()).filter(is_hit) {
            if fault.is_immediate() {
                let strike = self.lock(nic).nic_mut().faults.strike_now(fault);
                self.apply(nic, strike);
            } else {
                self.has_deferred_faults
                    .fetch_or(fault.kind.is_event(), Ordering::Relaxed);
                self.lock(nic).nic_mut().faults.arm(fault.clone());
            }
        }
    }

    /// Ends all faults, and from now on decides orders and chances as a new network with `seed` would.
    pub fn reseed(&self, seed: u64) {
        for nic in 0..self.nics() {
            let (mut device, seed) = (self.lock(nic), Seed(seed).branch(nic as u64));
            self.topology.bring_up(nic);
            device.set_link(true);
            device.nic_mut().faults.reseed(seed);
            device
                .nic_mut()
                .probe
                .iter_mut()
                .for_each(|probe| probe.reseed(seed));
            device.reseed(seed);
        }
    }

    /// What a NIC is called.
    pub fn name(&self, nic: usize) -> NicName {
        self.lock(nic).nic().host.name
    }

    /// Carries out a fault that happens to a NIC as a whole.
    fn apply(&self, nic: usize, mut strike: Strike) {
        let mut device = self.lock(nic);
        trace!(device.nic().host, "fault {:?}", strike.kind);
        match strike.kind {
            Kind::LinkDown => {
                self.topology.take_down(nic);
                device.set_link(false);
            }
            Kind::LinkUp => {
                self.topology.bring_up(nic);
                device.set_link(true);
            }
            Kind::Unreachable if strike.peer != nic / self.per_guest => {
                let peers = (strike.peer * self.per_guest..).take(self.per_guest);
                peers.for_each(|peer| self.topology.set_cut(nic, peer, true))
            }
            Kind::Fatal => device.nic_mut().fail(),
            Kind::Warning => device.nic_mut().warn(),
            Kind::EventWild => device.nic_mut().report_wild_events(&mut strike),
            Kind::Clear => device.nic_mut().faults.disarm(),
            _ => {}
        }
    }

    /// A NIC's counters, by name. They run on through resets.
    pub fn counters(&self, nic: usize) -> Vec<(&'static str, u64)> {
        self.lock(nic).nic().list_counters()
    }

    /// How many objects of each kind a NIC holds.
    pub fn census(&self, nic: usize) -> Vec<(&'static str, u64)> {
        self.lock(nic)
            .census()
            .into_iter()
            .map(|(kind, count)| (kind, count as u64))
            .collect()
    }

    /// A line about each object that a NIC holds.
    pub fn objects(&self, nic: usize) -> Vec<String> {
        self.lock(nic).describe()
    }
}
