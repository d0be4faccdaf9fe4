// SPDX-License-Identifier: GPL-2.0

//! EFA's QPs, whose transport is UD or SRD.
//!
//! A user access region (UAR) is the pages of doorbells that belong to one process, or to all
//! kernel clients.
//!
//! A `QpHandle` owns the QP in the device, and the memory of its rings. `live` returns the handle's
//! destroy command, which holds the QP's number, unless the QP may have been destroyed.

mod create;
pub(crate) mod state;

use super::{
    data::KernelQp,
    Efa, //
};
use crate::verbs::{
    qp_handle::QpHandle,
    uar::KernelUarRef,
    PORT_NUM, //
};
use create::RecvRing;
use ferry_abi::admin::{
    self,
    QpType,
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
        Init,
        Mask,
        State, //
    },
    User, //
};

/// A QP of a process or of a kernel client.
///
/// The order of the fields matters, because they are dropped in that order. The QP is detached from
/// its CQs before the device can reuse its number, and is destroyed before its UAR.
#[pin_data]
pub(crate) struct Qp<'a> {
    /// `None` for a process's QP.
    kernel: Option<KBox<KernelQp<'a>>>,
    handle: QpHandle<'a, RecvRing>,
    /// Keeps the UAR with the doorbells of a kernel client's QP allocated.
    _kernel_uar: Option<KBox<KernelUarRef<'a>>>,
    qp_type: QpType,
    cap: Cap,
    /// The lock is held throughout `modify_qp`, which the RDMA core does not serialize.
    #[pin]
    state: Mutex<State>,
}

impl<'a> Qp<'a> {
    /// Creates a QP for `user` or, if that is `None`, for a kernel client.
    pub(crate) fn new(
        efa: &Efa<'a>,
        init: &mut Init<'_, Efa<'a>>,
        user: Option<&mut User<'_, Efa<'a>>>,
    ) -> Result<impl PinInit<Self, Error> + use<'a>> {
        let parts = match user {
            Some(user) => create::for_user(efa, init, user)?,
            None => create::for_kernel(efa, init)?,
        };
        let cap = init.cap;
        Ok(try_pin_init!(Self {
            kernel: parts.kernel,
            handle: parts.handle,
            _kernel_uar: parts.kernel_uar,
            qp_type: parts.qp_type,
            cap,
            state <- new_mutex!(State::Reset),
        }))
    }

    /// Returns the queues of a kernel client's QP, and `None` for a process's QP.
    pub(crate) fn kernel(&self) -> Option<&KernelQp<'a>> {
        self.kernel.as_deref()
    }

    /// Returns the number by which admin commands name the QP, which need not be its QPN.
    ///
    /// This fails if the QP may have been destroyed, as after a destroy command that has timed out.
    pub(crate) fn id(&self) -> Result<admin::QpHandle> {
        Ok(self.handle.live()?.qp_handle)
    }

    pub(crate) fn modify(&self, attr: &Attr, mask: Mask) -> Result {
        let mut state = self.state.lock();
        let (mut command, next_state) = state::modify_command(self.qp_type, *state, attr, mask)?;
        // The handle keeps the QP's number inside the command that will destroy the QP.
        command.qp_handle = self.handle.destroy.qp_handle;
        let sets_state = mask.contains(Field::State);
        self.handle
            .modify(&command, sets_state.then_some(next_state))?;
        *state = next_state;
        if !sets_state {
            return Ok(());
        }
        if let Some(kernel) = self.kernel() {
            kernel.set_state(next_state);
        }
        Ok(())
    }

    pub(crate) fn query(&self, mask: Mask) -> Result<Attr> {
        let supported = Field::State
            | Field::PkeyIndex
            | Field::Port
            | Field::Qkey
            | Field::SqPsn
            | Field::Cap
            | Field::RnrRetry;
        if !mask.is_within(supported) {
            return Err(EOPNOTSUPP);
        }
        let hardware = &self.handle.hardware;
        let reply = hardware.run(&QueryQp {
            qp_handle: self.id()?,
        })?;
        let Ok(qp_state) = State::try_from(reply.qp_state) else {
            return Err(hardware.reject_reply("QP state"));
        };
        Ok(Attr {
            qp_state,
            qkey: reply.qkey,
            sq_psn: reply.sq_psn,
            sq_draining: reply.sq_draining != 0,
            rnr_retry: reply.rnr_retry,
            port_num: PORT_NUM,
            cap: self.cap,
            ..Default::default()
        })
    }

    pub(crate) fn try_destroy(&self) -> Result {
        // An EFA raises no events for QPs, so the list of event routes to update is empty.
        self.handle.try_destroy(&[])
    }
}
