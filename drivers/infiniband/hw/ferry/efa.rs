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
    kverbs::operations::kernel_verbs,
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
use kernel::{prelude::*, sync::Arc};
use qp::Qp;
use rdma::{AccessFlags, AhAttr, Caller, CqInit, Gid, Keys, Udata, User, UserBuffer, UserMemory};

pub(crate) struct Specific<'a> {
    descriptors: Bar<'a>,
}

pub(crate) type Efa<'a> = Ferry<'a, Specific<'a>>;
type Pd<'a> = crate::verbs::pd::Pd<'a, AhCache<'a>>;

impl<'a> Specific<'a> {
    pub(crate) fn new(hardware: &Arc<Hardware<'a>>) -> Result<Self> {
        Ok(Self {
            descriptors: Bar::descriptors(hardware)?,
        })
    }
}

pub(crate) fn builder(efa: Efa<'_>) -> Result<rdma::Builder<'_, Efa<'_>>> {
    efa.builder(rdma::NodeType::Unspecified)?
        .cq_buffers()
        .completion_counters()?
        .mr_query()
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

#[vtable]
impl<'a> rdma::Operations for Efa<'a> {
    const DRIVER_ID: u32 = user::DRIVER_ID;
    const ABI_VERSION: u32 = user::UVERBS_ABI_VERSION;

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
        self.tally(Counter::ContextErrors, Context::new(self, caller.udata()))
    }

    fn alloc_pd(&self, user: Option<&mut User<'_, Self>>) -> impl PinInit<Pd<'a>, Error> {
        self.tally(
            Counter::PdErrors,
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
            Counter::AhErrors,
            Ah::new(self, pd, attr.gid, user.map(|user| user.udata())),
        )
    }

    fn create_cq(
        &self,
        init: &mut CqInit,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Cq<'a>, Error> {
        self.tally(Counter::CqErrors, Cq::new(self, init, user, None))
    }

    fn create_qp(
        &self,
        init: &mut rdma::qp::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Qp<'a>, Error> {
        let qp = self.tally(Counter::QpErrors, Qp::new(self, init, user));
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
}

kernel_verbs!(Efa);

impl<'a> rdma::CqBuffers for Efa<'a> {
    fn create_cq_in(
        &self,
        buffer: UserBuffer<'_>,
        init: &mut CqInit,
        user: &mut User<'_, Self>,
    ) -> impl PinInit<Cq<'a>, Error> {
        self.tally(
            Counter::CqErrors,
            Cq::new(self, init, Some(user), Some(buffer)),
        )
    }
}

impl<'a> rdma::MrQuery for Efa<'a> {
    const METHOD: u16 = query_mr::METHOD;
    const HANDLE: u16 = query_mr::HANDLE;
    const ANSWERS: &'static [u16] = {
        let [recv, read, write] = query_mr::IC_IDS;
        &[query_mr::IC_ID_VALIDITY, recv, read, write]
    };

    fn query_mr(&self, mr: &Mr<'a>, attribute: u16) -> Result<u16> {
        let (validity, interconnects) = mr.interconnects();
        let mut named = query_mr::IC_IDS.into_iter().zip(interconnects);
        Ok(named
            .find_map(|(id, value)| (id == attribute).then_some(value))
            .unwrap_or(validity)
            .into())
    }
}

impl OwnCounters for Specific<'_> {}
