// SPDX-License-Identifier: GPL-2.0

//! MRs with on-demand paging (ODP), which only the RoCE device has.
//!
//! Such an MR pins nothing. The driver maps pages when the device faults on them, and unmaps them
//! when the kernel takes them away. Memory reclaim waits for both mapping and unmapping, so neither
//! may allocate.

use super::{
    Backing,
    FastRegMr,
    Mr,
    NewMr, //
};
use crate::{
    hw::{
        hardware::Hardware,
        ring::{
            self,
            Dma, //
        }, //
    },
    verbs::device::Ferry, //
};
use ferry_abi::{
    admin::{
        AqEntry,
        CtrlBuffInfo,
        PdId,
        RegMr,
        Status, //
    },
    page_list::ADDRESS_SIZE,
    roce::admin::{
        MapPages,
        UnmapPages, //
    },
    Split64, //
};
use kernel::{
    page::PAGE_SHIFT,
    prelude::*,
    sync::{
        new_mutex,
        Mutex,
        MutexGuard, //
    }, //
};

/// What the driver keeps for an ODP MR.
#[pin_data]
pub(super) struct OdpBacking {
    /// The page list that the next [`MapPages`] command points to.
    pub(super) page_list: Dma,
    /// This lock is held while pages are mapped or unmapped, and while a process deregisters the
    /// MR. Faults and invalidations go on during a deregistration, after which the device may give
    /// the `lkey` to another MR. The lock keeps their commands from reaching that MR.
    #[pin]
    lkey_lock: Mutex<()>,
}

impl<'a> Mr<'a> {
    /// Creates an ODP MR with no pages mapped. Up to `max_pages_per_map` can be mapped at a time.
    pub(crate) fn new_odp<S>(
        ferry: &Ferry<'a, S>,
        pd: PdId,
        iova: u64,
        length: u64,
        permissions: u8,
        max_pages_per_map: usize,
    ) -> Result<NewMr<'a>> {
        let command = RegMr {
            pd,
            mr_length: Split64::new(length),
            phys_page_size_shift: PAGE_SHIFT as u8,
            permissions,
            iova: Split64::new(iova),
            ..Default::default()
        };
        let list_size = max_pages_per_map * ADDRESS_SIZE;
        let page_list = ring::allocate(ferry.hardware.pci.as_ref(), list_size)?;
        let odp = pin_init!(OdpBacking {
            page_list,
            lkey_lock <- new_mutex!(()),
        });
        let backing = Backing::Odp(KBox::pin_init(odp, GFP_KERNEL)?);
        Self::create(ferry, pd, &command, backing)
    }

    pub(crate) fn hardware(&self) -> &Hardware<'a> {
        &self.handle.hardware
    }

    /// Takes the [`OdpBacking::lkey_lock`] of an ODP MR. Any other MR needs no lock.
    pub(super) fn lock_lkey(&self) -> Option<MutexGuard<'_, ()>> {
        match self.handle.memory() {
            Ok(Backing::Odp(odp)) => Some(odp.lkey_lock.lock()),
            _ => None,
        }
    }

    /// Maps the first `page_count` entries of the MR's page list, from `iova` on.
    pub(crate) fn map_pages(&self, iova: u64, page_count: usize) -> Result {
        let list = CtrlBuffInfo {
            length: (page_count * ADDRESS_SIZE) as u32,
            address: Split64::new(self.page_list_address()?),
        };
        let _lkey_guard = self.lock_lkey();
        // A timeout needs no handling here. After any error the `rdma` crate unmaps these pages.
        // The device carries out commands in order, so that unmap also undoes a mapping made late.
        self.hardware().run(&MapPages {
            list,
            lkey: self.handle.live()?.lkey,
            iova: Split64::new(iova),
        })
    }

    /// Unmaps `length` bytes from `iova` on. The device is reset if it does not confirm the
    /// command.
    pub(crate) fn unmap_pages(&self, iova: u64, length: u64) {
        let _lkey_guard = self.lock_lkey();
        if self.handle.is_destroyed() {
            return;
        }
        // The handle, which tracks the MR in the device, is neither live nor destroyed while a
        // deregistration that has timed out awaits its completion.
        let dereg_is_unanswered = self.handle.live().is_err();
        let unmap = UnmapPages {
            lkey: self.lkey(),
            iova: Split64::new(iova),
            length: Split64::new(length),
        };
        let command = AqEntry::new(&unmap, AqEntry::NO_FLAGS);
        let Err(error) = self.hardware().execute_with_second_timeout(command) else {
            return;
        };
        if dereg_is_unanswered && error.is_refusal(Status::IllegalParameter) {
            // The device does not know the `lkey` any more, so it has deregistered the MR.
            return;
        }
        // The kernel reuses the pages whatever happens here, so only a reset keeps the device away
        // from them.
        self.hardware().reset_after_unconfirmed(command.opcode);
    }
}
