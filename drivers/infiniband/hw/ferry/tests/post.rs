// SPDX-License-Identifier: GPL-2.0

//! Tests posting a kernel client's WRs to an EFA: the WQEs' layout, and the doorbells.
//!
//! The tests compare 64-bit words. From its low end, a send WQE's first word has four 16-bit
//! fields: the `req_id` that the CQE repeats, the control bits, the destination QP and the number
//! of SGEs. The control bits of a signaled WQE are 0x1c80 plus the operation: 0 for a send, 1 for a
//! read, 2 for a write, 3 for a fast registration and 4 for an invalidation. An SGE is two words:
//! the key above the length, and then the address.
//!
//! All addresses, keys and other values in the WRs are arbitrary. `post(sq, count)` posts `count`
//! sends, and in `send_queue(ring, doorbell, qp_type, max_tx_batch)`, `max_tx_batch` is the most
//! WQEs for one doorbell, or 0 for no limit. `has_words(memory, index, words)` compares the words
//! from `index` on.

use super::*;
use crate::{
    efa::data::{
        work::PostOutcome,
        RecvQueue,
        SendConfig,
        SendQueue, //
    },
    kverbs::work::QueueMode, //
};
use ferry_abi::admin::{
    caps,
    AhId,
    QpType,
    QueueAttrDesc1, //
};
use kernel::sync::Arc;
use rdma::{
    qp::{
        Cap,
        SigType, //
    },
    wr::{
        self,
        Data,
        Op,
        RegWr,
        Remote,
        Sge, //
    },
    Access, //
};

const CAP: Cap = Cap {
    max_send_wr: 8,
    max_recv_wr: 2,
    max_send_sge: 2,
    max_recv_sge: 2,
    max_inline_data: 32,
};
/// The size in bytes of the send queue's ring, whose WQEs have 64 bytes each.
const SQ_SIZE: usize = CAP.max_send_wr as usize * 64;
const SGE: Sge = Sge {
    addr: 0xa_0000_1000,
    length: 0x30,
    lkey: 0x77,
};
const REMOTE: Remote = Remote {
    remote_addr: 0xb_0000_2000,
    rkey: 0x88,
};

/// Stands in for an AH, of which a WQE needs only the number.
struct Ah(AhId);

impl AsRef<AhId> for Ah {
    fn as_ref(&self) -> &AhId {
        &self.0
    }
}

type TestWr = wr::SendWr<'static, Ah, TestMr>;
type TestSendQueue<'a> = SendQueue<TestMemory<'a>, &'a TestDoorbell>;

/// Returns a signaled WR whose destination has the AH 0x55, the QP 0x66 and the Q_Key 0x99.
fn send_wr(op: Op<'static, TestMr>, sg_list: &'static [Sge]) -> TestWr {
    // The token stands for the `wr_id`, which no test here looks at.
    let token = 1;
    let mut wr = TestWr::new(token, op, Data::SgList(sg_list));
    wr.destination = Some(wr::Destination {
        ah: &Ah(AhId(0x55)),
        remote_qpn: 0x66,
        remote_qkey: 0x99,
    });
    wr
}

fn plain_send() -> TestWr {
    send_wr(Op::Send { imm_data: None }, &[SGE])
}

/// Returns an `IB_WR_REG_MR` that gives `npages` pages and `key` to [`TestMr`]. That MR's own key
/// is 0x10_0042, its first page is at 0xf000, and its page list is at 0xe000.
fn reg_mr_wr(key: u32, npages: usize) -> TestWr {
    let reg_mr_wr = RegWr {
        mr: &TestMr,
        key,
        access: Access::LocalWrite | Access::RemoteRead,
        iova: 0x5000,
        length: 0x800,
        page_size: 4096,
        npages,
    };
    send_wr(Op::RegMr(reg_mr_wr), &[])
}

/// Returns a send queue that is ready for WRs. A `max_tx_batch` of 0 means no limit.
fn send_queue<'a>(
    ring: TestMemory<'a>,
    doorbell: &'a TestDoorbell,
    qp_type: QpType,
    max_tx_batch: u16,
) -> Result<TestSendQueue<'a>> {
    let limits = QueueAttrDesc1 {
        max_tx_batch,
        ..Default::default()
    };
    let caps = caps::RDMA_READ | caps::RDMA_WRITE;
    let sq = SendQueue::new(
        SendConfig::new(qp_type, &CAP, SigType::ReqWr, &limits, caps),
        ring,
        doorbell,
    )?;
    sq.queue.lock().set_mode(QueueMode::Ready);
    Ok(sq)
}

