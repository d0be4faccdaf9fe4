// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A test rig for the device model: two NICs, a clock that moves only when told to, and just enough
//! of a driver to use them.
//!
//! The model's tests and its fuzzers share the rig. It uses only the model's public interface. A
//! `nic` argument is 0 or 1, and each of the two NICs has a guest with its own [`Ram`].
//!
//! This file has the NICs, the clock and the registers. [`efa`] and [`roce`] add each device's QPs,
//! and [`wire`] adds access to the Ethernet.
//!
//! Terms of the model that this file uses:
//!
//! - A *run* is one call of `Network::run`, in which each NIC does a bounded amount of work. The
//!   model does nothing between runs but answer the guests' register accesses and arriving frames.
//! - The *trace* is the model's log, with a line of text for each thing that a NIC does.
//! - The *checker* is the part of the model that looks for a program's mistakes under
//!   `ferry run --check`, and a *finding* is its report of one.
//! - The *packet link* makes RoCE NICs exchange real RoCE v2 frames. Without it, they hand data
//!   straight to each other.

mod admin;
pub mod efa;
pub mod fuzz;
mod ram;
mod ring;
pub mod roce;
mod shared;
pub mod wire;

pub use admin::entry_of;
pub use ram::{PAGE_SHIFT, PAGE_SIZE, PageAccess, RAM_BASE, Ram};

use ferry_abi::{Split64, admin::AdminApiVersion, io::Sge, regs};
use ferry_device::{
    Check, Condition, Config, Fault, Finding, InterruptLine, Model, Network, Region,
};
use shared::Shared;
use std::{net::Ipv6Addr, sync::Arc, time::Duration};

/// The indices of the rig's NICs.
pub const NICS: [usize; 2] = [0, 1];

const DEFAULT_RAM_SIZE: usize = 64 << 20;
/// The bytes after which a NIC starts no more work in the present run. This repeats the model's own
/// `RUN_BUDGET`, in `tools/device/src/link/runner.rs`.
const RUN_BUDGET: u64 = 1 << 20;
/// A NIC serves its QPs round robin, and a *turn* is one QP's go. A turn moves up to 256 KiB of
/// requests and 256 KiB of responses, and each may run over by one packet of 4 KiB.
const MAX_DELIVERED_PER_TURN: u64 = 2 * ((256 + 4) << 10);
/// The most bytes that one run may deliver. Each NIC can start a last turn just before it reaches
/// [`RUN_BUDGET`].
const MAX_BYTES_PER_RUN: u64 = NICS.len() as u64 * (RUN_BUDGET + MAX_DELIVERED_PER_TURN);
/// The offset of the command register in PCI configuration space, and its bit for bus mastering.
const PCI_COMMAND: u64 = 4;
const PCI_COMMAND_MASTER: u8 = 1 << 2;

/// Returns the GID that the NIC with the index `nic` has, or would have if it existed. The GID is
/// the link-local IPv6 address for the NIC's MAC address, and ends in the index plus 1.
pub fn gid(nic: usize) -> [u8; 16] {
    Ipv6Addr::new(0xfe80, 0, 0, 0, 0x00fe, 0x44ff, 0xfe00, nic as u16 + 1).octets()
}

/// Returns `length` bytes of `sge`, from `offset` on. The result may reach beyond `sge`.
pub fn sub_sge(sge: Sge, offset: u64, length: u32) -> Sge {
    Sge {
        length,
        addr: Split64::new(sge.addr.get() + offset),
        ..sge
    }
}

/// The settings of a rig, parsed from the words that [`Rig::new`] describes.
struct Settings {
    config: Config,
    has_packet_link: bool,
    has_checker: bool,
}

impl Settings {
    fn parse(text: &str) -> Self {
        let mut model = Model::Efa;
        let mut has_packet_link = false;
        let mut has_checker = false;
        let mut device_settings = Vec::new();
        for word in text.split_whitespace() {
            match word {
                "roce" => model = Model::Roce,
                "packets" => has_packet_link = true,
                "check" => has_checker = true,
                setting => device_settings.push(setting),
            }
        }
        Self {
            config: Config::new(model, &device_settings).unwrap(),
            has_packet_link,
            has_checker,
        }
    }
}

/// Returns an interrupt line that appends each vector to `raised`.
fn recording_interrupt_line(raised: Shared<Vec<u32>>, vector_count: u32) -> InterruptLine {
    Box::new(move |vector| {
        assert!(vector < vector_count, "there is no vector {vector}");
        raised.lock().push(vector);
    })
}

