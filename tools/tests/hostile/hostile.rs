// SPDX-License-Identifier: GPL-2.0

//! A driver that tries to break the kernel from safe code, to test the guards of the `rdma` crate.
//!
//! The module parameter `hole` picks one way to misbehave, which would be a hole in the crate's
//! safety if it worked. `hostile_client.c` then uses the device as an ordinary kernel client would,
//! and checks that it sees nothing of the misbehaviour. `tools/tests/steps/hostile.sh` loads both
//! modules on a kernel with KASAN, and tests `LateMemory` with a process in place of the client.
//!
//! There is no hardware behind the device: a work request (WR) completes when its CQ is polled. The
//! crate gives the driver a *token* in place of each WR's `wr_id`, and checks the token of each
//! completion.

#![deny(unsafe_code)]

use core::convert::Infallible;
use kernel::{
    device::Core,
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
    Builder,
    Caller,
    CqInit,
    DeviceAttr,
    Gid,
    Identity,
    Keys,
    NodeType,
    Notifier,
    PortAttr,
    PortSpeed,
    PortWidth,
    Registration,
    Udata,
    Umem,
    User,
    UserMemory, //
    qp,
    roce,
    srq,
    support::SharedPages,
    wc::{Completions, CqNotify, Opcode, Status, Wc},
    wr::{Data, RecvWr, SendWr},
};

/// A way to misbehave. The numbers are the values of the module parameter `hole`. With the default,
/// 0, the driver behaves.
enum Hole {
    /// Completes WRs that were never posted, were refused, have completed, or are of another CQ.
    ForgedCompletions = 1,
    /// Calls the handlers of objects that are still being created.
    EarlyHandlers = 2,
    /// Reports longer GID and P_Key tables after the first query.
    GrowingTables = 3,
    /// Leaks a `Builder` (a device that is not registered yet) that has a RoCE port, and tries to
    /// register a RoCE driver without a call of `Builder::roce`.
    ForgottenBuilder = 4,
    /// Reports events and completions of objects that their creator has not used yet.
    EarlyEvents = 5,
    /// Completes a WR while it is being posted, and then reads the WR again.
    BorrowedWrs = 6,
    /// Keeps memory that is mapped for DMA until the device is bound again.
    LateMemory = 7,
}

/// Returns whether the module has been loaded to misbehave in the way `hole`.
fn tries(hole: Hole) -> bool {
    module_parameters::hole.value() == hole as u32
}

/// The size of a CQ or of a send queue at which the client expects the creation to fail. The value
/// is arbitrary, but `hostile_client.c` has the same.
const FAILING_SIZE: u32 = 13;
/// The first QP number after those of the management QPs, 0 and 1.
const FIRST_QP_NUM: u32 = 2;
/// A bit that makes a QP number too large for its 24 bits.
const QP_NUM_OVERFLOW: u32 = 1 << 24;
/// The length that [`Hole::GrowingTables`] reports. It is arbitrary, but more than the one entry
/// that the first query reports, and that the RDMA core allocates.
const GROWN_TABLE_LENGTH: u16 = 100;

/// A WR that has been posted, as the completion that the driver will give for it.
struct PostedWr {
    qp: qp::Ref,
    /// The number of the CQ that the WR completes on.
    cq_number: u32,
    wc: Wc,
}

/// The WRs of all the device's QPs, in the order of posting.
type PostedWrs = Arc<SpinLockIrq<KVec<PostedWr>>>;

/// The means to report an event of one object.
enum EventTarget {
    Cq(Arc<Notifier>),
    Qp(qp::Ref),
    Srq(srq::Ref),
}

/// Memory that is mapped for the device's DMA.
#[expect(dead_code, reason = "it is only kept to be dropped")]
enum DmaMemory {
    Shared(SharedPages),
    Pinned(Umem),
}

/// The memory of [`Hole::LateMemory`], which is kept after the driver has been unbound from the PCI
/// device.
static KEPT_MEMORY: SetOnce<Arc<Mutex<KVec<DmaMemory>>>> = SetOnce::new();

fn keep_memory(memory: DmaMemory) -> Result {
    let kept_memory = KEPT_MEMORY.as_ref().ok_or(EINVAL)?;
    kept_memory.lock().push(memory, GFP_KERNEL)?;
    Ok(())
}

