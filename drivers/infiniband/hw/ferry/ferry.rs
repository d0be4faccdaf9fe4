// SPDX-License-Identifier: GPL-2.0

//! A driver for the AWS Elastic Fabric Adapter, and for Ferry's RoCE device.
//!
//! From the bottom up:
//!
//! - [`registers`], [`admin`] and [`events`] talk to a device, and [`hardware`] joins them. It also
//!   decides when the device has let go of memory.
//! - [`uar`], [`pd`] and [`mr`] are the objects that both devices have, and [`device`] holds what
//!   all verbs need.
//! - [`efa`] and [`roce`] present each device to the RDMA core, with its own queues. Processes post
//!   and poll without the kernel; each one's `data` does that for kernel clients, with [`kernel_cq`].
//!
//! Neither the device nor a process is trusted: whatever comes from them is checked before it is
//! used as an index, a length or an offset.

#![deny(unsafe_code)]

/// Logs what a device can provoke at will, at a limited rate.
macro_rules! complain {
    ($hardware:expr, $($words:tt)*) => {
        if rdma::support::may_log() {
            kernel::dev_warn!($hardware.pci, $($words)*);
        }
    };
}

mod admin;
mod bars;
mod counters;
mod device;
mod efa;
mod events;
mod features;
mod handle;
mod hardware;
mod kernel_cq;
mod kernel_verbs;
mod mr;
mod page_list;
mod pd;
mod query;
mod registers;
mod ring;
mod roce;
mod shared;
#[cfg(CONFIG_FERRY_KUNIT_TEST)]
mod tests;
mod uar;
mod work;

use device::Ferry;
use events::{EventQueue, Interrupt};
use features::Features;
use ferry_abi::{
    event::Group,
    regs::{self, ResetReason},
};
use hardware::Hardware;
use kernel::{
    device::Core,
    device_id::IdArray,
    dma::{Device as _, DmaMask},
    pci,
    prelude::*,
    sync::Arc, //
};
use rdma::support::{self, MsixVectors};
use registers::Registers;

struct Driver;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Efa,
    Roce,
}

#[expect(dead_code, reason = "it is kept to keep the device registered")]
enum Registration<'a> {
    Efa(rdma::Registration<'a, efa::Efa<'a>>),
    Roce(rdma::Registration<'a, roce::Roce<'a>>),
}

/// What is kept while a device is bound. Unbinding drops the fields in this order.
struct Binding<'a> {
    _registration: Registration<'a>,
    hardware: Arc<Hardware<'a>>,
    /// The last handler to go holds the last reference to the hardware, which is then reset.
    _interrupts: MsixVectors<'a, Interrupt<'a>>,
}

const fn efa_id(generation: usize) -> pci::DeviceId {
    pci::DeviceId::from_id(pci::Vendor::AMAZON, regs::DEVICE_IDS[generation] as u32)
}

const ROCE_ID: pci::DeviceId = pci::DeviceId::from_id(
    pci::Vendor::REDHAT_QUMRANET,
    ferry_abi::roce::DEVICE_ID as u32,
);

/// Not a `pci_device_table!`, which would give the module aliases. With those, merely installing
/// it would have udev load it beside `efa`, and chance would decide which gets the device.
static PCI_TABLE: IdArray<pci::DeviceId, Kind, 6> = IdArray::new([
    (efa_id(0), &Kind::Efa),
    (efa_id(1), &Kind::Efa),
    (efa_id(2), &Kind::Efa),
    (efa_id(3), &Kind::Efa),
    (efa_id(4), &Kind::Efa),
    (ROCE_ID, &Kind::Roce),
]);

fn register<'a, T: rdma::Operations>(
    builder: rdma::Builder<'a, T>,
    name: &CStr,
) -> Result<rdma::Registration<'a, T>> {
    #[expect(unsafe_code)]
    // SAFETY: `bind` puts it in the binding, which the PCI core drops at unbind.
    unsafe {
        builder.register(name)
    }
}

fn bind<'a>(pci: &'a pci::Device<Core<'_>>, kind: Kind) -> Result<Binding<'a>> {
    let registers = Registers::new(pci)?;
    let basics = registers.start()?;
    let mask = DmaMask::try_new(basics.dma_width)?;
    #[expect(unsafe_code)]
    // SAFETY: Only this thread knows of the device, and it is not allocating or mapping.
    unsafe {
        pci.dma_set_mask_and_coherent(mask)?;
        pci.dma_set_max_seg_size(u32::MAX);
    }

    #[expect(unsafe_code)]
    // SAFETY: It is dropped here or with the binding, which the PCI core drops at unbind.
    let mut interrupts = unsafe { MsixVectors::new(pci, 1 + support::online_cpus()) }?;
    let hardware = Hardware::new(pci, registers, &basics)?;
    let events = (kind == Kind::Roce).then(roce::Events::new).transpose()?;
    interrupts.push(
        c"ferry-admin",
        Interrupt::Admin(hardware.clone(), events.clone()),
    )?;
    hardware.start();
    let groups = if kind == Kind::Roce {
        ferry_abi::roce::event::GROUPS
    } else {
        Group::ALL_BITS
    };
    let features = Features::read(&hardware, basics.dma_width, groups)?;

    let mut eqs = KVec::new();
    while let Some(vector) = interrupts
        .next_free()
        .filter(|_| eqs.len() < features.max_eq)
    {
        let eq = EventQueue::new(&hardware, &features, vector)?;
        interrupts.push(c"ferry-completion", Interrupt::Completion(eq.clone()))?;
        eq.arm();
        eqs.push(eq, GFP_KERNEL)?;
    }

    let registration = if let Some(events) = events {
        let own = roce::Own::new(&hardware, features.device.features, events)?;
        let roce = Ferry::new(hardware.clone(), features, eqs, own)?;
        Registration::Roce(register(roce::builder(roce)?, c"ferry_%d")?)
    } else {
        let efa = Ferry::new(hardware.clone(), features, eqs, efa::Own::new(&hardware)?)?;
        Registration::Efa(register(efa::builder(efa)?, c"efa_%d")?)
    };
    Ok(Binding {
        _registration: registration,
        hardware,
        _interrupts: interrupts,
    })
}

impl pci::Driver for Driver {
    type IdInfo = Kind;
    type Data<'bound> = Binding<'bound>;

    const ID_TABLE: pci::IdTable<Kind> = &PCI_TABLE;

    fn probe<'bound>(
        pci: &'bound pci::Device<Core<'_>>,
        kind: Option<&'bound Kind>,
    ) -> impl PinInit<Binding<'bound>, Error> + 'bound {
        // A device that was bound by hand has no entry in the table.
        bind(pci, kind.copied().unwrap_or(Kind::Efa))
    }
}

impl support::Shutdown for Driver {
    fn shutdown(binding: Pin<&Binding<'_>>) {
        binding.hardware.stop(ResetReason::Shutdown);
    }
}

kernel::module_driver!(<T>, support::PciAdapter<T>, {
    type: Driver,
    name: "ferry",
    description: "RDMA driver for the AWS Elastic Fabric Adapter and Ferry's RoCE device",
    license: "GPL",
});
