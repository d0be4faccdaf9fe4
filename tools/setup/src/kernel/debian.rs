// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Debian's binary kernel, unpacked in the cache with all that building modules for it takes.
//!
//! Its cache entry holds:
//!
//! - `vmlinux`: the kernel, decompressed.
//! - `modules` and `modules.erofs`: Debian's modules, as a directory and as the guests' image.
//! - `source`: the parts of the kernel's source for the Rust metadata, and for `efa` and `siw`.
//! - `tree`: Debian's headers, plus the metadata of the kernel's Rust crates, which Debian omits.
//!
//! A cache *entry* is a directory in Ferry's cache, named by a *key*: a hash of the inputs that it
//! is built from. The *toolchain* is the Debian root file system that has Ferry's compilers, and a
//! *sandbox* runs a command on the host with such a directory as its `/`.

mod speed_up;

use super::{Builder, KernelTree, LINUX_MOUNT, build_dir, config::Config};
use crate::{
    archive::{DEBS_MOUNT, KernelPackages, Release},
    cache_entry::{create_once, key},
    host_tools::Owners,
    sandbox::Sandbox,
    setup::Setup,
    subprocess::{Progress, capture, run_step},
    toolchain,
};
use anyhow::{Context, Result, ensure};
use std::{
    fs,
    path::{Path, PathBuf},
};

/// Part of the entry's key. Raise it when the entry's contents change.
const LAYOUT_VERSION: &str = "2";
const MODULES_DIR: &str = "modules";
const MODULES_IMAGE: &str = "modules.erofs";
const SOURCE_DIR: &str = "source";
const OBJTREE_DIR: &str = "tree";
/// About how many lines `scripts/rust-metadata` prints. Only the progress report uses the number.
const METADATA_LINES: usize = 23;

/// An RDMA driver in the kernel's source that Debian's configuration does not build.
pub(crate) struct OmittedDriver {
    module: &'static str,
    /// The driver's directory in the kernel's source.
    dir: &'static str,
    /// The argument for make that builds the driver as a module.
    pub(crate) setting: &'static str,
}

const OMITTED_DRIVERS: &[OmittedDriver] = &[
    OmittedDriver {
        module: "efa",
        dir: "drivers/infiniband/hw/efa",
        setting: "CONFIG_INFINIBAND_EFA=m",
    },
    OmittedDriver {
        module: "siw",
        dir: "drivers/infiniband/sw/siw",
        setting: "CONFIG_RDMA_SIW=m",
    },
];

/// The cache entry of Debian's kernel.
pub(crate) struct DebianKernel {
    dir: PathBuf,
    release: String,
}

impl DebianKernel {
    /// Returns the directory of Debian's modules. It is `/lib/modules/RELEASE` before `depmod`.
    pub(crate) fn modules_dir(&self) -> PathBuf {
        self.dir.join(MODULES_DIR).join(&self.release)
    }

    /// Returns an erofs image of `/lib/modules` with Debian's modules.
    pub(crate) fn modules_image(&self) -> PathBuf {
        self.dir.join(MODULES_IMAGE)
    }

    /// Returns the driver named `module`, if Debian does not build it and Ferry has to.
    pub(crate) fn omitted_driver(&self, module: &str) -> Option<&'static OmittedDriver> {
        OMITTED_DRIVERS
            .iter()
            .find(|driver| driver.module == module)
    }

    /// Returns the directory with the source of `driver`.
    pub(crate) fn source_of(&self, driver: &OmittedDriver) -> PathBuf {
        self.dir.join(SOURCE_DIR).join(driver.dir)
    }
}

/// Returns the name of the kernel's cache entry.
pub(super) fn entry_name(setup: &Setup, packages: &KernelPackages) -> Result<String> {
    // Only the version of rustc that wrote a crate's metadata can read it, so that version is part
    // of the key.
    let rustc_version = toolchain::rustc_version(setup)?;
    let key = key([LAYOUT_VERSION, &packages.release.version, &rustc_version]);
    Ok(format!("debian-{key}"))
}

/// Writes `vmlinux` from the `vmlinuz` in `dir`, which is the working directory of `sandbox`.
fn decompress_kernel(sandbox: &Sandbox, dir: &Path) -> Result<()> {
    let bzimage = fs::read(dir.join("vmlinuz"))?;
    let compressed =
        speed_up::compressed_vmlinux(&bzimage).context("the kernel is not a bzImage")?;
    fs::write(dir.join("vmlinux.zst"), compressed)?;
    let mut zstd = sandbox.command("zstd")?;
    zstd.args(["--decompress", "--quiet", "--rm", "vmlinux.zst"]);
    capture(&mut zstd).context("cannot decompress the kernel")?;
    Ok(())
}

