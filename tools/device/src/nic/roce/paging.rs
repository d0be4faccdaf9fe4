// SPDX-License-Identifier: GPL-2.0

//! On-demand paging: the commands that change a region's page table, and the wait for them.

use super::{Counter, Nic, notices::Notice};
use crate::{
    error::{KeyError, Refusal, check},
    fabric::{Fabric, Source, Ticket},
    nic::{mr::Pages, pages},
    world::World,
};
use ferry_abi::{
    Field, Split64,
    admin::Key,
    page_list::ADDRESS_SIZE,
    roce::{
        admin::{MapPages, ResolveFault, UnmapPages},
        event::PageFault,
    },
};
use std::{collections::BTreeMap, time::Duration};

/// A token names the queue that waits, and tells its faults apart.
const TOKEN_QP: Field = Field::new(15, 0);
const TOKEN_NIC: Field = Field::new(21, 16);
const TOKEN_SEQUENCE: Field = Field::new(31, 22);

/// A fault that has had no answer for so long is reported again, so a driver may drop one.
const REMINDER: Duration = Duration::from_millis(200);

/// The request that needs a page, on this NIC or another.
#[derive(Clone, Copy)]
pub(crate) struct Waiter {
    /// For its queue's next turn.
    pub(crate) ticket: Ticket,
    /// Its serial number.
    pub(crate) request: u64,
}

pub(super) struct Wait {
    waiter: Waiter,
    answer: Option<bool>,
    reported: Duration,
}

impl Nic {
    /// Whether `why` is a missing page that may yet come. If it is news, the driver is told.
    pub(super) fn awaits_pages(
        &mut self,
        why: KeyError,
        waiter: Waiter,
        world: &mut World,
    ) -> bool {
        let KeyError::Absent { key, address, length, write } = why else { return false };
        let (roce, source) = (&mut self.state.roce, waiter.ticket.source);
        let mut fault = PageFault {
            key,
            address: Split64::new(address),
            length,
            write: write.into(),
            ..Default::default()
        };
        let mut sequence = 0;
        if let Some((last, wait)) = roce.page_faults.get_mut(&source) {
            let same = wait.waiter.request == waiter.request && last.key == key;
            match wait.answer {
                None if same => {
                    wait.waiter = waiter;
                    if world.now - wait.reported > REMINDER {
                        wait.reported = world.now;
                        roce.notices.insert(Notice::PageFault(source));
                    }
                    return true;
                }
                Some(false) if same => return false,
                _ => sequence = TOKEN_SEQUENCE.get(last.token) + 1,
            }
        }
        fault.token = TOKEN_QP.put(source.qp)
            | TOKEN_NIC.put(source.nic as u32)
            | TOKEN_SEQUENCE.put(sequence);
        trace!(
            world,
            self.index, "page fault {:#x}: key {key:?} at {address:#x}+{length:#x}", fault.token
        );
        roce.page_faults
            .insert(source, (fault, Wait { waiter, answer: None, reported: world.now }));
        roce.notices.insert(Notice::PageFault(source));
        self.counters.add(Counter::PAGE_FAULTS, 1);
        true
    }

    /// An answer to a fault that is no longer the queue's latest is ignored.
    pub(super) fn resolve_fault(
        &mut self,
        &ResolveFault { token, failed }: &ResolveFault,
        world: &World,
        fabric: &mut Fabric,
    ) -> Result<(), Refusal> {
        check("failed", failed, failed <= 1)?;
        let source = Source { nic: TOKEN_NIC.get(token) as usize, qp: TOKEN_QP.get(token) };
        if let Some((fault, wait)) = self.state.roce.page_faults.get_mut(&source) {
            if fault.token == token && wait.answer.is_none() {
                wait.answer = Some(failed == 0);
                fabric.schedule(wait.waiter.ticket, world.now, Duration::ZERO);
            }
        }
        Ok(())
    }

    /// Changes an on-demand region's table, which is given with its page shift.
    fn change_table(
        &mut self,
        key: Key,
        change: impl FnOnce(&mut BTreeMap<u64, u64>, u32) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let mr = self.state.mrs.get_mut(self.config.model.key_index(key))?;
        let contents =
            mr.contents.as_mut().filter(|_| mr.key == key).ok_or(Refusal::Missing("MR", key.0))?;
        let Pages::OnDemand(table) = &mut contents.pages else {
            return Err(Refusal::Illegal("the region is not on demand"));
        };
        change(table, contents.page_shift)?;
        self.state.mr_pages = self.state.mr_pages - u64::from(mr.charge) + table.len() as u64;
        mr.charge = table.len() as u32;
        Ok(())
    }

    pub(super) fn map_pages(
        &mut self,
        &MapPages { list, key, address }: &MapPages,
    ) -> Result<(), Refusal> {
        let count = list.length as usize / ADDRESS_SIZE;
        check(
            "the list's length",
            list.length,
            count * ADDRESS_SIZE == list.length as usize && count <= MapPages::MOST,
        )?;
        let entries = pages::read_direct(&self.memory, list.address.get(), count)?;
        let room = u64::from(self.config.page_budget).saturating_sub(self.state.mr_pages);
        self.change_table(key, |table, shift| {
            let stray = ((1 << shift) - 1) & !(MapPages::PRESENT | MapPages::WRITABLE);
            entries
                .iter()
                .try_for_each(|&entry| check("a page's entry", entry, entry & stray == 0))?;
            let present = (address.get() >> shift..)
                .zip(entries)
                .filter(|(_, entry)| entry & MapPages::PRESENT != 0);
            if present.clone().filter(|(page, _)| !table.contains_key(page)).count() as u64 > room {
                return Err(Refusal::Exhausted("room in the page budget"));
            }
            table.extend(present);
            Ok(())
        })
    }

    pub(super) fn unmap_pages(&mut self, command: &UnmapPages) -> Result<(), Refusal> {
        let (address, length) = (command.address.get(), command.length.get());
        check("the length", length, length > 0)?;
        self.change_table(command.key, |table, shift| {
            let pages = address >> shift..=address.saturating_add(length - 1) >> shift;
            while let Some((&page, _)) = table.range(pages.clone()).next() {
                table.remove(&page);
            }
            Ok(())
        })
    }
}
