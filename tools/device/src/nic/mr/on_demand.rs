// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The admin commands with which the RoCE driver adds pages to an on-demand MR, and removes them.
//!
//! The *page budget*, `--set page-budget`, limits the pages of all MRs together.

use super::{
    MrTable,
    translation::{OnDemandPages, PageTable},
};
use crate::{
    error::{AdminError, check_value},
    memory::GuestMemory,
    nic::pages,
};
use ferry_abi::{
    admin::Key,
    page_list::ADDRESS_SIZE,
    roce::admin::{MapPages, UnmapPages},
};

impl MrTable {
    /// Calls `change` with the pages and the page shift of the on-demand MR `key`. Then charges the
    /// page budget for the pages that the MR has.
    fn change_pages(
        &mut self,
        key: Key,
        change: impl FnOnce(&mut OnDemandPages, u32) -> Result<(), AdminError>,
    ) -> Result<(), AdminError> {
        let mr = self.table.get_mut(self.index_of(key))?;
        let translation = match &mut mr.translation {
            Some(translation) if mr.key == key => translation,
            _ => return Err(AdminError::NotFound("MR", key.0)),
        };
        let PageTable::OnDemand(pages) = &mut translation.pages else {
            return Err(AdminError::Illegal("the MR is not on demand"));
        };
        change(pages, translation.page_shift)?;
        self.total_pages -= u64::from(mr.charged_pages);
        self.total_pages += pages.len() as u64;
        mr.charged_pages = pages.len() as u32;
        Ok(())
    }

    /// Adds consecutive pages to an MR. An entry that is not marked as present is skipped.
    pub(crate) fn map_pages(
        &mut self,
        command: &MapPages,
        memory: &GuestMemory,
    ) -> Result<(), AdminError> {
        let list_size = command.list.length as usize;
        let count = list_size / ADDRESS_SIZE;
        let is_valid = list_size % ADDRESS_SIZE == 0 && count <= MapPages::MAX_PAGES;
        check_value("the list's length", command.list.length, is_valid)?;
        let entries = pages::read_direct(memory, command.list.address.get(), count)?;
        let free_pages = u64::from(self.config.page_budget).saturating_sub(self.total_pages);

        self.change_pages(command.lkey, |pages, page_shift| {
            // An entry is a page's DMA address, with flags in the bits below the page size.
            let reserved_bits = ((1 << page_shift) - 1) & !(MapPages::PRESENT | MapPages::WRITABLE);
            for &entry in &entries {
                check_value("a page's entry", entry, entry & reserved_bits == 0)?;
            }
            let first_page = command.iova.get() >> page_shift;
            // The list has one entry for each consecutive page from `iova` on.
            let present = (first_page..)
                .zip(entries)
                .filter(|(_, entry)| entry & MapPages::PRESENT != 0);
            let new_pages = present
                .clone()
                .filter(|(page, _)| !pages.contains_key(page));
            if new_pages.count() as u64 > free_pages {
                return Err(AdminError::Exhausted("room in the page budget"));
            }
            pages.extend(present);
            Ok(())
        })
    }

    /// Removes every page of an MR that overlaps the command's range.
    pub(crate) fn unmap_pages(&mut self, command: &UnmapPages) -> Result<(), AdminError> {
        let length = command.length.get();
        check_value("the length", length, length > 0)?;
        let first_byte = command.iova.get();
        let last_byte = first_byte.saturating_add(length - 1);
        self.change_pages(command.lkey, |pages, page_shift| {
            let unmapped = (first_byte >> page_shift)..=(last_byte >> page_shift);
            while let Some((&page, _)) = pages.range(unmapped.clone()).next() {
                pages.remove(&page);
            }
            Ok(())
        })
    }
}
