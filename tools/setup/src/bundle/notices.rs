// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Writes the licences of the Debian packages whose files are in a bundle, and a list that gives
//! the source of each package.
//!
//! `tools/licenses` does the same for the Rust crates. `tools/setup/src/bundle/notices.txt`, which
//! the bundle carries as a `README`, explains the layout to its user.
//!
//! A *bundle* is a ready-built copy of Ferry, as opposed to a checkout of its source. The
//! *toolchain* is the Debian root file system that has Ferry's compilers.

use super::copy::{copy_file, copy_tree};
use crate::{
    archive::{DEBS_MOUNT, KernelPackages, Part},
    dpkg::{self, InstalledPackage},
    setup::Setup,
    subprocess::capture,
    toolchain,
};
use anyhow::{Context, Result};
use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

const README: &str = include_str!("notices.txt");
const LIST_FILE: &str = "debian-packages.txt";
const LIST_HEADING: &str = "# PART\tPACKAGE\tVERSION\tSOURCE\tSOURCE-VERSION\tBUILT-USING\n";
/// The directory that has a subdirectory with the `copyright` file of each package.
const COPYRIGHTS_DIR: &str = "debian";
/// The texts of the GPL and other common licences, to which Debian's `copyright` files refer.
const COMMON_LICENSES: &str = "usr/share/common-licenses";

/// The packages whose code is linked statically into `ferry` or `libferry`: glibc, libgcc,
/// libseccomp and Rust's standard library.
const STATICALLY_LINKED: [&str; 4] = [
    "libc6-dev",
    "libgcc-14-dev",
    "libseccomp-dev",
    "libstd-rust-dev",
];
/// The packages whose scripts and style sheets Sphinx copies into the manual's HTML.
const IN_THE_MANUAL: [&str; 3] = ["libjs-sphinxdoc", "python3-alabaster", "sphinx-common"];

/// Where the Debian files in a bundle come from.
pub(super) struct Shipped<'a> {
    pub(super) toolchain: &'a Path,
    /// The files of `toolchain` that the bundle runs on the host, as relative paths.
    pub(super) host_files: &'a BTreeSet<PathBuf>,
    /// The guests' root file system, unpacked. The bundle has all of its packages.
    pub(super) guest_root: &'a Path,
    pub(super) kernel: &'a KernelPackages,
}

/// The directory of notices while it is written.
struct Notices<'a> {
    dir: &'a Path,
    /// The text of [`LIST_FILE`] so far.
    list: String,
}

impl Notices<'_> {
    /// Lists `package` as being in the bundle's `part`, such as `host` or `guests`, and copies its
    /// `copyright` file.
    fn add(&mut self, part: &str, package: &InstalledPackage, copyright: &Path) -> Result<()> {
        let built_using = package.built_using.join(", ");
        let columns = [
            part,
            &package.name,
            &package.version,
            &package.source,
            &package.source_version,
            &built_using,
        ];
        self.list += columns.join("\t").trim_end();
        self.list += "\n";
        let package_dir = self.dir.join(COPYRIGHTS_DIR).join(&package.name);
        copy_file(copyright, &package_dir.join("copyright"))
    }

    /// Adds the packages `names`, each of which must be installed in the root file system `root`.
    fn add_installed(&mut self, part: &str, root: &Path, names: &[impl AsRef<str>]) -> Result<()> {
        let installed = dpkg::installed_packages(root)?;
        for name in names {
            let name = name.as_ref();
            let package = installed
                .iter()
                .find(|package| package.name == name)
                .with_context(|| format!("{} lacks the package {name}", root.display()))?;
            self.add(part, package, &copyright_file(root, name))?;
        }
        Ok(())
    }

    /// Adds Debian's kernel. Its image, its modules and the source of `efa` and `siw` all come from
    /// the source package `linux`, whose `copyright` file is in the kernel's base package.
    fn add_kernel(&mut self, setup: &Setup, packages: &KernelPackages) -> Result<()> {
        const UNPACKED_MOUNT: &str = "/run/output";
        let unpacked = tempfile::tempdir()?;
        let sandbox = toolchain::sandbox(setup)?
            .read_only(&packages.dir, DEBS_MOUNT)
            .writable(unpacked.path(), UNPACKED_MOUNT);
        let deb = Path::new(DEBS_MOUNT).join(packages.file_name(Part::Base)?);
        let mut dpkg_deb = sandbox.command("dpkg-deb")?;
        dpkg_deb.arg("--extract").arg(deb).arg(UNPACKED_MOUNT);
        capture(&mut dpkg_deb).context("cannot unpack the kernel's copyright file")?;

        // The base package has only one possible name, so the list has one element.
        let base_package = &packages.release.package_names(Part::Base)[0];
        let linux = InstalledPackage {
            name: "linux".into(),
            version: packages.release.version.clone(),
            source: "linux".into(),
            source_version: packages.release.version.clone(),
            built_using: Vec::new(),
        };
        let copyright = copyright_file(unpacked.path(), base_package);
        self.add("kernel", &linux, &copyright)
    }
}

/// Returns the `copyright` file of `package`, which is unpacked in `root`.
fn copyright_file(root: &Path, package: &str) -> PathBuf {
    root.join("usr/share/doc").join(package).join("copyright")
}

/// Creates `dir` with the notices of all that is `shipped`.
pub(super) fn write(setup: &Setup, shipped: &Shipped<'_>, dir: &Path) -> Result<()> {
    let host_packages = dpkg::owners(shipped.toolchain, shipped.host_files)?;
    let mut notices = Notices {
        dir,
        list: LIST_HEADING.into(),
    };
    notices.add_installed("linked", shipped.toolchain, &STATICALLY_LINKED)?;
    notices.add_installed("host", shipped.toolchain, &host_packages)?;
    notices.add_installed("manual", shipped.toolchain, &IN_THE_MANUAL)?;
    notices.add_kernel(setup, shipped.kernel)?;
    for package in dpkg::installed_packages(shipped.guest_root)? {
        let copyright = copyright_file(shipped.guest_root, &package.name);
        notices.add("guests", &package, &copyright)?;
    }

    let common_licenses = dir.join(COPYRIGHTS_DIR).join("common-licenses");
    copy_tree(&shipped.toolchain.join(COMMON_LICENSES), &common_licenses)?;
    fs::write(dir.join(LIST_FILE), notices.list)?;
    Ok(fs::write(dir.join("README"), README)?)
}
