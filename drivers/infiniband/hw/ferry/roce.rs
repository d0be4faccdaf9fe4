// SPDX-License-Identifier: GPL-2.0

//! The verbs of Ferry's emulated RoCE device.
//!
//! This file implements [`rdma::Operations`], mostly by calling the module of each kind of object.
//! The optional verbs for SRQs, XRC and MWs are in [`srq_verbs`], [`xrc`] and [`mw`]. Processes use
//! the device through the provider `libferry`.

pub(crate) mod address;
mod context;
mod counters;
mod cq;
pub(crate) mod data;
mod events;
mod mw;
#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
mod odp;
pub(crate) mod qp;
mod query;
pub(crate) mod queue;
mod restrack;
mod srq;
mod srq_verbs;
mod xrc;

pub(crate) use events::Events;

use crate::{
    hw::{
        counters::Counter,
        hardware::Hardware, //
    },
    verbs::{
        access::access_bits,
        check_no_request,
        device::Ferry,
        mr::{
            Mr,
            NewMr, //
        },
        pd::Pd, //
    }, //
};
use context::Context;
use core::fmt;
use cq::Cq;
use ferry_abi::{
    admin::{
        AqEntry,
        FeatureId,
        GetFeature, //
    },
    roce::{
        self,
        access,
        admin::{
            AttachMcast,
            DetachMcast,
            ModerateCq,
            ModifyMr,
            RoceAttrDesc,
            SetGid,
            SetMtu, //
        },
        io::AddressVector,
        user, //
    }, //
};
use kernel::{
    dma::DmaAddress,
    prelude::*,
    sync::Arc, //
};
use qp::Qp;
use rdma::{
    ioctl::OutputAttr,
    roce::{
        GidAttr,
        GidType, //
    },
    wc::{
        Completions,
        CqNotify, //
    },
    wr,
    Access,
    AccessFlags,
    AhAttr,
    Caller,
    CqInit,
    DriverAttrs,
    Gid,
    Keys,
    Udata,
    User,
    UserMemory, //
};
use zerocopy::Immutable;

/// The access bits that a caller can ask for in an MR.
///
/// `FLUSH_PERSISTENT` is left out because no memory is known to be persistent, and `ON_DEMAND`
/// because only `reg_odp_mr` sets it.
const SUPPORTED_ACCESS: u8 = !(access::FLUSH_PERSISTENT | access::ON_DEMAND);

/// The `vlan_id` of a GID that is on no VLAN.
const NO_VLAN: u16 = 0;

/// The part of the driver's data that only the RoCE device has.
pub(crate) struct Specific {
    attr: RoceAttrDesc,
    events: Arc<Events>,
}

/// The driver's data for a RoCE device.
pub(crate) type Roce<'a> = Ferry<'a, Specific>;

impl Specific {
    /// Reads the device's RoCE attributes, and refuses a device with another interface version.
    pub(crate) fn new(
        hardware: &Hardware<'_>,
        supported_features: u64,
        events: Arc<Events>,
    ) -> Result<Self> {
        let attr: RoceAttrDesc = if supported_features & FeatureId::RoceAttr.bit() != 0 {
            hardware.run(&GetFeature::default())?
        } else {
            // This has version 0, which is refused below.
            RoceAttrDesc::default()
        };
        if attr.version != roce::VERSION {
            dev_err!(
                hardware.pci,
                "the device has version {} of the RoCE interface, but this driver is built for \
                 version {}: rebuild ferry.ko from the device's release of Ferry\n",
                attr.version,
                roce::VERSION
            );
            return Err(EOPNOTSUPP);
        }
        Ok(Self { attr, events })
    }
}

/// Prepares the registration of a RoCE device with the RDMA core.
pub(crate) fn builder(roce: Roce<'_>) -> Result<rdma::Builder<'_, Roce<'_>>> {
    let events = roce.specific.events.clone();
    let mac = roce.specific.attr.mac;
    let builder = roce.builder(rdma::NodeType::IbCa, Some(c"Ferry RoCE"))?;
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    let builder = builder.odp(&events.odp_mrs);
    // `xrc` also enables SRQs. `roce` pairs the RDMA port with the netdev whose MAC address is
    // `mac`.
    builder.xrc().mw().roce(&events.port, mac)
}

