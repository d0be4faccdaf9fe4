// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a NIC's memory keeps for the checker: the NIC's own writes.

use super::{GuestMemory, Span};
use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

const REMEMBERED_WRITES: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Watch {
    /// The latest, and how many there have been.
    writes: VecDeque<Span>,
    count: u64,
    /// The leases for writing that may still be copying, each with the count before it.
    leases: Vec<(Weak<()>, u64)>,
}

impl Watch {
    pub(super) fn note_write(&mut self, span: Span) {
        self.writes.truncate(REMEMBERED_WRITES);
        self.writes.push_front(span);
        self.count += 1;
    }

    /// The writes count as unfinished until the result is dropped.
    pub(super) fn note_lease(&mut self, spans: &[Span]) -> Arc<()> {
        let token = Arc::new(());
        self.leases.retain(|(lease, _)| lease.strong_count() > 0);
        self.leases.push((Arc::downgrade(&token), self.count));
        spans.iter().for_each(|&span| self.note_write(span));
        token
    }
}

impl GuestMemory {
    pub(crate) fn start_watching(&mut self) {
        self.watch = Some(Box::default());
    }

    /// Up to `most` bytes of `spans`. It stops at what is not mapped, which is no fault of the guest's.
    pub(crate) fn peek(&self, spans: &[Span], most: usize) -> Vec<u8> {
        let (mut bytes, faults) = (Vec::new(), self.faults());
        for span in spans {
            let start = bytes.len();
            bytes.resize(most.min(start + span.length), 0);
            if self.read(span.address, &mut bytes[start..]).is_err() {
                bytes.truncate(start);
                break;
            }
        }
        self.restore_faults(faults);
        bytes
    }

    fn restore_faults(&self, (count, first): (u64, Option<super::DmaFault>)) {
        self.faults.set(count);
        self.first_fault.set(first);
    }

    /// How many of the NIC's writes are known to be in memory.
    pub(crate) fn finished_writes(&self) -> u64 {
        let Some(watch) = self.watch.as_ref().map(|watch| watch.borrow()) else {
            return 0;
        };
        let running = watch
            .leases
            .iter()
            .find(|(lease, _)| lease.strong_count() > 0);
        running.map_or(watch.count, |&(_, before)| before)
    }

    /// Whether a write after the first `count` may have changed the byte at `offset` of `spans`.
    pub(crate) fn has_written(&self, count: u64, spans: &[Span], offset: usize) -> bool {
        let Some(watch) = self.watch.as_ref().map(|watch| watch.borrow()) else {
            return false;
        };
        let mut bytes = spans
            .iter()
            .flat_map(|span| (0..span.length).map(move |at| (span, at)));
        let address = bytes
            .nth(offset)
            .map_or(0, |(span, at)| span.address.wrapping_add(at as u64));
        let since = (watch.count - count) as usize;
        let has_it = |span: &Span| address.wrapping_sub(span.address) < span.length as u64;
        since > watch.writes.len() || watch.writes.iter().take(since).any(has_it)
    }
}
