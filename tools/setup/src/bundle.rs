// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry bundle`: writes a bundle, a directory with all that a run needs. A bundle can be moved,
//! and `ferry` never writes to one that it runs from.
//!
//! `make bundle` then adds the manual as HTML and the licences of the Rust crates, which take tools
//! that are not part of `ferry`.
//!
//! A *run* is one `ferry run`, which boots guests in QEMU. The *toolchain* is the Debian root file
//! system that has Ferry's compilers. `libferry` is the libibverbs provider of Ferry's RoCE device.

mod copy;
mod host_programs;
mod notices;

use crate::{
    archive::KernelPackages,
    boot::BootKernel,
    cache_entry::{key, key_of_files},
    dpkg,
    kernel::{FERRY_DRIVER, Kernel, KernelTree},
    manifest::{self, Manifest},
    provider, roots,
    setup::Setup,
    toolchain,
};
use anyhow::{Result, ensure};
use copy::{copy_file, copy_tree};
use notices::Shipped;
use rustix::{fs::Mode, process::umask};
use std::{env, fs, path::Path};

/// The drivers that a run can ask for, and that Debian's kernel lacks.
const DRIVERS: [&str; 3] = [FERRY_DRIVER, "efa", "siw"];

/// The sources with which a bundle adds packages, and builds kernels, modules and `libferry`.
const SOURCES: &[&str] = &[
    ".config.debug.fragment",
    ".config.fragment",
    "Documentation/man",
    "Kbuild",
    "debian.lock",
    "drivers",
    "include",
    "samples/kernel",
    "scripts",
    "tools",
];

const DOCUMENTS_DIR: &str = "share/doc/ferry";
/// The directory in [`DOCUMENTS_DIR`] with the licences of other projects' code.
const NOTICES_DIR: &str = "third-party";
/// Paths in the checkout, each with the name of its copy in [`DOCUMENTS_DIR`].
const DOCUMENTS: &[(&str, &str)] = &[
    ("README.md", "README.md"),
    ("CHANGELOG.md", "CHANGELOG.md"),
    ("COPYING", "copyright"),
    ("Documentation", "Documentation"),
    ("LICENSES", "LICENSES"),
    ("samples/clients", "examples/clients"),
    ("samples/minimal/Kbuild", "examples/minimal/Kbuild"),
    ("samples/minimal/minimal.rs", "examples/minimal/minimal.rs"),
];

/// Fills `destination` with [`DOCUMENTS`], and with the files directly in `samples`.
fn copy_documents(checkout: &Path, destination: &Path) -> Result<()> {
    for (original, copy) in DOCUMENTS {
        copy_tree(&checkout.join(original), &destination.join(copy))?;
    }
    let examples = destination.join("examples");
    for entry in fs::read_dir(checkout.join("samples"))? {
        let entry = entry?;
        let path = entry.path();
        let extension = path.extension().unwrap_or_default();
        if extension == "c" || extension == "h" || extension == "sh" {
            copy_file(&path, &examples.join(entry.file_name()))?;
        }
    }
    Ok(())
}

/// Writes a bundle into `dir`, which must not exist: `bin/ferry`, `lib/ferry` and
/// `share/doc/ferry`.
pub fn write(setup: &Setup, dir: &Path) -> Result<()> {
    ensure!(setup.bundle.is_none(), "a bundle is made from a checkout");
    ensure!(!dir.exists(), "{} exists already", dir.display());
    let root = roots::default_root(setup)?;
    let libferry = provider::for_default_root(setup)?;
    // `None` stands for no particular driver. The driver matters only for a kernel that the user
    // has built, whose configuration is checked against it.
    let kernel_tree = KernelTree::prepare(setup, &Kernel::Debian, None)?;
    let kernel = BootKernel::build(&kernel_tree, &DRIVERS)?;
    let kernel_packages = KernelPackages::fetch(setup)?;
    let host_files = host_programs::needed_files(&setup.host_tools()?)?;
    let toolchain_dir = toolchain::prepare(setup)?;
    let guest_root_dir = root.unpacked(setup)?;

    // Whatever the caller's umask is, all users must be able to enter the bundle's directories.
    umask(Mode::WGRP | Mode::WOTH);
    let lib = dir.join(manifest::BUNDLE_DIR);
    copy_file(&env::current_exe()?, &dir.join("bin/ferry"))?;
    copy_file(&root.image, &lib.join(manifest::ROOT_IMAGE))?;
    copy_tree(&libferry, &lib.join(manifest::PROVIDER))?;
    copy_tree(&kernel.dir, &lib.join(manifest::KERNEL))?;
    for file in &host_files {
        let copy = lib.join(manifest::HOST_TOOLS).join(file);
        copy_file(&toolchain_dir.join(file), &copy)?;
    }
    for name in SOURCES {
        let copy = lib.join(manifest::SOURCES).join(name);
        copy_tree(&setup.sources.join(name), &copy)?;
    }

    let documents = dir.join(DOCUMENTS_DIR);
    copy_documents(&setup.sources, &documents)?;
    let shipped = Shipped {
        toolchain: &toolchain_dir,
        host_files: &host_files,
        guest_root: &guest_root_dir,
        kernel: &kernel_packages,
    };
    notices::write(setup, &shipped, &documents.join(NOTICES_DIR))?;

    let guests = dpkg::installed_versions(&guest_root_dir)?;
    let linux = kernel_packages.release.version;
    let sources_key = key_of_files(&lib, &[manifest::SOURCES])?;
    let manifest = Manifest {
        format: manifest::FORMAT,
        ferry: env!("CARGO_PKG_VERSION").into(),
        id: key([&sources_key, &linux, &serde_json::to_string(&guests)?]),
        linux,
        date: kernel_packages.date,
        toolchain: dpkg::installed_versions(&toolchain_dir)?,
        guests,
    };
    manifest.write(&lib)
}
