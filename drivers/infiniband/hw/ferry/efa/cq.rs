// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use crate::{
    efa::data::{poll::Poller, KernelCq},
    efa::Efa,
    hw::{
        bars::DOORBELL_SIZE,
        eq::{EventQueue, Subscription},
        features::MAX_DEPTH,
        handle::{Create, Handle},
        hardware::{ObjectId, ParentIds},
        ring::{self, Dma},
    },
    verbs::uar::KernelUarLease, //
};
use ferry_abi::{
    admin::{CqId, CreateCq, CreateCqResp, DeallocUar, DestroyCq, DestroyEq, UarId},
    io::Cqe,
    user::{self, CreateCqCmd},
    Split64, //
};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};
use rdma::{support::SharedPages, CqInit, Umem, User, UserBuffer};

enum Ring {
    User(Arc<SharedPages>),
    /// In memory that the process has brought.
    Pinned(Umem),
    Kernel(Arc<Dma>),
}

impl Ring {
    fn for_user(efa: &Efa<'_>, bytes: usize, buffer: Option<UserBuffer<'_>>) -> Result<Self> {
        let Some(buffer) = buffer else {
            let pages = SharedPages::new(efa.hardware.pci.as_ref(), bytes)?;
            return Ok(Self::User(Arc::new(pages, GFP_KERNEL)?));
        };
        let mut memory = buffer.pin(bytes.next_multiple_of(PAGE_SIZE))?;
        // The command has room for one address.
        if !memory.is_contiguous() {
            return Err(EINVAL);
        }
        Ok(Self::Pinned(memory))
    }
}

/// The fields are dropped in this order. So the queue's number is given up as a listener before
/// the device can hand it out again, and the kernel's UAR outlasts the queue.
pub(crate) struct Cq<'a> {
    subscription: Option<Subscription<'a>>,
    handle: Handle<'a, DestroyCq, Ring>,
    kernel: Option<(Arc<KernelCq<'a>>, KernelUarLease<'a>)>,
}

impl Create for CreateCq {
    type Destroy = DestroyCq;

    fn destroy_command(&self, reply: &CreateCqResp) -> DestroyCq {
        DestroyCq {
            cq_idx: reply.cq_idx,
        }
    }

    fn parents(&self) -> ParentIds {
        let eq = (self.cq_caps_1 & Self::INTERRUPT_MODE_ENABLED != 0)
            .then(|| ObjectId::of(&DestroyEq { eqn: self.eqn }));
        ObjectId::list([
            ObjectId::of(&DeallocUar { uar: self.uar }),
            eq.unwrap_or_default(),
        ])
    }
}

/// What differs between a process's queue and the kernel's.
struct Shape<'s, 'a> {
    depth: u16,
    entry_size: usize,
    /// Those of [`CreateCq::entry`].
    flags: u8,
    eq: Option<&'s Arc<EventQueue<'a>>>,
    uar: UarId,
}

impl<'a> Shape<'_, 'a> {
    fn bytes(&self, efa: &Efa<'a>) -> usize {
        usize::from(self.depth) * self.entry_size * usize::from(efa.features.queues.sub_cqs_per_cq)
    }

    fn create(
        &self,
        efa: &Efa<'a>,
        ring: Ring,
    ) -> Result<(Handle<'a, DestroyCq, Ring>, CreateCqResp)> {
        let command = CreateCq {
            cq_caps_1: self.eq.map_or(0, |_| CreateCq::INTERRUPT_MODE_ENABLED),
            cq_caps_2: (self.entry_size / size_of::<u32>()) as u8 | self.flags,
            sub_cq_depth: self.depth,
            eqn: self.eq.map(|eq| eq.id()).unwrap_or_default(),
            base_addr: Split64::new(match &ring {
                Ring::User(pages) => pages.dma_address(),
                Ring::Pinned(memory) => memory.start_dma_addr(),
                Ring::Kernel(memory) => memory.dma_address(),
            }),
            num_sub_cqs: efa.features.queues.sub_cqs_per_cq,
            uar: self.uar,
            ..Default::default()
        };
        // The depth in the reply is ignored, as the C driver ignores it.
        Handle::create(&efa.hardware, &command, ring)
    }
}

