// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The virtio ports that lead to the host.

use crate::retry::retry;
use std::{
    fs::{self, File},
    io,
    path::Path,
};

const PORTS: &str = "/sys/class/virtio-ports";

/// Opens a virtio port, once no other program has it open.
pub fn open_port(name: &str) -> io::Result<File> {
    let mut ports = fs::read_dir(PORTS)?.flatten();
    let port = ports.find(|port| {
        fs::read_to_string(port.path().join("name")).is_ok_and(|its| its.trim() == name)
    });
    let path = Path::new("/dev").join(port.ok_or(io::ErrorKind::NotFound)?.file_name());
    retry(io::ErrorKind::ResourceBusy, || {
        File::options().read(true).write(true).open(&path)
    })
}
