// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The part of the rig's driver that is the same for EFA and for the RoCE device: it brings a NIC
//! up, runs admin commands, and reads events.
//!
//! The *rig* is the test bench of the device model: two emulated NICs, 0 and 1, each with a guest's
//! memory, and a simulated clock.

use crate::{
    Rig,
    ram::{PAGE_SIZE, Ram},
    ring::RingReader,
};
use ferry_abi::{
    Split64,
    admin::{
        AcqEntry, AenqDesc, AllocMr, AqEntry, COMMAND_ID_MASK, Command, CreateEq, EqId,
        FeatureHeader, FeatureId, Key, PdId, SetFeature, Status,
    },
    event::AenqEntry,
    regs,
    ring::Cursor,
};

/// The depth of each of the three rings of [`AdminQueues`].
const DEPTH: u32 = 32;

/// Returns the admin queue's entry for a command that has no *control buffer*, which is further
/// data in guest memory, such as a page list.
pub fn entry_of<C: Command>(command: C) -> AqEntry {
    let flags = 0;
    AqEntry::new(&command, flags)
}

/// The driver's side of a NIC's admin queue (AQ), admin completion queue (ACQ) and asynchronous
/// event queue (AENQ). Their rings are three consecutive pages.
pub(crate) struct AdminQueues {
    address: u64,
    aq: Cursor,
    acq: RingReader,
    aenq: RingReader,
}

impl AdminQueues {
    pub(crate) fn allocate(ram: &mut Ram) -> Self {
        Self::empty_at(ram.alloc(3 * PAGE_SIZE))
    }

    fn empty_at(address: u64) -> Self {
        Self {
            address,
            aq: Cursor::new(DEPTH).unwrap(),
            acq: RingReader::new(address + PAGE_SIZE, DEPTH),
            aenq: RingReader::new(address + 2 * PAGE_SIZE, DEPTH),
        }
    }

    fn next_command_id(&self) -> u16 {
        self.aq.doorbell() & COMMAND_ID_MASK
    }
}

impl Rig {
    /// Resets a NIC, and sets up its admin queues.
    pub fn boot(&mut self, nic: usize) {
        let mut address = self.admin_queues[nic].address;
        self.admin_queues[nic] = AdminQueues::empty_at(address);
        self.enable_bus_master(nic);
        self.write_register(nic, regs::DEV_CTL, regs::DEV_CTL_DEV_RESET);
        // Clearing the bit ends the reset.
        self.write_register(nic, regs::DEV_CTL, 0);
        for (base_register, caps_register, entry_size) in [
            (
                regs::AQ_BASE,
                regs::AQ_CAPS,
                self.admin_format.aq_entry_size(),
            ),
            (regs::ACQ_BASE, regs::ACQ_CAPS, size_of::<AcqEntry>()),
            (regs::AENQ_BASE, regs::AENQ_CAPS, size_of::<AenqEntry>()),
        ] {
            self.ram[nic].write(address, &[0; PAGE_SIZE as usize]);
            self.write_address_register(nic, base_register, address);
            self.write_register(
                nic,
                caps_register,
                regs::AQ_ENTRY_SIZE.put(entry_size as u32) | DEPTH,
            );
            address += PAGE_SIZE;
        }
        // Tell the NIC that no event has been consumed yet.
        self.write_register(nic, regs::AENQ_CONS_DB, 0);
    }

    /// Submits an entry, and returns all new admin completions.
    pub fn submit(&mut self, nic: usize, entry: AqEntry) -> Vec<AcqEntry> {
        self.submit_tampered(nic, entry, |_| {})
    }

    /// Like [`Self::submit`], but `tamper` can change the entry's bytes, checksum included.
    pub fn submit_tampered(
        &mut self,
        nic: usize,
        mut entry: AqEntry,
        tamper: impl FnOnce(&mut [u8]),
    ) -> Vec<AcqEntry> {
        let queues = &mut self.admin_queues[nic];
        entry.command_id = queues.next_command_id();
        // The lowest bit of the flags is the ring's phase bit.
        entry.flags ^= u8::from(queues.aq.phase());
        let size = self.admin_format.aq_entry_size();
        let bytes = &mut entry.encode(self.admin_format)[..size];
        tamper(bytes);
        self.ram[nic].write(queues.address + (queues.aq.index() * size) as u64, bytes);
        queues.aq.advance();
        let doorbell = queues.aq.doorbell();
        self.write_register(nic, regs::AQ_PROD_DB, doorbell.into());
        self.take_admin_completions(nic)
    }

