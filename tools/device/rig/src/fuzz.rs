// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The fuzzers. Each reads its input as the steps of a hostile guest or peer, and returns the rig.
//!
//! Whatever the steps, the model must not panic, write where it may not, hold more than its limits,
//! do unbounded work in one run, or be left in a state that a reset does not cure.

mod commands;
mod input;
mod packets;
mod requests;
mod roce;

use crate::{End, PAGE, RAM_BASE, Rig};
use ferry_abi::{admin::*, event::AenqGroup, io::Sge, regs};
use ferry_device::Region;
use input::Input;
use std::time::Duration;
use zerocopy::IntoBytes;

const RAM_SIZE: u64 = 4 << 20;
const MAX_STEPS: usize = 400;
/// Small, so that a few steps reach them.
const LIMITS: &str = "max-qp=6 max-cq=6 max-pd=6 max-mr=12 max-uar=6 max-eq=2 page-budget=2048";
const EFA_LIMITS: &str = "max-ah=6 max-counter=3 peer-timeout-ms=100";
const ROCE_LIMITS: &str = "max-srq=6 max-mw=6 max-xrcd=6 max-qp=8";

/// The most of a line of the census that those limits allow.
fn most(kind: &str) -> u64 {
    match kind {
        "mr_pages" | "queue_pages" => 2048,
        "group" => 1024,
        "mr" => 12,
        "qp" => 8,
        "eq" => 2,
        _ => 6,
    }
}

const SETTINGS: &[&str] = &[
    "admin-format=0.1",
    "admin-format=0.2",
    "reorder=off",
    "wide-ids=on in-order-128=on",
    "unsolicited-write=off rnr-retry=off",
    "sub-cqs=1",
    "sub-cqs=3",
    "max-tx-batch=4",
    "mtu=256 max-inline=8 max-send-sge=1",
    "max-recv-sge=1",
    "max-rdma-size=4096",
    "",
];

const FAULTS: &[&str] = &[
    "admin-fail",
    "admin-delay,ms=5",
    "admin-drop",
    "admin-repeat",
    "admin-corrupt",
    "admin-wrong-id",
    "admin-wild",
    "completion-wild",
    "request-fail,err=7",
    "delay,ms=3",
    "rnr",
    "ud-loss",
    "packet-loss",
    "packet-duplicate",
    "packet-reorder",
    "packet-corrupt",
    "event-wild",
    "warning",
    "link-down",
    "unreachable,peer=1",
    "link-up",
    "fatal",
    "clear",
];

/// An end, and more memory of its PD.
#[derive(Clone, Copy)]
struct Participant {
    end: End,
    /// Longer than a segment, and made of pages.
    large: Sge,
    fast: Key,
}

struct Guest<'a> {
    rig: Rig,
    input: Input<'a>,
    parties: Vec<Participant>,
    roce_parties: Vec<roce::Participant>,
    /// On both NICs, a list of pages whose first is the list itself, so it also serves as a chunk.
    list: u64,
    /// The latest frames.
    overheard: Vec<Vec<u8>>,
}

/// Accesses to every region, mostly to registers, from power-on or from a running admin queue.
pub fn registers(bytes: &[u8]) -> Rig {
    let mut guest = Guest::new(bytes);
    if guest.input.below(4) > 0 {
        guest.boot();
    }
    guest.play(|guest| match guest.input.below(8) {
        0 => guest.upset(),
        1 => guest.command(),
        2 => guest.access(),
        _ => guest.register(),
    })
}

/// Admin commands, mostly valid, with or without objects to start from.
pub fn admin(bytes: &[u8]) -> Rig {
    let mut guest = Guest::new(bytes);
    guest.boot();
    if guest.input.below(2) > 0 {
        guest.connect();
    }
    guest.play(|guest| match guest.input.below(16) {
        0 => guest.upset(),
        _ => guest.command(),
    })
}

/// Descriptors and doorbells, mostly valid, on connected QPs.
pub fn descriptors(bytes: &[u8]) -> Rig {
    let mut guest = Guest::new(bytes);
    guest.boot();
    guest.connect();
    guest.play(|guest| match guest.input.below(32) {
        0 => guest.upset(),
        1 => guest.command(),
        2..=7 => guest.wait(),
        _ => guest.work(),
    })
}

/// The RoCE device's own commands and descriptors, mostly valid, on connected QPs.
pub fn roce(bytes: &[u8]) -> Rig {
    let mut guest = Guest::with(Input(bytes), &format!("roce {LIMITS} {ROCE_LIMITS}"));
    guest.boot();
    guest
        .rig
        .network
        .set_busy_poll_time(Duration::from_micros(guest.input.pick(&[0, 200])));
    guest.roce_connect();
    guest.play(|guest| match guest.input.below(32) {
        0 => guest.upset(),
        1 | 2 => guest.roce_command(),
        3 | 4 => guest.wait(),
        _ => guest.roce_work(),
    })
}

/// Frames from another machine, mostly with a good CRC, amid the traffic of connected QPs.
pub fn packets(bytes: &[u8]) -> Rig {
    let mut guest = Guest::with(
        Input(bytes),
        &format!("roce packets {LIMITS} {ROCE_LIMITS}"),
    );
    guest.boot();
    guest.roce_connect();
    guest.play(|guest| {
        guest.overhear();
        match guest.input.below(32) {
            0 => guest.upset(),
            1 => guest.roce_command(),
            2 | 3 => guest.wait(),
            4..=15 => guest.forge(),
            _ => guest.roce_work(),
        }
    })
}

