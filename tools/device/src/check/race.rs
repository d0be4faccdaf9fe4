// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The checks `data-race` and `missing-fence` of `ferry run --check`: whether the result of two
//! WRs, which have both been posted and have not begun, depends on which one executes first.

use super::{
    finding::Mistake,
    mistakes::{MISSING_FENCE, NO_FENCE_ON_SRD, WRITE_AND_READ, WRITE_PASSES_READ, WRITES_DIFFER},
    wr::{TrackedWr, WrOrdering},
    wr_kind::WrKind,
};

/// A conflict between two WRs.
pub(super) struct Race {
    pub(super) mistake: &'static Mistake,
    /// The program's address of the first byte in conflict.
    pub(super) address: u64,
}

/// Returns the address of the first byte that `writer` writes and `reader` reads.
fn written_and_read(writer: &TrackedWr, reader: &TrackedWr) -> Option<u64> {
    // A WR's `target` is the memory that it writes, and its `source` the memory that it reads.
    let overlap = writer.target()?.overlaps(reader.source()?).next()?;
    Some(writer.target_address(overlap.first_offset))
}

/// Returns the address of the first byte to which two WRs are known to write different values.
fn written_differently(first: &TrackedWr, second: &TrackedWr) -> Option<u64> {
    let has_same_source = first.source().is_some() && first.source() == second.source();
    for overlap in first.target()?.overlaps(second.target()?) {
        // Both WRs copy the same source bytes to these addresses, so the values are equal.
        if has_same_source && overlap.first_offset == overlap.second_offset {
            continue;
        }
        // A snapshot, which is the copy of a WR's data from the time of its post, may be shorter
        // than the message.
        let first_data = first
            .snapshot
            .get(overlap.first_offset..)
            .unwrap_or_default();
        let second_data = second
            .snapshot
            .get(overlap.second_offset..)
            .unwrap_or_default();
        let length = overlap.length.min(first_data.len()).min(second_data.len());
        // Comparing whole slices is much faster than the search below.
        if first_data[..length] == second_data[..length] {
            continue;
        }
        let index = (0..length).find(|&index| first_data[index] != second_data[index])?;
        return Some(first.target_address(overlap.first_offset + index));
    }
    None
}

/// Returns the race between two WRs, if there is one. `earlier` was posted first, and has the
/// number `earlier_number` in the sequence of all posted WRs.
pub(super) fn between(earlier_number: u64, earlier: &TrackedWr, later: &TrackedWr) -> Option<Race> {
    let race = |mistake, address| Some(Race { mistake, address });
    let is_same_qp =
        earlier.nic == later.nic && earlier.posted.handle.qp_num == later.posted.handle.qp_num;
    let is_in_order = is_same_qp && later.posted.ordering != WrOrdering::Unordered;
    // On one QP that keeps its WRs in order, a WR can overtake only a read or an atomic, and only
    // without a fence.
    if is_in_order && (earlier.posted.kind.sends_data() || later.last_fence > earlier_number) {
        return None;
    }

    let later_reads_result = written_and_read(earlier, later);
    if let Some(address) = later_reads_result {
        if is_same_qp && !earlier.posted.kind.sends_data() && later.posted.kind.sends_data() {
            let mistake = if is_in_order {
                &MISSING_FENCE
            } else {
                &NO_FENCE_ON_SRD
            };
            return race(mistake, address);
        }
    }
    if is_in_order {
        if later.posted.kind != WrKind::Write {
            return None;
        }
        return race(&WRITE_PASSES_READ, written_and_read(later, earlier)?);
    }
    if let Some(address) = later_reads_result.or_else(|| written_and_read(later, earlier)) {
        return race(&WRITE_AND_READ, address);
    }
    race(&WRITES_DIFFER, written_differently(earlier, later)?)
}
