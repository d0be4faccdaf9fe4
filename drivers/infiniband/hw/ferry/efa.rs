// SPDX-License-Identifier: GPL-2.0

//! The verbs of EFA.
//!
//! This file implements [`rdma::Operations`], mostly by calling the module of each kind of object.
//! Processes use the device through rdma-core's unchanged `libefa`, so the data that is exchanged
//! with them, and the errors, are those of the kernel's `efa` driver.

mod ah;
mod comp_cntr;
mod context;
mod cq;
pub(crate) mod data;
pub(crate) mod qp;
pub(crate) mod query;

use crate::{
    hw::{
        bars::Bar,
        counters::Counter,
        hardware::Hardware, //
    },
    verbs::{
        access::access_bits,
        check_no_request,
        counters::SpecificCounters,
        device::Ferry,
        mr::{
            Mr,
            NewMr, //
        }, //
    }, //
};
use ah::{
    Ah,
    AhCache, //
};
use context::Context;
use cq::Cq;
use ferry_abi::{
    admin::{
        access,
        caps, //
    },
    user::{
        self,
        query_mr, //
    }, //
};
use kernel::{
    dma::DmaAddress,
    prelude::*,
    sync::Arc, //
};
use qp::Qp;
use rdma::{
    ioctl::QueryMrMethod,
    wc::{
        Completions,
        CqNotify, //
    },
    wr,
    AccessFlags,
    AhAttr,
    Caller,
    CqInit,
    Gid,
    Keys,
    Udata,
    User,
    UserBuffer,
    UserMemory, //
};

/// The part of the driver's data that only an EFA has.
pub(crate) struct Specific<'a> {
    /// The BAR with the rings of the send queues, which EFA calls low-latency queues (LLQs).
    send_queues: Bar<'a>,
}

/// The driver's data for an EFA.
pub(crate) type Efa<'a> = Ferry<'a, Specific<'a>>;

/// An EFA's PD, with the table of the AHs that the PD has in the device.
type Pd<'a> = crate::verbs::pd::Pd<'a, AhCache<'a>>;

impl<'a> Specific<'a> {
    pub(crate) fn new(hardware: &Arc<Hardware<'a>>) -> Result<Self> {
        Ok(Self {
            send_queues: Bar::send_queues(hardware)?,
        })
    }
}

/// An EFA has no port counters beyond the common ones.
impl SpecificCounters for Specific<'_> {}

/// Prepares the registration of an EFA with the RDMA core, with completion counters enabled.
pub(crate) fn builder(efa: Efa<'_>) -> Result<rdma::Builder<'_, Efa<'_>>> {
    // `None` is the node description, which an EFA does not have.
    efa.builder(rdma::NodeType::Unspecified, None)?.comp_cntr()
}

/// Returns the access bits that an MR can have on a device with `device_caps`.
fn supported_access(device_caps: u32) -> u8 {
    let mut bits = access::LOCAL_WRITE;
    if device_caps & caps::RDMA_WRITE != 0 {
        bits |= access::REMOTE_WRITE;
    }
    if device_caps & caps::RDMA_READ != 0 {
        bits |= access::REMOTE_READ;
    }
    bits
}

fn alloc_pd<'a>(efa: &Efa<'a>, udata: Option<&Udata>) -> Result<Pd<'a>> {
    let pd = Pd::new(efa, udata, AhCache::new()?)?;
    if let Some(udata) = udata {
        udata.respond(&user::AllocPdResp {
            pdn: pd.id()?,
            ..Default::default()
        })?;
    }
    Ok(pd)
}

fn reg_user_mr<'a>(
    efa: &Efa<'a>,
    pd: &Pd<'a>,
    memory: UserMemory<'_>,
    iova: u64,
    access: AccessFlags,
    udata: &Udata,
) -> Result<NewMr<'a>> {
    udata.no_request()?;
    let permissions = access_bits(access, supported_access(efa.features.device.device_caps))?;
    Mr::new_user(efa, pd.id()?, memory.pin()?, iova, permissions)
}

