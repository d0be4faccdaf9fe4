// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Completion queues.

mod extended;
mod reader;
mod source;

pub(crate) use source::{Source, Subscription};

use crate::{
    bindings as c,
    command::Message,
    context::{Context, ensure_within},
    error::{EINVAL, EOPNOTSUPP, Result, check, check_destroyed, ensure, pointer, status},
    lock::Lock,
    memory::{Pages, Purpose, Words},
    object::{Counted, Heap, Held, Object, Users},
    pd::Pd,
};
use ferry_abi::roce::{
    queue::{CompletionRing, CqeFormat, RingLayout},
    user::RingCmd,
};
use reader::Reader;
use std::{cell::UnsafeCell, ffi::c_int};

#[repr(C)]
pub(crate) struct Cq {
    verbs: UnsafeCell<c::verbs_cq>,
    /// The completion that an extended poll has come to. Only this is locked from the start of a
    /// poll to its end, so other verbs can be called in between.
    current: Lock<extended::Current>,
    /// Locked after `current`.
    reader: Lock<Reader>,
    /// Locked after `reader`.
    alarm: Lock<Alarm>,
    users: Users,
    pd: Option<Held<Pd>>,
}

/// The reader's ring once more, of which only the header is used.
struct Alarm {
    ring: CompletionRing,
    words: Words,
}

// SAFETY: See its definition. A `verbs_cq` is a union of `ibv_cq` and its extension.
unsafe impl Object for Cq {
    type Verbs = c::ibv_cq;
}

// SAFETY: It is on the heap, and `destroy` checks.
unsafe impl Counted for Cq {
    fn users(&self) -> &Users {
        &self.users
    }
}

impl Cq {
    /// The CQ that an argument names, which must be of `context`.
    ///
    /// # Safety
    ///
    /// `context` is this provider's, and `cq` is null or lives for `'a`.
    pub(crate) unsafe fn of<'a>(
        context: *mut c::ibv_context,
        cq: *mut c::ibv_cq,
    ) -> Result<&'a Cq> {
        // SAFETY: By the caller's promise; and what is of our context is ours.
        unsafe {
            ensure(!cq.is_null() && (*cq).context == context, EINVAL)?;
            Ok(Self::from_verbs(cq))
        }
    }
}

fn allocate(
    context: &Context,
    entries: u32,
    timestamps: bool,
    pd: Option<&Pd>,
) -> Result<(RingLayout, Pages)> {
    ensure(entries > 0, EINVAL)?;
    ensure_within(entries, context.attributes.max_cqe)?;
    let shape = RingLayout::for_cq(entries, CqeFormat::new(timestamps)).ok_or(EINVAL)?;
    Ok((shape, Pages::new(shape.queue_size(), pd, Purpose::Cq)?))
}

/// # Safety
///
/// `context` is a live context of this provider, and the channel and parent domain that `init`
/// names are null or live.
unsafe fn make(context: *mut c::ibv_context, init: &c::ibv_cq_init_attr_ex) -> Result<Heap<Cq>> {
    let pd = (init.comp_mask & c::IBV_CQ_INIT_ATTR_MASK_PD != 0)
        // SAFETY: By the caller's promise.
        .then(|| unsafe { Pd::of(context, init.parent_domain) })
        .transpose()?;
    // libibverbs tells the kernel, which refuses it for a device without a clock.
    let timestamps = init.wc_flags & u64::from(c::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP) != 0;
    // SAFETY: By the caller's promise.
    let own = unsafe { Context::from_verbs(context) };
    let (shape, pages) = allocate(own, init.cqe, timestamps, pd)?;
    let mut command = Message::new(RingCmd {
        memory: pages.address(),
    });
    let ring = CompletionRing::new(shape);
    // SAFETY: The pages are of the ring's size, and the CQ keeps them for as long as the ring.
    let words = unsafe { pages.words() };
    let cq = Heap::new(Cq {
        verbs: UnsafeCell::default(),
        current: Lock::new(Default::default()),
        reader: Lock::new(Reader::new(ring, words, pages)),
        alarm: Lock::new(Alarm { ring, words }),
        users: Users::default(),
        pd: pd.map(Held::new),
    })?;
    let mut response = Message::new(());
    let (size, room) = (command.size(), response.size());
    let (command, response) = (command.as_ptr(), response.as_ptr());
    // SAFETY: By the caller's promise, and the buffers have these sizes.
    check(unsafe {
        c::ferry_create_cq(
            context,
            init,
            cq.verbs().cast(),
            command,
            size,
            response,
            room,
        )
    })?;
    Ok(cq)
}

