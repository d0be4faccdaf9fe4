// SPDX-License-Identifier: GPL-2.0

//! Tests the layout of admin commands, and how completions are matched to their commands.
//!
//! The driver writes commands to one ring (`aq`), and the device writes completions to another
//! (`acq`). A command in flight occupies one of 32 *slots*, whose index is in the low 5 bits of the
//! command's ID.
//!
//! The tests call `submit(slot)`, `complete(id, status)` and `status(slot)`. The slots, statuses
//! and random seeds are arbitrary. `has_words(memory, index, words)` compares the 64-bit words from
//! `index` on.

use super::*;
use crate::hw::admin::{
    AdminRings,
    BadCompletion,
    DEPTH, //
};
use ferry_abi::admin::{
    checksum,
    AcqEntry,
    AdminApiVersion,
    AhId,
    AqEntry,
    DestroyAh,
    PdId, //
};

/// An arbitrary command, whose fields are easy to recognize in the ring.
const COMMAND: DestroyAh = DestroyAh {
    ah: AhId(0x1122),
    pd: PdId(0x3344),
};

/// An admin queue, for which the test plays the device.
struct Fixture {
    version: AdminApiVersion,
    rings: AdminRings,
    aq: KVVec<Cell<u64>>,
    acq: KVVec<Cell<u64>>,
    /// The number of completions that have been written.
    produced: usize,
}

impl Fixture {
    fn new(version: AdminApiVersion) -> Result<Self> {
        Ok(Self {
            version,
            rings: AdminRings::new(version)?,
            // A command has at most 128 bytes, and a completion has 64.
            aq: zeroed(DEPTH * 128)?,
            acq: zeroed(DEPTH * 64)?,
            produced: 0,
        })
    }

    /// Submits [`COMMAND`] in `slot`, and returns the `command_id` that the device would read.
    fn submit(&mut self, slot: usize) -> Result<u16> {
        let ring = &self.aq[..];
        let command = AqEntry::new(&COMMAND, AqEntry::NO_FLAGS);
        let count = self.rings.submit(&ring, slot, command)?;
        // `count` is the number of commands so far. An entry starts with its 16-bit ID.
        let index = usize::from(count.wrapping_sub(1)) % DEPTH;
        Ok(ring.word(index * self.version.aq_entry_size() / WORD_SIZE)? as u16)
    }

    /// Writes the completion `entry`, with the bits `checksum_error` of its checksum flipped.
    ///
    /// Returns the slot that the driver has matched the completion to, or why it has ignored it.
    fn deliver(
        &mut self,
        mut entry: AcqEntry,
        checksum_error: u16,
    ) -> Result<Result<usize, BadCompletion>> {
        // The checksum covers the phase bit.
        entry.phase = u8::from(self.produced & DEPTH == 0);
        entry.checksum = 0;
        entry.checksum = checksum(entry.as_bytes()) ^ checksum_error;
        produce(&self.acq, DEPTH, self.produced, entry)?;
        self.produced += 1;
        let mut last = None;
        self.rings
            .process_completions(&&self.acq[..], |outcome| last = Some(outcome));
        last.ok_or(ENOENT)
    }

    /// Writes a completion for the command `id` with a correct checksum, and returns the slot that
    /// the driver has matched it to, or why the driver has ignored it.
    fn complete(&mut self, id: u16, status: u8) -> Result<Result<usize, BadCompletion>> {
        self.deliver(completion(id, status), 0)
    }

    /// Returns the status of the command in `slot`, if it has completed.
    fn status(&mut self, slot: usize) -> Option<u8> {
        self.rings.completion(slot).map(|entry| entry.status)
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
        // A CRC's *check value* is its result for these nine digits. 0xb4c8 is that of CRC-16/USB,
        // which has the same parameters.
        assert_eq!(checksum(b"123456789"), 0xb4c8);
    }

    #[test]
    fn versions_1_and_2_have_64_byte_commands() -> Result {
        for version in [AdminApiVersion::V1, AdminApiVersion::V2] {
            let mut fixture = Fixture::new(version)?;
            fixture.submit(3)?;
            fixture.submit(4)?;
            // From the low end: the ID, opcode 6, the phase bit, the AH and the PD. The ID has the
            // slot in its low 5 bits, and a count of commands above them.
            assert!(has_words(&fixture.aq, 0, &[0x3344_1122_0106_0003]));
            assert!(has_words(&fixture.aq, 1, &[0; 7]));
            assert!(has_words(&fixture.aq, 8, &[0x3344_1122_0106_0024]));
        }
        Ok(())
    }

    #[test]
    fn version_3_has_128_byte_commands() -> Result {
        let mut fixture = Fixture::new(AdminApiVersion::V3)?;
        fixture.submit(3)?;
        // This version's longer header also has a checksum, here 0x3ab3.
        let start = [0x0000_3ab3_0106_0003, 0x3344_1122_0000_0000];
        assert!(has_words(&fixture.aq, 0, &start));
        assert!(has_words(&fixture.aq, 2, &[0; 14]));
        // The ID is that of the second command (1 << 5), in slot 4.
        assert_eq!(fixture.submit(4)?, 0x24);
        Ok(())
    }

