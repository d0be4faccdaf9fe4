// SPDX-License-Identifier: GPL-2.0

//! Looks after a bound device: acts on its late answers, and starts it again after a fence.

use crate::{
    hw::{
        registers::{Function, Registers},
        shutdown::Shutdown,
    },
    instance::{Instance, Kind}, //
};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex}, //
};
use rdma::support::Job;

/// How often one binding tries to start its device again.
const MAX_RESTARTS: u32 = 5;
/// The periods between a fence and the restart, in which clients hear of the fatal error.
const DELAY: u32 = 2;

struct State<'a> {
    /// `None` after a restart that has failed.
    instance: Option<Instance<'a>>,
    restarts: u32,
    /// The periods since the device was stopped.
    waited: u32,
}

#[pin_data]
pub(crate) struct Recovery<'a> {
    #[pin]
    state: Mutex<State<'a>>,
    function: Arc<Function<'a>>,
    pub(crate) shutdown: Arc<Shutdown<'a>>,
    kind: Kind,
}

impl<'a> Recovery<'a> {
    pub(crate) fn new(
        function: Arc<Function<'a>>,
        shutdown: Arc<Shutdown<'a>>,
        kind: Kind,
        instance: Instance<'a>,
    ) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            state <- new_mutex!(State { instance: Some(instance), restarts: 0, waited: 0 }),
            function,
            shutdown,
            kind,
        })
    }

    fn restart(&self) -> Result<Instance<'a>> {
        self.shutdown.resume_function()?;
        let registers = Registers::new(&self.function)?;
        let basics = registers.start()?;
        Instance::new(
            self.function.pci,
            self.kind,
            registers,
            &basics,
            &self.shutdown,
        )
    }
}

impl Job for Recovery<'_> {
    const PERIOD_MS: u32 = 500;

    fn run(&self) -> bool {
        if self.shutdown.has_run() {
            return false;
        }
        let (state, pci) = (&mut *self.state.lock(), self.function.pci);
        if let Some(Instance { hardware, .. }) = &state.instance {
            hardware.retry_parked();
            hardware.fence_if_idle();
            if hardware.is_unfenceable() || !hardware.is_stopped() {
                return true;
            }
        }
        state.waited += 1;
        if state.waited <= DELAY {
            return true;
        }
        (state.instance, state.waited) = (None, 0);
        if state.restarts == MAX_RESTARTS {
            dev_err!(
                pci,
                "giving up on the device after {} restarts; unbind and bind it to try again\n",
                MAX_RESTARTS
            );
            return false;
        }
        state.restarts += 1;
        match self.restart() {
            Ok(instance) => {
                dev_warn!(
                    pci,
                    "restarted the device ({} of {})\n",
                    state.restarts,
                    MAX_RESTARTS
                );
                state.instance = Some(instance);
            }
            Err(why) => dev_err!(pci, "cannot restart the device: {:?}\n", why),
        }
        true
    }
}
