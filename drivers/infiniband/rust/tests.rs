// SPDX-License-Identifier: GPL-2.0

//! KUnit tests of the crate's own logic. None of them needs a device.

mod conversions;
mod outstanding;
mod wr_list;
