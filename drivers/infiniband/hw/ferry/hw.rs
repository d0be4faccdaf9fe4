// SPDX-License-Identifier: GPL-2.0

//! Talks to a device, and knows no verb.
//!
//! [`hardware`] joins the [`registers`] and the [`admin`] queue. It also decides when the device
//! has let go of memory, which a [`handle`] holds until then.

pub(crate) mod admin;
pub(crate) mod bars;
pub(crate) mod counters;
pub(crate) mod eq;
pub(crate) mod features;
pub(crate) mod handle;
pub(crate) mod hardware;
pub(crate) mod interrupt;
pub(crate) mod page_list;
pub(crate) mod registers;
pub(crate) mod ring;
pub(crate) mod routes;
pub(crate) mod shutdown;
