// SPDX-License-Identifier: GPL-2.0

//! A safe interface to the RDMA core, for device drivers.
//!
//! A driver implements [`Operations`], the counterpart of `struct ib_device_ops`, on the state of
//! one device. It hands that state to a [`Builder`], and keeps the [`Registration`] for as long as
//! it is bound to the parent device:
//!
//! ```
//! use kernel::device::{Bound, Device};
//! use rdma::{Builder, Identity, NodeType, Operations, Registration};
//!
//! fn probe<T: Operations>(parent: &Device<Bound>, state: T) -> Result<Registration<'_, T>> {
//!     // The array is an arbitrary node GUID. Its leading 2 marks it as locally administered.
//!     let identity = Identity::new(NodeType::Unspecified, [2, 0, 0, 0, 0, 0, 0, 1]);
//!     let builder = Builder::new(parent, &identity, Ok(state))?;
//!     // SAFETY: The registration becomes the driver's data, which is dropped at unbind.
//!     unsafe { builder.register(c"mine_%d") }
//! }
//! ```
//!
//! # Optional verbs
//!
//! Most optional verbs are methods of [`Operations`] that have a default. To offer one, implement
//! it. Where verbs only work together, implementing some but not all of them fails to compile.
//!
//! A feature that needs a type or a value from the driver also takes a call on the [`Builder`].
//! [`Builder::register`] fails, and logs the name of the call, if a driver has left the call out
//! although it implements the feature's methods of [`Operations`], or `query_device` reports it:
//!
//! | Feature | Implemented by | Enabled by |
//! |---|---|---|
//! | Shared receive queues | [`SrqOperations`] | [`Builder::srq`] |
//! | XRC | [`XrcOperations`] | [`Builder::xrc`] |
//! | Memory windows | [`MwOperations`] | [`Builder::mw`] |
//! | Completion counters | [`CompCntrOperations`] | [`Builder::comp_cntr`] |
//! | A RoCE v2 port | [`Operations::add_gid`] | [`Builder::roce`] |
//! | On-demand paging | `Operations::reg_odp_mr` | `Builder::odp` |
//!
//! # Creating objects
//!
//! Each kind of object is an associated type. A verb that creates an object returns its
//! initializer, and the object is built in place, behind the core's C structure. A plain
//! [`Result`](kernel::error::Result) is such an initializer.
//!
//! # Destroying objects
//!
//! An object is destroyed by dropping it, which cannot fail. The drop may sleep, except that of an
//! AH if `AH_MAY_SLEEP` is `false`. The core drops an object before the objects that it was made
//! from, and every object before the driver's value that implements [`Operations`]. When a device
//! is unregistered, its objects are dropped at once, even if processes have the device open.
//!
//! A process that destroys an object can be told of a failure. So in that case the driver is first
//! asked, through a method such as [`Operations::try_dereg_mr`]. If the method fails, the object
//! stays, and must go on working. If it succeeds, the object is dropped. The method is not called
//! for a kernel client (an in-kernel user of verbs, such as NVMe over RDMA), for the objects that a
//! process leaves behind when it closes the device, or for an XRC target QP. So the drop must also
//! work without that call. User contexts and XRC domains have no such method.
//!
//! # What is left to the driver
//!
//! This crate cannot know what a device does with a DMA address. The driver must keep memory, such
//! as a [`Umem`] (a process's pinned memory), until the device can no longer reach it.
//!
//! # Layers
//!
//! The source has three layers, each of which uses only the layers below it. From the lowest up:
//! `values` has attributes, work requests and completions; `objects` has what this crate keeps for
//! CQs, QPs, MRs and the others; and `device` has the table of operations and the registration.
//! [`support`], which fills gaps in the `kernel` crate, lies below them all.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

#![warn(
    clippy::multiple_unsafe_ops_per_block,
    clippy::undocumented_unsafe_blocks
)]

#[macro_use]
mod macros;

mod bindings;
mod device;
mod objects;
pub mod support;
#[cfg(CONFIG_RUST_RDMA_KUNIT_TEST)]
mod tests;
mod values;

