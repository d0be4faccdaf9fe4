// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use super::{
    data::{poll::Poller, KernelCq},
    events::{Owner, Watch},
    queue::{Backing, Ring},
    Roce, //
};
use crate::hw::{
    eq::{CqListener, Subscription},
    handle::{Create, Handle},
    hardware::{ObjectId, ParentIds},
};
use ferry_abi::{
    admin::{CqId, DestroyCq, DestroyEq},
    roce::{
        admin::{CreateCq, ResizeCq},
        queue::{CqeFormat, RingLayout},
        user::RingCmd, //
    },
};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex}, //
};
use rdma::{CqInit, Udata};

/// The fields are dropped in this order. So the queue's number is given up before the device can
/// hand it out again.
pub(crate) struct Cq<'a> {
    subscription: Subscription<'a>,
    watch: Watch,
    /// The lock is held through a resize: the core lets several run at once.
    handle: Handle<'a, DestroyCq, Pin<KBox<Mutex<Ring>>>>,
    kernel: Option<Arc<KernelCq>>,
    timestamps: bool,
}

impl Create for CreateCq {
    type Destroy = DestroyCq;

    fn destroy_command(&self, &cq: &CqId) -> DestroyCq {
        DestroyCq { cq_idx: cq }
    }

    fn parents(&self) -> ParentIds {
        ObjectId::list([ObjectId::of(&DestroyEq { eqn: self.eqn })])
    }
}

fn shape_for(roce: &Roce<'_>, entries: u32, timestamps: bool) -> Result<RingLayout> {
    RingLayout::for_cq(entries, CqeFormat::new(timestamps))
        .filter(|shape| shape.depth <= roce.features.queues.max_cq_depth)
        .ok_or(EINVAL)
}

fn pin_ring(udata: &Udata, shape: RingLayout) -> Result<Backing> {
    let request: RingCmd = udata.request(size_of::<RingCmd>())?;
    Backing::of_user(udata, request.memory, shape.queue_size())
}

impl<'a> Cq<'a> {
    pub(super) fn new(roce: &Roce<'a>, init: &mut CqInit, udata: Option<&Udata>) -> Result<Self> {
        let (hardware, shape, eq) = (
            &roce.hardware,
            shape_for(roce, init.cqe, init.timestamp_completion)?,
            roce.event_queue(init)?,
        );
        let (backing, kernel) = match udata {
            Some(udata) => (pin_ring(udata, shape)?, None),
            None => {
                let pages = Backing::allocate(hardware, shape.queue_size())?;
                (
                    Backing::Kernel(pages.clone()),
                    Some(KernelCq::new(
                        Poller::new(pages, shape),
                        init.notifier.clone(),
                    )?),
                )
            }
        };
        let command = |memory| CreateCq {
            memory,
            depth: shape.depth,
            eqn: eq.id(),
            flags: if init.timestamp_completion {
                CreateCq::TIMESTAMPS
            } else {
                0
            },
        };
        let hold = |backing| KBox::pin_init(new_mutex!(Ring::new(backing, shape)), GFP_KERNEL);
        let (handle, cq) = backing.lend(hardware, shape.queue_size(), command, hold)?;
        let listener: Arc<dyn CqListener> = match &kernel {
            Some(kernel) => kernel.clone(),
            None => init.notifier.clone(),
        };
        init.cqe = shape.depth;
        Ok(Self {
            subscription: eq.subscribe(&handle, listener)?,
            watch: roce.specific.events.watch(
                &handle,
                cq.0.into(),
                Owner::Cq(init.notifier.clone()),
            )?,
            handle,
            kernel,
            timestamps: init.timestamp_completion,
        })
    }

    pub(super) fn resize(&self, roce: &Roce<'a>, entries: u32, udata: &Udata) -> Result<u32> {
        let (cq, shape) = (self.id()?, shape_for(roce, entries, self.timestamps)?);
        let (backing, mut ring) = (pin_ring(udata, shape)?, self.handle.memory()?.lock());
        ring.settle()?;
        ring.move_to(&roce.hardware, backing, shape, |memory| ResizeCq {
            memory,
            depth: shape.depth,
            cqn: cq,
            reserved: 0,
        })?;
        Ok(shape.depth)
    }

    pub(super) fn id(&self) -> Result<CqId> {
        Ok(self.handle.live()?.cq_idx)
    }

    pub(super) fn try_destroy(&self) -> Result {
        self.handle
            .try_destroy_routed(&[&self.subscription, &self.watch])
    }

    /// `None` for a process's queue.
    pub(super) fn kernel(&self) -> Option<&Arc<KernelCq>> {
        self.kernel.as_ref()
    }
}
