// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! This process's resource limits.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io;

/// Raises the limit on open files, which is usually 1024, as far as the user may.
pub(crate) fn allow_most_files() -> io::Result<()> {
    let most = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(
        Resource::Nofile,
        Rlimit {
            current: most,
            maximum: most,
        },
    )?)
}
