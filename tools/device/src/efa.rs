// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The emulated EFA, as the kernel's `efa` driver and rdma-core's `libefa` expect it.
//!
//! An EFA has two types of QP. UD is InfiniBand's unreliable datagram. SRD (scalable reliable
//! datagram) is reliable and has RDMA reads and writes, but keeps no order between WRs.
//!
//! A send WR passes through the modules in this order: the program writes a WQE to `sq_bar` and
//! rings a `doorbell`; `qp::send` fetches the WQE, and `wqe` decodes it to a `wr::SendWr`;
//! `delivery` takes the WR to the peer's `qp::recv`; and both ends write a CQE to a `cq`.

mod adapter;
mod ah;
mod counters;
mod cq;
mod delivery;
mod device;
mod doorbell;
mod failure;
mod polling;
mod qp;
mod qp_table;
mod sq_bar;
mod wqe;
mod wr;

pub(crate) use device::Efa;
