// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Two NICs, a clock that moves only when told to, and just enough of a driver to use them.
//!
//! The model's tests and fuzzers share it. It uses nothing but the model's public interface.

mod admin;
pub mod fuzz;
mod queues;
mod ram;
pub mod roce;
pub mod wire;

pub use queues::{DEPTH, End, QKEY, part, widen};
pub use ram::{PAGE, RAM_BASE, Ram};

use ferry_abi::{admin::AdminApiVersion, regs};
use ferry_device::{
    Check, Condition, Config, Fault, Finding, InterruptLine, Model, Network, Region,
};
use std::{
    io::{self, Write},
    mem::take,
    sync::{Arc, Mutex},
    time::Duration,
};

/// The most bytes that one call of `Network::run` may deliver: each NIC's budget, and one more turn.
const RUN_LIMIT: u64 = 2 * ((1 << 20) + (520 << 10));

/// A value that the rig shares with the model's callbacks.
#[derive(Clone, Default)]
struct Shared<T>(Arc<Mutex<T>>);

impl<T> Shared<T> {
    fn with<R>(&self, act: impl FnOnce(&mut T) -> R) -> R {
        act(&mut self.0.lock().unwrap())
    }
}

impl Write for Shared<Vec<u8>> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.with(|text| text.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Rig {
    pub network: Arc<Network>,
    pub config: Config,
    pub ram: [Ram; 2],
    pub format: AdminApiVersion,
    now: Shared<Duration>,
    trace: Shared<Vec<u8>>,
    frames: wire::Frames,
    findings: Shared<Vec<Finding>>,
    interrupts: [Shared<Vec<u32>>; 2],
    admin: [admin::Queues; 2],
    progress: Vec<queues::Progress>,
}

/// The address of NIC `nic`, whether or not there is one.
pub fn gid(nic: usize) -> [u8; 16] {
    [
        0xfe,
        0x80,
        0,
        0,
        0,
        0,
        0,
        0,
        0,
        0xfe,
        0x44,
        0xff,
        0xfe,
        0,
        0,
        nic as u8 + 1,
    ]
}

impl Rig {
    /// NICs with their admin queues up, and a trace. `settings` are apart by spaces, and
    /// a first word `roce` picks that device. The word `packets` picks its packet link, and `check`
    /// the checker.
    pub fn new(settings: &str) -> Self {
        Self::seeded(settings, 1)
    }

    pub fn seeded(settings: &str, seed: u64) -> Self {
        let mut rig = Self::cold(settings, seed, 64 << 20);
        rig.start_trace();
        (0..2).for_each(|nic| rig.boot(nic));
        rig
    }

    /// NICs that no driver has touched, each with `ram` bytes of memory.
    pub fn cold(settings: &str, seed: u64, ram: usize) -> Self {
        let (modes, words): (Vec<_>, Vec<_>) = settings
            .split_whitespace()
            .partition(|word| ["packets", "check"].contains(word));
        let config = match words.split_first() {
            Some((&"roce", rest)) => Config::new(Model::Roce, rest),
            _ => Config::new(Model::Efa, &words),
        };
        let config = config.unwrap();
        let now = Shared::<Duration>::default();
        let interrupts = <[Shared<Vec<u32>>; 2]>::default();
        let vectors = config.vectors();
        let lines = interrupts.clone().map(|raised| -> InterruptLine {
            Box::new(move |vector| {
                assert!(vector < vectors, "there is no vector {vector}");
                raised.with(|raised| raised.push(vector));
            })
        });
        let clock = now.clone();
        let clock = Arc::new(move || clock.with(|now| *now));
        let (mut network, frames) = (
            Network::new(&config, seed, clock, lines.into()),
            wire::Frames::default(),
        );
        network = network.with_ethernet(wire::switch(frames.clone()));
        if modes.contains(&"packets") {
            network = network.with_packets();
        }
        let findings = Shared::<Vec<Finding>>::default();
        if modes.contains(&"check") {
            let (checks, found) = (Check::ALL.map(|(check, ..)| check), findings.clone());
            let reporter = Box::new(move |finding| found.with(|found| found.push(finding)));
            network = network.with_checks(&checks, seed, reporter);
        }
        let mut ram = [0, 1].map(|nic| Ram::new(ram, &mut network.memory(nic)));
        let admin = ram.each_mut().map(admin::Queues::new);
        let (trace, progress) = Default::default();
        let mut rig = Self {
            network: Arc::new(network),
            config,
            ram,
            format: AdminApiVersion::V1,
            now,
            trace,
            frames,
            findings,
            interrupts,
            admin,
            progress,
        };
        rig.format = AdminApiVersion::from_register(rig.register(0, regs::VERSION)).unwrap();
        rig
    }

    pub fn start_trace(&mut self) {
        self.network.set_trace(Box::new(self.trace.clone()));
    }

    /// Checks that the trace has had `words` since the last such check.
    #[track_caller]
    pub fn expect_trace(&self, words: &str) {
        let text = String::from_utf8(self.trace.with(take)).unwrap();
        assert!(
            text.contains(words),
            "'{words}' is not in the trace:\n{text}"
        );
    }

    /// What the checker has found since the last call.
    pub fn findings(&self) -> Vec<Finding> {
        self.findings.with(take)
    }

    /// The vectors raised since the last call.
    pub fn interrupts(&self, nic: usize) -> Vec<u32> {
        self.interrupts[nic].with(take)
    }

    pub fn register(&self, nic: usize, offset: usize) -> u32 {
        let mut bytes = [0; 4];
        self.network
            .read(nic, Region::Registers, offset as u64, &mut bytes);
        u32::from_le_bytes(bytes)
    }

    pub fn set_register(&mut self, nic: usize, offset: usize, value: u32) {
        self.network
            .write(nic, Region::Registers, offset as u64, &value.to_le_bytes());
    }

    pub fn set_address(&mut self, nic: usize, offset: usize, address: u64) {
        self.set_register(nic, offset, address as u32);
        self.set_register(nic, offset + 4, (address >> 32) as u32);
    }

    pub fn set_bus_master(&mut self, nic: usize, on: bool) {
        self.network
            .write(nic, Region::Config, 4, &[u8::from(on) << 2]);
    }

    pub fn ring(&mut self, nic: usize, doorbell: u32, value: u32) {
        self.network.write(
            nic,
            Region::Doorbells,
            doorbell.into(),
            &value.to_le_bytes(),
        );
    }

    /// Has an EFA's send and receive doorbells polled. Ringing one then only stores to it.
    pub fn share_doorbells(&mut self) {
        for nic in 0..2 {
            let memory =
                vm_memory::MmapRegion::new(Region::Doorbells.shareable_size(&self.config) as usize);
            self.network
                .share_bar(nic, Region::Doorbells, Arc::new(memory.unwrap()));
        }
    }

    pub fn inject(&mut self, fault: &str) {
        self.network.inject(&Fault::parse(fault, 0..2).unwrap());
    }

    /// Takes a page away from a NIC, or only the right to write to it.
    pub fn withhold(&mut self, nic: usize, address: u64, readable: bool) {
        self.ram[nic].withhold(address, readable, &mut self.network.memory(nic));
    }

    /// A counter, or a line of the census.
    pub fn count(&self, nic: usize, name: &str) -> u64 {
        let mut all = self
            .network
            .counters(nic)
            .into_iter()
            .chain(self.network.object_counts(nic));
        all.find(|entry| entry.0 == name)
            .expect("no such counter")
            .1
    }

    pub fn now(&self) -> Duration {
        self.now.with(|now| *now)
    }

    /// Moves the clock, and does not run the model.
    pub fn skip(&mut self, time: Duration) {
        self.now.with(|now| *now += time);
    }

    /// Runs the model once, and checks that it did a bounded amount of work.
    pub fn step(&mut self) -> Option<Duration> {
        let delivered = |rig: &Self| rig.count(0, "rx_bytes") + rig.count(1, "rx_bytes");
        let before = delivered(self);
        let next = self.network.run();
        self.network.acknowledge_findings(usize::MAX);
        // There is no process to ask about its memory.
        for finding in self.findings.with(take) {
            match finding.condition {
                Some(Condition::Unmapped { wr_number, .. }) => {
                    self.network.release_wr(wr_number);
                }
                _ => self.findings.with(|found| found.push(finding)),
            }
        }
        assert!(
            delivered(self) - before <= RUN_LIMIT,
            "one run did too much"
        );
        next
    }

    /// Lets `micros` pass, and runs the model whenever it asks.
    pub fn pass(&mut self, micros: u64) {
        let end = self.now() + Duration::from_micros(micros);
        while let Some(wait) = self.step().filter(|&wait| self.now() + wait <= end) {
            self.skip(wait);
        }
        self.skip(end - self.now());
    }
}
