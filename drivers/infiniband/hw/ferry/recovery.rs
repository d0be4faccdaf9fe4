// SPDX-License-Identifier: GPL-2.0

//! The periodic work that looks after a bound device.
//!
//! The work finishes the destroy commands that the device has refused or left unanswered. And when
//! the device has had to be reset, the work unregisters the device, sets it up anew, and registers
//! it again. Those three steps are called a *restart*.
//!
//! An *instance* is the registered device from one reset to the next.

use crate::{
    hw::{
        registers::{PciFunction, Registers},
        shutdown::Shutdown,
    },
    instance::{DeviceType, Instance}, //
};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex}, //
};
use rdma::support::Job;

/// How many restarts are tried while the driver is bound. Those that succeed count too.
const MAX_RESTARTS: u32 = 5;
/// How many periods of this work pass between a reset and the restart, so that the `rdma` crate can
/// first send `IB_EVENT_DEVICE_FATAL` to kernel clients and processes.
const RESTART_DELAY_PERIODS: u32 = 2;

/// The present instance, and the counts that decide when and whether the device is restarted.
struct State<'a> {
    /// This is `None` after a restart that has failed.
    instance: Option<Instance<'a>>,
    restarts: u32,
    periods_since_reset: u32,
}

/// Owns a bound device's present [`Instance`], and replaces it after a reset.
#[pin_data]
pub(crate) struct Recovery<'a> {
    #[pin]
    state: Mutex<State<'a>>,
    function: Arc<PciFunction<'a>>,
    pub(crate) shutdown: Arc<Shutdown<'a>>,
    device_type: DeviceType,
}

impl<'a> Recovery<'a> {
    pub(crate) fn new(
        function: Arc<PciFunction<'a>>,
        shutdown: Arc<Shutdown<'a>>,
        device_type: DeviceType,
        instance: Instance<'a>,
    ) -> impl PinInit<Self, Error> {
        let state = State {
            instance: Some(instance),
            restarts: 0,
            periods_since_reset: 0,
        };
        try_pin_init!(Self {
            state <- new_mutex!(state),
            function,
            shutdown,
            device_type,
        })
    }

    fn new_instance(&self) -> Result<Instance<'a>> {
        self.shutdown.resume_dma()?;
        let registers = Registers::new(&self.function)?;
        let caps = registers.reset_and_read_caps()?;
        Instance::new(
            self.function.pci,
            self.device_type,
            registers,
            &caps,
            &self.shutdown,
        )
    }

    /// Tries one restart, and logs the outcome. The old instance must already be gone.
    fn restart(&self, state: &mut State<'a>) {
        let pci = self.function.pci;
        state.restarts += 1;
        match self.new_instance() {
            Ok(instance) => {
                dev_warn!(
                    pci,
                    "restarted the device ({} of {})\n",
                    state.restarts,
                    MAX_RESTARTS
                );
                state.instance = Some(instance);
            }
            Err(error) => dev_err!(pci, "cannot restart the device: {:?}\n", error),
        }
    }
}

impl Job for Recovery<'_> {
    const PERIOD_MS: u32 = 500;

    /// Returns whether the work should run again.
    fn run(&self) -> bool {
        if self.shutdown.has_run() {
            return false;
        }
        let mut state = self.state.lock();
        if let Some(Instance { hardware, .. }) = &state.instance {
            hardware.retry_deferred();
            // A device whose admin queue has been closed is reset here, once it has no active QP.
            hardware.reset_if_idle();
            // A device whose reset has failed may still do DMA, so it is never restarted.
            if !hardware.is_reset() {
                return true;
            }
        }

        state.periods_since_reset += 1;
        if state.periods_since_reset <= RESTART_DELAY_PERIODS {
            return true;
        }
        // Dropping the instance unregisters the device.
        state.instance = None;
        state.periods_since_reset = 0;
        if state.restarts == MAX_RESTARTS {
            dev_err!(
                self.function.pci,
                "giving up on the device after {} restarts; unbind and bind it to try again\n",
                MAX_RESTARTS
            );
            return false;
        }
        self.restart(&mut state);
        true
    }
}