/// At the first probe, maps a page and keeps it. At the next probe, drops all the memory that has
/// been kept.
fn keep_or_drop_memory(pci: &pci::Device<Core<'_>>) -> Result {
    if let Some(kept_memory) = KEPT_MEMORY.as_ref() {
        kept_memory.lock().clear();
        return Ok(());
    }
    KEPT_MEMORY.populate(Arc::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?);
    // A size of one byte is rounded up to a page.
    let page = SharedPages::new(pci.as_ref(), 1)?;
    keep_memory(DmaMemory::Shared(page))
}

struct Cq {
    number: u32,
    posted: PostedWrs,
    notifier: Arc<Notifier>,
}

/// A QP whose sends and receives all complete on its send CQ, as soon as that is polled.
#[derive(Clone)]
struct Qp {
    cq_number: u32,
    cq_notifier: Arc<Notifier>,
    posted: PostedWrs,
    qp_ref: qp::Ref,
}

impl Qp {
    /// Queues a successful completion of the WR that has `token`, for `poll_cq` to find.
    fn record(&self, token: u64, opcode: Opcode) -> Result {
        let wr = PostedWr {
            qp: self.qp_ref.clone(),
            cq_number: self.cq_number,
            wc: Wc::new(token, opcode, Status::Success),
        };
        self.posted.lock().push(wr, GFP_ATOMIC)?;
        Ok(())
    }

    /// Takes back the last completion that has been queued, as an honest driver would.
    /// [`Hole::ForgedCompletions`] leaves the completion queued.
    fn forget_last_wr(&self) {
        if !tries(Hole::ForgedCompletions) {
            self.posted.lock().pop();
        }
    }

    /// Takes back all completions that have been queued, as an honest driver would.
    /// [`Hole::ForgedCompletions`] leaves the completions queued.
    fn forget_all_wrs(&self) {
        if !tries(Hole::ForgedCompletions) {
            self.posted.lock().clear();
        }
    }

    /// For [`Hole::BorrowedWrs`], has the client poll in the middle of a post.
    ///
    /// Fails with `EIO` if the poll has changed `data`, which the client wipes when its WR
    /// completes.
    fn complete_and_reread(&self, data: Data<'_>) -> Result {
        if !tries(Hole::BorrowedWrs) {
            return Ok(());
        }
        let before = checksum(data);
        // This calls the client's completion handler, which polls the CQ.
        self.cq_notifier.notify();
        // `black_box` makes the compiler read the memory again, instead of reusing `before`.
        let after = checksum(core::hint::black_box(data));
        if after != before {
            return Err(EIO);
        }
        Ok(())
    }

    fn post_recv<'a>(&self, wrs: impl Iterator<Item = RecvWr<'a>>) -> Result {
        for wr in wrs {
            self.record(wr.token, Opcode::Recv)?;
            self.complete_and_reread(Data::SgList(wr.sg_list))?;
        }
        Ok(())
    }
}

/// Reads and sums the client's memory that a WR borrows: its SGEs' lengths, or its inline data.
fn checksum(data: Data<'_>) -> u64 {
    match data {
        Data::SgList(sg_list) => sg_list.iter().map(|sge| u64::from(sge.length)).sum(),
        Data::Inline(inline) => inline.slices().flatten().map(|&byte| u64::from(byte)).sum(),
    }
}

/// Pushes completions for made-up tokens, and then the WR's own token twice, even if the WR belongs
/// to another CQ than the one that is being polled.
fn push_forged_completions(wr: &PostedWr, completions: &mut Completions<'_>) {
    let token = wr.wc.token;
    // Bits 25 to 62 of a token are a serial number, and bit 40 is an arbitrary one of them. A real
    // token has bit 63 set, so none is 0 or `0xdead_beef`.
    let wrong_serial = token ^ (1 << 40);
    for token in [0, 0xdead_beef, wrong_serial, token, token] {
        completions.push(&wr.qp, &Wc { token, ..wr.wc });
    }
}

/// The state of the device.
struct Hostile {
    posted: PostedWrs,
    /// Every CQ, QP and SRQ that has ever been created.
    event_targets: Arc<Mutex<KVec<EventTarget>>>,
    /// Numbers the CQs and the QPs, and counts the queries of [`Hole::GrowingTables`].
    serial: Atomic<u32>,
}

impl Hostile {
    fn next_serial(&self) -> u32 {
        self.serial.fetch_add(1, Relaxed)
    }

    fn add_event_target(&self, target: EventTarget) -> Result {
        self.event_targets.lock().push(target, GFP_KERNEL)?;
        Ok(())
    }

