// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A marker file, by which the `ferry` binary can tell whether it runs in a guest or on the host.

use std::{fs, io, path::Path};

const MARKER: &str = "/run/ferry-guest";

/// Creates the marker. Only a guest's init calls this function.
pub(crate) fn set() -> io::Result<()> {
    fs::write(MARKER, "")
}

/// Returns whether this process runs in one of Ferry's guests.
pub fn is_guest() -> bool {
    Path::new(MARKER).exists()
}
