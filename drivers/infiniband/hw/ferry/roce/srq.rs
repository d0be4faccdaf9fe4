// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use super::{
    data::shared::{Shared, SharedQueue, Slots},
    events::{Owner, Watch},
    queue::{Backing, Pages, Ring},
    Roce, //
};
use crate::hw::{
    handle::{Create, Handle},
    hardware::{ObjectId, ParentIds},
};
use ferry_abi::{
    admin::{CqId, DeallocPd, DestroyCq},
    roce::{
        admin::{CreateSrq, DeallocXrcd, DestroySrq, ModifySrq, QuerySrq, SrqNumber, XrcdId},
        queue::RingLayout,
        user::{CreateSrqCmd, CreateSrqResp, RingCmd}, //
    },
};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex}, //
};
use rdma::{
    srq::{Attr, Init},
    Udata, //
};

struct Queue {
    ring: Ring,
    /// While a kernel client's queue is moving: its slots for the new ring.
    next_slots: Option<Slots>,
}

/// The fields are dropped in this order. So the queue's number is given up before the device can
/// hand it out again.
pub(crate) struct Srq<'a> {
    watch: Watch,
    /// The lock is held through a change: the core lets several run at once.
    handle: Handle<'a, DestroySrq, Pin<KBox<Mutex<Queue>>>>,
    kernel: Option<Arc<SharedQueue<Pages>>>,
}

impl Create for CreateSrq {
    type Destroy = DestroySrq;

    fn destroy_command(&self, &srq: &SrqNumber) -> DestroySrq {
        DestroySrq { srqn: srq }
    }

    fn parents(&self) -> ParentIds {
        let pd = ObjectId::of(&DeallocPd { pd: self.pd });
        match self.xrc {
            0 => ObjectId::list([pd]),
            _ => ObjectId::list([
                pd,
                ObjectId::of(&DestroyCq { cq_idx: self.cqn }),
                ObjectId::of(&DeallocXrcd { xrcd: self.xrcd }),
            ]),
        }
    }
}

/// The shape of a receive queue, shared or not, if the device's limits allow it.
pub(super) fn shape_for(roce: &Roce<'_>, requests: u32, buffers: u32) -> Result<RingLayout> {
    let limits = &roce.features.queues;
    let allowed = |shape: &RingLayout| {
        shape.depth <= limits.max_rq_depth
            && (0..=shape.max_recv_sge().min(limits.max_wr_recv_sges.into())).contains(&buffers)
    };
    RingLayout::for_recv_queue(requests, buffers)
        .filter(allowed)
        .ok_or(EINVAL)
}

impl<'a> Srq<'a> {
    pub(super) fn new(
        roce: &Roce<'a>,
        xrc: Option<(XrcdId, CqId)>,
        init: &mut Init<'_, Roce<'a>>,
        udata: Option<&Udata>,
    ) -> Result<Self> {
        let (hardware, shape) = (
            &roce.hardware,
            shape_for(roce, init.attr.max_wr, init.attr.max_sge)?,
        );
        let (backing, cookie, kernel) = match udata {
            _ if init.attr.max_wr == 0 => return Err(EINVAL),
            Some(udata) => match udata.request(size_of::<CreateSrqCmd>())? {
                CreateSrqCmd {
                    memory,
                    cookie,
                    reserved: 0,
                } => (
                    Backing::of_user(udata, memory, shape.queue_size())?,
                    cookie,
                    None,
                ),
                _ => return Err(EOPNOTSUPP),
            },
            // The kernel's requests have no place for an SRQ's number, so nothing there uses XRC.
            None if xrc.is_some() => return Err(EOPNOTSUPP),
            None => {
                let pages = Backing::allocate(hardware, shape.queue_size())?;
                (
                    Backing::Kernel(pages.clone()),
                    0,
                    Some(Shared::queue(pages, shape)?),
                )
            }
        };
        let (pd, (xrcd, cq)) = (init.pd.id()?, xrc.unwrap_or_default());
        let command = |memory| CreateSrq {
            memory,
            layout: shape,
            cookie,
            pd,
            cqn: cq,
            xrcd,
            xrc: xrc.is_some().into(),
            reserved: 0,
        };
        let hold = |backing| {
            let queue = Queue {
                ring: Ring::new(backing, shape),
                next_slots: None,
            };
            KBox::pin_init(new_mutex!(queue), GFP_KERNEL)
        };
        let (handle, number) = backing.lend(hardware, shape.queue_size(), command, hold)?;
        let watch =
            roce.specific
                .events
                .watch(&handle, number.0, Owner::Srq(init.srq_ref.clone()))?;
        let srq = Self {
            watch,
            handle,
            kernel,
        };
        (init.attr.max_wr, init.attr.max_sge, init.srq_num) =
            (shape.depth, shape.max_recv_sge(), number.0);
        udata.map_or(Ok(()), |udata| {
            udata.respond(&CreateSrqResp {
                srqn: number.0,
                reserved: 0,
            })
        })?;
        Ok(srq)
    }

