// SPDX-License-Identifier: GPL-2.0

//! Ferry's RoCE device.

mod adapter;
mod cq;
mod delivery;
mod device;
mod envelope;
mod failure;
mod mw;
mod notices;
mod paging;
mod port;
mod qp;
mod qps;
mod queue;
mod receives;
mod srq;
mod transport;
mod work;

pub(crate) use device::Roce;
pub use port::mac_address;
