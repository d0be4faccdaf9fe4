// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Opens the virtio serial ports that connect a guest to the host.

use crate::retry::retry_on;
use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

/// Returns the device node of the port that QEMU has given `name`.
fn find_node(name: &str) -> io::Result<PathBuf> {
    for port in fs::read_dir("/sys/class/virtio-ports")?.flatten() {
        let port_name = fs::read_to_string(port.path().join("name")).unwrap_or_default();
        if port_name.trim() == name {
            return Ok(Path::new("/dev").join(port.file_name()));
        }
    }
    Err(io::ErrorKind::NotFound.into())
}

/// Opens the port `name`. Only one process can have a port open, so while another process has it,
/// this call retries up to the timeout of `retry_on`.
pub fn open_port(name: &str) -> io::Result<File> {
    let node = find_node(name)?;
    retry_on(io::ErrorKind::ResourceBusy, || {
        File::options().read(true).write(true).open(&node)
    })
}

/// Like [`open_port`], but also waits for the port to appear, as it does some time after boot.
pub(crate) fn wait_and_open(name: &str) -> io::Result<File> {
    retry_on(io::ErrorKind::NotFound, || open_port(name))
}
