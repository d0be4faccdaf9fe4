// SPDX-License-Identifier: GPL-2.0

//! Tests the RoCE device's data path for kernel clients, and the encoding of its attributes.

use super::*;
use crate::{
    kverbs::{
        cq::CqPoller,
        work::QueueMode, //
    },
    roce::{
        address,
        data::{
            encode::SendConfig,
            poll::{
                Poller,
                Queue, //
            },
            srq::{
                new_tag_slots,
                KernelSrq,
                SharedSrq, //
            },
            work::{
                AfterPost,
                SharedWorkQueue,
                WorkQueue, //
            }, //
        },
        qp::state::encode_attr,
        queue::RingInUse, //
    }, //
};
use core::ops::ControlFlow;
use ferry_abi::roce::{
    admin::QpType,
    io::{
        AddressVector,
        Cqe, //
    },
    queue::{
        self,
        Barrier,
        CqeFormat,
        RingLayout,
        WorkRing, //
    }, //
};
use kernel::{
    rbtree::RBTreeNodeReservation,
    sync::Arc, //
};
use rdma::{
    qp::{
        Attr,
        Field,
        SigType,
        State,
        Type, //
    },
    wc::{
        CqNotify,
        Status, //
    },
    wr::{
        self,
        Data,
        Op,
        Remote,
        Sge, //
    }, //
};

const SGE: Sge = Sge {
    addr: 0xa_0000_1000,
    length: 0x30,
    lkey: 0x77,
};
const REMOTE: Remote = Remote {
    remote_addr: 0xb_0000_2000,
    rkey: 0x88,
};
const RC: SendConfig = SendConfig {
    qp_type: QpType::Rc,
    sq_sig_type: SigType::ReqWr,
};

// Indices of words in a queue's memory.
/// The first word of the ring, after the header. Word 0 counts the posted WQEs or the polled CQEs.
const RING: usize = 16;
/// The device sets this word while it polls the queue, and so needs no doorbell.
const DEVICE_IS_POLLING: usize = 8;
/// The device stores here the count of the first send WQE that has not succeeded.
const SUCCEEDED: usize = 10;

const CQ_DEPTH: usize = 8;
const QP_COOKIE: u32 = 1;
const SRQ_COOKIE: u32 = 2;
const UNKNOWN_COOKIE: u32 = 9;

// The values of a WR's `signaled`.
const SIGNALED: bool = true;
const UNSIGNALED: bool = false;

/// Ordinary memory that stands in for a queue's pages.
struct TestPages(KVVec<Cell<u64>>);

impl queue::QueueMemory for TestPages {
    fn get(&self, word: usize) -> u64 {
        self.0[word].get()
    }

    fn set(&self, word: usize, value: u64) {
        self.0[word].set(value);
    }

    fn barrier(&self, _: Barrier) {}
}

fn allocate_queue(layout: RingLayout) -> Result<Arc<TestPages>> {
    Ok(Arc::new(
        TestPages(zeroed(layout.queue_size())?),
        GFP_KERNEL,
    )?)
}

type TestWr = wr::SendWr<'static, AddressVector, TestMr>;

/// Returns a send WR with one SGE.
fn send_wr(token: u64, op: Op<'static, TestMr>, signaled: bool) -> TestWr {
    let mut wr = TestWr::new(token, op, Data::SgList(&[SGE]));
    wr.signaled = signaled;
    wr
}

/// Returns a receive WR for each of `tokens`.
fn receives(tokens: core::ops::Range<u64>) -> impl Iterator<Item = wr::RecvWr<'static>> {
    tokens.map(|token| wr::RecvWr {
        token,
        sg_list: &[SGE],
    })
}

/// A CQ with a QP's queue of 4 WRs and an SRQ of 2 WRs attached. The test plays the device.
struct Fixture {
    poller: Poller<TestPages, ()>,
    cq: Arc<TestPages>,
    work_queue_memory: Arc<TestPages>,
    work_queue: SharedWorkQueue<TestPages>,
    srq: SharedSrq<TestPages>,
    cqes_written: usize,
}

