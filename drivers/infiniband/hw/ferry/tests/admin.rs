// SPDX-License-Identifier: GPL-2.0

//! The admin queue's entries, and how completions find their commands.

use super::*;
use crate::hw::admin::{AdminRings, BadCompletion, DEPTH};
use ferry_abi::admin::{checksum, AcqEntry, AdminApiVersion, AhId, AqEntry, DestroyAh, PdId};

const COMMAND: DestroyAh = DestroyAh {
    ah: AhId(0x1122),
    pd: PdId(0x3344),
};

struct Rig {
    format: AdminApiVersion,
    commands: AdminRings,
    submissions: KVVec<Cell<u64>>,
    completions: KVVec<Cell<u64>>,
    produced: usize,
}

impl Rig {
    fn new(format: AdminApiVersion) -> Result<Self> {
        Ok(Self {
            format,
            commands: AdminRings::new(format)?,
            submissions: zeroed(DEPTH * 128)?,
            completions: zeroed(DEPTH * 64)?,
            produced: 0,
        })
    }

    /// Returns the id that the device finds in the ring.
    fn submit(&mut self, slot: usize) -> Result<u16> {
        let (ring, command) = (&self.submissions[..], AqEntry::new(&COMMAND, 0));
        let count = self.commands.submit(&ring, slot, command)?;
        let index = usize::from(count.wrapping_sub(1)) % DEPTH;
        Ok(ring.word(index * self.format.aq_entry_size() / 8)? as u16)
    }

    /// Produces `entry` with `damage` in its checksum, and returns what the driver makes of it.
    fn deliver(
        &mut self,
        mut entry: AcqEntry,
        damage: u16,
    ) -> Result<Result<usize, BadCompletion>> {
        (entry.phase, entry.checksum) = (u8::from(self.produced & DEPTH == 0), 0);
        entry.checksum = checksum(entry.as_bytes()) ^ damage;
        produce(&self.completions, DEPTH.ilog2(), self.produced, entry)?;
        self.produced += 1;
        let mut last = None;
        self.commands
            .process_completions(&&self.completions[..], |report| last = Some(report));
        last.ok_or(ENOENT)
    }

    fn answer(&mut self, id: u16, status: u8) -> Result<Result<usize, BadCompletion>> {
        self.deliver(completion(id, status), 0)
    }

    fn status(&mut self, slot: usize) -> Option<u8> {
        self.commands.completion(slot).map(|entry| entry.status)
    }
}

fn completion(id: u16, status: u8) -> AcqEntry {
    AcqEntry {
        command_id: id,
        status,
        ..Default::default()
    }
}

#[kunit_tests(ferry_admin)]
mod suite {
    use super::*;

    #[test]
    fn checksum_has_the_standard_check_value() {
        assert_eq!(checksum(b"123456789"), 0xb4c8);
    }

    #[test]
    fn short_entries() -> Result {
        for format in [AdminApiVersion::V1, AdminApiVersion::V2] {
            let mut rig = Rig::new(format)?;
            rig.submit(3)?;
            rig.submit(4)?;
            assert!(holds(&rig.submissions, 0, &[0x3344_1122_0106_0003]));
            assert!(holds(&rig.submissions, 1, &[0; 7]));
            assert!(holds(&rig.submissions, 8, &[0x3344_1122_0106_0024]));
        }
        Ok(())
    }

    #[test]
    fn long_entries() -> Result {
        let mut rig = Rig::new(AdminApiVersion::V3)?;
        rig.submit(3)?;
        let start = [0x0000_3ab3_0106_0003, 0x3344_1122_0000_0000];
        assert!(holds(&rig.submissions, 0, &start));
        assert!(holds(&rig.submissions, 2, &[0; 14]));
        assert_eq!(rig.submit(4)?, 0x24);
        Ok(())
    }

    #[test]
    fn completions_in_any_order() -> Result {
        let (mut rig, mut ids) = (Rig::new(AdminApiVersion::V3)?, [0; DEPTH]);
        for (slot, id) in ids.iter_mut().enumerate() {
            *id = rig.submit(slot)?;
        }
        for slot in (0..DEPTH).map(|step| step * 13 % DEPTH) {
            assert_eq!(rig.answer(ids[slot], slot as u8)?, Ok(slot));
        }
        assert!((0..DEPTH).all(|slot| rig.status(slot) == Some(slot as u8)));
        Ok(())
    }

