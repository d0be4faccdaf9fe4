// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How a program tells that it runs in one of Ferry's guests.

use std::{fs, io, path::Path};

const MARKER: &str = "/run/ferry-guest";

pub(crate) fn set() -> io::Result<()> {
    fs::write(MARKER, "")
}

pub fn is_guest() -> bool {
    Path::new(MARKER).exists()
}
