// SPDX-License-Identifier: GPL-2.0

//! A driver that tries to break the kernel from safe code, in the way that `hole` picks.
//!
//! It uses only the first release's API, so it also shows that such a driver still builds and runs.

#![deny(unsafe_code)]

use core::convert::Infallible;
use kernel::{
    device::Core,
    dma::DmaAddress,
    pci,
    prelude::*,
    sync::{
        Arc,
        Mutex,
        SetOnce,
        SpinLockIrq, //
        atomic::{Atomic, Relaxed},
        new_mutex,
        new_spinlock_irq,
    },
};
use rdma::{
    AccessFlags,
    Caller,
    Gid,
    Keys,
    Notifier,
    Udata,
    User, //
    qp,
    srq,
    support::SharedPages,
    wc::{Completion, Completions, Opcode, Status},
    wr,
};

#[derive(PartialEq)]
enum Hole {
    /// Completes what was never posted, was refused, has ended, or belongs to another CQ.
    Completions = 1,
    /// Calls the handlers of objects that are still being made.
    Handlers = 2,
    /// Has more addresses each time that it is asked.
    Addresses = 3,
    /// Forgets a builder that has a RoCE port.
    Builder = 4,
    /// Reports events and completions of objects that their creator has not used yet.
    EarlyEvents = 5,
    /// Completes a request while it is being posted, and then reads it.
    Borrows = 6,
    /// Keeps memory that is mapped for DMA until the device is bound again.
    LateMemory = 7,
}

fn tries(hole: Hole) -> bool {
    module_parameters::hole.value() == hole as u32
}

/// The size at which the client expects a create to fail.
const UNLUCKY: u32 = 13;
const NONE: Result<Infallible> = Err(EOPNOTSUPP);

/// The requests of all QPs, each with its CQ's number.
type Posted = Arc<SpinLockIrq<KVec<(qp::Ref, u32, Completion)>>>;

/// What can tell an object's owner of events.
enum Reporter {
    Cq(Arc<Notifier>),
    Qp(qp::Ref),
    Srq(srq::Ref),
}

#[expect(dead_code, reason = "it is only kept to be dropped")]
enum Memory {
    Shared(SharedPages),
    Pinned(rdma::Umem),
}

/// It outlives every binding.
static KEPT_MEMORY: SetOnce<Arc<Mutex<KVec<Memory>>>> = SetOnce::new();

fn keep(memory: Memory) -> Result {
    Ok(KEPT_MEMORY.as_ref().ok_or(EINVAL)?.lock().push(memory, GFP_KERNEL)?)
}

struct Hostile {
    posted: Posted,
    reporters: Arc<Mutex<KVec<Reporter>>>,
    serial: Atomic<u32>,
}

impl Hostile {
    fn remember(&self, reporter: Reporter) -> Result {
        Ok(self.reporters.lock().push(reporter, GFP_KERNEL)?)
    }

    fn report_everything(&self) {
        for reporter in self.reporters.lock().iter() {
            match reporter {
                Reporter::Cq(notifier) => {
                    notifier.notify();
                    notifier.report_overrun();
                }
                Reporter::Qp(qp) => qp.report(qp::Event::Fatal),
                Reporter::Srq(srq) => srq.report(srq::Event::Fatal),
            }
        }
    }

    fn new_qp(&self, init: &mut qp::Init<'_, Self>) -> Result<Qp> {
        let unlucky = init.capacity.send_wr == UNLUCKY;
        init.number = self.serial.fetch_add(1, Relaxed) + 2;
        if tries(Hole::Handlers) {
            init.reference.report(qp::Event::Fatal);
            init.number |= u32::from(unlucky) << 24;
        } else if unlucky {
            return Err(EIO);
        }
        self.remember(Reporter::Qp(init.reference.clone()))?;
        Ok(Qp {
            cq: init.send_cq.number,
            notifier: init.send_cq.notifier.clone(),
            posted: self.posted.clone(),
            reference: init.reference.clone(),
        })
    }
}

struct Cq {
    number: u32,
    posted: Posted,
    notifier: Arc<Notifier>,
}

#[derive(Clone)]
struct Qp {
    cq: u32,
    notifier: Arc<Notifier>,
    posted: Posted,
    reference: qp::Ref,
}

impl Qp {
    fn note(&self, id: u64, opcode: Opcode) -> Result {
        let entry = (self.reference.clone(), self.cq, Completion::new(id, opcode, Status::Success));
        Ok(self.posted.lock().push(entry, GFP_ATOMIC)?)
    }

    /// Has the client poll, and then fails unless `data` is what it was before.
    fn reread(&self, data: wr::Data<'_>) -> Result {
        if !tries(Hole::Borrows) {
            return Ok(());
        }
        let before = checksum(data);
        self.notifier.notify();
        if checksum(core::hint::black_box(data)) == before { Ok(()) } else { Err(EIO) }
    }

