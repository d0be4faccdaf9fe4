// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Brings a NIC up, and talks to its admin queue.

use crate::{PAGE, Ram, Rig};
use ferry_abi::{
    admin::*,
    event::AenqEntry,
    regs,
    ring::{Cursor, Phased},
};

const DEPTH: u32 = 32;

/// A ring that the NIC fills.
pub(crate) struct Reader {
    base: u64,
    cursor: Cursor,
}

impl Reader {
    pub(crate) fn new(base: u64, depth: u32) -> Self {
        Self {
            base,
            cursor: Cursor::new(depth).unwrap(),
        }
    }

    pub(crate) fn drain<T: Phased>(&mut self, ram: &Ram) -> Vec<T> {
        let next = || {
            let entry: T = ram.get(self.base + (self.cursor.index() * size_of::<T>()) as u64);
            let new = (entry.as_bytes()[T::PHASE_BYTE] & 1 == 1) == self.cursor.phase();
            new.then(|| self.cursor.advance()).map(|()| entry)
        };
        std::iter::from_fn(next).collect()
    }
}

pub(crate) struct Queues {
    base: u64,
    submitted: Cursor,
    completions: Reader,
    events: Reader,
}

impl Queues {
    pub(crate) fn new(ram: &mut Ram) -> Self {
        Self::at(ram.alloc(3 * PAGE))
    }

    fn at(base: u64) -> Self {
        let [completions, events] = [1, 2].map(|page| Reader::new(base + page * PAGE, DEPTH));
        Self {
            base,
            submitted: Cursor::new(DEPTH).unwrap(),
            completions,
            events,
        }
    }
}

impl Rig {
    /// Resets a NIC, and sets up its admin and asynchronous event queues.
    pub fn boot(&mut self, nic: usize) {
        let base = self.admin[nic].base;
        self.admin[nic] = Queues::at(base);
        self.set_bus_master(nic, true);
        self.set_register(nic, regs::DEV_CTL, regs::DEV_CTL_DEV_RESET);
        self.set_register(nic, regs::DEV_CTL, 0);
        let rings = [
            (regs::AQ_BASE, regs::AQ_CAPS, self.format.aq_entry_size()),
            (regs::ACQ_BASE, regs::ACQ_CAPS, size_of::<AcqEntry>()),
            (regs::AENQ_BASE, regs::AENQ_CAPS, size_of::<AenqEntry>()),
        ];
        for (page, (address, caps, size)) in (0..).zip(rings) {
            self.ram[nic].write(base + page * PAGE, &[0; PAGE as usize]);
            self.set_address(nic, address, base + page * PAGE);
            self.set_register(nic, caps, regs::AQ_ENTRY_SIZE.put(size as u32) | DEPTH);
        }
        self.set_register(nic, regs::AENQ_CONS_DB, 0);
    }

    /// Submits an entry that `tamper` has had its way with, and returns all new completions.
    pub fn submit(
        &mut self,
        nic: usize,
        mut submission: AqEntry,
        tamper: impl FnOnce(&mut [u8]),
    ) -> Vec<AcqEntry> {
        let (queues, size) = (&mut self.admin[nic], self.format.aq_entry_size());
        submission.command_id = queues.submitted.doorbell() & COMMAND_ID_MASK;
        submission.flags ^= u8::from(queues.submitted.phase());
        let entry = &mut submission.encode(self.format)[..size];
        tamper(entry);
        self.ram[nic].write(
            queues.base + (queues.submitted.index() * size) as u64,
            entry,
        );
        queues.submitted.advance();
        let doorbell = queues.submitted.doorbell();
        self.set_register(nic, regs::AQ_PROD_DB, doorbell.into());
        self.admin_completions(nic)
    }

    pub fn admin_completions(&mut self, nic: usize) -> Vec<AcqEntry> {
        self.admin[nic].completions.drain(&self.ram[nic])
    }

    /// Runs a command with the submission's `flags`, and checks its completion's framing.
    #[track_caller]
    pub fn command<C: Command>(
        &mut self,
        nic: usize,
        command: C,
        flags: u8,
    ) -> Result<C::Reply, Status> {
        let id = self.admin[nic].submitted.doorbell() & COMMAND_ID_MASK;
        let completions = self.submit(nic, AqEntry::new(&command, flags), |_| {});
        let [done] = completions[..] else {
            panic!("{command:?} gave {completions:?}")
        };
        assert_eq!(
            (done.command_id, done.checksum),
            (id, done.expected_checksum(self.format))
        );
        match Status::from_raw(done.status).unwrap() {
            Status::Success => Ok(done.reply::<C>()),
            status => Err(status),
        }
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn admin<C: Command>(&mut self, nic: usize, command: C) -> C::Reply {
        self.command(nic, command, 0).unwrap()
    }

    /// Runs a command that must fail.
    #[track_caller]
    pub fn refusal<C: Command>(&mut self, nic: usize, command: C) -> Status {
        self.command(nic, command, 0).unwrap_err()
    }

    pub fn enable_events(&mut self, nic: usize, enabled: u32) {
        let events = AenqDesc {
            supported_groups: 0,
            enabled_groups: enabled,
        };
        self.admin(
            nic,
            SetFeature {
                header: FeatureHeader::new(FeatureId::AenqConfig),
                aenq: events,
            },
        );
    }

    /// Consumes the new asynchronous events, and returns their groups.
    pub fn async_events(&mut self, nic: usize) -> Vec<u16> {
        self.take_events(nic)
            .iter()
            .map(|event| event.group)
            .collect()
    }

    pub fn take_events(&mut self, nic: usize) -> Vec<AenqEntry> {
        let events: Vec<AenqEntry> = self.admin[nic].events.drain(&self.ram[nic]);
        let consumed = self.admin[nic].events.cursor.count() as u32;
        self.set_register(nic, regs::AENQ_CONS_DB, consumed);
        events
    }
}
