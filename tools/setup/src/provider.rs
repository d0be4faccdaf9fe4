// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Builds `libferry`, the RoCE device's libibverbs provider, for the guests' release of rdma-core.
//!
//! The *default root* is the root file system that the guests have by default, Debian 13. A
//! *bundle* is a ready-built copy of Ferry, as opposed to a checkout of its source. A cache *entry*
//! is a directory in Ferry's cache, which is `~/.cache/ferry` by default.

use crate::{
    archive,
    cache_entry::{create_once, key, key_of_files, rebuild_if_changed},
    libibverbs::{self, Libibverbs},
    manifest, roots,
    setup::Setup,
    subprocess::{Progress, run_step},
    toolchain::{self, SOURCES_MOUNT},
};
use anyhow::{Error, Result, anyhow};
use std::{
    fs,
    path::{Path, PathBuf},
};

/// Where each of Ferry's Debian root file systems has the source of its rdma-core. A provider is
/// built against headers that rdma-core does not install.
pub(crate) const RDMA_CORE_SOURCE: &str = "usr/src/rdma-core";

/// The files and directories from which `libferry` is built and installed.
const SOURCES: &[&str] = &[
    "Documentation/man",
    "drivers/infiniband/hw/ferry/abi",
    "include",
    "scripts/check_abi.rs",
    "scripts/provider",
    "scripts/version",
    "tools/provider",
];
/// The directory of the cargo workspace. cargo reads the manifest of every member.
const WORKSPACE: &str = "tools";
/// The subdirectory of a build that has the files laid out as they are installed in a guest.
const INSTALLED_DIR: &str = "guest";

const RDMA_CORE_MOUNT: &str = "/run/rdma-core";
const LIBIBVERBS_MOUNT: &str = "/run/libibverbs.so";
const OUTPUT_MOUNT: &str = "/run/output";

/// Builds `libferry` in `dir`, against `libibverbs` and its source `rdma_core_source`.
fn build(
    setup: &Setup,
    libibverbs: &Libibverbs,
    rdma_core_source: &Path,
    dir: &Path,
) -> Result<()> {
    let mut sandbox = toolchain::sandbox_for_cargo(setup)?;
    // The whole cargo workspace is mounted, which covers those of `SOURCES` that lie in it.
    let outside_workspace = SOURCES.iter().filter(|name| !name.starts_with(WORKSPACE));
    for name in outside_workspace.chain([&WORKSPACE]) {
        let mount_point = Path::new(SOURCES_MOUNT).join(name);
        sandbox = sandbox.read_only(setup.sources.join(name), mount_point);
    }
    let sandbox = sandbox
        .read_only(rdma_core_source, RDMA_CORE_MOUNT)
        .read_only(&libibverbs.host_path, LIBIBVERBS_MOUNT)
        .writable(dir, OUTPUT_MOUNT)
        .env("RDMA_CORE", RDMA_CORE_MOUNT)
        .env("LIBIBVERBS", LIBIBVERBS_MOUNT)
        .env("DESTDIR", Path::new(OUTPUT_MOUNT).join(INSTALLED_DIR))
        .env("PREFIX", "/usr")
        .env("LIBDIR", "/usr/lib/x86_64-linux-gnu")
        .current_dir(SOURCES_MOUNT)
        .with_network(&setup.sources)?;

    let mut script = sandbox.command("scripts/provider")?;
    script.args(["build-and-install", OUTPUT_MOUNT]);
    let release = libibverbs.release.unwrap_or_default();
    let description = format!("building libferry for rdma-core {release}");
    let log = dir.with_extension("log");
    run_step(&description, &mut script, &log, Progress::Time)
}

/// Returns the installed files of `libferry` for the guests' default root, Debian 13. A bundle has
/// them ready, and a checkout builds them again whenever their source changes.
pub(crate) fn for_default_root(setup: &Setup) -> Result<PathBuf> {
    if let Some(bundle) = &setup.bundle {
        return Ok(bundle.dir.join(manifest::PROVIDER));
    }
    let root = roots::default_root(setup)?;
    let dir = setup.build_dir()?.join("provider");
    let key = key([&root.entry, &key_of_files(&setup.sources, SOURCES)?]);
    rebuild_if_changed(&dir, &key, || {
        let root_dir = root.unpacked(setup)?;
        let libibverbs = Libibverbs::find(&root_dir)?;
        build(setup, &libibverbs, &root_dir.join(RDMA_CORE_SOURCE), &dir)
    })?;
    Ok(dir.join(INSTALLED_DIR))
}

/// Returns the release of rdma-core in the guests' default root.
fn default_release(setup: &Setup) -> Result<Option<u32>> {
    let Some(bundle) = &setup.bundle else {
        let root_dir = roots::default_root(setup)?.unpacked(setup)?;
        return Ok(Libibverbs::find(&root_dir)?.release);
    };
    // The release is the first number of the package's version, such as 56 in 56.1-1.
    let version = bundle.manifest.guests.get("libibverbs1");
    Ok(version.and_then(|version| version.split('.').next()?.parse().ok()))
}

/// Returns the name of the cache entry of `libferry` for a `release` of rdma-core other than that
/// of the default root.
pub(crate) fn entry_name(setup: &Setup, release: u32) -> Result<String> {
    let sources_key = key_of_files(&setup.sources, SOURCES)?;
    let key = key([release.to_string(), sources_key]);
    Ok(format!("libferry-{key}"))
}

fn unsupported_release_error(libibverbs: &Libibverbs) -> Error {
    let supported: Vec<String> = libibverbs::supported_releases()
        .map(|release| release.to_string())
        .collect();
    let found = match libibverbs.release {
        Some(release) => release.to_string(),
        None => "an unknown release".into(),
    };
    anyhow!(
        "it builds for rdma-core {}, but the guests have {found}",
        supported.join(" and ")
    )
}

/// Returns the installed files of a `libferry` that `libibverbs` can load, and builds them at first
/// use. Without `rdma_core_source`, the source of that library is fetched from Debian.
pub(crate) fn for_libibverbs(
    setup: &Setup,
    libibverbs: &Libibverbs,
    rdma_core_source: Option<&Path>,
) -> Result<PathBuf> {
    let Some(release) = libibverbs.supported_release() else {
        return Err(unsupported_release_error(libibverbs));
    };
    if default_release(setup)? == Some(release) {
        return for_default_root(setup);
    }

    let entry = setup.cache()?.join(entry_name(setup, release)?);
    create_once(&entry, |dir| {
        let download_dir = tempfile::tempdir_in(setup.cache()?)?;
        let source = match rdma_core_source {
            Some(source) => source.into(),
            None => archive::fetch_rdma_core(setup, release, download_dir.path())?,
        };
        build(setup, libibverbs, &source, dir)?;
        // The entry is never built again, so cargo's intermediate files, which `scripts/provider`
        // has put in this subdirectory, are of no further use.
        Ok(fs::remove_dir_all(dir.join("cargo"))?)
    })?;
    Ok(entry.join(INSTALLED_DIR))
}