/// Two emulated NICs with their guests' memory, and a record of all that the NICs report.
pub struct Rig {
    pub network: Arc<Network>,
    pub config: Config,
    pub ram: [Ram; 2],
    /// The format of the admin queue's entries, as the NICs report it.
    pub admin_format: AdminApiVersion,
    /// The simulated time.
    now: Shared<Duration>,
    trace: Shared<Vec<u8>>,
    captured_frames: Shared<Vec<Vec<u8>>>,
    findings: Shared<Vec<Finding>>,
    /// For each NIC, the MSI-X vectors that it has raised.
    interrupts: [Shared<Vec<u32>>; 2],
    admin_queues: [admin::AdminQueues; 2],
    /// The driver's state for each [`efa::Endpoint`].
    efa_queues: Vec<efa::QueueState>,
}

impl Rig {
    /// Returns a rig whose NICs have their admin queues up and their trace on.
    ///
    /// `settings` are words, separated by spaces. `roce` selects the RoCE device instead of EFA,
    /// `packets` its packet link, and `check` the checker. All others are as for `ferry run --set`.
    pub fn new(settings: &str) -> Self {
        const ARBITRARY_SEED: u64 = 1;
        Self::with_seed(settings, ARBITRARY_SEED)
    }

    /// Like [`Self::new`], with a `seed` for the model's random choices.
    pub fn with_seed(settings: &str, seed: u64) -> Self {
        let mut rig = Self::powered_on(settings, seed, DEFAULT_RAM_SIZE);
        rig.start_trace();
        for nic in NICS {
            rig.boot(nic);
        }
        rig
    }

    /// Returns a rig whose NICs no driver has touched. Each guest has `ram_size` bytes of memory.
    pub fn powered_on(settings: &str, seed: u64, ram_size: usize) -> Self {
        let Settings {
            config,
            has_packet_link,
            has_checker,
        } = Settings::parse(settings);
        let now: Shared<Duration> = Shared::default();
        let interrupts: [Shared<Vec<u32>>; 2] = Default::default();
        let captured_frames: Shared<Vec<Vec<u8>>> = Shared::default();
        let findings: Shared<Vec<Finding>> = Shared::default();

        let clock_time = now.clone();
        let clock = Arc::new(move || *clock_time.lock());
        let lines = interrupts
            .clone()
            .map(|raised| recording_interrupt_line(raised, config.vectors()));
        let mut network = Network::new(&config, seed, clock, lines.into());
        network = network.with_ethernet(wire::capturing_switch(captured_frames.clone()));
        if has_packet_link {
            network = network.with_packets();
        }
        if has_checker {
            let all_checks = Check::ALL.map(|(check, ..)| check);
            let reported = findings.clone();
            let reporter = Box::new(move |finding| reported.lock().push(finding));
            network = network.with_checks(&all_checks, seed, reporter);
        }

        let mut ram = NICS.map(|nic| Ram::new(ram_size, &mut network.memory(nic)));
        let admin_queues = ram.each_mut().map(admin::AdminQueues::allocate);
        let mut rig = Self {
            network: Arc::new(network),
            config,
            ram,
            admin_format: AdminApiVersion::V1,
            now,
            trace: Shared::default(),
            captured_frames,
            findings,
            interrupts,
            admin_queues,
            efa_queues: Vec::new(),
        };
        // Both NICs have the same settings, so NIC 0 answers for both.
        let version = rig.read_register(0, regs::VERSION);
        rig.admin_format = AdminApiVersion::from_register(version).unwrap();
        rig
    }

    /// Starts to record the trace, for [`Self::expect_trace`].
    pub fn start_trace(&mut self) {
        self.network.set_trace(Box::new(self.trace.clone()));
    }

    /// Asserts that the text `expected` has appeared in the trace since the last call.
    #[track_caller]
    pub fn expect_trace(&self, expected: &str) {
        let trace = String::from_utf8(self.trace.take()).unwrap();
        assert!(
            trace.contains(expected),
            "'{expected}' is not in the trace:\n{trace}"
        );
    }

    /// Returns what the checker has found since the last call.
    pub fn take_findings(&self) -> Vec<Finding> {
        self.findings.take()
    }

    /// Returns the interrupt vectors that a NIC has raised since the last call.
    pub fn take_interrupts(&self, nic: usize) -> Vec<u32> {
        self.interrupts[nic].take()
    }

    pub fn read_register(&self, nic: usize, offset: usize) -> u32 {
        let mut bytes = [0; 4];
        self.network
            .read(nic, Region::Registers, offset as u64, &mut bytes);
        u32::from_le_bytes(bytes)
    }

    pub fn write_register(&mut self, nic: usize, offset: usize, value: u32) {
        self.network
            .write(nic, Region::Registers, offset as u64, &value.to_le_bytes());
    }

    /// Writes a 64-bit address to the pair of registers at `offset`, low half first.
    pub fn write_address_register(&mut self, nic: usize, offset: usize, address: u64) {
        self.write_register(nic, offset, address as u32);
        self.write_register(nic, offset + size_of::<u32>(), (address >> 32) as u32);
    }

    /// Returns whether a NIC's status register reports a fatal error.
    pub fn has_fatal_error(&self, nic: usize) -> bool {
        self.read_register(nic, regs::DEV_STS) & regs::DEV_STS_FATAL_ERROR != 0
    }

