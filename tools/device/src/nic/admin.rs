// SPDX-License-Identifier: GPL-2.0

//! The admin queue: takes commands, has them carried out, and completes them.

use super::{Counter, Nic, ring::Ring};
use crate::{
    config::Model,
    error::{Refusal, check},
    fabric::Fabric,
    fault::{Kind, Site},
    world::World,
};
use ferry_abi::{admin::*, regs};
use std::time::Duration;
use zerocopy::IntoBytes;

/// The most completions that faults may hold back at once.
const MAX_LATE: usize = 4096;

#[derive(Default)]
pub(crate) struct AdminQueue {
    submissions: Option<Ring>,
    completions: Option<Ring>,
    late: Vec<(Duration, Completion)>,
    /// The timeout that the register named when the queue was set up.
    timeout_units: u32,
}

impl AdminQueue {
    pub(crate) fn is_set_up(&self) -> bool {
        self.submissions.is_some() && self.completions.is_some()
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.late.iter().map(|&(due, _)| due).min()
    }
}

/// A command on its way through the device.
pub(crate) struct Exchange<'a> {
    nic: usize,
    submission: &'a Submission,
    completion: &'a mut Completion,
    reply_size: usize,
}

impl Exchange<'_> {
    /// Decodes the command as a `C`, lets `act` carry it out, and encodes the reply.
    pub(crate) fn serve<C: Command>(
        &mut self,
        world: &mut World,
        act: impl FnOnce(&C, &mut World) -> Result<C::Reply, Refusal>,
    ) -> Result<(), Refusal> {
        let command: C = self.submission.command().map_err(|_| Refusal::Reserved)?;
        trace!(world, self.nic, "admin {command:?}");
        let reply = act(&command, world)?;
        self.reply_size = size_of::<C::Reply>();
        if self.reply_size > 0 {
            trace!(world, self.nic, "admin {:?} gives {reply:?}", C::OPCODE);
        }
        self.completion.payload.as_mut_bytes()[..self.reply_size].copy_from_slice(reply.as_bytes());
        Ok(())
    }

    pub(crate) fn flags(&self) -> u8 {
        self.submission.flags
    }

    pub(crate) fn payload(&self) -> &[u8] {
        &self.submission.payload
    }
}

impl Nic {
    /// Makes a ring from the registers at `base` and `caps`, whose entries must be of `size`.
    pub(crate) fn ring_from_registers(
        &self,
        base: usize,
        caps: usize,
        size: usize,
        world: &mut World,
    ) -> Option<Ring> {
        let registers = &self.state.registers;
        let field =
            if caps == regs::AQ_CAPS { regs::AQ_ENTRY_SIZE } else { regs::QUEUE_ENTRY_SIZE };
        let (depth, given) =
            (regs::QUEUE_DEPTH.get(registers.get(caps)), field.get(registers.get(caps)));
        check("a ring's entry size", given, given as usize == size)
            .and_then(|()| Ring::new(registers.address(base), depth, size))
            .inspect_err(|why| trace!(world, self.index, "refused register {caps:#x}: {why}"))
            .ok()
    }

    pub(crate) fn set_up_admin_queue(&mut self, caps: usize, world: &mut World) {
        if caps == regs::AQ_CAPS {
            let size = self.config.format().entry_size();
            self.state.admin.timeout_units = self.admin_timeout_units();
            self.state.admin.submissions =
                self.ring_from_registers(regs::AQ_BASE, caps, size, world);
        } else {
            let size = size_of::<Completion>();
            self.state.admin.completions =
                self.ring_from_registers(regs::ACQ_BASE, caps, size, world);
        }
    }

    pub(crate) fn take_commands(&mut self, doorbell: u16, world: &mut World, fabric: &mut Fabric) {
        // A command must come after all that was posted before it.
        self.poll_doorbells(true, world, fabric);
        let format = self.config.format();
        while let Some(ring) = &mut self.state.admin.submissions {
            let waiting = ring.cursor.distance_to(doorbell);
            if waiting == 0 {
                return;
            }
            let mut entry = [0; MAX_ENTRY_SIZE];
            let fetched = check("the admin doorbell", doorbell, waiting <= ring.cursor.depth())
                .and_then(|()| {
                    Ok(self.memory.read(ring.address(0), &mut entry[..format.entry_size()])?)
                });
            if let Err(why) = fetched {
                trace!(world, self.index, "the admin queue is broken: {why}");
                return self.fail(world);
            }
            let (submission, verdict) = Submission::decode(&entry, format);
            let in_phase = ring.cursor.phase() == (submission.flags & Submission::PHASE != 0);
            ring.cursor.advance();
            let verdict = match verdict {
                Err(BadEntry::Checksum) => Err(Refusal::Checksum),
                Err(BadEntry::Reserved) => Err(Refusal::Reserved),
                Ok(()) if !in_phase => Err(Refusal::Phase),
                Ok(()) => Ok(()),
            };
            self.answer(&submission, verdict, world, fabric);
        }
    }