/// Posts a list of `count` sends.
fn post(sq: &TestSendQueue<'_>, count: usize) -> PostOutcome {
    sq.post((0..count).map(|_| plain_send()))
}

/// Returns the words of the WQE that `wr` becomes in a new send queue.
fn wqe_for(qp_type: QpType, wr: TestWr) -> Result<[u64; 8]> {
    let ring = zeroed(SQ_SIZE)?;
    let doorbell = TestDoorbell::default();
    let sq = send_queue(&ring, &doorbell, qp_type, 0)?;
    sq.post(core::iter::once(wr)).result?;
    Ok(core::array::from_fn(|index| ring[index].get()))
}

#[kunit_tests(ferry_post)]
mod suite {
    use super::*;
    use QpType::{
        Srd,
        Ud, //
    };

    #[test]
    fn a_send_wqe_has_the_specified_layout() -> Result {
        let words = wqe_for(
            Ud,
            send_wr(
                Op::Send {
                    imm_data: Some(0xabcd),
                },
                &[SGE; 2],
            ),
        )?;
        // The header has two SGEs, the destination, the immediate data (with the control bit 0x10)
        // and the Q_Key. The immediate data shares word 1 with the AH.
        assert_eq!(words[..4], [0x0002_0066_1c90_0000, 0x55_0000_abcd, 0x99, 0]);
        assert_eq!(words[4..6], [0x77_0000_0030, 0xa_0000_1000]);
        assert_eq!(words[6..], words[4..6]);
        Ok(())
    }

    #[test]
    fn rdma_wqes_have_the_specified_layout() -> Result {
        for (op, control) in [
            (Op::RdmaRead { remote: REMOTE }, 0x1c81),
            (
                Op::RdmaWrite {
                    remote: REMOTE,
                    imm_data: None,
                },
                0x1c82,
            ),
        ] {
            let words = wqe_for(Srd, send_wr(op, &[SGE]))?;
            // There is one SGE, and the destination is QP 0x66.
            assert_eq!(words[0], (0x0001_0066 << 32) | (control << 16));
            // The remote buffer comes before the local one.
            assert_eq!(words[4..6], [0x88_0000_0030, 0xb_0000_2000]);
            assert_eq!(words[6..], [0x77_0000_0030, 0xa_0000_1000]);
        }
        Ok(())
    }

    #[test]
    fn reg_mr_and_local_inv_wqes_have_the_specified_layout() -> Result {
        // The key differs from the MR's only in its generation, bits 23:20. Above the key, word 4
        // has the access bits (0x05) and the page shift (0x0c).
        let single = wqe_for(Srd, reg_mr_wr(0x20_0042, 1))?;
        assert_eq!(single[..4], [0x1c83_0000, 0, 0, 0]);
        assert_eq!(single[4..], [0x0c05_0020_0042, 0x5000, 0x800, 0xf000]);
        // With more than one page, the WQE has the flag `DIRECT_PBL` (0x20, beside the page shift)
        // and the address of the page list.
        let listed = wqe_for(Srd, reg_mr_wr(0x20_0042, 2))?;
        assert_eq!(listed[4..], [0x2c05_0020_0042, 0x5000, 0x800, 0xe000]);
        let invalidate = wqe_for(
            Srd,
            send_wr(
                Op::LocalInv {
                    invalidate_rkey: 0x42,
                },
                &[],
            ),
        )?;
        assert_eq!(invalidate, [0x1c84_0000, 0, 0, 0, 0x42, 0, 0, 0]);
        Ok(())
    }

    #[test]
    fn invalid_send_wrs_are_refused() {
        let changes: [fn(&mut TestWr); 8] = [
            |wr| wr.signaled = false,
            |wr| wr.fence = true,
            |wr| wr.destination = None,
            |wr| wr.op = Op::Other,
            |wr| wr.data = Data::SgList(&[SGE; 3]),
            |wr| *wr = send_wr(Op::RdmaRead { remote: REMOTE }, &[SGE; 2]),
            // The key differs from the MR's lkey outside the generation bits, and so names another
            // MR.
            |wr| *wr = reg_mr_wr(0x10_0043, 1),
            // There are no pages to register.
            |wr| *wr = reg_mr_wr(0x10_0042, 0),
        ];
        for change in changes {
            let mut wr = plain_send();
            change(&mut wr);
            assert_eq!(wqe_for(Srd, wr), Err(EINVAL));
        }
        // Only SRD has RDMA reads.
        let read = send_wr(Op::RdmaRead { remote: REMOTE }, &[SGE]);
        assert_eq!(wqe_for(Ud, read), Err(EINVAL));
    }

