// SPDX-License-Identifier: GPL-2.0

//! Polling, and flushing in software.

use super::*;
use crate::{
    efa::data::{
        poll::{Member, MemberKey, Poller},
        work::{Work, WorkQueue},
    },
    kverbs::{
        cq::Poll,
        work::{Mode, Request},
    }, //
};
use ferry_abi::{
    admin::Qpn,
    io::{CompStatus, Cqe, QueueType}, //
};
use kernel::sync::Arc;
use rdma::wc::{Opcode, Status, Wc};

const KEY: MemberKey = (Qpn(9), QueueType::Recv);
const ORDER: u32 = 4;
const DEPTH: usize = 1 << ORDER;
const BYTES: usize = 2 * DEPTH * size_of::<Cqe>();
const LENGTH: u32 = 100;

/// A CQ of two rings, with a receive queue on the first.
struct Rig<'a> {
    memory: Plain<'a>,
    poller: Poller<Plain<'a>, &'a Bell, ()>,
    work: Arc<WorkQueue>,
    produced: [usize; 2],
}

impl<'a> Rig<'a> {
    fn new(memory: Plain<'a>, bell: &'a Bell) -> Result<Self> {
        let mut rig = Self {
            memory,
            poller: Poller::new(Arc::new(memory, GFP_KERNEL)?, DEPTH as u32, 2, bell)?,
            work: Work::queue(8, 8)?,
            produced: [0; 2],
        };
        rig.join()?;
        Ok(rig)
    }

    fn join(&mut self) -> Result {
        let member = Member::new(KEY, 0, self.work.clone(), ())?;
        self.poller
            .add(KEY, member)
            .map_or(Ok(()), |_| Err(EEXIST))?;
        self.poller.set_mode(KEY, Mode::Open);
        Ok(())
    }

    fn post(&self, ids: impl IntoIterator<Item = u64>) -> Result {
        ids.into_iter().try_for_each(|id| {
            let request = Request {
                id,
                opcode: Opcode::Recv,
                length: LENGTH,
            };
            self.work.lock().take(request, |_, _| Ok(()))
        })
    }

    fn write(&mut self, ring: usize, entry: Cqe) -> Result {
        self.produced[ring] += 1;
        let memory = &self.memory[ring * DEPTH * 4..];
        produce(memory, ORDER, self.produced[ring] - 1, entry)
    }

    fn complete(&mut self, numbers: &[u16]) -> Result {
        numbers
            .iter()
            .try_for_each(|&number| self.write(0, entry(number)))
    }

    fn poll(&mut self, room: usize) -> Result<KVec<Wc>> {
        let (mut all, mut result) = (KVec::new(), Ok(()));
        self.poller.poll(|(), completion| {
            // The queue's spinlock is held.
            result = result.and(all.push(*completion, GFP_ATOMIC));
            all.len() < room
        });
        result?;
        Ok(all)
    }

    /// Whether a poll with `room` gives just these requests.
    fn gives(&mut self, room: usize, ids: &[u64]) -> Result<bool> {
        Ok(self
            .poll(room)?
            .iter()
            .map(|completion| &completion.token)
            .eq(ids))
    }
}

fn entry(number: u16) -> Cqe {
    Cqe::new(KEY.0, KEY.1, number, 0, CompStatus::Ok)
}

#[kunit_tests(ferry_poll)]
mod suite {
    use super::*;

    #[test]
    fn requests_end_in_the_devices_order() -> Result {
        let (memory, bell) = (zeroed(BYTES)?, Bell::default());
        let mut rig = Rig::new(&memory, &bell)?;
        rig.post(10..14)?;
        rig.complete(&[2, 0, 3, 1])?;
        assert!(rig.gives(3, &[12, 10, 13])? && rig.gives(3, &[11])? && rig.gives(3, &[])?);
        assert_eq!(bell.heard(), (2, 4));
        Ok(())
    }

    #[test]
    fn what_a_completion_says() -> Result {
        let (memory, bell) = (zeroed(BYTES)?, Bell::default());
        let mut rig = Rig::new(&memory, &bell)?;
        rig.post(0..4)?;
        let mut entries = [0, 1, 2, 3].map(entry);
        (entries[0].length, entries[0].imm) = (100, 0xabcd);
        (entries[0].flags, entries[0].src_qp_num) = (0b1100, Qpn(3));
        (entries[1].length, entries[2].status, entries[3].status) = (101, 5, 200);
        entries
            .into_iter()
            .try_for_each(|entry| rig.write(0, entry))?;

        let all = rig.poll(8)?;
        let mut good = Wc::new(0, Opcode::Recv, Status::Success);
        (good.byte_len, good.imm_data, good.src_qp) = (100, Some(0xabcd), 3);
        assert!(all.len() == 4 && all[0] == good);
        let error = |index: usize| (all[index].status, all[index].vendor_err);
        assert_eq!(error(1), (Status::GeneralErr, 0));
        assert_eq!(error(2), (Status::LocProtErr, 5));
        assert_eq!(error(3), (Status::GeneralErr, 200));
        Ok(())
    }

