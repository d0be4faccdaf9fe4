// SPDX-License-Identifier: GPL-2.0

//! The BARs that hold doorbells and EFA's send queues.
//!
//! When the device creates a queue, its reply has the queue's offsets in these BARs. This module
//! checks such an offset, and maps that part of the BAR for a process or for the kernel.

use super::hardware::Hardware;
use ferry_abi::regs;
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::Arc, //
};
use rdma::{
    support::{BarWindow, Caching, IoMapping},
    Caller, //
};

/// The size of a doorbell register in bytes.
pub(crate) const DOORBELL_SIZE: usize = size_of::<u32>();

/// The name under which a BAR is reserved in `/proc/iomem`.
const REGION_NAME: &CStr = c"ferry";

/// A BAR whose parts the device assigns to queues.
pub(crate) struct Bar<'a> {
    hardware: Arc<Hardware<'a>>,
    /// The whole BAR, from which parts are mapped.
    window: BarWindow<'a>,
    caching: Caching,
    /// Lower offsets are refused, because they would expose the page of the device's registers.
    min_offset: usize,
    /// Every offset must be a multiple of this.
    alignment: usize,
}

/// Where a process finds a part of a BAR.
pub(crate) struct MmapLocation {
    /// The file offset that the process passes to `mmap()`.
    pub(crate) key: u64,
    /// The offset of the part within that mapping.
    pub(crate) offset: u32,
}

impl<'a> Bar<'a> {
    /// Opens the BAR into which software writes EFA's send WQEs.
    pub(crate) fn send_queues(hardware: &Arc<Hardware<'a>>) -> Result<Self> {
        // The device's offsets must be aligned to the 64-bit words in which WQEs are written.
        Self::open(
            hardware,
            regs::MEM_BAR,
            Some(REGION_NAME),
            Caching::WriteCombining,
            size_of::<u64>(),
        )
    }

    /// Opens the BAR `number`, in which the device has its doorbells.
    pub(crate) fn doorbells(hardware: &Arc<Hardware<'a>>, number: u32) -> Result<Self> {
        // The doorbells can share the BAR of the registers or that of EFA's send queues. Those two
        // BARs are reserved by `Registers::new` and `Bar::send_queues`, and a second reservation
        // would fail.
        let is_shared = number == regs::REG_BAR || number == regs::MEM_BAR;
        let reserve_as = if is_shared { None } else { Some(REGION_NAME) };
        Self::open(
            hardware,
            number,
            reserve_as,
            Caching::Uncached,
            DOORBELL_SIZE,
        )
    }

    /// Opens the BAR `number`. With `reserve_as`, the BAR is also reserved under that name.
    fn open(
        hardware: &Arc<Hardware<'a>>,
        number: u32,
        reserve_as: Option<&'static CStr>,
        caching: Caching,
        alignment: usize,
    ) -> Result<Self> {
        let window = BarWindow::new(hardware.pci, number, reserve_as).inspect_err(|error| {
            dev_err!(hardware.pci, "cannot use BAR {}: {:?}\n", number, error)
        })?;
        let min_offset = if number == regs::REG_BAR {
            regs::SIZE.next_multiple_of(PAGE_SIZE)
        } else {
            0
        };
        Ok(Self {
            hardware: hardware.clone(),
            window,
            caching,
            min_offset,
            alignment,
        })
    }

    /// Calls `map` with an `offset` that the device has given, unless that offset is impossible.
    ///
    /// `map` fails with `ERANGE` if the range goes beyond the end of the BAR.
    fn with_offset<T>(&self, offset: u32, map: impl FnOnce(usize) -> Result<T>) -> Result<T> {
        let offset = offset as usize;
        let is_aligned = offset.checked_rem(self.alignment) == Some(0);
        if offset < self.min_offset || !is_aligned {
            return Err(self.hardware.reject_reply("BAR offset"));
        }
        match map(offset) {
            Err(error) if error == ERANGE => Err(self.hardware.reject_reply("BAR offset")),
            result => result,
        }
    }

    /// Lets the calling process map the pages that hold `length` bytes at `offset`.
    pub(crate) fn share(
        &self,
        caller: &mut Caller<'_>,
        offset: u32,
        length: usize,
    ) -> Result<MmapLocation> {
        let pages = self.with_offset(offset, |offset| {
            self.window.pages(offset, length, self.caching)
        })?;
        let offset = pages.offset();
        let key = caller.mmap_entry_insert(pages)?;
        Ok(MmapLocation { key, offset })
    }

    /// Maps `length` bytes at `offset` for the kernel.
    pub(crate) fn map(&self, offset: u32, length: usize) -> Result<IoMapping<'a>> {
        self.with_offset(offset, |offset| {
            self.window.map(offset, length, self.caching)
        })
    }
}
