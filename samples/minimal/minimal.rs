// SPDX-License-Identifier: GPL-2.0

//! The smallest driver on the `rdma` crate: a device with one port, which has only protection
//! domains.
//!
//! An RDMA device needs a parent that can do DMA. This driver borrows the PCI function of Ferry's
//! emulated RoCE device, and never touches that device's registers.
//! `Documentation/guides/new-driver.rst` walks through this file.

use core::convert::Infallible;
use kernel::{
    device::Core,
    pci,
    prelude::*, //
};
use rdma::{
    Caller,
    DeviceAttr,
    Gid,
    Identity,
    NodeType,
    PortAttr,
    PortSpeed,
    PortWidth,
    Udata,
    User, //
};

/// The node's GUID. The leading `0x02` marks it as locally administered, so no real device has it.
/// The other bytes are arbitrary.
const GUID: [u8; 8] = [0x02, 0, 0, 0, 0, 0, 0, 1];
/// The subnet prefix of a link-local GID, `fe80::/64`.
const LINK_LOCAL_PREFIX: [u8; 8] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0];
/// The P_Key of a full member of the default partition.
const DEFAULT_PKEY: u16 = 0xffff;
/// The speed of the one EDR lane that the port reports. Like the MTU, it is an arbitrary choice.
const SPEED_MBPS: u64 = 25_000;
const MTU: u32 = 4096;

/// The state of one device. A real driver keeps its registers and its command queue here.
struct Minimal {
    vendor_id: u16,
    device_id: u16,
}

// The verbs that are left out, such as `create_cq`, fail with `EOPNOTSUPP`.
#[vtable]
impl rdma::Operations for Minimal {
    /// `RDMA_DRIVER_UNKNOWN`: no provider of libibverbs claims the device.
    const DRIVER_ID: u32 = 0;
    /// The version of the driver's interface to its provider. With no provider, it is arbitrary.
    const ABI_VERSION: u32 = 1;

    // The driver keeps nothing for a context or a PD, and no other object can exist, since
    // `Infallible` has no values.
    type Context = ();
    type Pd = ();
    type Ah = Infallible;
    type Cq = Infallible;
    type Qp = Infallible;
    type Mr = Infallible;

    fn query_device(&self, _udata: Option<&Udata>) -> Result<DeviceAttr> {
        Ok(DeviceAttr {
            vendor_id: self.vendor_id.into(),
            vendor_part_id: self.device_id.into(),
            // There is no limit, and libibverbs has this field as an `int`.
            max_pd: i32::MAX as u32,
            max_pkeys: 1,
            ..Default::default()
        })
    }

    fn query_port(&self, _port_num: u32) -> Result<PortAttr> {
        Ok(PortAttr::new(
            PortWidth::X1,
            PortSpeed::Edr,
            SPEED_MBPS,
            MTU,
        ))
    }

    fn query_gid(&self, _port_num: u32, _index: u32) -> Result<Gid> {
        // The port's only GID is the link-local prefix, followed by the GUID.
        let mut gid = [0; 16];
        gid[..8].copy_from_slice(&LINK_LOCAL_PREFIX);
        gid[8..].copy_from_slice(&GUID);
        Ok(Gid(gid))
    }

    fn query_pkey(&self, _port_num: u32, index: u16) -> Result<u16> {
        match index {
            0 => Ok(DEFAULT_PKEY),
            _ => Err(EINVAL),
        }
    }

    fn alloc_context(&self, _caller: &mut Caller<'_>) -> impl PinInit<(), Error> {
        Ok(())
    }

    fn alloc_pd(&self, _: Option<&mut User<'_, Self>>) -> impl PinInit<(), Error> {
        Ok(())
    }
}

/// The PCI driver, which registers an RDMA device for each function that it is bound to.
struct Driver;

/// The PCI ID of the RoCE NIC that Ferry emulates for QEMU, 1af4:10f0, as
/// `Documentation/reference/roce-device.rst` specifies it.
const EMULATED_ROCE: pci::DeviceId = pci::DeviceId::from_id(pci::Vendor::REDHAT_QUMRANET, 0x10f0);

// The `()`s are the type and the value of an ID's driver data, of which there is none.
kernel::pci_device_table!(PCI_TABLE, (), [(EMULATED_ROCE, ())]);

impl pci::Driver for Driver {
    type IdInfo = ();
    type Data<'bound> = rdma::Registration<'bound, Minimal>;

    const ID_TABLE: pci::IdTable<()> = &PCI_TABLE;

    fn probe<'bound>(
        pci: &'bound pci::Device<Core<'_>>,
        _id_info: Option<&'bound ()>,
    ) -> impl PinInit<Self::Data<'bound>, Error> + 'bound {
        let device = Minimal {
            vendor_id: pci.vendor_id().as_raw(),
            device_id: pci.device_id(),
        };
        // `Unspecified` is a node that is not InfiniBand, RoCE or iWARP.
        let identity = Identity::new(NodeType::Unspecified, GUID);
        let builder = rdma::Builder::new(pci.as_ref(), &identity, Ok(device))?;
        // SAFETY: The registration becomes the driver's data, which the PCI core drops at unbind.
        unsafe { builder.register(c"minimal_%d") }
    }
}

kernel::module_pci_driver! {
    type: Driver,
    name: "rdma_minimal",
    description: "The smallest RDMA driver in Rust",
    license: "GPL",
}
