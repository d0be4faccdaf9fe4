// SPDX-License-Identifier: GPL-2.0

//! Posting to send and receive queues.

use super::*;
use crate::{
    efa::data::{RecvQueue, SendQueue, SendRules},
    kverbs::work::Mode, //
};
use ferry_abi::admin::{caps, AhId, QpType, QueueAttrDesc1};
use kernel::sync::Arc;
use rdma::{
    qp::Cap,
    wr::{self, Data, Op, RegWr, Remote, Sge},
    Access, //
};

const CAPACITY: Cap = Cap {
    max_send_wr: 8,
    max_recv_wr: 2,
    max_send_sge: 2,
    max_recv_sge: 2,
    max_inline_data: 32,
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

struct Ah(AhId);

impl AsRef<AhId> for Ah {
    fn as_ref(&self) -> &AhId {
        &self.0
    }
}

type Request = wr::SendWr<'static, Ah, Region>;
type Sender<'a> = SendQueue<Plain<'a>, &'a Bell>;

fn request(op: Op<'static, Region>, buffers: &'static [Sge]) -> Request {
    let mut request = Request::new(1, op, Data::SgList(buffers));
    request.destination = Some(wr::Destination {
        ah: &Ah(AhId(0x55)),
        remote_qpn: 0x66,
        remote_qkey: 0x99,
    });
    request
}

fn message() -> Request {
    request(Op::Send { imm_data: None }, &[BUFFER])
}

fn registration(key: u32, pages: usize) -> Request {
    let registration = RegWr {
        mr: &Region,
        key,
        access: Access::LocalWrite | Access::RemoteRead,
        iova: 0x5000,
        length: 0x800,
        page_size: 4096,
        npages: pages,
    };
    request(Op::RegMr(registration), &[])
}

fn sender<'a>(ring: Plain<'a>, bell: &'a Bell, kind: QpType, batch: u16) -> Result<Sender<'a>> {
    let limits = QueueAttrDesc1 {
        max_tx_batch: batch,
        ..Default::default()
    };
    let caps = caps::RDMA_READ | caps::RDMA_WRITE;
    let queue = SendQueue::new(
        SendRules::new(kind, &CAPACITY, false, &limits, caps),
        ring,
        bell,
    )?;
    queue.work.lock().set_mode(Mode::Open);
    Ok(queue)
}

fn post(queue: &Sender<'_>, count: usize) -> (Result, bool) {
    queue.post((0..count).map(|_| message()))
}

/// The descriptor that `request` becomes in a new queue.
fn descriptor(kind: QpType, request: Request) -> Result<[u64; 8]> {
    let (ring, bell) = (zeroed(8 * 64)?, Bell::default());
    let queue = sender(&ring, &bell, kind, 0)?;
    queue.post(core::iter::once(request)).0?;
    Ok(core::array::from_fn(|index| ring[index].get()))
}

#[kunit_tests(ferry_post)]
mod suite {
    use super::*;
    use QpType::{Srd, Ud};

    #[test]
    fn send_descriptor() -> Result {
        let words = descriptor(
            Ud,
            request(
                Op::Send {
                    imm_data: Some(0xabcd),
                },
                &[BUFFER; 2],
            ),
        )?;
        assert_eq!(words[..4], [0x0002_0066_1c90_0000, 0x55_0000_abcd, 0x99, 0]);
        assert_eq!(words[4..6], [0x77_0000_0030, 0xa_0000_1000]);
        assert_eq!(words[6..], words[4..6]);
        Ok(())
    }

    #[test]
    fn rdma_descriptors() -> Result {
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
            let words = descriptor(Srd, request(op, &[BUFFER]))?;
            assert_eq!(words[0], 0x0001_0066 << 32 | control << 16);
            assert_eq!(words[4..6], [0x88_0000_0030, 0xb_0000_2000]);
            assert_eq!(words[6..], [0x77_0000_0030, 0xa_0000_1000]);
        }
        Ok(())
    }

    #[test]
    fn memory_descriptors() -> Result {
        let single = descriptor(Srd, registration(0x20_0042, 1))?;
        assert_eq!(single[..4], [0x1c83_0000, 0, 0, 0]);
        assert_eq!(single[4..], [0x0c05_0020_0042, 0x5000, 0x800, 0xf000]);
        let listed = descriptor(Srd, registration(0x20_0042, 2))?;
        assert_eq!(listed[4..], [0x2c05_0020_0042, 0x5000, 0x800, 0xe000]);
        let invalidate = descriptor(
            Srd,
            request(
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
    fn refusals() {
        let changes: [fn(&mut Request); 8] = [
            |request| request.signaled = false,
            |request| request.fence = true,
            |request| request.destination = None,
            |request| request.op = Op::Other,
            |request| request.data = Data::SgList(&[BUFFER; 3]),
            |changed| *changed = request(Op::RdmaRead { remote: REMOTE }, &[BUFFER; 2]),
            |request| *request = registration(0x10_0043, 1),
            |request| *request = registration(0x10_0042, 0),
        ];
        for change in changes {
            let mut request = message();
            change(&mut request);
            assert_eq!(descriptor(Srd, request), Err(EINVAL));
        }
        let read = request(Op::RdmaRead { remote: REMOTE }, &[BUFFER]);
        assert_eq!(descriptor(Ud, read), Err(EINVAL));
    }

    #[test]
    fn one_doorbell_for_each_chain_or_batch() -> Result {
        for (batch, rings) in [(0, 1), (7, 1), (3, 3), (1, 7)] {
            let (ring, bell) = (zeroed(8 * 64)?, Bell::default());
            post(&sender(&ring, &bell, Srd, batch)?, 7).0?;
            assert_eq!(bell.heard(), (rings, 7));
        }
        Ok(())
    }

    #[test]
    fn a_full_queue_announces_what_fitted() -> Result {
        let (ring, bell) = (zeroed(8 * 64)?, Bell::default());
        let queue = sender(&ring, &bell, Srd, 0)?;
        post(&queue, 5).0?;
        assert_eq!(post(&queue, 5).0, Err(ENOMEM));
        assert_eq!(post(&queue, 1).0, Err(ENOMEM));
        assert_eq!(bell.heard(), (2, 8));

        // The second lap has the other phase, and the id that came free.
        assert!(queue.work.lock().slots.complete(6).is_some());
        post(&queue, 1).0?;
        assert_eq!(ring[0].get() as u32, 0x1d80_0006);
        Ok(())
    }

    #[test]
    fn only_an_open_queue_reaches_the_device() -> Result {
        let (ring, bell) = (zeroed(8 * 64)?, Bell::default());
        let queue = sender(&ring, &bell, Srd, 0)?;
        for mode in [Mode::Reset, Mode::Closed] {
            queue.work.lock().set_mode(mode);
            assert_eq!(post(&queue, 1), (Err(EINVAL), false));
        }
        queue.work.lock().set_mode(Mode::Flushing);
        let marker = core::iter::once(request(Op::Other, &[]));
        assert_eq!(queue.post(marker), (Ok(()), true));
        assert!(bell.heard() == (0, 0) && holds(&ring, 0, &[0; 8]));
        Ok(())
    }

    #[test]
    fn receives() -> Result {
        let (ring, bell) = (zeroed(4 * 16)?, Bell::default());
        let queue = RecvQueue::new(&CAPACITY, 4, Arc::new(&ring[..], GFP_KERNEL)?, &bell)?;
        queue.work.lock().set_mode(Mode::Open);
        let post = |lists: &[&[Sge]]| {
            let requests = lists.iter().map(|buffers| wr::RecvWr {
                token: 1,
                sg_list: buffers,
            });
            queue.post(requests).0
        };
        assert_eq!(post(&[&[BUFFER; 3]]), Err(EINVAL));
        assert_eq!(post(&[&[BUFFER; 2], &[], &[]]), Err(ENOMEM));
        assert!(holds(&ring, 0, &[0xa_0000_1000, 0x4000_0077_0030_0000]));
        assert!(holds(&ring, 2, &[0xa_0000_1000, 0x8000_0077_0030_0000]));
        assert!(holds(&ring, 4, &[0, 0xc000_0000_0000_0001]));
        assert_eq!(bell.heard(), (1, 3));
        Ok(())
    }
}
