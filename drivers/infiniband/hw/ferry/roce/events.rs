// SPDX-License-Identifier: GPL-2.0

//! Passes the device's asynchronous events on to the objects that they are about.

use crate::hw::{
    handle::Handle,
    hardware::ResetListener,
    interrupt::EventHandler,
    routes::{Route, Routes},
};
use ferry_abi::{
    admin::Command,
    event::{AenqEntry, AenqGroup},
    roce::event::ObjectEvent, //
};
use kernel::{prelude::*, sync::Arc};
use rdma::{qp, roce::Port, srq, Notifier};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Cq,
    Qp,
    Srq,
}

/// Who hears of an object's events.
pub(super) enum Owner {
    Cq(Arc<Notifier>),
    Qp(qp::Ref),
    Srq(srq::Ref),
}

pub(crate) struct Events {
    pub(super) port: Arc<Port>,
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(super) regions: Arc<rdma::odp::MrTable>,
    owners: Arc<Routes<(Kind, u32), Owner>>,
}

/// An object's place among the owners. It must go before the device can reuse the number.
pub(super) type Watch = Route<(Kind, u32), Owner>;

impl Events {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let events = Self {
            port: Port::new()?,
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            regions: rdma::odp::MrTable::new()?,
            owners: Routes::new(kernel::static_lock_class!())?,
        };
        Ok(Arc::new(events, GFP_KERNEL)?)
    }

    pub(super) fn watch<M: Send>(
        &self,
        handle: &Handle<'_, impl Command, M>,
        number: u32,
        owner: Owner,
    ) -> Result<Watch> {
        let kind = match owner {
            Owner::Cq(_) => Kind::Cq,
            Owner::Qp(_) => Kind::Qp,
            Owner::Srq(_) => Kind::Srq,
        };
        Routes::add(&self.owners, (kind, number), owner, || {
            handle.reject_number("object number")
        })
    }

    fn report(&self, event: ObjectEvent, number: u32) {
        let of_qp = |event| {
            self.owners.with((Kind::Qp, number), |owner| {
                if let Owner::Qp(qp) = owner {
                    qp.report(event);
                }
            })
        };
        let of_srq = |event| {
            self.owners.with((Kind::Srq, number), |owner| {
                if let Owner::Srq(srq) = owner {
                    srq.report(event);
                }
            })
        };
        match event {
            ObjectEvent::CqErr => self.owners.with((Kind::Cq, number), |owner| {
                if let Owner::Cq(cq) = owner {
                    cq.report_overrun();
                }
            }),
            ObjectEvent::QpFatal => of_qp(qp::Event::Fatal),
            ObjectEvent::QpReqErr => of_qp(qp::Event::ReqErr),
            ObjectEvent::QpAccessErr => of_qp(qp::Event::AccessErr),
            ObjectEvent::CommEst => of_qp(qp::Event::CommEst),
            ObjectEvent::SqDrained => of_qp(qp::Event::SqDrained),
            ObjectEvent::QpLastWqeReached => of_qp(qp::Event::LastWqeReached),
            ObjectEvent::SrqLimitReached => of_srq(srq::Event::LimitReached),
            ObjectEvent::SrqErr => of_srq(srq::Event::Err),
        }
    }
}

impl EventHandler for Events {
    /// An event whose object is gone has only crossed its end.
    fn handle(&self, event: &AenqEntry) -> bool {
        match (
            AenqGroup::from_raw(event.group),
            ObjectEvent::from_raw(event.syndrome),
        ) {
            (Some(AenqGroup::Object), Some(what)) => self.report(what, event.data[0]),
            (Some(AenqGroup::Port), _) => self.port.set_link(event.syndrome == 1),
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            (Some(AenqGroup::PageFault), _) => self.regions.fault(super::paging::fault(event)),
            _ => return false,
        }
        true
    }
}

impl ResetListener for Events {
    fn handle_reset(&self) {
        self.port.set_link(false);
    }
}
