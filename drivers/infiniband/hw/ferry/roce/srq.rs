// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use super::{
    data::shared::{Shared, SharedQueue, Slots},
    events::{Events, Owner, Watch},
    queue::{Backing, Pages},
    Roce, //
};
use crate::handle::Handle;
use ferry_abi::{
    admin::CqId,
    roce::{
        admin::{CreateSrq, DestroySrq, ModifySrq, QuerySrq, SrqNumber, XrcdId},
        queue::Shape,
        user::{RingRequest, SrqRequest, SrqResponse}, //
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

struct Ring {
    backing: Backing,
    shape: Shape,
}

/// The fields are dropped in this order. So the queue's number is given up before the device can
/// hand it out again.
pub(crate) struct Srq<'a> {
    _watch: Watch,
    /// The lock is held through a change: the core lets several run at once.
    handle: Handle<'a, DestroySrq, Pin<KBox<Mutex<Ring>>>>,
    kernel: Option<Arc<SharedQueue<Pages>>>,
}

/// The shape of a receive queue, shared or not, if the device's limits allow it.
pub(super) fn shape_for(roce: &Roce<'_>, requests: u32, buffers: u32) -> Result<Shape> {
    let limits = &roce.features.queues;
    let allowed = |shape: &Shape| {
        shape.depth <= limits.max_rq_depth
            && (0..=shape.recv_buffers().min(limits.max_recv_sge.into())).contains(&buffers)
    };
    Shape::for_receives(requests, buffers)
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
            shape_for(roce, init.attr.requests, init.attr.buffers)?,
        );
        let (backing, cookie, kernel) = match udata {
            _ if init.attr.requests == 0 => return Err(EINVAL),
            Some(udata) => match udata.request(size_of::<SrqRequest>())? {
                SrqRequest {
                    memory,
                    cookie,
                    reserved: 0,
                } => (
                    Backing::of_user(udata, memory, shape.bytes())?,
                    cookie,
                    None,
                ),
                _ => return Err(EOPNOTSUPP),
            },
            // The kernel's requests have no place for an SRQ's number, so nothing there uses XRC.
            None if xrc.is_some() => return Err(EOPNOTSUPP),
            None => {
                let pages = Backing::allocate(hardware, shape.bytes())?;
                (
                    Backing::Kernel(pages.clone()),
                    0,
                    Some(Shared::queue(pages, shape)?),
                )
            }
        };
        let (handle, number) = backing.lend(hardware, shape.bytes(), |backing, named| {
            let (xrcd, cq) = xrc.unwrap_or_default();
            let command = CreateSrq {
                memory: named.memory,
                shape,
                cookie,
                pd: init.pd.id(),
                cq,
                xrcd,
                xrc: xrc.is_some().into(),
                reserved: 0,
            };
            let ring = KBox::pin_init(new_mutex!(Ring { backing, shape }), GFP_KERNEL)?;
            Handle::create(hardware, &command, named.flags, ring, |&srq| DestroySrq {
                srq,
            })
        })?;
        let watch = Events::watch(
            &roce.own.events,
            hardware,
            number.0,
            Owner::Srq(init.reference.clone()),
        )?;
        let srq = Self {
            _watch: watch,
            handle,
            kernel,
        };
        (init.attr.requests, init.attr.buffers, init.number) =
            (shape.depth, shape.recv_buffers(), number.0);
        udata.map_or(Ok(()), |udata| {
            udata.respond(&SrqResponse {
                number: number.0,
                reserved: 0,
            })
        })?;
        Ok(srq)
    }

    /// A queue never shrinks: it is asked for at least so many receives.
    pub(super) fn modify(
        &self,
        roce: &Roce<'a>,
        requests: Option<u32>,
        limit: Option<u32>,
        udata: Option<&Udata>,
    ) -> Result {
        let (hardware, mut ring) = (&roce.hardware, self.handle.memory()?.lock());
        let command = ModifySrq {
            srq: self.number(),
            limit: limit.unwrap_or(0),
            set_limit: limit.is_some().into(),
            ..Default::default()
        };
        let Some(requests) = requests.filter(|&requests| requests > ring.shape.depth) else {
            return hardware.run(&command);
        };
        let shape = Shape {
            depth: shape_for(roce, requests, 0)?.depth,
            ..ring.shape
        };
        let mut replace = |new: Backing| {
            new.replace(&mut ring.backing, hardware, shape.bytes(), |named| {
                hardware.run_with(
                    &ModifySrq {
                        memory: named.memory,
                        depth: shape.depth,
                        ..command
                    },
                    named.flags,
                )
            })
        };
        match (&self.kernel, udata) {
            (Some(kernel), _) => {
                let (pages, slots) = (
                    Backing::allocate(hardware, shape.bytes())?,
                    Slots::new(shape.depth)?,
                );
                kernel.lock().begin_move(pages.clone(), shape.depth);
                let result = replace(Backing::Kernel(pages));
                // What is left over is dropped after the lock is released.
                let left_over = kernel.lock().end_move(result.is_ok(), slots);
                drop(left_over);
                result?;
            }
            (None, Some(udata)) => {
                let request: RingRequest = udata.request(size_of::<RingRequest>())?;
                replace(Backing::of_user(udata, request.memory, shape.bytes())?)?;
            }
            (None, None) => return Err(EINVAL),
        }
        ring.shape = shape;
        Ok(())
    }

    pub(super) fn query(&self) -> Result<Attr> {
        let shape = self.handle.memory()?.lock().shape;
        let limit = self.handle.hardware.run(&QuerySrq { srq: self.number() })?;
        Ok(Attr {
            requests: shape.depth,
            buffers: shape.recv_buffers(),
            limit,
        })
    }

    pub(super) fn number(&self) -> SrqNumber {
        self.handle.destroy.srq
    }

    /// `None` for a process's queue.
    pub(super) fn kernel(&self) -> Option<&Arc<SharedQueue<Pages>>> {
        self.kernel.as_ref()
    }
}
