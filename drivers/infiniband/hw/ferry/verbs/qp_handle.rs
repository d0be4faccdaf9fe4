// SPDX-License-Identifier: GPL-2.0

//! [`QpHandle`], which makes sure that the device has stopped a QP when its owner believes so.
//!
//! When the device refuses or does not answer the destroy of an object, the destroy can usually be
//! *deferred*: the driver keeps the object's memory, and finishes the destroy later. A running QP
//! also writes to its owner's buffers, which the driver cannot keep:
//!
//! - A kernel client frees its buffers whatever a verb returns. So the destroy of its QP is
//!   deferred only if the QP moves no data, as in the error or the reset state. If the device
//!   confirms neither the destroy nor a move to the error state, the device is reset.
//! - A process is told when a destroy fails, and then knows that its QP still runs. But the RDMA
//!   core cannot report a failure when a process closes the device or destroys an XRC target QP.
//!   Such a failure resets the device too, unless the process is exiting.
//!
//! A `Handle<D, M>` owns an object in the device, the admin command `D` that destroys the object,
//! and the memory `M` that the object uses. `Handle::live` returns that command, which holds the
//! object's number, unless the object may have been destroyed.

use crate::hw::{
    handle::Handle,
    routes::AnyRoute, //
};
use core::ops::Deref;
use ferry_abi::admin::{
    AqEntry,
    Command,
    DestroyQp, //
};
use kernel::{
    prelude::*,
    sync::atomic::{
        Atomic,
        Relaxed, //
    }, //
};
use rdma::qp::State;

/// Returns the command that moves a QP to the error state. The argument holds the QP's number.
type ToErrorCommand = fn(&DestroyQp) -> AqEntry;

/// How a change to a QP has taken effect.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Modified {
    /// The device has confirmed the command.
    Confirmed,
    /// The device did not confirm that it had stopped the QP, and has been reset.
    ByDeviceReset,
}

/// A QP in the device, with the memory `M` of its rings.
pub(crate) struct QpHandle<'a, M: Send + 'static> {
    handle: Handle<'a, DestroyQp, M>,
    /// Builds the command that stops a kernel client's QP whose destroy has failed. This is `None`
    /// for a process's QP.
    to_error_command: Option<ToErrorCommand>,
    /// The QP may be moving data, and its owner has not been told of a failed destroy. So a drop
    /// must stop the QP, and cannot just defer the destroy.
    must_stop: Atomic<bool>,
    /// The QP is counted as active. A device whose admin queue is closed is not reset while it has
    /// an active QP, so that running programs can finish.
    is_active: Atomic<bool>,
}

/// Returns whether a QP in `state` can send or receive.
fn moves_data(state: State) -> bool {
    !matches!(state, State::Reset | State::Init | State::Err)
}

/// Returns whether the calling thread belongs to a process that is not exiting.
fn caller_is_live_process() -> bool {
    // A process that is exiting gives up its address space before its files are closed.
    current!().mm().is_some()
}

impl<'a, M: Send + 'static> QpHandle<'a, M> {
    /// Takes over a process's QP, which must be in the reset state.
    pub(crate) fn for_user(handle: Handle<'a, DestroyQp, M>) -> Self {
        Self {
            handle,
            to_error_command: None,
            must_stop: Atomic::new(false),
            is_active: Atomic::new(false),
        }
    }

    /// Takes over a kernel client's QP, which must be in the reset state.
    pub(crate) fn for_kernel(
        handle: Handle<'a, DestroyQp, M>,
        to_error_command: ToErrorCommand,
    ) -> Self {
        let mut qp = Self::for_user(handle);
        qp.to_error_command = Some(to_error_command);
        qp
    }

    fn is_kernel(&self) -> bool {
        self.to_error_command.is_some()
    }

    /// Sets whether the QP has traffic for whose sake a reset of the device should wait.
    pub(crate) fn set_active(&self, is_active: bool) {
        let was_active = self.is_active.xchg(is_active, Relaxed);
        if was_active != is_active {
            self.hardware.count_active_qp(is_active);
        }
    }

    /// Runs a `command` that modifies the QP. `next_state` is the state that it sets, if any.
    ///
    /// The caller must serialize the calls for one QP.
    pub(crate) fn modify(
        &self,
        command: &impl Command,
        next_state: Option<State>,
    ) -> Result<Modified> {
        // This fails if an earlier destroy may have freed the QP's number for another QP.
        self.handle.live()?;
        match next_state {
            Some(State::Err | State::Reset) => return self.stop(command),
            Some(state) if moves_data(state) => {
                // `must_stop` is set first, because a command that times out may still be carried
                // out.
                self.must_stop.store(true, Relaxed);
                self.hardware.run(command)?;
                self.set_active(true);
            }
            _ => {
                self.hardware.run(command)?;
            }
        }
        Ok(Modified::Confirmed)
    }

    /// Runs a `command` that moves the QP to the error or the reset state.
    fn stop(&self, command: &impl Command) -> Result<Modified> {
        let result = if self.is_kernel() {
            // `revoke` resets the device unless the device confirms the command.
            let is_confirmed = self
                .hardware
                .revoke(AqEntry::new(command, AqEntry::NO_FLAGS));
            if is_confirmed {
                Ok(Modified::Confirmed)
            } else {
                Ok(Modified::ByDeviceReset)
            }
        } else {
            self.hardware.run(command).map(|_| Modified::Confirmed)
        };
        if result.is_ok() {
            self.must_stop.store(false, Relaxed);
        }
        // With the admin queue closed, only a device reset can stop the QP. So the QP stops
        // counting as active, which would delay that reset.
        if result.is_ok() || self.hardware.admin.is_closed() {
            self.set_active(false);
        }
        result
    }

    /// Destroys the QP for a process. `routes` are the QP's entries in the tables that deliver its
    /// events, which go on working after a failure.
    pub(crate) fn try_destroy(&self, routes: &[&dyn AnyRoute]) -> Result {
        // The process is told if this destroy fails, so dropping the QP later need not reset the
        // device.
        self.must_stop.store(false, Relaxed);
        let result = self.handle.try_destroy_routed(routes);
        if result.is_ok() || !self.hardware.admin.is_closed() {
            return result;
        }
        // If this was the last active QP, the second attempt resets the device and succeeds.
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
        let owner_reuses_buffers = self.is_kernel() || caller_is_live_process();
        if !owner_reuses_buffers || !self.must_stop.load(Relaxed) {
            return;
        }
        // `confirm_destroy` tries the destroy up to twice, and returns whether the QP is gone.
        let is_destroyed = self.confirm_destroy();
        if is_destroyed {
            return;
        }
        match (self.to_error_command, self.live()) {
            (Some(to_error_command), Ok(destroy)) => {
                // This resets the device unless the device confirms the error state. The drop of
                // the handle then tries the destroy again, and defers it if need be.
                self.hardware.revoke(to_error_command(destroy));
            }
            _ => self
                .hardware
                .reset_after_unconfirmed(DestroyQp::OPCODE as u8),
        }
    }
}
