// SPDX-License-Identifier: GPL-2.0

//! Handles the asynchronous events that only the RoCE device has.
//!
//! An event concerns the port's link going up or down, a page fault, or a CQ, a QP or an SRQ. An
//! event of a CQ, a QP or an SRQ is reported to the object's owner as an `ib_event`.

use crate::hw::{
    handle::Handle,
    hardware::ResetListener,
    interrupt::EventHandler,
    routes::{
        Route,
        Routes, //
    }, //
};
use ferry_abi::{
    admin::Command,
    event::{
        AenqEntry,
        AenqGroup, //
    },
    roce::event::ObjectEvent, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use rdma::{
    qp,
    roce::Port,
    srq,
    Notifier, //
};

/// The syndrome (the code within its group) of a port event when the link is up.
const LINK_UP: u16 = 1;

/// An object that can have events, by its number in the device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ObjectKey {
    Cq(u32),
    Qp(u32),
    Srq(u32),
}

/// What reports an object's events to the object's owner.
pub(super) enum Listener {
    Cq(Arc<Notifier>),
    Qp(qp::Ref),
    Srq(srq::Ref),
}

/// An object's entry in the table of listeners. The entry must be dropped, or marked as
/// replaceable, before the device can reuse the object's number.
pub(super) type EventRoute = Route<ObjectKey, Listener>;

/// Everything that the events of one device are delivered to.
pub(crate) struct Events {
    pub(super) port: Arc<Port>,
    /// The MRs with on-demand paging, which get the page faults.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(super) odp_mrs: Arc<rdma::odp::MrTable>,
    listeners: Arc<Routes<ObjectKey, Listener>>,
}

impl Events {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let events = Self {
            port: Port::new()?,
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            odp_mrs: rdma::odp::MrTable::new()?,
            listeners: Routes::new(kernel::static_lock_class!())?,
        };
        Ok(Arc::new(events, GFP_KERNEL)?)
    }

    /// Routes the events of the new object `handle`, which has `number`, to `listener`.
    ///
    /// This fails if the device has given the same number to another object of that type.
    pub(super) fn route<M: Send>(
        &self,
        handle: &Handle<'_, impl Command, M>,
        number: u32,
        listener: Listener,
    ) -> Result<EventRoute> {
        let key = match listener {
            Listener::Cq(_) => ObjectKey::Cq(number),
            Listener::Qp(_) => ObjectKey::Qp(number),
            Listener::Srq(_) => ObjectKey::Srq(number),
        };
        Routes::add(&self.listeners, key, listener, || {
            handle.reject_number("object number")
        })
    }

    fn report_cq_overrun(&self, cqn: u32) {
        self.listeners.with(ObjectKey::Cq(cqn), |listener| {
            if let Listener::Cq(cq) = listener {
                cq.report_overrun();
            }
        });
    }

    fn report_qp_event(&self, qp_num: u32, event: qp::Event) {
        self.listeners.with(ObjectKey::Qp(qp_num), |listener| {
            if let Listener::Qp(qp) = listener {
                qp.report(event);
            }
        });
    }

    fn report_srq_event(&self, srqn: u32, event: srq::Event) {
        self.listeners.with(ObjectKey::Srq(srqn), |listener| {
            if let Listener::Srq(srq) = listener {
                srq.report(event);
            }
        });
    }

    /// Reports `event` for the object with `number`, unless the object has been destroyed
    /// meanwhile.
    fn report_object_event(&self, event: ObjectEvent, number: u32) {
        use ObjectEvent::*;
        match event {
            CqErr => self.report_cq_overrun(number),
            QpFatal => self.report_qp_event(number, qp::Event::Fatal),
            QpReqErr => self.report_qp_event(number, qp::Event::ReqErr),
            QpAccessErr => self.report_qp_event(number, qp::Event::AccessErr),
            CommEst => self.report_qp_event(number, qp::Event::CommEst),
            SqDrained => self.report_qp_event(number, qp::Event::SqDrained),
            QpLastWqeReached => self.report_qp_event(number, qp::Event::LastWqeReached),
            SrqLimitReached => self.report_srq_event(number, srq::Event::LimitReached),
            SrqErr => self.report_srq_event(number, srq::Event::Err),
        }
    }
}

impl EventHandler for Events {
    fn handle(&self, event: &AenqEntry) -> bool {
        match AenqGroup::from_raw(event.group) {
            Some(AenqGroup::Object) => {
                let Some(object_event) = ObjectEvent::from_raw(event.syndrome) else {
                    return false;
                };
                let number = event.data[0];
                self.report_object_event(object_event, number);
            }
            Some(AenqGroup::Port) => self.port.set_link(event.syndrome == LINK_UP),
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            Some(AenqGroup::PageFault) => self.odp_mrs.fault(super::odp::decode_fault(event)),
            _ => return false,
        }
        true
    }
}

/// The port of a device that has been reset is down.
impl ResetListener for Events {
    fn handle_reset(&self) {
        self.port.set_link(false);
    }
}
