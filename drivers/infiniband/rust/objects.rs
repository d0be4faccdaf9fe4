// SPDX-License-Identifier: GPL-2.0

//! The middle of the crate's three layers, between `values` and `device`: the RDMA core's objects,
//! and what this crate keeps for them.
//!
//! An object knows only the objects that it is made from: a QP knows its CQs, but a CQ knows no QP
//! other than by a weak reference, the [`qp_ref::Ref`]. Nothing here knows the
//! [`Operations`](crate::Operations) trait. The driver's part of an object is a type parameter.

pub(crate) mod binding;
pub(crate) mod cq;
pub(crate) mod driver_attrs;
pub(crate) mod event;
pub(crate) mod link;
pub(crate) mod mmap;
pub(crate) mod mr;
pub(crate) mod notifier;
pub(crate) mod object;
#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
pub(crate) mod odp;
pub(crate) mod outstanding;
pub(crate) mod poller;
pub(crate) mod qp;
pub(crate) mod qp_ref;
pub(crate) mod roce_port;
pub(crate) mod srq;
pub(crate) mod ucontext;
pub(crate) mod udata;
pub(crate) mod umem;
pub(crate) mod work_queues;
pub(crate) mod wr_list;