    #[test]
    fn one_doorbell_for_each_chain_or_batch() -> Result {
        // Each case posts one list of 7 sends. The doorbell's value is the number of WQEs so far.
        for (max_tx_batch, doorbell_writes) in [(0, 1), (7, 1), (3, 3), (1, 7)] {
            let ring = zeroed(SQ_SIZE)?;
            let doorbell = TestDoorbell::default();
            post(&send_queue(&ring, &doorbell, Srd, max_tx_batch)?, 7).result?;
            assert_eq!(doorbell.writes.get(), doorbell_writes);
            assert_eq!(doorbell.value.get(), 7);
        }
        Ok(())
    }

    #[test]
    fn a_full_queue_rings_for_the_wrs_that_fitted() -> Result {
        let ring = zeroed(SQ_SIZE)?;
        let doorbell = TestDoorbell::default();
        let sq = send_queue(&ring, &doorbell, Srd, 0)?;
        // The queue holds 8 WRs, so only 3 of the second list of 5 fit.
        post(&sq, 5).result?;
        assert_eq!(post(&sq, 5).result, Err(ENOMEM));
        assert_eq!(post(&sq, 1).result, Err(ENOMEM));
        assert_eq!(doorbell.writes.get(), 2);
        assert_eq!(doorbell.value.get(), 8);

        // The second pass through the ring has the other phase (the control bit 0x100), and reuses
        // the freed `req_id`, here an arbitrary 6.
        assert!(sq.queue.lock().complete(6).is_some());
        post(&sq, 1).result?;
        assert_eq!(ring[0].get() as u32, 0x1d80_0006);
        Ok(())
    }

    #[test]
    fn only_a_ready_queue_reaches_the_device() -> Result {
        let ring = zeroed(SQ_SIZE)?;
        let doorbell = TestDoorbell::default();
        let sq = send_queue(&ring, &doorbell, Srd, 0)?;
        for mode in [QueueMode::Reset, QueueMode::NotReady] {
            sq.queue.lock().set_mode(mode);
            assert_eq!(
                post(&sq, 1),
                PostOutcome {
                    result: Err(EINVAL),
                    needs_flush: false
                }
            );
        }
        sq.queue.lock().set_mode(QueueMode::Flushing);
        // `ib_drain_sq` posts a WR that the device could not carry out. A flushing queue must
        // accept it, and write neither a WQE nor the doorbell.
        let drain_wr = core::iter::once(send_wr(Op::Other, &[]));
        assert_eq!(
            sq.post(drain_wr),
            PostOutcome {
                result: Ok(()),
                needs_flush: true
            }
        );
        assert!(doorbell.writes.get() == 0);
        assert!(doorbell.value.get() == 0);
        assert!(has_words(&ring, 0, &[0; 8]));
        Ok(())
    }

    #[test]
    fn a_receive_takes_one_entry_for_each_sge() -> Result {
        // Each entry of the ring has 16 bytes.
        let depth: u32 = 4;
        let ring = zeroed(depth as usize * 16)?;
        let doorbell = TestDoorbell::default();
        let rq = RecvQueue::new(&CAP, depth, Arc::new(&ring[..], GFP_KERNEL)?, &doorbell)?;
        rq.queue.lock().set_mode(QueueMode::Ready);
        let post = |lists: &[&[Sge]]| {
            let wrs = lists.iter().map(|sg_list| wr::RecvWr { token: 1, sg_list });
            rq.post(wrs).result
        };
        // The queue takes 2 WRs of up to 2 SGEs each.
        assert_eq!(post(&[&[SGE; 3]]), Err(EINVAL));
        assert_eq!(post(&[&[SGE; 2], &[], &[]]), Err(ENOMEM));
        // An entry is the address, and then a word with the `req_id`, the length and the `lkey`.
        // That word's two top bits mark a WR's last and first entries. The WR without SGEs has
        // `req_id` 1.
        assert!(has_words(&ring, 0, &[0xa_0000_1000, 0x4000_0077_0030_0000]));
        assert!(has_words(&ring, 2, &[0xa_0000_1000, 0x8000_0077_0030_0000]));
        assert!(has_words(&ring, 4, &[0, 0xc000_0000_0000_0001]));
        assert_eq!(doorbell.writes.get(), 1);
        // The doorbell counts the ring's entries: two for the first WR, and one for the second.
        assert_eq!(doorbell.value.get(), 3);
        Ok(())
    }
}
