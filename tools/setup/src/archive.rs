// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Finds Debian's kernel packages in a mirror, a snapshot or a folder, and keeps them in the cache.

mod origin;
mod rdma_core;
mod release;

pub(crate) use rdma_core::fetch_rdma_core;
pub(crate) use release::{Part, Release};

use crate::{
    entry::{key, made_once},
    lock_file::LockFile,
    setup::Setup,
};
use anyhow::{Context, Result, anyhow};
use origin::{Origin, WAY_OUT};
use serde::{Deserialize, Serialize};
use std::{
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

/// Holds a [`Record`] beside the packages.
const RECORD_FILE: &str = "packages.json";

#[derive(Serialize, Deserialize)]
struct Record {
    release: Release,
    /// A date at which Debian had the release, as the snapshot archive writes it.
    date: String,
}

/// The packages of one release of Debian's kernel.
pub(crate) struct Packages {
    pub(crate) dir: PathBuf,
    pub(crate) release: Release,
    pub(crate) date: String,
}

/// A bundle needs the very release that it boots, and a checkout any of the series.
fn wanted_version(setup: &Setup) -> Option<&str> {
    setup
        .bundle
        .as_ref()
        .map(|bundle| bundle.manifest.linux.as_str())
}

fn place_in_cache(setup: &Setup) -> Result<PathBuf> {
    let mut parts = vec![RECORD_FILE.into(), setup.series()?];
    parts.extend(wanted_version(setup).map(String::from));
    parts.extend(Origin::chosen(setup)?.identity()?);
    Ok(setup.cache_path()?.join(format!("debs-{}", key(parts))))
}

/// Has `pick` choose from the index of the user's origin. If that lacks what is wanted, `pick`
/// chooses from the snapshot of `date` instead. Its error names the package that is lacking.
///
/// Returns the origin and its index, with which `pick` succeeds.
fn find_origin(
    setup: &Setup,
    dir: &Path,
    date: &str,
    pick: impl Fn(&str) -> Result<(), String>,
) -> Result<(Origin, String)> {
    let chosen = Origin::chosen(setup)?;
    let index = chosen.index(setup, dir)?;
    let Err(lacking) = pick(&index) else {
        return Ok((chosen, index));
    };
    let lack = format!("{} has no {lacking}", chosen.name());
    if matches!(chosen, Origin::Folder(_)) {
        return Err(anyhow!("{lack}; {WAY_OUT}"));
    }
    let snapshot = Origin::snapshot(setup, date)?;
    let index = snapshot.index(setup, dir).context(lack.clone())?;
    pick(&index).map_err(|_| anyhow!("{lack}, nor has {}; {WAY_OUT}", snapshot.name()))?;
    print_notice!("{lack}; taking Debian as it was, from {}", snapshot.name());
    Ok((snapshot, index))
}

fn fetch_into(setup: &Setup, dir: &Path) -> Result<()> {
    let series = setup.series()?;
    let lock = LockFile::read(&setup.sources)?;
    let locked_date = match &setup.bundle {
        Some(bundle) => bundle.manifest.date.as_str(),
        None => lock.get("date")?,
    };
    let version = wanted_version(setup);
    let has_release = |index: &str| Release::newest(index, &series, version).map(drop);
    let (origin, index) = find_origin(setup, dir, locked_date, has_release)?;
    let (release, packages) =
        Release::newest(&index, &series, version).map_err(|why| anyhow!(why))?;
    origin.fetch(
        setup,
        dir,
        &packages,
        &format!("Debian's Linux {}", release.version),
    )?;

    let date = if version.is_some() || release.version == lock.get("linux")? {
        locked_date.into()
    } else {
        humantime::format_rfc3339_seconds(SystemTime::now())
            .to_string()
            .replace(['-', ':'], "")
    };
    Ok(fs::write(
        dir.join(RECORD_FILE),
        serde_json::to_vec(&Record { release, date })?,
    )?)
}

impl Packages {
    /// What has been fetched already from where the user's variables point.
    pub(crate) fn locate(setup: &Setup) -> Result<Option<Self>> {
        let dir = place_in_cache(setup)?;
        let Ok(text) = fs::read(dir.join(RECORD_FILE)) else {
            return Ok(None);
        };
        let Record { release, date } = serde_json::from_slice(&text)?;
        Ok(Some(Self { dir, release, date }))
    }

    /// Fetches the release, once. It then stays, whatever the archive does.
    pub(crate) fn fetch(setup: &Setup) -> Result<Self> {
        setup.cache()?;
        made_once(&place_in_cache(setup)?, |dir| fetch_into(setup, dir))?;
        Self::locate(setup)?.context("the kernel's packages are gone")
    }

    /// The name of the file in `dir` that holds this part.
    pub(crate) fn file(&self, part: Part) -> Result<String> {
        let mut files = self
            .release
            .names(part)
            .into_iter()
            .map(|name| format!("{name}.deb"));
        files
            .find(|name| self.dir.join(name).exists())
            .context("a kernel's package is gone")
    }

    /// Fetches the package of debugging symbols into `dir`, and returns its file's name.
    pub(crate) fn fetch_symbols(&self, setup: &Setup, dir: &Path) -> Result<String> {
        let has_symbols = |index: &str| self.release.find(index, Part::Symbols).map(drop);
        let (origin, index) = find_origin(setup, dir, &self.date, has_symbols)?;
        let package = self
            .release
            .find(&index, Part::Symbols)
            .map_err(|why| anyhow!(why))?;
        let name = format!("{}.deb", package.name);
        origin.fetch(setup, dir, &[package], "the kernel's symbols")?;
        Ok(name)
    }
}
