// SPDX-License-Identifier: GPL-2.0

//! Tests polling a kernel client's CQ on an EFA, and flushing its WRs in software.
//!
//! A CQ consists of rings called *sub-CQs*. A WR has a *token*, which stands for its `wr_id` and
//! comes back in its work completion, and a `req_id`, by which the device's CQE names it.
//!
//! The tests call `post(tokens)`, `complete(req_ids)`, `write(sub_cq, cqe)` and
//! `polls_exactly(num_entries, tokens)`. The tokens and the random seeds are arbitrary. A
//! `num_entries` of 8 is enough for all outstanding WRs.

use super::*;
use crate::{
    efa::data::{
        poll::{
            AttachedQueue,
            Poller,
            QueueKey, //
        },
        work::{
            SharedWorkQueue,
            WorkQueue, //
        }, //
    },
    kverbs::{
        cq::CqPoller,
        work::{
            QueueMode,
            WrRecord, //
        }, //
    }, //
};
use core::ops::ControlFlow;
use ferry_abi::{
    admin::Qpn,
    io::{
        CompStatus,
        Cqe,
        QueueType, //
    }, //
};
use kernel::sync::Arc;
use rdma::wc::{
    CqNotify,
    Opcode,
    Status,
    Wc, //
};

/// The arbitrary number of the QP whose receive queue is attached.
const QP_NUM: Qpn = Qpn(9);
const KEY: QueueKey = (QP_NUM, QueueType::Recv);
/// The number of CQEs that each sub-CQ holds.
const DEPTH: usize = 16;
const SUB_CQ_SIZE: usize = DEPTH * size_of::<Cqe>();
const NUM_SUB_CQS: usize = 2;
const CQ_SIZE: usize = NUM_SUB_CQS * SUB_CQ_SIZE;
/// The most outstanding WRs of the receive queue, and also the depth of its ring.
const MAX_WR: u32 = 8;
/// The size of each receive's buffers.
const LENGTH: u32 = 100;

/// A CQ of two sub-CQs, with a receive queue on sub-CQ 0. The test plays the device.
///
/// A new queue gives its WRs the `req_id`s from 0 on, and reuses the one that was freed last.
struct Fixture<'a> {
    memory: TestMemory<'a>,
    poller: Poller<TestMemory<'a>, &'a TestDoorbell, ()>,
    queue: SharedWorkQueue,
    /// For each sub-CQ, the number of CQEs that have been written.
    produced: [usize; NUM_SUB_CQS],
}

impl<'a> Fixture<'a> {
    fn new(memory: TestMemory<'a>, doorbell: &'a TestDoorbell) -> Result<Self> {
        let mut fixture = Self {
            memory,
            poller: Poller::new(
                Arc::new(memory, GFP_KERNEL)?,
                DEPTH as u32,
                NUM_SUB_CQS,
                doorbell,
            )?,
            queue: WorkQueue::new_shared(MAX_WR, MAX_WR)?,
            produced: [0; NUM_SUB_CQS],
        };
        fixture.attach()?;
        Ok(fixture)
    }

    /// Attaches the receive queue to the CQ, and makes it ready for WRs. `KEY` names the queue to
    /// the poller, and is not a memory key.
    fn attach(&mut self) -> Result {
        let sub_cq = 0;
        let node = AttachedQueue::new_node(KEY, sub_cq, self.queue.clone(), ())?;
        self.poller.attach(KEY, node).map_err(|_| EEXIST)?;
        self.poller.set_mode(KEY, QueueMode::Ready);
        Ok(())
    }

    /// Posts a receive for each of `tokens`.
    fn post(&self, tokens: impl IntoIterator<Item = u64>) -> Result {
        for token in tokens {
            let record = WrRecord {
                token,
                opcode: Opcode::Recv,
                length: LENGTH,
            };
            // The closure would write the WQE, which these tests do not need.
            self.queue.lock().post(record, |_, _| Ok(()))?;
        }
        Ok(())
    }

