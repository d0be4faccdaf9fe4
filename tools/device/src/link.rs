// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How the NICs of a network reach each other.
//!
//! On the *direct link*, the thread that does a sending NIC's work locks the receiver and hands the
//! message over, with no packets. On the *packet link*, which only RoCE has, messages become
//! Ethernet frames and pass through a [`Switch`]. This module has what both the EFA and the RoCE
//! device need for either link; each device implements [`Transmit`] with its own protocol. A link
//! that is "up" or "down" is something else: one NIC's cable.

mod activity;
mod ethernet;
mod payload;
mod runner;
mod switch;
mod topology;

pub use activity::Activity;
pub(crate) use ethernet::Ethernet;
pub(crate) use payload::{Payload, PayloadBuffer};
pub(crate) use runner::{Endpoint, MAX_TURN_BYTES, RETRY_INTERVAL, Runner, Transmit};
pub use switch::{Interface, Switch};
pub(crate) use topology::Topology;
