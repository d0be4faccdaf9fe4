// SPDX-License-Identifier: GPL-2.0

//! EFA's CQs.
//!
//! A CQ consists of several rings of the same depth, the *sub-CQs*, which lie one after another in
//! memory. The device assigns each send queue and each receive queue to one of them.
//!
//! A user access region (UAR) is the pages of doorbells that belong to one process, or to all
//! kernel clients.
//!
//! A `Handle<D, M>` owns an object in the device, the admin command `D` that destroys the object,
//! and the memory `M` that the object uses. `Handle::live` returns that command, which holds the
//! object's number, unless the object may have been destroyed.

use super::{
    data::{
        poll::Poller,
        KernelCq, //
    },
    Efa, //
};
use crate::{
    hw::{
        bars::DOORBELL_SIZE,
        eq::{
            EventQueue,
            Subscription, //
        },
        features::MAX_DEPTH,
        handle::{
            Create,
            Created,
            Handle, //
        },
        hardware::{
            ObjectId,
            ParentIds, //
        },
        ring::{
            self,
            Dma, //
        }, //
    },
    verbs::uar::KernelUarRef, //
};
use ferry_abi::{
    admin::{
        CqId,
        CreateCq,
        CreateCqResp,
        DeallocUar,
        DestroyCq,
        DestroyEq,
        UarId, //
    },
    io::Cqe,
    user::{
        self,
        CreateCqCmd, //
    },
    Split64, //
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::Arc, //
};
use rdma::{
    support::SharedPages,
    CqInit,
    Umem,
    User,
    UserBuffer, //
};

/// The memory that holds a CQ's sub-CQs.
enum Backing {
    /// The driver has allocated the memory, and a process maps it.
    Mapped(Arc<SharedPages>),
    /// A process has provided the memory.
    Pinned(Umem),
    /// The driver has allocated the memory for a kernel client.
    Kernel(Arc<Dma>),
}

impl Backing {
    /// Pins `size` bytes of the process's `buffer`. Without a buffer, this allocates the memory.
    fn for_user(efa: &Efa<'_>, size: usize, buffer: Option<UserBuffer<'_>>) -> Result<Self> {
        let Some(buffer) = buffer else {
            let pages = SharedPages::new(efa.hardware.pci.as_ref(), size)?;
            return Ok(Self::Mapped(Arc::new(pages, GFP_KERNEL)?));
        };
        let mut umem = buffer.pin(size.next_multiple_of(PAGE_SIZE))?;
        // The admin command has room for only one DMA address, so the memory must be contiguous.
        if !umem.is_contiguous() {
            return Err(EINVAL);
        }
        Ok(Self::Pinned(umem))
    }

    fn dma_address(&self) -> u64 {
        match self {
            Self::Mapped(pages) => pages.dma_address(),
            Self::Pinned(umem) => umem.start_dma_addr(),
            Self::Kernel(memory) => memory.dma_address(),
        }
    }
}

/// What only a kernel client's CQ has.
struct KernelPart<'a> {
    cq: Arc<KernelCq<'a>>,
    /// Keeps the UAR with the CQ's doorbell allocated.
    _uar: KernelUarRef<'a>,
}

/// A CQ of a process or of a kernel client.
///
/// The order of the fields matters, because they are dropped in that order. The CQ stops listening
/// for events before the device can reuse its number, and is destroyed before its UAR.
pub(crate) struct Cq<'a> {
    /// Delivers the CQ's completion events. This is `None` for a process's CQ without a completion
    /// channel.
    subscription: Option<Subscription<'a>>,
    handle: Handle<'a, DestroyCq, Backing>,
    /// `None` for a process's CQ.
    kernel: Option<KernelPart<'a>>,
}

impl Create for CreateCq {
    type Destroy = DestroyCq;

    fn destroy_command(&self, reply: &CreateCqResp) -> DestroyCq {
        DestroyCq {
            cq_idx: reply.cq_idx,
        }
    }

