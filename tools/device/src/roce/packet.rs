// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! RoCE v2 on the wire: conversion between the transport's bursts and Ethernet frames.
//!
//! A frame consists of these parts, in this order:
//!
//! | Part | Module |
//! |---|---|
//! | Ethernet header, optional VLAN tag, IPv4 or IPv6 header, UDP header | [`encapsulation`], [`frame`] |
//! | Base transport header (BTH), and the extended headers of its opcode | [`headers`], [`opcode`] |
//! | Payload, padded to a multiple of 4 bytes | |
//! | Invariant CRC (ICRC) | [`icrc`] |
//!
//! This module keeps no state, and uses nothing of the device model but the transport. "IBA" refers
//! to volume 1 of the InfiniBand Architecture Specification, whose annex A17 defines RoCE v2.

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
