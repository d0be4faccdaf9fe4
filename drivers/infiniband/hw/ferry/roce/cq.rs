// SPDX-License-Identifier: GPL-2.0

//! The RoCE device's CQs.
//!
//! A process allocates its CQ's ring itself, and the driver pins that ring. For a kernel client the
//! driver allocates the ring. Only a process's CQ can be resized.
//!
//! A `Handle<D, M>` owns an object in the device, the admin command `D` that destroys the object,
//! and the memory `M` that the object uses. `Handle::live` returns that command, which holds the
//! object's number, unless the object may have been destroyed.

use super::{
    data::{
        poll::Poller,
        KernelCq, //
    },
    events::{
        EventRoute,
        Listener, //
    },
    queue::{
        Backing,
        KernelPages,
        ResizableRing, //
    },
    Roce, //
};
use crate::hw::{
    eq::{
        CqListener,
        Subscription, //
    },
    handle::{
        Create,
        Handle, //
    },
    hardware::{
        ObjectId,
        ParentIds, //
    }, //
};
use ferry_abi::{
    admin::{
        CqId,
        DestroyCq,
        DestroyEq, //
    },
    roce::{
        admin::{
            CreateCq,
            ResizeCq, //
        },
        queue::{
            CqeFormat,
            RingLayout, //
        }, //
    }, //
};
use kernel::{
    prelude::*,
    sync::{
        new_mutex,
        Arc,
        Mutex, //
    }, //
};
use rdma::{
    CqInit,
    Udata, //
};

/// A CQ of a process or of a kernel client.
///
/// The order of the fields matters, because they are dropped in that order. The CQ stops listening
/// for events before the device can reuse its number.
pub(crate) struct Cq<'a> {
    /// Delivers completion events.
    subscription: Subscription<'a>,
    /// Delivers the asynchronous event of an overrun.
    event_route: EventRoute,
    /// The ring's lock is held throughout a resize, which the RDMA core does not serialize.
    handle: Handle<'a, DestroyCq, Pin<KBox<Mutex<ResizableRing>>>>,
    /// `None` for a process's CQ.
    kernel: Option<Arc<KernelCq>>,
    cqe_format: CqeFormat,
}

impl Create for CreateCq {
    type Destroy = DestroyCq;

    fn destroy_command(&self, &cq_idx: &CqId) -> DestroyCq {
        DestroyCq { cq_idx }
    }

    /// Lists the objects that must outlive this one, each named by the command that destroys it.
    fn parents(&self) -> ParentIds {
        ObjectId::list([ObjectId::of(&DestroyEq { eqn: self.eqn })])
    }
}

/// Returns the layout of a ring for at least `cqe` entries, if the device's limits allow it.
fn cq_layout(roce: &Roce<'_>, cqe: u32, format: CqeFormat) -> Result<RingLayout> {
    let layout = RingLayout::for_cq(cqe, format).ok_or(EINVAL)?;
    if layout.depth > roce.features.queues.max_cq_depth {
        return Err(EINVAL);
    }
    Ok(layout)
}

impl<'a> Cq<'a> {
    /// Creates a CQ for a process or, without `udata`, for a kernel client.
    pub(super) fn new(roce: &Roce<'a>, init: &mut CqInit, udata: Option<&Udata>) -> Result<Self> {
        let hardware = &roce.hardware;
        let cqe_format = CqeFormat::new(init.timestamp_completion);
        let layout = cq_layout(roce, init.cqe, cqe_format)?;
        let eq = roce.event_queue(init)?;

        let mut kernel = None;
        let backing = match udata {
            Some(udata) => Backing::pin_requested_ring(udata, layout)?,
            None => {
                let pages = KernelPages::new(hardware, layout.queue_size())?;
                let poller = Poller::new(pages.clone(), layout);
                kernel = Some(KernelCq::new(poller, init.notifier.clone())?);
                Backing::Kernel(pages)
            }
        };
        let flags = if init.timestamp_completion {
            CreateCq::TIMESTAMPS
        } else {
            0
        };
        // The first closure builds the command from the ring's pages. The second wraps the ring's
        // memory, its *backing*, for the handle to own.
        let (handle, cqn) = backing.create_object(
            hardware,
            layout.queue_size(),
            |memory| CreateCq {
                memory,
                depth: layout.depth,
                eqn: eq.id(),
                flags,
            },
            |backing| KBox::pin_init(new_mutex!(ResizableRing::new(backing, layout)), GFP_KERNEL),
        )?;
        init.cqe = layout.depth;

        let completion_listener: Arc<dyn CqListener> = match &kernel {
            Some(kernel) => kernel.clone(),
            None => init.notifier.clone(),
        };
        let subscription = eq.subscribe(&handle, completion_listener)?;
        let listener = Listener::Cq(init.notifier.clone());
        let event_route = roce
            .specific
            .events
            .route(&handle, cqn.0.into(), listener)?;
        Ok(Self {
            subscription,
            event_route,
            handle,
            kernel,
            cqe_format,
        })
    }

    /// Moves a process's CQ to a new ring of at least `cqe` entries, and returns the new depth.
    pub(super) fn resize(&self, roce: &Roce<'a>, cqe: u32, udata: &Udata) -> Result<u32> {
        let cqn = self.id()?;
        let layout = cq_layout(roce, cqe, self.cqe_format)?;
        let backing = Backing::pin_requested_ring(udata, layout)?;
        let mut ring = self.handle.memory()?.lock();
        // An earlier resize whose command has timed out must have completed before another starts.
        ring.finish_late_resize()?;
        ring.resize(&roce.hardware, backing, layout, |memory| ResizeCq {
            memory,
            depth: layout.depth,
            cqn,
            reserved: 0,
        })?;
        Ok(layout.depth)
    }

    /// Returns the CQ's number in the device. This fails if the CQ may have been destroyed, as
    /// after a destroy command that has timed out.
    pub(super) fn id(&self) -> Result<CqId> {
        Ok(self.handle.live()?.cq_idx)
    }

    /// Returns what a kernel client polls, and `None` for a process's CQ.
    pub(super) fn kernel(&self) -> Option<&Arc<KernelCq>> {
        self.kernel.as_ref()
    }

    /// Destroys the CQ in the device. If the device refuses, the CQ goes on getting its events.
    pub(super) fn try_destroy(&self) -> Result {
        self.handle
            .try_destroy_routed(&[&self.subscription, &self.event_route])
    }
}
