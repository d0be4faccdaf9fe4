// SPDX-License-Identifier: GPL-2.0

//! A driver for the AWS Elastic Fabric Adapter, and for Ferry's RoCE device.
//!
//! Each layer uses only those before it, which `make lint` checks:
//!
//! - [`hw`] talks to a device.
//! - [`verbs`] has the objects that both devices have, and [`kverbs`] their kernel data path.
//! - [`efa`] and [`roce`] present each device to the RDMA core. They do not use each other.
//! - An [`instance`] is all that from one reset to the next, and [`recovery`] replaces it after a
//!   fence.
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

mod efa;
mod hw;
mod instance;
mod kverbs;
mod recovery;
mod roce;
#[cfg(CONFIG_INFINIBAND_FERRY_KUNIT_TEST)]
mod tests;
mod verbs;

use ferry_abi::regs;
use hw::{
    registers::{Function, Registers},
    shutdown::Shutdown, //
};
use instance::{Instance, Kind};
use kernel::{
    device::Core,
    device_id::IdArray,
    dma::{Device as _, DmaMask},
    pci,
    prelude::*, //
};
use rdma::support::{self, Periodic};
use recovery::Recovery;

struct Driver;

/// What is kept while a device is bound.
type Binding<'a> = Pin<KBox<Periodic<Recovery<'a>>>>;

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

fn bind<'a>(pci: &'a pci::Device<Core<'_>>, kind: Kind) -> Result<Binding<'a>> {
    let function = Function::enable(pci)?;
    let registers = Registers::new(&function)?;
    let basics = registers.start()?;
    let mask = DmaMask::try_new(basics.dma_width)?;
    #[expect(unsafe_code)]
    // SAFETY: Only this thread knows of the device, and it is not allocating or mapping.
    unsafe {
        pci.dma_set_mask_and_coherent(mask)?;
        pci.dma_set_max_seg_size(u32::MAX);
    }

    let shutdown = Shutdown::new(function.clone())?;
    let instance = Instance::new(pci, kind, registers, &basics, &shutdown)?;
    let recovery = Recovery::new(function, shutdown, kind, instance);
    let binding = KBox::pin_init(
        Periodic::new(recovery, kernel::static_lock_class!()),
        GFP_KERNEL,
    )?;
    #[expect(unsafe_code)]
    // SAFETY: The PCI core drops the binding at unbind.
    unsafe {
        binding.start();
    }
    Ok(binding)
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
        binding.job().shutdown.run();
    }
}

kernel::module_driver!(<T>, support::PciAdapter<T>, {
    type: Driver,
    name: "ferry",
    description: "RDMA driver for the AWS Elastic Fabric Adapter and Ferry's RoCE device",
    license: "GPL",
});
