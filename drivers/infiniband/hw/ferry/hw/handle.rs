// SPDX-License-Identifier: GPL-2.0

//! [`Handle`], which owns an object in the device and the memory that the object uses.
//!
//! Memory must not be freed while the device can still write to it. Keeping the object and its
//! memory in one value enforces that rule on every path: the memory is released only after the
//! object's destruction is certain.
//!
//! An admin command in flight occupies a *slot* of the admin queue, in which its completion arrives
//! even after a timeout. A destroy command that the device refuses or does not answer is
//! *deferred*: the driver keeps the object's memory, and finishes the destroy later.
//! `hardware/deferred.rs`, beside this file, does that.

use super::{
    admin::Slot,
    hardware::{succeeded, Awaiting, CommandError, Hardware, ParentIds},
    routes::AnyRoute, //
};
use ferry_abi::admin::{AcqEntry, AqEntry, Command};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, //
    },
};

/// An admin command that creates an object.
pub(crate) trait Create: Command {
    /// The command that destroys such an object.
    type Destroy: Command;

    /// Returns the command that destroys the object which this command has created.
    fn destroy_command(&self, reply: &Self::Reply) -> Self::Destroy;

    /// Returns the objects that must outlive the new one, such as a QP's PD and CQs.
    fn parents(&self) -> ParentIds {
        ParentIds::default()
    }
}

/// Returns the command that destroys a new object. `create` is the encoded command of type `C` that
/// has created the object, and `completion` is its completion.
fn raw_destroy_command<C: Create>(create: &AqEntry, completion: &AcqEntry) -> Option<AqEntry> {
    let create = create.command::<C>().ok()?;
    let destroy = create.destroy_command(&completion.reply::<C>());
    Some(AqEntry::new(&destroy, AqEntry::NO_FLAGS))
}

/// The form in which a [`Handle`] stores [`Create::parents`].
///
/// MRs, of which there can be very many, use a smaller form than [`ParentIds`].
pub(crate) trait Parents {
    fn ids(&self) -> ParentIds;
}

impl Parents for ParentIds {
    fn ids(&self) -> ParentIds {
        *self
    }
}

/// The handle of the object that the command `C` has created, and the command's reply.
pub(crate) type Created<'a, C, M> = (Handle<'a, <C as Create>::Destroy, M>, <C as Command>::Reply);

/// What the driver knows of an object in the device.
#[derive(Clone, Copy, PartialEq)]
enum State {
    Live,
    /// The device has confirmed the destroy.
    Destroyed,
    /// The device has given the object an impossible number, such as that of another object. So no
    /// destroy may be sent for that number.
    BadNumber,
    /// A destroy was sent, and has no completion yet. The handle keeps that command's admin slot,
    /// as an index from [`Slot::into_raw`].
    DestroyUnanswered {
        slot: u8,
    },
}

/// A [`State`] that can be changed through a shared reference.
///
/// The cell needs no lock, because the RDMA core lets nothing else use an object that is being
/// destroyed.
struct StateCell(Atomic<i16>);

impl StateCell {
    // The values from 0 on are the slots of `State::DestroyUnanswered`.
    const LIVE: i16 = -1;
    const DESTROYED: i16 = -2;
    const BAD_NUMBER: i16 = -3;

    fn live() -> Self {
        Self(Atomic::new(Self::LIVE))
    }

    fn get(&self) -> State {
        match self.0.load(Relaxed) {
            Self::LIVE => State::Live,
            Self::DESTROYED => State::Destroyed,
            Self::BAD_NUMBER => State::BadNumber,
            slot => State::DestroyUnanswered { slot: slot as u8 },
        }
    }

    fn set(&self, state: State) {
        let value = match state {
            State::Live => Self::LIVE,
            State::Destroyed => Self::DESTROYED,
            State::BadNumber => Self::BAD_NUMBER,
            State::DestroyUnanswered { slot } => slot.into(),
        };
        self.0.store(value, Relaxed);
    }
}

