// SPDX-License-Identifier: GPL-2.0

//! A device from one reset to the next: its interrupts, its queues and its registration.

use crate::{
    efa,
    hw::{
        eq::EventQueue,
        features::Features,
        hardware::{Hardware, ResetListeners},
        interrupt::{EventHandler, Interrupt},
        registers::{RegisterCaps, Registers},
        shutdown::{ResetOnShutdown, Shutdown},
    },
    roce,
    verbs::device::Ferry, //
};
use ferry_abi::event::AenqGroup;
use kernel::{
    device::Bound,
    pci,
    prelude::*,
    sync::Arc, //
};
use rdma::support::{self, MsixVectors};

/// Whether a PCI function is an EFA or Ferry's emulated RoCE device.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DeviceType {
    Efa,
    Roce,
}

impl DeviceType {
    /// Returns the groups of asynchronous events that the driver handles for this device.
    fn event_groups(self) -> u32 {
        match self {
            Self::Efa => AenqGroup::EFA_GROUPS,
            Self::Roce => ferry_abi::roce::event::GROUPS,
        }
    }

    /// Returns the version that the driver reports to the device. Only the RoCE device checks the
    /// version, so an EFA is given 0.
    fn driver_version(self) -> u8 {
        match self {
            Self::Efa => 0,
            Self::Roce => ferry_abi::roce::VERSION,
        }
    }
}

/// The device's registration with the RDMA core, whose type depends on the kind of device.
#[expect(dead_code, reason = "holding it keeps the device registered")]
enum Registration<'a> {
    Efa(rdma::Registration<'a, efa::Efa<'a>>),
    Roce(rdma::Registration<'a, roce::Roce<'a>>),
}

/// A working device, registered with the RDMA core. Dropping it unregisters and resets the device.
///
/// The fields are dropped in order. So the device is unregistered first, while the admin commands
/// that destroy its objects can still be completed by their interrupt.
pub(crate) struct Instance<'a> {
    _registration: Registration<'a>,
    _reset_on_shutdown: ResetOnShutdown<'a>,
    pub(crate) hardware: Arc<Hardware<'a>>,
    /// Each handler holds a reference to the hardware. Dropping the last such reference resets the
    /// device.
    _interrupts: MsixVectors<'a, Interrupt<'a>>,
}

/// Registers a device with the RDMA core, which replaces the `%d` in `name` with a free number.
fn register<'a, T: rdma::Operations>(
    builder: rdma::Builder<'a, T>,
    name: &CStr,
) -> Result<rdma::Registration<'a, T>> {
    #[expect(unsafe_code)]
    // SAFETY: The registration goes into an `Instance`, which is dropped at unbind at the latest.
    unsafe {
        builder.register(name)
    }
}

/// Creates an event queue for each free MSI-X vector, as far as the device has event queues.
fn create_event_queues<'a>(
    hardware: &Arc<Hardware<'a>>,
    features: &Features,
    interrupts: &mut MsixVectors<'a, Interrupt<'a>>,
) -> Result<KVec<Arc<EventQueue<'a>>>> {
    let mut eqs = KVec::new();
    while eqs.len() < features.max_eq {
        let Some(vector) = interrupts.next_free() else {
            break;
        };
        let eq = EventQueue::new(hardware, features, vector)?;
        interrupts.push(c"ferry-completion", Interrupt::Completion(eq.clone()))?;
        eq.arm();
        eqs.push(eq, GFP_KERNEL)?;
    }
    Ok(eqs)
}

impl<'a> Instance<'a> {
    /// Sets up and registers a device that has just been reset.
    pub(crate) fn new(
        pci: &'a pci::Device<Bound>,
        device_type: DeviceType,
        registers: Registers<'a>,
        caps: &RegisterCaps,
        shutdown: &Arc<Shutdown<'a>>,
    ) -> Result<Self> {
        // One vector is for the admin queue, and each CPU can have one for the events of CQs.
        let max_vectors = 1 + support::num_online_cpus();
        #[expect(unsafe_code)]
        // SAFETY: The vectors are dropped in this function or with the instance, and so at unbind
        // at the latest.
        let mut interrupts = unsafe { MsixVectors::new(pci, max_vectors) }?;
        let hardware = Hardware::new(pci, registers, caps)?;
        let reset_on_shutdown = ResetOnShutdown::new(shutdown, &hardware)?;

        let roce_events = match device_type {
            DeviceType::Efa => None,
            DeviceType::Roce => Some(roce::Events::new()?),
        };
        let admin_interrupt = Interrupt::Admin {
            hardware: hardware.clone(),
            device_events: roce_events
                .clone()
                .map(|events| -> Arc<dyn EventHandler> { events }),
        };
        interrupts.push(c"ferry-admin", admin_interrupt)?;
        hardware.start_admin_queue();

        let features = Features::read(
            &hardware,
            caps.dma_width,
            device_type.event_groups(),
            device_type.driver_version(),
        )?;
        let eqs = create_event_queues(&hardware, &features, &mut interrupts)?;

        // After a device reset, the CQs have to flush their WRs and the RoCE port has to go down.
        // So the CQs' listeners and the port's event handler are told of resets.
        let mut reset_listeners = ResetListeners::new();
        for eq in &eqs {
            reset_listeners.push(eq.listeners.clone(), GFP_KERNEL)?;
        }
        if let Some(events) = &roce_events {
            reset_listeners.push(events.clone(), GFP_KERNEL)?;
        }
        hardware.set_reset_listeners(reset_listeners);

        // Only the RoCE device has `roce_events`, so `None` means an EFA.
        let registration = match roce_events {
            None => {
                let specific = efa::Specific::new(&hardware)?;
                let device = Ferry::new(hardware.clone(), features, eqs, specific)?;
                Registration::Efa(register(efa::builder(device)?, c"efa_%d")?)
            }
            Some(events) => {
                let supported_features = features.device.supported_features;
                let specific = roce::Specific::new(&hardware, supported_features, events)?;
                let device = Ferry::new(hardware.clone(), features, eqs, specific)?;
                Registration::Roce(register(roce::builder(device)?, c"ferry_%d")?)
            }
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
        self.hardware.prepare_to_unregister();
    }
}
