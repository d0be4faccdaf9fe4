// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How NICs reach each other.

mod activity;
mod ethernet;
mod payload;
mod runner;
mod switch;
mod topology;

pub use activity::Activity;
pub(crate) use ethernet::Ethernet;
pub(crate) use payload::{Payload, PayloadBuffer};
pub(crate) use runner::{BURST, Endpoint, RETRY_INTERVAL, Runner, Transmit};
pub use switch::{Interface, Switch};
pub(crate) use topology::Topology;
