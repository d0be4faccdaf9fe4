// SPDX-License-Identifier: GPL-2.0

//! The driver's lowest layer. It talks to a device, and knows nothing of verbs.
//!
//! [`hardware`] joins the [`registers`] and the [`admin`] queue, runs commands, and resets a device
//! that has failed. A [`handle`] owns one object in the device, and keeps the object's memory for
//! as long as the device can reach it.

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
