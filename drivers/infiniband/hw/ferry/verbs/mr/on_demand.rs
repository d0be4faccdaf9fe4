// SPDX-License-Identifier: GPL-2.0

//! Regions that get their pages on demand.
//!
//! Reclaim waits for the functions that map and unmap, so they allocate nothing.

use super::{Backing, FastRegion, Made, Mr};
use crate::{
    hw::{
        hardware::Hardware,
        ring::{self, Dma},
    },
    verbs::device::Ferry, //
};
use ferry_abi::{
    admin::{AqEntry, CtrlBuffInfo, PdId, RegMr, Status},
    page_list::ADDRESS_SIZE,
    roce::admin::{MapPages, UnmapPages},
    Split64, //
};
use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex, MutexGuard}, //
};

#[pin_data]
pub(super) struct Paging {
    /// The list that the next mapping of pages reads.
    pub(super) list: Dma,
    /// Held by each command that names the region's key. Faults and invalidations go on while the
    /// region is deregistered, after which the key may be another region's.
    #[pin]
    key: Mutex<()>,
}

impl<'a> Mr<'a> {
    /// A region that starts with no pages, and has a list to give it `pages` at a time.
    pub(crate) fn for_paging<O>(
        ferry: &Ferry<'a, O>,
        pd: PdId,
        iova: u64,
        length: u64,
        access: u8,
        pages: usize,
    ) -> Made<'a> {
        let command = RegMr {
            pd,
            mr_length: Split64::new(length),
            phys_page_size_shift: kernel::page::PAGE_SHIFT as u8,
            permissions: access,
            iova: Split64::new(iova),
            ..Default::default()
        };
        let list = ring::allocate(ferry.hardware.pci.as_ref(), pages * ADDRESS_SIZE)?;
        let paging = pin_init!(Paging { list, key <- new_mutex!(()) });
        let backing = Backing::Paged(KBox::pin_init(paging, GFP_KERNEL)?);
        Self::create(ferry, pd, &command, ((), 0), backing)
    }

    pub(crate) fn hardware(&self) -> &Hardware<'a> {
        &self.handle.hardware
    }

    /// `None` for a region that is not on demand.
    pub(super) fn lock_key(&self) -> Option<MutexGuard<'_, ()>> {
        match self.handle.memory() {
            Ok(Backing::Paged(paging)) => Some(paging.key.lock()),
            _ => None,
        }
    }

    /// Gives the device the first `count` pages of the list, from `iova` on.
    pub(crate) fn map_pages(&self, iova: u64, count: usize) -> Result {
        let list = CtrlBuffInfo {
            length: (count * ADDRESS_SIZE) as u32,
            address: Split64::new(self.list_address()?),
        };
        let _key = self.lock_key();
        // Commands are carried out in order, so the unmap that follows a late one also ends that.
        self.hardware().run(&MapPages {
            list,
            lkey: self.handle.live()?.lkey,
            iova: Split64::new(iova),
        })
    }

    /// Takes a range's pages from the device, which is fenced unless it confirms that.
    pub(crate) fn unmap_pages(&self, iova: u64, length: u64) {
        let _key = self.lock_key();
        if self.handle.is_destroyed() {
            return;
        }
        let is_deregistering = self.handle.live().is_err();
        let command = UnmapPages {
            lkey: self.key(),
            iova: Split64::new(iova),
            length: Split64::new(length),
        };
        let submission = AqEntry::new(&command, 0);
        let Err(failure) = self.hardware().execute_with_second_timeout(submission) else {
            return;
        };
        // A device that no longer knows the key has carried out the unanswered deregistration.
        if !(is_deregistering && failure.is_refusal(Status::IllegalParameter)) {
            // The pages are not ours to leak, so a device that cannot be stopped is beyond help.
            self.hardware().reset_after_unconfirmed(submission.opcode);
        }
    }
}
