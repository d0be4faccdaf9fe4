// SPDX-License-Identifier: GPL-2.0

//! Access to guest memory that outlasts a NIC's lock, so that long copies run outside it.

use super::ordered;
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
    /// As a target, it is written in order.
    ordered: bool,
    regions: Vec<Arc<MmapRegion>>,
    /// Each with its place in `regions`.
    pieces: Vec<(usize, Range<usize>)>,
    /// Tells the checker that it is still there.
    pub(super) _token: Option<Arc<()>>,
}

impl Lease {
    pub(super) fn new(generation: &Generation, pieces: usize, ordered: bool) -> Self {
        Self {
            generation: generation.clone(),
            granted_in: *generation.0.read(),
            ordered,
            regions: Vec::new(),
            pieces: Vec::with_capacity(pieces),
            _token: None,
        }
    }

    pub(super) fn push(&mut self, region: &Arc<MmapRegion>, bytes: Range<usize>) {
        if !self.regions.last().is_some_and(|last| Arc::ptr_eq(last, region)) {
            self.regions.push(region.clone());
        }
        self.pieces.push((self.regions.len() - 1, bytes));
    }

    fn slices(&self) -> impl Iterator<Item = VolatileSlice<'_>> {
        let pieces = self.pieces.iter();
        pieces.filter_map(|(at, bytes)| self.regions[*at].get_slice(bytes.start, bytes.len()).ok())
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
        let in_order = target.ordered;
        let (mut sources, mut targets) = (self.slices(), target.slices());
        let (mut source, mut target) = (sources.next(), targets.next());
        while let (Some(from), Some(to)) = (source, target) {
            match in_order {
                true => ordered::copy(from, to),
                false => from.copy_to_volatile_slice(to),
            }
            let length = from.len().min(to.len());
            source =
                from.offset(length).ok().filter(|it| !it.is_empty()).or_else(|| sources.next());
            target = to.offset(length).ok().filter(|it| !it.is_empty()).or_else(|| targets.next());
        }
        Ok(())
    }
}
