// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! [`Network`], the interface between this crate and its *owner*, the program that embeds it
//! (`ferry device`, in `tools/server`). A network is a set of emulated NICs, and the link between
//! them.
//!
//! On the *direct link*, a sender hands each message to the receiving NIC, with no packets. On the
//! *packet link*, RoCE NICs exchange Ethernet frames. A NIC does its work only in a *run*, which is
//! a call of [`Network::run_nic`].

mod checking;
mod explanation;
mod injection;

use crate::{
    bar::Region,
    check::Checker,
    config::{Config, Model},
    efa::Efa,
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

/// The NICs of a network, which are all of one kind.
enum Nics {
    Efa(Vec<Endpoint<Efa>>),
    Roce(Vec<Endpoint<Roce>>),
}

/// NICs, numbered from 0 across all guests, and the link between them.
///
/// Threads may share a network. Each NIC has its own lock, and long copies hold none.
///
/// A method that takes a NIC's number panics if there is no such NIC. Nothing that a guest does can
/// make a method panic.
pub struct Network {
    clock: Clock,
    nics: Nics,
    /// A guest's NICs have consecutive numbers.
    nics_per_guest: usize,
    topology: Topology,
    ethernet: Ethernet,
    has_packets: bool,
    /// Whether a fault of a whole device, such as `link-down`, has ever been set to wait for a send
    /// WR to trigger it.
    has_deferred_faults: AtomicBool,
    /// The state of `ferry run --check`, or `None` without that option.
    checker: Option<Arc<Mutex<Checker>>>,
}

/// Returns the seed of NIC `nic` in a network with the seed `seed`.
fn nic_seed(seed: u64, nic: usize) -> Seed {
    Seed(seed).branch(nic as u64)
}

impl Network {
    /// Makes a network with one NIC for each interrupt line, on the direct link. `seed` determines
    /// every random decision.
    pub fn new(config: &Config, seed: u64, clock: Clock, lines: Vec<InterruptLine>) -> Self {
        let nic_count = lines.len();
        let mut nics = match config.model {
            Model::Efa => Nics::Efa(Vec::new()),
            Model::Roce => Nics::Roce(Vec::new()),
        };
        for (index, line) in lines.into_iter().enumerate() {
            let seed = nic_seed(seed, index);
            let nic = Nic::new(index, config, seed, line, clock.clone());
            match &mut nics {
                Nics::Efa(endpoints) => {
                    endpoints.push(Endpoint::new(Efa::new(nic, seed, nic_count)))
                }
                Nics::Roce(endpoints) => endpoints.push(Endpoint::new(Roce::new(nic))),
            }
        }
        Self {
            clock,
            nics,
            nics_per_guest: 1,
            // The extra entry is for the switch's uplink, the port to a tap interface of the host.
            topology: Topology::new(nic_count + 1),
            ethernet: Ethernet::new(Switch::unplugged(nic_count, None), nic_count),
            has_packets: false,
            has_deferred_faults: AtomicBool::new(false),
            checker: None,
        }
    }

    /// Assigns the NICs to guests, `nics_per_guest` to each. The guests are numbered from
    /// `first_guest`.
    pub fn with_guests(self, first_guest: usize, nics_per_guest: usize) -> Self {
        for nic in 0..self.nic_count() {
            self.lock(nic).nic_mut().host.name = NicName {
                guest: first_guest + nic / nics_per_guest,
                unit: (nics_per_guest > 1).then_some(nic % nics_per_guest),
            };
        }
        Self {
            nics_per_guest,
            ..self
        }
    }

    /// Connects RoCE NICs to `switch`. NIC N shares the switch's port N with its guest's network
    /// interface, and one further port may be an uplink, to a tap interface of the host.
    ///
    /// The direct link uses the switch too, for whatever no NIC would take straight from the
    /// switch, such as frames for a router.
    pub fn with_ethernet(self, switch: Switch) -> Self {
        Self {
            ethernet: Ethernet::new(switch, self.nic_count()),
            ..self
        }
    }

    /// Puts RoCE NICs on the packet link, where all their traffic goes through the switch as
    /// frames.
    ///
    /// # Panics
    ///
    /// Panics if the NICs are EFAs.
    pub fn with_packets(mut self) -> Self {
        let Nics::Roce(endpoints) = &mut self.nics else {
            panic!("only RoCE has packets")
        };
        for endpoint in endpoints {
            endpoint.device.get_mut().use_wire();
        }
        self.has_packets = true;
        self
    }

    /// Returns whether the NICs are on the packet link.
    pub fn has_packets(&self) -> bool {
        self.has_packets
    }

    /// Returns the number of NICs.
    pub fn nic_count(&self) -> usize {
        match &self.nics {
            Nics::Efa(endpoints) => endpoints.len(),
            Nics::Roce(endpoints) => endpoints.len(),
        }
    }

    /// Returns a NIC's name in messages.
    pub fn name(&self, nic: usize) -> NicName {
        self.lock(nic).nic().host.name
    }

    /// Returns the time on the network's clock.
    pub fn now(&self) -> Duration {
        (self.clock)()
    }

    /// Locks a NIC. The NIC is marked as due for a run, since the caller may give it work.
    fn lock(&self, nic: usize) -> MappedMutexGuard<'_, dyn Device> {
        let mut device: MappedMutexGuard<'_, dyn Device> = match &self.nics {
            Nics::Efa(endpoints) => {
                MutexGuard::map(endpoints[nic].device.lock(), |efa| efa as &mut dyn Device)
            }
            Nics::Roce(endpoints) => {
                MutexGuard::map(endpoints[nic].device.lock(), |roce| roce as &mut dyn Device)
            }
        };
        device.nic_mut().host.advance(self.now());
        self.activity(nic).set_due(Some(Duration::ZERO));
        device
    }

    /// Returns when a NIC has work, without taking the NIC's lock.
    pub fn activity(&self, nic: usize) -> &Activity {
        match &self.nics {
            Nics::Efa(endpoints) => &endpoints[nic].activity,
            Nics::Roce(endpoints) => &endpoints[nic].activity,
        }
    }

    /// Returns whether the owner has to run all NICs each time, because a run of one NIC can give
    /// another NIC work that its [`Activity`] does not show.
    pub fn must_run_all_nics(&self) -> bool {
        self.checker.is_some() || self.has_deferred_faults.load(Ordering::Relaxed)
    }

    /// Has every admin command, WR and completion described in a line to `writer`.
    pub fn set_trace(&self, writer: Box<dyn Write + Send>) {
        let trace = Trace::new(writer);
        for nic in 0..self.nic_count() {
            self.lock(nic).nic_mut().host.trace = Some(trace.clone());
        }
    }

    /// Has `report` called, at most once for each NIC, when a guest's RoCE driver turns out to be
    /// built for another version of the device's interface.
    pub fn on_driver_mismatch(&self, report: MessageSink) {
        for nic in 0..self.nic_count() {
            self.lock(nic).nic_mut().host.report_driver_mismatch = Some(report.clone());
        }
    }

    /// Has each NIC busy-poll for new WRs for `time` after its last WR.
    ///
    /// During that time [`Self::run`] asks to be called again within a microsecond, and a program
    /// on the RoCE device need not ring a doorbell.
    pub fn set_busy_poll_time(&self, time: Duration) {
        for nic in 0..self.nic_count() {
            self.lock(nic).nic_mut().busy_poll_time = time;
        }
    }

    /// Backs the [shareable](Region::shareable_size) start of a BAR with `memory`, which the guest
    /// writes without a call of [`Self::write`]. Call `share_bar` before the guest's first access.
    pub fn share_bar(&self, nic: usize, region: Region, memory: Arc<MmapRegion>) {
        self.lock(nic).share_bar(region, memory);
    }

    /// Returns a NIC's view of its guest's memory. The NIC is locked until the result is dropped.
    pub fn memory(&self, nic: usize) -> impl DerefMut<Target = GuestMemory> {
        MappedMutexGuard::map(self.lock(nic), |device| &mut device.nic_mut().host.memory)
    }

    /// Handles a guest's read of a PCI region. An offset where there is nothing reads as zero.
    pub fn read(&self, nic: usize, region: Region, offset: u64, data: &mut [u8]) {
        nic::mmio::read(&*self.lock(nic), region, offset as usize, data);
    }

    /// Handles a guest's write to a PCI region.
    pub fn write(&self, nic: usize, region: Region, offset: u64, data: &[u8]) {
        nic::mmio::write(&mut *self.lock(nic), region, offset as usize, data);
    }

    /// Resets a NIC and its PCI configuration space, as a reset of its machine does.
    pub fn power_cycle(&self, nic: usize) {
        nic::mmio::power_cycle(&mut *self.lock(nic));
    }

    /// Forwards frames that have entered the switch at `port`, and runs the NICs that they reach.
    /// Returns how long it is until those NICs need [`Self::run`].
    pub fn forward<'a>(
        &self,
        port: usize,
        frames: impl Iterator<Item = &'a [u8]>,
    ) -> Option<Duration> {
        let Nics::Roce(endpoints) = &self.nics else {
            return None;
        };
        let mut runner = Runner::new(endpoints, &self.topology, &self.ethernet, self.now());
        Wire::new(&mut runner).forward(port, frames);
        self.run_nics(runner.into_visited())
    }

    /// Does a bounded amount of a NIC's work. Returns how long it is until that NIC, or a peer that
    /// it has sent to, needs [`Self::run`].
    ///
    /// If another thread is running the NIC, this returns `None`, and the other thread's call
    /// returns the wait.
    pub fn run_nic(&self, nic: usize) -> Option<Duration> {
        self.apply_deferred_faults(nic);
        // Under `--check`, a new WR waits until the checker has looked at its peer.
        self.examine_posted_wrs();
        let now = self.now();
        let wait = match &self.nics {
            Nics::Efa(endpoints) => {
                Runner::new(endpoints, &self.topology, &self.ethernet, now).run(nic)
            }
            Nics::Roce(endpoints) => {
                Runner::new(endpoints, &self.topology, &self.ethernet, now).run(nic)
            }
        };
        // The run may have fetched a WR that triggers a fault, whose effects need a further run.
        let applied_faults = self.apply_deferred_faults(nic);
        if applied_faults > 0 {
            Some(Duration::ZERO)
        } else {
            wait
        }
    }

    /// Runs every NIC, and returns how long it is until the next call is needed.
    pub fn run(&self) -> Option<Duration> {
        self.run_nics(0..self.nic_count())
    }

    /// Runs each of `nics`, and returns the shortest wait.
    fn run_nics(&self, nics: impl IntoIterator<Item = usize>) -> Option<Duration> {
        nics.into_iter().filter_map(|nic| self.run_nic(nic)).min()
    }

    /// Returns a NIC's statistics counters, by name. A reset does not clear them.
    pub fn counters(&self, nic: usize) -> Vec<(&'static str, u64)> {
        self.lock(nic).nic().list_counters()
    }

    /// Returns how many objects of each kind a NIC has.
    pub fn object_counts(&self, nic: usize) -> Vec<(&'static str, u64)> {
        let counts = self.lock(nic).object_counts();
        counts
            .into_iter()
            .map(|(kind, count)| (kind, count as u64))
            .collect()
    }

    /// Returns a line about each object that a NIC has.
    pub fn describe_objects(&self, nic: usize) -> Vec<String> {
        self.lock(nic).describe_objects()
    }
}
