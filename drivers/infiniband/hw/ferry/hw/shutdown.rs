// SPDX-License-Identifier: GPL-2.0

//! Stops a device for a shutdown, whatever its recovery is doing.
//!
//! A restart registers and unregisters the device's clients, which may take for ever. So a shutdown
//! does not wait for a restart, and only keeps it from giving the device the bus again.

use super::{hardware::Hardware, registers::Function};
use ferry_abi::regs::ResetReason;
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex}, //
};

struct State<'a> {
    has_shut_down: bool,
    /// `None` between one instance and the next.
    hardware: Option<Arc<Hardware<'a>>>,
}

#[pin_data]
pub(crate) struct Shutdown<'a> {
    /// Never held while waiting for a client or for an admin command.
    #[pin]
    state: Mutex<State<'a>>,
    function: Arc<Function<'a>>,
}

/// Has a shutdown reset an instance's hardware, until this is dropped.
pub(crate) struct ResetOnShutdown<'a>(Arc<Shutdown<'a>>);

impl<'a> Shutdown<'a> {
    pub(crate) fn new(function: Arc<Function<'a>>) -> Result<Arc<Self>> {
        let state = State {
            has_shut_down: false,
            hardware: None,
        };
        let shutdown = pin_init!(Self { state <- new_mutex!(state), function });
        Arc::pin_init(shutdown, GFP_KERNEL)
    }

    /// Stops the device's DMA for good.
    pub(crate) fn run(&self) {
        let mut state = self.state.lock();
        state.has_shut_down = true;
        if let Some(hardware) = &state.hardware {
            hardware.stop(ResetReason::Shutdown);
        }
        self.function.stop_dma();
    }

    pub(crate) fn has_run(&self) -> bool {
        self.state.lock().has_shut_down
    }

    /// Allows DMA again after a fence, unless the machine is going down.
    pub(crate) fn resume_function(&self) -> Result {
        let state = self.state.lock();
        if state.has_shut_down {
            return Err(ENODEV);
        }
        self.function.resume()
    }
}

impl<'a> ResetOnShutdown<'a> {
    /// Fails if the machine is going down already.
    pub(crate) fn new(shutdown: &Arc<Shutdown<'a>>, hardware: &Arc<Hardware<'a>>) -> Result<Self> {
        let mut state = shutdown.state.lock();
        if state.has_shut_down {
            return Err(ENODEV);
        }
        state.hardware = Some(hardware.clone());
        Ok(Self(shutdown.clone()))
    }
}

impl Drop for ResetOnShutdown<'_> {
    fn drop(&mut self) {
        self.0.state.lock().hardware = None;
    }
}
