// SPDX-License-Identifier: GPL-2.0

//! The device as the RDMA core sees it.

use crate::{
    ah::Ah,
    bars::Bar,
    context::{Context, KernelUar},
    counters::Counter,
    cq::Cq,
    events::EventQueue,
    features::Features,
    hardware::Hardware,
    mr::Mr,
    pd::Pd,
    qp::Qp,
    query, //
};
use ferry_abi::user::{self, query_mr};
use kernel::{dma::DmaAddress, prelude::*, sync::Arc};
use rdma::{qp, wc, wr, AccessFlags, AhAttr, CqInit, Gid, Keys, Udata, User, UserMemory};

/// The default partition, with full membership.
const PKEY: u16 = 0xffff;

pub(crate) struct Ferry<'a> {
    pub(crate) hardware: Arc<Hardware<'a>>,
    pub(crate) features: Features,
    pub(crate) descriptors: Bar<'a>,
    pub(crate) doorbells: Bar<'a>,
    /// One for each completion vector.
    pub(crate) eqs: KVec<Arc<EventQueue<'a>>>,
    pub(crate) kernel_uar: KernelUar<'a>,
}

impl<'a> Ferry<'a> {
    pub(crate) fn new(
        hardware: Arc<Hardware<'a>>,
        features: Features,
        eqs: KVec<Arc<EventQueue<'a>>>,
    ) -> Result<Self> {
        Ok(Self {
            descriptors: Bar::descriptors(&hardware)?,
            doorbells: Bar::doorbells(&hardware, features.device.doorbell_bar.into())?,
            kernel_uar: KernelUar::new()?,
            hardware,
            features,
            eqs,
        })
    }

    fn tally<T>(&self, counter: Counter, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.hardware.counters.add(counter, 1))
    }
}

#[vtable]
impl<'a> rdma::Operations for Ferry<'a> {
    const DRIVER_ID: u32 = user::DRIVER_ID;
    const ABI_VERSION: u32 = user::VERSION;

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
        Ok(query::port(&self.features))
    }

    fn query_gid(&self, _: u32, index: u32) -> Result<Gid> {
        (index == 0)
            .then_some(Gid(self.features.network.gid))
            .ok_or(EINVAL)
    }

    fn query_pkey(&self, _: u32, index: u16) -> Result<u16> {
        (index == 0).then_some(PKEY).ok_or(EINVAL)
    }

    fn alloc_context(&self, udata: &Udata) -> impl PinInit<Context<'a>, Error> {
        self.tally(Counter::ContextErrors, Context::new(self, udata))
    }

    fn alloc_pd(&self, user: Option<&mut User<'_, Self>>) -> impl PinInit<Pd<'a>, Error> {
        self.tally(
            Counter::PdErrors,
            Pd::new(self, user.map(|user| user.udata())),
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
        self.tally(Counter::CqErrors, Cq::new(self, init, user))
    }

    fn create_qp(
        &self,
        init: &mut qp::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Qp<'a>, Error> {
        let qp = self.tally(Counter::QpErrors, Qp::new(self, init, user));
        pin_init::pin_init_scope(|| qp)
    }

    fn modify_qp(
        &self,
        qp: &Qp<'a>,
        attr: &qp::Attr,
        mask: qp::Mask,
        udata: Option<&Udata>,
    ) -> Result {
        udata.map_or(Ok(()), Udata::no_request)?;
        qp.modify(attr, mask)
    }

    fn query_qp(&self, qp: &Qp<'a>, mask: qp::Mask) -> Result<qp::Attr> {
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
        let mr = udata
            .no_request()
            .and_then(|()| Mr::for_user(self, pd, memory, iova, access));
        self.tally(Counter::MrErrors, mr)
            .inspect(|mr| *keys = mr.keys())
    }

    fn note_refusal(&self, call: rdma::Refused) {
        match call {
            rdma::Refused::Mmap => self.hardware.counters.add(Counter::MmapErrors, 1),
            rdma::Refused::CreateQp => self.hardware.counters.add(Counter::QpErrors, 1),
            _ => {}
        }
    }
}

impl<'a> rdma::KernelVerbs for Ferry<'a> {
    fn post_send<'r>(
        qp: &Qp<'a>,
        requests: impl Iterator<Item = wr::Send<'r, Ah<'a>, Mr<'a>>>,
    ) -> Result
    where
        Self: 'r,
    {
        qp.kernel().ok_or(EINVAL)?.post_send(requests)
    }

    fn post_recv<'r>(qp: &Qp<'a>, requests: impl Iterator<Item = wr::Recv<'r>>) -> Result {
        qp.kernel().ok_or(EINVAL)?.post_recv(requests)
    }

    fn poll_cq(cq: &Cq<'a>, completions: &mut wc::Completions<'_>) -> Result {
        cq.kernel().map(|cq| cq.poll(completions)).ok_or(EINVAL)
    }

    fn arm_cq(cq: &Cq<'a>, solicited_only: bool) -> Result<bool> {
        if solicited_only {
            return Err(EOPNOTSUPP);
        }
        cq.kernel().map(|cq| cq.arm()).ok_or(EINVAL)
    }

    fn get_dma_mr(
        &self,
        pd: &Pd<'a>,
        access: AccessFlags,
        keys: &mut Keys,
    ) -> impl PinInit<Mr<'a>, Error> {
        self.tally(Counter::MrErrors, Mr::for_dma(self, pd, access))
            .inspect(|mr| *keys = mr.keys())
    }

    fn alloc_mr(&self, pd: &Pd<'a>, pages: u32, keys: &mut Keys) -> impl PinInit<Mr<'a>, Error> {
        self.tally(
            Counter::MrErrors,
            Mr::for_fast_registration(self, pd, pages),
        )
        .inspect(|mr| *keys = mr.keys())
    }

    fn set_page(mr: &Mr<'a>, index: usize, address: DmaAddress) -> Result {
        mr.set_page(index, address)
    }
}

impl<'a> rdma::MrQuery for Ferry<'a> {
    const METHOD: u16 = query_mr::METHOD;
    const HANDLE: u16 = query_mr::HANDLE;
    const ANSWERS: &'static [u16] = {
        let [recv, read, write] = query_mr::INTERCONNECTS;
        &[query_mr::VALIDITY, recv, read, write]
    };

    fn query_mr(&self, mr: &Mr<'a>, attribute: u16) -> Result<u16> {
        let (validity, interconnects) = mr.interconnects();
        let mut named = query_mr::INTERCONNECTS.into_iter().zip(interconnects);
        Ok(named
            .find_map(|(id, value)| (id == attribute).then_some(value))
            .unwrap_or(validity)
            .into())
    }
}

impl rdma::Health for Ferry<'_> {
    fn is_alive(&self) -> bool {
        self.hardware.check_health();
        let alive = self.hardware.is_running();
        if !alive {
            self.eqs.iter().for_each(|eq| eq.flush_kernel_clients());
        }
        alive
    }
}
