// SPDX-License-Identifier: GPL-2.0

//! An object in the device, and the memory that the device reaches through it.

use super::{
    admin::Slot,
    hardware::{succeeded, Failure, Hardware, Names, Step},
    routes::Retire, //
};
use ferry_abi::admin::{AcqEntry, AqEntry, Command};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, //
    },
};

/// A command that makes an object.
pub(crate) trait Create: Command {
    type Destroy: Command;

    fn undo(&self, reply: &Self::Reply) -> Self::Destroy;

    /// The objects that must outlast the new one.
    fn parents(&self) -> Names {
        Names::default()
    }
}

/// The command that destroys what `submission`, a `C`, has made.
fn undo<C: Create>(submission: &AqEntry, answer: &AcqEntry) -> Option<AqEntry> {
    let destroy = submission.command::<C>().ok()?.undo(&answer.reply::<C>());
    Some(AqEntry::new(&destroy, 0))
}

/// How a handle remembers [`Create::parents`].
pub(crate) trait Parents {
    fn names(&self) -> Names;
}

impl Parents for Names {
    fn names(&self) -> Names {
        *self
    }
}

/// What the command `C` makes, and its reply.
pub(crate) type Created<'a, C, M> = (Handle<'a, <C as Create>::Destroy, M>, <C as Command>::Reply);

/// The states of a handle. The others are the slots of a destroy that is late.
const LIVE: i16 = -1;
const GONE: i16 = -2;
/// Its number is not to be believed, so nothing may be destroyed by that.
const ABANDONED: i16 = -3;

/// Dropping this destroys the object with the command `D`, and only then releases `M`.
///
/// If the device does not confirm that, both are parked.
pub(crate) struct Handle<'a, D: Command, M: Send + 'static = (), P: Parents = Names> {
    pub(crate) hardware: Arc<Hardware<'a>>,
    /// It also serves as the object's name.
    pub(crate) destroy: D,
    pub(crate) parents: P,
    /// The core lets nothing else use an object while it is being destroyed.
    state: Atomic<i16>,
    /// `None` only during the drop. This often takes no more room than an `M`.
    memory: Option<M>,
}

impl<'a, D: Command, M: Send + 'static> Handle<'a, D, M> {
    /// Runs `command`, which lends `memory` to the device.
    pub(crate) fn create<C: Create<Destroy = D>>(
        hardware: &Arc<Hardware<'a>>,
        command: &C,
        memory: M,
    ) -> Result<(Self, C::Reply)> {
        Self::create_listed(hardware, command, ((), 0), memory, command.parents())
    }
}

