// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Fetches packages from Debian's archive: those of the guests' kernel, and rdma-core's source.
//!
//! The kernel comes from backports, which keep only their newest series of Linux, such as 7.3. So
//! if the mirror lacks the kernel, it is taken from Debian's snapshot archive, at a date when
//! backports had it. The user can also name a folder of `.deb` files, which is then the only place
//! that is searched.
//!
//! A cache *entry* is a directory in Ferry's cache, which is `~/.cache/ferry` by default. A
//! *bundle* is a ready-built copy of Ferry, as opposed to a checkout of its source.

mod apt;
mod origin;
mod rdma_core;
mod release;

pub(crate) use apt::DEBS_MOUNT;
pub(crate) use rdma_core::fetch_rdma_core;
pub(crate) use release::{Part, Release};

use crate::{
    cache_entry::{create_once, key},
    lock_file::LockFile,
    setup::Setup,
};
use anyhow::{Context, Result, bail};
use origin::{ORIGIN_ADVICE, Origin};
use release::{Index, Missing, deb_file_name};
use serde::{Deserialize, Serialize};
use std::{
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

/// The file beside the fetched packages that holds a [`Record`].
const RECORD_FILE: &str = "packages.json";

/// The fields of [`KernelPackages`] that are stored in its cache entry.
#[derive(Serialize, Deserialize)]
struct Record {
    release: Release,
    date: String,
}

/// The cache entry with the `.deb` files of one release of Debian's kernel.
pub(crate) struct KernelPackages {
    pub(crate) dir: PathBuf,
    pub(crate) release: Release,
    /// A date at which Debian had the release, in the form of the snapshot archive's URLs.
    pub(crate) date: String,
}

/// Returns the version that the kernel's packages must have. A bundle needs the version that it
/// boots. A checkout gets `None`, and takes any release of the series of Linux, such as 7.3, that
/// Ferry is written for.
fn required_version(setup: &Setup) -> Option<&str> {
    let bundle = setup.bundle.as_ref()?;
    Some(&bundle.manifest.linux)
}

/// Returns the path of the packages' cache entry, which may not exist.
fn entry_path(setup: &Setup) -> Result<PathBuf> {
    let mut inputs = vec![RECORD_FILE.into(), setup.kernel_series()?];
    if let Some(version) = required_version(setup) {
        inputs.push(version.into());
    }
    inputs.extend(Origin::chosen(setup)?.key_inputs()?);
    Ok(setup.cache_path()?.join(format!("debs-{}", key(inputs))))
}

/// Calls `select` on the index of the mirror, or of the user's folder. If a mirror lacks a package,
/// it calls `select` again on the index of Debian's snapshot of `snapshot_date`.
///
/// An index is a list of the packages on offer. Returns the origin, that is the mirror, folder or
/// snapshot, for which `select` succeeded, and what it selected. apt works in `work_dir`.
fn select_packages<T>(
    setup: &Setup,
    work_dir: &Path,
    snapshot_date: &str,
    select: impl Fn(&Index) -> Result<T, Missing>,
) -> Result<(Origin, T)> {
    let chosen = Origin::chosen(setup)?;
    let index = chosen.read_index(setup, work_dir)?;
    let problem = match select(&index) {
        Ok(selection) => return Ok((chosen, selection)),
        Err(Missing(package)) => format!("{chosen} has no {package}"),
    };
    if let Origin::Folder(_) = chosen {
        bail!("{problem}; {ORIGIN_ADVICE}");
    }

    let snapshot = Origin::snapshot(setup, snapshot_date)?;
    let index = snapshot
        .read_index(setup, work_dir)
        .context(problem.clone())?;
    let Ok(selection) = select(&index) else {
        bail!("{problem}, nor has {snapshot}; {ORIGIN_ADVICE}");
    };
    print_notice!("{problem}; taking Debian as it was, from {snapshot}");
    Ok((snapshot, selection))
}

/// Returns the present time in the form of the snapshot archive's URLs, such as `20270101T070000Z`.
fn snapshot_date_now() -> String {
    let rfc3339 = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    rfc3339.replace(['-', ':'], "")
}

/// Fills `dir` with the packages of the newest suitable release, and with its [`Record`].
fn fetch_into(setup: &Setup, dir: &Path) -> Result<()> {
    let series = setup.kernel_series()?;
    let lock_file = LockFile::read(&setup.sources)?;
    // A date at which Debian's archive is known to have had a suitable kernel.
    let known_date = match &setup.bundle {
        Some(bundle) => bundle.manifest.date.as_str(),
        None => lock_file.get("date")?,
    };
    let version = required_version(setup);
    let (origin, (release, packages)) = select_packages(setup, dir, known_date, |index| {
        index.newest_release(&series, version)
    })?;
    let description = format!("Debian's Linux {}", release.version);
    origin.fetch(setup, dir, &packages, &description)?;

    // The kernel's symbols may be fetched much later, from the snapshot of the recorded date. So
    // that must be a date at which Debian had this very release.
    let is_release_of_known_date =
        version.is_some() || release.version == lock_file.get("linux")?;
    let date = if is_release_of_known_date {
        known_date.into()
    } else {
        snapshot_date_now()
    };
    let record = serde_json::to_vec(&Record { release, date })?;
    Ok(fs::write(dir.join(RECORD_FILE), record)?)
}

impl KernelPackages {
    /// Returns the packages of the chosen mirror or folder, if they are in the cache already.
    pub(crate) fn locate(setup: &Setup) -> Result<Option<Self>> {
        let dir = entry_path(setup)?;
        let Ok(record) = fs::read(dir.join(RECORD_FILE)) else {
            return Ok(None);
        };
        let Record { release, date } = serde_json::from_slice(&record)?;
        Ok(Some(Self { dir, release, date }))
    }

    /// Returns the packages, and fetches them at first use. Ferry then keeps to that release, even
    /// when the archive has a newer one.
    pub(crate) fn fetch(setup: &Setup) -> Result<Self> {
        // Creates the cache, and locks it against `ferry cache clean`.
        setup.cache()?;
        create_once(&entry_path(setup)?, |dir| fetch_into(setup, dir))?;
        Self::locate(setup)?.context("the kernel's packages are gone")
    }

    /// Returns the name of the `.deb` file in [`Self::dir`] that holds `part` of the kernel, such
    /// as its headers.
    pub(crate) fn file_name(&self, part: Part) -> Result<String> {
        let candidates = self.release.package_names(part);
        candidates
            .iter()
            .map(|package| deb_file_name(package))
            .find(|file_name| self.dir.join(file_name).exists())
            .context("a kernel's package is gone")
    }

    /// Fetches the package of debugging symbols into `dir`, and returns the name of its file.
    pub(crate) fn fetch_symbols(&self, setup: &Setup, dir: &Path) -> Result<String> {
        let (origin, package) = select_packages(setup, dir, &self.date, |index| {
            index.find(&self.release, Part::Symbols)
        })?;
        let file_name = deb_file_name(&package.name);
        origin.fetch(setup, dir, &[package], "the kernel's symbols")?;
        Ok(file_name)
    }
}