impl Fixture {
    fn new() -> Result<Self> {
        let cq_layout = RingLayout::for_cq(CQ_DEPTH as u32, CqeFormat::Plain).ok_or(EINVAL)?;
        let sq_layout = RingLayout::for_send_queue(4, 1, 0).ok_or(EINVAL)?;
        let srq_layout = RingLayout::for_recv_queue(2, 1).ok_or(EINVAL)?;
        let cq = allocate_queue(cq_layout)?;
        let work_queue_memory = allocate_queue(sq_layout)?;
        let work_queue = WorkQueue::new_shared(work_queue_memory.clone(), 0, sq_layout)?;
        let srq = KernelSrq::new_shared(allocate_queue(srq_layout)?, srq_layout)?;
        let mut poller = Poller::new(cq.clone(), cq_layout);
        // These get `QP_COOKIE` and `SRQ_COOKIE`.
        for attached in [Queue::Qp(work_queue.clone()), Queue::Srq(srq.clone())] {
            poller.attach(RBTreeNodeReservation::new(GFP_KERNEL)?, attached, ());
        }
        poller.set_mode(QP_COOKIE, QueueMode::Ready);
        Ok(Self {
            poller,
            cq,
            work_queue_memory,
            work_queue,
            srq,
            cqes_written: 0,
        })
    }

    /// Posts a send for each entry of `signaled`. Their tokens count from 0.
    fn send(&self, signaled: &[bool]) -> (Result, AfterPost) {
        let wrs = (0..)
            .zip(signaled)
            .map(|(token, &signaled)| send_wr(token, Op::Send { imm_data: None }, signaled));
        self.work_queue.lock().post_send(&RC, wrs)
    }

    fn write(&mut self, cqe: Cqe) -> Result {
        produce(&self.cq.0[RING..], CQ_DEPTH, self.cqes_written, cqe)?;
        self.cqes_written += 1;
        Ok(())
    }

    /// Writes a successful CQE.
    fn complete(&mut self, cookie: u32, tag: u32) -> Result {
        self.write(Cqe {
            cookie,
            tag,
            ..Default::default()
        })
    }

    /// Polls the CQ, and returns whether its completions have just these tokens and statuses.
    fn polls_exactly(&mut self, expected: &[(u64, Status)]) -> bool {
        let mut expected = expected.iter();
        let mut all_match = true;
        self.poller.poll(|(), wc| {
            let next = expected.next();
            all_match &= next == Some(&(wc.token, wc.status));
            ControlFlow::Continue(())
        });
        all_match && expected.len() == 0
    }
}

#[kunit_tests(ferry_roce)]
mod tests {
    use super::*;
    use Status::{
        GeneralErr,
        Success,
        WrFlushErr, //
    };

    #[test]
    fn send_wqes_have_the_specified_layout() -> Result {
        let fixture = Fixture::new()?;
        let mut write = send_wr(
            0,
            Op::RdmaWrite {
                remote: REMOTE,
                imm_data: Some(0x1234),
            },
            SIGNALED,
        );
        write.fence = true;
        let wrs = [
            write,
            send_wr(
                1,
                Op::AtomicCmpAndSwp {
                    remote: REMOTE,
                    compare: 5,
                    swap: 6,
                },
                UNSIGNALED,
            ),
            send_wr(2, Op::SendWithInv { invalidate_rkey: 9 }, SIGNALED),
        ];
        assert_eq!(
            fixture.work_queue.lock().post_send(&RC, wrs.into_iter()),
            (Ok(()), AfterPost::RingDoorbell)
        );
        // Each WQE has 8 words: the opcode and flags, the remote address, the `rkey`, two operands,
        // a word that is not used here, and the SGE.
        let memory = &fixture.work_queue_memory.0[..];
        let sge = [0x77_0000_0030, 0xa_0000_1000];
        assert!(has_words(
            memory,
            RING,
            &[0x1234_0001_1301, 0xb_0000_2000, 0x88, 0, 0, 0]
        ));
        assert!(has_words(memory, RING + 6, &sge));
        assert!(has_words(
            memory,
            RING + 8,
            &[0x1_0003, 0xb_0000_2000, 0x88, 5, 6, 0]
        ));
        assert!(has_words(memory, RING + 16, &[0x9_0001_2100]));
        assert!(has_words(memory, 0, &[3]));
        Ok(())
    }

