// SPDX-License-Identifier: GPL-2.0

//! The RoCE device's SRQs, with and without XRC.
//!
//! An SRQ can grow while it is in use. Its owner copies the WQEs to a larger ring, and posts to
//! both rings until the device has moved to the new one. The driver does the copying and posting
//! for a kernel client, and the provider for a process. A *late resize* is one whose admin command
//! has timed out, and may yet be carried out.
//!
//! A `Handle<D, M>` owns an object in the device, the admin command `D` that destroys the object,
//! and the memory `M` that the object uses. `Handle::live` returns that command, which holds the
//! object's number, unless the object may have been destroyed.

use super::{
    data::srq::{
        new_tag_slots,
        KernelSrq,
        SharedSrq,
        TagSlots, //
    },
    events::{
        EventRoute,
        Listener, //
    },
    queue::{
        Backing,
        KernelPages,
        ResizableRing,
        RingInUse, //
    },
    Roce, //
};
use crate::hw::{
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
        DeallocPd,
        DestroyCq, //
    },
    roce::{
        admin::{
            CreateSrq,
            DeallocXrcd,
            DestroySrq,
            ModifySrq,
            QuerySrq,
            SrqNumber,
            XrcdId, //
        },
        queue::RingLayout,
        user::{
            CreateSrqCmd,
            CreateSrqResp, //
        }, //
    }, //
};
use kernel::{
    prelude::*,
    sync::{
        new_mutex,
        Mutex, //
    }, //
};
use rdma::{
    srq::{
        Attr,
        Init, //
    },
    Udata, //
};

/// The objects that only an XRC SRQ has.
#[derive(Clone, Copy, Default)]
pub(super) struct XrcParams {
    pub(super) xrcd: XrcdId,
    /// The CQ on which the SRQ's WRs complete.
    pub(super) cqn: CqId,
}

/// The memory of an SRQ.
struct SrqMemory {
    ring: ResizableRing,
    /// During the resize of a kernel client's SRQ, the storage for its larger table of WRs.
    next_tag_slots: Option<TagSlots>,
}

/// An SRQ of a process or of a kernel client.
///
/// The order of the fields matters, because they are dropped in that order. The SRQ stops listening
/// for events before the device can reuse its number.
pub(crate) struct Srq<'a> {
    /// Delivers the SRQ's asynchronous events.
    event_route: EventRoute,
    /// The memory's lock is held throughout `modify_srq`, which the RDMA core does not serialize.
    handle: Handle<'a, DestroySrq, Pin<KBox<Mutex<SrqMemory>>>>,
    /// `None` for a process's SRQ.
    kernel: Option<SharedSrq<KernelPages>>,
}

impl Create for CreateSrq {
    type Destroy = DestroySrq;

    fn destroy_command(&self, &srqn: &SrqNumber) -> DestroySrq {
        DestroySrq { srqn }
    }

    /// Lists the objects that must outlive this one, each named by the command that destroys it.
    fn parents(&self) -> ParentIds {
        let pd = ObjectId::of(&DeallocPd { pd: self.pd });
        if !self.is_xrc() {
            return ObjectId::list([pd]);
        }
        let cq = ObjectId::of(&DestroyCq { cq_idx: self.cqn });
        let xrcd = ObjectId::of(&DeallocXrcd { xrcd: self.xrcd });
        ObjectId::list([pd, cq, xrcd])
    }
}

/// Returns the layout of an SRQ or of a QP's own receive queue, if the device's limits allow it.
pub(super) fn recv_queue_layout(roce: &Roce<'_>, max_wr: u32, max_sge: u32) -> Result<RingLayout> {
    let limits = &roce.features.queues;
    let layout = RingLayout::for_recv_queue(max_wr, max_sge).ok_or(EINVAL)?;
    let sge_limit = layout.max_recv_sge().min(limits.max_wr_recv_sges.into());
    if layout.depth > limits.max_rq_depth || max_sge > sge_limit {
        return Err(EINVAL);
    }
    Ok(layout)
}

impl<'a> Srq<'a> {
    /// Creates an SRQ for a process or, without `udata`, for a kernel client.
    ///
    /// This stores the SRQ's number and its actual sizes in `init`.
    pub(super) fn new(
        roce: &Roce<'a>,
        xrc: Option<XrcParams>,
        init: &mut Init<'_, Roce<'a>>,
        udata: Option<&Udata>,
    ) -> Result<Self> {
        let hardware = &roce.hardware;
        let layout = recv_queue_layout(roce, init.attr.max_wr, init.attr.max_sge)?;
        if init.attr.max_wr == 0 {
            return Err(EINVAL);
        }

        // The cookie is a number that the provider chooses. The device repeats it in the CQEs of an
        // XRC SRQ, so that the provider finds the SRQ. Other SRQs have no use for a cookie.
        let mut cookie = 0;
        let mut kernel = None;
        let backing = if let Some(udata) = udata {
            let request: CreateSrqCmd = udata.request(size_of::<CreateSrqCmd>())?;
            if request.reserved != 0 {
                return Err(EOPNOTSUPP);
            }
            cookie = request.cookie;
            Backing::pin_user(udata, request.memory, layout.queue_size())?
        } else {
            // The kernel's send WRs have no field for an SRQ's number, so no kernel client can use
            // XRC.
            if xrc.is_some() {
                return Err(EOPNOTSUPP);
            }
            let pages = KernelPages::new(hardware, layout.queue_size())?;
            kernel = Some(KernelSrq::new_shared(pages.clone(), layout)?);
            Backing::Kernel(pages)
        };

        let pd = init.pd.id()?;
        let XrcParams { xrcd, cqn } = xrc.unwrap_or_default();
        let make_command = |memory| CreateSrq {
            memory,
            layout,
            cookie,
            pd,
            cqn,
            xrcd,
            xrc: xrc.is_some().into(),
            reserved: 0,
        };
        let wrap = |backing| {
            let memory = SrqMemory {
                ring: ResizableRing::new(backing, layout),
                next_tag_slots: None,
            };
            KBox::pin_init(new_mutex!(memory), GFP_KERNEL)
        };
        let (handle, SrqNumber(srqn)) =
            backing.create_object(hardware, layout.queue_size(), make_command, wrap)?;
        let listener = Listener::Srq(init.srq_ref.clone());
        let event_route = roce.specific.events.route(&handle, srqn, listener)?;
        let srq = Self {
            event_route,
            handle,
            kernel,
        };

        init.attr.max_wr = layout.depth;
        init.attr.max_sge = layout.max_recv_sge();
        init.srq_num = srqn;
        if let Some(udata) = udata {
            udata.respond(&CreateSrqResp { srqn, reserved: 0 })?;
        }
        Ok(srq)
    }