/// An object in the device, with the memory `M` that the device reaches through it.
///
/// Dropping the handle destroys the object with the command `D`, and only then releases the memory.
/// If the device does not confirm the destroy, [`Hardware::defer_release`] keeps the memory.
pub(crate) struct Handle<'a, D: Command, M: Send + 'static = (), P: Parents = ParentIds> {
    pub(crate) hardware: Arc<Hardware<'a>>,
    /// The command that destroys the object. The object's number is kept only in this command.
    pub(crate) destroy: D,
    pub(crate) parents: P,
    state: StateCell,
    /// This is `None` only during the drop, which has to move the memory out.
    memory: Option<M>,
}

impl<'a, D: Command, M: Send + 'static> Handle<'a, D, M> {
    /// Runs `command`, which creates an object that gives the device access to `memory`.
    pub(crate) fn create<C: Create<Destroy = D>>(
        hardware: &Arc<Hardware<'a>>,
        command: &C,
        memory: M,
    ) -> Result<(Self, C::Reply)> {
        // There is no page list, and so the command has no flags.
        Self::create_with_page_list(hardware, command, (), 0, memory, command.parents())
    }
}

impl<'a, D: Command, M: Send + 'static, P: Parents> Handle<'a, D, M, P> {
    /// Runs `command`, which points to a `page_list`, and creates an object that gives the device
    /// access to `memory`.
    ///
    /// The device reads the list only while it carries out the command, so the handle does not keep
    /// the list. `command_flags` tell the device which form the list has.
    pub(crate) fn create_with_page_list<C: Create<Destroy = D>>(
        hardware: &Arc<Hardware<'a>>,
        command: &C,
        page_list: impl Send + 'static,
        command_flags: u8,
        memory: M,
        parents: P,
    ) -> Result<(Self, C::Reply)> {
        let create = AqEntry::new(command, command_flags);
        let reply = match hardware.execute(create) {
            Ok(completion) => completion.reply::<C>(),
            Err(CommandError::Unanswered(slot, error)) => {
                // The device may yet create the object, which must then be destroyed.
                let awaiting = Awaiting::CreateCompletion {
                    slot,
                    create,
                    destroy_command: raw_destroy_command::<C>,
                };
                hardware.defer_release(awaiting, parents.ids(), (page_list, memory));
                return Err(error);
            }
            Err(error) => return Err(error.into()),
        };
        let handle = Self {
            hardware: hardware.clone(),
            destroy: command.destroy_command(&reply),
            parents,
            state: StateCell::live(),
            memory: Some(memory),
        };
        Ok((handle, reply))
    }

    pub(crate) fn memory(&self) -> Result<&M> {
        self.memory.as_ref().ok_or(ENODEV)
    }

    pub(crate) fn memory_mut(&mut self) -> Result<&mut M> {
        self.memory.as_mut().ok_or(ENODEV)
    }

    /// Returns the completion of a destroy that had timed out, if it has arrived since.
    fn late_destroy_completion(&self) -> Option<AcqEntry> {
        match self.state.get() {
            State::DestroyUnanswered { slot } => self.hardware.admin.completion(slot),
            _ => None,
        }
    }

    /// Returns the destroy command, and with it the object's number, for use in another command.
    ///
    /// This fails if the object may have been destroyed, because the device may then have given the
    /// number to another object.
    pub(crate) fn live(&self) -> Result<&D> {
        let destroy_was_refused = self
            .late_destroy_completion()
            .is_some_and(|completion| !succeeded(&completion));
        if self.state.get() == State::Live || destroy_was_refused {
            Ok(&self.destroy)
        } else {
            Err(ENOENT)
        }
    }

    /// Returns whether the device has confirmed that the object is destroyed.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(crate) fn is_destroyed(&self) -> bool {
        if self.state.get() == State::Destroyed {
            return true;
        }
        self.late_destroy_completion()
            .is_some_and(|completion| succeeded(&completion))
    }

    /// Records that the device has given the object an impossible number, and returns the error for
    /// the verb. `field` names that number in the log.
    ///
    /// No destroy is ever sent for that number, so the object's memory is kept until the device is
    /// reset.
    pub(crate) fn reject_number(&self, field: &str) -> Error {
        self.state.set(State::BadNumber);
        self.hardware.reject_reply(field)
    }

    /// Sends the destroy command, unless an earlier one has succeeded or is still unanswered.
    ///
    /// Returns `None` if the command cannot be sent yet, because an object whose destroy was
    /// deferred still uses this one.
    fn send_destroy(&self) -> Option<Result<(), CommandError>> {
        match self.state.get() {
            State::Live => {}
            State::Destroyed => return Some(Ok(())),
            State::BadNumber => return Some(Err(CommandError::NotSent)),
            State::DestroyUnanswered { slot } => {
                self.state.set(State::Live);
                let slot = Slot::from_raw(&self.hardware.admin, slot);
                match slot.completion() {
                    None => return Some(Err(CommandError::Unanswered(slot, ETIME))),
                    Some(completion) if succeeded(&completion) => return Some(Ok(())),
                    // The device has refused that destroy, so it is safe to send another.
                    Some(_) => {}
                }
            }
        }
        self.hardware
            .destroy(AqEntry::new(&self.destroy, AqEntry::NO_FLAGS))
    }

    /// Destroys the object for a caller that can be told of a failure.
    ///
    /// This succeeds only once the device can reach nothing through the object, because it has
    /// confirmed the destroy or has been reset. The error is `EBUSY` if an object whose destroy was
    /// deferred still uses this one, and `ENODEV` if the admin queue is closed.
    pub(crate) fn try_destroy(&self) -> Result {
        self.try_destroy_or(EINVAL)
    }

    /// Does what [`Self::try_destroy`] does, but fails with `busy_error` if the device reports that
    /// the object is in use.
    pub(crate) fn try_destroy_or(&self, busy_error: Error) -> Result {
        let error = match self.send_destroy() {
            Some(Ok(())) => {
                self.state.set(State::Destroyed);
                return Ok(());
            }
            Some(Err(CommandError::Unanswered(slot, error))) => {
                let slot = slot.into_raw();
                self.state.set(State::DestroyUnanswered { slot });
                error
            }
            Some(Err(error)) => error.into_errno(busy_error),
            None => EBUSY,
        };
        if !self.hardware.admin.is_closed() {
            return Err(error);
        }
        // With the admin queue closed, only a reset can destroy the object.
        self.hardware.reset_if_idle();
        if self.hardware.is_reset() {
            Ok(())
        } else {
            Err(ENODEV)
        }
    }

    /// Does what [`Self::try_destroy`] does, for an object that has events. `routes` are its
    /// entries in the tables by which interrupt handlers find an object from its number.
    ///
    /// The device may reuse the object's number before this returns, so the routes are first marked
    /// as replaceable by a new object. If the destroy is refused, the routes go on delivering
    /// events.
    pub(crate) fn try_destroy_routed(&self, routes: &[&dyn AnyRoute]) -> Result {
        for route in routes {
            route.set_replaceable(true);
        }
        let result = self.try_destroy();
        let may_be_destroyed = self.live().is_err();
        for route in routes {
            route.set_replaceable(may_be_destroyed);
        }
        result
    }

    /// Destroys an object whose destroy cannot be deferred, and returns whether the object is gone.
    ///
    /// After a failure the caller has to reset the device. So a refused destroy is sent once more,
    /// and one that has timed out is waited for a second time.
    pub(crate) fn confirm_destroy(&self) -> bool {
        if self.try_destroy().is_ok() {
            return true;
        }
        if let State::DestroyUnanswered { slot } = self.state.get() {
            let slot = Slot::from_raw(&self.hardware.admin, slot);
            self.hardware.wait_for_late_completion(&slot);
            // `self.state` still has the slot's index, so the slot must stay in use.
            slot.into_raw();
        }
        self.try_destroy().is_ok()
    }
}

impl<D: Command, M: Send + 'static, P: Parents> Drop for Handle<'_, D, M, P> {
    fn drop(&mut self) {
        let destroy = AqEntry::new(&self.destroy, AqEntry::NO_FLAGS);
        let awaiting = match self.send_destroy() {
            Some(Ok(())) => return,
            Some(Err(error)) => Awaiting::after_failed_destroy(destroy, error),
            None => Awaiting::Retry(destroy),
        };
        self.hardware
            .defer_release(awaiting, self.parents.ids(), self.memory.take());
    }
}
