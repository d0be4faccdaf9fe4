// SPDX-License-Identifier: GPL-2.0

//! The handlers of the device's vectors.

use super::{eq::EventQueue, hardware::Hardware};
use ferry_abi::event::AenqEntry;
use kernel::{
    irq::{Handler, IrqReturn},
    sync::Arc, //
};

/// Takes the asynchronous events that only one kind of device has.
pub(crate) trait EventHandler: Send + Sync {
    /// Says whether the event makes sense. It must not sleep.
    fn handle(&self, event: &AenqEntry) -> bool;
}

/// What a vector is for.
pub(crate) enum Interrupt<'a> {
    Admin(Arc<Hardware<'a>>, Option<Arc<dyn EventHandler>>),
    Completion(Arc<EventQueue<'a>>),
}

impl Handler for Interrupt<'_> {
    fn handle(&self) -> IrqReturn {
        match self {
            Self::Admin(hardware, own) => {
                hardware.handle_interrupt(|event| own.as_ref().is_some_and(|own| own.handle(event)))
            }
            Self::Completion(eq) => eq.handle_interrupt(),
        }
        IrqReturn::Handled
    }
}
