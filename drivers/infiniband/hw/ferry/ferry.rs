// SPDX-License-Identifier: GPL-2.0

//! An RDMA driver for the AWS Elastic Fabric Adapter (EFA), and for Ferry's emulated RoCE device.
//!
//! This file is the PCI driver. The rest is in layers, each of which uses only the layers listed
//! above it:
//!
//! - [`hw`] talks to a device: registers, admin commands, event queues and resets.
//! - [`verbs`] has the objects that are the same on both devices, such as PDs and MRs.
//! - [`kverbs`] has what both devices' data paths share. Only *kernel clients*, such as NVMe-oF,
//!   post and poll through the driver. "Client" in this crate means such kernel code, and not a
//!   process.
//! - [`efa`] and [`roce`] present each device to the RDMA core. They do not use each other.
//! - [`instance`] sets a device up and registers it. An instance lasts until the next reset.
//! - [`recovery`] replaces the instance when the device has had to be reset.
//!
//! Neither the device nor a process is trusted. Whatever comes from them is checked before it is
//! used as an index, a length or an offset.

#![deny(unsafe_code)]

/// Logs a warning at a limited rate, for messages that a faulty device could provoke without end.
macro_rules! warn_ratelimited {
    ($hardware:expr, $($format:tt)*) => {
        if rdma::support::may_log() {
            kernel::dev_warn!($hardware.pci, $($format)*);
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
    registers::{PciFunction, Registers},
    shutdown::Shutdown, //
};
use instance::{DeviceType, Instance};
use kernel::{
    device::Core,
    device_id::IdArray,
    dma::{Device as _, DmaMask},
    pci,
    prelude::*, //
};
use rdma::support::{self, Periodic};
use recovery::Recovery;

/// The PCI driver, for both EFA and the RoCE device.
struct Driver;

/// The driver's data for a bound device. The periodic [`Recovery`] owns everything else.
type DriverData<'a> = Pin<KBox<Periodic<Recovery<'a>>>>;

/// Returns the PCI ID of a generation of EFA, counted from 0 for the device ID 0xefa0.
const fn efa_id(generation: usize) -> pci::DeviceId {
    pci::DeviceId::from_id(pci::Vendor::AMAZON, regs::DEVICE_IDS[generation] as u32)
}

const ROCE_ID: pci::DeviceId = pci::DeviceId::from_id(
    pci::Vendor::REDHAT_QUMRANET,
    ferry_abi::roce::DEVICE_ID as u32,
);

/// The devices that the driver binds.
///
/// This is not a `pci_device_table!`, because that macro would give the module aliases. Once the
/// module was installed, udev would then load it beside the kernel's `efa`, and chance would decide
/// which of the two gets the device.
static PCI_TABLE: IdArray<pci::DeviceId, DeviceType, 6> = IdArray::new([
    (efa_id(0), &DeviceType::Efa),
    (efa_id(1), &DeviceType::Efa),
    (efa_id(2), &DeviceType::Efa),
    (efa_id(3), &DeviceType::Efa),
    (efa_id(4), &DeviceType::Efa),
    (ROCE_ID, &DeviceType::Roce),
]);

/// Tells the DMA API that the device can address `dma_width` bits, in segments of any size.
#[expect(unsafe_code)]
fn set_dma_limits(pci: &pci::Device<Core<'_>>, dma_width: u32) -> Result {
    let mask = DmaMask::try_new(dma_width)?;
    // SAFETY: The device is being probed, and nothing has been started that could allocate or map
    // DMA memory for it on another thread.
    unsafe { pci.dma_set_mask_and_coherent(mask) }?;
    // SAFETY: The device is still being probed, so no other thread maps DMA memory for it.
    unsafe { pci.dma_set_max_seg_size(u32::MAX) };
    Ok(())
}

/// Resets the device, registers it with the RDMA core, and starts the periodic work that restarts
/// the device after a reset.
fn bind<'a>(pci: &'a pci::Device<Core<'_>>, device_type: DeviceType) -> Result<DriverData<'a>> {
    let function = PciFunction::enable(pci)?;
    let registers = Registers::new(&function)?;
    let caps = registers.reset_and_read_caps()?;
    set_dma_limits(pci, caps.dma_width)?;

    let shutdown = Shutdown::new(function.clone())?;
    let instance = Instance::new(pci, device_type, registers, &caps, &shutdown)?;
    let recovery = Recovery::new(function, shutdown, device_type, instance);
    let data = KBox::pin_init(
        Periodic::new(recovery, kernel::static_lock_class!()),
        GFP_KERNEL,
    )?;
    #[expect(unsafe_code)]
    // SAFETY: `data` becomes the driver's data, which the PCI core drops at unbind.
    unsafe {
        data.start();
    }
    Ok(data)
}

impl pci::Driver for Driver {
    type IdInfo = DeviceType;
    type Data<'bound> = DriverData<'bound>;

    const ID_TABLE: pci::IdTable<DeviceType> = &PCI_TABLE;

    fn probe<'bound>(
        pci: &'bound pci::Device<Core<'_>>,
        device_type: Option<&'bound DeviceType>,
    ) -> impl PinInit<DriverData<'bound>, Error> + 'bound {
        // A device that was bound through `new_id` or `driver_override` has no entry in the table,
        // and is taken to be an EFA.
        bind(pci, device_type.copied().unwrap_or(DeviceType::Efa))
    }
}

impl support::Shutdown for Driver {
    fn shutdown(data: Pin<&DriverData<'_>>) {
        // `job` is the `Recovery` that the periodic work runs.
        data.job().shutdown.run();
    }
}

kernel::module_driver!(<T>, support::PciAdapter<T>, {
    type: Driver,
    name: "ferry",
    description: "RDMA driver for the AWS Elastic Fabric Adapter and Ferry's RoCE device",
    license: "GPL",
});
