// SPDX-License-Identifier: GPL-2.0

//! Pieces of a BAR, for the kernel or for a process.

use super::AsRaw;
use crate::bindings;
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{
    device::{Bound, Device},
    error::to_result,
    page::PAGE_SIZE,
    pci,
    prelude::*, //
};

/// How the CPU writes to a device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caching {
    /// Each write goes out at once and in order, as a doorbell needs.
    Uncached,
    /// Writes are gathered until the next write barrier, which suits descriptors.
    WriteCombining,
}

/// A memory BAR that is mapped in pieces, because a whole mapping would fix one caching for all.
///
/// # Invariants
///
/// `start` and `size` are those of a memory BAR of `device`.
pub struct BarWindow<'a> {
    device: &'a pci::Device<Bound>,
    start: u64,
    size: u64,
    /// The BAR's number, if this has requested it.
    claim: Option<c_int>,
}

/// Whole pages of a BAR, for a process to map.
///
/// # Invariants
///
/// `start` and `size` are those of pages of a memory BAR of `device`. Once that is unbound, the BAR
/// can move, or go to another driver.
pub struct BarPages<'a> {
    device: &'a pci::Device<Bound>,
    pub(crate) start: u64,
    pub(crate) size: usize,
    pub(crate) combine: bool,
    within: u32,
}

impl BarPages<'_> {
    /// Where in the first page the bytes start that were asked for.
    pub fn offset(&self) -> u32 {
        self.within
    }

    /// Whether the BAR is one of `device`'s.
    pub(crate) fn belongs_to(&self, device: *mut bindings::device) -> bool {
        let owner: &Device<Bound> = self.device.as_ref();
        owner.as_raw() == device
    }
}

impl<'a> BarWindow<'a> {
    /// Opens BAR `bar`, and requests it under `name` unless the driver already has.
    pub fn new(
        device: &'a pci::Device<Bound>,
        bar: u32,
        name: Option<&'static CStr>,
    ) -> Result<Self> {
        let (start, size) = (device.resource_start(bar)?, device.resource_len(bar)?);
        // SAFETY: The device is valid, and the calls above have checked the number.
        let flags = unsafe { bindings::pci_resource_flags(device.as_raw(), bar as c_int) };
        if flags & bindings::IORESOURCE_MEM as c_ulong == 0 || size == 0 {
            return Err(ENODEV);
        }
        if let Some(name) = name {
            // SAFETY: The device and the number are valid, and the name is static.
            to_result(unsafe {
                bindings::pci_request_region(device.as_raw(), bar as c_int, name.as_char_ptr())
            })?;
        }
        // INVARIANT: Checked above.
        Ok(Self {
            device,
            start,
            size,
            claim: name.map(|_| bar as c_int),
        })
    }

    fn check(&self, offset: usize, length: usize) -> Result {
        let end = offset.checked_add(length).ok_or(ERANGE)?;
        if length > 0 && end as u64 <= self.size {
            Ok(())
        } else {
            Err(ERANGE)
        }
    }

    /// The pages that hold `length` bytes at `offset`. `ERANGE` if the BAR does not.
    pub fn pages(&self, offset: usize, length: usize, caching: Caching) -> Result<BarPages<'a>> {
        self.check(offset, length)?;
        // A BAR that is smaller than a page need not start at one.
        let within = (self.start as usize).wrapping_add(offset) % PAGE_SIZE;
        // INVARIANT: The range has been checked.
        Ok(BarPages {
            device: self.device,
            within: within as u32,
            start: self.start + offset as u64 - within as u64,
            size: (within + length).next_multiple_of(PAGE_SIZE),
            combine: caching == Caching::WriteCombining,
        })
    }

    /// Maps `length` bytes at `offset` for the kernel. `ERANGE` if the BAR does not hold them.
    pub fn map(&self, offset: usize, length: usize, caching: Caching) -> Result<IoMapping<'a>> {
        self.check(offset, length)?;
        let combine = caching == Caching::WriteCombining;
        // SAFETY: By the type's invariant the range is device memory.
        let start = unsafe { bindings::ioremap_bar(self.start + offset as u64, length, combine) };
        // INVARIANT: It has just been mapped.
        Ok(IoMapping {
            start: NonNull::new(start).ok_or(ENOMEM)?,
            length,
            _bound: PhantomData,
        })
    }
}

impl Drop for BarWindow<'_> {
    fn drop(&mut self) {
        if let Some(bar) = self.claim {
            // SAFETY: `new` has requested it.
            unsafe { bindings::pci_release_region(self.device.as_raw(), bar) };
        }
    }
}

/// A piece of a BAR that the kernel writes to.
///
/// # Invariants
///
/// `start` is a mapping of our own, of `length` bytes of a device that is bound for `'a`.
pub struct IoMapping<'a> {
    start: NonNull<c_void>,
    length: usize,
    _bound: PhantomData<&'a pci::Device<Bound>>,
}

// SAFETY: A mapping is valid on every CPU.
unsafe impl Send for IoMapping<'_> {}
// SAFETY: Accesses to a device from several threads are no data race.
unsafe impl Sync for IoMapping<'_> {}

impl IoMapping<'_> {
    /// The address of `length` bytes at `offset`, if they are mapped and aligned to `align`.
    fn at(&self, offset: usize, length: usize, align: usize) -> Result<*mut c_void> {
        let address = self.start.as_ptr().wrapping_byte_add(offset);
        let inside = offset
            .checked_add(length)
            .is_some_and(|end| end <= self.length);
        if inside && address.addr() % align == 0 {
            Ok(address)
        } else {
            Err(ERANGE)
        }
    }

    /// Writes a register, after all earlier writes to memory.
    pub fn write32(&self, offset: usize, value: u32) -> Result {
        let address = self.at(offset, size_of::<u32>(), size_of::<u32>())?;
        // SAFETY: By the type's invariant, and `at` has checked the address.
        unsafe { bindings::writel(value, address) };
        Ok(())
    }

    /// Writes `words` in as few bus transactions as the CPU can, and with no barrier.
    pub fn write_burst(&self, offset: usize, words: &[u64]) -> Result {
        let address = self.at(offset, size_of_val(words), size_of::<u64>())?;
        // SAFETY: By the type's invariant, and `at` has checked the range.
        unsafe { bindings::iowrite64_burst(address, words.as_ptr().cast(), words.len()) };
        Ok(())
    }
}

impl Drop for IoMapping<'_> {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant.
        unsafe { bindings::iounmap(self.start.as_ptr()) };
    }
}
