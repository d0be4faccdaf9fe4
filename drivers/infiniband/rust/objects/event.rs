// SPDX-License-Identifier: GPL-2.0

//! Asynchronous events, and the calls that deliver them to their handlers.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::bindings;
use kernel::prelude::*;

fn new_event(
    device: *mut bindings::ib_device,
    event_type: bindings::ib_event_type,
) -> bindings::ib_event {
    // SAFETY: `ib_event` holds only integers and raw pointers.
    let mut event: bindings::ib_event = unsafe { core::mem::zeroed() };
    event.device = device;
    event.event = event_type;
    event
}

/// Sends an event of a port to all kernel clients and processes. Port 0 means the whole device.
///
/// # Safety
///
/// `device` is registered, and stays so during the call.
pub(crate) unsafe fn dispatch(
    device: *mut bindings::ib_device,
    port_num: u32,
    event_type: bindings::ib_event_type,
) {
    let mut event = new_event(device, event_type);
    event.element.port_num = port_num;
    // SAFETY: The event's device is registered, and the RDMA core copies the event.
    unsafe { bindings::ib_dispatch_event(&event) };
}

/// One of the core's objects that has an `event_handler`: a CQ, a QP or an SRQ.
pub(crate) trait EventSource {
    /// Calls the object's event handler, if it has one.
    ///
    /// # Safety
    ///
    /// `object` is valid, and its creator has finished setting it up.
    unsafe fn deliver(object: *mut Self, event_type: bindings::ib_event_type);
}

/// Implements [`EventSource`], given the object's member of `ib_event.element` and the field that
/// holds its handler's context.
macro_rules! impl_event_source {
    ($name:ident, $element:ident, $context:ident) => {
        impl EventSource for bindings::$name {
            unsafe fn deliver(object: *mut Self, event_type: bindings::ib_event_type) {
                // SAFETY: The object is valid, and its handler is constant once it is set up.
                let Some(handler) = (unsafe { (*object).event_handler }) else {
                    return;
                };
                // SAFETY: The object is valid, and its device does not change.
                let device = unsafe { (*object).device };
                // SAFETY: The object is valid, and its context is constant once it is set up.
                let context: *mut c_void = unsafe { (*object).$context };

                let mut event = new_event(device, event_type);
                event.element.$element = object;
                // SAFETY: The handler gets an event of its own object, and its own context.
                unsafe { handler(&mut event, context) };
            }
        }
    };
}

impl_event_source!(ib_cq, cq, cq_context);
impl_event_source!(ib_qp, qp, qp_context);
impl_event_source!(ib_srq, srq, srq_context);
