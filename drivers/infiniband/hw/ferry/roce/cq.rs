// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use super::{
    data::{poll::Poller, KernelCq},
    events::{Events, Owner, Watch},
    queue::Backing,
    Roce, //
};
use crate::{
    events::{EventQueue, Listener, Subscription},
    handle::Handle, //
};
use ferry_abi::{
    admin::{CqId, DestroyCq},
    roce::{
        admin::{CreateCq, ResizeCq},
        queue::Shape,
        user::RingRequest, //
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
    _subscription: Subscription<'a>,
    _watch: Watch,
    /// The lock is held through a resize: the core lets several run at once.
    handle: Handle<'a, DestroyCq, Pin<KBox<Mutex<Backing>>>>,
    kernel: Option<Arc<KernelCq>>,
}

fn shape_for(roce: &Roce<'_>, entries: u32) -> Result<Shape> {
    Shape::for_completions(entries)
        .filter(|shape| shape.depth <= roce.features.queues.max_cq_depth)
        .ok_or(EINVAL)
}

fn pin_ring(udata: &Udata, shape: Shape) -> Result<Backing> {
    let request: RingRequest = udata.request(size_of::<RingRequest>())?;
    Backing::of_user(udata, request.memory, shape.bytes())
}

impl<'a> Cq<'a> {
    pub(super) fn new(roce: &Roce<'a>, init: &mut CqInit, udata: Option<&Udata>) -> Result<Self> {
        let (hardware, shape, eq) = (
            &roce.hardware,
            shape_for(roce, init.entries)?,
            roce.event_queue(init)?,
        );
        let (backing, kernel) = match udata {
            Some(udata) => (pin_ring(udata, shape)?, None),
            None => {
                let pages = Backing::allocate(hardware, shape.bytes())?;
                (
                    Backing::Kernel(pages.clone()),
                    Some(KernelCq::new(
                        Poller::new(pages, shape),
                        init.notifier.clone(),
                    )?),
                )
            }
        };
        let (handle, cq) = backing.lend(hardware, shape.bytes(), |backing, named| {
            let command = CreateCq {
                memory: named.memory,
                depth: shape.depth,
                eq: eq.id(),
                reserved: 0,
            };
            let backing = KBox::pin_init(new_mutex!(backing), GFP_KERNEL)?;
            Handle::create(hardware, &command, named.flags, backing, |&cq| DestroyCq {
                cq,
            })
        })?;
        let listener: Arc<dyn Listener> = match &kernel {
            Some(kernel) => kernel.clone(),
            None => init.notifier.clone(),
        };
        init.entries = shape.depth;
        Ok(Self {
            _subscription: EventQueue::subscribe(eq, cq, listener)?,
            _watch: Events::watch(
                &roce.own.events,
                hardware,
                cq.0.into(),
                Owner::Cq(init.notifier.clone()),
            )?,
            handle,
            kernel,
        })
    }

    pub(super) fn resize(&self, roce: &Roce<'a>, entries: u32, udata: &Udata) -> Result<u32> {
        let (hardware, shape) = (&roce.hardware, shape_for(roce, entries)?);
        pin_ring(udata, shape)?.replace(
            &mut self.handle.memory()?.lock(),
            hardware,
            shape.bytes(),
            |named| {
                let command = ResizeCq {
                    memory: named.memory,
                    depth: shape.depth,
                    cq: self.id(),
                    reserved: 0,
                };
                hardware.run_with(&command, named.flags)
            },
        )?;
        Ok(shape.depth)
    }

    pub(super) fn id(&self) -> CqId {
        self.handle.destroy.cq
    }

    /// `None` for a process's queue.
    pub(super) fn kernel(&self) -> Option<&Arc<KernelCq>> {
        self.kernel.as_ref()
    }
}
