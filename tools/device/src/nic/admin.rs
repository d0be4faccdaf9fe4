// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The admin queue: takes commands, has them carried out, and completes them.

use super::{Counter, Device, Nic, Ring, features};
use crate::{
    error::{Refusal, check},
    fault::{Kind, Site, Strike},
    trace::{NicName, Trace},
};
use ferry_abi::{admin::*, regs};
use std::time::Duration;
use zerocopy::{FromBytes, IntoBytes};

/// The most completions that faults may hold back at once.
const MAX_LATE: usize = 4096;

#[derive(Default)]
pub(super) struct AdminQueue {
    submissions: Option<Ring>,
    completions: Option<Ring>,
    late: Vec<(Duration, AcqEntry)>,
    /// The timeout that the register named when the queue was set up.
    timeout_units: u32,
}

impl AdminQueue {
    pub(super) fn is_set_up(&self) -> bool {
        self.submissions.is_some() && self.completions.is_some()
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.late.iter().map(|&(due, _)| due).min()
    }
}

/// A command on its way through the device.
pub(crate) struct Exchange<'a> {
    submission: &'a AqEntry,
    completion: AcqEntry,
    reply_size: usize,
    trace: Option<Trace>,
    now: Duration,
    name: NicName,
}

impl Exchange<'_> {
    /// Decodes the command as a `C`, lets `act` carry it out, and encodes the reply.
    pub(crate) fn serve<C: Command>(
        &mut self,
        act: impl FnOnce(&C) -> Result<C::Reply, Refusal>,
    ) -> Result<(), Refusal> {
        let command: C = self.submission.command().map_err(|_| Refusal::Reserved)?;
        trace!(self, "admin {command:?}");
        let reply = act(&command)?;
        self.reply_size = size_of::<C::Reply>();
        if self.reply_size > 0 {
            trace!(self, "admin {:?} gives {reply:?}", C::OPCODE);
        }
        self.completion.payload.as_mut_bytes()[..self.reply_size].copy_from_slice(reply.as_bytes());
        Ok(())
    }

    pub(crate) fn flags(&self) -> u8 {
        self.submission.flags
    }

    /// The feature that it names, if it gets or sets one.
    pub(crate) fn feature(&self) -> Option<FeatureId> {
        FeatureId::from_raw(
            FeatureHeader::read_from_prefix(&self.submission.payload)
                .ok()?
                .0
                .feature_id,
        )
    }
}

pub(super) fn take_commands(device: &mut dyn Device, doorbell: u16) {
    // A command must come after all that was posted before it.
    device.poll_doorbells(true);
    // It may take away what a lease was granted on.
    device.nic().host.memory.revoke_leases();
    while let Some((submission, verdict)) = device.nic_mut().fetch_command(doorbell) {
        answer(device, &submission, verdict);
    }
}

fn answer(device: &mut dyn Device, submission: &AqEntry, verdict: Result<(), Refusal>) {
    let nic = device.nic_mut();
    nic.counters.add(Counter::ADMIN_COMMANDS, 1);
    let (opcode, host) = (submission.opcode(), &nic.host);
    let strike = nic.faults.strike(Site::Admin(opcode));
    let kind = strike.as_ref().map(|strike| strike.kind);
    if let Some(kind) = kind {
        failure!(host, "fault {kind:?} on opcode {}", submission.opcode);
    }
    let mut exchange = Exchange {
        submission,
        completion: AcqEntry {
            command_id: submission.command_id,
            ..Default::default()
        },
        reply_size: 0,
        trace: host.trace.clone(),
        now: host.now,
        name: host.name,
    };
    let result = match kind {
        Some(Kind::AdminDrop) => return,
        Some(Kind::AdminFail) => Err(Refusal::Injected),
        _ => verdict
            .and(opcode.ok_or(Refusal::Opcode(submission.opcode)))
            .and_then(|opcode| device.execute(opcode, &mut exchange)),
    };
    let nic = device.nic_mut();
    if let Err(why) = result {
        nic.counters.add(Counter::ADMIN_FAILURES, 1);
        exchange.completion.status = why.status() as u8;
        match opcode {
            Some(opcode) => failure!(nic.host, "admin {opcode:?} failed: {why}"),
            None => failure!(nic.host, "admin command failed: {why}"),
        }
    }
    match strike {
        Some(strike) => nic.complete_faultily(&exchange, strike),
        None => nic.complete_command(exchange.completion, false),
    }
}

impl Nic {
    pub(super) fn set_up_admin_queue(&mut self, caps: usize) {
        if caps == regs::AQ_CAPS {
            let size = self.config.format().aq_entry_size();
            self.admin.timeout_units = self.admin_timeout_units();
            self.admin.submissions = self.registers.ring(regs::AQ_BASE, caps, size, &self.host);
        } else {
            let size = size_of::<AcqEntry>();
            self.admin.completions = self.registers.ring(regs::ACQ_BASE, caps, size, &self.host);
        }
    }