pub use device::{
    operations::{
        comp_cntr::CompCntrOperations,
        mw::MwOperations,
        srq::SrqOperations,
        user::User,
        xrc::XrcOperations,
        Operations,
        Refused,
        StatsScope, //
    },
    registration::{Builder, Registration},
};
pub use objects::{
    cq::CqInit,
    driver_attrs::DriverAttrs,
    mmap::Mappable,
    notifier::Notifier,
    udata::{Caller, Udata},
    umem::{DmaBlocks, Umem, UserBuffer, UserMemory}, //
};
pub use values::{
    access::{Access, AccessFlags},
    ah_attr::AhAttr,
    device_attr::{
        AtomicCap,
        CqCaps,
        DeviceAttr,
        DeviceCapFlag,
        DeviceCapFlags,
        Identity,
        NodeType,
        OdpCaps,
        OdpTransportCap,
        OdpTransportCaps, //
    },
    gid::Gid,
    mr::{Keys, MwType},
    port_attr::{Mtu, PortAttr, PortSpeed, PortState, PortWidth},
};

/// The attributes of completion counters. [`CompCntrOperations`] has their verbs.
///
/// C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
pub mod comp_cntr {
    pub use crate::values::comp_cntr::{AttachOp, AttachOps, Caps, Entry, ModifyOp, PerEntry};
}

/// The IDs of what a driver adds to the uverbs ioctl interface.
///
/// Every ID must lie in the drivers' namespace, which starts at `1 << UVERBS_ID_NS_SHIFT`.
///
/// C header: [`include/rdma/uverbs_ioctl.h`](srctree/include/rdma/uverbs_ioctl.h)
pub mod ioctl {
    pub use crate::values::ioctl::{OutputAttr, QueryMrMethod};
}

/// On-demand paging: memory regions that pin nothing, and whose pages the device asks for.
///
/// A driver implements [`Operations::reg_odp_mr`] and also `map_pages`, `unmap_pages` and
/// `resolve_fault`, which only edit its device's page table. It passes the device's page faults to
/// [`odp::MrTable::fault`]. This crate has the MMU notifiers, their locks and the work that serves
/// faults.
///
/// C header: [`include/rdma/ib_umem_odp.h`](srctree/include/rdma/ib_umem_odp.h)
#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
pub mod odp {
    pub use crate::objects::odp::{Fault, MrTable, Page, MAX_PAGES};
}

/// A port's standard counters, for [`Operations::query_port_counters`].
///
/// C header: [`include/rdma/ib_pma.h`](srctree/include/rdma/ib_pma.h)
pub mod pma {
    pub use crate::values::pma::{PortCounters, Traffic};
}

/// Queue pairs.
///
/// C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
pub mod qp {
    pub use crate::{
        device::operations::qp_init::Init,
        objects::qp_ref::Ref,
        values::{
            qp::{Cap, Event, SigType, State, Type},
            qp_attr::{modify_qp_is_ok, Attr, Field, Mask}, //
        },
    };
}

/// A RoCE v2 port, and its GID table. See [`Builder::roce`].
///
/// C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
pub mod roce {
    pub use crate::{
        objects::roce_port::Port,
        values::gid::{GidAttr, GidType}, //
    };
}

/// Shared receive queues. [`SrqOperations`] has their verbs.
///
/// C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
pub mod srq {
    pub use crate::{
        device::operations::srq::Init,
        objects::srq::Ref,
        values::srq::{Attr, Event}, //
    };
}

/// The work completions of kernel clients.
///
/// C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
pub mod wc {
    pub use crate::{
        objects::poller::Completions,
        values::wc::{CqNotify, NetworkType, Opcode, Status, Wc}, //
    };
}

/// The work requests of kernel clients.
///
/// C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
pub mod wr {
    pub use crate::values::wr::{
        Data,
        Destination,
        Inline,
        Masked,
        Op,
        RecvWr,
        RegWr,
        Remote,
        SendWr,
        Sge, //
    };
}

/// The prefix that the kernel's print macros give each line.
const __LOG_PREFIX: &[u8] = b"rdma\0";