    pub fn take_admin_completions(&mut self, nic: usize) -> Vec<AcqEntry> {
        self.admin_queues[nic].acq.drain(&self.ram[nic])
    }

    /// Runs a command whose entry has `flags`. Asserts that it gets exactly one completion, with
    /// the right ID and checksum.
    #[track_caller]
    pub fn try_admin_with_flags<C: Command>(
        &mut self,
        nic: usize,
        command: C,
        flags: u8,
    ) -> Result<C::Reply, Status> {
        let command_id = self.admin_queues[nic].next_command_id();
        let completions = self.submit(nic, AqEntry::new(&command, flags));
        let [completion] = completions[..] else {
            panic!("{command:?} gave {completions:?}")
        };
        assert_eq!(completion.command_id, command_id);
        assert_eq!(
            completion.checksum,
            completion.expected_checksum(self.admin_format)
        );
        match Status::from_raw(completion.status).unwrap() {
            Status::Success => Ok(completion.reply::<C>()),
            status => Err(status),
        }
    }

    /// Runs a command that has no control buffer.
    #[track_caller]
    pub fn try_admin<C: Command>(&mut self, nic: usize, command: C) -> Result<C::Reply, Status> {
        let flags = 0;
        self.try_admin_with_flags(nic, command, flags)
    }

    /// Runs a command that must succeed, and returns its reply.
    #[track_caller]
    pub fn admin<C: Command>(&mut self, nic: usize, command: C) -> C::Reply {
        self.try_admin(nic, command).unwrap()
    }

    /// Runs a command that must fail, and returns its status.
    #[track_caller]
    pub fn admin_error<C: Command>(&mut self, nic: usize, command: C) -> Status {
        self.try_admin(nic, command).unwrap_err()
    }

    /// Allocates an MR for fast registration, and returns its key.
    pub fn alloc_mr(&mut self, nic: usize, pd: PdId, max_pages: u32) -> Key {
        let command = AllocMr {
            pd,
            reserved: 0,
            max_pages,
        };
        self.admin(nic, command).lkey
    }

    /// Enables the asynchronous events of `groups`, and disables all others.
    pub fn enable_events(&mut self, nic: usize, groups: u32) {
        let command = SetFeature {
            header: FeatureHeader::new(FeatureId::AenqConfig),
            aenq: AenqDesc {
                supported_groups: 0,
                enabled_groups: groups,
            },
        };
        self.admin(nic, command);
    }

    /// Consumes the new asynchronous events.
    pub fn take_events(&mut self, nic: usize) -> Vec<AenqEntry> {
        let aenq = &mut self.admin_queues[nic].aenq;
        let events = aenq.drain(&self.ram[nic]);
        let consumed = aenq.consumed();
        self.write_register(nic, regs::AENQ_CONS_DB, consumed);
        events
    }

    /// Consumes the new asynchronous events, and returns only their groups.
    pub fn take_event_groups(&mut self, nic: usize) -> Vec<u16> {
        self.take_events(nic)
            .iter()
            .map(|event| event.group)
            .collect()
    }

    /// Creates and arms an event queue (EQ) for completion events, which raises the MSI-X `vector`.
    /// Returns the EQ's number, and the command that has created the EQ. The ring's `depth` entries
    /// must fit in one page.
    pub fn create_eq(&mut self, nic: usize, vector: u8, depth: u32) -> (EqId, CreateEq) {
        let command = CreateEq {
            depth: depth as u16,
            msix_vec: vector,
            // An EQ's entry has 16 bytes.
            entry_size_words: 4,
            base_addr: Split64::new(self.ram[nic].alloc(PAGE_SIZE)),
            event_bitmask: CreateEq::COMPLETION_EVENTS,
        };
        let eqn = self.admin(nic, command);
        self.arm_eq(nic, eqn);
        (eqn, command)
    }

    pub fn arm_eq(&mut self, nic: usize, eqn: EqId) {
        self.write_register(nic, regs::EQ_DB, regs::EQ_DB_ARM | u32::from(eqn.0));
    }
}
