// SPDX-License-Identifier: GPL-2.0

//! The part of posting and polling for kernel clients that is the same for EFA and the RoCE device.
//!
//! Processes post and poll through their provider library, and do not come here.
//!
//! The driver does not rely on the device for what a client's safety depends on. It records each WR
//! itself, and flushes WRs in software, so a QP can be drained even after the device has failed.

pub(crate) mod cq;
pub(crate) mod work;