/// Makes the kernel's build directory from the headers that are unpacked in the working directory
/// of `sandbox`.
fn make_objtree(sandbox: &Sandbox, release: &Release, log: &Path) -> Result<()> {
    let flavor_headers = format!("usr/src/linux-headers-{}", release.name());
    let common_headers = format!("usr/src/linux-headers-{}-common", release.abi);
    build_dir::check_suits_ferry(sandbox, flavor_headers.as_ref(), Some(SOURCE_DIR.as_ref()))?;

    let mut script = sandbox.command(&toolchain::script("rust-metadata"))?;
    script.args([OBJTREE_DIR, SOURCE_DIR, &flavor_headers, &common_headers]);
    let description = "making the Rust metadata that Debian's headers lack, once";
    let progress = Progress::Lines(METADATA_LINES);
    run_step(description, &mut script, log, progress)
}

/// Fills the temporary directory `dir`, which is then renamed to the cache entry `entry`.
fn unpack(setup: &Setup, packages: &KernelPackages, dir: &Path, entry: &Path) -> Result<()> {
    let release = &packages.release;
    let log = dir.with_extension("log");
    let sandbox = toolchain::sandbox(setup)?
        .read_only(&packages.dir, DEBS_MOUNT)
        .writable(dir, LINUX_MOUNT)
        .current_dir(LINUX_MOUNT);

    let mut script = sandbox.command(&toolchain::script("unpack-kernel"))?;
    script.arg(DEBS_MOUNT).arg(release.name());
    script.args(OMITTED_DRIVERS.iter().map(|driver| driver.dir));
    let description = format!("unpacking Linux {}", release.name());
    run_step(&description, &mut script, &log, Progress::Time)?;

    let modules = dir.join(MODULES_DIR);
    speed_up::remove_module_signatures(&modules)?;
    let tools = setup.host_tools()?;
    tools.make_image(&modules, &dir.join(MODULES_IMAGE), Owners::Discard)?;

    decompress_kernel(&sandbox, dir)?;
    make_objtree(&sandbox, release, &log)?;
    // With the marker file that `mark_complete` writes, `scripts/build-module` runs `make KDIR=...
    // modules` in the toolchain, whose rustc wrote the metadata.
    build_dir::mark_complete(&dir.join(OBJTREE_DIR), entry)?;
    // All that is needed of the unpacked packages has been moved or copied out of `usr`.
    Ok(fs::remove_dir_all(dir.join("usr"))?)
}

/// Returns Debian's kernel, and fetches and unpacks it at first use.
pub(super) fn prepare(setup: &Setup) -> Result<KernelTree<'_>> {
    let packages = KernelPackages::fetch(setup)?;
    let identity = entry_name(setup, &packages)?;
    let entry = setup.cache()?.join(&identity);
    create_once(&entry, |dir| unpack(setup, &packages, dir, &entry))?;

    let objtree = entry.join(OBJTREE_DIR);
    let objtree_mount = Path::new(LINUX_MOUNT).join(OBJTREE_DIR);
    Ok(KernelTree {
        setup,
        builder: Builder::Debian(DebianKernel {
            dir: entry.clone(),
            release: packages.release.name(),
        }),
        name: "debian".into(),
        identity,
        release: packages.release.name(),
        config: Config::of_objtree(&objtree)?,
        image: entry.join("vmlinux"),
        sandbox: toolchain::sandbox(setup)?.read_only(&objtree, &objtree_mount),
        objtree_mount,
        objtree,
        srctree: entry,
    })
}

/// Returns a `vmlinux` with debugging symbols for Debian's kernel, and fetches it at first use.
///
/// `release` is what `uname -r` prints in the guest that is to be debugged.
pub(crate) fn fetch_symbols(setup: &Setup, release: &str) -> Result<PathBuf> {
    let packages = KernelPackages::fetch(setup)?;
    ensure!(
        packages.release.name() == release,
        "that run has another kernel; set the variables that it was started with"
    );
    let symbols_dir = packages.dir.join("symbols");
    create_once(&symbols_dir, |dir| {
        let deb = packages.fetch_symbols(setup, dir)?;
        let sandbox = toolchain::sandbox(setup)?
            .writable(dir, LINUX_MOUNT)
            .current_dir(LINUX_MOUNT);
        let mut script = sandbox.command(&toolchain::script("unpack-kernel-symbols"))?;
        script.args([&deb, "vmlinux"]);
        let description = "unpacking the kernel's symbols";
        run_step(description, &mut script, &dir.join("log"), Progress::Time)?;
        Ok(fs::remove_file(dir.join(deb))?)
    })?;
    Ok(symbols_dir.join("vmlinux"))
}
