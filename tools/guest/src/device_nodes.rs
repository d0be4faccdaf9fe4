// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Creates the device nodes of modules that are not loaded yet, as udev does on a stock system.
//!
//! When a program opens such a node, such as `/dev/net/tun`, the kernel loads the module.

use crate::{files, modules};
use anyhow::{Context, Result};
use rustix::{
    fs::{CWD, Dev, FileType, Mode, chmod, makedev, mknodat},
    io::Errno,
};
use std::{fs, path::Path};

/// Distributions let every user open this node, since its driver checks privileges itself.
const WORLD_WRITABLE_NODE: &str = "net/tun";

/// A device node from `modules.devname`, the list that `depmod` writes beside the modules.
struct Node<'a> {
    /// The path below `/dev`.
    name: &'a str,
    file_type: FileType,
    number: Dev,
}

impl<'a> Node<'a> {
    /// Parses a line such as `tun net/tun c10:200`. Returns `None` for a comment.
    fn parse(line: &'a str) -> Option<Self> {
        let fields: Vec<&str> = line.split(' ').collect();
        let [_module, name, device] = fields[..] else {
            return None;
        };
        let (letter, numbers) = device.split_at_checked(1)?;
        let file_type = match letter {
            "b" => FileType::BlockDevice,
            "c" => FileType::CharacterDevice,
            _ => return None,
        };
        let (major, minor) = numbers.split_once(':')?;
        Some(Self {
            name,
            file_type,
            number: makedev(major.parse().ok()?, minor.parse().ok()?),
        })
    }

    fn create(&self) -> Result<()> {
        let path = Path::new("/dev").join(self.name);
        files::create_parent_dirs(&path)?;
        let mode = match self.name {
            WORLD_WRITABLE_NODE => Mode::from(0o666),
            _ => Mode::from(0o600),
        };
        match mknodat(CWD, &path, self.file_type, mode, self.number) {
            // The module is loaded already, and devtmpfs has made the node.
            Err(Errno::EXIST) => return Ok(()),
            result => result?,
        }
        // `mknodat` applies the umask, so the mode is set again.
        chmod(&path, mode)?;
        Ok(())
    }
}

pub(crate) fn create_all() -> Result<()> {
    let list = fs::read_to_string(modules::directory().join("modules.devname"))
        .context("cannot read modules.devname")?;
    for node in list.lines().filter_map(Node::parse) {
        node.create()
            .with_context(|| format!("cannot make /dev/{}", node.name))?;
    }
    Ok(())
}
