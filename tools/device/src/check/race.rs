// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What two requests that are both waiting may do to each other's bytes.

use super::{
    access::Overlap,
    finding::Mistake,
    mistakes::{MISSING_FENCE, NO_FENCE_ON_SRD, WRITE_AND_READ, WRITE_PASSES_READ, WRITES_DIFFER},
    request::{Ordering, Request, Verb},
};

/// The first byte that `writer` writes and `reader` reads.
fn written_and_read(writer: &Request, reader: &Request) -> Option<u64> {
    let overlap = writer.target()?.overlaps(reader.source()?).next()?;
    Some(writer.target_address(overlap.offsets[0]))
}

/// The first byte to which they are known to write different values.
fn written_differently(one: &Request, other: &Request) -> Option<u64> {
    let is_same_source = one.source().is_some() && one.source() == other.source();
    one.target()?.overlaps(other.target()?).find_map(
        |Overlap {
             offsets: [a, b],
             length,
         }| {
            let (own, its) = (one.data.get(a..)?, other.data.get(b..)?);
            let length = length.min(own.len()).min(its.len());
            if (is_same_source && a == b) || own[..length] == its[..length] {
                return None;
            }
            let at = own.iter().zip(its).position(|(own, its)| own != its)?;
            Some(one.target_address(a + at))
        },
    )
}

/// The mistake between two requests, and the first byte that it is about. `earlier` has `number`.
pub(super) fn between(
    (number, earlier): (u64, &Request),
    later: &Request,
) -> Option<(&'static Mistake, u64)> {
    let is_one_qp = (earlier.nic, earlier.post.id.qp) == (later.nic, later.post.id.qp);
    let is_queued = is_one_qp && later.post.ordering != Ordering::None;
    if is_queued && (earlier.post.verb.sends_data() || later.fence > number) {
        return None;
    }
    let takes_undelivered =
        is_one_qp && !earlier.post.verb.sends_data() && later.post.verb.sends_data();
    let with = |mistake, address: Option<u64>| Some((mistake, address?));
    match written_and_read(earlier, later) {
        Some(at) if takes_undelivered && is_queued => Some((&MISSING_FENCE, at)),
        Some(at) if takes_undelivered => Some((&NO_FENCE_ON_SRD, at)),
        _ if is_queued && later.post.verb != Verb::Write => None,
        _ if is_queued => with(&WRITE_PASSES_READ, written_and_read(later, earlier)),
        found => with(
            &WRITE_AND_READ,
            found.or_else(|| written_and_read(later, earlier)),
        )
        .or_else(|| with(&WRITES_DIFFER, written_differently(earlier, later))),
    }
}
