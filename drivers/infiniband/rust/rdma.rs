// SPDX-License-Identifier: GPL-2.0

//! A safe interface to the RDMA core, for drivers.
//!
//! A driver implements [`Operations`] on the state of one device, with an associated type for each
//! kind of object. It hands that state to a [`Builder`], names the optional families that it also
//! implements, and keeps the [`Registration`] for as long as it is bound:
//!
//! ```ignore
//! let builder = rdma::Builder::new(parent, &identity, device)?.kernel_verbs().counters()?;
//! // SAFETY: The registration is part of the driver's data, which is dropped at unbind.
//! let registration = unsafe { builder.register(c"mine_%d") }?;
//! ```
//!
//! | Family | Trait | Turned on by |
//! |---|---|---|
//! | Posting and polling by kernel clients | [`KernelVerbs`] | [`Builder::kernel_verbs`] |
//! | `hw_counters` | [`Counters`] | [`Builder::counters`] |
//! | Regions from dma-bufs | none | [`Builder::dma_buf`] |
//! | An ioctl that describes a region | [`MrQuery`] | [`Builder::mr_query`] |
//! | Noticing a dead device | [`Health`] | [`Builder::health`] |
//!
//! # Objects
//!
//! A verb that creates an object returns its initialiser, and the object is built in place, in
//! the core's allocation. A plain [`Result`](kernel::error::Result) is such an initialiser. There
//! are no verbs that destroy: the object is dropped, in a context that may sleep, and that cannot
//! fail. The core drops an object before those that it was made from, and all of them before the
//! device. When a device is removed, that happens at once, even with files open.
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
mod context;
mod counters;
mod cq;
mod device;
mod health;
mod ioctl;
mod kernel_verbs;
mod mmap;
mod mr;
mod operations;
mod pd;
pub mod qp;
pub mod support;
mod udata;
mod umem;
pub mod wc;
pub mod wr;

pub use ah::AhAttr;
pub use attr::{DeviceAttr, Gid, Identity, NodeType, PortAttr, PortSpeed, PortWidth};
pub use counters::{Counters, Scope};
pub use cq::{CqInit, Notifier};
pub use device::{Builder, Registration};
pub use health::Health;
pub use ioctl::MrQuery;
pub use kernel_verbs::KernelVerbs;
pub use mmap::Mappable;
pub use mr::{Access, AccessFlags, Keys};
pub use operations::{Operations, Refused};
pub use udata::{Udata, User};
pub use umem::{Blocks, Umem, UserMemory};
