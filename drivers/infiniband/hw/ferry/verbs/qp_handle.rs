// SPDX-License-Identifier: GPL-2.0

//! A queue pair in the device. That of a kernel client reaches memory which is not ours to keep.

use crate::hw::handle::Handle;
use core::ops::Deref;
use ferry_abi::admin::{Command, DestroyQp, Submission};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed}, //
};
use rdma::qp::State;

/// Makes the command that moves a QP to the error state.
pub(crate) type ToError = fn(&DestroyQp) -> Submission;

/// A client frees its buffers whatever a verb returns. So its QP is parked only in the error state
/// or in reset, and the device is fenced if it confirms neither those nor the destroy.
pub(crate) struct QpHandle<'a, M: Send + 'static> {
    handle: Handle<'a, DestroyQp, M>,
    /// `None` for a process's QP, whose memory is pinned.
    to_error: Option<ToError>,
    /// The device may be working on a kernel client's requests.
    active: Atomic<bool>,
}

impl<'a, M: Send + 'static> QpHandle<'a, M> {
    pub(crate) fn new(handle: Handle<'a, DestroyQp, M>, to_error: Option<ToError>) -> Self {
        Self {
            handle,
            to_error,
            active: Atomic::new(false),
        }
    }

    /// Runs `command`, which moves the QP to `next` if that is given. Says whether the device has
    /// done so, and not a fence. Calls must take turns.
    pub(crate) fn modify(&self, command: &impl Command, next: Option<State>) -> Result<bool> {
        self.handle.live()?;
        match next.filter(|_| self.to_error.is_some()) {
            Some(State::Error | State::Reset) => {
                self.active.store(false, Relaxed);
                return Ok(self.hardware.revoke(Submission::new(command, 0)));
            }
            Some(_) => self.active.store(true, Relaxed),
            None => {}
        }
        self.hardware.run(command).map(|_| true)
    }
}

impl<'a, M: Send + 'static> Deref for QpHandle<'a, M> {
    type Target = Handle<'a, DestroyQp, M>;

    fn deref(&self) -> &Self::Target {
        &self.handle
    }
}

impl<M: Send + 'static> Drop for QpHandle<'_, M> {
    fn drop(&mut self) {
        let Some(to_error) = self.to_error.filter(|_| self.active.load(Relaxed)) else {
            return;
        };
        if !self.confirm_destroy() {
            match self.live() {
                Ok(name) => _ = self.hardware.revoke(to_error(name)),
                Err(_) => self.hardware.fence_for(DestroyQp::OPCODE as u8),
            }
        }
    }
}
