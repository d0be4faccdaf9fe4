// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What the two emulated NICs, the EFA and the RoCE device, have in common: the PCI function, its
//! registers, the admin queue, events, PDs, UARs (user access regions) and MRs.
//!
//! A [`Nic`] is only that common part. Each kind of device has an `Adapter`, which adds its CQs and
//! other objects to a `Nic`. The whole device, `Efa` or `Roce`, is an `Adapter` and the QPs. It
//! implements [`Device`] so that the shared code can call it.

mod admin;
mod command;
mod counters;
mod device;
mod eq;
mod events;
mod features;
mod host;
pub(crate) mod mmio;
mod mr;
pub(crate) mod pages;
mod pci;
mod registers;
mod ring;
mod scheduler;
mod use_counts;
mod wait;

pub(crate) use command::AdminCommand;
pub(crate) use counters::{Counter, FrameCounters, NakCounters};
pub(crate) use device::{Device, LinkState, PollScope};
pub(crate) use features::reply_with_feature;
pub(crate) use host::Host;
pub use host::{Clock, InterruptLine, MessageSink};
pub(crate) use mr::{LOCAL_READ, Mr, MrId, MrTable};
pub(crate) use ring::Ring;
pub(crate) use scheduler::{Scheduler, WorkItem};
pub(crate) use use_counts::UseCounts;
pub(crate) use wait::{PendingSend, QpWait};

use crate::{
    check::NicChecker,
    config::{Config, Model},
    error::AdminError,
    fault::FaultInjector,
    random::Seed,
};
use ferry_abi::admin::{DeregMr, QpState};
use std::time::Duration;

/// The start of every NIC's built-in GID, `fe80::fe:44ff:fe00:X`: a link-local address with a
/// locally administered interface ID. X is the NIC's index plus 1.
const GID_PREFIX: [u8; 14] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0xfe, 0x44, 0xff, 0xfe, 0];
/// The shortest wait, which lasts until the NIC's next run. A run is one call in which a thread
/// does some of the NIC's work. A wait of zero would be served within the present run.
pub(crate) const NEXT_RUN: Duration = Duration::from_nanos(1);

/// The state that a NIC of either kind has.
pub(crate) struct Nic {
    /// What the NIC is plugged into: its guest's memory, an interrupt line, a clock and a log.
    pub(crate) host: Host,
    pub(crate) config: Config,
    pub(crate) counters: counters::Counters,
    pub(crate) faults: FaultInjector,
    /// Finds programs' mistakes for `ferry run --check`. `None` without that option.
    pub(crate) checker: Option<NicChecker>,
    /// How long after its last WR a send queue is polled without a pause.
    pub(crate) busy_poll_time: Duration,
    pub(crate) reset_count: u32,
    last_serial: u64,
    pci: pci::ConfigSpace,

    // A reset clears the fields from `registers` to `scheduler`.
    registers: registers::Registers,
    admin: admin::AdminQueue,
    events: events::AsyncEvents,
    pub(crate) eqs: eq::EqTable,
    /// The user access regions. Each is one process's part of the doorbell BAR.
    pub(crate) uars: UseCounts,
    pub(crate) pds: UseCounts,
    pub(crate) mrs: MrTable,
    pub(crate) scheduler: Scheduler,
}

