// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What the driver exchanges with `libferry`, as `include/uapi/rdma/ferry-abi.h` lays it out.
//!
//! A process allocates its own [queues](super::queue): zeroed, and starting at a page. Their shapes
//! follow from the verb's own sizes, by [`Shape`](super::queue::Shape)'s functions.

use super::io::Address;

/// The version of these structures.
pub const VERSION: u32 = 1;
/// A private `RDMA_DRIVER_*` number, far above the kernel's list.
pub const DRIVER_ID: u32 = 0x4652;

/// The attribute in which a query of a context gives its [`ContextResponse`].
pub const CONTEXT_ANSWER: u16 = 0x1000;

layout! {
    /// A new or an imported context.
    ContextResponse[16] {
        /// For `mmap`: one page, whose first word is the doorbell.
        doorbell_key: u64,
        max_inline: u32,
        reserved: u32,
    }

    /// A new address handle.
    AhResponse[32] {
        address: Address,
        reserved: u32,
    }

    /// Makes or resizes a completion queue, or resizes a shared receive queue.
    RingRequest[8] {
        memory: u64,
    }

    /// Makes a queue pair. An XRC target has none.
    QpRequest[16] {
        /// The send queue, and then the receive queue if it has one.
        memory: u64,
        send_cookie: u32,
        recv_cookie: u32,
    }

    /// Makes a shared receive queue.
    SrqRequest[16] {
        memory: u64,
        /// For XRC.
        cookie: u32,
        reserved: u32,
    }

    /// The response to an [`SrqRequest`].
    SrqResponse[8] {
        number: u32,
        reserved: u32,
    }
}