/// Returns the device's access bits for a process's pinned MR.
fn user_mr_access(flags: AccessFlags) -> Result<u8> {
    // `IB_ACCESS_HUGETLB` is only a hint, and is dropped. The page size is chosen from the pinned
    // memory itself.
    access_bits(flags & !Access::Hugetlb, SUPPORTED_ACCESS)
}

fn reg_user_mr<'a>(
    roce: &Roce<'a>,
    pd: &Pd<'a>,
    memory: UserMemory<'_>,
    iova: u64,
    access: AccessFlags,
    udata: &Udata,
) -> Result<NewMr<'a>> {
    udata.no_request()?;
    let permissions = user_mr_access(access)?;
    match memory.pin_unless_empty()? {
        Some(umem) => Mr::new_user(roce, pd.id()?, umem, iova, permissions),
        None => Mr::new_empty(roce, pd.id()?, iova, permissions),
    }
}

#[vtable]
impl<'a> rdma::Operations for Roce<'a> {
    const DRIVER_ID: u32 = user::DRIVER_ID;
    const ABI_VERSION: u32 = user::UVERBS_ABI_VERSION;
    const AH_MAY_SLEEP: bool = false;
    const SUPPORTS_DMABUF: bool = true;
    const QUERY_UCONTEXT_ATTR: Option<OutputAttr> = Some(
        OutputAttr::new::<user::AllocUcontextResp>(user::ATTR_QUERY_CONTEXT_RESP),
    );

    type Context = Context<'a>;
    type Pd = Pd<'a>;
    /// The device has no AH objects. Each UD WQE holds the whole address.
    type Ah = AddressVector;
    type Cq = Cq<'a>;
    type Qp = Qp<'a>;
    type Mr = Mr<'a>;

    // The device and its port.

    fn query_device(&self, udata: Option<&Udata>) -> Result<rdma::DeviceAttr> {
        if let Some(udata) = udata {
            udata.no_request()?;
            // The empty response zeroes whatever room the provider has left for one.
            udata.respond(&())?;
        }
        Ok(query::device_attr(self))
    }

    fn query_port(&self, _port_num: u32) -> Result<rdma::PortAttr> {
        Ok(query::port_attr(self))
    }

    fn query_pkey(&self, _port_num: u32, index: u16) -> Result<u16> {
        Self::pkey(index)
    }

    fn get_dev_fw_str(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        // The device has no firmware, so the version of its interface is shown instead.
        write!(out, "{}.0.0", self.specific.attr.version)
    }

    fn is_alive(&self) -> bool {
        self.check_health()
    }

    fn add_gid(&self, index: u16, attr: &GidAttr) -> Result {
        match attr.gid_type {
            GidType::RoceUdpEncap => self.hardware.run(&SetGid {
                gid: attr.gid.0,
                index: index.into(),
                mac: attr.smac,
                vlan_id: attr.vlan_id.unwrap_or(NO_VLAN),
            }),
            // The device has only RoCE v2.
            GidType::Roce => Err(EOPNOTSUPP),
        }
    }

    fn del_gid(&self, index: u16) -> Result {
        // A GID of all zeros marks the entry as unused.
        self.hardware.run(&SetGid {
            gid: Gid::default().0,
            index: index.into(),
            mac: self.specific.attr.mac,
            vlan_id: NO_VLAN,
        })
    }

    fn set_mtu(&self, mtu: u32) {
        let mtu = mtu.min(self.features.network.mtu);
        // After a failure, which is logged, the device keeps the MTU that it had.
        let _ = self.hardware.run(&SetMtu { mtu });
    }

    // Counters, and what `rdma resource` shows.

