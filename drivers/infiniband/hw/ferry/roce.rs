// SPDX-License-Identifier: GPL-2.0

//! The RoCE device as the RDMA core sees it.

pub(crate) mod address;
mod context;
mod counters;
mod cq;
pub(crate) mod data;
mod details;
mod events;
#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
mod paging;
pub(crate) mod qp;
mod query;
mod queue;
mod srq;

pub(crate) use events::Events;

use crate::{
    hw::{
        counters::Counter,
        handle::{Create, Handle},
        hardware::{Hardware, ObjectId, ParentIds},
    },
    verbs::{
        device::Ferry,
        mr::{access_bits, Mr},
        pd::Pd,
    }, //
};
use context::Context;
use core::fmt;
use cq::Cq;
use ferry_abi::{
    admin::{AqEntry, DeallocPd, FeatureId, GetFeature, Key},
    roce::{self, access, admin::*, io::AddressVector, user}, //
};
use kernel::{dma::DmaAddress, prelude::*, sync::Arc};
use qp::Qp;
use rdma::{
    ioctl::OutputAttr, wr, Access, AccessFlags, AhAttr, Caller, CqInit, DriverAttrs, Gid, Keys,
    Udata, User, UserMemory,
};
use srq::Srq;
use zerocopy::Immutable;

/// What a region can allow. No memory here is known to be persistent.
const ACCESS: u8 = !(access::FLUSH_PERSISTENT | access::ON_DEMAND);

/// The device finds out for itself how large a region's pages are.
fn region_access(flags: AccessFlags) -> Result<u8> {
    access_bits(flags & !Access::Hugetlb, ACCESS)
}

pub(crate) struct Specific {
    feature: RoceAttrDesc,
    events: Arc<Events>,
}

pub(crate) type Roce<'a> = Ferry<'a, Specific>;

impl Specific {
    pub(crate) fn new(hardware: &Hardware<'_>, offered: u64, events: Arc<Events>) -> Result<Self> {
        let feature: RoceAttrDesc = match offered & FeatureId::RoceAttr.bit() {
            0 => Default::default(),
            _ => hardware.run(&GetFeature::default())?,
        };
        if feature.version != roce::VERSION {
            dev_err!(
                hardware.pci,
                "the device has version {} of the RoCE interface, but this driver is built for \
                 version {}: rebuild ferry.ko from the device's release of Ferry\n",
                feature.version,
                roce::VERSION
            );
            return Err(EOPNOTSUPP);
        }
        Ok(Self { feature, events })
    }
}

