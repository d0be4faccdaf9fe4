// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Loads kernel modules with their dependencies, since a root file system from the user may have no
//! `modprobe`.

use anyhow::{Context, Result, anyhow, ensure};
use ferry_protocol::module_files;
use rustix::system::{finit_module, uname};
use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::OnceLock,
};

/// Returns the name that the kernel gives the module in `file`: `rdma_cm` for `DIR/rdma-cm.ko`.
fn module_name(file: &str) -> String {
    let stem = Path::new(file).file_stem().unwrap_or_default();
    stem.to_string_lossy().replace('-', "_")
}

/// Returns the running kernel's directory under `/lib/modules`.
pub(crate) fn directory() -> PathBuf {
    Path::new("/lib/modules").join(&*uname().release().to_string_lossy())
}

/// Returns the text of `modules.dep`. The file is long, so it is read only once.
fn modules_dep() -> Result<&'static str> {
    static TEXT: OnceLock<io::Result<String>> = OnceLock::new();
    let text = TEXT.get_or_init(|| fs::read_to_string(directory().join("modules.dep")));
    text.as_deref()
        .map_err(|error| anyhow!("modules.dep: {error}"))
}

fn is_built_in(name: &str) -> io::Result<bool> {
    let list = fs::read_to_string(directory().join("modules.builtin"))?;
    Ok(list.lines().any(|file| module_name(file) == name))
}

/// Loads the module `name` and its dependencies, except for those that the kernel already has.
pub(crate) fn load(name: &str) -> Result<()> {
    let files = module_files(modules_dep()?, name);
    if files.is_empty() {
        ensure!(is_built_in(name)?, "the kernel has no module {name}");
    }
    for file in files {
        let is_loaded = Path::new("/sys/module").join(module_name(file)).exists();
        if !is_loaded {
            let module = File::open(directory().join(file))?;
            // The module gets no parameters, and the call no flags.
            finit_module(module, c"", 0).with_context(|| format!("cannot load {file}"))?;
        }
    }
    Ok(())
}

/// Calls [`load`] for each of `names`, in order.
pub(crate) fn load_all(names: &[String]) -> Result<()> {
    for name in names {
        load(name)?;
    }
    Ok(())
}
