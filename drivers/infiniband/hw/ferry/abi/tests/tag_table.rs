// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Tests of the tables of outstanding WRs. Cargo builds the tests in this directory, and Kbuild
//! does not.
//!
//! A table gives each WR a *tag*, the number that its WQE and its CQE carry. The tag is the index
//! of the WR's *slot* in the table's storage. Here a letter stands for a WR. `insert` returns the
//! WR's tag, `get` and `remove` take a tag, and `slots(n)` is the storage for `n` WRs. The
//! capacities are arbitrary.

use ferry_abi::tag_table::{OrderedSlot, OrderedTagTable, Slot, TagTable};
use std::iter;

/// Returns the storage for a table of `capacity` WRs.
fn slots(capacity: usize) -> Vec<Slot<char>> {
    vec![Slot::default(); capacity]
}

/// Returns a full table in which the letters of `wrs` have the tags 0, 1 and so on.
fn ordered_table(wrs: &str) -> OrderedTagTable<Vec<OrderedSlot<char>>> {
    let mut table = OrderedTagTable::new(vec![OrderedSlot::default(); wrs.len()]);
    for (tag, wr) in (0..).zip(wrs.chars()) {
        assert_eq!(table.insert(wr), Some(tag));
    }
    table
}

/// Empties `table`, and returns its WRs' letters from the oldest to the newest.
fn drain_in_order(table: &mut OrderedTagTable<Vec<OrderedSlot<char>>>) -> String {
    iter::from_fn(|| table.remove_oldest()).collect()
}

#[test]
fn a_tag_table_takes_as_many_wrs_as_it_has_slots() {
    let mut table = TagTable::new(slots(2));
    assert_eq!(table.next_tag(), Some(0));
    assert_eq!(table.insert('a'), Some(0));
    assert_eq!(table.insert('b'), Some(1));
    assert_eq!(table.next_tag(), None);
    assert_eq!(table.insert('c'), None);
    assert_eq!(table.outstanding(), 2);

    assert_eq!(table.remove(0), Some('a'));
    assert_eq!(table.next_tag(), Some(0));
    assert_eq!(table.insert('c'), Some(0));
    assert_eq!(table.get(1), Some('b'));
    assert_eq!(TagTable::new(slots(0)).insert('a'), None);
}

#[test]
fn a_tag_that_names_no_outstanding_wr_changes_nothing() {
    let mut table = TagTable::new(slots(2));
    table.insert('a');
    assert_eq!(table.remove(0), Some('a'));
    // A tag that has been freed, one that was never given out, and two beyond the table.
    for tag in [0, 1, 2, u32::MAX] {
        assert_eq!(table.get(tag), None);
        assert_eq!(table.remove(tag), None);
    }
    // The table still has room for exactly two WRs.
    assert_eq!(iter::from_fn(|| table.insert('b')).count(), 2);
}

#[test]
fn a_grown_tag_table_keeps_its_tags_and_uses_every_slot() {
    // The table is empty, partly used and full when it grows.
    for used in 0..=2 {
        let mut table = TagTable::new(slots(2));
        for _ in 0..used {
            table.insert('a');
        }
        let left_over = table.grow_into(slots(5));
        assert_eq!(left_over.len(), 2);
        assert_eq!(table.capacity(), 5);
        let new_tags: Vec<u32> = iter::from_fn(|| table.insert('b')).collect();
        assert_eq!(new_tags, (used..5).collect::<Vec<u32>>());
        for tag in 0..used {
            assert_eq!(table.remove(tag), Some('a'));
        }
    }
}

#[test]
fn a_tag_table_does_not_shrink() {
    let mut table = TagTable::new(slots(2));
    // The storage that is too small is handed back unused.
    assert_eq!(table.grow_into(slots(1)).len(), 1);
    assert_eq!(table.capacity(), 2);
}

#[test]
fn the_order_of_posting_survives_the_removal_of_any_wr() {
    // Each case is the tag of the WR to replace with `x`, and then the WRs from oldest to newest.
    for (tag, expected) in [(0, "bcx"), (1, "acx"), (2, "abx")] {
        let mut table = ordered_table("abc");
        assert!(table.remove(tag).is_some());
        assert_eq!(table.remove(tag), None);
        // The new WR reuses the tag, and is the newest all the same.
        assert_eq!(table.insert('x'), Some(tag));
        assert_eq!(table.get(tag), Some('x'));
        assert_eq!(drain_in_order(&mut table), expected);
    }
}

#[test]
fn an_ordered_table_starts_afresh_when_it_is_drained_or_cleared() {
    let mut table = ordered_table("ab");
    assert_eq!(drain_in_order(&mut table), "ab");
    table.insert('c');
    table.clear();
    assert_eq!(table.remove_oldest(), None);
    assert_eq!(table.next_tag(), Some(0));
    table.insert('d');
    table.insert('e');
    assert_eq!(drain_in_order(&mut table), "de");
}