    fn answer(
        &mut self,
        submission: &Submission,
        verdict: Result<(), Refusal>,
        world: &mut World,
        fabric: &mut Fabric,
    ) {
        self.counters.add(Counter::ADMIN_COMMANDS, 1);
        let fault = world.faults.strike(self.index, Site::Admin(submission.opcode()));
        let kind = fault.as_ref().map(|fault| fault.kind);
        if let Some(kind) = kind {
            trace!(world, self.index, "fault {kind:?} on opcode {}", submission.opcode);
        }

        let mut completion = Completion { id: submission.id, ..Default::default() };
        let mut exchange =
            Exchange { nic: self.index, submission, completion: &mut completion, reply_size: 0 };
        let result = match kind {
            Some(Kind::AdminDrop) => return,
            Some(Kind::AdminFail) => Err(Refusal::Injected),
            _ => verdict.and_then(|()| self.execute(&mut exchange, world, fabric)),
        };
        let reply_size = exchange.reply_size;
        if let Err(why) = result {
            self.counters.add(Counter::ADMIN_FAILURES, 1);
            completion.status = why.status() as u8;
            match submission.opcode() {
                Some(opcode) => trace!(world, self.index, "admin {opcode:?} failed: {why}"),
                None => trace!(world, self.index, "admin command failed: {why}"),
            }
        }

        match kind {
            Some(Kind::AdminDelay) if self.state.admin.late.len() < MAX_LATE => {
                let delay = fault.map(|fault| fault.delay).unwrap_or_default();
                let due =
                    world.now + self.config.admin_delay(delay, self.state.admin.timeout_units);
                return self.state.admin.late.push((due, completion));
            }
            Some(Kind::AdminRepeat) => self.complete_command(completion, false, world),
            Some(Kind::AdminWrongId) => completion.id ^= 1 << (world.faults.random::<1>()[0] % 12),
            Some(Kind::AdminWild) => {
                world.faults.scramble(&mut completion.payload.as_mut_bytes()[..reply_size]);
            }
            _ => {}
        }
        self.complete_command(completion, kind == Some(Kind::AdminCorrupt), world);
    }

    fn execute(
        &mut self,
        exchange: &mut Exchange<'_>,
        world: &mut World,
        fabric: &mut Fabric,
    ) -> Result<(), Refusal> {
        let Submission { flags, opcode, .. } = *exchange.submission;
        match Opcode::from_raw(opcode).ok_or(Refusal::Opcode(opcode))? {
            Opcode::GetFeature => self.get_feature(exchange, world),
            Opcode::SetFeature => exchange.serve(world, |c, world| self.set_feature(c, world)),
            Opcode::GetStats => exchange.serve(world, |c, _| self.get_stats(c)),
            Opcode::AllocPd => exchange.serve(world, |_: &AllocPd, _| self.alloc_pd()),
            Opcode::DeallocPd => exchange.serve(world, |c, _| self.dealloc_pd(c)),
            Opcode::AllocUar => exchange.serve(world, |_: &AllocUar, _| self.alloc_uar()),
            Opcode::DeallocUar => exchange.serve(world, |c, _| self.dealloc_uar(c)),
            Opcode::RegMr => exchange.serve(world, |c, _| self.reg_mr(c, flags)),
            Opcode::AllocMr => exchange.serve(world, |c, _| self.alloc_mr(c)),
            Opcode::DeregMr => exchange.serve(world, |c, _| self.dereg_mr(c)),
            Opcode::CreateEq => exchange.serve(world, |c, _| self.create_eq(c)),
            Opcode::DestroyEq => exchange.serve(world, |c, _| self.destroy_eq(c)),
            opcode => match self.config.model {
                Model::Efa => self.execute_efa(opcode, exchange, world, fabric),
                Model::Roce => self.execute_roce(opcode, exchange, world, fabric),
            },
        }
    }

    fn complete_command(&mut self, completion: Completion, corrupt: bool, world: &mut World) {
        let Some(ring) = &mut self.state.admin.completions else { return };
        let mut completion = ring.stamp(completion);
        completion.checksum =
            completion.expected_checksum(self.config.format()) ^ u16::from(corrupt);
        match ring.push(&self.memory, completion) {
            Ok(()) => self.raise_admin_interrupt(regs::ACQ_CAPS),
            Err(why) => trace!(world, self.index, "cannot complete an admin command: {why}"),
        }
    }

    pub(crate) fn send_late_completions(&mut self, world: &mut World) {
        let late = std::mem::take(&mut self.state.admin.late);
        for (due, completion) in late {
            if due <= world.now {
                self.complete_command(completion, false, world);
            } else {
                self.state.admin.late.push((due, completion));
            }
        }
    }
}
