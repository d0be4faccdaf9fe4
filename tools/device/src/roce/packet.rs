// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! RoCE v2 on the wire: conversion between the transport's bursts and Ethernet frames.
//!
//! A frame consists of these parts, in this order:
//!
//! 1. An Ethernet header, an optional VLAN tag, an IPv4 or IPv6 header and a UDP header, which
//!    [`encapsulation`] writes and [`frame`] reads.
//! 2. The base transport header (BTH) and the extended [`headers`] that its [`opcode`] calls for.
//! 3. The payload, padded to a multiple of 4 bytes.
//! 4. The invariant CRC, or [`icrc`].
//!
//! This module keeps no state, and uses nothing of the device model but the transport. "IBA" refers
//! to volume 1 of the InfiniBand Architecture Specification, whose annex A17 defines RoCE v2.
//!
//! A *burst* is a run of consecutive packets of one message, or one acknowledgement.

mod decode;
mod encapsulation;
mod encode;
mod frame;
mod headers;
mod icrc;
mod opcode;
mod route;

pub(crate) use decode::{Packet, PacketError, decode};
pub(crate) use encode::{datagram_grh, encode, wire_size};
pub(crate) use frame::Frame;
pub(crate) use route::{Gid, GidEntry, MacAddress, NULL_GID, Route, Vlan, gid_to_ip};