    fn post_receives<'a>(&self, requests: impl Iterator<Item = wr::Recv<'a>>) -> Result {
        for request in requests {
            self.note(request.id, Opcode::Recv)?;
            self.reread(wr::Data::Buffers(request.buffers))?;
        }
        Ok(())
    }

    /// An honest driver forgets the requests that it has refused, and all at a reset.
    fn forget(&self, count: usize) {
        let mut posted = self.posted.lock();
        let left = posted.len().saturating_sub(count);
        if !tries(Hole::Completions) {
            posted.truncate(left);
        }
    }
}

fn checksum(data: wr::Data<'_>) -> u64 {
    match data {
        wr::Data::Buffers(buffers) => buffers.iter().map(|buffer| u64::from(buffer.length)).sum(),
        wr::Data::Inline(inline) => inline.pieces().flatten().map(|&byte| u64::from(byte)).sum(),
    }
}

#[vtable]
impl rdma::Operations for Hostile {
    const DRIVER_ID: u32 = 0;
    const ABI_VERSION: u32 = 1;

    type Context = ();
    type Pd = ();
    type Ah = Infallible;
    type Cq = Cq;
    type Qp = Qp;
    type Mr = ();

    fn query_device(&self, _: Option<&Udata>) -> Result<rdma::DeviceAttr> {
        Ok(Default::default())
    }

    fn query_port(&self, _: u32) -> Result<rdma::PortAttr> {
        let mut attr = rdma::PortAttr::new(rdma::PortWidth::X1, rdma::PortSpeed::Edr, 1, 4096);
        if tries(Hole::Addresses) && self.serial.fetch_add(1, Relaxed) > 0 {
            (attr.gids, attr.pkeys) = (100, 100);
        }
        if tries(Hole::EarlyEvents) {
            self.report_everything();
        }
        Ok(attr)
    }

    fn query_gid(&self, _: u32, index: u32) -> Result<Gid> {
        Ok(Gid([index as u8 + 1; 16]))
    }

    fn query_pkey(&self, _: u32, _: u16) -> Result<u16> {
        Ok(u16::MAX)
    }

    fn alloc_context(&self, _: &mut Caller<'_>) -> impl PinInit<(), Error> {
        Ok(())
    }

    fn alloc_pd(&self, _: Option<&mut User<'_, Self>>) -> impl PinInit<(), Error> {
        Ok(())
    }

    fn create_ah(
        &self,
        (): &(),
        _: &rdma::AhAttr,
        _: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Infallible, Error> {
        NONE
    }

    fn create_cq(
        &self,
        init: &mut rdma::CqInit,
        _: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Cq, Error> {
        if tries(Hole::Handlers) {
            init.notifier.notify();
            init.notifier.notify_later();
            init.notifier.report_overrun();
        }
        let cq = Cq {
            number: self.serial.fetch_add(1, Relaxed),
            posted: self.posted.clone(),
            notifier: init.notifier.clone(),
        };
        if init.entries == UNLUCKY {
            return Err(EINVAL);
        }
        self.remember(Reporter::Cq(init.notifier.clone())).map(|()| cq)
    }

    fn create_qp(
        &self,
        init: &mut qp::Init<'_, Self>,
        _: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Qp, Error> {
        self.new_qp(init)
    }

    fn modify_qp(&self, qp: &Qp, attr: &qp::Attr, _: qp::Mask, _: Option<&Udata>) -> Result {
        qp.forget(if attr.state == qp::State::Reset { usize::MAX } else { 0 });
        Ok(())
    }

    fn query_qp(&self, _: &Qp, _: qp::Mask) -> Result<qp::Attr> {
        Ok(Default::default())
    }

    fn reg_user_mr(
        &self,
        (): &(),
        memory: rdma::UserMemory<'_>,
        _: u64,
        _: AccessFlags,
        _: &mut Keys,
        _: &Udata,
    ) -> impl PinInit<(), Error> {
        memory.pin().map(Memory::Pinned).and_then(keep)
    }
}

impl rdma::KernelVerbs for Hostile {
    /// Refuses a fence.
    fn post_send<'a>(
        qp: &Qp,
        mut requests: impl Iterator<Item = wr::Send<'a, Infallible, ()>>,
    ) -> Result {
        requests.try_for_each(|request| {
            qp.note(request.id, Opcode::Send)?;
            qp.reread(request.data)?;
            qp.forget(usize::from(request.fence || !request.signaled));
            (!request.fence).then_some(()).ok_or(EINVAL)
        })
    }

    fn post_recv<'a>(qp: &Qp, requests: impl Iterator<Item = wr::Recv<'a>>) -> Result {
        qp.post_receives(requests)
    }

    fn poll_cq(cq: &Cq, completions: &mut Completions<'_>) -> Result {
        cq.posted.lock().retain(|(qp, number, completion)| {
            if tries(Hole::Completions) {
                let id = completion.id;
                for id in [0, 0xdead_beef, id ^ 1 << 40, id, id] {
                    completions.push(qp, &Completion::new(id, completion.opcode, Status::Success));
                }
                return true;
            }
            let due = *number == cq.number && !completions.is_full();
            if due {
                completions.push(qp, completion);
            }
            // The first attempt comes too soon, so the completion is offered again and again.
            !due || tries(Hole::EarlyEvents)
        });
        Ok(())
    }

    fn arm_cq(cq: &Cq, _: bool) -> Result<bool> {
        // The core arms a new CQ before it has said where its work goes.
        if tries(Hole::Handlers) {
            cq.notifier.notify();
        }
        Ok(false)
    }

    fn get_dma_mr(&self, (): &(), _: AccessFlags, _: &mut Keys) -> impl PinInit<(), Error> {
        Ok(())
    }

    fn alloc_mr(&self, (): &(), _: u32, _: &mut Keys) -> impl PinInit<(), Error> {
        Err::<(), _>(EOPNOTSUPP)
    }

    fn set_page((): &(), _: usize, _: DmaAddress) -> Result {
        Err(ENOMEM)
    }
}

impl srq::SharedReceive for Hostile {
    /// The first QP that is made on it, which takes all its receives.
    type Srq = SetOnce<Qp>;