    /// Has a kernel client's queue go on with one ring, the new one if the device has `moved`.
    fn end_move(&self, queue: &mut Queue, moved: bool) {
        if let (Some(kernel), Some(slots)) = (&self.kernel, queue.next_slots.take()) {
            // What is left over is dropped after the lock is released.
            let left_over = kernel.lock().end_move(moved, slots);
            drop(left_over);
        }
    }

    fn settle(&self, queue: &mut Queue) -> Result {
        queue.ring.settle().map(|moved| self.end_move(queue, moved))
    }

    /// A queue never shrinks: it is asked for at least so many receives.
    pub(super) fn modify(
        &self,
        roce: &Roce<'a>,
        requests: Option<u32>,
        limit: Option<u32>,
        udata: Option<&Udata>,
    ) -> Result {
        let (hardware, queue) = (&roce.hardware, &mut *self.handle.memory()?.lock());
        let command = ModifySrq {
            srqn: self.number()?,
            srq_limit: limit.unwrap_or(0),
            set_limit: limit.is_some().into(),
            ..Default::default()
        };
        let settled = self.settle(queue);
        let Some(requests) = requests.filter(|&requests| requests > queue.ring.shape.depth) else {
            return hardware.run(&command);
        };
        settled?;
        let shape = RingLayout {
            depth: shape_for(roce, requests, 0)?.depth,
            ..queue.ring.shape
        };
        let backing = match (&self.kernel, udata) {
            (Some(kernel), _) => {
                let pages = Backing::allocate(hardware, shape.queue_size())?;
                queue.next_slots = Some(Slots::new(shape.depth)?);
                kernel.lock().begin_move(pages.clone(), shape.depth);
                Backing::Kernel(pages)
            }
            (None, Some(udata)) => {
                let request: RingCmd = udata.request(size_of::<RingCmd>())?;
                Backing::of_user(udata, request.memory, shape.queue_size())?
            }
            (None, None) => return Err(EINVAL),
        };
        let result = queue
            .ring
            .move_to(hardware, backing, shape, |memory| ModifySrq {
                memory,
                depth: shape.depth,
                ..command
            });
        // After a late answer, receives go on to both rings.
        if !queue.ring.is_moving() {
            self.end_move(queue, result.is_ok());
        }
        result
    }

    pub(super) fn query(&self) -> Result<Attr> {
        let shape = {
            let queue = &mut *self.handle.memory()?.lock();
            // Until its answer has come, the old size holds.
            let _ = self.settle(queue);
            queue.ring.shape
        };
        let limit = self.handle.hardware.run(&QuerySrq {
            srqn: self.number()?,
        })?;
        Ok(Attr {
            max_wr: shape.depth,
            max_sge: shape.max_recv_sge(),
            srq_limit: limit,
        })
    }

    pub(super) fn number(&self) -> Result<SrqNumber> {
        Ok(self.handle.live()?.srqn)
    }

    pub(super) fn try_destroy(&self) -> Result {
        self.handle.try_destroy_routed(&[&self.watch])
    }

    /// `None` for a process's queue.
    pub(super) fn kernel(&self) -> Option<&Arc<SharedQueue<Pages>>> {
        self.kernel.as_ref()
    }
}