    #[test]
    fn inline_buffers_are_concatenated() -> Result {
        let layout = RingLayout::for_send_queue(1, 0, 16).ok_or(EINVAL)?;
        let memory = allocate_queue(layout)?;
        let wqes = WorkRing::new(0, layout);
        let buffers: [&[u8]; 3] = [b"abc", b"defghijklm", b"no"];
        assert_eq!(
            wqes.write_inline_data(&*memory, buffers.into_iter()),
            Some(15)
        );
        assert!(has_words(
            &memory.0,
            RING + 6,
            &[*b"abcdefgh", *b"ijklmno\0"].map(u64::from_le_bytes)
        ));
        assert_eq!(
            wqes.write_inline_data(&*memory, [&[0u8; 9][..]; 2].into_iter()),
            None
        );
        Ok(())
    }

    #[test]
    fn posts_that_do_not_fit_are_refused() -> Result {
        let fixture = Fixture::new()?;
        let uc = SendConfig {
            qp_type: QpType::Uc,
            ..RC
        };
        let mut two_sges = send_wr(0, Op::Send { imm_data: None }, SIGNALED);
        two_sges.data = Data::SgList(&[SGE; 2]);
        for (config, bad_wr) in [
            (uc, send_wr(0, Op::RdmaRead { remote: REMOTE }, SIGNALED)),
            (RC, two_sges),
            (RC, send_wr(0, Op::Other, SIGNALED)),
        ] {
            assert_eq!(
                fixture
                    .work_queue
                    .lock()
                    .post_send(&config, [bad_wr].into_iter())
                    .0,
                Err(EINVAL)
            );
        }
        fixture.work_queue_memory.0[DEVICE_IS_POLLING].set(1);
        assert_eq!(
            fixture.send(&[SIGNALED; 5]),
            (Err(ENOMEM), AfterPost::Nothing)
        );
        assert!(has_words(&fixture.work_queue_memory.0, 0, &[4]));
        Ok(())
    }

    #[test]
    fn a_cqe_frees_the_unsignaled_wrs_before_it() -> Result {
        let mut fixture = Fixture::new()?;
        fixture
            .send(&[UNSIGNALED, UNSIGNALED, SIGNALED, UNSIGNALED])
            .0?;
        fixture.complete(QP_COOKIE, 2)?;
        fixture.complete(QP_COOKIE, 2)?;
        assert!(fixture.polls_exactly(&[(2, Success)]));
        assert_eq!(fixture.send(&[SIGNALED; 3]).0, Ok(()));
        Ok(())
    }

    #[test]
    fn a_signaled_wr_without_a_cqe_completes_with_an_error() -> Result {
        let mut fixture = Fixture::new()?;
        fixture.send(&[SIGNALED, UNSIGNALED, SIGNALED]).0?;
        fixture.complete(QP_COOKIE, 2)?;
        assert!(fixture.polls_exactly(&[(0, GeneralErr), (2, Success)]));
        Ok(())
    }

    #[test]
    fn a_flush_skips_unsignaled_wrs_that_succeeded() -> Result {
        let mut fixture = Fixture::new()?;
        fixture.send(&[UNSIGNALED, SIGNALED, UNSIGNALED]).0?;
        fixture.work_queue_memory.0[SUCCEEDED].set(2);
        assert!(!fixture.poller.arm(CqNotify::NextComp)?);
        assert!(fixture.poller.handle_reset());
        let drain_wr = [send_wr(7, Op::Other, UNSIGNALED)].into_iter();
        assert_eq!(
            fixture.work_queue.lock().post_send(&RC, drain_wr),
            (Ok(()), AfterPost::RequestFlush)
        );
        assert!(fixture.polls_exactly(&[(1, WrFlushErr), (2, WrFlushErr), (7, WrFlushErr)]));
        Ok(())
    }

    #[test]
    fn detaching_a_queue_removes_its_cqes() -> Result {
        let mut fixture = Fixture::new()?;
        // This makes the later CQEs wrap around the end of the ring.
        for _ in 0..6 {
            fixture.complete(UNKNOWN_COOKIE, 0)?;
        }
        assert!(fixture.polls_exactly(&[]));
        fixture.send(&[SIGNALED, SIGNALED]).0?;
        assert_eq!(fixture.srq.lock().post(receives(10..13)), Err(ENOMEM));
        fixture.complete(QP_COOKIE, 0)?;
        fixture.complete(SRQ_COOKIE, 1)?;
        fixture.complete(QP_COOKIE, 1)?;
        fixture.complete(SRQ_COOKIE, 0)?;
        fixture.poller.detach(SRQ_COOKIE);
        assert!(has_words(&fixture.cq.0, 0, &[8]));
        assert!(fixture.polls_exactly(&[(0, Success), (1, Success)]));
        assert_eq!(fixture.srq.lock().post(receives(0..2)), Ok(()));
        Ok(())
    }

