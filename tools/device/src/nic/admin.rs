// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The admin queue: fetches commands, has the device execute them, and writes their completions.
//! The `admin-*` faults of `--fault` are injected here.
//!
//! `failure!` only logs a line, which `ferry run` shows if the user's program fails.

use super::{
    Nic,
    command::AdminCommand,
    counters::Counter,
    device::{Device, PollScope},
    features,
    ring::Ring,
};
use crate::{
    error::{AdminError, check_value},
    fault::{FaultKind, Injection, InjectionPoint},
    memory::GuestMemory,
};
use ferry_abi::{admin::*, regs};
use std::time::Duration;
use zerocopy::IntoBytes;

/// The most completions that `admin-delay` holds back at once. Further ones are not delayed.
const MAX_DELAYED_COMPLETIONS: usize = 4096;
/// The number of bits in a command's ID.
const COMMAND_ID_BITS: u8 = 12;

/// A completion that `admin-delay` holds back.
struct DelayedCompletion {
    due: Duration,
    completion: AcqEntry,
}

/// The admin queue (AQ) and its completion queue (ACQ). A ring is `None` until the driver has set
/// it up.
#[derive(Default)]
pub(super) struct AdminQueue {
    submissions: Option<Ring>,
    completions: Option<Ring>,
    delayed: Vec<DelayedCompletion>,
}

impl AdminQueue {
    pub(super) fn is_set_up(&self) -> bool {
        self.submissions.is_some() && self.completions.is_some()
    }

    /// Returns when the next delayed completion is due.
    pub(super) fn deadline(&self) -> Option<Duration> {
        self.delayed.iter().map(|delayed| delayed.due).min()
    }
}

/// An entry of the admin queue.
struct FetchedCommand {
    submission: AqEntry,
    /// What is wrong with the entry's checksum, phase or reserved bits, if anything.
    framing: Result<(), AdminError>,
}

/// The checksum that a completion is written with.
#[derive(Clone, Copy, PartialEq)]
enum Checksum {
    Correct,
    Wrong,
}

/// Executes the commands that the driver has submitted, up to `doorbell`, which is the number of
/// commands ever submitted, modulo 2^16.
pub(super) fn run_commands(device: &mut dyn Device, doorbell: u16) {
    // A command must not overtake a doorbell that was written before it, so all polled doorbells
    // are read first.
    device.poll_doorbells(PollScope::All);
    // A command may take away access to memory, so the copies that were allowed under the old
    // access rights must finish or be cancelled first.
    device.nic().host.memory.revoke_grants();
    while let Some(fetched) = device.nic_mut().fetch_command(doorbell) {
        run_command(device, &fetched);
    }
}

fn run_command(device: &mut dyn Device, fetched: &FetchedCommand) {
    let submission = &fetched.submission;
    let opcode = submission.opcode();
    let nic = device.nic_mut();
    nic.counters.add(Counter::ADMIN_COMMANDS, 1);
    let injection = nic.faults.inject_at(InjectionPoint::AdminCommand(opcode));
    let fault = injection.as_ref().map(|injection| injection.kind);
    if let Some(fault) = fault {
        failure!(nic.host, "fault {fault} on opcode {}", submission.opcode);
    }

    let mut command = AdminCommand::new(submission, &nic.host);
    let result = match (fault, fetched.framing, opcode) {
        (Some(FaultKind::AdminDrop), _, _) => return,
        (Some(FaultKind::AdminFail), _, _) => Err(AdminError::Injected),
        (_, Err(error), _) => Err(error),
        (_, Ok(()), None) => Err(AdminError::BadOpcode(submission.opcode)),
        (_, Ok(()), Some(opcode)) => device.execute(opcode, &mut command),
    };

    let nic = device.nic_mut();
    if let Err(error) = result {
        nic.counters.add(Counter::ADMIN_FAILURES, 1);
        command.completion.status = error.status() as u8;
        match opcode {
            Some(opcode) => failure!(nic.host, "admin {opcode:?} failed: {error}"),
            None => failure!(nic.host, "admin command failed: {error}"),
        }
    }
    match injection {
        Some(injection) => nic.complete_with_fault(&command, injection),
        None => nic.write_completion(command.completion, Checksum::Correct),
    }
}

/// Reads the entry at the cursor of `ring`, after a check that `doorbell` does not overrun the
/// ring.
fn read_entry(
    ring: &Ring,
    doorbell: u16,
    format: AdminApiVersion,
    memory: &GuestMemory,
) -> Result<[u8; MAX_AQ_ENTRY_SIZE], AdminError> {
    let fits = ring.cursor.distance_to(doorbell) <= ring.cursor.depth();
    check_value("the admin doorbell", doorbell, fits)?;
    let mut entry = [0; MAX_AQ_ENTRY_SIZE];
    // `address(0)` is that of the entry at the cursor.
    memory.read(ring.address(0), &mut entry[..format.aq_entry_size()])?;
    Ok(entry)
}

impl Nic {
    /// Sets the admin queue up, as the driver has described it in the registers.
    pub(super) fn set_up_aq(&mut self) {
        let entry_size = self.config.admin_format().aq_entry_size();
        self.admin.submissions =
            self.registers
                .ring(regs::AQ_BASE, regs::AQ_CAPS, entry_size, &self.host);
    }

