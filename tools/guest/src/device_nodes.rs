// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Makes the device nodes whose modules are not loaded yet, as udev does on a stock system.
//! Opening such a node has the kernel load its module.

use super::modules;
use anyhow::{Context, Result};
use rustix::{
    fs::{CWD, FileType, Mode, chmod, makedev, mknodat},
    io::Errno,
};
use std::{fs, path::Path};

/// Distributions let every user open this node, since its driver checks privileges itself.
const PUBLIC_NODE: &str = "net/tun";

/// A line of `modules.devname`, such as `tun net/tun c10:200`.
#[derive(Debug, PartialEq)]
struct Node<'a> {
    name: &'a str,
    kind: FileType,
    major: u32,
    minor: u32,
}

impl<'a> Node<'a> {
    /// `None` for a comment.
    fn parse(line: &'a str) -> Option<Self> {
        let [_module, name, number] = Vec::from_iter(line.split(' '))[..] else {
            return None;
        };
        let (kind, number) = match number.split_at_checked(1)? {
            ("b", number) => (FileType::BlockDevice, number),
            ("c", number) => (FileType::CharacterDevice, number),
            _ => return None,
        };
        let (major, minor) = number.split_once(':')?;
        Some(Self {
            name,
            kind,
            major: major.parse().ok()?,
            minor: minor.parse().ok()?,
        })
    }

    fn make(&self) -> Result<()> {
        let path = Path::new("/dev").join(self.name);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        let mode = Mode::from(if self.name == PUBLIC_NODE {
            0o666
        } else {
            0o600
        });
        match mknodat(CWD, &path, self.kind, mode, makedev(self.major, self.minor)) {
            // Its module is loaded already, and the kernel has made it.
            Err(Errno::EXIST) => return Ok(()),
            result => result?,
        }
        // The umask has taken bits from the mode.
        Ok(chmod(&path, mode)?)
    }
}

pub(super) fn make() -> Result<()> {
    let list = fs::read_to_string(modules::directory().join("modules.devname"))
        .context("cannot read modules.devname")?;
    for node in list.lines().filter_map(Node::parse) {
        node.make()
            .with_context(|| format!("cannot make /dev/{}", node.name))?;
    }
    Ok(())
}
