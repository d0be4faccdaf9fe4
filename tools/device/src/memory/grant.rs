// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Access to guest memory that outlasts a NIC's lock, so that a long copy can run with no NIC
//! locked.
//!
//! Each of the two NICs checks its side of the copy under its own lock, and issues a [`DmaGrant`].
//! Anything that can take access away, such as an admin command or a reset, revokes all grants of
//! its NIC. A revocation waits for the copies that are running. A copy that has not begun fails,
//! and is retried after a new check of its lkey and rkey.

use super::order::{WORD_SIZE, WriteOrder};
use parking_lot::RwLock;
use std::{ops::Range, sync::Arc};
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

/// Counts the revocations of one NIC's grants. A running copy holds the read lock, so a revocation
/// waits for the copy.
#[derive(Clone, Default)]
pub(super) struct Generation(Arc<RwLock<u64>>);

impl Generation {
    pub(super) fn advance(&self) {
        *self.0.write() += 1;
    }
}

/// The error of a copy whose grant has been revoked. Nothing has been copied.
#[derive(Debug)]
pub(crate) struct Revoked;

/// This process's mapping of the guest memory in which some consecutive segments of a grant lie. A
/// *segment* is a contiguous run of bytes.
struct Backing {
    memory: Arc<MmapRegion>,
    /// The index of the first of those segments.
    first_segment: usize,
}

/// A NIC's permission for one copy to or from a list of segments of its guest's memory.
pub(crate) struct DmaGrant {
    generation: Generation,
    /// The count of revocations in `generation` when the grant was made.
    granted_in: u64,
    /// The order of the writes, if the grant is the target of the copy.
    write_order: WriteOrder,
    backings: Vec<Backing>,
    /// Each segment is a range of offsets in its backing.
    segments: Vec<Range<usize>>,
    /// While this reference lives, the log of the NIC's writes that `ferry run --check` keeps
    /// counts the copy as unfinished.
    pub(super) write_in_progress: Option<Arc<()>>,
}

impl DmaGrant {
    /// Makes an empty grant, with room for `capacity` segments.
    pub(super) fn new(generation: &Generation, capacity: usize, write_order: WriteOrder) -> Self {
        Self {
            generation: generation.clone(),
            granted_in: *generation.0.read(),
            write_order,
            backings: Vec::new(),
            segments: Vec::with_capacity(capacity),
            write_in_progress: None,
        }
    }

    /// Returns the list of segments, for the caller to append segments that lie in `memory`.
    pub(super) fn segments_for(&mut self, memory: &Arc<MmapRegion>) -> &mut Vec<Range<usize>> {
        let last = self.backings.last();
        if !last.is_some_and(|last| Arc::ptr_eq(&last.memory, memory)) {
            self.backings.push(Backing {
                memory: memory.clone(),
                first_segment: self.segments.len(),
            });
        }
        &mut self.segments
    }

    fn length(&self) -> usize {
        self.segments.iter().map(Range::len).sum()
    }

    /// Copies this grant's memory to that of `target`, and stops where the shorter of the two ends.
    /// The caller must hold no NIC's lock, since a revocation waits for the copy while it holds its
    /// NIC's lock.
    pub(crate) fn copy_to(&self, target: &Self) -> Result<(), Revoked> {
        // A waiting revocation blocks new readers. So two copies in opposite directions could
        // deadlock, unless all copies take the two locks in the same order.
        let mut grants = [self, target];
        grants.sort_by_key(|grant| Arc::as_ptr(&grant.generation.0));
        let [first, second] = grants;
        let first_guard = first.generation.0.read();
        let second_guard = if Arc::ptr_eq(&first.generation.0, &second.generation.0) {
            None
        } else {
            Some(second.generation.0.read())
        };
        let second_generation = second_guard.as_deref().unwrap_or(&first_guard);
        if first.granted_in != *first_guard || second.granted_in != *second_generation {
            return Err(Revoked);
        }

        let length = self.length().min(target.length());
        // The bytes whose order does not matter take the fastest loop.
        let unordered_length = match target.write_order {
            WriteOrder::Any => length,
            WriteOrder::LastByteLast => length.saturating_sub(WORD_SIZE),
            WriteOrder::Ascending => 0,
        };
        let mut reader = Cursor::new(self);
        let mut writer = Cursor::new(target);
        reader.copy_to(&mut writer, unordered_length, |from, to| {
            from.copy_to_volatile_slice(to)
        });
        reader.copy_to(&mut writer, length - unordered_length, |from, to| {
            target.write_order.copy(from, to)
        });
        Ok(())
    }
}

/// A position in the memory of a grant.
struct Cursor<'a> {
    grant: &'a DmaGrant,
    next_segment: usize,
    next_backing: usize,
    /// The backing of the current segment.
    backing: Option<VolatileSlice<'a>>,
    /// What remains of the current segment.
    segment: Range<usize>,
}

impl<'a> Cursor<'a> {
    fn new(grant: &'a DmaGrant) -> Self {
        Self {
            grant,
            next_segment: 0,
            next_backing: 0,
            backing: None,
            segment: 0..0,
        }
    }

    /// Moves to the next segment if the current one is used up. Returns how many bytes remain of
    /// the segment, or `None` at the end of the grant.
    #[inline(always)]
    fn refill(&mut self) -> Option<usize> {
        if self.segment.is_empty() {
            self.segment = self.grant.segments.get(self.next_segment)?.clone();
            if let Some(backing) = self.grant.backings.get(self.next_backing) {
                if backing.first_segment == self.next_segment {
                    self.backing = Some(backing.memory.as_volatile_slice());
                    self.next_backing += 1;
                }
            }
            self.next_segment += 1;
        }
        Some(self.segment.len())
    }

    /// Moves past the next `length` bytes of the current segment, and returns them.
    #[inline(always)]
    fn take(&mut self, length: usize) -> Option<VolatileSlice<'a>> {
        let start = self.segment.start;
        self.segment.start += length;
        self.backing?.subslice(start, length).ok()
    }

    /// Copies the next `length` bytes to `target`, by calling `copy` for each contiguous chunk.
    #[inline(always)]
    fn copy_to(
        &mut self,
        target: &mut Self,
        mut length: usize,
        copy: impl Fn(VolatileSlice<'a>, VolatileSlice<'a>),
    ) {
        while length > 0 {
            let Some(readable) = self.refill() else { break };
            let Some(writable) = target.refill() else {
                break;
            };
            let chunk_length = length.min(readable).min(writable);
            let Some(from) = self.take(chunk_length) else {
                break;
            };
            let Some(to) = target.take(chunk_length) else {
                break;
            };
            copy(from, to);
            length -= chunk_length;
        }
    }
}
