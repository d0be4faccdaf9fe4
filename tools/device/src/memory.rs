// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Guest memory as a NIC sees it: the ranges that are mapped for DMA.

mod lease;
mod ordered;
mod watch;

pub(crate) use lease::{Lease, Revoked};

use ferry_abi::ring::Phased;
use ordered::Order;
use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    ops::Range,
    sync::Arc,
    sync::atomic::{AtomicU64, Ordering},
};
use vm_memory::{Bytes, MmapRegion, VolatileMemory, VolatileSlice};
use zerocopy::{FromBytes, IntoBytes};

/// An access to memory that is not mapped for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("DMA {} unmapped address {address:#x}", if *.write { "write to" } else { "read of" })]
pub struct DmaFault {
    /// The first address that could not be reached.
    pub address: u64,
    /// Whether the device was writing.
    pub write: bool,
}

/// A range of DMA addresses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) address: u64,
    pub(crate) length: usize,
}

#[derive(Clone)]
struct Mapping {
    region: Arc<MmapRegion>,
    offset: usize,
    length: usize,
    writable: bool,
}

impl Mapping {
    /// The bytes of the region from `skip` bytes into the mapping, at most `length` of them.
    fn part(&self, skip: u64, length: usize) -> Range<usize> {
        let start = self.offset + skip as usize;
        start..start + length.min(self.length - skip as usize)
    }

    /// The bytes of the region that `span` is, if all lie in this mapping, which is at `start`.
    fn whole(&self, start: u64, span: &Span) -> Option<Range<usize>> {
        let skip = span.address.wrapping_sub(start) as usize;
        let room = self.length.checked_sub(skip)?;
        (span.length <= room).then(|| self.offset + skip..self.offset + skip + span.length)
    }
}

/// The memory that one NIC can reach.
#[derive(Default)]
pub struct GuestMemory {
    mappings: BTreeMap<u64, Mapping>,
    faults: Cell<u64>,
    first_fault: Cell<Option<DmaFault>>,
    generation: lease::Generation,
    order: Order,
    watch: Option<Box<RefCell<watch::Watch>>>,
}

impl GuestMemory {
    /// Makes `length` bytes of `region`, from `offset`, appear at `address`.
    pub fn map(
        &mut self,
        address: u64,
        region: Arc<MmapRegion>,
        offset: usize,
        length: usize,
        writable: bool,
    ) {
        self.unmap(address, length as u64);
        let length = length.min(region.size().saturating_sub(offset));
        if length > 0 && address.checked_add(length as u64).is_some() {
            let mapping = Mapping {
                region,
                offset,
                length,
                writable,
            };
            self.mappings.insert(address, mapping);
        }
    }

    /// Sets whether bytes become visible in the order of their addresses, or in any.
    pub(crate) fn set_ordered(&mut self, ordered: bool) {
        self.order = if ordered {
            Order::Ascending
        } else {
            Order::Any
        };
    }

    /// From now on, the last byte of a scatter or of a lease's copy becomes visible last.
    pub(crate) fn place_last_byte_last(&mut self) {
        self.order = Order::LastByteLast;
    }

    /// Removes whatever is mapped in a range.
    pub fn unmap(&mut self, address: u64, length: u64) {
        self.split(address);
        let end = address.saturating_add(length);
        self.split(end);
        while let Some((&start, _)) = self.mappings.range(address..end).next() {
            self.mappings.remove(&start);
            self.revoke_leases();
        }
    }

    /// Makes `address` a boundary between mappings.
    fn split(&mut self, address: u64) {
        let Some((&start, head)) = self.mappings.range_mut(..address).next_back() else {
            return;
        };
        let kept = (address - start) as usize;
        if kept < head.length {
            let mut tail = head.clone();
            tail.offset += kept;
            tail.length -= kept;
            head.length = kept;
            self.mappings.insert(address, tail);
        }
    }

    /// How many accesses have missed, and the first of them.
    pub fn faults(&self) -> (u64, Option<DmaFault>) {
        (self.faults.get(), self.first_fault.get())
    }

    /// The mapping that holds `address`, and where it starts.
    fn find_mapping(&self, address: u64) -> Option<(u64, &Mapping)> {
        let (&start, mapping) = self.mappings.range(..=address).next_back()?;
        (address - start < mapping.length as u64).then_some((start, mapping))
    }

    /// The same for an access, which faults if the mapping is missing or does not allow it.
    fn mapping(&self, address: u64, write: bool) -> Result<(u64, &Mapping), DmaFault> {
        self.find_mapping(address)
            .filter(|(_, mapping)| mapping.writable || !write)
            .ok_or_else(|| self.fault(address, write))
    }

