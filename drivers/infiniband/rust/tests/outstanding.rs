// SPDX-License-Identifier: GPL-2.0

//! Tests of the tokens that stand for a kernel client's outstanding work requests (WRs).
//!
//! A driver gets a *token* in place of a WR's `wr_id`, and can complete the WR with it once. No WR
//! completes while the post verb that added it, or that added an earlier WR, is still running. Such
//! a *running post* lasts from `begin_post` until its result is dropped.
//!
//! The numbers in `signaled(1)`, `unsignaled(2)` and `Some(1)` are arbitrary `wr_id`s.

use crate::objects::{
    notifier::Subscription,
    outstanding::{Outcome, Outstanding, QueueKind, WrRecord}, //
};
use kernel::prelude::*;

fn signaled(wr_id: u64) -> WrRecord {
    WrRecord {
        wr_id,
        signaled: true,
        ..Default::default()
    }
}

fn unsignaled(wr_id: u64) -> WrRecord {
    WrRecord {
        wr_id,
        ..Default::default()
    }
}

/// Adds one WR in a post of its own, and returns its token.
fn post(queue: &Outstanding, record: WrRecord) -> Result<u64> {
    queue.begin_post().add(record)
}

/// Tries to complete `token`, and returns the `wr_id` of the WR that has completed, if one has.
fn complete(queue: &Outstanding, token: u64) -> Option<u64> {
    // A completion that must wait needs a notifier to wake. This one belongs to no CQ.
    let subscription = Subscription::new().ok()?;
    match queue.complete(token, subscription.notifier()) {
        Outcome::Completed(record) => Some(record.wr_id),
        Outcome::Borrowed | Outcome::Unknown => None,
    }
}

#[kunit_tests(rdma_tokens)]
mod tokens {
    use super::*;

    #[test]
    fn a_token_completes_only_its_own_wr_and_only_once() -> Result {
        let queue = Outstanding::new(QueueKind::Send)?;
        let first = post(&queue, signaled(1))?;
        // Bits 0 to 23 of a token are an index into the table, and bits 25 to 62 a serial number.
        // Each of these two forgeries flips an arbitrary bit of one field.
        let wrong_index = first ^ 1;
        let wrong_serial = first ^ (1 << 30);
        for forged in [0, wrong_index, wrong_serial, u64::MAX] {
            assert_eq!(complete(&queue, forged), None);
        }
        assert_eq!(complete(&queue, first), Some(1));

        // The second WR takes the entry that the first has left.
        let second = post(&queue, signaled(2))?;
        assert_eq!(complete(&queue, first), None);
        assert_eq!(complete(&queue, second), Some(2));
        Ok(())
    }

    #[test]
    fn a_running_post_holds_its_own_wrs_and_later_ones() -> Result {
        let queue = Outstanding::new(QueueKind::Send)?;
        let earlier = post(&queue, signaled(1))?;
        let running_post = queue.begin_post();
        running_post.add(unsignaled(2))?;
        let borrowed = running_post.add(signaled(3))?;
        let later = post(&queue, signaled(4))?;
        assert_eq!(complete(&queue, borrowed), None);
        assert_eq!(complete(&queue, later), None);
        assert_eq!(complete(&queue, earlier), Some(1));

        drop(running_post);
        assert_eq!(complete(&queue, later), Some(4));
        assert_eq!(complete(&queue, borrowed), Some(3));
        Ok(())
    }

    #[test]
    fn a_post_that_spans_a_reset_still_holds_its_wrs() -> Result {
        let queue = Outstanding::new(QueueKind::Send)?;
        let running_post = queue.begin_post();
        running_post.add(signaled(1))?;
        // This is what a reset of the QP does.
        queue.clear();
        let token = running_post.add(signaled(2))?;
        assert_eq!(complete(&queue, token), None);

        drop(running_post);
        assert_eq!(complete(&queue, token), Some(2));
        Ok(())
    }

    #[test]
    fn a_completion_ends_the_earlier_unsignaled_wrs() -> Result {
        let queue = Outstanding::new(QueueKind::Send)?;
        // Each WR's `wr_id` is also its index in `tokens`.
        let tokens = [
            post(&queue, unsignaled(0))?,
            post(&queue, signaled(1))?,
            post(&queue, unsignaled(2))?,
            post(&queue, signaled(3))?,
            post(&queue, unsignaled(4))?,
        ];
        assert_eq!(complete(&queue, tokens[3]), Some(3));

        // The earlier signaled WR (1) and the later unsignaled one (4) are still outstanding.
        let still_outstanding = tokens.map(|token| complete(&queue, token));
        assert_eq!(still_outstanding, [None, Some(1), None, None, Some(4)]);
        Ok(())
    }

    #[test]
    fn a_drain_and_a_reset_end_all_earlier_wrs() -> Result {
        let queue = Outstanding::new(QueueKind::Recv)?;
        // A client drains a queue with a WR that it posts in the error state.
        let drain_record = WrRecord {
            drains: true,
            ..signaled(2)
        };
        let earlier = post(&queue, signaled(1))?;
        let drain = post(&queue, drain_record)?;
        let later = post(&queue, signaled(3))?;
        assert_eq!(QueueKind::of_token(earlier), QueueKind::Recv);

        assert_eq!(complete(&queue, drain), Some(2));
        assert_eq!(complete(&queue, earlier), None);
        queue.clear();
        assert_eq!(complete(&queue, later), None);
        Ok(())
    }

    #[test]
    fn a_queue_grows_and_completes_in_any_order() -> Result {
        const WR_COUNT: u64 = 1000;
        // The stride shares no factor with `WR_COUNT`, so its multiples reach every WR once.
        const STRIDE: u64 = 389;

        let queue = Outstanding::new(QueueKind::Send)?;
        // Room is reserved for an arbitrary number of WRs below `WR_COUNT`, so the later posts must
        // allocate.
        queue.reserve(200);
        let mut tokens = KVec::new();
        for wr_id in 0..WR_COUNT {
            tokens.push(post(&queue, signaled(wr_id))?, GFP_KERNEL)?;
        }
        for step in 0..WR_COUNT {
            let wr_id = step * STRIDE % WR_COUNT;
            assert_eq!(complete(&queue, tokens[wr_id as usize]), Some(wr_id));
        }
        Ok(())
    }
}
