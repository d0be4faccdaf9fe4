// SPDX-License-Identifier: GPL-2.0

//! A safe interface to the RDMA core, for drivers.
//!
//! A driver implements [`Operations`] on the state of one device, with an associated type for each
//! kind of object. It hands that state to a [`Builder`], names the optional families that it also
//! implements, and keeps the [`Registration`] for as long as it is bound:
//!
//! ```
//! use kernel::device::{Bound, Device};
//! use rdma::{Builder, Counters, Identity, KernelVerbs, NodeType, Registration};
//!
//! fn bind<T>(parent: &Device<Bound>, state: T) -> Result<Registration<'_, T>>
//! where
//!     T: KernelVerbs + Counters,
//! {
//!     let identity = Identity::new(NodeType::Unspecified, [2, 0, 0, 0, 0, 0, 0, 1]);
//!     let builder = Builder::new(parent, &identity, Ok(state))?.kernel_verbs().counters()?;
//!     // SAFETY: The registration becomes the driver's data, which is dropped at unbind.
//!     unsafe { builder.register(c"mine_%d") }
//! }
//! ```
//!
//! | Family | Trait | Turned on by |
//! |---|---|---|
//! | Posting and polling by kernel clients | [`KernelVerbs`] | [`Builder::kernel_verbs`] |
//! | `hw_counters` | [`Counters`] | [`Builder::counters`] |
//! | A port's standard `counters` | [`pma::PerformanceManagement`] | [`Builder::performance_management`] |
//! | Regions from dma-bufs | none | [`Builder::dma_buf`] |
//! | An ioctl that describes a region | [`MrQuery`] | [`Builder::mr_query`] |
//! | Noticing a dead device | [`Health`] | [`Builder::health`] |
//! | A RoCE v2 port | [`roce::Roce`] | [`Builder::roce`] |
//! | Shared receive queues | [`srq::SharedReceive`] | [`Builder::shared_receive`] |
//! | XRC | [`Xrc`] | [`Builder::xrc`] |
//! | Multicast | [`Multicast`] | [`Builder::multicast`] |
//! | Memory windows | [`Windows`] | [`Builder::windows`] |
//! | On-demand paging | [`odp::OnDemand`] | [`Builder::on_demand`] |
//! | Resizing a CQ | [`ResizeCq`] | [`Builder::resize_cq`] |
//! | A CQ in a process's memory | [`CqBuffers`] | [`Builder::cq_buffers`] |
//! | Completion counters | [`comp_cntr::CompletionCounters`] | [`Builder::completion_counters`] |
//! | Changing a region | [`Reregistration`] | [`Builder::reregistration`] |
//! | Importing a context | [`ContextQuery`] | [`Builder::context_query`] |
//! | Holding a CQ's events back | [`CqModeration`] | [`Builder::cq_moderation`] |
//! | Querying an address handle | [`AhQuery`] | [`Builder::ah_query`] |
//! | The firmware's version | [`Firmware`] | [`Builder::firmware`] |
//! | A description that can be changed | none | [`Builder::description`] |
//! | Details in `rdma resource` | [`Resources`], [`SrqResources`] | [`Builder::resources`], [`Builder::srq_resources`] |
//!
//! # Objects
//!
//! A verb that creates an object returns its initialiser, and the object is built in place, in
//! the core's allocation. A plain [`Result`](kernel::error::Result) is such an initialiser.
//!
//! # Destruction
//!
//! An object is dropped, in a context that may sleep, and that cannot fail. The core drops an
//! object before those that it was made from, and all of them before the device. When a device is
//! removed, that happens at once, even with files open.
//!
//! Where a process asks for it, and so can be told of a failure, the driver is first called through
//! a method such as [`Operations::try_dereg_mr`]. After an error the object stays, and must go on
//! working. After a success it is dropped. The method is not called for a kernel client, nor for
//! what a process leaves behind, so the drop must also work alone.
//!
//! # What is left to the driver
//!
//! Nothing here knows what a device does with a DMA address. The driver must keep memory, a
//! [`Umem`] for one, until the device can no longer reach it.
//!
//! C header: `include/rdma/ib_verbs.h`

#[macro_use]
mod macros;

mod bindings;
mod object;

mod ah;
mod attr;
mod binding;
pub mod comp_cntr;
mod context;
mod counters;
mod cq;
mod device;
mod health;
mod ioctl;
mod kernel_verbs;
mod link;
mod mmap;
mod mr;
mod multicast;
mod node;
#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
pub mod odp;
mod operations;
mod outstanding;
mod pd;
pub mod pma;
mod port;
pub mod qp;
mod resources;
pub mod roce;
pub mod srq;
pub mod support;
#[cfg(CONFIG_FERRY_KUNIT_TEST)]
mod tests;
mod udata;
mod umem;
pub mod wc;
mod window;
pub mod wr;
mod xrc;

pub use ah::{AhAttr, AhQuery};
pub use attr::{Capabilities, Capability, DeviceAttr, Identity, NodeType, PagingUse, PagingUses};
pub use counters::{Counters, Scope};
pub use cq::{CqBuffers, CqInit, CqModeration, Notifier, ResizeCq};
pub use device::{Builder, Registration};
pub use health::Health;
pub use ioctl::{ContextQuery, MrQuery};
pub use kernel_verbs::KernelVerbs;
pub use mmap::Mappable;
pub use mr::{Access, AccessFlags, Keys, Reregistration};
pub use multicast::Multicast;
pub use node::Firmware;
pub use operations::{Operations, Refused};
pub use port::{Gid, PortAttr, PortSpeed, PortWidth};
pub use resources::{Details, Resources, SrqResources};
pub use udata::{Caller, Udata, User};
pub use umem::{Blocks, Umem, UserBuffer, UserMemory};
pub use window::{WindowType, Windows};
pub use xrc::Xrc;

/// What the kernel's print macros put before a line.
const __LOG_PREFIX: &[u8] = b"rdma\0";