    /// Sets the admin completion queue up, as the driver has described it in the registers.
    pub(super) fn set_up_acq(&mut self) {
        let entry_size = size_of::<AcqEntry>();
        self.admin.completions =
            self.registers
                .ring(regs::ACQ_BASE, regs::ACQ_CAPS, entry_size, &self.host);
    }

    /// Fetches the next command before the producer count `doorbell`. The NIC enters the fatal
    /// state if the command cannot be read.
    fn fetch_command(&mut self, doorbell: u16) -> Option<FetchedCommand> {
        let format = self.config.admin_format();
        let ring = self.admin.submissions.as_mut()?;
        if ring.cursor.distance_to(doorbell) == 0 {
            return None;
        }
        let entry = match read_entry(ring, doorbell, format, &self.host.memory) {
            Ok(entry) => entry,
            Err(error) => {
                failure!(self.host, "the admin queue is broken: {error}");
                self.enter_fatal_state();
                return None;
            }
        };
        let (submission, decoded) = AqEntry::decode(&entry, format);
        let is_in_phase = ring.cursor.phase() == (submission.flags & AqEntry::PHASE != 0);
        ring.cursor.advance();
        let framing = match decoded {
            Err(BadEntry::Checksum) => Err(AdminError::BadChecksum),
            Err(BadEntry::Reserved) => Err(AdminError::ReservedBitSet),
            Ok(()) if !is_in_phase => Err(AdminError::BadPhase),
            Ok(()) => Ok(()),
        };
        Some(FetchedCommand {
            submission,
            framing,
        })
    }

    /// Executes a command that both the EFA and the RoCE device have.
    pub(crate) fn execute(
        &mut self,
        opcode: Opcode,
        admin: &mut AdminCommand<'_>,
    ) -> Result<(), AdminError> {
        let flags = admin.flags();
        let memory = &self.host.memory;
        match opcode {
            Opcode::GetFeature => features::get(self, admin),
            Opcode::SetFeature => admin.handle(|command| features::set(self, command)),
            Opcode::GetStats => admin.handle(|command| self.counters.get_stats(command)),
            Opcode::AllocPd => admin.handle(|_: &AllocPd| self.pds.alloc().map(PdId)),
            Opcode::DeallocPd => admin.handle(|command: &DeallocPd| self.pds.dealloc(command.pd.0)),
            Opcode::AllocUar => admin.handle(|_: &AllocUar| self.uars.alloc().map(UarId)),
            Opcode::DeallocUar => {
                admin.handle(|command: &DeallocUar| self.uars.dealloc(command.uar.0))
            }
            Opcode::RegMr => {
                admin.handle(|command| self.mrs.register(command, flags, &mut self.pds, memory))
            }
            Opcode::AllocMr => admin.handle(|command| self.mrs.alloc(command, &mut self.pds)),
            // `DeregMr` is not here, since only each kind of device knows whether an MR is busy.
            Opcode::CreateEq => admin.handle(|command| self.eqs.create(command, &self.config)),
            Opcode::DestroyEq => admin.handle(|command| self.eqs.destroy(command)),
            _ => Err(AdminError::BadOpcode(opcode as u8)),
        }
    }

    /// Completes a command in the way that an injected fault asks for.
    fn complete_with_fault(&mut self, command: &AdminCommand<'_>, mut injection: Injection) {
        let mut completion = command.completion;
        let mut checksum = Checksum::Correct;
        match injection.kind {
            FaultKind::AdminDelay if self.admin.delayed.len() < MAX_DELAYED_COMPLETIONS => {
                let due = self.host.now + injection.delay;
                self.admin
                    .delayed
                    .push(DelayedCompletion { due, completion });
                return;
            }
            FaultKind::AdminRepeat => self.write_completion(completion, Checksum::Correct),
            FaultKind::AdminCorrupt => checksum = Checksum::Wrong,
            FaultKind::AdminWrongId => {
                let [random] = injection.random_bytes();
                // Flipping any one bit makes the ID wrong.
                completion.command_id ^= 1 << (random % COMMAND_ID_BITS);
            }
            FaultKind::GarbageReply => {
                injection
                    .corrupt_field(&mut completion.payload.as_mut_bytes()[..command.reply_size]);
            }
            _ => {}
        }
        self.write_completion(completion, checksum);
    }

    fn write_completion(&mut self, completion: AcqEntry, checksum: Checksum) {
        let Some(ring) = &mut self.admin.completions else {
            return;
        };
        // The checksum covers the phase bit, so the bit is set here, before `push` would set it.
        let mut completion = ring.with_phase(completion);
        completion.checksum = completion.expected_checksum(self.config.admin_format());
        if checksum == Checksum::Wrong {
            completion.checksum ^= 1;
        }
        match ring.push(&self.host.memory, completion) {
            Ok(()) => self.raise_admin_interrupt(regs::ACQ_CAPS),
            Err(error) => trace!(self.host, "cannot complete an admin command: {error}"),
        }
    }

    /// Writes the delayed completions that are due.
    pub(super) fn send_delayed_completions(&mut self) {
        for delayed in std::mem::take(&mut self.admin.delayed) {
            if delayed.due <= self.host.now {
                self.write_completion(delayed.completion, Checksum::Correct);
            } else {
                self.admin.delayed.push(delayed);
            }
        }
    }
}
