// SPDX-License-Identifier: GPL-2.0

//! The RoCE device's descriptors, completions and attributes.

use super::*;
use crate::{
    kverbs::{cq::Poll, work::Mode},
    roce::{
        address,
        data::{
            encode::SendRules,
            poll::{Poller, Source},
            shared::{Shared, SharedQueue, Slots},
            work::{Posted, Work, WorkQueue},
        },
        qp::state::plan,
    }, //
};
use ferry_abi::roce::{
    admin::QpType,
    io::{AddressVector, Cqe},
    queue::{self, Barrier, CqeFormat, RingLayout, WorkRing}, //
};
use kernel::{rbtree::RBTreeNodeReservation, sync::Arc};
use rdma::{
    qp::{Attr, Field, State, Type},
    wc::Status,
    wr::{self, Data, Op, Remote, Sge}, //
};

const BUFFER: Sge = Sge {
    addr: 0xa_0000_1000,
    length: 0x30,
    lkey: 0x77,
};
const REMOTE: Remote = Remote {
    remote_addr: 0xb_0000_2000,
    rkey: 0x88,
};
const RC: SendRules = SendRules {
    transport: QpType::Rc,
    signal_all: false,
};
/// The first word of a ring, and the words of the header that the device writes.
const RING: usize = 16;
const WATCHED: usize = 8;
const SUCCEEDED: usize = 10;

struct Words(KVVec<Cell<u64>>);

impl queue::QueueMemory for Words {
    fn get(&self, word: usize) -> u64 {
        self.0[word].get()
    }

    fn set(&self, word: usize, value: u64) {
        self.0[word].set(value);
    }

    fn barrier(&self, _: Barrier) {}
}

fn words(shape: RingLayout) -> Result<Arc<Words>> {
    Ok(Arc::new(Words(zeroed(shape.queue_size())?), GFP_KERNEL)?)
}

type Request = wr::SendWr<'static, AddressVector, Region>;

fn request(id: u64, op: Op<'static, Region>, signaled: bool) -> Request {
    let mut request = Request::new(id, op, Data::SgList(&[BUFFER]));
    request.signaled = signaled;
    request
}

fn receives(ids: core::ops::Range<u64>) -> impl Iterator<Item = wr::RecvWr<'static>> {
    ids.map(|id| wr::RecvWr {
        token: id,
        sg_list: &[BUFFER],
    })
}

/// A CQ of 8 entries, on which a queue of 4 requests has cookie 1 and a shared one cookie 2.
struct Bench {
    poller: Poller<Words, ()>,
    cq: Arc<Words>,
    ring: Arc<Words>,
    work: Arc<WorkQueue<Words>>,
    shared: Arc<SharedQueue<Words>>,
    written: usize,
}

impl Bench {
    fn new() -> Result<Self> {
        let shapes = [
            RingLayout::for_cq(8, CqeFormat::Plain),
            RingLayout::for_send_queue(4, 1, 0),
            RingLayout::for_recv_queue(2, 1),
        ];
        let [cq_shape, shape, shared_shape] = shapes.map(Option::unwrap_or_default);
        let (cq, ring) = (words(cq_shape)?, words(shape)?);
        let (work, shared) = (
            Work::queue(ring.clone(), 0, shape)?,
            Shared::queue(words(shared_shape)?, shared_shape)?,
        );
        let mut poller = Poller::new(cq.clone(), cq_shape);
        for source in [Source::Own(work.clone()), Source::Shared(shared.clone())] {
            poller.add(RBTreeNodeReservation::new(GFP_KERNEL)?, source, ());
        }
        poller.set_mode(1, Mode::Open);
        Ok(Self {
            poller,
            cq,
            ring,
            work,
            shared,
            written: 0,
        })
    }

    /// Posts sends whose ids count from 0.
    fn send(&self, signaled: &[bool]) -> (Result, Posted) {
        let requests = (0..)
            .zip(signaled)
            .map(|(id, &signaled)| request(id, Op::Send { imm_data: None }, signaled));
        self.work.lock().post_sends(&RC, requests)
    }

    fn write(&mut self, entry: Cqe) -> Result {
        self.written += 1;
        produce(&self.cq.0[RING..], 3, self.written - 1, entry)
    }

    fn complete(&mut self, cookie: u32, tag: u32) -> Result {
        self.write(Cqe {
            cookie,
            tag,
            ..Default::default()
        })
    }

    fn gives(&mut self, expected: &[(u64, Status)]) -> bool {
        let (mut expected, mut same) = (expected.iter(), true);
        self.poller.poll(|(), completion| {
            same &= expected.next() == Some(&(completion.token, completion.status));
            true
        });
        same && expected.next().is_none()
    }
}