    pub fn enable_bus_master(&mut self, nic: usize) {
        self.network
            .write(nic, Region::Config, PCI_COMMAND, &[PCI_COMMAND_MASTER]);
    }

    pub fn disable_bus_master(&mut self, nic: usize) {
        self.network.write(nic, Region::Config, PCI_COMMAND, &[0]);
    }

    /// Writes `value` at `offset` in the doorbell BAR.
    pub fn ring_doorbell(&mut self, nic: usize, offset: u32, value: u32) {
        self.network
            .write(nic, Region::Doorbells, offset.into(), &value.to_le_bytes());
    }

    /// Makes EFA's send and receive doorbells shared memory. Ringing a doorbell then only stores a
    /// value, which the NIC finds when it polls.
    pub fn share_doorbells(&mut self) {
        let size = Region::Doorbells.shareable_size(&self.config) as usize;
        for nic in NICS {
            let memory = vm_memory::MmapRegion::new(size).unwrap();
            self.network
                .share_bar(nic, Region::Doorbells, Arc::new(memory));
        }
    }

    /// Injects a fault, which is written as for `ferry run --fault`.
    pub fn inject(&mut self, fault: &str) {
        self.network
            .inject(&Fault::parse(fault, 0..NICS.len()).unwrap());
    }

    /// Limits a NIC's access to the page with `address`. The page is filled with a known pattern,
    /// so that [`Ram::check_canaries`] can tell whether the NIC has written to it.
    pub fn restrict_page(&mut self, nic: usize, address: u64, access: PageAccess) {
        self.ram[nic].restrict_page(address, access, &mut self.network.memory(nic));
    }

    /// Returns the contents of `sge`, whose address must be a DMA address.
    pub fn read(&self, nic: usize, sge: Sge) -> Vec<u8> {
        self.ram[nic].read(sge.addr.get(), sge.length as usize)
    }

    /// Writes `bytes` to the start of `sge`, whose address must be a DMA address.
    pub fn write(&self, nic: usize, sge: Sge, bytes: &[u8]) {
        self.ram[nic].write(sge.addr.get(), bytes);
    }

    /// Fills `sge` with a test pattern, and returns the bytes written. No byte of the pattern is 0,
    /// so it differs from fresh memory. Its period of 251 is prime, so neighbouring pages differ.
    pub fn fill(&self, nic: usize, sge: Sge) -> Vec<u8> {
        let bytes: Vec<u8> = (1..=251).cycle().take(sge.length as usize).collect();
        self.write(nic, sge, &bytes);
        bytes
    }

    /// Returns a NIC's statistics counter with `name`. If `name` is a kind of object, such as `qp`,
    /// returns how many such objects the NIC has.
    pub fn counter(&self, nic: usize, name: &str) -> u64 {
        let counters = self.network.counters(nic);
        let object_counts = self.network.object_counts(nic);
        for (counter_name, value) in counters.into_iter().chain(object_counts) {
            if counter_name == name {
                return value;
            }
        }
        panic!("there is no counter {name}");
    }

    pub fn now(&self) -> Duration {
        *self.now.lock()
    }

    /// Moves the clock on, without running the model.
    pub fn advance_clock(&mut self, time: Duration) {
        *self.now.lock() += time;
    }

    /// Runs the model once, and asserts that the run has done a bounded amount of work. Returns the
    /// time until the model needs its next run, or `None` if the model is idle.
    pub fn run_once(&mut self) -> Option<Duration> {
        let bytes_before = self.delivered_bytes();
        let next_run = self.network.run();
        // The checker holds new WRs back while many findings are unacknowledged, so acknowledge all
        // of them, however many there are.
        self.network.acknowledge_findings(usize::MAX);
        // Some findings are mistakes only if the process has unmapped its memory, and the checker
        // holds their WR until it is told whether that is so. The rig has no process, so such a
        // finding is dropped and its WR released. All other findings are put back for
        // `take_findings`.
        for finding in self.findings.take() {
            match finding.condition {
                Some(Condition::Unmapped { wr_number, .. }) => {
                    self.network.release_wr(wr_number);
                }
                _ => self.findings.lock().push(finding),
            }
        }
        let delivered = self.delivered_bytes() - bytes_before;
        assert!(
            delivered <= MAX_BYTES_PER_RUN,
            "one run has delivered {delivered} bytes"
        );
        next_run
    }

    fn delivered_bytes(&self) -> u64 {
        NICS.iter().map(|&nic| self.counter(nic, "rx_bytes")).sum()
    }

    /// Lets `micros` microseconds pass, and runs the model each time that it has work due.
    pub fn run_for_us(&mut self, micros: u64) {
        let end = self.now() + Duration::from_micros(micros);
        while let Some(wait) = self.run_once() {
            if self.now() + wait > end {
                break;
            }
            self.advance_clock(wait);
        }
        self.advance_clock(end - self.now());
    }
}