    #[test]
    fn an_srq_grows_while_wrs_are_posted() -> Result {
        let mut fixture = Fixture::new()?;
        let larger = allocate_queue(RingLayout::for_recv_queue(4, 1).ok_or(EINVAL)?)?;
        let slots = new_tag_slots(4)?;
        fixture.srq.lock().post(receives(10..11))?;
        fixture.srq.lock().begin_resize(larger.clone(), 4);
        fixture.srq.lock().post(receives(11..12))?;
        let unused = fixture.srq.lock().end_resize(RingInUse::New, slots);
        drop(unused);
        assert_eq!(fixture.srq.lock().post(receives(12..15)), Err(ENOMEM));
        assert!((0..4).all(|tag| has_words(
            &larger.0,
            RING + 4 * tag,
            &[(1 << 32) | tag as u64, 0, 0x77_0000_0030]
        )));
        fixture.complete(SRQ_COOKIE, 3)?;
        fixture.complete(SRQ_COOKIE, 0)?;
        assert!(has_words(&larger.0, 0, &[4]));
        assert!(fixture.polls_exactly(&[(13, Success), (10, Success)]));
        Ok(())
    }

    #[test]
    fn random_cqes_complete_each_wr_at_most_once() -> Result {
        let mut random = Random(5);
        for _ in 0..200 {
            let mut fixture = Fixture::new()?;
            let mut times_completed = [0; 6];
            fixture.work_queue.lock().post_recv(receives(0..4)).0?;
            fixture.srq.lock().post(receives(4..6))?;
            for _ in 0..8 {
                let cookie = random.bits(2) as u32;
                let tag = random.bits(3) as u32;
                // Half of the CQEs report a success.
                let status = random.bits(1) as u8 * random.value::<u8>();
                fixture.write(Cqe {
                    cookie,
                    tag,
                    status,
                    ..random.value()
                })?;
            }
            fixture.poller.set_mode(QP_COOKIE, QueueMode::Flushing);
            let mut too_long = false;
            fixture.poller.poll(|(), wc| {
                times_completed[wc.token as usize] += 1;
                too_long |= wc.opcode == rdma::wc::Opcode::Recv && wc.byte_len > SGE.length;
                ControlFlow::Continue(())
            });
            assert!(!too_long);
            assert!(times_completed[..4] == [1; 4]);
            assert!(times_completed[4].max(times_completed[5]) <= 1);
        }
        Ok(())
    }

    #[test]
    fn modify_qp_follows_the_state_machine() -> Result {
        let mut attr = Attr {
            qp_state: State::Init,
            port_num: 1,
            qp_access_flags: rdma::Access::LocalWrite | rdma::Access::RemoteAtomic,
            ..Default::default()
        };
        let to_init = Field::State | Field::PkeyIndex | Field::Port | Field::AccessFlags;
        let encoded = encode_attr(Type::Rc, State::Reset, &attr, to_init)?;
        // The device is told only the state and the remote access.
        assert_eq!(encoded.attr_mask, 0x41);
        assert_eq!(encoded.qp_state, 1);
        assert_eq!(encoded.qp_access_flags, 8);
        assert_eq!(
            encode_attr(Type::Ud, State::Reset, &attr, to_init),
            Err(EINVAL)
        );
        assert_eq!(
            encode_attr(Type::Rc, State::Rts, &attr, to_init),
            Err(EINVAL)
        );
        attr.port_num = 2;
        assert_eq!(
            encode_attr(Type::Rc, State::Reset, &attr, to_init),
            Err(EINVAL)
        );
        Ok(())
    }

    #[test]
    fn an_address_keeps_its_fields_or_is_refused() -> Result {
        let mut attr = rdma::AhAttr {
            port_num: 1,
            flow_label: 0xabcde,
            traffic_class: 0x12,
            sl: 3,
            ..Default::default()
        };
        assert_eq!(address::encode(&attr)?.sl_tclass_flowlabel, 0x312a_bcde);
        attr.sl = 16;
        assert_eq!(address::encode(&attr), Err(EINVAL));
        Ok(())
    }
}
