// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Guest memory as a NIC sees it: the ranges that are mapped for DMA, and the NIC's accesses to
//! them.
//!
//! An emulated NIC reaches guest memory only through [`GuestMemory`]. An access to an address that
//! is not mapped touches nothing, and is recorded as a [`DmaFault`], as behind an IOMMU.

mod grant;
mod order;
mod write_log;

pub(crate) use grant::{DmaGrant, Revoked};
pub(crate) use order::WriteOrder;

use ferry_abi::ring::Phased;
use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fmt,
    ops::Range,
    sync::Arc,
    sync::atomic::{AtomicU64, Ordering},
};
use vm_memory::{Bytes, MmapRegion, VolatileMemory, VolatileSlice};
use write_log::WriteLog;
use zerocopy::{FromBytes, IntoBytes};

const U32_SIZE: usize = size_of::<u32>();
const U64_SIZE: usize = size_of::<u64>();

/// What a device does to guest memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DmaDirection {
    /// The device reads guest memory.
    Read,
    /// The device writes guest memory.
    Write,
}

/// The accesses that a DMA mapping allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// The device may only read.
    ReadOnly,
    /// The device may read and write.
    ReadWrite,
}

/// An access to an address that is not mapped, or a write to one that is mapped read-only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DmaFault {
    /// The first address that could not be reached.
    pub address: u64,
    /// Whether the device was reading or writing.
    pub direction: DmaDirection,
}

impl fmt::Display for DmaFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let access = match self.direction {
            DmaDirection::Read => "read of",
            DmaDirection::Write => "write to",
        };
        write!(f, "DMA {access} unmapped address {:#x}", self.address)
    }
}

impl std::error::Error for DmaFault {}

/// The DMA faults that a NIC has had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DmaFaults {
    /// The number of faults.
    pub count: u64,
    /// The earliest fault.
    pub first: Option<DmaFault>,
}

/// A range of DMA addresses. An SGE translates to a list of these.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DmaRange {
    pub(crate) address: u64,
    pub(crate) length: usize,
}

/// A range of DMA addresses, and this process's mapping of the guest memory behind it.
#[derive(Clone)]
struct Mapping {
    /// The first DMA address.
    address: u64,
    length: usize,
    backing: Arc<MmapRegion>,
    /// Where the mapping starts in `backing`.
    offset: usize,
    protection: Protection,
}

impl Mapping {
    /// Returns the offsets in the backing of the `length` bytes at `address`, or of as many of them
    /// as lie in this mapping. `address` must lie in this mapping.
    fn clipped_offsets(&self, address: u64, length: usize) -> Range<usize> {
        let skipped = (address - self.address) as usize;
        let start = self.offset + skipped;
        start..start + length.min(self.length - skipped)
    }

    /// Returns the offsets in the backing of `range`, if the whole range lies in this mapping.
    fn offsets(&self, range: &DmaRange) -> Option<Range<usize>> {
        let skipped = range.address.wrapping_sub(self.address) as usize;
        let available = self.length.checked_sub(skipped)?;
        if range.length > available {
            return None;
        }
        let start = self.offset + skipped;
        Some(start..start + range.length)
    }
}

/// The guest memory that one NIC can reach.
#[derive(Default)]
pub struct GuestMemory {
    /// By first DMA address. No two mappings overlap.
    mappings: BTreeMap<u64, Mapping>,
    faults: Cell<DmaFaults>,
    /// Counts the calls of `revoke_grants`, each of which invalidates all earlier `DmaGrant`s.
    grant_generation: grant::Generation,
    write_order: WriteOrder,
    /// The NIC's latest writes. `None` without `ferry run --check`, which has to tell the NIC's
    /// writes from a program's.
    write_log: Option<Box<RefCell<WriteLog>>>,
}

impl GuestMemory {
    /// Maps `length` bytes of `backing`, from `offset`, at the DMA address `address`. The new
    /// mapping replaces whatever was mapped there.
    pub fn map(
        &mut self,
        address: u64,
        backing: Arc<MmapRegion>,
        offset: usize,
        length: usize,
        protection: Protection,
    ) {
        self.unmap(address, length as u64);
        let length = length.min(backing.size().saturating_sub(offset));
        if length == 0 || address.checked_add(length as u64).is_none() {
            return;
        }
        let mapping = Mapping {
            address,
            length,
            backing,
            offset,
            protection,
        };
        self.mappings.insert(address, mapping);
    }

