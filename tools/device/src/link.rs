// SPDX-License-Identifier: GPL-2.0

//! How NICs reach each other.

mod direct;
mod payload;
mod topology;

pub(crate) use direct::{BURST, DirectLink, Endpoint, RETRY_INTERVAL, Transmit};
pub(crate) use payload::{Payload, PayloadBuffer};
pub(crate) use topology::Topology;
