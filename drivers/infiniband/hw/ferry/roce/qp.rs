// SPDX-License-Identifier: GPL-2.0

//! The RoCE device's QPs: RC, UC, UD, XRC, and the GSI QP of the RDMA core.
//!
//! A `QpHandle` owns the QP in the device, and the memory of its rings. `live` returns the handle's
//! destroy command, which holds the QP's number, unless the QP may have been destroyed.

mod create;
pub(crate) mod state;

pub(super) use create::{
    create,
    create_xrc_target, //
};

use super::{
    data::KernelQp,
    events::EventRoute,
    queue::Backing,
    Roce, //
};
use crate::{
    hw::counters::Counter,
    verbs::{
        qp_handle::{
            Modified,
            QpHandle, //
        },
        uar::KernelUarRef, //
    }, //
};
use ferry_abi::roce::admin::{
    ModifyQp,
    QpNumber,
    QueryQp, //
};
use kernel::{
    prelude::*,
    sync::{
        new_mutex,
        Mutex, //
    }, //
};
use rdma::{
    qp::{
        Attr,
        Cap,
        Field,
        Mask,
        SigType,
        State,
        Type, //
    },
    AccessFlags, //
};

/// What only a kernel client's QP has.
struct KernelPart<'a> {
    qp: KernelQp<'a>,
    /// Keeps the user access region (UAR), the page with the QP's doorbell, allocated.
    _uar: KernelUarRef<'a>,
}

/// The part of a [`Qp`] that is fixed when the QP is created.
///
/// The order of the fields matters, because they are dropped in that order. The QP stops listening
/// for events before the device can reuse its number. It is detached from its CQs only after the
/// device has written its last CQEs.
pub(super) struct QpParts<'a> {
    /// Delivers the QP's asynchronous events.
    event_route: EventRoute,
    handle: QpHandle<'a, Backing>,
    /// `None` for a process's QP, and for an XRC target.
    kernel: Option<KBox<KernelPart<'a>>>,
    qp_type: Type,
    cap: Cap,
    sq_sig_type: SigType,
}

/// The attributes that the driver keeps from `modify_qp`.
#[derive(Default)]
struct SavedAttr {
    /// The state that was last set. The device may have moved the QP to an error state since.
    qp_state: State,
    /// The access flags that were last set. They include those that the device is not told of, so
    /// that `query_qp` can return them.
    qp_access_flags: AccessFlags,
}

/// A QP of a process or of a kernel client.
#[pin_data]
pub(crate) struct Qp<'a> {
    parts: QpParts<'a>,
    /// The lock is held throughout `modify_qp`, which the RDMA core does not serialize.
    #[pin]
    saved_attr: Mutex<SavedAttr>,
}

impl<'a> Qp<'a> {
    /// Makes a QP from the result of [`create()`] or [`create_xrc_target`], or counts the failure.
    pub(super) fn new(
        roce: &Roce<'a>,
        parts: Result<QpParts<'a>>,
    ) -> impl PinInit<Self, Error> + use<'a> {
        let parts = roce.count_failure(Counter::CreateQpErr, parts);
        try_pin_init!(Self {
            parts: parts?,
            saved_attr <- new_mutex!(SavedAttr::default()),
        })
    }

    /// Returns the QP's number. This fails if the QP may have been destroyed, as after a destroy
    /// command that has timed out.
    pub(super) fn qp_num(&self) -> Result<QpNumber> {
        Ok(QpNumber(self.parts.handle.live()?.qp_handle.0))
    }

    pub(super) fn cap(&self) -> &Cap {
        &self.parts.cap
    }

    /// Returns the queues of a kernel client's QP, and `None` for a process's QP.
    pub(super) fn kernel(&self) -> Option<&KernelQp<'a>> {
        self.parts.kernel.as_deref().map(|kernel| &kernel.qp)
    }

    pub(super) fn modify(&self, attr: &Attr, mask: Mask) -> Result {
        let mut saved = self.saved_attr.lock();
        let device_attr = state::encode_attr(self.parts.qp_type, saved.qp_state, attr, mask)?;
        let command = ModifyQp {
            qp_num: self.qp_num()?,
            attr: device_attr,
        };
        let next_state = mask.contains(Field::State).then_some(attr.qp_state);
        let modified = self.parts.handle.modify(&command, next_state)?;
        if self.parts.qp_type == Type::Gsi {
            // The RDMA core keeps its GSI QP running all the time, so that QP is not counted as
            // active. A failed device is reset only once it has no active QP.
            self.parts.handle.set_active(false);
        }
        if mask.contains(Field::AccessFlags) {
            saved.qp_access_flags = attr.qp_access_flags;
        }

        let Some(next_state) = next_state else {
            return Ok(());
        };
        saved.qp_state = next_state;
        if let Some(kernel) = self.kernel() {
            // A device that has been reset cannot raise `IB_EVENT_QP_LAST_WQE_REACHED` itself.
            if next_state == State::Err && modified == Modified::ByDeviceReset {
                kernel.report_last_wqe_reached();
            }
            kernel.set_state(next_state);
        }
        Ok(())
    }

    pub(super) fn query(&self) -> Result<Attr> {
        let hardware = &self.parts.handle.hardware;
        let reply = hardware.run(&QueryQp {
            qp_num: self.qp_num()?,
        })?;
        let Ok(mut attr) = state::decode_attr(&reply) else {
            return Err(hardware.reject_reply("QP state"));
        };
        attr.qp_access_flags = self.saved_attr.lock().qp_access_flags;
        attr.cap = self.parts.cap;
        attr.sq_sig_type = self.parts.sq_sig_type;
        Ok(attr)
    }

    pub(super) fn try_destroy(&self) -> Result {
        self.parts.handle.try_destroy(&[&self.parts.event_route])
    }
}
