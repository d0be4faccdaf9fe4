// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The hostile guest that all fuzzers play, and the steps that do not depend on its objects.
//!
//! The *rig* is the test bench of the device model: two emulated NICs, 0 and 1, each with a guest's
//! memory, and a simulated clock. `input` is the fuzzer's input, read as a series of choices:
//! `below(n)` gives a number below `n`, `one_in(n)` is true once in `n` times, and `pick` takes one
//! of a list, in which a repeated entry is more likely. Numbers that have no comment are arbitrary.

use super::{
    input::{Input, RAM_SIZE},
    invariants::{self, COMMON_LIMITS, EFA_LIMITS, ROCE_LIMITS},
};
use crate::{
    NICS, Rig,
    ram::{PAGE_SIZE, PageAccess},
};
use ferry_abi::{event::AenqGroup, regs};
use ferry_device::{Fault, Region};
use std::time::Duration;
use zerocopy::IntoBytes;

const MAX_STEPS: usize = 400;

/// The variants of EFA, written as for `ferry run --set`. Each input picks two.
const EFA_SETTINGS: &[&str] = &[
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

/// The faults that can be injected, written as for `ferry run --fault`. The `wild` ones make the
/// NIC report garbage.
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

/// A rig, and the input that chooses what is done to it. One `Guest` drives both NICs.
pub(super) struct Guest<'a> {
    pub(super) rig: Rig,
    pub(super) input: Input<'a>,
    /// On both NICs, the address of a page that lists scattered pages. The list's first entry is
    /// the list's own address, so the page also serves as an indirect page list, whose entries
    /// point to further lists.
    pub(super) page_list: u64,
}

impl<'a> Guest<'a> {
    pub(super) fn with_efa(input: &'a [u8]) -> Self {
        let mut input = Input(input);
        let first_variant = input.pick(EFA_SETTINGS);
        let second_variant = input.pick(EFA_SETTINGS);
        let mut guest = Self::new(
            input,
            format!("{COMMON_LIMITS} {EFA_LIMITS} {first_variant} {second_variant}"),
        );
        let shares_doorbells = guest.input.one_in(4);
        if shares_doorbells {
            guest.rig.share_doorbells();
        }
        guest
    }

    /// `link` is `packets` if the NICs are to exchange real RoCE v2 frames, or empty if they are to
    /// hand data straight to each other.
    pub(super) fn with_roce(input: &'a [u8], link: &str) -> Self {
        Self::new(
            Input(input),
            format!("roce {link} {COMMON_LIMITS} {ROCE_LIMITS}"),
        )
    }

    fn new(mut input: Input<'a>, mut settings: String) -> Self {
        let seed = input.byte();
        // One input in four turns on the checker, which looks for a program's mistakes under
        // `ferry run --check`.
        if seed % 4 == 3 {
            settings += " check";
        }
        let mut rig = Rig::powered_on(&settings, seed.into(), RAM_SIZE as usize);
        let has_trace = input.one_in(8);
        if has_trace {
            rig.start_trace();
        }
        // Both guests have made the same allocations, and so get the same address.
        let mut page_list = 0;
        for ram in &mut rig.ram {
            page_list = ram.alloc(PAGE_SIZE);
            // A stride of 129 pages visits each of the next 500 pages, in a scattered order.
            let entry_count = PAGE_SIZE / size_of::<u64>() as u64;
            let pages: Vec<u64> = (0..entry_count)
                .map(|index| page_list + index * 129 % 500 * PAGE_SIZE)
                .collect();
            ram.write(page_list, pages.as_bytes());
        }
        Self {
            rig,
            input,
            page_list,
        }
    }

    pub(super) fn boot(&mut self) {
        for nic in NICS {
            self.rig.boot(nic);
            self.rig.enable_events(nic, AenqGroup::EFA_GROUPS);
        }
    }

    /// Takes steps until the input ends, and then checks the invariants.
    pub(super) fn run(mut self, mut step: impl FnMut(&mut Self)) -> Rig {
        for _ in 0..MAX_STEPS {
            if self.input.is_exhausted() {
                break;
            }
            step(&mut self);
        }
        self.wait();
        invariants::check(&mut self.rig);
        self.rig
    }

    pub(super) fn pick_nic(&mut self) -> usize {
        self.input.pick(&NICS)
    }

    /// Advances the clock, and lets the NICs do the work that is due. The times to choose from lie
    /// on both sides of the NICs' various timeouts.
    pub(super) fn wait(&mut self) {
        let micros = self
            .input
            .pick(&[0, 1, 100, 250, 13_000, 60_000, 1_100_000]);
        self.rig.advance_clock(Duration::from_micros(micros));
        self.rig.run_once();
    }

    /// Does something to a NIC from outside its queues: resets it, takes its memory away,
    /// overwrites that memory, or injects a fault.
    pub(super) fn disturb(&mut self) {
        let nic = self.pick_nic();
        match self.input.below(12) {
            0 => self.rig.boot(nic),
            1 => self.rig.network.power_cycle(nic),
            2 => match self.input.below(2) {
                0 => self.rig.enable_bus_master(nic),
                _ => self.rig.disable_bus_master(nic),
            },
            3 | 4 => {
                let page = self.input.page();
                let access = self
                    .input
                    .pick(&[PageAccess::ReadOnly, PageAccess::Unmapped]);
                self.rig.restrict_page(nic, page, access);
            }
            5 => {
                let page = self.input.page();
                self.rig.ram[nic].write(page, &self.input.bytes::<32>());
            }
            6 | 7 => self.wait(),
            _ => self.inject_fault(nic),
        }
    }

    fn inject_fault(&mut self, nic: usize) {
        let kind = self.input.pick(FAULTS);
        let trigger = self.input.pick(&["", ",nth=3", ",percent=50"]);
        // Not every kind of fault takes every trigger.
        if let Ok(fault) = Fault::parse(&format!("{kind},guest={nic}{trigger}"), 0..NICS.len()) {
            self.rig.network.inject(&fault);
        }
    }

    /// Writes to any register, or just past the last.
    pub(super) fn write_register(&mut self) {
        let nic = self.pick_nic();
        let register_count = regs::SIZE / size_of::<u32>();
        let offset = self.input.below(register_count + 1) * size_of::<u32>();
        let value = match self.input.below(4) {
            0 => {
                let address = self.input.address();
                self.rig.write_address_register(nic, offset, address);
                return;
            }
            // A value for the capability register of an admin ring: an entry size and a depth.
            1 => {
                let entry_size: u32 = self.input.pick(&[64, 128]);
                let depth = 1 << self.input.below(16);
                regs::AQ_ENTRY_SIZE.put(entry_size) | depth
            }
            2 => u32::from(self.input.byte()) << self.input.pick(&[0, 16, 24]),
            _ => self.input.number() as u32,
        };
        self.rig.write_register(nic, offset, value);
    }

    /// Writes and then reads any number of bytes, anywhere in a BAR or in configuration space.
    pub(super) fn access_any_region(&mut self) {
        let nic = self.pick_nic();
        let region = self.input.pick(&[
            Region::Config,
            Region::Registers,
            Region::SendQueues,
            Region::Doorbells,
        ]);
        let offset = self.input.number();
        let mut bytes = self.input.bytes::<8>();
        let length = self.input.pick(&[4, 0, 1, 2, 3, 8]);
        self.rig
            .network
            .write(nic, region, offset, &bytes[..length]);
        self.rig
            .network
            .read(nic, region, offset, &mut bytes[..length]);
    }
}