/// Returns whether a driver may move a QP from the state `from` to the state `to`.
pub(crate) fn is_valid_transition(from: QpState, to: QpState) -> bool {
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

/// Returns the index of the NIC whose built-in GID is `gid`. The caller has to check that the
/// network has so many NICs.
pub(crate) fn nic_index_of_gid(gid: [u8; 16]) -> Option<usize> {
    let [prefix @ .., high, low] = gid;
    if prefix != GID_PREFIX {
        return None;
    }
    usize::from(u16::from_be_bytes([high, low])).checked_sub(1)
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
            faults: FaultInjector::new(seed),
            checker: None,
            busy_poll_time: Duration::ZERO,
            reset_count: 0,
            last_serial: 0,
            pci: pci::ConfigSpace::new(config),
            registers: Default::default(),
            admin: Default::default(),
            events: Default::default(),
            eqs: eq::EqTable::new(config),
            uars: UseCounts::new("UAR", config.max_uar),
            pds: UseCounts::new("PD", config.max_pd),
            mrs: MrTable::new(config),
            scheduler: Default::default(),
        }
    }

    fn reset(&mut self) {
        // No copy to or from the guest's memory may outlast the reset.
        self.host.memory.revoke_grants();
        if let Some(checker) = &mut self.checker {
            checker.forget_all();
        }
        self.reset_count = self.reset_count.wrapping_add(1);
        self.registers = Default::default();
        self.admin = Default::default();
        self.events = Default::default();
        self.scheduler = Default::default();
        self.eqs = eq::EqTable::new(&self.config);
        self.mrs = MrTable::new(&self.config);
        self.uars.clear();
        self.pds.clear();
    }

    /// Returns the NIC's built-in GID. This GID is an EFA's only address, and its second half is
    /// either device's node GUID, unless `--set node-guid=off` makes an EFA's 0.
    pub(crate) fn gid(&self) -> [u8; 16] {
        let mut gid = [0; 16];
        let (prefix, number) = gid.split_at_mut(GID_PREFIX.len());
        prefix.copy_from_slice(&GID_PREFIX);
        number.copy_from_slice(&(self.host.index as u16 + 1).to_be_bytes());
        gid
    }

    /// Returns a number that this NIC has never returned before, not even before a reset.
    pub(crate) fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Returns whether the NIC can work: it may do DMA, is not being reset, and has not failed.
    pub(crate) fn is_working(&self) -> bool {
        self.pci.is_bus_master() && self.registers.is_ready()
    }

    /// Returns whether only bus mastering keeps the NIC from working. The NIC then resumes its
    /// work, without a reset, once bus mastering is on again.
    pub(crate) fn is_paused(&self) -> bool {
        !self.pci.is_bus_master() && self.registers.is_ready()
    }

    /// Returns whether the NIC answers its peers: it is working, and a driver has set up its admin
    /// queue.
    pub(crate) fn is_online(&self) -> bool {
        self.is_working() && self.admin.is_set_up()
    }

    /// Deregisters an MR, unless the device's `is_busy` returns true for it.
    pub(crate) fn dereg_mr(
        &mut self,
        command: &DeregMr,
        is_busy: impl FnOnce(&Mr, &Host) -> bool,
    ) -> Result<(), AdminError> {
        self.mrs
            .deregister(command, &mut self.pds, |mr| is_busy(mr, &self.host))?;
        if let Some(checker) = &mut self.checker {
            checker.on_dereg_mr(command.lkey.0);
        }
        Ok(())
    }

    pub(crate) fn run_timers(&mut self) {
        self.send_delayed_completions();
        self.send_keep_alive_if_due();
    }

    /// Returns when the next timer or send queue is due.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        let queues = self.scheduler.deadline(self.host.now);
        if !self.is_working() {
            return queues;
        }
        let deadlines = [queues, self.admin.deadline(), self.events.deadline()];
        deadlines.into_iter().flatten().min()
    }

    /// Returns every statistics counter with its name, for `ferry ctl counters`.
    pub(crate) fn list_counters(&self) -> Vec<(&'static str, u64)> {
        let mut counters = self.counters.list(self.config.model);
        counters.push(("dma_faults", self.host.memory.faults().count));
        counters.push(("injected_faults", self.faults.injection_count()));
        if self.config.model == Model::Roce {
            counters.extend(self.counters.list_port());
        }
        counters
    }

    /// Returns how many UARs, PDs, MRs, pages of MRs and EQs the NIC has, each with its name.
    pub(crate) fn object_counts(&self) -> [(&'static str, usize); 5] {
        [
            ("uar", self.uars.len()),
            ("pd", self.pds.len()),
            ("mr", self.mrs.len()),
            ("mr_pages", self.mrs.total_pages() as usize),
            ("eq", self.eqs.len()),
        ]
    }
}
