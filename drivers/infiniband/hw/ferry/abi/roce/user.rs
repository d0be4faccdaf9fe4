// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The driver-specific data of uverbs commands on the RoCE device: what the driver exchanges with
//! its libibverbs provider, `libferry`. A command here comes from a process, and is not an admin
//! command.
//!
//! A process allocates its own [queues](super::queue), zeroed and page-aligned, and the driver pins
//! them. The provider and the driver each work out a queue's
//! [`RingLayout`](super::queue::RingLayout) from the sizes in the verb's attributes, so no command
//! carries a layout.
//!
//! A *cookie* is a number that software gives to a work queue, and that the device repeats in each
//! of that queue's CQEs.
//!
//! In `Name[8]`, the number is the structure's size in bytes.
//!
//! C header: [`include/uapi/rdma/ferry-abi.h`](srctree/include/uapi/rdma/ferry-abi.h)

use super::io::AddressVector;

/// The version by which libibverbs matches a provider with the driver.
///
/// This number does not follow [`VERSION`](super::VERSION), because libibverbs would then hide the
/// device from a mismatched `libferry` before the driver could log what has to be rebuilt.
pub const UVERBS_ABI_VERSION: u32 = 1;
/// A private `RDMA_DRIVER_*` number, far above those in the kernel's list. Its bytes are "FR" in
/// ASCII.
pub const DRIVER_ID: u32 = 0x4652;

/// The attribute of `UVERBS_METHOD_QUERY_CONTEXT` that returns an [`AllocUcontextResp`]. 0x1000 is
/// the first ID that uverbs leave to drivers.
pub const ATTR_QUERY_CONTEXT_RESP: u16 = 0x1000;

layout! {
    /// Opens a user context.
    AllocUcontextCmd[8] {
        /// The [`VERSION`](super::VERSION) of the device's interface that the provider is built
        /// for. The driver refuses any but its own with `EPROTO`.
        interface_version: u32,
        reserved: u32,
    }

    /// The response to [`AllocUcontextCmd`], and to the query by which `ibv_import_device()` learns
    /// of an existing context.
    AllocUcontextResp[16] {
        /// The offset to pass to `mmap()` for the page with the context's doorbell.
        db_mmap_key: u64,
        max_inline_data: u32,
        reserved: u32,
    }

    /// The driver's part of the response to `ibv_create_ah()`.
    CreateAhResp[32] {
        /// What the provider copies into each WQE that uses the AH.
        av: AddressVector,
        reserved: u32,
    }

    /// Creates or resizes a CQ, or resizes an SRQ.
    RingCmd[8] {
        /// The virtual address of the queue.
        memory: u64,
    }

    /// Creates a QP. An XRC target QP has no queues, and is created without this structure.
    CreateQpCmd[16] {
        /// The virtual address of the send queue. The receive queue follows, if the QP has one.
        memory: u64,
        /// The [cookie](super::io::Cqe::cookie) of the QP's send CQEs.
        send_cookie: u32,
        /// The cookie of the QP's receive CQEs.
        recv_cookie: u32,
    }

    /// Creates an SRQ.
    CreateSrqCmd[16] {
        /// The virtual address of the queue.
        memory: u64,
        /// For an XRC SRQ: the [cookie](super::io::Cqe::cookie) of its CQEs.
        cookie: u32,
        reserved: u32,
    }

    /// The response to [`CreateSrqCmd`].
    CreateSrqResp[8] {
        srqn: u32,
        reserved: u32,
    }
}