    /// The longest piece, of at most `length` bytes, that starts at `address`.
    fn piece(
        &self,
        address: u64,
        length: usize,
        write: bool,
    ) -> Result<VolatileSlice<'_>, DmaFault> {
        let (start, mapping) = self.mapping(address, write)?;
        let bytes = mapping.part(address - start, length);
        mapping
            .region
            .get_slice(bytes.start, bytes.len())
            .map_err(|_| self.fault(address, write))
    }

    fn fault(&self, address: u64, write: bool) -> DmaFault {
        let fault = DmaFault { address, write };
        self.faults.set(self.faults.get() + 1);
        self.first_fault.set(self.first_fault.get().or(Some(fault)));
        fault
    }

    pub(crate) fn read(&self, mut address: u64, mut bytes: &mut [u8]) -> Result<(), DmaFault> {
        while !bytes.is_empty() {
            let done = self.piece(address, bytes.len(), false)?.copy_to(bytes);
            (address, bytes) = (address + done as u64, &mut bytes[done..]);
        }
        Ok(())
    }

    /// Whether all of `span` is mapped. Asking is no access, and so no fault.
    pub(crate) fn is_readable(&self, span: &Span) -> bool {
        let mut address = span.address;
        let mut left = span.length;
        while left > 0 {
            let Some((start, mapping)) = self.find_mapping(address) else {
                return false;
            };
            let length = mapping.part(address - start, left).len();
            address += length as u64;
            left -= length;
        }
        true
    }

    pub(crate) fn read_value<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T, DmaFault> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes())?;
        Ok(value)
    }

    fn note_write(&self, address: u64, length: usize) {
        if let Some(watch) = &self.watch {
            watch.borrow_mut().note_write(Span { address, length });
        }
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Result<(), DmaFault> {
        self.write_in(self.order.before_the_end(), address, bytes)
    }

    fn write_in(&self, order: Order, mut address: u64, mut bytes: &[u8]) -> Result<(), DmaFault> {
        self.note_write(address, bytes.len());
        while !bytes.is_empty() {
            let piece = self.piece(address, bytes.len(), true)?;
            let (now, later) = bytes.split_at(piece.len());
            let order = if later.is_empty() {
                order
            } else {
                order.before_the_end()
            };
            order.write(now, piece);
            address += now.len() as u64;
            bytes = later;
        }
        Ok(())
    }

    /// Writes a payload to `spans`, until either ends.
    pub(crate) fn scatter(&self, mut bytes: &[u8], spans: &[Span]) -> Result<(), DmaFault> {
        for span in spans {
            let (now, later) = bytes.split_at(span.length.min(bytes.len()));
            let order = if later.is_empty() {
                self.order
            } else {
                self.order.before_the_end()
            };
            self.write_in(order, span.address, now)?;
            bytes = later;
        }
        Ok(())
    }

    /// Reads an aligned word, before all later reads.
    pub(crate) fn load(&self, address: u64) -> Result<u32, DmaFault> {
        (self.piece(address, 4, false)?.load(0, Ordering::Acquire))
            .map_err(|_| self.fault(address, false))
    }

    /// Writes an aligned word, after all earlier writes.
    pub(crate) fn store(&self, address: u64, word: u32) -> Result<(), DmaFault> {
        (self
            .piece(address, 4, true)?
            .store(word, 0, Ordering::Release))
        .map_err(|_| self.fault(address, true))
    }

    /// Changes an aligned 64-bit word atomically, and returns what it was.
    pub(crate) fn update(
        &self,
        address: u64,
        change: impl Fn(u64) -> u64,
    ) -> Result<u64, DmaFault> {
        self.note_write(address, 8);
        let piece = self.piece(address, 8, true)?;
        let word = piece
            .get_atomic_ref::<AtomicU64>(0)
            .map_err(|_| self.fault(address, true))?;
        let (Ok(old) | Err(old)) =
            word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |old| Some(change(old)));
        Ok(old)
    }

    /// Writes `bytes` so that whoever sees the 32-bit word at `last` also sees the rest.
    pub(crate) fn publish(&self, address: u64, bytes: &[u8], last: usize) -> Result<(), DmaFault> {
        let at = |offset: usize| address.wrapping_add(offset as u64);
        self.write(address, &bytes[..last])?;
        self.write(at(last + 4), &bytes[last + 4..])?;
        self.store(
            at(last),
            u32::from_le_bytes([0, 1, 2, 3].map(|byte| bytes[last + byte])),
        )
    }

    /// Writes the first `size` bytes of a ring's entry, its phase last.
    pub(crate) fn publish_entry<T: Phased>(
        &self,
        address: u64,
        entry: &T,
        size: usize,
    ) -> Result<(), DmaFault> {
        self.publish(address, &entry.as_bytes()[..size], T::PHASE_BYTE & !3)
    }

    /// Checks that all of `spans` is mapped, for a copy that runs outside the NIC's lock.
    pub(crate) fn lease(&self, spans: &[Span], write: bool) -> Result<Lease, DmaFault> {
        let mut lease = Lease::new(&self.generation, spans.len(), self.order);
        let watch = self.watch.as_ref().filter(|_| write);
        lease._token = watch.map(|watch| watch.borrow_mut().note_lease(spans));
        let mut rest = spans;
        while let Some((
            &Span {
                mut address,
                mut length,
            },
            after,
        )) = rest.split_first()
        {
            rest = after;
            while length > 0 {
                let (start, mapping) = self.mapping(address, write)?;
                let bytes = mapping.part(address - start, length);
                (address, length) = (address + bytes.len() as u64, length - bytes.len());
                let pieces = lease.pieces_in(&mapping.region);
                pieces.push(bytes);
                // Most spans lie in the mapping of the one before.
                if length == 0 {
                    let before = pieces.len();
                    pieces.extend(rest.iter().map_while(|span| mapping.whole(start, span)));
                    rest = &rest[pieces.len() - before..];
                }
            }
        }
        Ok(lease)
    }

    /// Waits for the copies that are running, and voids the leases of those that have not begun.
    pub(crate) fn revoke_leases(&self) {
        self.generation.advance();
    }
}
