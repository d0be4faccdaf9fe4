// SPDX-License-Identifier: GPL-2.0

//! Rings with a phase bit.

use super::*;
use ferry_abi::{io::Cqe, ring::Cursor};

fn entry(number: usize) -> Cqe {
    Cqe {
        imm: number as u32,
        ..Default::default()
    }
}

/// A device that has always written the next entry already.
struct Endless(Cell<usize>);

impl Memory for Endless {
    fn word(&self, _: usize) -> Result<u64> {
        Ok(u64::from(self.0.get() & 4 == 0) << 24)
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
        let possible = (0..70).filter(|&depth| Cursor::new(depth).is_some());
        assert!(possible.eq([1, 2, 4, 8, 16, 32, 64]));
    }

    #[test]
    fn phase_tells_laps_apart_past_16_bits() -> Result {
        let memory = zeroed(4 * 32)?;
        let (ring, mut cursor) = (&memory[..], Cursor::new(4).ok_or(EINVAL)?);
        for count in 0..70_000 {
            assert!(ring.peek::<Cqe>(0, cursor).is_none());
            produce(ring, 2, count, entry(count))?;
            let found = ring.peek::<Cqe>(0, cursor).ok_or(ENOENT)?;
            assert_eq!(found.imm as usize, count);
            cursor.advance();
        }
        assert_eq!(cursor.doorbell(), 4464);
        Ok(())
    }

    #[test]
    fn rings_lie_one_after_another() -> Result {
        let memory = zeroed(2 * 4 * 32)?;
        let (rings, cursor) = (&memory[..], Cursor::new(4).ok_or(EINVAL)?);
        produce(&rings[16..], 2, 0, entry(7))?;
        let at = |ring| rings.peek::<Cqe>(ring, cursor).map(|found| found.imm);
        assert_eq!([at(0), at(1), at(2)], [None, Some(7), None]);
        Ok(())
    }

    #[test]
    fn store_pads_and_stays_inside() -> Result {
        let memory = zeroed(16)?;
        let words = &memory[..];
        words.set_word(1, u64::MAX)?;
        words.store(0, &[1u32, 2, 3])?;
        assert!(holds(words, 0, &[2 << 32 | 1, 3]));
        assert_eq!(words.store(1, &[1u32, 2, 3]), Err(EINVAL));
        Ok(())
    }

    #[test]
    fn drain_stops_after_one_lap() -> Result {
        let (ring, mut cursor) = (Endless(Cell::new(0)), Cursor::new(4).ok_or(EINVAL)?);
        for lap in 1..=3 {
            ring.drain(&mut cursor, |_: Cqe| ring.0.set(ring.0.get() + 1));
            assert_eq!(ring.0.get(), 4 * lap);
        }
        Ok(())
    }
}
