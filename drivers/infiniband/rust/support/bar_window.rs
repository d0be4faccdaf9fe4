// SPDX-License-Identifier: GPL-2.0

//! Maps parts of a PCI BAR, for the kernel or for a process.
//!
//! `kernel::pci::Bar` maps a whole BAR uncached. An RDMA device also has BARs whose parts need
//! write combining, or belong to processes.
//!
//! C headers:
//! - [`include/linux/pci.h`](srctree/include/linux/pci.h)
//! - [`include/linux/io.h`](srctree/include/linux/io.h)

use super::raw::AsRaw;
use crate::bindings;
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{
    device::{Bound, Device},
    error::to_result,
    page::PAGE_SIZE,
    pci,
    prelude::*, //
};

/// How the CPU's writes reach a device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caching {
    /// Each write goes out at once and in order, as a doorbell needs.
    Uncached,
    /// Writes are gathered until the next write barrier, which suits WQEs.
    WriteCombining,
}

/// A memory BAR, parts of which can be mapped, each with its own [`Caching`].
///
/// # Invariants
///
/// `start` and `size` are the physical address and the size of a memory BAR of `device`.
pub struct BarWindow<'a> {
    device: &'a pci::Device<Bound>,
    start: u64,
    size: u64,
    /// The BAR's number if this value has requested the BAR, and so must release it.
    requested_bar: Option<c_int>,
}

impl<'a> BarWindow<'a> {
    /// Opens the BAR with the number `bar`, from 0 to 5. Fails with `ENODEV` if that is not a
    /// memory BAR.
    ///
    /// With a `name`, this also reserves the BAR under that name, with `pci_request_region`. Pass
    /// `None` if the driver has already done so.
    pub fn new(
        device: &'a pci::Device<Bound>,
        bar: u32,
        name: Option<&'static CStr>,
    ) -> Result<Self> {
        let start = device.resource_start(bar)?;
        let size = device.resource_len(bar)?;
        let bar = bar as c_int;
        // SAFETY: The device is valid, and `resource_start` has checked the BAR's number.
        let flags = unsafe { bindings::pci_resource_flags(device.as_raw(), bar) };
        if flags & bindings::IORESOURCE_MEM as c_ulong == 0 || size == 0 {
            return Err(ENODEV);
        }

        let mut requested_bar = None;
        if let Some(name) = name {
            // SAFETY: The device and the BAR's number are valid, and the name is static.
            to_result(unsafe {
                bindings::pci_request_region(device.as_raw(), bar, name.as_char_ptr())
            })?;
            requested_bar = Some(bar);
        }
        // INVARIANT: The range is that of a BAR of the device, and its flags have been checked.
        Ok(Self {
            device,
            start,
            size,
            requested_bar,
        })
    }

    /// Fails with `ERANGE` if a range is empty, or does not lie within the BAR.
    fn check_range(&self, offset: usize, length: usize) -> Result {
        let end = offset.checked_add(length).ok_or(ERANGE)?;
        if length == 0 || end as u64 > self.size {
            return Err(ERANGE);
        }
        Ok(())
    }

    /// Returns the pages that hold `length` bytes at `offset`, for a process to map.
    ///
    /// Fails with `ERANGE` if the range is empty, or does not lie within the BAR.
    pub fn pages(&self, offset: usize, length: usize, caching: Caching) -> Result<BarPages<'a>> {
        self.check_range(offset, length)?;
        let address = self.start + offset as u64;
        // This is not `offset % PAGE_SIZE`: a BAR that is smaller than a page need not start at a
        // page boundary.
        let offset_in_page = address as usize % PAGE_SIZE;
        // INVARIANT: The range has been checked, and is rounded to pages.
        Ok(BarPages {
            device: self.device,
            start: address - offset_in_page as u64,
            size: (offset_in_page + length).next_multiple_of(PAGE_SIZE),
            caching,
            offset_in_page: offset_in_page as u32,
        })
    }

    /// Maps `length` bytes at `offset` for the kernel.
    ///
    /// Fails with `ERANGE` if the range is empty, or does not lie within the BAR.
    pub fn map(&self, offset: usize, length: usize, caching: Caching) -> Result<IoMapping<'a>> {
        self.check_range(offset, length)?;
        let address = self.start + offset as u64;
        let write_combining = caching == Caching::WriteCombining;
        // SAFETY: The range lies within the BAR, which by the type's invariant is device memory.
        let start = unsafe { bindings::ioremap_bar(address, length, write_combining) };
        // INVARIANT: The range has just been mapped, and the device is bound for `'a`.
        Ok(IoMapping {
            start: NonNull::new(start).ok_or(ENOMEM)?,
            length,
            _bound: PhantomData,
        })
    }
}