pub(crate) fn builder(roce: Roce<'_>) -> Result<rdma::Builder<'_, Roce<'_>>> {
    let (events, mac) = (roce.specific.events.clone(), roce.specific.feature.mac);
    let builder = roce.builder(rdma::NodeType::IbCa, Some(c"Ferry RoCE"))?;
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    let builder = builder.odp(&events.regions);
    builder.xrc().mw().roce(&events.port, mac)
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
    /// The device has no such object: each datagram's descriptor carries the address.
    type Ah = AddressVector;
    type Cq = Cq<'a>;
    type Qp = Qp<'a>;
    type Mr = Mr<'a>;

    fn query_device(&self, udata: Option<&Udata>) -> Result<rdma::DeviceAttr> {
        udata.map_or(Ok(()), |udata| {
            udata.no_request().and_then(|()| udata.respond(&()))
        })?;
        Ok(query::device(self))
    }

    fn query_port(&self, _: u32) -> Result<rdma::PortAttr> {
        Ok(query::port(self))
    }

    fn query_pkey(&self, _: u32, index: u16) -> Result<u16> {
        Self::pkey(index)
    }

    fn alloc_context(&self, caller: &mut Caller<'_>) -> impl PinInit<Context<'a>, Error> {
        self.tally(Counter::AllocUcontextErr, Context::new(self, caller))
    }

    fn alloc_pd(&self, user: Option<&mut User<'_, Self>>) -> impl PinInit<Pd<'a>, Error> {
        self.tally(
            Counter::AllocPdErr,
            Pd::new(self, user.map(|user| user.udata()), ()),
        )
    }

    fn create_ah(
        &self,
        _: &Pd<'a>,
        attr: &AhAttr,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<AddressVector, Error> {
        self.tally(
            Counter::CreateAhErr,
            address::handle(attr, user.map(|user| user.udata())),
        )
    }

    fn create_cq(
        &self,
        init: &mut CqInit,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Cq<'a>, Error> {
        self.tally(
            Counter::CreateCqErr,
            Cq::new(self, init, user.map(|user| user.udata())),
        )
    }

    fn create_qp(
        &self,
        init: &mut rdma::qp::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Qp<'a>, Error> {
        Qp::pin(self.tally(Counter::CreateQpErr, qp::create(self, None, init, user)))
    }

    fn modify_qp(
        &self,
        qp: &Qp<'a>,
        attr: &rdma::qp::Attr,
        mask: rdma::qp::Mask,
        udata: Option<&Udata>,
    ) -> Result {
        udata.map_or(Ok(()), Udata::no_request)?;
        qp.modify(attr, mask)
    }

    fn query_qp(&self, qp: &Qp<'a>, _: rdma::qp::Mask) -> Result<rdma::qp::Attr> {
        qp.query()
    }

    fn reg_user_mr(
        &self,
        pd: &Pd<'a>,
        memory: UserMemory<'_>,
        iova: u64,
        access: AccessFlags,
        keys: &mut Keys,
        udata: &Udata,
    ) -> impl PinInit<Mr<'a>, Error> {
        let bits = udata.no_request().and_then(|()| region_access(access));
        let made = bits.and_then(|bits| match memory.pin_unless_empty()? {
            Some(umem) => Mr::for_user(self, pd.id()?, umem, iova, bits),
            None => Mr::empty(self, pd.id()?, iova, bits),
        });
        self.keyed(made, keys)
    }

    fn try_dealloc_pd(&self, pd: &Pd<'a>) -> Result {
        pd.try_destroy()
    }

    fn try_destroy_cq(&self, cq: &Cq<'a>) -> Result {
        cq.try_destroy()
    }

    fn try_destroy_qp(&self, qp: &Qp<'a>) -> Result {
        qp.try_destroy()
    }

    fn try_dereg_mr(&self, mr: &Mr<'a>) -> Result {
        mr.try_destroy(EBUSY)
    }

    fn note_refusal(&self, call: rdma::Refused) {
        self.count_refusal(call);
    }

    fn del_gid(&self, index: u16) -> Result {
        self.hardware.run(&SetGid {
            gid: Gid::default().0,
            index: index.into(),
            mac: self.specific.feature.mac,
            vlan_id: 0,
        })
    }

    fn add_gid(&self, index: u16, entry: &rdma::roce::GidAttr) -> Result {
        match entry.gid_type {
            rdma::roce::GidType::RoceUdpEncap => self.hardware.run(&SetGid {
                gid: entry.gid.0,
                index: index.into(),
                mac: entry.smac,
                vlan_id: entry.vlan_id.unwrap_or(0),
            }),
            rdma::roce::GidType::Roce => Err(EOPNOTSUPP),
        }
    }

    fn set_mtu(&self, mtu: u32) {
        let mtu = mtu.min(self.features.network.mtu);
        // After a failure, which is logged, the device keeps the MTU that it had.
        let _ = self.hardware.run(&SetMtu { mtu });
    }

    fn rereg_user_mr(&self, mr: &Mr<'a>, pd: &Pd<'a>, access: AccessFlags) -> Result {
        let (pd, access) = (pd.id()?, region_access(access)?);
        mr.change(pd, |key| {
            let command = ModifyMr {
                lkey: key,
                pd,
                access,
                reserved: 0,
            };
            let result = self.hardware.execute(AqEntry::new(&command, 0));
            result
                .map(drop)
                .map_err(|failure| failure.into_errno(EBUSY))
        })
    }

    fn resize_user_cq(&self, cq: &Cq<'a>, entries: u32, udata: &Udata) -> Result<u32> {
        cq.resize(self, entries, udata)
    }

    fn modify_cq(&self, cq: &Cq<'a>, count: u16, period: u16) -> Result {
        self.hardware.run(&ModerateCq {
            cqn: cq.id()?,
            cq_count: count,
            cq_period: period,
            reserved: 0,
        })
    }

    fn attach_mcast(&self, qp: &Qp<'a>, Gid(gid): Gid) -> Result {
        self.hardware.run(&AttachMcast {
            gid,
            qp_num: qp.number()?,
        })
    }

    fn detach_mcast(&self, qp: &Qp<'a>, Gid(gid): Gid) {
        // After a failure, which is logged, the QP stays in the group until it is destroyed.
        let _ = qp
            .number()
            .and_then(|qp| self.hardware.run(&DetachMcast { gid, qp_num: qp }));
    }

    fn query_ucontext(&self, context: &Context<'a>) -> Result<impl IntoBytes + Immutable> {
        Ok(context.response)
    }

    fn get_dev_fw_str(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        write!(out, "{}.0.0", self.specific.feature.version)
    }

    fn query_ah(&self, ah: &AddressVector) -> Result<AhAttr> {
        Ok(address::decode(ah))
    }

    fn query_port_counters(&self, _: u32) -> Result<rdma::pma::PortCounters> {
        counters::port_counters(&self.hardware)
    }

    fn fill_res_cq_entry(&self, cq: &Cq<'a>, attrs: &mut DriverAttrs) -> Result {
        details::describe_cq(cq, attrs)
    }

    fn fill_res_qp_entry(&self, qp: &Qp<'a>, attrs: &mut DriverAttrs) -> Result {
        details::describe_qp(qp, attrs)
    }

    fn fill_res_mr_entry(&self, mr: &Mr<'a>, attrs: &mut DriverAttrs) -> Result {
        details::describe_mr(mr, attrs)
    }

    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    fn reg_odp_mr(
        &self,
        pd: &Pd<'a>,
        iova: u64,
        length: u64,
        access: AccessFlags,
        keys: &mut Keys,
    ) -> impl PinInit<Mr<'a>, Error> {
        self.keyed(paging::register(self, pd, iova, length, access), keys)
    }

    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    fn map_pages(
        mr: &Mr<'a>,
        iova: u64,
        pages: &mut dyn Iterator<Item = Option<rdma::odp::Page>>,
    ) -> Result {
        paging::map_pages(mr, iova, pages)
    }

    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    fn unmap_pages(mr: &Mr<'a>, iova: u64, length: u64) {
        mr.unmap_pages(iova, length);
    }

    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    fn resolve_fault(mr: &Mr<'a>, token: u32, result: Result) {
        paging::resolve_fault(mr, token, result);
    }

    fn is_alive(&self) -> bool {
        self.check_health()
    }

    fn hw_device_stats_names(&self) -> impl Iterator<Item = &'static CStr> {
        self.device_counters()
    }

    fn hw_port_stats_names(&self) -> impl Iterator<Item = &'static CStr> {
        self.port_counters()
    }

    fn get_hw_stats(&self, scope: rdma::StatsScope, values: &mut [u64]) -> Result {
        self.read_counters(scope, values)
    }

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

    fn poll_cq(cq: &Cq<'a>, completions: &mut rdma::wc::Completions<'_>) -> Result {
        cq.kernel().ok_or(EINVAL)?.poll(completions);
        Ok(())
    }

    fn req_notify_cq(cq: &Cq<'a>, notify: rdma::wc::CqNotify) -> Result<bool> {
        let solicited_only = notify == rdma::wc::CqNotify::Solicited;
        cq.kernel().ok_or(EINVAL)?.arm(solicited_only)
    }

    fn get_dma_mr(
        &self,
        pd: &Pd<'a>,
        access: AccessFlags,
        keys: &mut Keys,
    ) -> impl PinInit<Mr<'a>, Error> {
        self.keyed(Mr::for_dma(self, pd, access), keys)
    }

    fn alloc_mr(
        &self,
        pd: &Pd<'a>,
        max_num_sg: u32,
        keys: &mut Keys,
    ) -> impl PinInit<Mr<'a>, Error> {
        self.keyed(Mr::for_fast_registration(self, pd, max_num_sg), keys)
    }

    fn set_page(mr: &Mr<'a>, index: usize, address: DmaAddress) -> Result {
        mr.set_page(index, address)
    }
}