    /// Lists the objects that must outlive this one, each named by the command that destroys it.
    fn parents(&self) -> ParentIds {
        let uar = ObjectId::of(&DeallocUar { uar: self.uar });
        if self.cq_caps_1 & Self::INTERRUPT_MODE_ENABLED == 0 {
            return ObjectId::list([uar]);
        }
        ObjectId::list([uar, ObjectId::of(&DestroyEq { eqn: self.eqn })])
    }
}

/// The parameters of a new CQ.
struct CqParams<'e, 'a> {
    sub_cq_depth: u16,
    cqe_size: usize,
    /// The flags of [`CreateCq::cq_caps_2`].
    flags: u8,
    /// The event queue that gets the CQ's completion events, if it has any.
    eq: Option<&'e Arc<EventQueue<'a>>>,
    uar: UarId,
}

impl<'a> CqParams<'_, 'a> {
    /// Returns the size in bytes of all sub-CQs together.
    fn memory_size(&self, efa: &Efa<'a>) -> usize {
        let sub_cq_size = usize::from(self.sub_cq_depth) * self.cqe_size;
        sub_cq_size * usize::from(efa.features.queues.sub_cqs_per_cq)
    }

    /// Creates the CQ in the device.
    fn create(&self, efa: &Efa<'a>, backing: Backing) -> Result<Created<'a, CreateCq, Backing>> {
        let cqe_words = (self.cqe_size / size_of::<u32>()) as u8;
        let mut command = CreateCq {
            cq_caps_2: cqe_words | self.flags,
            sub_cq_depth: self.sub_cq_depth,
            base_addr: Split64::new(backing.dma_address()),
            num_sub_cqs: efa.features.queues.sub_cqs_per_cq,
            uar: self.uar,
            ..Default::default()
        };
        if let Some(eq) = self.eq {
            command.cq_caps_1 = CreateCq::INTERRUPT_MODE_ENABLED;
            command.eqn = eq.id();
        }
        // The depth in the reply is ignored, as it is by the kernel's `efa` driver.
        Handle::create(&efa.hardware, &command, backing)
    }
}

/// Checks a provider's `request` for a CQ, and returns the CQ's parameters.
fn user_params<'e, 'a>(
    efa: &'e Efa<'a>,
    init: &CqInit,
    request: &CreateCqCmd,
    uar: UarId,
) -> Result<CqParams<'e, 'a>> {
    if request.comp_mask != 0 {
        return Err(EOPNOTSUPP);
    }
    if request.reserved != [0; 5] || request.num_sub_cqs != efa.features.queues.sub_cqs_per_cq {
        return Err(EINVAL);
    }
    let cqe_size = request.cq_entry_size as usize;
    let wants_sgid = request.flags & CreateCqCmd::WITH_SGID != 0;
    // A CQE of 16 bytes has no room for the sender's GID.
    let is_valid_size = cqe_size == size_of::<Cqe>() || (cqe_size == Cqe::BASE_SIZE && !wants_sgid);
    if !is_valid_size {
        return Err(EINVAL);
    }

    let mut params = CqParams {
        sub_cq_depth: init.cqe as u16,
        cqe_size,
        flags: 0,
        eq: None,
        uar,
    };
    if request.flags & CreateCqCmd::WITH_COMPLETION_CHANNEL != 0 {
        params.eq = Some(efa.event_queue(init)?);
    }
    if wants_sgid {
        params.flags |= CreateCq::SET_SRC_ADDR;
    }
    if request.flags & CreateCqCmd::WITH_SQ_COMP_64_BIT_REQ_ID != 0 {
        params.flags |= CreateCq::SQ_COMP_64_BIT_REQ_ID;
    }
    Ok(params)
}

impl<'a> Cq<'a> {
    /// Creates a CQ for `user` or, if that is `None`, for a kernel client.
    ///
    /// `buffer` is memory that the process has provided for the CQEs.
    pub(crate) fn new(
        efa: &Efa<'a>,
        init: &mut CqInit,
        user: Option<&mut User<'_, Efa<'a>>>,
        buffer: Option<UserBuffer<'_>>,
    ) -> Result<Self> {
        if init.cqe > efa.features.queues.max_cq_depth.min(MAX_DEPTH) {
            return Err(EINVAL);
        }
        match user {
            Some(user) => Self::for_user(efa, init, user, buffer),
            None => Self::for_kernel(efa, init),
        }
    }