impl Drop for BarWindow<'_> {
    fn drop(&mut self) {
        if let Some(bar) = self.requested_bar {
            // SAFETY: The device is valid, and `new` has requested this BAR.
            unsafe { bindings::pci_release_region(self.device.as_raw(), bar) };
        }
    }
}

/// Whole pages of a BAR, for a process to map.
///
/// A `BarPages` borrows the bound device, because after an unbind the BAR can move or go to another
/// driver.
///
/// # Invariants
///
/// `start` and `size` are the physical address and the size of pages of a memory BAR of `device`.
pub struct BarPages<'a> {
    device: &'a pci::Device<Bound>,
    pub(crate) start: u64,
    pub(crate) size: usize,
    pub(crate) caching: Caching,
    offset_in_page: u32,
}

impl BarPages<'_> {
    /// Returns the offset, within the first page, of the range that was passed to
    /// [`BarWindow::pages`].
    pub fn offset(&self) -> u32 {
        self.offset_in_page
    }

    /// Returns whether the pages are of a BAR of `device`.
    pub(crate) fn belongs_to(&self, device: *mut bindings::device) -> bool {
        let owner: &Device<Bound> = self.device.as_ref();
        owner.as_raw() == device
    }
}

/// A part of a BAR that is mapped for the kernel to write.
///
/// # Invariants
///
/// This value owns the `ioremap` mapping of `length` bytes at `start`. The mapping's device is
/// bound for `'a`.
pub struct IoMapping<'a> {
    start: NonNull<c_void>,
    length: usize,
    _bound: PhantomData<&'a pci::Device<Bound>>,
}

// SAFETY: A mapping is valid on every CPU, and any thread can unmap it.
unsafe impl Send for IoMapping<'_> {}
// SAFETY: MMIO accesses from several threads are not a data race.
unsafe impl Sync for IoMapping<'_> {}

impl IoMapping<'_> {
    /// Returns the address of `length` bytes at `offset`.
    ///
    /// Fails with `ERANGE` unless they are all mapped, and the address is a multiple of `align`.
    fn address_of(&self, offset: usize, length: usize, align: usize) -> Result<*mut c_void> {
        let end = offset.checked_add(length).ok_or(ERANGE)?;
        let address = self.start.as_ptr().wrapping_byte_add(offset);
        if end > self.length || address.addr() % align != 0 {
            return Err(ERANGE);
        }
        Ok(address)
    }

    /// Writes a register. The device sees the write after all earlier writes to memory.
    pub fn write32(&self, offset: usize, value: u32) -> Result {
        let address = self.address_of(offset, size_of::<u32>(), size_of::<u32>())?;
        // SAFETY: `address_of` has checked that the register is aligned, and within the mapping.
        unsafe { bindings::writel(value, address) };
        Ok(())
    }

    /// Writes `qwords` in as few bus transactions as the CPU can, and without a barrier.
    pub fn write_burst(&self, offset: usize, qwords: &[u64]) -> Result {
        let address = self.address_of(offset, size_of_val(qwords), size_of::<u64>())?;
        // SAFETY: `address_of` has checked that the range is aligned, and within the mapping.
        unsafe { bindings::iowrite64_burst(address, qwords.as_ptr().cast(), qwords.len()) };
        Ok(())
    }
}

impl Drop for IoMapping<'_> {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant, `self` owns the mapping.
        unsafe { bindings::iounmap(self.start.as_ptr()) };
    }
}
