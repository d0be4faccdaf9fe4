// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A guest's memory, with canaries wherever the NIC must not write.

use ferry_device::{GuestMemory, Protection};
use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
};
use vm_memory::{Bytes, MmapRegion, VolatileMemory};
use zerocopy::{FromBytes, IntoBytes};

pub const PAGE: u64 = 4096;
/// Above 4 GiB, so that both halves of an address matter.
pub const RAM_BASE: u64 = 1 << 32;
const CANARY: [u8; PAGE as usize] = [0xca; PAGE as usize];

/// A clone is a view of the same memory, for another thread.
#[derive(Clone)]
pub struct Ram {
    /// The memory, between two pages that are never mapped.
    region: Arc<MmapRegion>,
    free: u64,
    canaries: BTreeSet<u64>,
}

fn offset(address: u64) -> usize {
    (address + PAGE - RAM_BASE) as usize
}

impl Ram {
    pub(crate) fn new(size: usize, memory: &mut GuestMemory) -> Self {
        let region = Arc::new(MmapRegion::new(size + 2 * PAGE as usize).unwrap());
        memory.map(
            RAM_BASE,
            region.clone(),
            offset(RAM_BASE),
            size,
            Protection::ReadWrite,
        );
        let mut ram = Self {
            region,
            free: RAM_BASE,
            canaries: BTreeSet::new(),
        };
        for guard in [RAM_BASE - PAGE, RAM_BASE + size as u64] {
            ram.withhold(guard, false, memory);
        }
        ram
    }

    /// Zeroed memory, aligned to its size rounded up to a power of two.
    pub fn alloc(&mut self, size: u64) -> u64 {
        let address = self
            .free
            .next_multiple_of(size.next_power_of_two().max(PAGE));
        self.free = address + size;
        assert!(
            offset(self.free + PAGE) <= self.region.size(),
            "the guest is out of memory"
        );
        address
    }

    /// Copies `bytes` to new memory.
    pub fn place(&mut self, bytes: &[u8]) -> u64 {
        let address = self.alloc(bytes.len() as u64);
        self.write(address, bytes);
        address
    }

    /// Writes, unless that would harm a canary.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        if self
            .canaries
            .range(address & !(PAGE - 1)..address + bytes.len() as u64)
            .count()
            == 0
        {
            self.region
                .as_volatile_slice()
                .write_slice(bytes, offset(address))
                .unwrap();
        }
    }

    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.region
            .as_volatile_slice()
            .read_slice(&mut bytes, offset(address))
            .unwrap();
        bytes
    }

    /// Reads one byte, before all later reads.
    pub fn byte(&self, address: u64) -> u8 {
        self.region
            .as_volatile_slice()
            .load(offset(address), Ordering::Acquire)
            .unwrap()
    }

    pub fn get<T: FromBytes + IntoBytes>(&self, address: u64) -> T {
        T::read_from_bytes(&self.read(address, size_of::<T>())).unwrap()
    }

    pub(crate) fn withhold(&mut self, address: u64, readable: bool, memory: &mut GuestMemory) {
        let page = address & !(PAGE - 1);
        self.write(page, &CANARY);
        self.canaries.insert(page);
        match readable {
            true => memory.map(
                page,
                self.region.clone(),
                offset(page),
                PAGE as usize,
                Protection::ReadOnly,
            ),
            false => memory.unmap(page, PAGE),
        }
    }

    /// Checks that the NIC wrote to no page that it may not write to.
    pub fn check_canaries(&self) {
        for &page in &self.canaries {
            assert!(
                self.read(page, CANARY.len()) == CANARY,
                "the NIC wrote to page {page:#x}"
            );
        }
    }
}