    fn for_user(
        efa: &Efa<'a>,
        init: &CqInit,
        user: &mut User<'_, Efa<'a>>,
        buffer: Option<UserBuffer<'_>>,
    ) -> Result<Self> {
        let request: CreateCqCmd = user.udata().request(CreateCqCmd::MIN_SIZE)?;
        let params = user_params(efa, init, &request, user.context().uar())?;
        let backing = Backing::for_user(efa, params.memory_size(efa), buffer)?;
        let (handle, reply) = params.create(efa, backing)?;

        let mut response = user::CreateCqResp {
            cq_idx: reply.cq_idx,
            ..Default::default()
        };
        if let Backing::Mapped(pages) = handle.memory()? {
            response.q_mmap_size = pages.size() as u64;
            response.q_mmap_key = user.mmap_entry_insert(pages.clone())?;
        }
        if reply.flags & CreateCqResp::DB_VALID != 0 {
            // `share` lets the process `mmap()` the page with the doorbell.
            let doorbell = efa.doorbells.share(user, reply.db_offset, DOORBELL_SIZE)?;
            response.comp_mask = user::CreateCqResp::DB_OFF;
            response.db_mmap_key = doorbell.key;
            response.db_off = doorbell.offset;
        }
        let subscription = match params.eq {
            Some(eq) => Some(eq.subscribe(&handle, init.notifier.clone())?),
            None => None,
        };
        let cq = Self {
            subscription,
            handle,
            kernel: None,
        };
        user.udata().respond(&response)?;
        Ok(cq)
    }

    fn for_kernel(efa: &Efa<'a>, init: &mut CqInit) -> Result<Self> {
        init.cqe = init.cqe.next_power_of_two();
        let eq = efa.event_queue(init)?;
        let (uar_ref, uar) = efa.kernel_uar()?;
        let params = CqParams {
            sub_cq_depth: init.cqe as u16,
            cqe_size: size_of::<Cqe>(),
            flags: 0,
            eq: Some(eq),
            uar,
        };

        let memory = ring::allocate(efa.hardware.pci.as_ref(), params.memory_size(efa))?;
        let memory = Arc::new(memory, GFP_KERNEL)?;
        let (handle, reply) = params.create(efa, Backing::Kernel(memory.clone()))?;
        if reply.flags & CreateCqResp::DB_VALID == 0 {
            return Err(efa.hardware.reject_reply("CQ without a doorbell"));
        }
        let doorbell = efa.doorbells.map(reply.db_offset, DOORBELL_SIZE)?;
        let num_sub_cqs = efa.features.queues.sub_cqs_per_cq.into();
        let poller = Poller::new(memory, init.cqe, num_sub_cqs, doorbell)?;
        let cq = KernelCq::new(poller, init.notifier.clone())?;
        let subscription = eq.subscribe(&handle, cq.clone())?;
        Ok(Self {
            subscription: Some(subscription),
            handle,
            kernel: Some(KernelPart { cq, _uar: uar_ref }),
        })
    }

    /// Returns the CQ's number in the device. This fails if the CQ may have been destroyed, as
    /// after a destroy command that has timed out.
    pub(crate) fn id(&self) -> Result<CqId> {
        Ok(self.handle.live()?.cq_idx)
    }

    /// Returns what a kernel client polls, and `None` for a process's CQ.
    pub(crate) fn kernel(&self) -> Option<&Arc<KernelCq<'a>>> {
        self.kernel.as_ref().map(|kernel| &kernel.cq)
    }

    /// Destroys the CQ in the device. If the device refuses, the CQ goes on getting its events.
    pub(crate) fn try_destroy(&self) -> Result {
        match &self.subscription {
            Some(subscription) => self.handle.try_destroy_routed(&[subscription]),
            None => self.handle.try_destroy(),
        }
    }
}