#[kunit_tests(ferry_roce)]
mod tests {
    use super::*;
    use Status::{GeneralErr, Success, WrFlushErr};

    #[test]
    fn descriptors_have_the_specified_layout() -> Result {
        let bench = Bench::new()?;
        let mut write = request(
            0,
            Op::RdmaWrite {
                remote: REMOTE,
                imm_data: Some(0x1234),
            },
            true,
        );
        write.fence = true;
        let requests = [
            write,
            request(
                1,
                Op::AtomicCmpAndSwp {
                    remote: REMOTE,
                    compare: 5,
                    swap: 6,
                },
                false,
            ),
            request(2, Op::SendWithInv { invalidate_rkey: 9 }, true),
        ];
        assert_eq!(
            bench.work.lock().post_sends(&RC, requests.into_iter()),
            (Ok(()), Posted::Unseen)
        );
        let (memory, buffer) = (&bench.ring.0[..], [0x77_0000_0030, 0xa_0000_1000]);
        assert!(holds(
            memory,
            RING,
            &[0x1234_0001_1301, 0xb_0000_2000, 0x88, 0, 0, 0]
        ));
        assert!(holds(memory, RING + 6, &buffer));
        assert!(holds(
            memory,
            RING + 8,
            &[0x1_0003, 0xb_0000_2000, 0x88, 5, 6, 0]
        ));
        assert!(holds(memory, RING + 16, &[0x9_0001_2100]) && holds(memory, 0, &[3]));
        Ok(())
    }

    #[test]
    fn inline_pieces_are_packed() -> Result {
        let shape = RingLayout::for_send_queue(1, 0, 16).ok_or(EINVAL)?;
        let (memory, ring) = (words(shape)?, WorkRing::new(0, shape));
        let pieces: [&[u8]; 3] = [b"abc", b"defghijklm", b"no"];
        assert_eq!(
            ring.write_inline_data(&*memory, pieces.into_iter()),
            Some(15)
        );
        assert!(holds(
            &memory.0,
            RING + 6,
            &[*b"abcdefgh", *b"ijklmno\0"].map(u64::from_le_bytes)
        ));
        assert_eq!(
            ring.write_inline_data(&*memory, [&[0u8; 9][..]; 2].into_iter()),
            None
        );
        Ok(())
    }

    #[test]
    fn posts_that_do_not_fit_are_refused() -> Result {
        let bench = Bench::new()?;
        let uc = SendRules {
            transport: QpType::Uc,
            ..RC
        };
        let mut long = request(0, Op::Send { imm_data: None }, true);
        long.data = Data::SgList(&[BUFFER; 2]);
        for (rules, bad) in [
            (uc, request(0, Op::RdmaRead { remote: REMOTE }, true)),
            (RC, long),
            (RC, request(0, Op::Other, true)),
        ] {
            assert_eq!(
                bench.work.lock().post_sends(&rules, [bad].into_iter()).0,
                Err(EINVAL)
            );
        }
        bench.ring.0[WATCHED].set(1);
        assert_eq!(bench.send(&[true; 5]), (Err(ENOMEM), Posted::Seen));
        assert!(holds(&bench.ring.0, 0, &[4]));
        Ok(())
    }

    #[test]
    fn a_completion_ends_the_unsignaled_requests_before_it() -> Result {
        let mut bench = Bench::new()?;
        bench.send(&[false, false, true, false]).0?;
        bench.complete(1, 2)?;
        bench.complete(1, 2)?;
        assert!(bench.gives(&[(2, Success)]));
        assert_eq!(bench.send(&[true; 3]).0, Ok(()));
        Ok(())
    }

    #[test]
    fn a_skipped_completion_comes_out_as_an_error() -> Result {
        let mut bench = Bench::new()?;
        bench.send(&[true, false, true]).0?;
        bench.complete(1, 2)?;
        assert!(bench.gives(&[(0, GeneralErr), (2, Success)]));
        Ok(())
    }

    #[test]
    fn a_dead_device_has_only_what_is_owed_flushed() -> Result {
        let mut bench = Bench::new()?;
        bench.send(&[false, true, false]).0?;
        bench.ring.0[SUCCEEDED].set(2);
        assert!(!bench.poller.arm(false)? && bench.poller.handle_reset());
        let marker = [request(7, Op::Other, false)].into_iter();
        assert_eq!(
            bench.work.lock().post_sends(&RC, marker),
            (Ok(()), Posted::ToFlush)
        );
        assert!(bench.gives(&[(1, WrFlushErr), (2, WrFlushErr), (7, WrFlushErr)]));
        Ok(())
    }

