// SPDX-License-Identifier: GPL-2.0

//! Stops the device's DMA for a reboot or a kexec, even in the middle of a restart.
//!
//! A *restart* is the driver's recovery after a device reset, which `crate::recovery` carries out.
//! A restart unregisters and registers the device, and so waits for kernel clients, possibly
//! forever. Therefore a shutdown does not wait for a restart. The shutdown only keeps the restart
//! from turning bus mastering on again.

use super::{hardware::Hardware, registers::PciFunction};
use ferry_abi::regs::ResetReason;
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex}, //
};

struct State<'a> {
    has_shut_down: bool,
    /// The device that a shutdown has to reset. This is `None` in the middle of a restart, or after
    /// one that has failed. A shutdown then only turns bus mastering off.
    hardware: Option<Arc<Hardware<'a>>>,
}

/// What the PCI driver's shutdown callback needs of a bound device.
#[pin_data]
pub(crate) struct Shutdown<'a> {
    /// This lock is never held while waiting for a kernel client or for an admin command.
    #[pin]
    state: Mutex<State<'a>>,
    function: Arc<PciFunction<'a>>,
}

/// While this exists, a shutdown resets the [`Hardware`] that it was created for.
pub(crate) struct ResetOnShutdown<'a>(Arc<Shutdown<'a>>);

impl<'a> Shutdown<'a> {
    pub(crate) fn new(function: Arc<PciFunction<'a>>) -> Result<Arc<Self>> {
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
            hardware.reset(ResetReason::Shutdown);
        }
        self.function.stop_dma();
    }

    pub(crate) fn has_run(&self) -> bool {
        self.state.lock().has_shut_down
    }

    /// Turns bus mastering on again for a restart, unless the machine is shutting down.
    pub(crate) fn resume_dma(&self) -> Result {
        let state = self.state.lock();
        if state.has_shut_down {
            return Err(ENODEV);
        }
        self.function.resume_dma()
    }
}

impl<'a> ResetOnShutdown<'a> {
    /// Fails if the machine is already shutting down.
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
