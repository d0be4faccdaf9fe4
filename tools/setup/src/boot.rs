// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A kernel as a run boots it: one directory, which is the same in a checkout and in a bundle.

use crate::{
    entry::{key, refresh},
    kernel::{BOOT_MODULES, Config, Kernel, KernelTree},
    manifest,
    modules::Built,
    setup::Setup,
};
use anyhow::Result;
use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

const IMAGE: &str = "image";
const CONFIG: &str = "config";
const RELEASE: &str = "release";
/// The modules for the initramfs, to be loaded in the order of their names.
const BOOT_DIR: &str = "initramfs-modules";
/// Images of `/lib/modules`. The first lies over the second, which only Debian's kernel has.
const MODULE_IMAGES: [&str; 2] = ["modules.erofs", "debian-modules.erofs"];
/// The kernel with its symbols. Those of Debian's are fetched when they are needed.
const SYMBOLS: &str = "vmlinux";

pub struct BootKernel {
    pub(crate) dir: PathBuf,
    pub config: Config,
}

/// Copies the modules that a guest needs to reach its root, and those that they need, into `to`.
fn copy_boot_modules(kernel: &KernelTree<'_>, modules: &Path, to: &Path) -> Result<()> {
    let own = modules.join(&kernel.release);
    let stock = kernel
        .debian
        .as_ref()
        .map(|entry| entry.modules().join(&kernel.release));
    let dependencies = fs::read_to_string(own.join("modules.dep"))?;
    let mut files = Vec::new();
    for name in BOOT_MODULES
        .map(|(name, _)| name)
        .into_iter()
        .chain(["virtiofs"])
    {
        for file in ferry_protocol::module_files(&dependencies, name) {
            if !files.contains(&file) {
                files.push(file);
            }
        }
    }
    let _ = fs::remove_dir_all(to);
    fs::create_dir(to)?;
    for (index, file) in files.into_iter().enumerate() {
        let name = file.rsplit('/').next().unwrap_or(file);
        fs::copy(
            stock.as_ref().unwrap_or(&own).join(file),
            to.join(format!("{index:02}-{name}")),
        )?;
    }
    Ok(())
}

fn fill(kernel: &KernelTree<'_>, parts: &[Built], dir: &Path) -> Result<()> {
    let modules = dir.with_extension("modules");
    kernel.install_modules(&modules, parts)?;
    let tools = kernel.setup.host_tools()?;
    tools.make_image(&modules, &dir.join(MODULE_IMAGES[0]), &["--all-root"])?;
    copy_boot_modules(kernel, &modules, &dir.join(BOOT_DIR))?;
    fs::remove_dir_all(modules)?;

    fs::write(dir.join(RELEASE), &kernel.release)?;
    fs::copy(Config::file(&kernel.tree), dir.join(CONFIG))?;
    let last = match &kernel.debian {
        Some(entry) => (entry.modules_image(), MODULE_IMAGES[1]),
        None => (kernel.tree.join("vmlinux"), SYMBOLS),
    };
    for (target, name) in [(kernel.image.clone(), IMAGE), last] {
        let _ = fs::remove_file(dir.join(name));
        symlink(target, dir.join(name))?;
    }
    Ok(())
}

impl BootKernel {
    pub(crate) fn open(dir: PathBuf) -> Result<Self> {
        Ok(Self {
            config: Config::read(&dir.join(CONFIG))?,
            dir,
        })
    }

    pub(crate) fn of_tree(kernel: &KernelTree<'_>, drivers: &[&str]) -> Result<Self> {
        // Guests may be reading one set of modules, so another set has a directory of its own.
        let (name, parts) = kernel.build_modules(drivers)?;
        let dir = kernel.build_dir(&name)?;
        // The links in the directory lead into the cache, which may be another one by now.
        let image = kernel.image.to_string_lossy().into_owned();
        let key = key(parts.iter().map(|part| &part.key).chain([&image]));
        refresh(&dir, &key, || fill(kernel, &parts, &dir))?;
        Self::open(dir)
    }

    /// Fetches or builds whatever is missing. `driver` is the module that the guests need.
    pub fn prepare(setup: &Setup, kernel: &Kernel, driver: &str) -> Result<Self> {
        match &setup.bundle {
            Some(bundle) if *kernel == Kernel::Debian => {
                Self::open(bundle.dir.join(manifest::KERNEL))
            }
            _ => Self::of_tree(&KernelTree::prepare(setup, kernel, driver)?, &[driver]),
        }
    }

    /// For QEMU's `-kernel`.
    pub fn image(&self) -> PathBuf {
        self.dir.join(IMAGE)
    }

    /// The erofs images that make up `/lib/modules`, the uppermost first.
    pub fn module_images(&self) -> Vec<PathBuf> {
        MODULE_IMAGES
            .iter()
            .map(|name| self.dir.join(name))
            .filter(|path| path.exists())
            .collect()
    }

    /// The directory of the modules that a guest loads before it has its root.
    pub fn boot_modules(&self) -> PathBuf {
        self.dir.join(BOOT_DIR)
    }

    /// What `uname -r` says.
    pub(crate) fn release(&self) -> Result<String> {
        Ok(fs::read_to_string(self.dir.join(RELEASE))?)
    }

    pub(crate) fn symbols(&self) -> Option<PathBuf> {
        Some(self.dir.join(SYMBOLS)).filter(|path| path.exists())
    }
}
