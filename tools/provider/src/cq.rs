// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Completion queues (CQs): their creation, resizing, polling and arming.
//!
//! A CQE names its work queue by a *cookie*: a number that the CQ gives to each work queue that is
//! [attached](CqAttachment) to it. An *extended poll* is one with `ibv_start_poll()`.

mod extended;
mod poller;
mod work_completion;
mod work_queues;

pub(crate) use work_queues::WorkQueueRef;

use crate::{
    bindings as c,
    command::UverbsBuffer,
    context::{Context, ensure_within},
    error::{
        EINVAL, EOPNOTSUPP, Result, destroy_result, ensure, return_pointer, return_status,
        to_result,
    },
    lock::SpinLock,
    object::{HeapBox, UseCount, UseCounted, UseRef, VerbsObject},
    pd::{Pd, ResourceType},
    queue_pages::{QueuePages, RingMemory},
};
use ferry_abi::roce::{
    queue::{CompletionRing, CqeFormat, RingLayout},
    user::RingCmd,
};
use poller::{Completion, Poller, Timestamp};
use std::{cell::UnsafeCell, ffi::c_int};

/// A completion queue. Its locks are taken in the order `current`, `poller`, `arming`.
#[repr(C)]
pub(crate) struct Cq {
    verbs: UnsafeCell<c::verbs_cq>,
    /// The completion that an extended poll is at. Only this lock is held from `ibv_start_poll()`
    /// to `ibv_end_poll()`, so the program can call other verbs on the CQ in between.
    current: SpinLock<Completion>,
    poller: SpinLock<Poller>,
    arming: SpinLock<Arming>,
    /// The number of work queues that are attached to the CQ.
    use_count: UseCount,
    /// The parent domain whose allocator provides the CQ's memory.
    parent_domain: Option<UseRef<Pd>>,
}

/// A second handle on the CQ's ring of CQEs, which is used only to arm the CQ. The handle has a
/// lock of its own so that arming does not wait for a poll.
struct Arming {
    ring: CompletionRing,
    memory: RingMemory,
}

// SAFETY: `Cq` is `repr(C)`, and its first field is a `verbs_cq` in an `UnsafeCell`. That is a
// union of an `ibv_cq` and of the `ibv_cq_ex` that extends it.
unsafe impl VerbsObject for Cq {
    type Verbs = c::ibv_cq;
}

// SAFETY: A `Cq` exists only in a `HeapBox`, and `destroy_cq` checks the use count before it frees
// the CQ.
unsafe impl UseCounted for Cq {
    fn use_count(&self) -> &UseCount {
        &self.use_count
    }
}

impl Cq {
    /// Returns the CQ that a verb's argument points to. Fails with `EINVAL` if `cq` is null or does
    /// not belong to `context`.
    ///
    /// # Safety
    ///
    /// `context` must belong to this provider, and `cq` must be null or a CQ of any provider that
    /// is live for `'a`.
    pub(crate) unsafe fn in_context<'a>(
        context: *mut c::ibv_context,
        cq: *mut c::ibv_cq,
    ) -> Result<&'a Cq> {
        ensure(!cq.is_null(), EINVAL)?;
        // SAFETY: `cq` is not null, so it is live.
        ensure(unsafe { (*cq).context } == context, EINVAL)?;
        // SAFETY: `cq` is live, and belongs to a context of this provider.
        Ok(unsafe { Self::from_verbs(cq) })
    }
}

/// Ties a work queue to the CQ on which its WRs complete, and keeps that CQ from being destroyed.
/// Dropping the attachment removes the work queue's unpolled CQEs, and frees its cookie.
pub(crate) struct CqAttachment {
    cq: UseRef<Cq>,
    cookie: u32,
}

impl CqAttachment {
    /// Attaches `work_queue` to `cq`.
    ///
    /// # Safety
    ///
    /// The result must be dropped before what `work_queue` points to is freed.
    pub(crate) unsafe fn new(cq: &Cq, work_queue: WorkQueueRef) -> Result<Self> {
        let mut poller = cq.poller.lock();
        // SAFETY: `drop` removes the cookie, and runs before the work queue is freed.
        let cookie = unsafe { poller.work_queues.insert(work_queue) }?;
        Ok(Self {
            cq: UseRef::new(cq),
            cookie,
        })
    }

    /// Returns the number that the device is to put in the work queue's CQEs.
    pub(crate) fn cookie(&self) -> u32 {
        self.cookie
    }

    /// Removes the work queue's unpolled CQEs. The device must have stopped writing more.
    pub(crate) fn purge(&self) {
        self.cq.poller.lock().purge(self.cookie);
    }
}

impl Drop for CqAttachment {
    fn drop(&mut self) {
        let mut poller = self.cq.poller.lock();
        poller.purge(self.cookie);
        poller.work_queues.remove(self.cookie);
    }
}

/// Returns the layout of a CQ of at least `cqe` entries, if the device allows one.
fn ring_layout(context: &Context, cqe: u32, format: CqeFormat) -> Result<RingLayout> {
    ensure(cqe > 0, EINVAL)?;
    ensure_within(cqe, context.device.attr.max_cqe)?;
    RingLayout::for_cq(cqe, format).ok_or(EINVAL)
}

