// SPDX-License-Identifier: GPL-2.0

//! An EFA as the RDMA core sees it.

mod ah;
mod comp_cntr;
mod context;
mod cq;
pub(crate) mod data;
pub(crate) mod qp;
pub(crate) mod query;

use crate::{
    hw::{bars::Bar, counters::Counter, hardware::Hardware},
    verbs::{
        counters::OwnCounters,
        device::Ferry,
        mr::{access_bits, Mr},
    }, //
};
use ah::{Ah, AhCache};
use context::Context;
use cq::Cq;
use ferry_abi::{
    admin::{access, caps},
    user::{self, query_mr},
};
use kernel::{dma::DmaAddress, prelude::*, sync::Arc};
use qp::Qp;
use rdma::{
    ioctl::QueryMrMethod, wr, AccessFlags, AhAttr, Caller, CqInit, Gid, Keys, Udata, User,
    UserBuffer, UserMemory,
};

pub(crate) struct Specific<'a> {
    descriptors: Bar<'a>,
}

pub(crate) type Efa<'a> = Ferry<'a, Specific<'a>>;
type Pd<'a> = crate::verbs::pd::Pd<'a, AhCache<'a>>;

impl<'a> Specific<'a> {
    pub(crate) fn new(hardware: &Arc<Hardware<'a>>) -> Result<Self> {
        Ok(Self {
            descriptors: Bar::send_queues(hardware)?,
        })
    }
}

pub(crate) fn builder(efa: Efa<'_>) -> Result<rdma::Builder<'_, Efa<'_>>> {
    efa.builder(rdma::NodeType::Unspecified, None)?.comp_cntr()
}

/// What a region can allow on a device with `device_caps`.
fn possible_access(device_caps: u32) -> u8 {
    let with = |cap, bit| if device_caps & cap != 0 { bit } else { 0 };
    access::LOCAL_WRITE
        | with(caps::RDMA_WRITE, access::REMOTE_WRITE)
        | with(caps::RDMA_READ, access::REMOTE_READ)
}

fn alloc_pd<'a>(efa: &Efa<'a>, udata: Option<&Udata>) -> Result<Pd<'a>> {
    let pd = Pd::new(efa, udata, AhCache::new()?)?;
    udata.map_or(Ok(()), |udata| {
        udata.respond(&user::AllocPdResp {
            pdn: pd.id()?,
            ..Default::default()
        })
    })?;
    Ok(pd)
}

/// The attributes of the response to the provider's query of an MR.
const QUERY_MR_RESPONSE_ATTRS: [u16; 4] = {
    let [recv, read, write] = query_mr::IC_IDS;
    [query_mr::IC_ID_VALIDITY, recv, read, write]
};

#[vtable]
impl<'a> rdma::Operations for Efa<'a> {
    const DRIVER_ID: u32 = user::DRIVER_ID;
    const ABI_VERSION: u32 = user::UVERBS_ABI_VERSION;
    const SUPPORTS_DMABUF: bool = true;
    const QUERY_MR_METHOD: Option<QueryMrMethod> = Some(QueryMrMethod {
        method_id: query_mr::METHOD,
        handle_attr_id: query_mr::HANDLE,
        response_attr_ids: &QUERY_MR_RESPONSE_ATTRS,
    });

    type Context = Context<'a>;
    type Pd = Pd<'a>;
    type Ah = Ah<'a>;
    type Cq = Cq<'a>;
    type Qp = Qp<'a>;
    type Mr = Mr<'a>;

    fn query_device(&self, udata: Option<&Udata>) -> Result<rdma::DeviceAttr> {
        query::device(self, udata)
    }

    fn query_port(&self, _: u32) -> Result<rdma::PortAttr> {
        Ok(query::port(self))
    }

    fn query_gid(&self, _: u32, index: u32) -> Result<Gid> {
        (index == 0)
            .then_some(Gid(self.features.network.addr))
            .ok_or(EINVAL)
    }

    fn query_pkey(&self, _: u32, index: u16) -> Result<u16> {
        Self::pkey(index)
    }

    fn alloc_context(&self, caller: &mut Caller<'_>) -> impl PinInit<Context<'a>, Error> {
        self.tally(
            Counter::AllocUcontextErr,
            Context::new(self, caller.udata()),
        )
    }

    fn alloc_pd(&self, user: Option<&mut User<'_, Self>>) -> impl PinInit<Pd<'a>, Error> {
        self.tally(
            Counter::AllocPdErr,
            alloc_pd(self, user.map(|user| user.udata())),
        )
    }

    fn create_ah(
        &self,
        pd: &Pd<'a>,
        attr: &AhAttr,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Ah<'a>, Error> {
        self.tally(
            Counter::CreateAhErr,
            Ah::new(self, pd, attr.dgid, user.map(|user| user.udata())),
        )
    }

    fn create_cq(
        &self,
        init: &mut CqInit,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Cq<'a>, Error> {
        self.tally(Counter::CreateCqErr, Cq::new(self, init, user, None))
    }

    fn create_qp(
        &self,
        init: &mut rdma::qp::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Qp<'a>, Error> {
        let qp = self.tally(Counter::CreateQpErr, Qp::new(self, init, user));
        pin_init::pin_init_scope(|| qp)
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

    fn query_qp(&self, qp: &Qp<'a>, mask: rdma::qp::Mask) -> Result<rdma::qp::Attr> {
        qp.query(mask)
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
        let possible = possible_access(self.features.device.device_caps);
        let bits = udata
            .no_request()
            .and_then(|()| access_bits(access, possible));
        self.keyed(
            bits.and_then(|bits| Mr::for_user(self, pd.id()?, memory.pin()?, iova, bits)),
            keys,
        )
    }

    fn try_dealloc_pd(&self, pd: &Pd<'a>) -> Result {
        pd.try_destroy()
    }

    fn try_destroy_ah(&self, ah: &Ah<'a>) -> Result {
        ah.try_destroy()
    }

    fn try_destroy_cq(&self, cq: &Cq<'a>) -> Result {
        cq.try_destroy()
    }

    fn try_destroy_qp(&self, qp: &Qp<'a>) -> Result {
        qp.try_destroy()
    }

    fn try_dereg_mr(&self, mr: &Mr<'a>) -> Result {
        // The C driver gives this error for a region that is in use.
        mr.try_destroy(EINVAL)
    }

    fn note_refusal(&self, call: rdma::Refused) {
        self.count_refusal(call);
    }

    fn create_cq_with_buffer(
        &self,
        buffer: UserBuffer<'_>,
        init: &mut CqInit,
        user: &mut User<'_, Self>,
    ) -> impl PinInit<Cq<'a>, Error> {
        self.tally(
            Counter::CreateCqErr,
            Cq::new(self, init, Some(user), Some(buffer)),
        )
    }

    fn query_mr(&self, mr: &Mr<'a>, attribute: u16) -> Result<u16> {
        let (validity, interconnects) = mr.interconnects();
        let mut named = query_mr::IC_IDS.into_iter().zip(interconnects);
        Ok(named
            .find_map(|(id, value)| (id == attribute).then_some(value))
            .unwrap_or(validity)
            .into())
    }

    fn query_comp_cntr_caps(&self) -> Result<rdma::comp_cntr::Caps> {
        Ok(comp_cntr::caps(self))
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
        wrs: impl Iterator<Item = wr::SendWr<'r, Ah<'a>, Mr<'a>>>,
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

impl OwnCounters for Specific<'_> {}
