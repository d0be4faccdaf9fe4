// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Ferry's RoCE device. `Documentation/reference/roce-device.rst` specifies its interface.
//!
//! The modules form layers, and none uses a module from a later row of this table:
//!
//! | Layer | Modules |
//! |---|---|
//! | The protocol, which knows nothing of the device | [`transport`], [`packet`] |
//! | Values that the other modules share | [`wr_error`], [`events`], [`queue`], [`sg_list`] |
//! | The objects that QPs use | [`port`], [`cq`], [`mw`], [`paging`], [`srq`], [`adapter`] |
//! | QPs | [`batch`], [`send_wr`], [`recv_queue`], [`qp`], [`qp_table`] |
//! | The NIC as its guest sees it | [`admin`], [`device`] |
//! | Traffic between NICs | [`wire`], [`direct`], [`turn`] |
//!
//! Three terms recur:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - A NIC serves its QPs round robin. In one *turn*, a QP sends up to 256 KiB.
//! - The network has one of two *links*. The *packet link* carries real RoCE v2 frames through an
//!   Ethernet switch. The *direct link* hands whole bursts from one NIC to another.
//!
//! "IBA" in a comment refers to volume 1 of the InfiniBand Architecture Specification. "Software"
//! is whoever posts to a queue or polls it in the guest: the driver, or `libferry` in a process.

mod adapter;
mod admin;
mod batch;
mod cq;
mod device;
mod direct;
mod events;
mod mw;
mod packet;
mod paging;
mod port;
mod qp;
mod qp_table;
mod queue;
mod recv_queue;
mod send_wr;
mod sg_list;
mod srq;
mod transport;
mod turn;
mod wire;
mod wr_error;

pub(crate) use device::Roce;
pub use port::{mac_address, mac_address_of};
pub(crate) use wire::Wire;
