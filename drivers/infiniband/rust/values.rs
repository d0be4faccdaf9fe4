// SPDX-License-Identifier: GPL-2.0

//! The lowest of the crate's three layers, below `objects` and `device`: attributes, work requests
//! and work completions.
//!
//! These are plain values, with their conversions from and to C. None of them owns a resource or
//! knows a driver.

pub(crate) mod access;
pub(crate) mod ah_attr;
pub(crate) mod comp_cntr;
pub(crate) mod device_attr;
pub(crate) mod gid;
pub(crate) mod ioctl;
pub(crate) mod mr;
pub(crate) mod pma;
pub(crate) mod port_attr;
pub(crate) mod qp;
pub(crate) mod qp_attr;
pub(crate) mod srq;
pub(crate) mod wc;
pub(crate) mod wr;
