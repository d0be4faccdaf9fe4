// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! RoCE v2 on the wire: between bursts and Ethernet frames. It keeps no state.

mod frame;
mod opcode;
mod transport;

pub(super) use frame::Frame;
pub(super) use transport::{Defect, Packet, datagram_header, decode, encode, measure};