impl<'a> Cq<'a> {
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
        if request.comp_mask != 0 {
            return Err(EOPNOTSUPP);
        }
        let (entry_size, source_gid) = (
            request.cq_entry_size as usize,
            request.flags & CreateCqCmd::WITH_SGID != 0,
        );
        if request.reserved != [0; 5]
            || request.num_sub_cqs != efa.features.queues.sub_cqs_per_cq
            || !(entry_size == size_of::<Cqe>() || (entry_size == Cqe::BASE_SIZE && !source_gid))
        {
            return Err(EINVAL);
        }
        let eq = (request.flags & CreateCqCmd::WITH_COMPLETION_CHANNEL != 0)
            .then(|| efa.event_queue(init))
            .transpose()?;
        let with = |flag, bit| if request.flags & flag != 0 { bit } else { 0 };
        let shape = Shape {
            depth: init.cqe as u16,
            entry_size,
            flags: with(CreateCqCmd::WITH_SGID, CreateCq::SET_SRC_ADDR)
                | with(
                    CreateCqCmd::WITH_SQ_COMP_64_BIT_REQ_ID,
                    CreateCq::SQ_COMP_64_BIT_REQ_ID,
                ),
            eq,
            uar: user.context().uar(),
        };

        let (handle, reply) = shape.create(efa, Ring::for_user(efa, shape.bytes(efa), buffer)?)?;
        let mut response = user::CreateCqResp {
            cq_idx: reply.cq_idx,
            ..Default::default()
        };
        if let Ring::User(pages) = handle.memory()? {
            response.q_mmap_size = pages.size() as u64;
            response.q_mmap_key = user.mmap_entry_insert(pages.clone())?;
        }
        if reply.flags & CreateCqResp::DB_VALID != 0 {
            let doorbell = efa.doorbells.share(user, reply.db_offset, DOORBELL_SIZE)?;
            response.comp_mask = user::CreateCqResp::DB_OFF;
            (response.db_mmap_key, response.db_off) = (doorbell.key, doorbell.offset);
        }
        let subscribe = |eq: &Arc<EventQueue<'a>>| eq.subscribe(&handle, init.notifier.clone());
        let cq = Self {
            subscription: eq.map(subscribe).transpose()?,
            handle,
            kernel: None,
        };
        user.udata().respond(&response)?;
        Ok(cq)
    }

    fn for_kernel(efa: &Efa<'a>, init: &mut CqInit) -> Result<Self> {
        init.cqe = init.cqe.next_power_of_two();
        let eq = efa.event_queue(init)?;
        let (lease, uar) = efa.kernel_uar()?;
        let shape = Shape {
            depth: init.cqe as u16,
            entry_size: size_of::<Cqe>(),
            flags: 0,
            eq: Some(eq),
            uar,
        };

        let memory = Arc::new(
            ring::allocate(efa.hardware.pci.as_ref(), shape.bytes(efa))?,
            GFP_KERNEL,
        )?;
        let (handle, reply) = shape.create(efa, Ring::Kernel(memory.clone()))?;
        if reply.flags & CreateCqResp::DB_VALID == 0 {
            return Err(efa.hardware.reject_reply("CQ without a doorbell"));
        }
        let doorbell = efa.doorbells.map(reply.db_offset, DOORBELL_SIZE)?;
        let rings = efa.features.queues.sub_cqs_per_cq.into();
        let poller = Poller::new(memory, init.cqe, rings, doorbell)?;
        let cq = KernelCq::new(poller, init.notifier.clone())?;
        let subscription = eq.subscribe(&handle, cq.clone())?;
        Ok(Self {
            subscription: Some(subscription),
            handle,
            kernel: Some((cq, lease)),
        })
    }

    pub(crate) fn id(&self) -> Result<CqId> {
        Ok(self.handle.live()?.cq_idx)
    }

    pub(crate) fn try_destroy(&self) -> Result {
        match &self.subscription {
            Some(subscription) => self.handle.try_destroy_routed(&[subscription]),
            None => self.handle.try_destroy(),
        }
    }

    /// `None` for a process's queue.
    pub(crate) fn kernel(&self) -> Option<&Arc<KernelCq<'a>>> {
        self.kernel.as_ref().map(|(cq, _)| cq)
    }
}
