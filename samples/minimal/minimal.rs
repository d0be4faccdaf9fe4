// SPDX-License-Identifier: GPL-2.0

//! The smallest driver on the `rdma` crate: a device with one port and protection domains.
//!
//! It borrows the PCI function of Ferry's RoCE device as its parent, and never touches it.
//! `Documentation/guides/new-driver.rst` walks through it.

use core::convert::Infallible;
use kernel::{
    device::Core,
    pci,
    prelude::*, //
};
use rdma::{
    qp,
    AccessFlags,
    AhAttr,
    Caller,
    CqInit,
    DeviceAttr,
    Gid,
    Identity,
    Keys,
    NodeType,
    PortAttr,
    PortSpeed,
    PortWidth,
    Udata,
    User,
    UserMemory, //
};

/// Locally administered, so it is no real device's.
const GUID: [u8; 8] = [0x02, 0, 0, 0, 0, 0, 0, 1];
const LINK_LOCAL_PREFIX: [u8; 2] = [0xfe, 0x80];
const DEFAULT_PKEY: u16 = 0xffff;

/// The state of one device. A real driver keeps its registers and its command queue here.
struct Minimal {
    vendor: u16,
    part: u16,
}

/// The answer to a request for a kind of object that the device does not have.
const UNSUPPORTED: Result<Infallible> = Err(EOPNOTSUPP);

#[vtable]
impl rdma::Operations for Minimal {
    /// `RDMA_DRIVER_UNKNOWN`.
    const DRIVER_ID: u32 = 0;
    const ABI_VERSION: u32 = 1;

    type Context = ();
    type Pd = ();
    type Ah = Infallible;
    type Cq = Infallible;
    type Qp = Infallible;
    type Mr = Infallible;

    fn query_device(&self, _: Option<&Udata>) -> Result<DeviceAttr> {
        let mut attr = DeviceAttr::default();
        attr.vendor_id = self.vendor.into();
        attr.vendor_part_id = self.part.into();
        attr.max_pd = i32::MAX.unsigned_abs();
        attr.max_pkeys = 1;
        Ok(attr)
    }

    fn query_port(&self, _port: u32) -> Result<PortAttr> {
        Ok(PortAttr::new(PortWidth::X1, PortSpeed::Edr, 25_000, 4096))
    }

    fn query_gid(&self, _port: u32, _index: u32) -> Result<Gid> {
        let mut gid = Gid::default();
        gid.0[..2].copy_from_slice(&LINK_LOCAL_PREFIX);
        gid.0[8..].copy_from_slice(&GUID);
        Ok(gid)
    }

    fn query_pkey(&self, _port: u32, index: u16) -> Result<u16> {
        (index == 0).then_some(DEFAULT_PKEY).ok_or(EINVAL)
    }

    fn alloc_context(&self, _: &mut Caller<'_>) -> impl PinInit<(), Error> {
        Ok(())
    }

    fn alloc_pd(&self, _: Option<&mut User<'_, Self>>) -> impl PinInit<(), Error> {
        Ok(())
    }

    fn create_ah(
        &self,
        _: &Self::Pd,
        _: &AhAttr,
        _: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Ah, Error> {
        UNSUPPORTED
    }

    fn create_cq(
        &self,
        _: &mut CqInit,
        _: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Cq, Error> {
        UNSUPPORTED
    }

    fn create_qp(
        &self,
        _: &mut qp::Init<'_, Self>,
        _: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Qp, Error> {
        UNSUPPORTED
    }

    fn modify_qp(&self, qp: &Self::Qp, _: &qp::Attr, _: qp::Mask, _: Option<&Udata>) -> Result {
        match *qp {}
    }

    fn query_qp(&self, qp: &Self::Qp, _: qp::Mask) -> Result<qp::Attr> {
        match *qp {}
    }

    fn reg_user_mr(
        &self,
        _: &Self::Pd,
        _: UserMemory<'_>,
        _iova: u64,
        _: AccessFlags,
        _: &mut Keys,
        _: &Udata,
    ) -> impl PinInit<Self::Mr, Error> {
        UNSUPPORTED
    }
}

fn register<'a>(pci: &'a pci::Device<Core<'_>>) -> Result<rdma::Registration<'a, Minimal>> {
    let device = Minimal {
        vendor: pci.vendor_id().as_raw(),
        part: pci.device_id(),
    };
    let identity = Identity::new(NodeType::Unspecified, GUID);
    let builder = rdma::Builder::new(pci.as_ref(), &identity, Ok(device))?;
    // SAFETY: The registration becomes the driver's data, which the PCI core drops at unbind.
    unsafe { builder.register(c"minimal_%d") }
}

struct Driver;

kernel::pci_device_table!(
    PCI_TABLE,
    (),
    [(
        pci::DeviceId::from_id(pci::Vendor::REDHAT_QUMRANET, 0x10f0),
        ()
    )]
);

impl pci::Driver for Driver {
    type IdInfo = ();
    type Data<'bound> = rdma::Registration<'bound, Minimal>;

    const ID_TABLE: pci::IdTable<()> = &PCI_TABLE;

    fn probe<'bound>(
        pci: &'bound pci::Device<Core<'_>>,
        _: Option<&'bound ()>,
    ) -> impl PinInit<Self::Data<'bound>, Error> + 'bound {
        register(pci)
    }
}

kernel::module_pci_driver! {
    type: Driver,
    name: "rdma_minimal",
    description: "The smallest RDMA driver in Rust",
    license: "GPL",
}