    /// Returns the SRQ's number in the device. This fails if the SRQ may have been destroyed, as
    /// after a destroy command that has timed out.
    pub(super) fn srqn(&self) -> Result<SrqNumber> {
        Ok(self.handle.live()?.srqn)
    }

    /// Returns what a kernel client posts to, and `None` for a process's SRQ.
    pub(super) fn kernel(&self) -> Option<&SharedSrq<KernelPages>> {
        self.kernel.as_ref()
    }

    /// Provides the memory for a larger ring. A kernel client's WRs go to both rings from here on.
    fn begin_resize(
        &self,
        memory: &mut SrqMemory,
        layout: RingLayout,
        udata: Option<&Udata>,
    ) -> Result<Backing> {
        let Some(kernel) = &self.kernel else {
            return Backing::pin_requested_ring(udata.ok_or(EINVAL)?, layout);
        };
        let pages = KernelPages::new(&self.handle.hardware, layout.queue_size())?;
        memory.next_tag_slots = Some(new_tag_slots(layout.depth)?);
        kernel.lock().begin_resize(pages.clone(), layout.depth);
        Ok(Backing::Kernel(pages))
    }

    /// Has a kernel client's SRQ that is being resized go on with only the ring that is `in_use`.
    fn end_resize(&self, memory: &mut SrqMemory, in_use: RingInUse) {
        let Some(kernel) = &self.kernel else {
            return;
        };
        let Some(tag_slots) = memory.next_tag_slots.take() else {
            return;
        };
        // Freeing may sleep, so the spinlock is released first.
        let unused = kernel.lock().end_resize(in_use, tag_slots);
        drop(unused);
    }

    /// Finishes a resize that had timed out, if any. This fails if that resize has still not
    /// completed.
    fn finish_late_resize(&self, memory: &mut SrqMemory) -> Result {
        let in_use = memory.ring.finish_late_resize()?;
        self.end_resize(memory, in_use);
        Ok(())
    }

    /// Grows the SRQ to at least `max_wr` WRs, and sets its `srq_limit`. An SRQ never shrinks.
    pub(super) fn modify(
        &self,
        roce: &Roce<'a>,
        max_wr: Option<u32>,
        srq_limit: Option<u32>,
        udata: Option<&Udata>,
    ) -> Result {
        let hardware = &roce.hardware;
        let mut memory = self.handle.memory()?.lock();
        let command = ModifySrq {
            srqn: self.srqn()?,
            srq_limit: srq_limit.unwrap_or(0),
            set_limit: srq_limit.is_some().into(),
            ..Default::default()
        };
        // An unfinished resize blocks another resize, but not the setting of the limit. So the
        // error is returned only further down, if the SRQ has to grow.
        let late_resize = self.finish_late_resize(&mut memory);
        let max_wr = max_wr.unwrap_or(0);
        if max_wr <= memory.ring.layout.depth {
            return hardware.run(&command);
        }
        late_resize?;

        // Only the depth changes. The WQEs keep their size, so a `max_sge` of 0 will do here.
        let depth = recv_queue_layout(roce, max_wr, 0)?.depth;
        let layout = RingLayout {
            depth,
            ..memory.ring.layout
        };
        let backing = self.begin_resize(&mut memory, layout, udata)?;
        let make_command = |pages| ModifySrq {
            memory: pages,
            depth,
            ..command
        };
        let result = memory.ring.resize(hardware, backing, layout, make_command);
        // After a timeout, WRs go on being posted to both rings.
        if !memory.ring.has_late_resize() {
            let in_use = match result {
                Ok(()) => RingInUse::New,
                Err(_) => RingInUse::Old,
            };
            self.end_resize(&mut memory, in_use);
        }
        result
    }

    pub(super) fn query(&self) -> Result<Attr> {
        let mut memory = self.handle.memory()?.lock();
        // The error is ignored: until a late resize has completed, the old size is reported.
        let _ = self.finish_late_resize(&mut memory);
        let layout = memory.ring.layout;
        drop(memory);

        let srq_limit = self.handle.hardware.run(&QuerySrq { srqn: self.srqn()? })?;
        Ok(Attr {
            max_wr: layout.depth,
            max_sge: layout.max_recv_sge(),
            srq_limit,
        })
    }

    pub(super) fn try_destroy(&self) -> Result {
        self.handle.try_destroy_routed(&[&self.event_route])
    }
}