#[vtable]
impl<'a> rdma::SrqOperations for Roce<'a> {
    type Srq = Srq<'a>;

    fn create_srq(
        &self,
        init: &mut rdma::srq::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Srq<'a>, Error> {
        Srq::new(self, None, init, user.map(|user| user.udata()))
    }

    fn modify_srq(
        &self,
        srq: &Srq<'a>,
        requests: Option<u32>,
        limit: Option<u32>,
        udata: Option<&Udata>,
    ) -> Result {
        srq.modify(self, requests, limit, udata)
    }

    fn try_destroy_srq(&self, srq: &Srq<'a>) -> Result {
        srq.try_destroy()
    }

    fn query_srq(&self, srq: &Srq<'a>) -> Result<rdma::srq::Attr> {
        srq.query()
    }

    fn post_srq_recv<'r>(srq: &Srq<'a>, requests: impl Iterator<Item = wr::RecvWr<'r>>) -> Result {
        srq.kernel().ok_or(EINVAL)?.lock().post(requests)
    }

    fn fill_res_srq_entry(&self, srq: &Srq<'a>, attrs: &mut DriverAttrs) -> Result {
        details::describe_srq(srq, attrs)
    }

    fn create_qp_with_srq(
        &self,
        srq: &Srq<'a>,
        init: &mut rdma::qp::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Qp<'a>, Error> {
        Qp::pin(self.tally(
            Counter::CreateQpErr,
            qp::create(self, Some(srq), init, user),
        ))
    }
}

