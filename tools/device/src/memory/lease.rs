// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Access to guest memory that outlasts a NIC's lock, so that long copies run outside it.

use super::ordered::{Order, WORD};
use parking_lot::RwLock;
use std::{ops::Range, sync::Arc};
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

/// Counts the times that a NIC's leases were revoked. A running copy holds it for reading.
#[derive(Clone, Default)]
pub(super) struct Generation(Arc<RwLock<u64>>);

impl Generation {
    pub(super) fn advance(&self) {
        *self.0.write() += 1;
    }
}

/// A lease has been revoked, and nothing was copied.
#[derive(Debug)]
pub(crate) struct Revoked;

/// Bytes of one guest that its NIC has checked for one copy.
pub(crate) struct Lease {
    generation: Generation,
    granted_in: u64,
    /// How it is written, as a target.
    order: Order,
    /// Each with the first of `pieces` that lies in it.
    regions: Vec<(Arc<MmapRegion>, usize)>,
    pieces: Vec<Range<usize>>,
    /// Tells the checker that it is still there.
    pub(super) _token: Option<Arc<()>>,
}

impl Lease {
    pub(super) fn new(generation: &Generation, pieces: usize, order: Order) -> Self {
        Self {
            generation: generation.clone(),
            granted_in: *generation.0.read(),
            order,
            regions: Vec::new(),
            pieces: Vec::with_capacity(pieces),
            _token: None,
        }
    }

    /// Its list of pieces, for adding some of `region`.
    pub(super) fn pieces_in(&mut self, region: &Arc<MmapRegion>) -> &mut Vec<Range<usize>> {
        if !self
            .regions
            .last()
            .is_some_and(|(last, _)| Arc::ptr_eq(last, region))
        {
            self.regions.push((region.clone(), self.pieces.len()));
        }
        &mut self.pieces
    }

    fn length(&self) -> usize {
        self.pieces.iter().map(Range::len).sum()
    }

    /// Copies until either lease ends. The caller must hold no NIC's lock.
    pub(crate) fn copy_to(&self, target: &Self) -> Result<(), Revoked> {
        // In one order everywhere, since a waiting revocation holds new readers back.
        let mut both = [self, target];
        both.sort_by_key(|lease| Arc::as_ptr(&lease.generation.0));
        let [one, other] = both.map(|lease| &lease.generation.0);
        let first = one.read();
        let second = (!Arc::ptr_eq(one, other)).then(|| other.read());
        if [*first, *second.as_deref().unwrap_or(&first)] != both.map(|lease| lease.granted_in) {
            return Err(Revoked);
        }
        let (mut from, mut to) = (Cursor::new(self), Cursor::new(target));
        let length = self.length().min(target.length());
        // Only the last word has an order of its own, so all before it takes the plainest loop.
        let unordered = match target.order {
            Order::Any => length,
            Order::LastByteLast => length.saturating_sub(WORD),
            Order::Ascending => 0,
        };
        from.copy_to(&mut to, unordered, |from, to| {
            from.copy_to_volatile_slice(to)
        });
        from.copy_to(&mut to, length - unordered, |from, to| {
            target.order.copy(from, to)
        });
        Ok(())
    }
}

/// A place in a lease.
struct Cursor<'a> {
    lease: &'a Lease,
    /// The next of the lease's pieces and regions.
    next: (usize, usize),
    region: Option<VolatileSlice<'a>>,
    /// What is left of the present piece.
    piece: Range<usize>,
}

impl<'a> Cursor<'a> {
    fn new(lease: &'a Lease) -> Self {
        Self {
            lease,
            next: (0, 0),
            region: None,
            piece: 0..0,
        }
    }

    /// Goes on to the next piece if this one is used up. Says whether there is one.
    #[inline(always)]
    fn fill(&mut self) -> bool {
        if self.piece.is_empty() {
            let (
                Lease {
                    pieces, regions, ..
                },
                (piece, region),
            ) = (self.lease, &mut self.next);
            let Some(bytes) = pieces.get(*piece) else {
                return false;
            };
            if let Some((memory, _)) = regions.get(*region).filter(|(_, first)| first == piece) {
                (self.region, *region) = (Some(memory.as_volatile_slice()), *region + 1);
            }
            (self.piece, *piece) = (bytes.clone(), *piece + 1);
        }
        true
    }

    /// Has `copy` move the next `length` bytes to `target`, piece by piece.
    #[inline(always)]
    fn copy_to(
        &mut self,
        target: &mut Self,
        mut length: usize,
        copy: impl Fn(VolatileSlice<'a>, VolatileSlice<'a>),
    ) {
        while length > 0 && self.fill() && target.fill() {
            let part = length.min(self.piece.len()).min(target.piece.len());
            let Some((from, to)) = self.take(part).zip(target.take(part)) else {
                break;
            };
            copy(from, to);
            length -= part;
        }
    }

    #[inline(always)]
    fn take(&mut self, length: usize) -> Option<VolatileSlice<'a>> {
        self.piece.start += length;
        self.region?
            .subslice(self.piece.start - length, length)
            .ok()
    }
}
