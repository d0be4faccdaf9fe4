// SPDX-License-Identifier: GPL-2.0

//! What both devices share of the data path of kernel clients. Processes post and poll without the
//! kernel.

pub(crate) mod cq;
pub(crate) mod work;