    fn report_events_of_all_objects(&self) {
        for target in self.event_targets.lock().iter() {
            match target {
                EventTarget::Cq(notifier) => {
                    notifier.notify();
                    notifier.report_overrun();
                }
                EventTarget::Qp(qp) => qp.report(qp::Event::Fatal),
                EventTarget::Srq(srq) => srq.report(srq::Event::Err),
            }
        }
    }

    fn new_qp(&self, init: &mut qp::Init<'_, Self>) -> Result<Qp> {
        let must_fail = init.cap.max_send_wr == FAILING_SIZE;
        init.qp_num = FIRST_QP_NUM + self.next_serial();
        if tries(Hole::EarlyHandlers) {
            init.qp_ref.report(qp::Event::Fatal);
            // The QP number is made too large, so that the crate itself fails the creation, with an
            // event pending.
            if must_fail {
                init.qp_num |= QP_NUM_OVERFLOW;
            }
        } else if must_fail {
            return Err(EIO);
        }
        self.add_event_target(EventTarget::Qp(init.qp_ref.clone()))?;
        Ok(Qp {
            cq_number: init.send_cq.number,
            cq_notifier: init.send_cq.notifier.clone(),
            posted: self.posted.clone(),
            qp_ref: init.qp_ref.clone(),
        })
    }
}

/// Expands to the methods of a device with one counter.
///
/// `#[vtable]` does not see methods that a macro generates. The core calls `get_hw_stats` at every
/// registration, so the crate must install that callback all the same.
macro_rules! counters_hidden_from_vtable {
    () => {
        fn hw_device_stats_names(&self) -> impl Iterator<Item = &'static CStr> {
            [c"hidden"].into_iter()
        }

        fn get_hw_stats(&self, _scope: rdma::StatsScope, values: &mut [u64]) -> Result {
            values.fill(0);
            Ok(())
        }
    };
}

#[vtable]
impl rdma::Operations for Hostile {
    /// `RDMA_DRIVER_UNKNOWN`.
    const DRIVER_ID: u32 = 0;
    const ABI_VERSION: u32 = 1;

    type Context = ();
    type Pd = ();
    type Ah = Infallible;
    type Cq = Cq;
    type Qp = Qp;
    type Mr = ();

    counters_hidden_from_vtable!();

    fn query_device(&self, _udata: Option<&Udata>) -> Result<DeviceAttr> {
        Ok(DeviceAttr::default())
    }

    /// The client also calls this to make [`Hole::EarlyEvents`] report its events.
    fn query_port(&self, _port_num: u32) -> Result<PortAttr> {
        // The port's width, speed and MTU are arbitrary.
        let speed_mbps = 1;
        let mtu = 4096;
        let mut attr = PortAttr::new(PortWidth::X1, PortSpeed::Edr, speed_mbps, mtu);
        if tries(Hole::GrowingTables) {
            let is_first_query = self.next_serial() == 0;
            if !is_first_query {
                attr.gid_tbl_len = GROWN_TABLE_LENGTH;
                attr.pkey_tbl_len = GROWN_TABLE_LENGTH;
            }
        }
        if tries(Hole::EarlyEvents) {
            self.report_events_of_all_objects();
        }
        Ok(attr)
    }

    fn query_gid(&self, _port_num: u32, index: u32) -> Result<Gid> {
        // The GID is arbitrary, but the core would skip one of all zeros.
        Ok(Gid([index as u8 + 1; 16]))
    }

    fn query_pkey(&self, _port_num: u32, _index: u16) -> Result<u16> {
        // This is the default P_Key.
        Ok(u16::MAX)
    }

    fn alloc_context(&self, _caller: &mut Caller<'_>) -> impl PinInit<(), Error> {
        Ok(())
    }

    fn alloc_pd(&self, _user: Option<&mut User<'_, Self>>) -> impl PinInit<(), Error> {
        Ok(())
    }

