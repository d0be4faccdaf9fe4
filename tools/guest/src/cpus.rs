// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Brings the guest's secondary CPUs online. Without KVM, the kernel boots with `maxcpus=1`.
//!
//! Several emulated CPUs are safe only once the module `ferry_retranslate` has been loaded;
//! `tools/retranslate` explains why.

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
