// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

mod create;
pub(crate) mod state;

use crate::{
    efa::data::KernelQp,
    efa::Efa,
    verbs::{qp_handle::QpHandle, uar::KernelUarLease}, //
};
use create::RecvRing;
use ferry_abi::admin::{self, QpType, QueryQp};
use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex}, //
};
use rdma::{
    qp::{Attr, Cap, Field, Init, Mask, State},
    User, //
};

/// The fields are dropped in this order. So the QP leaves its CQs before the device can hand its
/// number out again, and the kernel's UAR outlasts it.
#[pin_data]
pub(crate) struct Qp<'a> {
    kernel: Option<KBox<KernelQp<'a>>>,
    handle: QpHandle<'a, RecvRing>,
    _client: Option<KBox<KernelUarLease<'a>>>,
    transport: QpType,
    capacity: Cap,
    /// Held through a whole change: the core lets several run at once.
    #[pin]
    state: Mutex<State>,
}

impl<'a> Qp<'a> {
    pub(crate) fn new(
        efa: &Efa<'a>,
        init: &mut Init<'_, Efa<'a>>,
        user: Option<&mut User<'_, Efa<'a>>>,
    ) -> Result<impl PinInit<Self, Error> + use<'a>> {
        let made = match user {
            Some(user) => create::for_user(efa, init, user),
            None => create::for_kernel(efa, init),
        }?;
        let capacity = init.cap;
        Ok(try_pin_init!(Self {
            kernel: made.kernel,
            handle: made.handle,
            _client: made.client,
            transport: made.transport,
            capacity,
            state <- new_mutex!(State::Reset),
        }))
    }

    /// `None` for a process's QP.
    pub(crate) fn kernel(&self) -> Option<&KernelQp<'a>> {
        self.kernel.as_deref()
    }

    pub(crate) fn modify(&self, attr: &Attr, mask: Mask) -> Result {
        let mut current = self.state.lock();
        let (mut command, next) = state::plan(self.transport, *current, attr, mask)?;
        command.qp_handle = self.handle.destroy.qp_handle;
        self.handle
            .modify(&command, mask.contains(Field::State).then_some(next))?;
        *current = next;
        if let Some(kernel) = self.kernel().filter(|_| mask.contains(Field::State)) {
            kernel.enter(next);
        }
        Ok(())
    }

    pub(crate) fn id(&self) -> Result<admin::QpHandle> {
        Ok(self.handle.live()?.qp_handle)
    }

    pub(crate) fn try_destroy(&self) -> Result {
        self.handle.try_destroy(&[])
    }

    pub(crate) fn query(&self, mask: Mask) -> Result<Attr> {
        use Field::*;
        if !mask.is_within(State | PkeyIndex | Port | Qkey | SqPsn | Cap | RnrRetry) {
            return Err(EOPNOTSUPP);
        }
        let hardware = &self.handle.hardware;
        let reply = hardware.run(&QueryQp {
            qp_handle: self.id()?,
        })?;
        let qp_state = reply
            .qp_state
            .try_into()
            .map_err(|_| hardware.reject_reply("QP state"))?;
        Ok(Attr {
            qp_state,
            qkey: reply.qkey,
            sq_psn: reply.sq_psn,
            sq_draining: reply.sq_draining != 0,
            rnr_retry: reply.rnr_retry,
            port_num: 1,
            cap: self.capacity,
            ..Default::default()
        })
    }
}
