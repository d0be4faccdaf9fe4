// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Guest memory as the checker (`ferry run --check`) sees it.
//!
//! The checker reports a buffer that changes while its WR is outstanding. The NIC itself may change
//! the buffer, as when an earlier RDMA read lands there, and that is no mistake of the program's.
//! So while the checker is on, each NIC logs its own writes.

use super::{DmaRange, GuestMemory};
use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

const MAX_LOGGED_WRITES: usize = 1 << 16;

/// A copy into guest memory that the NIC has permitted with a `DmaGrant`. The copy runs without the
/// NIC's lock, and may not have finished.
struct GrantedCopy {
    /// The `DmaGrant` holds the strong reference, and is dropped after the copy.
    grant: Weak<()>,
    /// The number of writes that were logged before this copy's.
    earlier_writes: u64,
}

impl GrantedCopy {
    fn is_unfinished(&self) -> bool {
        self.grant.strong_count() > 0
    }
}

/// A NIC's latest writes to guest memory.
#[derive(Default)]
pub(super) struct WriteLog {
    /// Newest first.
    writes: VecDeque<DmaRange>,
    /// The number of writes that have ever been logged.
    total: u64,
    /// Oldest first.
    copies: Vec<GrantedCopy>,
}

impl WriteLog {
    fn add(&mut self, range: DmaRange) {
        self.writes.truncate(MAX_LOGGED_WRITES);
        self.writes.push_front(range);
        self.total += 1;
    }

    /// Logs writes to `ranges`, which count as unfinished until the result is dropped.
    pub(super) fn begin_writes(&mut self, ranges: &[DmaRange]) -> Arc<()> {
        let in_progress = Arc::new(());
        self.copies.retain(GrantedCopy::is_unfinished);
        self.copies.push(GrantedCopy {
            grant: Arc::downgrade(&in_progress),
            earlier_writes: self.total,
        });
        for &range in ranges {
            self.add(range);
        }
        in_progress
    }
}

/// Returns the DMA address of the byte at `offset` in the buffer that `ranges` make up.
fn address_of_byte(ranges: &[DmaRange], mut offset: usize) -> Option<u64> {
    for range in ranges {
        if offset < range.length {
            return Some(range.address.wrapping_add(offset as u64));
        }
        offset -= range.length;
    }
    None
}

impl GuestMemory {
    pub(crate) fn enable_write_log(&mut self) {
        self.write_log = Some(Box::default());
    }

    pub(super) fn log_write(&self, address: u64, length: usize) {
        if let Some(log) = &self.write_log {
            log.borrow_mut().add(DmaRange { address, length });
        }
    }

    /// Reads up to `max_length` bytes of `ranges` for the checker, and stops at a range that is not
    /// mapped. No DMA fault is recorded, since the guest has not asked for the access.
    pub(crate) fn peek(&self, ranges: &[DmaRange], max_length: usize) -> Vec<u8> {
        let saved_faults = self.faults.get();
        let mut bytes = Vec::new();
        for range in ranges {
            let start = bytes.len();
            bytes.resize(max_length.min(start + range.length), 0);
            let result = self.read(range.address, &mut bytes[start..]);
            if result.is_err() {
                bytes.truncate(start);
                break;
            }
        }
        self.faults.set(saved_faults);
        bytes
    }

    /// Returns a number N such that the NIC's first N writes are known to have reached memory.
    pub(crate) fn finished_writes(&self) -> u64 {
        let Some(log) = &self.write_log else {
            return 0;
        };
        let log = log.borrow();
        match log.copies.iter().find(|copy| copy.is_unfinished()) {
            Some(oldest) => oldest.earlier_writes,
            None => log.total,
        }
    }

    /// Returns whether the NIC may have written the byte at `offset` in `ranges`, after the moment
    /// at which [`Self::finished_writes`] returned the value `finished_writes`.
    pub(crate) fn may_have_written(
        &self,
        finished_writes: u64,
        ranges: &[DmaRange],
        offset: usize,
    ) -> bool {
        let Some(log) = &self.write_log else {
            return false;
        };
        let log = log.borrow();
        let later_writes = (log.total - finished_writes) as usize;
        if later_writes > log.writes.len() {
            // The log has dropped some of the writes in question.
            return true;
        }
        let address = address_of_byte(ranges, offset).unwrap_or(0);
        let mut writes = log.writes.iter().take(later_writes);
        writes.any(|write| address.wrapping_sub(write.address) < write.length as u64)
    }
}
