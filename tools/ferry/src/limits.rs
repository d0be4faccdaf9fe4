// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Raises the resource limits that a run with many guests, NICs or shared directories would exceed.

use rustix::process::{Resource, getrlimit, setrlimit};
use std::io;

/// Raises the soft limit on open files, which is usually 1024, to the hard limit.
pub(crate) fn raise_open_file_limit() -> io::Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit)?;
    Ok(())
}