    #[test]
    fn entries_that_end_nothing_are_skipped() -> Result {
        let (memory, bell) = (zeroed(BYTES)?, Bell::default());
        let mut rig = Rig::new(&memory, &bell)?;
        rig.post(10..12)?;
        let mut strays = [entry(0); 3];
        (strays[0].qp_num, strays[1].flags, strays[2].flags) = (Qpn(8), 0b010, 0x84);
        strays
            .into_iter()
            .try_for_each(|entry| rig.write(0, entry))?;
        rig.write(1, entry(0))?;
        rig.complete(&[2, 8, 9, u16::MAX, 1, 1])?;
        assert!(rig.gives(8, &[11])?);
        Ok(())
    }

    #[test]
    fn entries_from_before_a_reset_or_of_an_earlier_qp_are_stale() -> Result {
        for destroy in [false, true] {
            let (memory, bell) = (zeroed(BYTES)?, Bell::default());
            let mut rig = Rig::new(&memory, &bell)?;
            rig.post(10..12)?;
            rig.complete(&[0, 1])?;
            if destroy {
                assert_eq!(rig.join(), Err(EEXIST));
                drop(rig.poller.remove(KEY));
                rig.work = Work::queue(8, 8)?;
                rig.join()?;
            } else {
                rig.poller.set_mode(KEY, Mode::Reset);
                rig.poller.set_mode(KEY, Mode::Open);
            }
            rig.post(20..22)?;
            rig.complete(&[1])?;
            assert!(rig.gives(8, &[21])?);
        }
        Ok(())
    }

    #[test]
    fn flushes_follow_real_completions_in_the_order_of_posting() -> Result {
        let (memory, bell) = (zeroed(BYTES)?, Bell::default());
        let mut rig = Rig::new(&memory, &bell)?;
        rig.post(10..14)?;
        rig.complete(&[0])?;
        assert!(rig.gives(8, &[10])?);
        // This one has the lowest number, but is not the oldest.
        rig.post([14])?;
        rig.complete(&[2])?;
        rig.poller.set_mode(KEY, Mode::Flushing);
        // The device never had this one, so it cannot end it.
        rig.post([15])?;
        rig.complete(&[4])?;
        assert!(rig.gives(2, &[12, 11])? && rig.gives(2, &[13, 14])?);
        let last = rig.poll(8)?;
        assert!(last.len() == 1 && (last[0].token, last[0].status) == (15, Status::WrFlushErr));
        Ok(())
    }

    #[test]
    fn a_dead_devices_queues_flush_for_good() -> Result {
        let (memory, bell) = (zeroed(BYTES)?, Bell::default());
        let mut rig = Rig::new(&memory, &bell)?;
        rig.post(10..12)?;
        assert!(!rig.poller.arm(false)? && rig.poller.handle_reset() && rig.poller.arm(false)?);
        assert!(rig.gives(8, &[10, 11])?);
        rig.poller.set_mode(KEY, Mode::Open);
        assert_eq!(rig.work.lock().mode(), Mode::Flushing);
        Ok(())
    }

    #[test]
    fn arming_gives_one_event_and_reports_what_was_missed() -> Result {
        let (memory, bell) = (zeroed(BYTES)?, Bell::default());
        let mut rig = Rig::new(&memory, &bell)?;
        assert!(!rig.poller.arm(false)?);
        assert_eq!(bell.heard(), (1, 0x8000_0000));
        assert!(rig.poller.take_event() && !rig.poller.take_event());
        rig.write(1, entry(0))?;
        assert!(rig.poller.arm(false)? && rig.gives(8, &[])? && !rig.poller.arm(false)?);
        assert_eq!(bell.heard(), (4, 0xc000_0001));
        Ok(())
    }

    #[test]
    fn random_entries_end_each_request_once() -> Result {
        for seed in 0..8 {
            let (memory, bell) = (zeroed(BYTES)?, Bell::default());
            let (mut rig, mut random) = (Rig::new(&memory, &bell)?, Random(seed));
            let (mut ended, mut posted) = (KVec::from_elem(0u8, 4096, GFP_KERNEL)?, 0);
            for round in 0..=400 {
                while rig.post([posted]).is_ok() {
                    posted += 1;
                }
                for _ in 0..random.bits(3) {
                    let mut entry: Cqe = random.bytes();
                    // Pure noise would hardly ever get past the first check.
                    if random.bits(2) != 0 {
                        (entry.qp_num, entry.req_id) = (KEY.0, entry.req_id & 15);
                        (entry.flags, entry.status) = (entry.flags & 0x78 | 4, entry.status & 1);
                    }
                    rig.write(usize::from(random.bits(2) == 0), entry)?;
                }
                if round == 400 {
                    rig.poller.handle_reset();
                }
                for completion in rig.poll(usize::MAX)? {
                    assert!(completion.opcode != Opcode::Recv || completion.byte_len <= LENGTH);
                    ended[completion.token as usize] += 1;
                }
            }
            assert!(posted > 100 && ended[..posted as usize].iter().all(|&count| count == 1));
        }
        Ok(())
    }

    #[test]
    fn rings_of_noise_take_bounded_work() -> Result {
        let (memory, bell) = (zeroed(BYTES)?, Bell::default());
        let (mut rig, mut random) = (Rig::new(&memory, &bell)?, Random(9));
        for _ in 0..1000 {
            memory.iter().for_each(|word| word.set(random.bytes()));
            let before = bell.last.get() as u16;
            assert!(rig.gives(8, &[])?);
            assert!(usize::from((bell.last.get() as u16).wrapping_sub(before)) <= 2 * DEPTH + 1);
        }
        assert!(bell.rings.get() > 0);
        Ok(())
    }
}
