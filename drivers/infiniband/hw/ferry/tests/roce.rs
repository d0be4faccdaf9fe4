// SPDX-License-Identifier: GPL-2.0

//! Tests the RoCE device's data path for kernel clients, and the encoding of its attributes.
//!
//! A WR has a *token*, which stands for its `wr_id` and comes back in its work completion. A CQE
//! names its queue by a *cookie*, and its WR by a *tag*. On a QP's queue the tag is the WQE's
//! *count*, its sequence number from 0 on. On an SRQ it is the WR's index in a table, which a new
//! SRQ gives out from 0 on.
//!
//! The tests call `send_wr(token, op, signaled)`, `receives(tokens)`, `complete(cookie, tag)` and
//! `polls_exactly(&[(token, status)])`. `has_words(memory, index, words)` compares the 64-bit words
//! from `index` on. Tokens, addresses, keys, operands and random seeds are arbitrary.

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
const QP_DEPTH: u32 = 4;
const SRQ_DEPTH: u32 = 2;
/// The most SGEs in a WR of the QP's queue or of the SRQ.
const MAX_SGE: u32 = 1;
const QP_COOKIE: u32 = 1;
const SRQ_COOKIE: u32 = 2;
/// An arbitrary cookie that no attached queue has.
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

/// A CQ with a QP's queue of 4 WRs and an SRQ of 2 WRs attached. The QP's queue serves as a send
/// queue or as a receive queue, as each test needs. The test plays the device.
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
        let max_inline_data = 0;
        let sq_layout =
            RingLayout::for_send_queue(QP_DEPTH, MAX_SGE, max_inline_data).ok_or(EINVAL)?;
        let srq_layout = RingLayout::for_recv_queue(SRQ_DEPTH, MAX_SGE).ok_or(EINVAL)?;
        let cq = allocate_queue(cq_layout)?;
        let work_queue_memory = allocate_queue(sq_layout)?;
        // The queue starts at offset 0 of its memory.
        let work_queue = WorkQueue::new_shared(work_queue_memory.clone(), 0, sq_layout)?;
        let srq = KernelSrq::new_shared(allocate_queue(srq_layout)?, srq_layout)?;
        let mut poller = Poller::new(cq.clone(), cq_layout);
        // A poller gives out cookies from 1 on, so the queues get `QP_COOKIE` and `SRQ_COOKIE`.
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

    /// Posts a send for each entry of `signaled`. Their tokens count from 0. Returns the post's
    /// result, and whether a doorbell or a flush has to follow.
    fn send(&self, signaled: &[bool]) -> (Result, AfterPost) {
        let wrs = (0..)
            .zip(signaled)
            .map(|(token, &signaled)| send_wr(token, Op::Send { imm_data: None }, signaled));
        self.work_queue.lock().post_send(&RC, wrs)
    }

    /// Appends `cqe` to the CQ, as the device would.
    fn write(&mut self, cqe: Cqe) -> Result {
        produce(&self.cq.0[RING..], CQ_DEPTH, self.cqes_written, cqe)?;
        self.cqes_written += 1;
        Ok(())
    }

    /// Writes a successful CQE for the WR `tag` of the queue `cookie`.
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
        // a word that is not used here, and the SGE. From its low end, the first word has a byte
        // for the opcode, a byte of flags, 16 bits for the number of SGEs, and the immediate data
        // or the key to invalidate. The opcodes are 1 for a write, 3 for a compare-and-swap and 0
        // for a send. The flags 0x13 are signaled, fence and immediate data, and 0x21 are signaled
        // and invalidate.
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
        // The header shows the device three WQEs.
        assert!(has_words(memory, 0, &[3]));
        Ok(())
    }

    #[test]
    fn inline_buffers_are_concatenated() -> Result {
        let max_wr = 1;
        let max_sge = 0;
        let max_inline_data = 16;
        let layout = RingLayout::for_send_queue(max_wr, max_sge, max_inline_data).ok_or(EINVAL)?;
        let memory = allocate_queue(layout)?;
        let wqes = WorkRing::new(0, layout);
        // The buffers have 15 bytes together, and their boundaries are not those of words.
        let buffers: [&[u8]; 3] = [b"abc", b"defghijklm", b"no"];
        assert_eq!(
            wqes.write_inline_data(&*memory, buffers.into_iter()),
            Some(15)
        );
        // The data follows the WQE's fixed part of 6 words.
        assert!(has_words(
            &memory.0,
            RING + 6,
            &[*b"abcdefgh", *b"ijklmno\0"].map(u64::from_le_bytes)
        ));
        // Two buffers of 9 bytes do not fit.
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
        // UC has no RDMA read, the queue takes only one SGE, and `Op::Other` is an opcode that the
        // driver does not know.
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
        // Four of the five sends fit and are published, with no doorbell for a device that polls.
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
        // The second of these CQEs repeats the first, and must be ignored.
        fixture.complete(QP_COOKIE, 2)?;
        fixture.complete(QP_COOKIE, 2)?;
        assert!(fixture.polls_exactly(&[(2, Success)]));
        // Only the last WR is still outstanding, so three more fit.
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
        // The device has carried out the first two WRs, but has written no CQE.
        fixture.work_queue_memory.0[SUCCEEDED].set(2);
        // There is nothing to poll yet, and the device reset must notify the armed CQ's client.
        assert!(!fixture.poller.arm(CqNotify::NextComp)?);
        assert!(fixture.poller.handle_reset());
        // `ib_drain_sq` posts such a WR, which the device could not carry out. A flushing queue
        // must accept it.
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
        // Using up 6 of the CQ's 8 entries makes the later CQEs wrap around the end of the ring.
        for _ in 0..6 {
            fixture.complete(UNKNOWN_COOKIE, 0)?;
        }
        assert!(fixture.polls_exactly(&[]));
        fixture.send(&[SIGNALED, SIGNALED]).0?;
        // Two receives fill the SRQ, and the third is refused.
        assert_eq!(fixture.srq.lock().post(receives(10..13)), Err(ENOMEM));
        fixture.complete(QP_COOKIE, 0)?;
        fixture.complete(SRQ_COOKIE, 1)?;
        fixture.complete(QP_COOKIE, 1)?;
        fixture.complete(SRQ_COOKIE, 0)?;
        fixture.poller.detach(SRQ_COOKIE);
        // The CQ counts 8 CQEs as polled: the first 6, and the SRQ's 2 that have been removed.
        assert!(has_words(&fixture.cq.0, 0, &[8]));
        assert!(fixture.polls_exactly(&[(0, Success), (1, Success)]));
        // Removing the SRQ's CQEs has freed their WRs.
        assert_eq!(fixture.srq.lock().post(receives(0..2)), Ok(()));
        Ok(())
    }

    #[test]
    fn an_srq_grows_while_wrs_are_posted() -> Result {
        let mut fixture = Fixture::new()?;
        let new_depth: u32 = 4;
        let larger = allocate_queue(RingLayout::for_recv_queue(new_depth, MAX_SGE).ok_or(EINVAL)?)?;
        // This is the storage for the larger table of outstanding WRs.
        let slots = new_tag_slots(new_depth)?;
        fixture.srq.lock().post(receives(10..11))?;
        fixture.srq.lock().begin_resize(larger.clone(), new_depth);
        fixture.srq.lock().post(receives(11..12))?;
        let unused = fixture.srq.lock().end_resize(RingInUse::New, slots);
        drop(unused);
        // The SRQ holds 4 WRs after the resize, so the tokens 12 and 13 fit, and 14 does not.
        assert_eq!(fixture.srq.lock().post(receives(12..15)), Err(ENOMEM));
        // The new ring has all four WQEs, of 4 words each: the number of SGEs above the tag, a
        // reserved word, and the SGE.
        assert!((0..4).all(|tag| has_words(
            &larger.0,
            RING + 4 * tag,
            &[(1 << 32) | tag as u64, 0, 0x77_0000_0030]
        )));
        fixture.complete(SRQ_COOKIE, 3)?;
        fixture.complete(SRQ_COOKIE, 0)?;
        // The new ring's header shows the device four WQEs. The tags 0 to 3 are the tokens 10 to
        // 13.
        assert!(has_words(&larger.0, 0, &[4]));
        assert!(fixture.polls_exactly(&[(13, Success), (10, Success)]));
        Ok(())
    }

    #[test]
    fn random_cqes_complete_each_wr_at_most_once() -> Result {
        let mut random = Random(5);
        // The number of rounds is arbitrary. Each fills a new CQ with 8 random CQEs.
        for _ in 0..200 {
            let mut fixture = Fixture::new()?;
            // The tokens 0 to 3 are the QP's WRs, and 4 and 5 are the SRQ's.
            let mut times_completed = [0; 6];
            fixture.work_queue.lock().post_recv(receives(0..4)).0?;
            fixture.srq.lock().post(receives(4..6))?;
            for _ in 0..8 {
                // The cookies and the tags are small, so that many of them name a WR.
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
            // The flush completes the QP's remaining WRs, but not the SRQ's.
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
        // The device is told only the state (mask bit 0x1, and 1 for INIT) and the remote access
        // (mask bit 0x40, and 8 for atomic operations).
        assert_eq!(encoded.attr_mask, 0x41);
        assert_eq!(encoded.qp_state, 1);
        assert_eq!(encoded.qp_access_flags, 8);
        // A UD QP takes no access flags, and no QP can go from RTS to INIT.
        assert_eq!(
            encode_attr(Type::Ud, State::Reset, &attr, to_init),
            Err(EINVAL)
        );
        assert_eq!(
            encode_attr(Type::Rc, State::Rts, &attr, to_init),
            Err(EINVAL)
        );
        // The device has only port 1.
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
        // From the top, the word has the service level, the traffic class and the flow label.
        assert_eq!(address::encode(&attr)?.sl_tclass_flowlabel, 0x312a_bcde);
        // A service level has only 4 bits.
        attr.sl = 16;
        assert_eq!(address::encode(&attr), Err(EINVAL));
        Ok(())
    }
}
