// SPDX-License-Identifier: GPL-2.0

//! KUnit tests of the crate's own logic.

use crate::{
    bindings,
    cq::Subscription,
    outstanding::{Outcome, Outstanding, Request},
    wr::{self, Chain, Sge},
    Access,
    AccessFlags,
    AhAttr,
    Gid, //
};
use kernel::prelude::*;

fn request(wr_id: u64, signaled: bool) -> Request {
    Request {
        wr_id,
        signaled,
        ..Default::default()
    }
}

/// Posts one request by itself, and returns its token.
fn post(queue: &Outstanding, request: Request) -> Result<u64> {
    queue.begin_post().add(request)
}

/// The `wr_id` of the request that `token` has ended, if any.
fn complete(queue: &Outstanding, token: u64) -> Option<u64> {
    let subscription = Subscription::new(false).ok()?;
    match queue.complete(token, subscription.notifier()) {
        Outcome::Ended(request) => Some(request.wr_id),
        Outcome::Borrowed | Outcome::Unknown => None,
    }
}

#[kunit_tests(rdma_tokens)]
mod tokens {
    use super::*;

    #[test]
    fn a_token_is_good_once_and_for_its_own_request() -> Result {
        let queue = Outstanding::new(false)?;
        let first = post(&queue, request(1, true))?;
        for forged in [0, first ^ 1, first ^ (1 << 30), u64::MAX] {
            assert_eq!(complete(&queue, forged), None);
        }
        assert_eq!(complete(&queue, first), Some(1));
        // It takes the same entry.
        let second = post(&queue, request(2, true))?;
        assert_eq!(complete(&queue, first), None);
        assert_eq!(complete(&queue, second), Some(2));
        Ok(())
    }

    #[test]
    fn a_running_post_holds_its_own_requests_and_later_ones() -> Result {
        let queue = Outstanding::new(false)?;
        let before = post(&queue, request(1, true))?;
        let running = queue.begin_post();
        running.add(request(2, false))?;
        let own = running.add(request(3, true))?;
        let later = post(&queue, request(4, true))?;
        assert_eq!(complete(&queue, own), None);
        assert_eq!(complete(&queue, later), None);
        assert_eq!(complete(&queue, before), Some(1));
        drop(running);
        assert_eq!(complete(&queue, later), Some(4));
        assert_eq!(complete(&queue, own), Some(3));
        Ok(())
    }

    #[test]
    fn a_post_that_spans_a_reset_still_holds_its_requests() -> Result {
        let queue = Outstanding::new(false)?;
        let running = queue.begin_post();
        running.add(request(1, true))?;
        queue.clear();
        let token = running.add(request(2, true))?;
        assert_eq!(complete(&queue, token), None);
        drop(running);
        assert_eq!(complete(&queue, token), Some(2));
        Ok(())
    }

    #[test]
    fn a_completion_ends_the_earlier_unsignaled_requests() -> Result {
        let (queue, mut tokens) = (Outstanding::new(false)?, [0; 5]);
        for (id, signaled) in [false, true, false, true, false].into_iter().enumerate() {
            tokens[id] = post(&queue, request(id as u64, signaled))?;
        }
        assert_eq!(complete(&queue, tokens[3]), Some(3));
        let left = tokens.map(|token| complete(&queue, token));
        assert_eq!(left, [None, Some(1), None, None, Some(4)]);
        Ok(())
    }

    #[test]
    fn a_drain_and_a_reset_end_all_earlier_requests() -> Result {
        let queue = Outstanding::new(true)?;
        let early = post(&queue, request(1, true))?;
        let marker = post(
            &queue,
            Request {
                drains: true,
                ..request(2, true)
            },
        )?;
        let late = post(&queue, request(3, true))?;
        assert!(Outstanding::is_receive(early));
        assert_eq!(
            (complete(&queue, marker), complete(&queue, early)),
            (Some(2), None)
        );
        queue.clear();
        assert_eq!(complete(&queue, late), None);
        Ok(())
    }

    #[test]
    fn a_queue_grows_and_completes_in_any_order() -> Result {
        const COUNT: u64 = 1000;
        let (queue, mut tokens) = (Outstanding::new(false)?, KVec::new());
        queue.reserve(200);
        for id in 0..COUNT {
            tokens.push(post(&queue, request(id, true))?, GFP_KERNEL)?;
        }
        for id in (0..COUNT).map(|step| step * 389 % COUNT) {
            assert_eq!(complete(&queue, tokens[id as usize]), Some(id));
        }
        Ok(())
    }
}

