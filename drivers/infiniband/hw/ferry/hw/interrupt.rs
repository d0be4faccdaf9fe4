// SPDX-License-Identifier: GPL-2.0

//! The handlers of the device's MSI-X vectors.

use super::{eq::EventQueue, hardware::Hardware};
use ferry_abi::event::AenqEntry;
use kernel::{
    irq::{Handler, IrqReturn},
    sync::Arc, //
};

/// Takes the asynchronous events that only one kind of device has, such as RoCE's QP events.
pub(crate) trait EventHandler: Send + Sync {
    /// Handles `event`, and returns whether it has recognized the event. This must not sleep.
    fn handle(&self, event: &AenqEntry) -> bool;
}

/// The handler of one MSI-X vector.
pub(crate) enum Interrupt<'a> {
    /// Vector 0, which signals admin completions and asynchronous events.
    Admin {
        hardware: Arc<Hardware<'a>>,
        /// This is `None` for an EFA, whose events `Hardware` handles itself.
        device_events: Option<Arc<dyn EventHandler>>,
    },
    /// A completion vector, with the event queue on which its armed CQs report new CQEs.
    Completion(Arc<EventQueue<'a>>),
}

impl Handler for Interrupt<'_> {
    fn handle(&self) -> IrqReturn {
        match self {
            Self::Admin {
                hardware,
                device_events,
            } => hardware.handle_interrupt(|event| match device_events {
                Some(handler) => handler.handle(event),
                None => false,
            }),
            Self::Completion(eq) => eq.handle_interrupt(),
        }
        IrqReturn::Handled
    }
}
