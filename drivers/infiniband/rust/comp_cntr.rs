// SPDX-License-Identifier: GPL-2.0

//! Completion counters: a process counts a queue pair's completions instead of polling each.
//!
//! A counter has two values, which the device keeps in the process's memory.

use crate::{
    bindings,
    context,
    device::Device,
    object::{status, Object},
    qp,
    Builder,
    Operations,
    User,
    UserBuffer, //
};
use kernel::prelude::*;

type CounterObject<T> = Object<bindings::ib_comp_cntr, <T as CompletionCounters>::Counter>;

c_flags! {
    /// A set of [`Operation`]s.
    OperationSet(u32);
    /// What a counter can count.
    Operation {
        /// The QP's sends.
        Send = ib_qp_attach_comp_cntr_op_IB_QP_ATTACH_COMP_CNTR_OP_SEND,
        /// Its receives.
        Recv = ib_qp_attach_comp_cntr_op_IB_QP_ATTACH_COMP_CNTR_OP_RECV,
        /// Its reads.
        Read = ib_qp_attach_comp_cntr_op_IB_QP_ATTACH_COMP_CNTR_OP_RDMA_READ,
        /// Peers' reads.
        RemoteRead = ib_qp_attach_comp_cntr_op_IB_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_READ,
        /// Its writes.
        Write = ib_qp_attach_comp_cntr_op_IB_QP_ATTACH_COMP_CNTR_OP_RDMA_WRITE,
        /// Peers' writes.
        RemoteWrite = ib_qp_attach_comp_cntr_op_IB_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE,
    }
}

c_enum! {
    /// One of a counter's two values.
    Entry {
        /// The operations that have succeeded.
        Completions = ib_uverbs_comp_cntr_entry_IB_UVERBS_COMP_CNTR_ENTRY_COMP,
        /// Those that have failed.
        Errors = ib_uverbs_comp_cntr_entry_IB_UVERBS_COMP_CNTR_ENTRY_ERR,
    }
}

c_enum! {
    /// How a process changes a value.
    Change {
        /// It replaces it.
        Set = ib_uverbs_comp_cntr_modify_op_IB_UVERBS_COMP_CNTR_MODIFY_OP_SET,
        /// It adds to it.
        Add = ib_uverbs_comp_cntr_modify_op_IB_UVERBS_COMP_CNTR_MODIFY_OP_INC,
    }
}

/// What a device's counters can do.
#[derive(Default)]
#[non_exhaustive]
pub struct Limits {
    /// How many there can be.
    pub max_counters: u32,
    /// After this a value is 0 again.
    pub max_value: u64,
    /// What they can count.
    pub operations: OperationSet,
}

/// A driver that has completion counters.
pub trait CompletionCounters: Operations {
    /// The numbers of the attributes that name the memory of each [`Entry`], in the drivers'
    /// namespace.
    const BUFFERS: [u16; 2];
    /// A completion counter. The core drops it after the QPs that it is attached to.
    type Counter: Send + Sync;

    /// The device's limits.
    fn counter_limits(&self) -> Limits;

    /// Makes a counter, with a buffer for each [`Entry`].
    fn create_counter(
        &self,
        buffers: [UserBuffer<'_>; 2],
        user: &mut User<'_, Self>,
    ) -> impl PinInit<Self::Counter, Error>;

    /// Has `counter` count `operations` for the rest of the QP's life. The core has checked that
    /// the set is not empty, and that no other counter has one of them.
    fn attach_counter(
        &self,
        counter: &Self::Counter,
        qp: &Self::Qp,
        operations: OperationSet,
    ) -> Result;

    /// Changes one of a counter's values.
    fn modify_counter(
        &self,
        counter: &Self::Counter,
        entry: Entry,
        change: Change,
        value: u64,
    ) -> Result;

    /// [May refuse](crate#destruction) a process's call to destroy a counter.
    fn try_destroy_counter(&self, _counter: &Self::Counter) -> Result {
        Ok(())
    }
}

impl<T: CompletionCounters> Builder<'_, T> {
    /// Offers completion counters.
    pub fn completion_counters(self) -> Result<Self> {
        let builder = self.with_buffers(
            bindings::uverbs_default_objects_UVERBS_OBJECT_COMP_CNTR,
            bindings::uverbs_methods_comp_cntr_UVERBS_METHOD_COMP_CNTR_CREATE,
            &T::BUFFERS,
        )?;
        Ok(builder.with(ops! {
            query_comp_cntr_caps: Some(query_caps::<T>),
            create_comp_cntr: Some(create::<T>),
            qp_attach_comp_cntr: Some(attach::<T>),
            modify_comp_cntr: Some(modify::<T>),
            destroy_comp_cntr: Some(destroy::<T>),
            size_ib_comp_cntr: size_of::<CounterObject<T>>(),
        }))
    }
}

