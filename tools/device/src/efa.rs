// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The AWS Elastic Fabric Adapter.

mod adapter;
mod ah;
mod counters;
mod cq;
mod delivery;
mod descriptors;
mod device;
mod doorbell;
mod failure;
mod polling;
mod qp;
mod qps;
mod request;

pub(crate) use device::Efa;
