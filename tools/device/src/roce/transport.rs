// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! InfiniBand's transport layer: two state machines with no I/O, clock or lock of their own.
//!
//! They admin [bursts](Burst), and know a payload only by its length. Their owner moves the
//! bytes, between asking what to do and saying that it has been done.

mod burst;
mod limits;
mod requester;
mod responder;
#[cfg(test)]
mod tests;

pub(super) use burst::{ATOMIC_SIZE, Burst, Extent, Masks, Message, Nak, Psn, Response};
pub(super) use limits::Limits;
pub(super) use requester::{Placement, Requester, Transmission, UNRELIABLE_PAGE_WAIT};
pub(super) use responder::{Responder, Step};
