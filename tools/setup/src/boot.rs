// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The kernel as `ferry run` boots it: one directory with its image, configuration and modules.
//!
//! The directory has the same layout in a checkout and in a bundle, so there is one way to start a
//! guest.
//!
//! A *bundle* is a ready-built copy of Ferry, as opposed to a checkout of its source.

use crate::{
    cache_entry::{key, rebuild_if_changed},
    host_tools::Owners,
    kernel::{BOOT_MODULES, Config, Kernel, KernelTree},
    manifest,
    modules::ModuleSet,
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
/// The directory of the modules for the initramfs. A guest loads them in the order of their names.
const INITRAMFS_MODULES: &str = "initramfs-modules";
/// An erofs image of `/lib/modules`.
const MODULES_IMAGE: &str = "modules.erofs";
/// An erofs image of Debian's own modules, which a guest mounts as the layer below
/// [`MODULES_IMAGE`]. Other kernels lack this file.
const DEBIAN_MODULES_IMAGE: &str = "debian-modules.erofs";
/// The kernel with its symbols. Debian's kernel lacks this file, because its symbols are large.
/// `ferry gdb` fetches them when it needs them.
const SYMBOLS: &str = "vmlinux";

/// A kernel and its modules, ready for QEMU.
pub struct BootKernel {
    pub(crate) dir: PathBuf,
    /// The kernel's configuration.
    pub config: Config,
}

/// Fills `destination` with the modules that a guest needs to mount its root file system, and with
/// their dependencies. `lib_modules` is the guests' `/lib/modules`.
fn copy_initramfs_modules(
    kernel: &KernelTree<'_>,
    lib_modules: &Path,
    destination: &Path,
) -> Result<()> {
    let installed = lib_modules.join(&kernel.release);
    let modules_dep = fs::read_to_string(installed.join("modules.dep"))?;
    let mut names = BOOT_MODULES.map(|module| module.name).to_vec();
    // Only a root file system that is a directory on the host needs virtiofs, so a kernel may lack
    // that module.
    names.push("virtiofs");

    let mut load_order = Vec::new();
    for name in names {
        for file in ferry_protocol::module_files(&modules_dep, name) {
            if !load_order.contains(&file) {
                load_order.push(file);
            }
        }
    }

    let modules_dir = match kernel.debian() {
        Some(debian) => debian.modules_dir(),
        None => installed,
    };
    let _ = fs::remove_dir_all(destination);
    fs::create_dir(destination)?;
    for (position, file) in load_order.into_iter().enumerate() {
        let file_name = file.rsplit('/').next().unwrap_or(file);
        // A guest loads the modules in the order of their names, so each name begins with its
        // position.
        let copy = destination.join(format!("{position:02}-{file_name}"));
        fs::copy(modules_dir.join(file), copy)?;
    }
    Ok(())
}

fn replace_symlink(target: &Path, link: &Path) -> Result<()> {
    let _ = fs::remove_file(link);
    Ok(symlink(target, link)?)
}

/// Writes the files of a [`BootKernel`] into `dir`. The large ones are symbolic links.
fn fill(kernel: &KernelTree<'_>, modules: &ModuleSet, dir: &Path) -> Result<()> {
    let lib_modules = dir.with_extension("modules");
    kernel.install_modules(modules, &lib_modules)?;
    let tools = kernel.setup.host_tools()?;
    tools.make_image(&lib_modules, &dir.join(MODULES_IMAGE), Owners::Discard)?;
    copy_initramfs_modules(kernel, &lib_modules, &dir.join(INITRAMFS_MODULES))?;
    fs::remove_dir_all(lib_modules)?;

    fs::write(dir.join(RELEASE), &kernel.release)?;
    fs::copy(Config::file_in(&kernel.objtree), dir.join(CONFIG))?;
    replace_symlink(&kernel.image, &dir.join(IMAGE))?;
    match kernel.debian() {
        Some(debian) => replace_symlink(&debian.modules_image(), &dir.join(DEBIAN_MODULES_IMAGE)),
        None => replace_symlink(&kernel.objtree.join("vmlinux"), &dir.join(SYMBOLS)),
    }
}

impl BootKernel {
    /// Opens a directory that [`Self::build`] has filled, or a bundle's copy of one.
    pub(crate) fn open(dir: PathBuf) -> Result<Self> {
        let config = Config::read(&dir.join(CONFIG))?;
        Ok(Self { dir, config })
    }

    /// Builds the modules that guests with any of `drivers` need, and lays them out with `kernel`.
    pub(crate) fn build(kernel: &KernelTree<'_>, drivers: &[&str]) -> Result<Self> {
        let modules = kernel.build_modules(drivers)?;
        // Running guests may be reading one set of modules, so each set has its own directory.
        let dir = kernel.output_dir(&modules.name)?;
        // `dir` is rebuilt when this key, a hash of its inputs, changes. `dir` has symbolic links
        // into Ferry's cache, so the image's path is an input too.
        let image_path = kernel.image.to_string_lossy();
        let key = key(modules.keys().chain([&*image_path]));
        rebuild_if_changed(&dir, &key, || fill(kernel, &modules, &dir))?;
        Self::open(dir)
    }

    /// Fetches or builds whatever is missing for guests that boot `kernel` and load `driver`.
    pub fn prepare(setup: &Setup, kernel: &Kernel, driver: &str) -> Result<Self> {
        if let (Some(bundle), Kernel::Debian) = (&setup.bundle, kernel) {
            return Self::open(bundle.dir.join(manifest::KERNEL));
        }
        let tree = KernelTree::prepare(setup, kernel, Some(driver))?;
        Self::build(&tree, &[driver])
    }

    /// Returns the file for QEMU's `-kernel` option.
    pub fn image(&self) -> PathBuf {
        self.dir.join(IMAGE)
    }

    /// Returns the erofs images that are the layers of `/lib/modules`, the uppermost first.
    pub fn module_images(&self) -> Vec<PathBuf> {
        [MODULES_IMAGE, DEBIAN_MODULES_IMAGE]
            .iter()
            .map(|name| self.dir.join(name))
            .filter(|path| path.exists())
            .collect()
    }

    /// Returns the directory of the modules that a guest loads before it mounts its root file
    /// system.
    pub fn boot_modules(&self) -> PathBuf {
        self.dir.join(INITRAMFS_MODULES)
    }

    /// Returns the kernel's release, as `uname -r` prints it.
    pub(crate) fn release(&self) -> Result<String> {
        Ok(fs::read_to_string(self.dir.join(RELEASE))?)
    }

    /// Returns the kernel with its symbols, or `None` for Debian's kernel.
    pub(crate) fn symbols(&self) -> Option<PathBuf> {
        let path = self.dir.join(SYMBOLS);
        path.exists().then_some(path)
    }
}
