// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Loads kernel modules. A user's root may have no `modprobe`.

use anyhow::{Context, Result, anyhow, ensure};
use ferry_protocol::module_files;
use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::OnceLock,
};

fn name_of(file: &str) -> String {
    Path::new(file)
        .file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .replace('-', "_")
}

/// The running kernel's directory of modules.
pub(super) fn directory() -> PathBuf {
    Path::new("/lib/modules").join(&*rustix::system::uname().release().to_string_lossy())
}

/// Loads each of the modules `names` after those that it needs, unless the kernel has it already.
pub(super) fn load(names: &[String]) -> Result<()> {
    // The list is long, so it is read only once.
    static DEPENDENCIES: OnceLock<io::Result<String>> = OnceLock::new();
    let dir = directory();
    let dependencies = DEPENDENCIES.get_or_init(|| fs::read_to_string(dir.join("modules.dep")));
    let dependencies = dependencies
        .as_ref()
        .map_err(|why| anyhow!("modules.dep: {why}"))?;
    for name in names {
        let files = module_files(dependencies, name);
        if files.is_empty() {
            let built_in = fs::read_to_string(dir.join("modules.builtin"))?;
            let is_built_in = built_in.lines().any(|file| name_of(file) == *name);
            ensure!(is_built_in, "the kernel has no module {name}");
        }
        for file in files {
            if !Path::new("/sys/module").join(name_of(file)).exists() {
                rustix::system::finit_module(File::open(dir.join(file))?, c"", 0)
                    .with_context(|| format!("cannot load {file}"))?;
            }
        }
    }
    Ok(())
}