    /// Unmaps a range of DMA addresses, and waits for any copy that may still be using it.
    pub fn unmap(&mut self, address: u64, length: u64) {
        let end = address.saturating_add(length);
        self.split_mapping_at(address);
        self.split_mapping_at(end);
        while let Some((&start, _)) = self.mappings.range(address..end).next() {
            self.mappings.remove(&start);
            self.revoke_grants();
        }
    }

    /// Splits the mapping that has addresses on both sides of `address`, if there is one.
    fn split_mapping_at(&mut self, address: u64) {
        let Some((_, head)) = self.mappings.range_mut(..address).next_back() else {
            return;
        };
        let head_length = (address - head.address) as usize;
        if head_length >= head.length {
            return;
        }
        let tail = Mapping {
            address,
            length: head.length - head_length,
            offset: head.offset + head_length,
            ..head.clone()
        };
        head.length = head_length;
        self.mappings.insert(address, tail);
    }

    /// Sets the order in which the guest's CPUs see the bytes of a payload.
    pub(crate) fn set_write_order(&mut self, order: WriteOrder) {
        self.write_order = order;
    }

    /// Returns the DMA faults that the NIC has had.
    pub fn faults(&self) -> DmaFaults {
        self.faults.get()
    }

    fn record_fault(&self, address: u64, direction: DmaDirection) -> DmaFault {
        let fault = DmaFault { address, direction };
        let mut faults = self.faults.get();
        faults.count += 1;
        faults.first.get_or_insert(fault);
        self.faults.set(faults);
        fault
    }

    fn find_mapping(&self, address: u64) -> Option<&Mapping> {
        let (_, mapping) = self.mappings.range(..=address).next_back()?;
        (address - mapping.address < mapping.length as u64).then_some(mapping)
    }

    /// Returns the mapping for an access to `address`, or records a fault if none allows the
    /// access.
    fn mapping_for(&self, address: u64, direction: DmaDirection) -> Result<&Mapping, DmaFault> {
        let is_read = direction == DmaDirection::Read;
        match self.find_mapping(address) {
            Some(mapping) if is_read || mapping.protection == Protection::ReadWrite => Ok(mapping),
            _ => Err(self.record_fault(address, direction)),
        }
    }