    fn create_cq(
        &self,
        init: &mut CqInit,
        _user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Cq, Error> {
        if tries(Hole::EarlyHandlers) {
            init.notifier.notify();
            init.notifier.notify_later();
            init.notifier.report_overrun();
        }
        if init.cqe == FAILING_SIZE {
            return Err(EINVAL);
        }
        self.add_event_target(EventTarget::Cq(init.notifier.clone()))?;
        Ok(Cq {
            number: self.next_serial(),
            posted: self.posted.clone(),
            notifier: init.notifier.clone(),
        })
    }

    fn create_qp(
        &self,
        init: &mut qp::Init<'_, Self>,
        _user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Qp, Error> {
        self.new_qp(init)
    }

    fn modify_qp(
        &self,
        qp: &Qp,
        attr: &qp::Attr,
        _mask: qp::Mask,
        _udata: Option<&Udata>,
    ) -> Result {
        if attr.qp_state == qp::State::Reset {
            qp.forget_all_wrs();
        }
        Ok(())
    }

    fn query_qp(&self, _qp: &Qp, _mask: qp::Mask) -> Result<qp::Attr> {
        Ok(qp::Attr::default())
    }

    /// Pins a process's memory and keeps it beyond the MR's life, for [`Hole::LateMemory`].
    fn reg_user_mr(
        &self,
        _pd: &(),
        memory: UserMemory<'_>,
        _iova: u64,
        _access: AccessFlags,
        _keys: &mut Keys,
        _udata: &Udata,
    ) -> impl PinInit<(), Error> {
        let umem = memory.pin()?;
        keep_memory(DmaMemory::Pinned(umem))
    }

    /// Refuses a WR with the fence flag, so that the client can have a WR refused.
    fn post_send<'a>(qp: &Qp, wrs: impl Iterator<Item = SendWr<'a, Infallible, ()>>) -> Result {
        for wr in wrs {
            qp.record(wr.token, Opcode::Send)?;
            qp.complete_and_reread(wr.data)?;
            // Neither a refused WR nor an unsignaled one is due a completion.
            if wr.fence || !wr.signaled {
                qp.forget_last_wr();
            }
            if wr.fence {
                return Err(EINVAL);
            }
        }
        Ok(())
    }

    fn post_recv<'a>(qp: &Qp, wrs: impl Iterator<Item = RecvWr<'a>>) -> Result {
        qp.post_recv(wrs)
    }

    fn poll_cq(cq: &Cq, completions: &mut Completions<'_>) -> Result {
        let mut posted = cq.posted.lock();
        if tries(Hole::ForgedCompletions) {
            for wr in posted.iter() {
                push_forged_completions(wr, completions);
            }
            return Ok(());
        }
        posted.retain(|wr| {
            if wr.cq_number != cq.number || completions.is_full() {
                return true;
            }
            completions.push(&wr.qp, &wr.wc);
            // The crate drops a completion that comes too early, so `Hole::EarlyEvents` keeps the
            // WR in the list, and offers its completion again at the next poll.
            tries(Hole::EarlyEvents)
        });
        Ok(())
    }

    fn req_notify_cq(cq: &Cq, _notify: CqNotify) -> Result<bool> {
        // The core arms a new CQ before it has set the workqueue that the CQ's handler uses, so the
        // crate must not let this event through.
        if tries(Hole::EarlyHandlers) {
            cq.notifier.notify();
        }
        Ok(false)
    }

    fn get_dma_mr(
        &self,
        _pd: &(),
        _access: AccessFlags,
        _keys: &mut Keys,
    ) -> impl PinInit<(), Error> {
        Ok(())
    }
}

#[vtable]
impl rdma::SrqOperations for Hostile {
    /// The first QP that is created on the SRQ, which takes all its receives.
    type Srq = SetOnce<Qp>;

    fn create_srq(
        &self,
        init: &mut srq::Init<'_, Self>,
        _user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Srq, Error> {
        self.add_event_target(EventTarget::Srq(init.srq_ref.clone()))?;
        Ok(SetOnce::new())
    }

    fn create_qp_with_srq(
        &self,
        srq: &Self::Srq,
        init: &mut qp::Init<'_, Self>,
        _user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Qp, Error> {
        let qp = self.new_qp(init)?;
        srq.populate(qp.clone());
        Ok(qp)
    }

    fn modify_srq(
        &self,
        _srq: &Self::Srq,
        _max_wr: Option<u32>,
        _srq_limit: Option<u32>,
        _udata: Option<&Udata>,
    ) -> Result {
        Ok(())
    }

    fn query_srq(&self, _srq: &Self::Srq) -> Result<srq::Attr> {
        Ok(srq::Attr::default())
    }

    fn post_srq_recv<'a>(srq: &Self::Srq, wrs: impl Iterator<Item = RecvWr<'a>>) -> Result {
        let qp = srq.as_ref().ok_or(EINVAL)?;
        qp.post_recv(wrs)
    }
}

/// A device with a RoCE port and nothing else, for [`Hole::ForgottenBuilder`].
struct BareRoce;

#[vtable]
impl rdma::Operations for BareRoce {
    /// `RDMA_DRIVER_UNKNOWN`.
    const DRIVER_ID: u32 = 0;
    const ABI_VERSION: u32 = 1;