/// # Safety
///
/// `device` is a registered device of `T`, and `caps` is valid for writes.
unsafe extern "C" fn query_caps<T: CompletionCounters>(
    device: *mut bindings::ib_device,
    caps: *mut bindings::ib_comp_cntr_caps,
    _: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: The caller vouches for both.
    unsafe {
        let limits = Device::<T>::driver(device).counter_limits();
        (*caps).max_counters = limits.max_counters;
        (*caps).max_value = limits.max_value;
        (*caps).supported_qp_attach_ops = limits.operations.known();
    }
    0
}

/// # Safety
///
/// Only for the core to call, as `create_comp_cntr` of a device of `T`.
unsafe extern "C" fn create<T: CompletionCounters>(
    counter: *mut bindings::ib_comp_cntr,
    attrs: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: The core passes this call's attributes, among which the builder has declared the
    // buffers, and an allocation of the size that the table names with its device set. It destroys
    // a counter before its context.
    status(unsafe {
        let buffers = T::BUFFERS.map(|id| UserBuffer::new(attrs, Some(id)));
        CounterObject::<T>::create(
            counter,
            (*counter).device,
            bindings::uverbs_attr_bundle_udata(attrs),
            (),
            |driver: &T, user, place| {
                place.fill(driver.create_counter(buffers, user.ok_or(EINVAL)?))
            },
        )
    })
}

/// # Safety
///
/// `qp` is a live QP of a device of `T`, and no opened one. `counter` is a live counter of that
/// device, and `attr` is valid for reads.
unsafe extern "C" fn attach<T: CompletionCounters>(
    qp: *mut bindings::ib_qp,
    counter: *mut bindings::ib_comp_cntr,
    attr: *mut bindings::ib_qp_attach_comp_cntr_attr,
) -> c_int {
    // SAFETY: The caller vouches for all three.
    let ((driver, qp), counter, mask) = unsafe {
        (
            qp::parts::<T>(qp),
            CounterObject::<T>::data(counter),
            (*attr).op_mask,
        )
    };
    status(driver.attach_counter(counter, qp, OperationSet::from_raw(mask)))
}

/// # Safety
///
/// `counter` is a live counter of a device of `T`.
unsafe extern "C" fn modify<T: CompletionCounters>(
    counter: *mut bindings::ib_comp_cntr,
    entry: bindings::ib_comp_cntr_entry,
    change: bindings::ib_comp_cntr_modify_op,
    value: u64,
) -> c_int {
    // SAFETY: The caller vouches for it.
    let (driver, counter) = unsafe {
        (
            Device::<T>::driver((*counter).device),
            CounterObject::<T>::data(counter),
        )
    };
    // The core passes on whatever numbers the process gave.
    status(match (entry.0.try_into(), change.0.try_into()) {
        (Ok(entry), Ok(change)) => driver.modify_counter(counter, entry, change, value),
        _ => Err(EINVAL),
    })
}

/// # Safety
///
/// `counter` is a live counter of a device of `T` that no QP uses. Once this succeeds, the core
/// does not use it again.
unsafe extern "C" fn destroy<T: CompletionCounters>(counter: *mut bindings::ib_comp_cntr) -> c_int {
    // SAFETY: The caller vouches for it. Only a process makes one, so it has a uobject, with its
    // live context.
    unsafe {
        if context::takes_errors::<T>((*(*counter).uobject).context) {
            let driver = Device::<T>::driver((*counter).device);
            if let Err(why) = driver.try_destroy_counter(CounterObject::<T>::data(counter)) {
                return why.to_errno();
            }
        }
        CounterObject::<T>::destroy(counter)
    }
}