    /// Returns this process's mapping of the `length` bytes at `address`. The slice is shorter than
    /// `length` if the mapping ends first.
    fn slice(
        &self,
        address: u64,
        length: usize,
        direction: DmaDirection,
    ) -> Result<VolatileSlice<'_>, DmaFault> {
        let mapping = self.mapping_for(address, direction)?;
        let offsets = mapping.clipped_offsets(address, length);
        let slice = mapping.backing.get_slice(offsets.start, offsets.len());
        slice.map_err(|_| self.record_fault(address, direction))
    }

    pub(crate) fn read(&self, mut address: u64, mut bytes: &mut [u8]) -> Result<(), DmaFault> {
        while !bytes.is_empty() {
            let source = self.slice(address, bytes.len(), DmaDirection::Read)?;
            let copied = source.copy_to(bytes);
            address += copied as u64;
            bytes = &mut bytes[copied..];
        }
        Ok(())
    }

    /// Returns whether all of `range` is mapped. No fault is recorded if it is not.
    pub(crate) fn is_readable(&self, range: &DmaRange) -> bool {
        let mut address = range.address;
        let mut remaining = range.length;
        while remaining > 0 {
            let Some(mapping) = self.find_mapping(address) else {
                return false;
            };
            let length = mapping.clipped_offsets(address, remaining).len();
            address += length as u64;
            remaining -= length;
        }
        true
    }

    pub(crate) fn read_value<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T, DmaFault> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Writes bytes that do not end a payload, and so ignores `WriteOrder::LastByteLast`.
    /// [`Self::scatter`] writes whole payloads.
    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Result<(), DmaFault> {
        self.write_in_order(self.write_order.before_last_chunk(), address, bytes)
    }

    fn write_in_order(
        &self,
        order: WriteOrder,
        mut address: u64,
        mut bytes: &[u8],
    ) -> Result<(), DmaFault> {
        self.log_write(address, bytes.len());
        while !bytes.is_empty() {
            let target = self.slice(address, bytes.len(), DmaDirection::Write)?;
            let (chunk, remaining) = bytes.split_at(target.len());
            order.for_chunk_before(remaining).write(chunk, target);
            address += chunk.len() as u64;
            bytes = remaining;
        }
        Ok(())
    }

    /// Writes `payload` to `ranges`, and stops where the shorter of the two ends.
    pub(crate) fn scatter(&self, mut payload: &[u8], ranges: &[DmaRange]) -> Result<(), DmaFault> {
        for range in ranges {
            let (chunk, remaining) = payload.split_at(range.length.min(payload.len()));
            let order = self.write_order.for_chunk_before(remaining);
            self.write_in_order(order, range.address, chunk)?;
            payload = remaining;
        }
        Ok(())
    }

    /// Reads an aligned 32-bit word, with acquire ordering.
    pub(crate) fn load(&self, address: u64) -> Result<u32, DmaFault> {
        let source = self.slice(address, U32_SIZE, DmaDirection::Read)?;
        let loaded = source.load(0, Ordering::Acquire);
        loaded.map_err(|_| self.record_fault(address, DmaDirection::Read))
    }

    /// Writes an aligned 32-bit word, with release ordering.
    pub(crate) fn store(&self, address: u64, word: u32) -> Result<(), DmaFault> {
        let target = self.slice(address, U32_SIZE, DmaDirection::Write)?;
        let stored = target.store(word, 0, Ordering::Release);
        stored.map_err(|_| self.record_fault(address, DmaDirection::Write))
    }

    /// Changes an aligned 64-bit word atomically, and returns its old value.
    pub(crate) fn update(
        &self,
        address: u64,
        change: impl Fn(u64) -> u64,
    ) -> Result<u64, DmaFault> {
        self.log_write(address, U64_SIZE);
        let target = self.slice(address, U64_SIZE, DmaDirection::Write)?;
        let Ok(word) = target.get_atomic_ref::<AtomicU64>(0) else {
            return Err(self.record_fault(address, DmaDirection::Write));
        };
        // The update cannot fail, since the closure always returns a value.
        let (Ok(old) | Err(old)) =
            word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |old| Some(change(old)));
        Ok(old)
    }

    /// Writes `bytes` for a guest that polls the 32-bit word at offset `flag_offset` in them. That
    /// word is written last, so a guest that sees the word sees all the bytes.
    pub(crate) fn publish(
        &self,
        address: u64,
        bytes: &[u8],
        flag_offset: usize,
    ) -> Result<(), DmaFault> {
        let address_of = |offset: usize| address.wrapping_add(offset as u64);
        let flag_end = flag_offset + U32_SIZE;
        self.write(address, &bytes[..flag_offset])?;
        self.write(address_of(flag_end), &bytes[flag_end..])?;
        let mut flag = [0; U32_SIZE];
        flag.copy_from_slice(&bytes[flag_offset..flag_end]);
        self.store(address_of(flag_offset), u32::from_le_bytes(flag))
    }

    /// Writes the first `size` bytes of a ring's entry, such as a CQE. The word with the phase bit
    /// is written last.
    pub(crate) fn publish_entry<T: Phased>(
        &self,
        address: u64,
        entry: &T,
        size: usize,
    ) -> Result<(), DmaFault> {
        let phase_word = T::PHASE_BYTE / U32_SIZE * U32_SIZE;
        self.publish(address, &entry.as_bytes()[..size], phase_word)
    }

    /// Checks that all of `ranges` is mapped for `direction`, and grants access to that memory for
    /// one copy that runs without the NIC's lock.
    pub(crate) fn grant(
        &self,
        ranges: &[DmaRange],
        direction: DmaDirection,
    ) -> Result<DmaGrant, DmaFault> {
        let mut grant = DmaGrant::new(&self.grant_generation, ranges.len(), self.write_order);
        if let (Some(log), DmaDirection::Write) = (&self.write_log, direction) {
            grant.write_in_progress = Some(log.borrow_mut().begin_writes(ranges));
        }
        let mut unchecked = ranges;
        while let Some((range, following)) = unchecked.split_first() {
            unchecked = following;
            let mut address = range.address;
            let mut remaining = range.length;
            while remaining > 0 {
                let mapping = self.mapping_for(address, direction)?;
                let offsets = mapping.clipped_offsets(address, remaining);
                address += offsets.len() as u64;
                remaining -= offsets.len();
                let segments = grant.segments_for(&mapping.backing);
                segments.push(offsets);
                if remaining == 0 {
                    // The next ranges usually lie in the same mapping, and need no lookup.
                    let old_count = segments.len();
                    segments.extend(unchecked.iter().map_while(|next| mapping.offsets(next)));
                    unchecked = &unchecked[segments.len() - old_count..];
                }
            }
        }
        Ok(grant)
    }

    /// Revokes every [`DmaGrant`] of this NIC. Waits for the copies that are running, and makes
    /// those that have not begun fail.
    pub(crate) fn revoke_grants(&self) {
        self.grant_generation.advance();
    }
}
