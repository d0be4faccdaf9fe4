// SPDX-License-Identifier: GPL-2.0

//! Passes the device's asynchronous events on to the objects that they are about.

use crate::hardware::Hardware;
use ferry_abi::{
    event::{AsyncEvent, Group},
    roce::event::ObjectEvent, //
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};
use rdma::{qp, roce::Port, srq, Notifier};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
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

#[pin_data]
pub(crate) struct Events {
    pub(super) port: Arc<Port>,
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(super) regions: Arc<rdma::odp::Regions>,
    #[pin]
    owners: SpinLockIrq<RBTree<(Kind, u32), Owner>>,
}

/// An object's place among the owners. It must go before the device can reuse the number.
pub(super) struct Watch {
    events: Arc<Events>,
    key: (Kind, u32),
}

impl Events {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let events = try_pin_init!(Self {
            port: Port::new()?,
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            regions: rdma::odp::Regions::new()?,
            owners <- new_spinlock_irq!(RBTree::new()),
        });
        Arc::pin_init(events, GFP_KERNEL)
    }

    pub(super) fn watch(
        events: &Arc<Self>,
        hardware: &Hardware<'_>,
        number: u32,
        owner: Owner,
    ) -> Result<Watch> {
        let kind = match owner {
            Owner::Cq(_) => Kind::Cq,
            Owner::Qp(_) => Kind::Qp,
            Owner::Srq(_) => Kind::Srq,
        };
        let key = (kind, number);
        let node = RBTreeNode::new(key, owner, GFP_KERNEL)?;
        let mut owners = events.owners.lock();
        if owners.get(&key).is_some() {
            drop(owners);
            return Err(hardware.disbelieve("object number"));
        }
        owners.insert(node);
        Ok(Watch {
            events: events.clone(),
            key,
        })
    }

    fn report(&self, event: ObjectEvent, number: u32) {
        let owners = self.owners.lock();
        let of_qp = |event| {
            if let Some(Owner::Qp(qp)) = owners.get(&(Kind::Qp, number)) {
                qp.report(event);
            }
        };
        let of_srq = |event| {
            if let Some(Owner::Srq(srq)) = owners.get(&(Kind::Srq, number)) {
                srq.report(event);
            }
        };
        match event {
            ObjectEvent::CqOverrun => {
                if let Some(Owner::Cq(cq)) = owners.get(&(Kind::Cq, number)) {
                    cq.report_overrun();
                }
            }
            ObjectEvent::QpFatal => of_qp(qp::Event::Fatal),
            ObjectEvent::QpInvalidRequest => of_qp(qp::Event::InvalidRequest),
            ObjectEvent::QpAccess => of_qp(qp::Event::AccessError),
            ObjectEvent::QpEstablished => of_qp(qp::Event::Established),
            ObjectEvent::QpDrained => of_qp(qp::Event::Drained),
            ObjectEvent::QpLastReceive => of_qp(qp::Event::LastReceive),
            ObjectEvent::SrqLimit => of_srq(srq::Event::LimitReached),
            ObjectEvent::SrqFatal => of_srq(srq::Event::Fatal),
        }
    }

    /// Says whether the event makes sense. One whose object is gone has only crossed its end.
    pub(crate) fn handle(&self, event: &AsyncEvent) -> bool {
        match (
            Group::from_raw(event.group),
            ObjectEvent::from_raw(event.syndrome),
        ) {
            (Some(Group::Object), Some(what)) => self.report(what, event.data[0]),
            (Some(Group::Port), _) => self.port.set_link(event.syndrome == 1),
            #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
            (Some(Group::PageFault), _) => self.regions.fault(super::paging::fault(event)),
            _ => return false,
        }
        true
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // Dropping an owner may sleep, so that happens after the lock is released.
        let node = self.events.owners.lock().remove_node(&self.key);
        drop(node);
    }
}