/// Allocates a CQ and creates it in the kernel.
///
/// # Safety
///
/// `ibv_context` must be an open context of this provider. The completion channel and the parent
/// domain in `attr` must be null or live.
unsafe fn new_cq(
    ibv_context: *mut c::ibv_context,
    attr: &c::ibv_cq_init_attr_ex,
) -> Result<HeapBox<Cq>> {
    let mut parent_domain = None;
    if attr.comp_mask & c::IBV_CQ_INIT_ATTR_MASK_PD != 0 {
        // SAFETY: The context belongs to this provider, and the parent domain is null or live.
        parent_domain = Some(unsafe { Pd::in_context(ibv_context, attr.parent_domain) }?);
    }
    // SAFETY: `ibv_context` is an open context of this provider.
    let context = unsafe { Context::from_verbs(ibv_context) };
    // libibverbs passes the timestamp flag on to the kernel, so `ferry.ko` chooses the same CQE
    // format as the lines below.
    let has_timestamps = attr.wc_flags & u64::from(c::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP) != 0;
    let layout = ring_layout(context, attr.cqe, CqeFormat::new(has_timestamps))?;
    let pages = QueuePages::new(layout.queue_size(), parent_domain, ResourceType::Cq)?;
    let mut cmd = UverbsBuffer::new(RingCmd {
        memory: pages.address(),
    });
    let mut resp = UverbsBuffer::core_only();

    let ring = CompletionRing::new(layout);
    // SAFETY: The pages have the ring's size, and the CQ keeps them as long as it uses the ring.
    let memory = unsafe { pages.ring_memory() };
    let cq = HeapBox::new(Cq {
        verbs: UnsafeCell::default(),
        current: SpinLock::new(Completion::default()),
        poller: SpinLock::new(Poller::new(ring, memory, pages)),
        arming: SpinLock::new(Arming { ring, memory }),
        use_count: UseCount::default(),
        parent_domain: parent_domain.map(UseRef::new),
    })?;
    // SAFETY: The context is open, the objects in `attr` are null or live, the new CQ starts with a
    // `verbs_cq`, and each buffer is passed with its size.
    to_result(unsafe {
        c::ferry_create_cq(
            ibv_context,
            attr,
            cq.verbs_ptr().cast(),
            cmd.as_mut_ptr(),
            cmd.size(),
            resp.as_mut_ptr(),
            resp.size(),
        )
    })?;
    Ok(cq)
}

/// Implements `ibv_create_cq()`.
///
/// # Safety
///
/// `context` must be an open context of this provider, and `channel` must be null or live.
pub(crate) unsafe extern "C" fn create_cq(
    context: *mut c::ibv_context,
    cqe: c_int,
    channel: *mut c::ibv_comp_channel,
    comp_vector: c_int,
) -> *mut c::ibv_cq {
    // The casts make a negative `cqe` or `comp_vector` too large to be accepted.
    let attr = c::ibv_cq_init_attr_ex {
        cqe: cqe as u32,
        channel,
        comp_vector: comp_vector as u32,
        ..Default::default()
    };
    return_pointer(|| {
        // SAFETY: `context` is open, `channel` is null or live, and `attr` has no parent domain.
        let cq = unsafe { new_cq(context, &attr) }?;
        Ok(cq.into_verbs())
    })
}

/// Implements `ibv_create_cq_ex()`.
///
/// # Safety
///
/// `context` must be an open context of this provider. `attr` must be readable, and the completion
/// channel and the parent domain in it null or live.
pub(crate) unsafe extern "C" fn create_cq_ex(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_cq_init_attr_ex,
) -> *mut c::ibv_cq_ex {
    // SAFETY: `attr` is readable.
    let attr = unsafe { &*attr };
    return_pointer(|| {
        let unsupported_wc_flags = attr.wc_flags & !extended::SUPPORTED_WC_FLAGS;
        ensure(unsupported_wc_flags == 0, EOPNOTSUPP)?;
        if attr.comp_mask & c::IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 {
            // A single-threaded CQ takes its locks all the same, because other threads may create
            // and destroy its QPs.
            let unsupported_flags = attr.flags & !c::IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
            ensure(unsupported_flags == 0, EOPNOTSUPP)?;
        }
        // SAFETY: `context` is open, and the objects in `attr` are null or live.
        let cq = unsafe { new_cq(context, attr) }?;
        let cq_ex = cq.into_verbs().cast::<c::ibv_cq_ex>();
        // SAFETY: The CQ's `verbs_cq` is also an `ibv_cq_ex`, and no other thread knows it yet.
        extended::set_ops(unsafe { &mut *cq_ex });
        Ok(cq_ex)
    })
}