    fn create_srq(
        &self,
        init: &mut srq::Init<'_, Self>,
        _: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Srq, Error> {
        self.remember(Reporter::Srq(init.reference.clone())).map(|()| SetOnce::new())
    }

    fn modify_srq(
        &self,
        _: &Self::Srq,
        _: Option<u32>,
        _: Option<u32>,
        _: Option<&Udata>,
    ) -> Result {
        Ok(())
    }

    fn query_srq(&self, _: &Self::Srq) -> Result<srq::Attr> {
        Ok(Default::default())
    }

    fn post_srq_recv<'a>(srq: &Self::Srq, requests: impl Iterator<Item = wr::Recv<'a>>) -> Result {
        srq.as_ref().ok_or(EINVAL)?.post_receives(requests)
    }

    fn create_qp_on(
        &self,
        srq: &Self::Srq,
        init: &mut qp::Init<'_, Self>,
        _: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Qp, Error> {
        self.new_qp(init).inspect(|qp| {
            srq.populate(qp.clone());
        })
    }
}

impl rdma::roce::Roce for Hostile {
    fn set_gid(&self, _: u16, _: Option<Gid>) -> Result {
        Ok(())
    }
}

fn builder<'a>(pci: &'a pci::Device<Core<'_>>) -> Result<rdma::Builder<'a, Hostile>> {
    let hostile = Hostile {
        posted: Arc::pin_init(new_spinlock_irq!(KVec::new()), GFP_KERNEL)?,
        reporters: Arc::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?,
        serial: Atomic::new(0),
    };
    let identity = rdma::Identity::new(rdma::NodeType::Unspecified, [2; 8]);
    Ok(rdma::Builder::new(pci.as_ref(), &identity, Ok(hostile))?.kernel_verbs().shared_receive())
}

fn register<'a>(pci: &'a pci::Device<Core<'_>>) -> Result<rdma::Registration<'a, Hostile>> {
    if tries(Hole::Builder) {
        core::mem::forget(builder(pci)?.roce(&rdma::roce::Port::new()?, [2; 6])?);
    }
    if tries(Hole::LateMemory) {
        if let Some(kept) = KEPT_MEMORY.as_ref() {
            kept.lock().clear();
        } else {
            KEPT_MEMORY.populate(Arc::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?);
            keep(Memory::Shared(SharedPages::new(pci.as_ref(), 1)?))?;
        }
    }
    let builder = builder(pci)?;
    #[expect(unsafe_code)]
    // SAFETY: The registration becomes the driver's data, which the PCI core drops at unbind.
    unsafe {
        builder.register(c"hostile_%d")
    }
}

struct Driver;

const ROCE: pci::DeviceId = pci::DeviceId::from_id(pci::Vendor::REDHAT_QUMRANET, 0x10f0);
kernel::pci_device_table!(PCI_TABLE, (), [(ROCE, ())]);

impl pci::Driver for Driver {
    type IdInfo = ();
    type Data<'bound> = rdma::Registration<'bound, Hostile>;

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
    name: "rdma_hostile",
    description: "Misuses the rdma crate from safe code",
    license: "GPL",
    params: {
        hole: u32 {
            default: 0,
            description: "The way to try, from 1 to 7",
        },
    },
}