    #[test]
    fn commands_can_complete_in_any_order() -> Result {
        let mut fixture = Fixture::new(AdminApiVersion::V3)?;
        let mut ids = [0; DEPTH];
        for (slot, id) in ids.iter_mut().enumerate() {
            *id = fixture.submit(slot)?;
        }
        // 13 and the depth have no common factor, so this visits each slot once.
        for slot in (0..DEPTH).map(|step| step * 13 % DEPTH) {
            assert_eq!(fixture.complete(ids[slot], slot as u8)?, Ok(slot));
        }
        assert!((0..DEPTH).all(|slot| fixture.status(slot) == Some(slot as u8)));
        Ok(())
    }

    #[test]
    fn a_late_completion_does_not_complete_the_next_command() -> Result {
        let mut fixture = Fixture::new(AdminApiVersion::V2)?;
        let abandoned = fixture.submit(0)?;
        assert_eq!(fixture.status(0), None);
        let next = fixture.submit(0)?;
        assert_eq!(
            fixture.complete(abandoned, 1)?,
            Err(BadCompletion::Unexpected)
        );
        assert_eq!(fixture.complete(next, 2)?, Ok(0));
        assert_eq!(fixture.status(0), Some(2));
        Ok(())
    }

    #[test]
    fn wrong_and_repeated_ids_are_ignored() -> Result {
        let mut fixture = Fixture::new(AdminApiVersion::V2)?;
        let id = fixture.submit(5)?;
        // An ID has 12 bits.
        for bit in 0..12 {
            assert_eq!(
                fixture.complete(id ^ (1 << bit), 1)?,
                Err(BadCompletion::Unexpected)
            );
        }
        assert_eq!(fixture.complete(id, 2)?, Ok(5));
        assert_eq!(fixture.complete(id, 3)?, Err(BadCompletion::Unexpected));
        assert_eq!(fixture.status(5), Some(2));
        Ok(())
    }

    #[test]
    fn checksums_are_checked_from_version_2_on() -> Result {
        let bad = Err(BadCompletion::Checksum);
        for (version, outcome) in [
            (AdminApiVersion::V1, Ok(0)),
            (AdminApiVersion::V2, bad),
            (AdminApiVersion::V3, bad),
        ] {
            let mut fixture = Fixture::new(version)?;
            let id = fixture.submit(0)?;
            // The completion reports a success, with one bit of its checksum flipped.
            assert_eq!(fixture.deliver(completion(id, 0), 0x100)?, outcome);
            assert_eq!(fixture.status(0).is_some(), outcome.is_ok());
        }
        Ok(())
    }

    #[test]
    fn ring_counters_wrap_at_16_bits() -> Result {
        let mut fixture = Fixture::new(AdminApiVersion::V1)?;
        // 66,000 is just over 2^16. The commands take turns in three of the slots.
        for count in 0..66_000 {
            let id = fixture.submit(count % 3)?;
            // A command has 8 words here, and its phase bit is bit 24 of the first.
            let phase = fixture.aq[count % DEPTH * 8].get() >> 24 & 1;
            assert_eq!(phase, u64::from(count & DEPTH == 0));
            assert_eq!(fixture.complete(id, 0)?, Ok(count % 3));
        }
        Ok(())
    }

    #[test]
    fn random_completions_complete_only_their_own_command() -> Result {
        for (seed, version) in [
            (1, AdminApiVersion::V1),
            (2, AdminApiVersion::V2),
            (3, AdminApiVersion::V3),
        ] {
            let mut fixture = Fixture::new(version)?;
            let mut random = Random(seed);
            // For each slot, the ID of the command that is in flight there.
            let mut in_flight = [None; DEPTH];
            let mut completed = 0;
            for _ in 0..5000 {
                // Five bits choose one of the 32 slots.
                let slot = random.bits(5);
                let id = fixture.submit(slot)?;
                in_flight[slot] = Some(id);
                let mut entry: AcqEntry = random.value();
                // Half of the completions get the ID of a command that is in flight.
                if random.bits(1) == 0 {
                    entry.command_id = in_flight[random.bits(5)].unwrap_or(id);
                }
                // An ID has 12 bits.
                let id = entry.command_id & 0xfff;
                let checksum_error = random.bits(1) as u16;
                let slot = usize::from(id) % DEPTH;
                let checksum_passes = checksum_error == 0 || version == AdminApiVersion::V1;
                let is_expected = in_flight[slot] == Some(id) && checksum_passes;
                assert_eq!(
                    fixture.deliver(entry, checksum_error)?.ok(),
                    is_expected.then_some(slot)
                );
                if is_expected {
                    assert_eq!(fixture.status(slot), Some(entry.status));
                    in_flight[slot] = None;
                    completed += 1;
                }
            }
            // The test must not only have delivered completions that are ignored. About a quarter
            // of the 5000 (half in version 1) should be accepted, and 500 is an arbitrary floor
            // well below that.
            assert!(completed > 500);
        }
        Ok(())
    }

    #[test]
    fn a_ring_of_random_bytes_takes_bounded_work() -> Result {
        let mut fixture = Fixture::new(AdminApiVersion::V1)?;
        let mut random = Random(4);
        let mut total = 0;
        // The number of rounds is arbitrary. No command is in flight, so every entry is ignored.
        for _ in 0..500 {
            random.fill(&fixture.acq);
            let mut ignored = 0;
            fixture
                .rings
                .process_completions(&&fixture.acq[..], |outcome| {
                    ignored += usize::from(outcome.is_err());
                    total += 1;
                });
            assert!(ignored <= DEPTH);
        }
        assert!(total > 0);
        assert!((0..DEPTH).all(|slot| fixture.status(slot).is_none()));
        Ok(())
    }
}