/// Implements `ibv_resize_cq()`. The device moves the unpolled CQEs to the new ring.
///
/// # Safety
///
/// `ibv_cq` must be a live CQ of this provider.
pub(crate) unsafe extern "C" fn resize_cq(ibv_cq: *mut c::ibv_cq, cqe: c_int) -> c_int {
    // SAFETY: `ibv_cq` is a live CQ of this provider.
    let cq = unsafe { Cq::from_verbs(ibv_cq) };
    // SAFETY: `ibv_cq` is live, and its `context` never changes.
    let ibv_context = unsafe { (*ibv_cq).context };
    // SAFETY: The context of a live CQ of this provider is open, and belongs to this provider.
    let context = unsafe { Context::from_verbs(ibv_context) };
    return_status(|| {
        let format = cq.arming.lock().ring.format();
        let layout = ring_layout(context, cqe as u32, format)?;
        let parent_domain = cq.parent_domain.as_deref();
        let pages = QueuePages::new(layout.queue_size(), parent_domain, ResourceType::Cq)?;
        // SAFETY: The pages have the new ring's size, and either both go into the CQ below or both
        // are dropped here.
        let memory = unsafe { pages.ring_memory() };
        let mut cmd = UverbsBuffer::new(RingCmd {
            memory: pages.address(),
        });
        let mut resp = UverbsBuffer::core_only();

        // The CQ must be neither polled nor armed while the device moves to the new ring.
        let mut poller = cq.poller.lock();
        let mut arming = cq.arming.lock();
        let ring = arming.ring.prepare_resize(&memory, layout);
        // SAFETY: `ibv_cq` is live, and each buffer is passed with its size.
        to_result(unsafe {
            c::ibv_cmd_resize_cq(
                ibv_cq,
                cqe,
                cmd.as_mut_ptr(),
                cmd.size(),
                resp.as_mut_ptr(),
                resp.size(),
            )
        })?;
        *arming = Arming { ring, memory };
        poller.replace_ring(ring, memory, pages);
        Ok(())
    })
}

/// Implements `ibv_modify_cq()`, which sets the CQ's event moderation.
///
/// # Safety
///
/// `cq` must be a live CQ of this provider, and `attr` must be readable.
pub(crate) unsafe extern "C" fn modify_cq(
    cq: *mut c::ibv_cq,
    attr: *mut c::ibv_modify_cq_attr,
) -> c_int {
    let mut cmd = UverbsBuffer::core_only();
    // SAFETY: `cq` is live, `attr` is readable, and `cmd` is passed with its size.
    unsafe { c::ibv_cmd_modify_cq(cq, attr, cmd.as_mut_ptr(), cmd.size()) }
}

/// Implements `ibv_destroy_cq()`.
///
/// # Safety
///
/// `ibv_cq` must be a live CQ of this provider, and must not be used again if this succeeds.
pub(crate) unsafe extern "C" fn destroy_cq(ibv_cq: *mut c::ibv_cq) -> c_int {
    return_status(|| {
        // SAFETY: `ibv_cq` is a live CQ of this provider.
        let cq = unsafe { Cq::from_verbs(ibv_cq) };
        cq.use_count.ensure_unused()?;
        // SAFETY: `ibv_cq` is live.
        destroy_result(unsafe { c::ibv_cmd_destroy_cq(ibv_cq) })?;
        // SAFETY: `ibv_cq` comes from `into_verbs`. No work queue is attached to it, the device has
        // stopped writing to it, and the program does not use it again.
        unsafe { Cq::free(ibv_cq) };
        Ok(())
    })
}

/// Implements `ibv_poll_cq()`.
///
/// # Safety
///
/// `cq` must be a live CQ of this provider, and `wc` must have room for `num_entries` elements.
// SAFETY: No other library defines symbols with the prefix `ferrydv_`.
#[unsafe(export_name = "ferrydv_poll_cq_array")]
pub(crate) unsafe extern "C" fn poll_cq(
    cq: *mut c::ibv_cq,
    num_entries: c_int,
    wc: *mut c::ibv_wc,
) -> c_int {
    // SAFETY: `cq` is a live CQ of this provider.
    let cq = unsafe { Cq::from_verbs(cq) };
    let mut poller = cq.poller.lock();
    let mut polled = 0;
    while polled < num_entries {
        let Some(completion) = poller.poll_one(Timestamp::Skip) else {
            break;
        };
        // SAFETY: `polled` is less than `num_entries`, so the element is within the array.
        let element = unsafe { wc.add(polled as usize) };
        // SAFETY: The elements of the array are valid for writing.
        unsafe { element.write(completion.wc) };
        polled += 1;
    }
    polled
}

/// Implements `ibv_req_notify_cq()`.
///
/// # Safety
///
/// `cq` must be a live CQ of this provider.
// SAFETY: No other library defines symbols with the prefix `ferrydv_`.
#[unsafe(export_name = "ferrydv_arm_cq")]
pub(crate) unsafe extern "C" fn req_notify_cq(cq: *mut c::ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: `cq` is a live CQ of this provider.
    let cq = unsafe { Cq::from_verbs(cq) };
    let arming = &mut *cq.arming.lock();
    arming.ring.arm(&arming.memory, solicited_only != 0);
    0
}