impl<'a> Guest<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        let mut input = Input(bytes);
        let settings = format!(
            "{LIMITS} {EFA_LIMITS} {} {}",
            input.pick(SETTINGS),
            input.pick(SETTINGS)
        );
        let mut guest = Self::with(input, &settings);
        if guest.input.below(4) == 3 {
            guest.rig.share_doorbells();
        }
        guest
    }

    fn with(mut input: Input<'a>, settings: &str) -> Self {
        let seed = input.byte();
        let settings = format!("{settings} {}", if seed % 4 == 3 { "check" } else { "" });
        let mut rig = Rig::cold(&settings, seed.into(), RAM_SIZE as usize);
        if input.below(8) == 7 {
            rig.start_trace();
        }
        let [list, _] = rig.ram.each_mut().map(|ram| ram.alloc(PAGE));
        let pages: Vec<u64> = (0..PAGE / 8).map(|n| list + n * 129 % 500 * PAGE).collect();
        rig.ram
            .iter()
            .for_each(|ram| ram.write(list, pages.as_bytes()));
        Self {
            rig,
            input,
            parties: Vec::new(),
            roce_parties: Vec::new(),
            list,
            overheard: Vec::new(),
        }
    }

    fn boot(&mut self) {
        for nic in 0..2 {
            self.rig.boot(nic);
            self.rig.enable_events(nic, AenqGroup::EFA_GROUPS);
        }
    }

    fn play(mut self, step: impl Fn(&mut Self)) -> Rig {
        for _ in 0..MAX_STEPS {
            if self.input.0.is_empty() {
                break;
            }
            step(&mut self);
        }
        self.wait();
        let mut rig = self.rig;
        for nic in 0..2 {
            rig.ram[nic].check_canaries();
            let census = rig.network.object_counts(nic);
            for &(kind, count) in &census {
                assert!(count <= most(kind), "{count} of {kind}");
            }
            let counted = census
                .iter()
                .filter(|line| !line.0.ends_with("_pages"))
                .map(|line| line.1);
            let listed = rig
                .network
                .describe_objects(nic)
                .into_iter()
                .filter(|line| !line.starts_with("gid"));
            assert_eq!(listed.count() as u64, counted.sum::<u64>());
        }
        // Faults that requests have set off must not strike after the reset.
        rig.step();
        for nic in 0..2 {
            rig.boot(nic);
            assert!(
                rig.network
                    .object_counts(nic)
                    .iter()
                    .all(|line| line.1 == 0)
            );
            assert_eq!(rig.register(nic, regs::DEV_STS), regs::DEV_STS_READY);
        }
        if rig.network.has_packets() {
            // A frame that a fault holds back is on the wire, and not in a NIC.
            rig.skip(Duration::from_millis(1));
        }
        assert_eq!(rig.step(), None, "work outlived a reset");
        rig
    }

    fn wait(&mut self) {
        let micros = self
            .input
            .pick(&[0, 1, 100, 250, 13_000, 60_000, 1_100_000]);
        self.rig.skip(Duration::from_micros(micros));
        self.rig.step();
    }

    /// What happens to a NIC from outside its queues.
    fn upset(&mut self) {
        let nic = self.input.below(2);
        match self.input.below(12) {
            0 => self.rig.boot(nic),
            1 => self.rig.network.power_cycle(nic),
            2 => self.rig.set_bus_master(nic, self.input.below(2) == 0),
            3 | 4 => self
                .rig
                .withhold(nic, self.input.page(), self.input.below(2) == 0),
            5 => self.rig.ram[nic].write(self.input.page(), &self.input.array::<32>()),
            6 | 7 => self.wait(),
            _ => {
                let (kind, when) = (self.input.pick(FAULTS), ["", ",nth=3", ",percent=50"]);
                let text = format!("{kind},guest={nic}{}", self.input.pick(&when));
                // Not every kind takes a chance.
                if let Ok(fault) = ferry_device::Fault::parse(&text, 0..2) {
                    self.rig.network.inject(&fault);
                }
            }
        }
    }

    fn register(&mut self) {
        let (nic, offset) = (
            self.input.below(2),
            self.input.below(regs::SIZE / 4 + 1) * 4,
        );
        let value = match self.input.below(4) {
            0 => return self.rig.set_address(nic, offset, self.input.address()),
            1 => (self.input.pick(&[64, 128]) << 16) | (1 << self.input.below(16)),
            2 => u32::from(self.input.byte()) << self.input.pick(&[0, 16, 24]),
            _ => self.input.number() as u32,
        };
        self.rig.set_register(nic, offset, value);
    }

    /// A read and a write of any size, anywhere.
    fn access(&mut self) {
        let regions = [
            Region::Config,
            Region::Registers,
            Region::SendQueues,
            Region::Doorbells,
        ];
        let (nic, region) = (self.input.below(2), self.input.pick(&regions));
        let (offset, mut bytes) = (self.input.number(), self.input.array::<8>());
        let bytes = &mut bytes[..self.input.pick(&[4, 0, 1, 2, 3, 8])];
        self.rig.network.write(nic, region, offset, bytes);
        self.rig.network.read(nic, region, offset, bytes);
    }
}
