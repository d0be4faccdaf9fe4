// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The memory that a WR reads or writes, and the bytes that two such accesses have in common.
//!
//! The checker (`ferry run --check`) uses these overlaps to find data races between WRs.

use crate::memory::DmaRange;

/// A contiguous part of an [`Access`].
#[derive(Clone, Copy, PartialEq)]
struct Segment {
    start: u64,
    end: u64,
    /// The offset of the segment's first byte in the WR's message.
    offset: usize,
}

impl Segment {
    /// Returns the offset in the message of the byte at `address`.
    fn offset_of(&self, address: u64) -> usize {
        self.offset + (address - self.start) as usize
    }
}

/// A run of bytes that two accesses have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Overlap {
    /// Where the run starts in the message of the first access.
    pub(super) first_offset: usize,
    /// Where the run starts in the message of the second access.
    pub(super) second_offset: usize,
    pub(super) length: usize,
}

/// The memory of one side of a WR. It is kept as DMA addresses, so that an overlap shows even
/// between two MRs for the same memory.
#[derive(PartialEq)]
pub(super) struct Access {
    /// The index of the NIC whose DMA addresses `segments` holds.
    pub(super) nic: usize,
    /// Sorted by address.
    segments: Vec<Segment>,
}

impl Access {
    pub(super) fn new(nic: usize, ranges: &[DmaRange]) -> Self {
        let mut segments = Vec::with_capacity(ranges.len());
        let mut offset = 0;
        for range in ranges {
            segments.push(Segment {
                start: range.address,
                end: range.address.saturating_add(range.length as u64),
                offset,
            });
            offset += range.length;
        }
        segments.sort_unstable_by_key(|segment| segment.start);
        Self { nic, segments }
    }

    /// Returns the bytes of this process's memory that the list of segments takes.
    pub(super) fn heap_size(&self) -> usize {
        size_of_val(self.segments.as_slice())
    }

    /// Returns the bytes that this access has in common with `other`, in the order of addresses.
    pub(super) fn overlaps<'a>(&'a self, other: &'a Self) -> Overlaps<'a> {
        Overlaps {
            first: &self.segments,
            second: if self.nic == other.nic {
                &other.segments
            } else {
                &[]
            },
        }
    }
}

/// The iterator of [`Access::overlaps`], which merges two sorted lists of segments.
pub(super) struct Overlaps<'a> {
    first: &'a [Segment],
    second: &'a [Segment],
}

impl Iterator for Overlaps<'_> {
    type Item = Overlap;

    fn next(&mut self) -> Option<Overlap> {
        loop {
            let first = self.first.first()?;
            let second = self.second.first()?;
            // The segment that ends sooner can overlap no later segment of the other list.
            if second.end < first.end {
                self.second = &self.second[1..];
            } else {
                self.first = &self.first[1..];
            }
            let start = first.start.max(second.start);
            let end = first.end.min(second.end);
            if start < end {
                return Some(Overlap {
                    first_offset: first.offset_of(start),
                    second_offset: second.offset_of(start),
                    length: (end - start) as usize,
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns an access on NIC 0, of disjoint ranges in random order, and the address of each of
    /// its bytes.
    fn random_access(rng: &mut fastrand::Rng) -> (Access, Vec<u64>) {
        // Each range lies in a block of its own, so that no two overlap.
        const BLOCK_SIZE: usize = 8;
        let mut ranges = Vec::new();
        // The number of blocks is arbitrary.
        for block in 0..8 {
            let skipped = rng.usize(..BLOCK_SIZE);
            ranges.push(DmaRange {
                address: (block * BLOCK_SIZE + skipped) as u64,
                length: rng.usize(..=BLOCK_SIZE - skipped),
            });
        }
        rng.shuffle(&mut ranges);
        let addresses = ranges
            .iter()
            .flat_map(|range| (range.address..).take(range.length))
            .collect();
        (Access::new(0, &ranges), addresses)
    }

    #[test]
    fn overlaps_are_exactly_the_common_bytes_on_one_nic() {
        // The seed and the number of rounds are arbitrary.
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let (first, first_addresses) = random_access(&mut rng);
            let (second, second_addresses) = random_access(&mut rng);
            let mut total_length = 0;
            for overlap in first.overlaps(&second) {
                assert_eq!(
                    first_addresses[overlap.first_offset..][..overlap.length],
                    second_addresses[overlap.second_offset..][..overlap.length]
                );
                total_length += overlap.length;
            }
            let common = first_addresses
                .iter()
                .filter(|address| second_addresses.contains(address));
            assert_eq!(total_length, common.count());

            let on_another_nic = Access { nic: 1, ..second };
            assert_eq!(first.overlaps(&on_another_nic).next(), None);
        }
    }
}
