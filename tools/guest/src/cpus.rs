// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Brings the guest's secondary CPUs online. Without KVM,
//! `tools/ferry/src/run/kernel_arguments.rs` has the kernel boot with `maxcpus=1`.
//!
//! Several emulated CPUs are safe only once the module `ferry_retranslate` has been loaded, which
//! `setup::set_up` does first. `tools/retranslate/ferry_retranslate.c` explains why.

use anyhow::{Context, Result};
use std::{fs, path::PathBuf};

pub(crate) fn bring_online() -> Result<()> {
    for cpu in 1.. {
        let path = PathBuf::from(format!("/sys/devices/system/cpu/cpu{cpu}/online"));
        if !path.exists() {
            break;
        }
        fs::write(&path, "1").with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
