// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! InfiniBand's transport layer: the [`Requester`] and the [`Responder`] of a QP.
//!
//! Both are state machines with no I/O, clock or lock, and use nothing else of the device model.
//! They exchange [bursts](Burst), which are runs of consecutive packets, and know a payload only by
//! its length. Their *owner* asks them what to do next, moves the bytes, and reports back.
//!
//! In comments, "IBA" is volume 1 of the InfiniBand Architecture Specification. "IBA 9.7.4.1" is
//! one of its sections, and "IBA C9-74" and "IBA o9-66" are compliance statements.

mod attr;
mod burst;
mod error;
mod message;
mod psn;
mod requester;
mod responder;
#[cfg(test)]
mod tests;

pub(crate) use attr::{TransportAttr, UNRELIABLE_PAGE_WAIT};
pub(crate) use burst::{Burst, Nak, PacketRange, Response};
pub(crate) use error::{FatalNak, RNR_REASON, RequestError};
pub(crate) use message::{ATOMIC_SIZE, AtomicMasks, Message};
pub(crate) use psn::{Psn, PsnOrder};
pub(crate) use requester::{Placement, Requester, Transmission};
pub(crate) use responder::{RequestPart, Responder};