pub(crate) unsafe extern "C" fn create(
    context: *mut c::ibv_context,
    entries: c_int,
    channel: *mut c::ibv_comp_channel,
    vector: c_int,
) -> *mut c::ibv_cq {
    let (cqe, comp_vector) = (entries as u32, vector as u32);
    let init = c::ibv_cq_init_attr_ex {
        cqe,
        channel,
        comp_vector,
        ..Default::default()
    };
    // SAFETY: The verbs' contract.
    pointer(|| Ok(unsafe { make(context, &init) }?.into_verbs()))
}

pub(crate) unsafe extern "C" fn create_ex(
    context: *mut c::ibv_context,
    init: *mut c::ibv_cq_init_attr_ex,
) -> *mut c::ibv_cq_ex {
    // SAFETY: The verbs' contract. Nothing else has the new CQ while its functions are set.
    pointer(|| unsafe {
        let init = &*init;
        ensure(init.wc_flags & !extended::FIELDS == 0, EOPNOTSUPP)?;
        if init.comp_mask & c::IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 {
            // Such a CQ is locked all the same: other threads may make and destroy its QPs.
            ensure(
                init.flags & !c::IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0,
                EOPNOTSUPP,
            )?;
        }
        let cq = make(context, init)?.into_verbs().cast();
        extended::install(&mut *cq);
        Ok(cq)
    })
}

pub(crate) unsafe extern "C" fn resize(verbs: *mut c::ibv_cq, entries: c_int) -> c_int {
    // SAFETY: The verbs' contract.
    let (cq, context) = unsafe { (Cq::from_verbs(verbs), Context::from_verbs((*verbs).context)) };
    status(|| {
        let timestamps = cq.alarm.lock().ring.format() == CqeFormat::Timestamped;
        let (shape, pages) = allocate(context, entries as u32, timestamps, cq.pd.as_deref())?;
        // SAFETY: As in `make`.
        let words = unsafe { pages.words() };
        let mut command = Message::new(RingCmd {
            memory: pages.address(),
        });
        let mut response = Message::new(());
        let (size, room) = (command.size(), response.size());

        let (mut reader, mut alarm) = (cq.reader.lock(), cq.alarm.lock());
        let ring = alarm.ring.prepare_resize(&words, shape);
        // SAFETY: The verbs' contract, and the buffers have these sizes.
        check(unsafe {
            c::ibv_cmd_resize_cq(
                verbs,
                entries,
                command.as_ptr(),
                size,
                response.as_ptr(),
                room,
            )
        })?;
        *alarm = Alarm { ring, words };
        reader.move_to(ring, words, pages);
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn modify(
    cq: *mut c::ibv_cq,
    attr: *mut c::ibv_modify_cq_attr,
) -> c_int {
    let mut command = Message::new(());
    // SAFETY: The verbs' contract, and the command has this size.
    unsafe { c::ibv_cmd_modify_cq(cq, attr, command.as_ptr(), command.size()) }
}

pub(crate) unsafe extern "C" fn destroy(cq: *mut c::ibv_cq) -> c_int {
    // SAFETY: The verbs' contract. It is freed once neither we nor the device have a use for it.
    status(|| unsafe {
        Cq::from_verbs(cq).users.ensure_none()?;
        check_destroyed(c::ibv_cmd_destroy_cq(cq)).map(|()| Cq::free(cq))
    })
}

// SAFETY: The name is in this library's own prefix.
#[unsafe(export_name = "ferrydv_poll_cq_array")]
pub(crate) unsafe extern "C" fn poll(cq: *mut c::ibv_cq, room: c_int, wc: *mut c::ibv_wc) -> c_int {
    // SAFETY: The verbs' contract.
    let mut reader = unsafe { Cq::from_verbs(cq) }.reader.lock();
    let mut count = 0;
    while count < room {
        let Some((completion, _)) = reader.next(false) else {
            break;
        };
        // SAFETY: The verbs' contract: the array has room for so many.
        unsafe { wc.add(count as usize).write(completion) };
        count += 1;
    }
    count
}

// SAFETY: The name is in this library's own prefix.
#[unsafe(export_name = "ferrydv_arm_cq")]
pub(crate) unsafe extern "C" fn arm(cq: *mut c::ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: The verbs' contract.
    let Alarm { ring, words } = &mut *unsafe { Cq::from_verbs(cq) }.alarm.lock();
    ring.arm(words, solicited_only != 0);
    0
}
