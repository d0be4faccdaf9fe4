// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Starts the CPUs that the kernel was told to leave off.

use anyhow::{Context, Result};
use std::{fs, path::PathBuf};

pub(super) fn start() -> Result<()> {
    let switches =
        (1..).map(|cpu| PathBuf::from(format!("/sys/devices/system/cpu/cpu{cpu}/online")));
    switches
        .take_while(|switch| switch.exists())
        .try_for_each(|switch| {
            fs::write(&switch, "1").with_context(|| format!("cannot write {}", switch.display()))
        })
}