    /// The next command up to `doorbell`, and whether its framing is right.
    fn fetch_command(&mut self, doorbell: u16) -> Option<(AqEntry, Result<(), Refusal>)> {
        let (format, ring) = (self.config.format(), self.admin.submissions.as_mut()?);
        let waiting = Some(ring.cursor.distance_to(doorbell)).filter(|&waiting| waiting > 0)?;
        let mut entry = [0; MAX_AQ_ENTRY_SIZE];
        let fetched = check(
            "the admin doorbell",
            doorbell,
            waiting <= ring.cursor.depth(),
        )
        .and_then(|()| {
            Ok(self
                .host
                .memory
                .read(ring.address(0), &mut entry[..format.aq_entry_size()])?)
        });
        if let Err(why) = fetched {
            failure!(self.host, "the admin queue is broken: {why}");
            self.fail();
            return None;
        }
        let (submission, verdict) = AqEntry::decode(&entry, format);
        let in_phase = ring.cursor.phase() == (submission.flags & AqEntry::PHASE != 0);
        ring.cursor.advance();
        let verdict = match verdict {
            Err(BadEntry::Checksum) => Err(Refusal::Checksum),
            Err(BadEntry::Reserved) => Err(Refusal::Reserved),
            Ok(()) if !in_phase => Err(Refusal::Phase),
            Ok(()) => Ok(()),
        };
        Some((submission, verdict))
    }

    /// Carries out a command that both devices have.
    pub(crate) fn execute(
        &mut self,
        opcode: Opcode,
        exchange: &mut Exchange<'_>,
    ) -> Result<(), Refusal> {
        let (flags, memory) = (exchange.flags(), &self.host.memory);
        match opcode {
            Opcode::GetFeature => features::get(self, exchange),
            Opcode::SetFeature => exchange.serve(|c| features::set(self, c)),
            Opcode::GetStats => exchange.serve(|c| self.counters.get_stats(c)),
            Opcode::AllocPd => exchange.serve(|_: &AllocPd| self.pds.alloc().map(PdId)),
            Opcode::DeallocPd => exchange.serve(|c: &DeallocPd| self.pds.dealloc(c.pd.0)),
            Opcode::AllocUar => exchange.serve(|_: &AllocUar| self.uars.alloc().map(UarId)),
            Opcode::DeallocUar => exchange.serve(|c: &DeallocUar| self.uars.dealloc(c.uar.0)),
            Opcode::RegMr => exchange.serve(|c| self.mrs.register(c, flags, &mut self.pds, memory)),
            Opcode::AllocMr => exchange.serve(|c| self.mrs.alloc(c, &mut self.pds)),
            Opcode::DeregMr => exchange.serve(|c| self.deregister(c, |_, _| false)),
            Opcode::CreateEq => exchange.serve(|c| self.eqs.create(c, &self.config)),
            Opcode::DestroyEq => exchange.serve(|c| self.eqs.destroy(c)),
            _ => Err(Refusal::Opcode(opcode as u8)),
        }
    }

    fn complete_faultily(&mut self, exchange: &Exchange<'_>, mut strike: Strike) {
        let mut completion = exchange.completion;
        match strike.kind {
            Kind::AdminDelay if self.admin.late.len() < MAX_LATE => {
                let delay = self
                    .config
                    .admin_delay(strike.delay, self.admin.timeout_units);
                return self.admin.late.push((self.host.now + delay, completion));
            }
            Kind::AdminRepeat => self.complete_command(completion, false),
            Kind::AdminWrongId => completion.command_id ^= 1 << (strike.random::<1>()[0] % 12),
            Kind::AdminWild => {
                strike.scramble(&mut completion.payload.as_mut_bytes()[..exchange.reply_size]);
            }
            _ => {}
        }
        self.complete_command(completion, strike.kind == Kind::AdminCorrupt);
    }

    fn complete_command(&mut self, completion: AcqEntry, corrupt: bool) {
        let Some(ring) = &mut self.admin.completions else {
            return;
        };
        let mut completion = ring.stamp(completion);
        completion.checksum =
            completion.expected_checksum(self.config.format()) ^ u16::from(corrupt);
        match ring.push(&self.host.memory, completion) {
            Ok(()) => self.raise_admin_interrupt(regs::ACQ_CAPS),
            Err(why) => trace!(self.host, "cannot complete an admin command: {why}"),
        }
    }

    pub(super) fn send_late_completions(&mut self) {
        for (due, completion) in std::mem::take(&mut self.admin.late) {
            if due <= self.host.now {
                self.complete_command(completion, false);
            } else {
                self.admin.late.push((due, completion));
            }
        }
    }
}
