// SPDX-License-Identifier: GPL-2.0

//! A driver for the AWS Elastic Fabric Adapter.
//!
//! From the bottom up:
//!
//! - [`registers`], [`admin`] and [`events`] talk to the device, and [`hardware`] joins them. It
//!   also decides when the device has let go of memory.
//! - [`context`], [`pd`], [`ah`], [`cq`], [`qp`] and [`mr`] are the verbs' objects. Processes post
//!   and poll through what these map for them.
//! - [`data`] posts and polls for kernel clients.
//! - [`device`] presents all that to the RDMA core.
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
mod ah;
mod bars;
mod context;
mod counters;
mod cq;
mod data;
mod device;
mod events;
mod features;
mod handle;
mod hardware;
mod mr;
mod page_list;
mod pd;
mod qp;
mod query;
mod registers;
mod ring;
mod shared;
#[cfg(CONFIG_FERRY_KUNIT_TEST)]
mod tests;

use device::Ferry;
use events::{EventQueue, Interrupt};
use features::Features;
use ferry_abi::regs::{self, ResetReason};
use hardware::Hardware;
use kernel::{
    device::Core,
    dma::{Device as _, DmaMask},
    pci,
    prelude::*, //
};
use rdma::support::{self, MsixVectors};
use registers::Registers;

struct Driver;

/// What is kept while a device is bound. Unbinding drops the fields in this order.
struct Binding<'a> {
    registration: rdma::Registration<'a, Ferry<'a>>,
    /// The last handler to go holds the last reference to the hardware, which is then reset.
    _interrupts: MsixVectors<'a, Interrupt<'a>>,
}

const fn id(generation: usize) -> pci::DeviceId {
    pci::DeviceId::from_id(pci::Vendor::AMAZON, regs::DEVICE_IDS[generation] as u32)
}

kernel::pci_device_table!(
    PCI_TABLE,
    (),
    [
        (id(0), ()),
        (id(1), ()),
        (id(2), ()),
        (id(3), ()),
        (id(4), ())
    ]
);

fn bind<'a>(pci: &'a pci::Device<Core<'_>>) -> Result<Binding<'a>> {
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
    interrupts.push(c"ferry-admin", Interrupt::Admin(hardware.clone()))?;
    hardware.start();
    let features = Features::read(&hardware, basics.dma_width)?;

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

    let mut identity = rdma::Identity::new(rdma::NodeType::Unspecified, features.device.guid);
    identity.completion_vectors = eqs.len().max(1).try_into()?;
    let builder = rdma::Builder::new(pci.as_ref(), &identity, Ferry::new(hardware, features, eqs))?;
    let builder = builder
        .kernel_verbs()
        .dma_buf()
        .health()
        .counters()?
        .mr_query()?;
    #[expect(unsafe_code)]
    // SAFETY: It is dropped with the binding, which the PCI core drops at unbind.
    let registration = unsafe { builder.register(c"efa_%d") }?;
    Ok(Binding {
        registration,
        _interrupts: interrupts,
    })
}

impl pci::Driver for Driver {
    type IdInfo = ();
    type Data<'bound> = Binding<'bound>;

    const ID_TABLE: pci::IdTable<()> = &PCI_TABLE;

    fn probe<'bound>(
        pci: &'bound pci::Device<Core<'_>>,
        _: Option<&'bound ()>,
    ) -> impl PinInit<Binding<'bound>, Error> + 'bound {
        bind(pci)
    }
}

impl support::Shutdown for Driver {
    fn shutdown(binding: Pin<&Binding<'_>>) {
        binding
            .registration
            .driver()
            .hardware
            .stop(ResetReason::Shutdown);
    }
}

kernel::module_driver!(<T>, support::PciAdapter<T>, {
    type: Driver,
    name: "ferry",
    description: "RDMA driver for the AWS Elastic Fabric Adapter",
    license: "GPL",
});
