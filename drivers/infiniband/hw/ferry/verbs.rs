// SPDX-License-Identifier: GPL-2.0

//! The objects and queries that both devices have. [`device`] holds what all verbs need.

pub(crate) mod counters;
mod cq;
pub(crate) mod device;
pub(crate) mod mr;
pub(crate) mod pd;
pub(crate) mod qp_handle;
pub(crate) mod query;
pub(crate) mod shared;
pub(crate) mod uar;
