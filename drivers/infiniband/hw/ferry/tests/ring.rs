// SPDX-License-Identifier: GPL-2.0

//! Tests the reading of rings whose entries have a phase bit, such as EFA's CQs. The bit is 1 in
//! the first pass over a ring and flips with each pass, so it shows which entries are new.
//!
//! `produce(ring, depth, count, entry)` writes an entry as a device would after `count` earlier
//! ones. `peek(ring_index, cursor)` reads from one of several rings that share a memory, and
//! `has_words(memory, index, words)` compares the 64-bit words from `index` on.

use super::*;
use ferry_abi::{
    io::Cqe,
    ring::Cursor, //
};

const DEPTH: usize = 4;
const RING_SIZE: usize = DEPTH * size_of::<Cqe>();

/// Returns a CQE that can be recognized by `number`.
fn cqe(number: usize) -> Cqe {
    Cqe {
        imm: number as u32,
        ..Default::default()
    }
}

/// The ring of a faulty device, in which the next entry is always ready. The field is the number of
/// entries that have been read.
struct EndlessRing(Cell<usize>);

impl Memory for EndlessRing {
    fn word(&self, _: usize) -> Result<u64> {
        let phase = (self.0.get() / DEPTH) % 2 == 0;
        // A CQE's phase bit is in its fourth byte.
        Ok(u64::from(phase) << 24)
    }

    fn set_word(&self, _: usize, _: u64) -> Result {
        Err(EINVAL)
    }
}

#[kunit_tests(ferry_ring)]
mod suite {
    use super::*;

    #[test]
    fn depth_is_a_power_of_two() {
        // The upper bound, 70, is arbitrary.
        let possible = (0..70).filter(|&depth| Cursor::new(depth).is_some());
        assert!(possible.eq([1, 2, 4, 8, 16, 32, 64]));
    }

    #[test]
    fn the_phase_bit_works_beyond_16_bit_counts() -> Result {
        let memory = zeroed(RING_SIZE)?;
        let ring = &memory[..];
        let mut cursor = Cursor::new(DEPTH as u32).ok_or(EINVAL)?;
        for count in 0..70_000 {
            assert!(ring.peek::<Cqe>(0, cursor).is_none());
            produce(ring, DEPTH, count, cqe(count))?;
            let found = ring.peek::<Cqe>(0, cursor).ok_or(ENOENT)?;
            assert_eq!(found.imm as usize, count);
            cursor.advance();
        }
        // This is 70,000 modulo 2^16.
        assert_eq!(cursor.doorbell(), 4464);
        Ok(())
    }

    #[test]
    fn rings_lie_one_after_another() -> Result {
        let memory = zeroed(2 * RING_SIZE)?;
        let rings = &memory[..];
        let cursor = Cursor::new(DEPTH as u32).ok_or(EINVAL)?;
        // This writes the first entry of the second ring. There is no third ring. The 7 is
        // arbitrary.
        produce(&rings[RING_SIZE / WORD_SIZE..], DEPTH, 0, cqe(7))?;
        let peek_ring = |ring| rings.peek::<Cqe>(ring, cursor).map(|found| found.imm);
        assert_eq!(
            [peek_ring(0), peek_ring(1), peek_ring(2)],
            [None, Some(7), None]
        );
        Ok(())
    }

    #[test]
    fn store_pads_with_zeros_and_checks_bounds() -> Result {
        // There are two words. The second starts as all ones, so that the padding shows.
        let memory = zeroed(16)?;
        let words = &memory[..];
        words.set_word(1, u64::MAX)?;
        words.store(0, &[1u32, 2, 3])?;
        assert!(has_words(words, 0, &[(2 << 32) | 1, 3]));
        assert_eq!(words.store(1, &[1u32, 2, 3]), Err(EINVAL));
        Ok(())
    }

    #[test]
    fn drain_stops_after_one_pass() -> Result {
        let ring = EndlessRing(Cell::new(0));
        let mut cursor = Cursor::new(DEPTH as u32).ok_or(EINVAL)?;
        for pass in 1..=3 {
            ring.drain(&mut cursor, |_: Cqe| ring.0.set(ring.0.get() + 1));
            assert_eq!(ring.0.get(), DEPTH * pass);
        }
        Ok(())
    }
}
