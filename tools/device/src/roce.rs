// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Ferry's RoCE device.

mod adapter;
mod cq;
mod device;
mod direct;
mod envelope;
mod failure;
mod mw;
mod notices;
mod packet;
mod paging;
mod port;
mod qp;
mod qps;
mod queue;
mod receives;
mod srq;
mod transport;
mod turn;
mod wire;
mod work;

pub(crate) use device::Roce;
pub use port::{mac_address, mac_address_of};
pub(crate) use wire::Wire;
