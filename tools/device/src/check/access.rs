// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The memory that a request reads or writes, and where that of two overlaps.

use crate::memory::Span;

#[derive(Clone, Copy, PartialEq)]
struct Piece {
    address: u64,
    end: u64,
    /// How far into the message it starts.
    offset: usize,
}

/// Bytes that two accesses have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Overlap {
    /// How far into each one's message they start.
    pub(super) offsets: [usize; 2],
    pub(super) length: usize,
}

/// In DMA addresses, so that two regions of the same memory are seen to be that.
#[derive(PartialEq)]
pub(super) struct Access {
    nic: usize,
    /// By address.
    pieces: Vec<Piece>,
}

impl Access {
    pub(super) fn new(nic: usize, spans: &[Span]) -> Self {
        let mut pieces = Vec::from_iter(spans.iter().scan(0, |next, span| {
            let (offset, end) = (*next, span.address.saturating_add(span.length as u64));
            *next += span.length;
            Some(Piece {
                address: span.address,
                end,
                offset,
            })
        }));
        pieces.sort_unstable_by_key(|piece| piece.address);
        Self { nic, pieces }
    }

    /// The bytes that it takes to keep.
    pub(super) fn size(&self) -> usize {
        size_of_val(&self.pieces[..])
    }

    pub(super) fn overlaps<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Overlap> + 'a {
        let mut rest = [
            &self.pieces[..],
            if self.nic == other.nic {
                &other.pieces
            } else {
                &[]
            },
        ];
        std::iter::from_fn(move || {
            loop {
                let both @ [own, its] = [rest[0].first()?, rest[1].first()?];
                let behind = &mut rest[usize::from(its.end < own.end)];
                *behind = &behind[1..];
                let (start, end) = (own.address.max(its.address), own.end.min(its.end));
                if start < end {
                    let offsets = both.map(|it| it.offset + (start - it.address) as usize);
                    return Some(Overlap {
                        offsets,
                        length: (end - start) as usize,
                    });
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Disjoint spans in any order, and the address of each of their bytes.
    fn random(rng: &mut fastrand::Rng) -> (Access, Vec<u64>) {
        let mut spans = Vec::from_iter((0..8).map(|page| {
            let skip = rng.usize(..8);
            Span {
                address: page * 8 + skip as u64,
                length: rng.usize(..=8 - skip),
            }
        }));
        rng.shuffle(&mut spans);
        let bytes = spans
            .iter()
            .flat_map(|span| (span.address..).take(span.length));
        (Access::new(0, &spans), bytes.collect())
    }

    #[test]
    fn overlaps_are_the_common_bytes() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let ((one, own), (other, its)) = (random(&mut rng), random(&mut rng));
            let mut found = 0;
            for Overlap {
                offsets: [a, b],
                length,
            } in one.overlaps(&other)
            {
                assert_eq!(own[a..a + length], its[b..b + length]);
                found += length;
            }
            assert_eq!(found, own.iter().filter(|byte| its.contains(byte)).count());
            assert_eq!(one.overlaps(&Access { nic: 1, ..other }).next(), None);
        }
    }
}
