// SPDX-License-Identifier: GPL-2.0

//! A queue pair in the device, and what it takes to be sure that the device has stopped it.

use crate::hw::{handle::Handle, routes::AnyRoute};
use core::ops::Deref;
use ferry_abi::admin::{AqEntry, Command, DestroyQp};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed}, //
};
use rdma::qp::State;

/// Makes the command that moves a QP to the error state.
pub(crate) type ToError = fn(&DestroyQp) -> AqEntry;

/// A QP that the device may be working on is parked only if no one takes it for stopped.
///
/// A kernel client frees its buffers whatever a verb returns. So its QP is parked only in the error
/// state or in reset, and the device is fenced if it confirms neither those nor the destroy.
///
/// A process is told when a destroy fails, except when it closes its file or destroys an XRC
/// target, where the core takes no error. A failure there fences the device too, unless the process
/// is ending.
pub(crate) struct QpHandle<'a, M: Send + 'static> {
    handle: Handle<'a, DestroyQp, M>,
    /// `None` for a process's QP, whose memory is pinned.
    to_error: Option<ToError>,
    /// The device may be moving data for the QP, and its owner has not been refused a destroy.
    must_stop: Atomic<bool>,
    /// The QP keeps a device that has lost its admin queue from being fenced.
    active: Atomic<bool>,
}

/// Whether a QP in `state` can send or receive.
fn moves_data(state: State) -> bool {
    !matches!(state, State::Reset | State::Init | State::Err)
}

/// Whether the calling thread belongs to a process that goes on using its memory. A process that is
/// ending gives up its address space before its files.
fn caller_lives_on() -> bool {
    current!().mm().is_some()
}

impl<'a, M: Send + 'static> QpHandle<'a, M> {
    pub(crate) fn new(handle: Handle<'a, DestroyQp, M>, to_error: Option<ToError>) -> Self {
        Self {
            handle,
            to_error,
            must_stop: Atomic::new(false),
            active: Atomic::new(false),
        }
    }

    /// Says whether the QP has traffic that is worth keeping the device from a fence for.
    pub(crate) fn set_active(&self, active: bool) {
        if self.active.xchg(active, Relaxed) != active {
            self.hardware.count_active_qp(active);
        }
    }

    /// Runs `command`, which moves the QP to `next` if that is given. Says whether the device has
    /// done so, and not a fence. Calls must take turns.
    pub(crate) fn modify(&self, command: &impl Command, next: Option<State>) -> Result<bool> {
        self.handle.live()?;
        match next {
            Some(State::Err | State::Reset) => return self.stop(command),
            Some(state) if moves_data(state) => {
                // A command that times out may be carried out all the same.
                self.must_stop.store(true, Relaxed);
                self.hardware.run(command)?;
                self.set_active(true);
            }
            _ => self.hardware.run(command).map(drop)?,
        }
        Ok(true)
    }

    /// Runs a `command` that moves the QP to the error state or to reset.
    fn stop(&self, command: &impl Command) -> Result<bool> {
        let result = match self.to_error {
            Some(_) => Ok(self.hardware.revoke(AqEntry::new(command, 0))),
            None => self.hardware.run(command).map(|_| true),
        };
        if result.is_ok() {
            self.must_stop.store(false, Relaxed);
        }
        // Without an admin queue only a fence can stop the QP, so the QP must not hold that off.
        if result.is_ok() || self.hardware.admin.is_closed() {
            self.set_active(false);
        }
        result
    }

    /// Destroys the QP for a process. Its events go on along `routes` unless that succeeds.
    pub(crate) fn try_destroy(&self, routes: &[&dyn AnyRoute]) -> Result {
        self.must_stop.store(false, Relaxed);
        let result = self.handle.try_destroy_routed(routes);
        if result.is_ok() || !self.hardware.admin.is_closed() {
            return result;
        }
        // If this was the last active QP, the second try fences the device and succeeds.
        self.set_active(false);
        self.handle.try_destroy_routed(routes)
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
        self.set_active(false);
        let has_owner = self.to_error.is_some() || caller_lives_on();
        if !has_owner || !self.must_stop.load(Relaxed) || self.confirm_destroy() {
            return;
        }
        match (self.to_error, self.live()) {
            (Some(to_error), Ok(name)) => _ = self.hardware.revoke(to_error(name)),
            _ => self
                .hardware
                .reset_after_unconfirmed(DestroyQp::OPCODE as u8),
        }
    }
}
