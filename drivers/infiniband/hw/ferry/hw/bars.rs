// SPDX-License-Identifier: GPL-2.0

//! The BARs in which the device gives queues their places.

use super::hardware::Hardware;
use ferry_abi::regs;
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};
use rdma::{
    support::{BarWindow, Caching, IoMapping},
    Caller, //
};

/// A BAR, and the checks of the offsets that the device gives for it.
pub(crate) struct Bar<'a> {
    hardware: Arc<Hardware<'a>>,
    window: BarWindow<'a>,
    caching: Caching,
    /// The first offset that is not the registers'.
    first: usize,
    alignment: usize,
}

/// A piece of a BAR, as a process finds it.
pub(crate) struct Shared {
    /// For `mmap`.
    pub(crate) key: u64,
    /// Within that mapping.
    pub(crate) offset: u32,
}

impl<'a> Bar<'a> {
    pub(crate) fn descriptors(hardware: &Arc<Hardware<'a>>) -> Result<Self> {
        Self::open(
            hardware,
            regs::MEM_BAR,
            true,
            Caching::WriteCombining,
            size_of::<u64>(),
        )
    }

    /// The doorbells can be in a BAR of their own, or in one of the other two.
    pub(crate) fn doorbells(hardware: &Arc<Hardware<'a>>, number: u32) -> Result<Self> {
        let own = number != regs::REG_BAR && number != regs::MEM_BAR;
        Self::open(hardware, number, own, Caching::Uncached, size_of::<u32>())
    }

    fn open(
        hardware: &Arc<Hardware<'a>>,
        number: u32,
        claim: bool,
        caching: Caching,
        alignment: usize,
    ) -> Result<Self> {
        let window = BarWindow::new(hardware.pci, number, claim.then_some(c"ferry"))
            .inspect_err(|why| dev_err!(hardware.pci, "cannot use BAR {}: {:?}\n", number, why))?;
        let first = if number == regs::REG_BAR {
            regs::SIZE.next_multiple_of(PAGE_SIZE)
        } else {
            0
        };
        Ok(Self {
            hardware: hardware.clone(),
            window,
            caching,
            first,
            alignment,
        })
    }

    /// Calls `open` with an offset that the device gave, and fails the verb if that is a bad one.
    fn checked<T>(&self, offset: u32, open: impl FnOnce(usize) -> Result<T>) -> Result<T> {
        let offset = offset as usize;
        let result = if offset >= self.first && offset.checked_rem(self.alignment) == Some(0) {
            open(offset)
        } else {
            Err(ERANGE)
        };
        result.map_err(|why| {
            if why == ERANGE {
                self.hardware.reject_reply("BAR offset")
            } else {
                why
            }
        })
    }

    /// Lets a process map `length` bytes at `offset`.
    pub(crate) fn share(
        &self,
        caller: &mut Caller<'_>,
        offset: u32,
        length: usize,
    ) -> Result<Shared> {
        let pages = self.checked(offset, |offset| {
            self.window.pages(offset, length, self.caching)
        })?;
        Ok(Shared {
            offset: pages.offset(),
            key: caller.mmap_entry_insert(pages)?,
        })
    }

    /// Maps `length` bytes at `offset` for the kernel.
    pub(crate) fn map(&self, offset: u32, length: usize) -> Result<IoMapping<'a>> {
        self.checked(offset, |offset| {
            self.window.map(offset, length, self.caching)
        })
    }
}

/// The size of a doorbell.
pub(crate) const DOORBELL: usize = size_of::<u32>();
