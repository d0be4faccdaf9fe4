// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

mod create;
pub(crate) mod state;

pub(super) use create::{create, create_target};

use super::{data::KernelQp, events::Watch, queue::Backing};
use crate::verbs::{qp_handle::QpHandle, uar::KernelUarLease};
use ferry_abi::roce::admin::{ModifyQp, QpNumber, QueryQp};
use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex}, //
};
use rdma::{
    qp::{Attr, Cap, Field, Mask, State, Type},
    AccessFlags, //
};

/// The fields are dropped in this order. So the QP's number is given up before the device can hand
/// it out again, and its last completions are written before it leaves its CQs.
pub(super) struct Parts<'a> {
    watch: Watch,
    handle: QpHandle<'a, Backing>,
    kernel: Option<KBox<(KernelQp<'a>, KernelUarLease<'a>)>>,
    kind: Type,
    capacity: Cap,
    signal_all: bool,
}

/// What the driver remembers of the changes.
#[derive(Default)]
struct Settings {
    /// The device may have gone on to an error state since.
    state: State,
    /// With the flags that mean nothing to the device.
    access: AccessFlags,
}

#[pin_data]
pub(crate) struct Qp<'a> {
    parts: Parts<'a>,
    /// Held through a whole change: the core lets several run at once.
    #[pin]
    settings: Mutex<Settings>,
}

impl<'a> Qp<'a> {
    pub(super) fn pin(parts: Result<Parts<'a>>) -> impl PinInit<Self, Error> {
        try_pin_init!(Self { parts: parts?, settings <- new_mutex!(Settings::default()) })
    }

    pub(super) fn number(&self) -> Result<QpNumber> {
        Ok(QpNumber(self.parts.handle.live()?.qp_handle.0))
    }

    pub(super) fn try_destroy(&self) -> Result {
        self.parts.handle.try_destroy(&[&self.parts.watch])
    }

    pub(super) fn capacity(&self) -> &Cap {
        &self.parts.capacity
    }

    /// `None` for a process's QP.
    pub(super) fn kernel(&self) -> Option<&KernelQp<'a>> {
        self.parts.kernel.as_deref().map(|(qp, ..)| qp)
    }

    pub(super) fn modify(&self, attr: &Attr, mask: Mask) -> Result {
        let mut settings = self.settings.lock();
        let attributes = state::plan(self.parts.kind, settings.state, attr, mask)?;
        let command = ModifyQp {
            qp_num: self.number()?,
            attr: attributes,
        };
        let next = mask.contains(Field::State).then_some(attr.qp_state);
        let confirmed = self.parts.handle.modify(&command, next)?;
        if self.parts.kind == Type::Gsi {
            // The core's own QP is always there, and is no reason to keep a device from its reset.
            self.parts.handle.set_active(false);
        }
        if let (Some(kernel), Some(State::Err), false) = (self.kernel(), next, confirmed) {
            kernel.report_last_receive();
        }
        if mask.contains(Field::AccessFlags) {
            settings.access = attr.qp_access_flags;
        }
        if let Some(next) = next {
            settings.state = next;
            self.kernel().inspect(|kernel| kernel.enter(next));
        }
        Ok(())
    }

    pub(super) fn query(&self) -> Result<Attr> {
        let hardware = &self.parts.handle.hardware;
        let reply = hardware.run(&QueryQp {
            qp_num: self.number()?,
        })?;
        let mut attr = state::describe(&reply).map_err(|_| hardware.reject_reply("QP state"))?;
        attr.qp_access_flags = self.settings.lock().access;
        attr.cap = self.parts.capacity;
        if !self.parts.signal_all {
            attr.sq_sig_type = rdma::qp::SigType::ReqWr;
        }
        Ok(attr)
    }
}