    /// Appends `cqe` to the sub-CQ with the index `sub_cq`, as the device would.
    fn write(&mut self, sub_cq: usize, cqe: Cqe) -> Result {
        let count = self.produced[sub_cq];
        self.produced[sub_cq] += 1;
        let memory = &self.memory[sub_cq * SUB_CQ_SIZE / WORD_SIZE..];
        produce(memory, DEPTH, count, cqe)
    }

    /// Writes a successful CQE for each of `req_ids`.
    fn complete(&mut self, req_ids: &[u16]) -> Result {
        for &req_id in req_ids {
            self.write(0, success_cqe(req_id))?;
        }
        Ok(())
    }

    /// Polls for up to `num_entries` work completions.
    fn poll(&mut self, num_entries: usize) -> Result<KVec<Wc>> {
        let mut wcs = KVec::new();
        let mut result = Ok(());
        self.poller.poll(|(), wc| {
            // The queue's spinlock may be held, so the allocation must not sleep.
            let pushed = wcs.push(*wc, GFP_ATOMIC);
            result = result.and(pushed);
            if wcs.len() < num_entries {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
        result?;
        Ok(wcs)
    }

    /// Polls for up to `num_entries` completions, and returns whether they have just these tokens.
    fn polls_exactly(&mut self, num_entries: usize, tokens: &[u64]) -> Result<bool> {
        let wcs = self.poll(num_entries)?;
        Ok(wcs.iter().map(|wc| &wc.token).eq(tokens))
    }
}

/// Returns the CQE of a receive that has succeeded. Its operation type, 0, is that of a send.
fn success_cqe(req_id: u16) -> Cqe {
    Cqe::new(QP_NUM, QueueType::Recv, req_id, 0, CompStatus::Ok)
}

#[kunit_tests(ferry_poll)]
mod suite {
    use super::*;

    #[test]
    fn wrs_complete_in_the_order_of_their_cqes() -> Result {
        let memory = zeroed(CQ_SIZE)?;
        let doorbell = TestDoorbell::default();
        let mut fixture = Fixture::new(&memory, &doorbell)?;
        fixture.post(10..14)?;
        // The tokens 10 to 13 have the `req_id`s 0 to 3.
        fixture.complete(&[2, 0, 3, 1])?;
        assert!(fixture.polls_exactly(3, &[12, 10, 13])?);
        assert!(fixture.polls_exactly(3, &[11])?);
        assert!(fixture.polls_exactly(3, &[])?);
        // Each poll that has consumed CQEs has rung the doorbell, with the total consumed so far.
        assert_eq!(doorbell.writes.get(), 2);
        assert_eq!(doorbell.value.get(), 4);
        Ok(())
    }

    #[test]
    fn cqes_are_checked_and_translated() -> Result {
        let memory = zeroed(CQ_SIZE)?;
        let doorbell = TestDoorbell::default();
        let mut fixture = Fixture::new(&memory, &doorbell)?;
        fixture.post(0..4)?;
        let mut cqes = [0, 1, 2, 3].map(success_cqe);
        // A receive with immediate data, which fills its buffers. The flags are `HAS_IMM` and the
        // queue type of a receive queue.
        cqes[0].length = 100;
        cqes[0].imm = 0xabcd;
        cqes[0].flags = 0b1100;
        cqes[0].src_qp_num = Qpn(3);
        // A length beyond the buffers' 100 bytes, a bad `lkey` (status 5), and a status that does
        // not exist (200).
        cqes[1].length = 101;
        cqes[2].status = 5;
        cqes[3].status = 200;
        for cqe in cqes {
            fixture.write(0, cqe)?;
        }

        let wcs = fixture.poll(8)?;
        let mut expected = Wc::new(0, Opcode::Recv, Status::Success);
        expected.byte_len = 100;
        expected.imm_data = Some(0xabcd);
        expected.src_qp = 3;
        assert!(wcs.len() == 4);
        assert!(wcs[0] == expected);
        let error = |index: usize| (wcs[index].status, wcs[index].vendor_err);
        assert_eq!(error(1), (Status::GeneralErr, 0));
        assert_eq!(error(2), (Status::LocProtErr, 5));
        assert_eq!(error(3), (Status::GeneralErr, 200));
        Ok(())
    }

    #[test]
    fn cqes_that_name_no_wr_are_skipped() -> Result {
        let memory = zeroed(CQ_SIZE)?;
        let doorbell = TestDoorbell::default();
        let mut fixture = Fixture::new(&memory, &doorbell)?;
        fixture.post(10..12)?;
        // These CQEs are for another QP, for the send queue (flags 0b010), and for no WR (flags
        // 0x84: unsolicited, on the receive queue).
        let mut bad_cqes = [success_cqe(0); 3];
        bad_cqes[0].qp_num = Qpn(8);
        bad_cqes[1].flags = 0b010;
        bad_cqes[2].flags = 0x84;
        for cqe in bad_cqes {
            fixture.write(0, cqe)?;
        }
        // This CQE is on the wrong sub-CQ.
        fixture.write(1, success_cqe(0))?;
        // Only the `req_id`s 0 and 1 are outstanding, so here only the first CQE for `req_id` 1
        // completes a WR.
        fixture.complete(&[2, 8, 9, u16::MAX, 1, 1])?;
        assert!(fixture.polls_exactly(8, &[11])?);
        Ok(())
    }

    #[test]
    fn cqes_from_before_a_qp_reset_or_of_an_earlier_qp_are_skipped() -> Result {
        for recreate_qp in [false, true] {
            let memory = zeroed(CQ_SIZE)?;
            let doorbell = TestDoorbell::default();
            let mut fixture = Fixture::new(&memory, &doorbell)?;
            fixture.post(10..12)?;
            fixture.complete(&[0, 1])?;
            if recreate_qp {
                assert_eq!(fixture.attach(), Err(EEXIST));
                drop(fixture.poller.detach(KEY));
                fixture.queue = WorkQueue::new_shared(MAX_WR, MAX_WR)?;
                fixture.attach()?;
            } else {
                fixture.poller.set_mode(KEY, QueueMode::Reset);
                fixture.poller.set_mode(KEY, QueueMode::Ready);
            }
            // The new WRs reuse the `req_id`s 0 and 1, which the two stale CQEs also name.
            fixture.post(20..22)?;
            fixture.complete(&[1])?;
            assert!(fixture.polls_exactly(8, &[21])?);
        }
        Ok(())
    }

    #[test]
    fn flushes_follow_real_completions_in_the_order_of_posting() -> Result {
        let memory = zeroed(CQ_SIZE)?;
        let doorbell = TestDoorbell::default();
        let mut fixture = Fixture::new(&memory, &doorbell)?;
        fixture.post(10..14)?;
        fixture.complete(&[0])?;
        assert!(fixture.polls_exactly(8, &[10])?);
        // This WR gets the lowest `req_id`, but is not the oldest.
        fixture.post([14])?;
        fixture.complete(&[2])?;
        fixture.poller.set_mode(KEY, QueueMode::Flushing);
        // The device never gets this WR, so the CQE with its `req_id`, 4, must not complete it.
        fixture.post([15])?;
        fixture.complete(&[4])?;
        assert!(fixture.polls_exactly(2, &[12, 11])?);
        assert!(fixture.polls_exactly(2, &[13, 14])?);
        let last = fixture.poll(8)?;
        assert!(last.len() == 1);
        assert!((last[0].token, last[0].status) == (15, Status::WrFlushErr));
        Ok(())
    }

    #[test]
    fn queues_keep_flushing_after_a_device_reset() -> Result {
        let memory = zeroed(CQ_SIZE)?;
        let doorbell = TestDoorbell::default();
        let mut fixture = Fixture::new(&memory, &doorbell)?;
        fixture.post(10..12)?;
        // `arm` returns whether there may be completions to poll, and `handle_reset` whether the
        // client must be notified.
        assert!(!fixture.poller.arm(CqNotify::NextComp)?);
        assert!(fixture.poller.handle_reset());
        assert!(fixture.poller.arm(CqNotify::NextComp)?);
        assert!(fixture.polls_exactly(8, &[10, 11])?);
        fixture.poller.set_mode(KEY, QueueMode::Ready);
        assert_eq!(fixture.queue.lock().mode(), QueueMode::Flushing);
        Ok(())
    }

    #[test]
    fn arming_gives_one_event_and_reports_what_was_missed() -> Result {
        let memory = zeroed(CQ_SIZE)?;
        let doorbell = TestDoorbell::default();
        let mut fixture = Fixture::new(&memory, &doorbell)?;
        assert!(!fixture.poller.arm(CqNotify::NextComp)?);
        assert_eq!(doorbell.writes.get(), 1);
        // The doorbell has only the arm bit.
        assert_eq!(doorbell.value.get(), 0x8000_0000);
        // Only the first event after arming notifies the client.
        assert!(fixture.poller.handle_event());
        assert!(!fixture.poller.handle_event());
        // This CQE names no WR. Arming reports it all the same, and polling consumes it.
        fixture.write(1, success_cqe(0))?;
        assert!(fixture.poller.arm(CqNotify::NextComp)?);
        assert!(fixture.polls_exactly(8, &[])?);
        assert!(!fixture.poller.arm(CqNotify::NextComp)?);
        // Three arms and one poll have written the doorbell. It has the arm bit (31), two events in
        // `cmd_sn` (bits 30:29), and one consumed CQE (bits 15:0).
        assert_eq!(doorbell.writes.get(), 4);
        assert_eq!(doorbell.value.get(), 0xc000_0001);
        Ok(())
    }

    #[test]
    fn random_cqes_complete_each_wr_once() -> Result {
        for seed in 0..8 {
            let memory = zeroed(CQ_SIZE)?;
            let doorbell = TestDoorbell::default();
            let mut fixture = Fixture::new(&memory, &doorbell)?;
            let mut random = Random(seed);
            // This is indexed by token, and has more entries than the test can post WRs.
            let mut times_completed = KVec::from_elem(0u8, 4096, GFP_KERNEL)?;
            let mut posted = 0;
            // The number of rounds is arbitrary. Each fills the queue, and writes up to 7 CQEs.
            for round in 0..=400 {
                while fixture.post([posted]).is_ok() {
                    posted += 1;
                }
                for _ in 0..random.bits(3) {
                    let mut cqe: Cqe = random.value();
                    // Wholly random CQEs would hardly ever name the receive queue. So three in four
                    // get its QP number, a small `req_id`, a status of success or flushed, and its
                    // queue type (4) in the flags. Of the other flags, only those for immediate
                    // data and the operation (0x78) stay random.
                    if random.bits(2) != 0 {
                        cqe.qp_num = QP_NUM;
                        cqe.req_id &= 15;
                        cqe.flags = (cqe.flags & 0x78) | 4;
                        cqe.status &= 1;
                    }
                    // One CQE in four goes to the wrong sub-CQ.
                    fixture.write(usize::from(random.bits(2) == 0), cqe)?;
                }
                // In the last round, a device reset flushes the WRs that are left.
                if round == 400 {
                    fixture.poller.handle_reset();
                }
                for wc in fixture.poll(usize::MAX)? {
                    assert!(wc.opcode != Opcode::Recv || wc.byte_len <= LENGTH);
                    times_completed[wc.token as usize] += 1;
                }
            }
            // The queue holds only 8 WRs, so passing the arbitrary floor of 100 shows that the
            // random CQEs have completed WRs.
            assert!(posted > 100);
            assert!(times_completed[..posted as usize]
                .iter()
                .all(|&count| count == 1));
        }
        Ok(())
    }

    #[test]
    fn a_cq_of_random_bytes_takes_bounded_work() -> Result {
        let memory = zeroed(CQ_SIZE)?;
        let doorbell = TestDoorbell::default();
        let mut fixture = Fixture::new(&memory, &doorbell)?;
        let mut random = Random(9);
        for _ in 0..1000 {
            random.fill(&memory);
            // The low 16 bits of the doorbell count the consumed CQEs. One poll may consume as many
            // as both sub-CQs hold, and one more.
            let before = doorbell.value.get() as u16;
            assert!(fixture.polls_exactly(8, &[])?);
            assert!(
                usize::from((doorbell.value.get() as u16).wrapping_sub(before)) <= 2 * DEPTH + 1
            );
        }
        assert!(doorbell.writes.get() > 0);
        Ok(())
    }
}
