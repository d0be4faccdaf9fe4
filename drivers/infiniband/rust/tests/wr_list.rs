// SPDX-License-Identifier: GPL-2.0

//! Tests of lists of work requests (WRs) that a kernel client keeps in packed structures.
//!
//! The crate copies unaligned SGEs before a driver sees them, and has room for `MAX_COPIED_SGES` in
//! each call of the driver. A test lists the number of SGEs in each WR; the small numbers are
//! arbitrary.

use crate::{
    bindings,
    objects::{
        outstanding::{Outstanding, QueueKind},
        work_queues::PostTarget,
        wr_list::{WrList, MAX_COPIED_SGES}, //
    },
    values::wr::Sge,
};
use core::{array, mem, ptr};
use kernel::prelude::*;

/// A receive WR and its SGEs, both at odd addresses.
#[repr(C, packed)]
struct PackedRecv {
    _misalign: u8,
    wr: bindings::ib_recv_wr,
    sg_list: [Sge; MAX_COPIED_SGES + 1],
    /// Makes the size even, so that the addresses are odd in every element of an array.
    _pad: u8,
}

/// Returns the SGE that the tests put at `index` of every list. Each of its fields tells the index.
fn sge_at(index: usize) -> Sge {
    Sge {
        addr: u64::MAX - index as u64,
        length: index as u32,
        lkey: !(index as u32),
    }
}

/// The result of `post_packed`.
struct Posted {
    /// For each WR that the driver was given, the number of its SGEs, or 0 if any was corrupt.
    num_sges: KVec<usize>,
    /// The index of the WR that `bad_wr` points to, if the post has failed.
    bad_wr_index: Option<usize>,
}

/// Posts a list of packed receives, with `num_sges[n]` SGEs in the WR at index `n`.
fn post_packed(num_sges: &[usize]) -> Result<Posted> {
    let mut receives = KVec::<PackedRecv>::with_capacity(num_sges.len(), GFP_KERNEL)?;
    for _ in num_sges {
        // SAFETY: `PackedRecv` holds only integers and raw pointers.
        receives.push(unsafe { mem::zeroed() }, GFP_KERNEL)?;
    }
    // Link the WRs from the last to the first, so that the list has the order of `num_sges`.
    let mut first_wr = ptr::null_mut();
    for (receive, &num_sge) in receives.iter_mut().zip(num_sges).rev() {
        receive.sg_list = array::from_fn(sge_at);
        receive.wr.sg_list = (&raw mut receive.sg_list).cast();
        receive.wr.num_sge = num_sge as c_int;
        receive.wr.next = first_wr;
        first_wr = &raw mut receive.wr;
    }

    let mut seen_num_sges = KVec::new();
    let post_to_driver = |wrs: &mut WrList<'_, (), bindings::ib_recv_wr>| {
        for wr in wrs {
            let expected_sges = (0..wr.sg_list.len()).map(sge_at);
            let is_intact = wr.sg_list.iter().copied().eq(expected_sges);
            let num_sge = if is_intact { wr.sg_list.len() } else { 0 };
            seen_num_sges.push(num_sge, GFP_KERNEL)?;
        }
        Ok(())
    };
    let outstanding = Outstanding::new(QueueKind::Recv)?;
    // An SRQ is the target that needs no QP.
    let target = PostTarget::srq(&outstanding);
    let mut bad_wr = ptr::null();
    // SAFETY: `receives` holds a valid list that outlives `outstanding`, and a receive refers to no
    // object of a device. `bad_wr` is valid for writes.
    unsafe { WrList::post(first_wr.cast_const(), target, &mut bad_wr, post_to_driver) };

    let is_bad_wr = |receive: &PackedRecv| &raw const receive.wr == bad_wr;
    Ok(Posted {
        num_sges: seen_num_sges,
        bad_wr_index: receives.iter().position(is_bad_wr),
    })
}

#[kunit_tests(rdma_wr_lists)]
mod wr_lists {
    use super::*;

    #[test]
    fn packed_wrs_arrive_intact_however_many_there_are() -> Result {
        // The room for copies runs out several times, so the driver is called several times.
        let num_sges = [1, MAX_COPIED_SGES, 3, 0, MAX_COPIED_SGES - 3, 1, 2];
        let posted = post_packed(&num_sges)?;
        assert_eq!(posted.num_sges[..], num_sges);
        assert_eq!(posted.bad_wr_index, None);
        Ok(())
    }

    #[test]
    fn a_packed_wr_with_too_many_sges_is_refused() -> Result {
        let posted = post_packed(&[2, MAX_COPIED_SGES + 1, 2])?;
        // The driver gets only the WR at index 0, which has 2 SGEs. The WR at index 1 is refused.
        assert_eq!(posted.num_sges[..], [2]);
        assert_eq!(posted.bad_wr_index, Some(1));
        Ok(())
    }
}
