// SPDX-License-Identifier: GPL-2.0

//! The device from one reset to the next: its interrupts, its queues and its registration.

use crate::{
    efa,
    hw::{
        eq::EventQueue,
        features::Features,
        hardware::{FenceListener, Hardware},
        interrupt::{EventHandler, Interrupt},
        registers::{Basics, Registers},
        shutdown::{ResetOnShutdown, Shutdown},
    },
    roce,
    verbs::device::Ferry, //
};
use ferry_abi::event::AenqGroup;
use kernel::{device::Bound, pci, prelude::*, sync::Arc};
use rdma::support::{self, MsixVectors};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Efa,
    Roce,
}

#[expect(dead_code, reason = "it is kept to keep the device registered")]
enum Registration<'a> {
    Efa(rdma::Registration<'a, efa::Efa<'a>>),
    Roce(rdma::Registration<'a, roce::Roce<'a>>),
}

/// The fields are dropped in this order.
pub(crate) struct Instance<'a> {
    _registration: Registration<'a>,
    _reset_on_shutdown: ResetOnShutdown<'a>,
    pub(crate) hardware: Arc<Hardware<'a>>,
    /// The last handler to go holds the last reference to the hardware, which is then reset.
    _interrupts: MsixVectors<'a, Interrupt<'a>>,
}

fn register<'a, T: rdma::Operations>(
    builder: rdma::Builder<'a, T>,
    name: &CStr,
) -> Result<rdma::Registration<'a, T>> {
    #[expect(unsafe_code)]
    // SAFETY: It goes into an instance, which is dropped at unbind at the latest.
    unsafe {
        builder.register(name)
    }
}

impl<'a> Instance<'a> {
    /// Sets up and registers a device that has just been reset.
    pub(crate) fn new(
        pci: &'a pci::Device<Bound>,
        kind: Kind,
        registers: Registers<'a>,
        basics: &Basics,
        shutdown: &Arc<Shutdown<'a>>,
    ) -> Result<Self> {
        #[expect(unsafe_code)]
        // SAFETY: It is dropped here or with the instance, and so at unbind at the latest.
        let mut interrupts = unsafe { MsixVectors::new(pci, 1 + support::num_online_cpus()) }?;
        let hardware = Hardware::new(pci, registers, basics)?;
        let reset_on_shutdown = ResetOnShutdown::new(shutdown, &hardware)?;
        let events = (kind == Kind::Roce).then(roce::Events::new).transpose()?;
        let handler = events.clone().map(|it| -> Arc<dyn EventHandler> { it });
        interrupts.push(c"ferry-admin", Interrupt::Admin(hardware.clone(), handler))?;
        hardware.start();

        let groups = if kind == Kind::Roce {
            ferry_abi::roce::event::GROUPS
        } else {
            AenqGroup::EFA_GROUPS
        };
        let driver_major = match kind {
            Kind::Efa => 0,
            Kind::Roce => ferry_abi::roce::VERSION,
        };
        let features = Features::read(&hardware, basics.dma_width, groups, driver_major)?;
        let (mut eqs, mut listeners) = (KVec::new(), KVec::<Arc<dyn FenceListener>>::new());
        while let Some(vector) = interrupts
            .next_free()
            .filter(|_| eqs.len() < features.max_eq)
        {
            let eq = EventQueue::new(&hardware, &features, vector)?;
            interrupts.push(c"ferry-completion", Interrupt::Completion(eq.clone()))?;
            eq.arm();
            listeners.push(eq.listeners.clone(), GFP_KERNEL)?;
            eqs.push(eq, GFP_KERNEL)?;
        }
        if let Some(events) = &events {
            listeners.push(events.clone(), GFP_KERNEL)?;
        }
        hardware.set_fence_listeners(listeners);

        let registration = if let Some(events) = events {
            let specific =
                roce::Specific::new(&hardware, features.device.supported_features, events)?;
            let roce = Ferry::new(hardware.clone(), features, eqs, specific)?;
            Registration::Roce(register(roce::builder(roce)?, c"ferry_%d")?)
        } else {
            let efa = Ferry::new(
                hardware.clone(),
                features,
                eqs,
                efa::Specific::new(&hardware)?,
            )?;
            Registration::Efa(register(efa::builder(efa)?, c"efa_%d")?)
        };
        Ok(Self {
            _registration: registration,
            _reset_on_shutdown: reset_on_shutdown,
            hardware,
            _interrupts: interrupts,
        })
    }
}

impl Drop for Instance<'_> {
    fn drop(&mut self) {
        self.hardware.prepare_to_leave();
    }
}
