// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Writes a bundle: a directory with all that a run needs, which can be moved and is never written.

mod host;

use crate::{
    archive::Packages,
    boot::BootKernel,
    dpkg,
    entry::{key, key_of_files},
    kernel::{Kernel, KernelTree},
    manifest::{self, Manifest},
    provider,
    roots::{self, Suite},
    setup::Setup,
    toolchain,
};
use anyhow::{Context, Result, ensure};
use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};
use walkdir::WalkDir;

/// The drivers that a run can ask for, and that Debian's kernel lacks.
const DRIVERS: [&str; 3] = ["ferry", "efa", "siw"];
/// What it takes to add packages, and to build kernels, modules and `libferry`.
const SOURCES: [&str; 10] = [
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
/// Where cargo leaves what it builds or finds, if it is run by hand.
const NOT_SOURCES: [&str; 3] = ["target", "corpus", "artifacts"];
/// What goes in `share/doc/ferry`, beside the manual's pages and the samples in C.
const DOCUMENTS: [(&str, &str); 6] = [
    ("README.md", "README.md"),
    ("CHANGELOG.md", "CHANGELOG.md"),
    ("COPYING", "copyright"),
    ("samples/clients", "examples/clients"),
    ("samples/minimal/Kbuild", "examples/minimal/Kbuild"),
    ("samples/minimal/minimal.rs", "examples/minimal/minimal.rs"),
];

/// Copies a file, or what a link leads to, so that every user can read the copy.
fn copy_file(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
    let is_program = fs::metadata(from)?.permissions().mode() & 0o100 != 0;
    Ok(fs::set_permissions(
        to,
        Permissions::from_mode(if is_program { 0o755 } else { 0o644 }),
    )?)
}

/// Copies a file or a directory. A link to an absolute path becomes the file that it leads to.
fn copy(from: &Path, to: &Path) -> Result<()> {
    let is_source =
        |entry: &walkdir::DirEntry| !NOT_SOURCES.iter().any(|it| entry.file_name() == *it);
    for entry in WalkDir::new(from).into_iter().filter_entry(is_source) {
        let entry = entry?;
        let to = if entry.depth() == 0 {
            to.into()
        } else {
            to.join(entry.path().strip_prefix(from)?)
        };
        match fs::read_link(entry.path()) {
            Ok(target) if target.is_relative() => symlink(target, to)?,
            _ if entry.file_type().is_dir() => fs::create_dir_all(to)?,
            _ => copy_file(entry.path(), &to)?,
        }
    }
    Ok(())
}

fn copy_documents(sources: &Path, to: &Path) -> Result<()> {
    for (from, name) in DOCUMENTS {
        copy(&sources.join(from), &to.join(name))?;
    }
    for (dir, endings, place) in [
        ("Documentation", ["rst", "svg"], ""),
        ("samples", ["c", "sh"], "examples"),
    ] {
        for entry in fs::read_dir(sources.join(dir))? {
            let entry = entry?;
            if entry
                .path()
                .extension()
                .is_some_and(|ending| endings.iter().any(|it| ending == *it))
            {
                copy_file(&entry.path(), &to.join(place).join(entry.file_name()))?;
            }
        }
    }
    Ok(())
}

/// Fills `dir`, which must not exist, with `bin/ferry`, `lib/ferry` and the documents.
pub fn write(setup: &Setup, dir: &Path) -> Result<()> {
    ensure!(setup.bundle.is_none(), "a bundle is made from a checkout");
    ensure!(!dir.exists(), "{} exists already", dir.display());
    let root = roots::of_suite(setup, Suite::Trixie)?;
    let provider = provider::own(setup)?;
    let kernel = BootKernel::of_tree(&KernelTree::prepare(setup, &Kernel::Debian, "")?, &DRIVERS)?;
    let packages = Packages::fetch(setup)?;

    // Whoever unpacks or installs it, all users must be able to enter its directories.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let lib = dir.join("lib/ferry");
    copy_file(&std::env::current_exe()?, &dir.join("bin/ferry"))?;
    copy_file(&root.image, &lib.join(manifest::ROOT_IMAGE))?;
    copy(&provider, &lib.join(manifest::PROVIDER))?;
    copy(&kernel.dir, &lib.join(manifest::KERNEL))?;
    host::copy_tools(&setup.host_tools()?, &lib.join(manifest::HOST_TOOLS))?;
    for name in SOURCES {
        copy(
            &setup.sources.join(name),
            &lib.join(manifest::SOURCES).join(name),
        )?;
    }
    copy_documents(&setup.sources, &dir.join("share/doc/ferry"))?;

    let guests = dpkg::installed(&root.files(setup)?)?;
    let linux = packages.release.version;
    let sources = key_of_files(&lib, &[manifest::SOURCES])?;
    let manifest = Manifest {
        format: manifest::FORMAT,
        ferry: env!("CARGO_PKG_VERSION").into(),
        id: key([&sources, &linux, &serde_json::to_string(&guests)?]),
        linux,
        date: packages.date,
        toolchain: dpkg::installed(&toolchain::files(setup)?)?,
        guests,
    };
    manifest.write(&lib)
}