impl Create for AllocXrcd {
    type Destroy = DeallocXrcd;

    fn destroy_command(&self, &xrcd: &XrcdId) -> DeallocXrcd {
        DeallocXrcd { xrcd }
    }
}

impl<'a> rdma::XrcOperations for Roce<'a> {
    type Xrcd = Handle<'a, DeallocXrcd>;

    fn alloc_xrcd(&self) -> impl PinInit<Self::Xrcd, Error> {
        Handle::create(&self.hardware, &AllocXrcd {}, ()).map(|made| made.0)
    }

    fn create_xrc_srq(
        &self,
        xrcd: &Self::Xrcd,
        cq: &Cq<'a>,
        init: &mut rdma::srq::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Srq<'a>, Error> {
        let xrc = xrcd.live().and_then(|xrcd| Ok((xrcd.xrcd, cq.id()?)));
        xrc.and_then(|xrc| Srq::new(self, Some(xrc), init, user.map(|user| user.udata())))
    }

    fn create_xrc_tgt_qp(
        &self,
        xrcd: &Self::Xrcd,
        reference: rdma::qp::Ref,
        number: &mut u32,
    ) -> impl PinInit<Qp<'a>, Error> {
        Qp::pin(
            self.tally(
                Counter::CreateQpErr,
                xrcd.live()
                    .and_then(|xrcd| qp::create_target(self, xrcd.xrcd, reference, number)),
            ),
        )
    }
}

impl Create for AllocMw {
    type Destroy = DeallocMw;

    fn destroy_command(&self, &key: &Key) -> DeallocMw {
        DeallocMw { rkey: key }
    }

    fn parents(&self) -> ParentIds {
        ObjectId::list([ObjectId::of(&DeallocPd { pd: self.pd })])
    }
}

impl<'a> rdma::MwOperations for Roce<'a> {
    type Mw = Handle<'a, DeallocMw>;

    fn alloc_mw(
        &self,
        pd: &Pd<'a>,
        kind: rdma::MwType,
        key: &mut u32,
    ) -> impl PinInit<Self::Mw, Error> {
        pd.id().and_then(|pd| {
            let kind = kind as u16;
            let (handle, reply) =
                Handle::create(&self.hardware, &AllocMw { pd, mw_type: kind }, ())?;
            *key = reply.0;
            Ok(handle)
        })
    }

    fn try_dealloc_mw(&self, mw: &Self::Mw) -> Result {
        mw.try_destroy()
    }
}