impl<'a, D: Command, M: Send + 'static, P: Parents> Handle<'a, D, M, P> {
    /// The same with a page list, which only the command needs, and the flags that go with that.
    pub(crate) fn create_listed<C: Create<Destroy = D>>(
        hardware: &Arc<Hardware<'a>>,
        command: &C,
        (list, flags): (impl Send + 'static, u8),
        memory: M,
        parents: P,
    ) -> Result<(Self, C::Reply)> {
        let submission = AqEntry::new(command, flags);
        let reply = match hardware.execute(submission) {
            Ok(completion) => completion.reply::<C>(),
            Err(Failure::Late(slot, why)) => {
                let step = Step::Creating(slot, submission, undo::<C>);
                hardware.park(step, parents.names(), (list, memory));
                return Err(why);
            }
            Err(failure) => return Err(failure.into()),
        };
        let handle = Self {
            hardware: hardware.clone(),
            destroy: command.undo(&reply),
            parents,
            state: Atomic::new(LIVE),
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

    /// The answer to a destroy that has timed out, if that has come since.
    fn late_answer(&self) -> Option<AcqEntry> {
        let slot = u8::try_from(self.state.load(Relaxed)).ok()?;
        self.hardware.admin.answer(slot)
    }

    /// The object's name, for a command. After a late destroy that may be another object's.
    pub(crate) fn live(&self) -> Result<&D> {
        let is_live = self.state.load(Relaxed) == LIVE;
        if is_live || self.late_answer().is_some_and(|answer| !succeeded(&answer)) {
            Ok(&self.destroy)
        } else {
            Err(ENOENT)
        }
    }

    /// Whether the device has confirmed that the object is destroyed.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(crate) fn is_destroyed(&self) -> bool {
        let is_gone = self.state.load(Relaxed) == GONE;
        is_gone || self.late_answer().is_some_and(|answer| succeeded(&answer))
    }

    /// Gives up an object whose number, the `what`, cannot be its own. Returns the verb's error.
    pub(crate) fn abandon(&self, what: &str) -> Error {
        self.state.store(ABANDONED, Relaxed);
        self.hardware.reject_reply(what)
    }

    /// Has the device destroy the object, unless it has. `None` if it cannot be asked yet.
    fn attempt(&self) -> Option<Result<(), Failure>> {
        match self.state.load(Relaxed) {
            GONE => return Some(Ok(())),
            ABANDONED => return Some(Err(Failure::NotSent)),
            LIVE => {}
            late => {
                self.state.store(LIVE, Relaxed);
                let slot = Slot::from_raw(&self.hardware.admin, late as u8);
                match slot.answer() {
                    None => return Some(Err(Failure::Late(slot, ETIME))),
                    Some(answer) if succeeded(&answer) => return Some(Ok(())),
                    Some(_) => {}
                }
            }
        }
        self.hardware.destroy(AqEntry::new(&self.destroy, 0))
    }

    /// Destroys the object for a caller that can be told of a failure.
    ///
    /// This succeeds only once the device can reach nothing through the object, because it has
    /// confirmed the destroy or has been fenced. The error is `EBUSY` if a parked object is in the
    /// way, and `ENODEV` if the admin queue is lost.
    pub(crate) fn try_destroy(&self) -> Result {
        self.try_destroy_or(EINVAL)
    }

    /// The same, with the error `busy` if the device says that the object is in use.
    pub(crate) fn try_destroy_or(&self, busy: Error) -> Result {
        let error = match self.attempt() {
            Some(Ok(())) => {
                self.state.store(GONE, Relaxed);
                return Ok(());
            }
            Some(Err(Failure::Late(slot, why))) => {
                self.state.store(slot.into_raw().into(), Relaxed);
                why
            }
            Some(Err(failure)) => failure.into_error(busy),
            None => EBUSY,
        };
        if !self.hardware.admin.is_closed() {
            return Err(error);
        }
        self.hardware.fence_if_idle();
        if self.hardware.is_fenced() {
            Ok(())
        } else {
            Err(ENODEV)
        }
    }

    /// The same for an object whose events go on along `routes` unless it is destroyed.
    pub(crate) fn try_destroy_routed(&self, routes: &[&dyn Retire]) -> Result {
        routes.iter().for_each(|route| route.set_retiring(true));
        let result = self.try_destroy();
        let retiring = self.live().is_err();
        routes.iter().for_each(|route| route.set_retiring(retiring));
        result
    }

    /// Destroys an object that cannot be parked, and says whether that has worked.
    ///
    /// A failure costs a fence, so a refused destroy is sent once more, and a late one is given a
    /// second timeout.
    pub(crate) fn confirm_destroy(&self) -> bool {
        if self.try_destroy().is_ok() {
            return true;
        }
        if let Ok(index) = u8::try_from(self.state.load(Relaxed)) {
            let slot = Slot::from_raw(&self.hardware.admin, index);
            self.hardware.await_late_answer(&slot);
            // The state goes on holding the slot.
            slot.into_raw();
        }
        self.try_destroy().is_ok()
    }
}

impl<D: Command, M: Send + 'static, P: Parents> Drop for Handle<'_, D, M, P> {
    fn drop(&mut self) {
        let destroy = AqEntry::new(&self.destroy, 0);
        let step = match self.attempt() {
            Some(Ok(())) => return,
            Some(Err(failure)) => Step::after(destroy, failure),
            None => Step::Due(destroy),
        };
        self.hardware
            .park(step, self.parents.names(), self.memory.take());
    }
}