    #[test]
    fn a_late_completion_does_not_end_the_next_command() -> Result {
        let mut rig = Rig::new(AdminApiVersion::V2)?;
        let abandoned = rig.submit(0)?;
        assert_eq!(rig.status(0), None);
        let next = rig.submit(0)?;
        assert_eq!(rig.answer(abandoned, 1)?, Err(BadCompletion::Unexpected));
        assert_eq!(rig.answer(next, 2)?, Ok(0));
        assert_eq!(rig.status(0), Some(2));
        Ok(())
    }

    #[test]
    fn wrong_and_repeated_ids() -> Result {
        let mut rig = Rig::new(AdminApiVersion::V2)?;
        let id = rig.submit(5)?;
        for bit in 0..12 {
            assert_eq!(
                rig.answer(id ^ 1 << bit, 1)?,
                Err(BadCompletion::Unexpected)
            );
        }
        assert_eq!(rig.answer(id, 2)?, Ok(5));
        assert_eq!(rig.answer(id, 3)?, Err(BadCompletion::Unexpected));
        assert_eq!(rig.status(5), Some(2));
        Ok(())
    }

    #[test]
    fn checksums_count_from_the_second_format() -> Result {
        let bad = Err(BadCompletion::Checksum);
        for (format, report) in [
            (AdminApiVersion::V1, Ok(0)),
            (AdminApiVersion::V2, bad),
            (AdminApiVersion::V3, bad),
        ] {
            let mut rig = Rig::new(format)?;
            let id = rig.submit(0)?;
            assert_eq!(rig.deliver(completion(id, 0), 0x100)?, report);
            assert_eq!(rig.status(0).is_some(), report.is_ok());
        }
        Ok(())
    }

    #[test]
    fn counters_wrap() -> Result {
        let mut rig = Rig::new(AdminApiVersion::V1)?;
        for count in 0..66_000 {
            let id = rig.submit(count % 3)?;
            let phase = rig.submissions[count % DEPTH * 8].get() >> 24 & 1;
            assert_eq!(phase, u64::from(count & DEPTH == 0));
            assert_eq!(rig.answer(id, 0)?, Ok(count % 3));
        }
        Ok(())
    }

    #[test]
    fn random_completions_end_only_their_own_command() -> Result {
        for (seed, format) in [
            (1, AdminApiVersion::V1),
            (2, AdminApiVersion::V2),
            (3, AdminApiVersion::V3),
        ] {
            let (mut rig, mut random) = (Rig::new(format)?, Random(seed));
            let (mut waiting, mut ended) = ([None; DEPTH], 0);
            for _ in 0..5000 {
                let slot = random.bits(5);
                let id = rig.submit(slot)?;
                waiting[slot] = Some(id);
                let mut entry: AcqEntry = random.bytes();
                if random.bits(1) == 0 {
                    entry.command_id = waiting[random.bits(5)].unwrap_or(id);
                }
                let (id, damage) = (entry.command_id & 0xfff, random.bits(1) as u16);
                let slot = usize::from(id) % DEPTH;
                let due =
                    waiting[slot] == Some(id) && (damage == 0 || format == AdminApiVersion::V1);
                assert_eq!(rig.deliver(entry, damage)?.ok(), due.then_some(slot));
                if due {
                    assert_eq!(rig.status(slot), Some(entry.status));
                    (waiting[slot], ended) = (None, ended + 1);
                }
            }
            assert!(ended > 500);
        }
        Ok(())
    }

    #[test]
    fn a_ring_of_noise_takes_bounded_work() -> Result {
        let (mut rig, mut random) = (Rig::new(AdminApiVersion::V1)?, Random(4));
        let mut total = 0;
        for _ in 0..500 {
            rig.completions
                .iter()
                .for_each(|word| word.set(random.bytes()));
            let mut strays = 0;
            rig.commands
                .process_completions(&&rig.completions[..], |report| {
                    strays += usize::from(report.is_err());
                    total += 1;
                });
            assert!(strays <= DEPTH);
        }
        assert!(total > 0 && (0..DEPTH).all(|slot| rig.status(slot).is_none()));
        Ok(())
    }
}
