// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A place that has the packages of Debian's kernel: an apt archive, or a folder of `.deb` files.
//!
//! The *toolchain* is the Debian root file system that has Ferry's compilers. A cache *entry* is a
//! directory in Ferry's cache, named by a *key*: a hash of the inputs that it is built from.

use super::{
    apt::{Apt, file_names_in, mirror_url},
    release::{Index, Package, deb_file_name},
};
use crate::{
    cache_entry::name_of,
    lock_file::LockFile,
    mirror::{self, SNAPSHOT_VARIABLE},
    setup::Setup,
    subprocess::{Progress, capture, run_step},
    toolchain,
};
use anyhow::{Context, Result, bail};
use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

/// The environment variable that names a folder with the kernel's `.deb` files.
const FOLDER_VARIABLE: &str = "FERRY_KERNEL_DEBS";
/// The end of each error about kernel packages that cannot be found.
pub(super) const ORIGIN_ADVICE: &str = "set FERRY_MIRROR to a mirror that has it, such as a dated \
    snapshot, or FERRY_KERNEL_DEBS to a folder of its .debs";
/// The backports of Debian 13.
const KERNEL_SUITE: &str = "trixie-backports";
/// apt's error has one of these texts if a mirror answers, but does not have the suite. The
/// spaces keep HTTP's status apart from a port or a path with the same digits.
const MISSING_SUITE_ERRORS: [&str; 2] = ["does not have a Release file", " 404 "];

/// Where the kernel's packages are fetched from.
pub(super) enum Origin {
    Apt { url: String },
    Folder(PathBuf),
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Apt { url } => write!(formatter, "{KERNEL_SUITE} at {url}"),
            Self::Folder(folder) => write!(formatter, "{}", folder.display()),
        }
    }
}

impl Origin {
    /// Returns the folder or the mirror that the user has named, or else the toolchain's mirror.
    pub(super) fn chosen(setup: &Setup) -> Result<Self> {
        match mirror::variable(FOLDER_VARIABLE) {
            Some(folder) => Ok(Self::Folder(std::path::absolute(folder)?)),
            None => Ok(Self::Apt {
                url: mirror_url(setup)?,
            }),
        }
    }

    /// Returns Debian's archive as it was at `date`.
    pub(super) fn snapshot(setup: &Setup, date: &str) -> Result<Self> {
        let base_url = match mirror::url_in(SNAPSHOT_VARIABLE)? {
            Some(url) => url,
            None => LockFile::read(&setup.sources)?.get("snapshot")?.into(),
        };
        let url = format!("{}/{date}", base_url.trim_end_matches('/'));
        Ok(Self::Apt { url })
    }

    /// Returns texts that tell this origin from any other, for the key of the packages' cache
    /// entry.
    pub(super) fn key_inputs(&self) -> Result<Vec<String>> {
        match self {
            Self::Apt { url } => Ok(vec![url.clone()]),
            Self::Folder(folder) => {
                let mut inputs = Vec::new();
                for deb in debs_in(folder)? {
                    let size = fs::metadata(&deb).map(|metadata| metadata.len());
                    inputs.push(format!("{} {:?}", deb.display(), size.ok()));
                }
                Ok(inputs)
            }
        }
    }

    /// Returns the list of the packages that this origin offers. apt works in `work_dir`.
    pub(super) fn read_index(&self, setup: &Setup, work_dir: &Path) -> Result<Index> {
        let url = match self {
            Self::Apt { url } => url,
            Self::Folder(folder) => return index_of_folder(setup, folder),
        };
        let apt = Apt { setup, work_dir };
        if let Err(error) = apt.update(&format!("deb {url} {KERNEL_SUITE} main\n")) {
            // Mirrors drop a Debian release's backports after some years. That is no error: with an
            // empty index, the caller goes on to the snapshot archive.
            let message = error.to_string();
            if MISSING_SUITE_ERRORS
                .iter()
                .any(|text| message.contains(text))
            {
                return Ok(Index::default());
            }
            bail!("cannot read {self} ({error}); {ORIGIN_ADVICE}");
        }
        let text = apt.packages_indexes().context("cannot read apt's lists")?;
        Index::parse(&text)
    }

    /// Puts `packages` into `dir`, each as `NAME.deb`. `description` names them for the user.
    ///
    /// The last call of [`Self::read_index`] with `dir` must have been for this origin.
    pub(super) fn fetch(
        &self,
        setup: &Setup,
        dir: &Path,
        packages: &[Package],
        description: &str,
    ) -> Result<()> {
        match self {
            Self::Apt { .. } => download(setup, dir, packages, description),
            Self::Folder(folder) => {
                for package in packages {
                    let copy = dir.join(deb_file_name(&package.name));
                    fs::copy(folder.join(&package.filename), copy)?;
                }
                Ok(())
            }
        }
    }
}

/// Returns the `.deb` files in the user's `folder`, in order.
fn debs_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)
        .with_context(|| format!("{FOLDER_VARIABLE}: cannot read {}", folder.display()))?;
    let is_deb = |path: &PathBuf| {
        path.extension()
            .is_some_and(|extension| extension.eq_ignore_ascii_case("deb"))
    };
    let mut debs: Vec<PathBuf> = entries
        .flatten()
        .map(|entry| entry.path())
        .filter(is_deb)
        .collect();
    debs.sort();
    Ok(debs)
}

/// Makes an index from the control files of the packages in `folder`, whatever the files are
/// called.
fn index_of_folder(setup: &Setup, folder: &Path) -> Result<Index> {
    const DEB_MOUNT: &str = "/run/deb";
    let mut text = String::new();
    for deb in debs_in(folder)? {
        let sandbox = toolchain::sandbox(setup)?.read_only(&deb, DEB_MOUNT);
        let mut dpkg_deb = sandbox.command("dpkg-deb")?;
        let control = capture(dpkg_deb.args(["--field", DEB_MOUNT]))
            .with_context(|| format!("cannot read {}", deb.display()))?;
        text += &format!("{}\nFilename: {}\n\n", control.trim_end(), name_of(&deb));
    }
    Index::parse(&text)
}

/// Downloads `packages` into apt's working directory `dir`, and renames each to `NAME.deb`.
fn download(setup: &Setup, dir: &Path, packages: &[Package], description: &str) -> Result<()> {
    let apt = Apt {
        setup,
        work_dir: dir,
    };
    let mut apt_get = apt.command("apt-get")?;
    apt_get.args(["-q", "download"]);
    for package in packages {
        apt_get.arg(format!("{}={}", package.name, package.version));
    }
    let total_bytes = packages.iter().map(|package| package.size).sum();
    let progress = Progress::Download { dir, total_bytes };
    let description = format!("fetching {description}");
    run_step(&description, &mut apt_get, &dir.join("log"), progress)?;

    // apt calls each file NAME_VERSION_ARCHITECTURE.deb.
    let downloaded = file_names_in(dir)?;
    for package in packages {
        let prefix = format!("{}_", package.name);
        let file_name = downloaded
            .iter()
            .find(|file_name| file_name.starts_with(&prefix))
            .context("apt left a package out")?;
        fs::rename(dir.join(file_name), dir.join(deb_file_name(&package.name)))?;
    }
    Ok(())
}