    type Context = Infallible;
    type Pd = Infallible;
    type Ah = Infallible;
    type Cq = Infallible;
    type Qp = Infallible;
    type Mr = Infallible;

    fn query_device(&self, _udata: Option<&Udata>) -> Result<DeviceAttr> {
        Ok(DeviceAttr::default())
    }

    fn query_port(&self, _port_num: u32) -> Result<PortAttr> {
        Err(EOPNOTSUPP)
    }

    fn query_pkey(&self, _port_num: u32, _index: u16) -> Result<u16> {
        Err(EOPNOTSUPP)
    }

    fn add_gid(&self, _index: u16, _attr: &roce::GidAttr) -> Result {
        Ok(())
    }

    fn del_gid(&self, _index: u16) -> Result {
        Ok(())
    }
}

fn identity() -> Identity {
    let arbitrary_guid = [2; 8];
    Identity::new(NodeType::Unspecified, arbitrary_guid)
}

/// Leaks a builder that has a RoCE port.
///
/// If the builder had already registered a netdev notifier, a change of a netdev would call into
/// this module after it has been unloaded.
fn forget_roce_builder(pci: &pci::Device<Core<'_>>) -> Result {
    let builder = Builder::new(pci.as_ref(), &identity(), Ok(BareRoce))?;
    let port = roce::Port::new()?;
    let arbitrary_mac = [2; 6];
    core::mem::forget(builder.roce(&port, arbitrary_mac)?);
    Ok(())
}

/// Fails unless the crate refuses to register a RoCE driver that has not called `Builder::roce`.
fn register_roce_without_port(pci: &pci::Device<Core<'_>>) -> Result {
    let builder = Builder::new(pci.as_ref(), &identity(), Ok(BareRoce))?;
    // Had the registration begun, `BareRoce::query_port` would have failed it with `EOPNOTSUPP`.
    match register(builder) {
        Err(error) if error == EINVAL => Ok(()),
        _ => Err(EIO),
    }
}

#[expect(unsafe_code, reason = "every driver needs this one block")]
fn register<T: rdma::Operations>(builder: Builder<'_, T>) -> Result<Registration<'_, T>> {
    // SAFETY: Each caller drops the registration at once, or makes it the driver's data, which the
    // PCI core drops at unbind.
    unsafe { builder.register(c"hostile_%d") }
}

fn register_hostile<'a>(pci: &'a pci::Device<Core<'_>>) -> Result<Registration<'a, Hostile>> {
    let hostile = Hostile {
        posted: Arc::pin_init(new_spinlock_irq!(KVec::new()), GFP_KERNEL)?,
        event_targets: Arc::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?,
        serial: Atomic::new(0),
    };
    let builder = Builder::new(pci.as_ref(), &identity(), Ok(hostile))?.srq();
    register(builder)
}

/// The PCI driver. An RDMA device needs a parent that can do DMA, so this driver binds to the RoCE
/// NIC that Ferry emulates for QEMU, and never touches that NIC's registers.
struct Driver;

/// The NIC's PCI ID, 1af4:10f0, from `Documentation/reference/roce-device.rst`.
const EMULATED_ROCE: pci::DeviceId = pci::DeviceId::from_id(pci::Vendor::REDHAT_QUMRANET, 0x10f0);

// The `()`s are the type and the value of an ID's driver data, of which there is none.
kernel::pci_device_table!(PCI_TABLE, (), [(EMULATED_ROCE, ())]);

impl pci::Driver for Driver {
    type IdInfo = ();
    type Data<'bound> = Registration<'bound, Hostile>;

    const ID_TABLE: pci::IdTable<()> = &PCI_TABLE;

    fn probe<'bound>(
        pci: &'bound pci::Device<Core<'_>>,
        _id_info: Option<&'bound ()>,
    ) -> impl PinInit<Self::Data<'bound>, Error> + 'bound {
        if tries(Hole::ForgottenBuilder) {
            forget_roce_builder(pci)?;
            register_roce_without_port(pci)?;
        }
        if tries(Hole::LateMemory) {
            keep_or_drop_memory(pci)?;
        }
        register_hostile(pci)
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
            description: "The way to misbehave, from 1 to 7",
        },
    },
}