    fn hw_device_stats_names(&self) -> impl Iterator<Item = &'static CStr> {
        self.device_counter_names()
    }

    fn hw_port_stats_names(&self) -> impl Iterator<Item = &'static CStr> {
        self.port_counter_names()
    }

    fn get_hw_stats(&self, scope: rdma::StatsScope, values: &mut [u64]) -> Result {
        self.read_counters(scope, values)
    }

    fn query_port_counters(&self, _port_num: u32) -> Result<rdma::pma::PortCounters> {
        counters::port_counters(&self.hardware)
    }

    fn note_refusal(&self, call: rdma::Refused) {
        self.count_refusal(call);
    }

    fn fill_res_cq_entry(&self, cq: &Cq<'a>, attrs: &mut DriverAttrs) -> Result {
        restrack::fill_cq_entry(cq, attrs)
    }

    fn fill_res_qp_entry(&self, qp: &Qp<'a>, attrs: &mut DriverAttrs) -> Result {
        restrack::fill_qp_entry(qp, attrs)
    }

    fn fill_res_mr_entry(&self, mr: &Mr<'a>, attrs: &mut DriverAttrs) -> Result {
        restrack::fill_mr_entry(mr, attrs)
    }

    // Contexts, PDs and AHs.

    fn alloc_context(&self, caller: &mut Caller<'_>) -> impl PinInit<Context<'a>, Error> {
        self.count_failure(Counter::AllocUcontextErr, Context::new(self, caller))
    }

    fn query_ucontext(&self, context: &Context<'a>) -> Result<impl IntoBytes + Immutable> {
        Ok(context.response)
    }

    fn alloc_pd(&self, user: Option<&mut User<'_, Self>>) -> impl PinInit<Pd<'a>, Error> {
        let udata = user.map(|user| user.udata());
        // `()` is the device-specific part of the PD, which the RoCE device does not need.
        self.count_failure(Counter::AllocPdErr, Pd::new(self, udata, ()))
    }

    fn try_dealloc_pd(&self, pd: &Pd<'a>) -> Result {
        pd.try_destroy()
    }

    fn create_ah(
        &self,
        _pd: &Pd<'a>,
        attr: &AhAttr,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<AddressVector, Error> {
        let udata = user.map(|user| user.udata());
        self.count_failure(Counter::CreateAhErr, address::create_ah(attr, udata))
    }

    fn query_ah(&self, ah: &AddressVector) -> Result<AhAttr> {
        Ok(address::decode(ah))
    }

    // CQs.

    fn create_cq(
        &self,
        init: &mut CqInit,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Cq<'a>, Error> {
        let udata = user.map(|user| user.udata());
        self.count_failure(Counter::CreateCqErr, Cq::new(self, init, udata))
    }

    fn resize_user_cq(&self, cq: &Cq<'a>, cqe: u32, udata: &Udata) -> Result<u32> {
        cq.resize(self, cqe, udata)
    }

    fn modify_cq(&self, cq: &Cq<'a>, cq_count: u16, cq_period: u16) -> Result {
        self.hardware.run(&ModerateCq {
            cqn: cq.id()?,
            cq_count,
            cq_period,
            reserved: 0,
        })
    }

    fn try_destroy_cq(&self, cq: &Cq<'a>) -> Result {
        cq.try_destroy()
    }

    // QPs.

    fn create_qp(
        &self,
        init: &mut rdma::qp::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Qp<'a>, Error> {
        // `None` is the SRQ. A QP that has one is created by `create_qp_with_srq`.
        Qp::new(self, qp::create(self, None, init, user))
    }

    fn modify_qp(
        &self,
        qp: &Qp<'a>,
        attr: &rdma::qp::Attr,
        mask: rdma::qp::Mask,
        udata: Option<&Udata>,
    ) -> Result {
        check_no_request(udata)?;
        qp.modify(attr, mask)
    }

    fn query_qp(&self, qp: &Qp<'a>, _mask: rdma::qp::Mask) -> Result<rdma::qp::Attr> {
        qp.query()
    }

    fn try_destroy_qp(&self, qp: &Qp<'a>) -> Result {
        qp.try_destroy()
    }

    fn attach_mcast(&self, qp: &Qp<'a>, gid: Gid) -> Result {
        self.hardware.run(&AttachMcast {
            gid: gid.0,
            qp_num: qp.qp_num()?,
        })
    }

    fn detach_mcast(&self, qp: &Qp<'a>, gid: Gid) {
        let Ok(qp_num) = qp.qp_num() else {
            return;
        };
        // After a failure, which is logged, the QP stays in the group until it is destroyed.
        let _ = self.hardware.run(&DetachMcast { gid: gid.0, qp_num });
    }

    // MRs.

    fn reg_user_mr(
        &self,
        pd: &Pd<'a>,
        memory: UserMemory<'_>,
        iova: u64,
        access: AccessFlags,
        keys: &mut Keys,
        udata: &Udata,
    ) -> impl PinInit<Mr<'a>, Error> {
        self.finish_reg_mr(reg_user_mr(self, pd, memory, iova, access, udata), keys)
    }

    fn rereg_user_mr(&self, mr: &Mr<'a>, pd: &Pd<'a>, access: AccessFlags) -> Result {
        let pd = pd.id()?;
        let access = user_mr_access(access)?;
        mr.reregister(pd, |lkey| {
            let command = ModifyMr {
                lkey,
                pd,
                access,
                reserved: 0,
            };
            match self
                .hardware
                .execute(AqEntry::new(&command, AqEntry::NO_FLAGS))
            {
                Ok(_) => Ok(()),
                // `EBUSY` is the error for an MR that is in use, as when an MW is bound to it.
                Err(error) => Err(error.into_errno(EBUSY)),
            }
        })
    }

    fn get_dma_mr(
        &self,
        pd: &Pd<'a>,
        access: AccessFlags,
        keys: &mut Keys,
    ) -> impl PinInit<Mr<'a>, Error> {
        self.finish_reg_mr(Mr::new_dma(self, pd, access), keys)
    }

    fn alloc_mr(
        &self,
        pd: &Pd<'a>,
        max_num_sg: u32,
        keys: &mut Keys,
    ) -> impl PinInit<Mr<'a>, Error> {
        self.finish_reg_mr(Mr::new_fast_reg(self, pd, max_num_sg), keys)
    }

    fn set_page(mr: &Mr<'a>, index: usize, address: DmaAddress) -> Result {
        mr.set_page(index, address)
    }

    fn try_dereg_mr(&self, mr: &Mr<'a>) -> Result {
        // `EBUSY` is the error for an MR that is in use, as when an MW is bound to it.
        mr.try_destroy(EBUSY)
    }

    // On-demand paging.

    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    fn reg_odp_mr(
        &self,
        pd: &Pd<'a>,
        iova: u64,
        length: u64,
        access: AccessFlags,
        keys: &mut Keys,
    ) -> impl PinInit<Mr<'a>, Error> {
        self.finish_reg_mr(odp::reg_mr(self, pd, iova, length, access), keys)
    }

    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    fn map_pages(
        mr: &Mr<'a>,
        iova: u64,
        pages: &mut dyn Iterator<Item = Option<rdma::odp::Page>>,
    ) -> Result {
        odp::map_pages(mr, iova, pages)
    }

    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    fn unmap_pages(mr: &Mr<'a>, iova: u64, length: u64) {
        mr.unmap_pages(iova, length);
    }

    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    fn resolve_fault(mr: &Mr<'a>, token: u32, result: Result) {
        odp::resolve_fault(mr, token, result);
    }

    // The data path of kernel clients. `kernel()` is `None` for a process's QP or CQ.

    fn post_send<'r>(
        qp: &Qp<'a>,
        wrs: impl Iterator<Item = wr::SendWr<'r, AddressVector, Mr<'a>>>,
    ) -> Result
    where
        Self: 'r,
    {
        qp.kernel().ok_or(EINVAL)?.post_send(wrs)
    }

    fn post_recv<'r>(qp: &Qp<'a>, wrs: impl Iterator<Item = wr::RecvWr<'r>>) -> Result {
        qp.kernel().ok_or(EINVAL)?.post_recv(wrs)
    }

    fn poll_cq(cq: &Cq<'a>, completions: &mut Completions<'_>) -> Result {
        cq.kernel().ok_or(EINVAL)?.poll(completions);
        Ok(())
    }

    fn req_notify_cq(cq: &Cq<'a>, notify: CqNotify) -> Result<bool> {
        cq.kernel().ok_or(EINVAL)?.arm(notify)
    }
}
