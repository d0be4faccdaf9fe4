// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A guest's memory. The pages that its NIC must not write to hold a *canary*, a known pattern.

use ferry_device::{GuestMemory, Protection};
use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
};
use vm_memory::{Bytes, MmapRegion, VolatileMemory};
use zerocopy::{FromBytes, IntoBytes};

pub const PAGE_SHIFT: u8 = 12;
pub const PAGE_SIZE: u64 = 1 << PAGE_SHIFT;
/// The DMA address of the memory. It is above 4 GiB, so that both halves of an address matter.
pub const RAM_BASE: u64 = 1 << 32;
/// The contents of a page that the NIC must not write to. The byte is arbitrary.
const CANARY: [u8; PAGE_SIZE as usize] = [0xca; PAGE_SIZE as usize];

/// What is left of a NIC's access to a restricted page.
#[derive(Clone, Copy, PartialEq)]
pub enum PageAccess {
    Unmapped,
    ReadOnly,
}

/// A guest's memory, by DMA addresses. A clone is a view of the same memory, for another thread.
#[derive(Clone)]
pub struct Ram {
    /// The memory, between two guard pages that the NIC cannot access.
    backing: Arc<MmapRegion>,
    /// The address behind the last allocation.
    allocated_end: u64,
    canary_pages: BTreeSet<u64>,
}

/// Returns the offset of a DMA address in [`Ram::backing`].
fn backing_offset(address: u64) -> usize {
    (address + PAGE_SIZE - RAM_BASE) as usize
}

fn page_of(address: u64) -> u64 {
    address & !(PAGE_SIZE - 1)
}

impl Ram {
    /// Creates `size` bytes of memory, and maps them into `memory`, which is a NIC's DMA address
    /// space.
    pub(crate) fn new(size: usize, memory: &mut GuestMemory) -> Self {
        let backing = Arc::new(MmapRegion::new(size + 2 * PAGE_SIZE as usize).unwrap());
        memory.map(
            RAM_BASE,
            backing.clone(),
            backing_offset(RAM_BASE),
            size,
            Protection::ReadWrite,
        );
        let mut ram = Self {
            backing,
            allocated_end: RAM_BASE,
            canary_pages: BTreeSet::new(),
        };
        for guard_page in [RAM_BASE - PAGE_SIZE, RAM_BASE + size as u64] {
            ram.restrict_page(guard_page, PageAccess::Unmapped, memory);
        }
        ram
    }

    /// Allocates zeroed memory. It is aligned to its size rounded up to a power of two, and at
    /// least to a page.
    pub fn alloc(&mut self, size: u64) -> u64 {
        let alignment = size.next_power_of_two().max(PAGE_SIZE);
        let address = self.allocated_end.next_multiple_of(alignment);
        self.allocated_end = address + size;
        let end_with_guard_page = backing_offset(self.allocated_end + PAGE_SIZE);
        assert!(
            end_with_guard_page <= self.backing.size(),
            "the guest is out of memory"
        );
        address
    }

    /// Allocates memory that holds `bytes`, and returns its address.
    pub fn alloc_with(&mut self, bytes: &[u8]) -> u64 {
        let address = self.alloc(bytes.len() as u64);
        self.write(address, bytes);
        address
    }

    /// Writes `bytes`. A write that would touch a canary page is skipped, so that only the NIC can
    /// be to blame for a changed canary.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        let touched = page_of(address)..address + bytes.len() as u64;
        if self.canary_pages.range(touched).next().is_some() {
            return;
        }
        self.backing
            .as_volatile_slice()
            .write_slice(bytes, backing_offset(address))
            .unwrap();
    }

    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.backing
            .as_volatile_slice()
            .read_slice(&mut bytes, backing_offset(address))
            .unwrap();
        bytes
    }

    pub fn read_value<T: FromBytes + IntoBytes>(&self, address: u64) -> T {
        T::read_from_bytes(&self.read(address, size_of::<T>())).unwrap()
    }

    /// Reads one byte, ordered before all later reads.
    pub fn load_acquire(&self, address: u64) -> u8 {
        self.backing
            .as_volatile_slice()
            .load(backing_offset(address), Ordering::Acquire)
            .unwrap()
    }

    /// Fills the page of `address` with the canary, and limits the NIC's access to that page.
    pub(crate) fn restrict_page(
        &mut self,
        address: u64,
        access: PageAccess,
        memory: &mut GuestMemory,
    ) {
        let page = page_of(address);
        self.write(page, &CANARY);
        self.canary_pages.insert(page);
        match access {
            PageAccess::Unmapped => memory.unmap(page, PAGE_SIZE),
            PageAccess::ReadOnly => {
                let backing = self.backing.clone();
                memory.map(
                    page,
                    backing,
                    backing_offset(page),
                    PAGE_SIZE as usize,
                    Protection::ReadOnly,
                );
            }
        }
    }

    /// Asserts that the NIC has not written to a guard page or to a restricted page.
    pub fn check_canaries(&self) {
        for &page in &self.canary_pages {
            assert!(
                self.read(page, CANARY.len()) == CANARY,
                "the NIC wrote to page {page:#x}"
            );
        }
    }
}