/// A receive and its list of buffers, both at odd addresses.
#[repr(C, packed)]
struct PackedRecv {
    offset: u8,
    wr: bindings::ib_recv_wr,
    list: [Sge; wr::COPIES + 1],
    _even_size: u8,
}

fn buffer(number: usize) -> Sge {
    Sge {
        address: u64::MAX - number as u64,
        length: number as u32,
        key: !(number as u32),
    }
}

/// Posts packed receives with so many buffers each. Returns the counts that a driver has been
/// given, and the place of the request that was refused.
fn post_packed(counts: &[usize]) -> Result<(KVec<usize>, Option<usize>)> {
    let mut all = KVec::<PackedRecv>::with_capacity(counts.len(), GFP_KERNEL)?;
    for _ in counts {
        // SAFETY: It holds only integers and raw pointers.
        all.push(unsafe { core::mem::zeroed() }, GFP_KERNEL)?;
    }
    let mut first = core::ptr::null_mut();
    for (each, &count) in all.iter_mut().zip(counts).rev() {
        each.list = core::array::from_fn(buffer);
        each.wr.sg_list = (&raw mut each.list).cast();
        (each.wr.num_sge, each.wr.next) = (count as c_int, first);
        first = &raw mut each.wr;
    }
    let (outstanding, mut given, mut bad) =
        (Outstanding::new(true)?, KVec::new(), core::ptr::null());
    let queue = wr::Queue {
        outstanding: &outstanding,
        kind: bindings::ib_qp_type_IB_QPT_RC,
        signal_all: true,
        in_error: false,
    };
    let take = |chain: &mut Chain<'_, (), bindings::ib_recv_wr>| {
        chain.try_for_each(|wr::Recv { buffers, .. }| {
            let is_whole = buffers.iter().copied().eq((0..buffers.len()).map(buffer));
            Ok(given.push(if is_whole { buffers.len() } else { 0 }, GFP_KERNEL)?)
        })
    };
    // SAFETY: `all` holds a valid list, and a receive refers to nothing of a device's.
    unsafe { Chain::post(first.cast_const(), queue, &mut bad, take) };
    let refused = all.iter().position(|each| &raw const each.wr == bad);
    Ok((given, refused))
}

#[kunit_tests(rdma_chains)]
mod chains {
    use super::*;

    #[test]
    fn packed_requests_arrive_whole_however_many() -> Result {
        let counts = [1, wr::COPIES, 3, 0, wr::COPIES - 3, 1, 2];
        let (given, refused) = post_packed(&counts)?;
        assert_eq!((&given[..], refused), (&counts[..], None));
        Ok(())
    }

    #[test]
    fn a_packed_list_that_is_too_long_is_refused() -> Result {
        let (given, refused) = post_packed(&[2, wr::COPIES + 1, 2])?;
        assert_eq!((&given[..], refused), (&[2][..], Some(1)));
        Ok(())
    }
}

#[kunit_tests(rdma_conversions)]
mod conversions {
    use super::*;

    #[test]
    fn an_unknown_flag_is_within_no_set() {
        let flags = AccessFlags::from_raw(1 << 19) | Access::LocalWrite;
        assert!(!flags.is_within(!AccessFlags::empty()));
        assert_eq!(u32::from(flags & !Access::LocalWrite), 1 << 19);
        assert_eq!(flags.known(), Access::LocalWrite as u32);
    }

    #[test]
    fn an_address_survives_the_cores_form() {
        let attr = AhAttr {
            gid: Gid(*b"0123456789abcdef"),
            port: 1,
            source_index: 2,
            mac: [3, 4, 5, 6, 7, 8],
            hop_limit: 9,
            traffic_class: 10,
            flow_label: 0xabcde,
            service_level: 11,
        };
        // SAFETY: It holds only integers and a raw pointer.
        let mut raw: bindings::rdma_ah_attr = unsafe { core::mem::zeroed() };
        attr.store(&mut raw);
        // SAFETY: It is valid and initialised.
        assert_eq!(unsafe { AhAttr::read(&raw) }, attr);
    }
}