/// The ioctl attributes in the response to `efadv_query_mr`.
const QUERY_MR_RESPONSE_ATTRS: [u16; 4] = {
    let [recv, rdma_read, rdma_recv] = query_mr::IC_IDS;
    [query_mr::IC_ID_VALIDITY, recv, rdma_read, rdma_recv]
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

    // The device and its port.

    fn query_device(&self, udata: Option<&Udata>) -> Result<rdma::DeviceAttr> {
        query::device_attr(self, udata)
    }

    fn query_port(&self, _port_num: u32) -> Result<rdma::PortAttr> {
        Ok(query::port_attr(self))
    }

    fn query_gid(&self, _port_num: u32, index: u32) -> Result<Gid> {
        // The port has only one GID.
        match index {
            0 => Ok(Gid(self.features.network.addr)),
            _ => Err(EINVAL),
        }
    }

    fn query_pkey(&self, _port_num: u32, index: u16) -> Result<u16> {
        Self::pkey(index)
    }

    fn query_comp_cntr_caps(&self) -> Result<rdma::comp_cntr::Caps> {
        Ok(comp_cntr::caps(self))
    }

    fn is_alive(&self) -> bool {
        self.check_health()
    }

    // Counters.

    fn hw_device_stats_names(&self) -> impl Iterator<Item = &'static CStr> {
        self.device_counter_names()
    }

    fn hw_port_stats_names(&self) -> impl Iterator<Item = &'static CStr> {
        self.port_counter_names()
    }

    fn get_hw_stats(&self, scope: rdma::StatsScope, values: &mut [u64]) -> Result {
        self.read_counters(scope, values)
    }

    fn note_refusal(&self, call: rdma::Refused) {
        self.count_refusal(call);
    }

    // Contexts, PDs and AHs.

    fn alloc_context(&self, caller: &mut Caller<'_>) -> impl PinInit<Context<'a>, Error> {
        let result = Context::new(self, caller.udata());
        self.count_failure(Counter::AllocUcontextErr, result)
    }

    fn alloc_pd(&self, user: Option<&mut User<'_, Self>>) -> impl PinInit<Pd<'a>, Error> {
        let udata = user.map(|user| user.udata());
        self.count_failure(Counter::AllocPdErr, alloc_pd(self, udata))
    }

    fn try_dealloc_pd(&self, pd: &Pd<'a>) -> Result {
        pd.try_destroy()
    }

    fn create_ah(
        &self,
        pd: &Pd<'a>,
        attr: &AhAttr,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Ah<'a>, Error> {
        let udata = user.map(|user| user.udata());
        self.count_failure(Counter::CreateAhErr, Ah::new(self, pd, attr.dgid, udata))
    }

    fn try_destroy_ah(&self, ah: &Ah<'a>) -> Result {
        ah.try_destroy()
    }

    // CQs.

    fn create_cq(
        &self,
        init: &mut CqInit,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Cq<'a>, Error> {
        // `None` is the process's own buffer for the CQEs, which only `create_cq_with_buffer` has.
        self.count_failure(Counter::CreateCqErr, Cq::new(self, init, user, None))
    }

    fn create_cq_with_buffer(
        &self,
        buffer: UserBuffer<'_>,
        init: &mut CqInit,
        user: &mut User<'_, Self>,
    ) -> impl PinInit<Cq<'a>, Error> {
        let result = Cq::new(self, init, Some(user), Some(buffer));
        self.count_failure(Counter::CreateCqErr, result)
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
        let result = self.count_failure(Counter::CreateQpErr, Qp::new(self, init, user));
        // This turns a `Result` of an initializer into an initializer that can fail.
        pin_init::pin_init_scope(|| result)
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

    fn query_qp(&self, qp: &Qp<'a>, mask: rdma::qp::Mask) -> Result<rdma::qp::Attr> {
        qp.query(mask)
    }

    fn try_destroy_qp(&self, qp: &Qp<'a>) -> Result {
        qp.try_destroy()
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

    fn query_mr(&self, mr: &Mr<'a>, attr_id: u16) -> Result<u16> {
        // `attr_id` is one of `QUERY_MR_RESPONSE_ATTRS`: an interconnect's ID, or the validity
        // bits.
        let interconnects = mr.interconnects();
        let value = match query_mr::IC_IDS.iter().position(|&id| id == attr_id) {
            Some(index) => interconnects.ic_ids[index],
            None => interconnects.validity,
        };
        Ok(value.into())
    }

    fn try_dereg_mr(&self, mr: &Mr<'a>) -> Result {
        // The kernel's `efa` driver gives `EINVAL`, and not `EBUSY`, for an MR that is in use.
        mr.try_destroy(EINVAL)
    }

    // The data path of kernel clients. `kernel()` is `None` for a process's QP or CQ.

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

    fn poll_cq(cq: &Cq<'a>, completions: &mut Completions<'_>) -> Result {
        cq.kernel().ok_or(EINVAL)?.poll(completions);
        Ok(())
    }

    fn req_notify_cq(cq: &Cq<'a>, notify: CqNotify) -> Result<bool> {
        cq.kernel().ok_or(EINVAL)?.arm(notify)
    }
}