    #[test]
    fn a_queue_that_leaves_takes_its_entries_along() -> Result {
        let mut bench = Bench::new()?;
        // So that the entries lie across the end of the ring.
        (0..6).try_for_each(|_| bench.complete(9, 0))?;
        assert!(bench.gives(&[]));
        bench.send(&[true, true]).0?;
        assert_eq!(bench.shared.lock().post(receives(10..13)), Err(ENOMEM));
        [(1, 0), (2, 1), (1, 1), (2, 0)]
            .into_iter()
            .try_for_each(|(cookie, tag)| bench.complete(cookie, tag))?;
        bench.poller.remove(2);
        assert!(holds(&bench.cq.0, 0, &[8]) && bench.gives(&[(0, Success), (1, Success)]));
        assert_eq!(bench.shared.lock().post(receives(0..2)), Ok(()));
        Ok(())
    }

    #[test]
    fn a_shared_queue_grows_under_posts() -> Result {
        let mut bench = Bench::new()?;
        let (larger, slots) = (
            words(RingLayout::for_recv_queue(4, 1).ok_or(EINVAL)?)?,
            Slots::new(4)?,
        );
        bench.shared.lock().post(receives(10..11))?;
        bench.shared.lock().begin_move(larger.clone(), 4);
        bench.shared.lock().post(receives(11..12))?;
        let left_over = bench.shared.lock().end_move(true, slots);
        drop(left_over);
        assert_eq!(bench.shared.lock().post(receives(12..15)), Err(ENOMEM));
        assert!((0..4).all(|tag| holds(
            &larger.0,
            RING + 4 * tag,
            &[(1 << 32) | tag as u64, 0, 0x77_0000_0030]
        )));
        [3, 0]
            .into_iter()
            .try_for_each(|tag| bench.complete(2, tag))?;
        assert!(holds(&larger.0, 0, &[4]) && bench.gives(&[(13, Success), (10, Success)]));
        Ok(())
    }

    #[test]
    fn wild_completions_end_each_request_at_most_once() -> Result {
        let mut random = Random(5);
        for _ in 0..200 {
            let (mut bench, mut ended) = (Bench::new()?, [0; 6]);
            bench.work.lock().post_receives(receives(0..4)).0?;
            bench.shared.lock().post(receives(4..6))?;
            for _ in 0..8 {
                let (cookie, tag, status) = (
                    random.bits(2) as u32,
                    random.bits(3) as u32,
                    random.bits(1) as u8 * random.bytes::<u8>(),
                );
                bench.write(Cqe {
                    cookie,
                    tag,
                    status,
                    ..random.bytes()
                })?;
            }
            bench.poller.set_mode(1, Mode::Flushing);
            let mut too_long = false;
            bench.poller.poll(|(), completion| {
                ended[completion.token as usize] += 1;
                too_long |= completion.opcode == rdma::wc::Opcode::Recv
                    && completion.byte_len > BUFFER.length;
                true
            });
            assert!(!too_long && ended[..4] == [1; 4] && ended[4].max(ended[5]) <= 1);
        }
        Ok(())
    }

    #[test]
    fn changes_follow_the_state_machine() -> Result {
        let mut attr = Attr::default();
        (attr.qp_state, attr.port_num, attr.qp_access_flags) = (
            State::Init,
            1,
            rdma::Access::LocalWrite | rdma::Access::RemoteAtomic,
        );
        let to_init = Field::State | Field::PkeyIndex | Field::Port | Field::AccessFlags;
        let planned = plan(Type::Rc, State::Reset, &attr, to_init)?;
        assert_eq!(
            (planned.attr_mask, planned.qp_state, planned.qp_access_flags),
            (0x41, 1, 8)
        );
        assert_eq!(plan(Type::Ud, State::Reset, &attr, to_init), Err(EINVAL));
        assert_eq!(plan(Type::Rc, State::Rts, &attr, to_init), Err(EINVAL));
        attr.port_num = 2;
        assert_eq!(plan(Type::Rc, State::Reset, &attr, to_init), Err(EINVAL));
        Ok(())
    }

    #[test]
    fn an_address_keeps_its_fields_or_is_refused() -> Result {
        let mut attr = rdma::AhAttr::default();
        (attr.port_num, attr.flow_label, attr.traffic_class, attr.sl) = (1, 0xabcde, 0x12, 3);
        assert_eq!(address::encode(&attr)?.sl_tclass_flowlabel, 0x312a_bcde);
        attr.sl = 16;
        assert_eq!(address::encode(&attr), Err(EINVAL));
        Ok(())
    }
}
