// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `libferry`, for the release of rdma-core that the guests have.

use crate::{
    archive,
    entry::{key, key_of_files, made_once, refresh},
    libibverbs::{self, Libibverbs},
    manifest,
    roots::{self, Suite},
    setup::Setup,
    step::{self, Progress},
    toolchain,
};
use anyhow::{Result, bail};
use std::path::{Path, PathBuf};

/// Where a Debian root has the source of its rdma-core.
pub(crate) const RDMA_CORE: &str = "usr/src/rdma-core";

const SOURCES: [&str; 6] = [
    "Documentation/man",
    "drivers/infiniband/hw/ferry/abi",
    "include",
    "scripts/check_abi.rs",
    "scripts/provider",
    "tools/provider",
];
/// What cargo reads beside those: every member of the workspace.
const WORKSPACE: &str = "tools";
/// The directory of a build that has the files as they are installed.
const INSTALLED: &str = "guest";
const BUILD: &str = "export RDMA_CORE=/run/rdma-core LIBIBVERBS=/run/libibverbs.so \
    DESTDIR=/run/output/guest PREFIX=/usr LIBDIR=/usr/lib/x86_64-linux-gnu
    scripts/provider build /run/output && scripts/provider install /run/output";

/// Builds it in `dir`, against `library` and the `source` of that.
fn build(setup: &Setup, library: &Libibverbs, source: &Path, dir: &Path) -> Result<()> {
    let mut sandbox = toolchain::with_crates(setup, toolchain::sandbox(setup)?)?;
    for name in SOURCES
        .iter()
        .filter(|name| !name.starts_with(WORKSPACE))
        .chain([&WORKSPACE])
    {
        sandbox = sandbox.read_only(
            setup.sources.join(name),
            Path::new(toolchain::SOURCES).join(name),
        );
    }
    let sandbox = sandbox
        .read_only(source, "/run/rdma-core")
        .read_only(&library.file, "/run/libibverbs.so")
        .writable(dir, "/run/output")
        .directory(toolchain::SOURCES)
        .online(&setup.sources)?;
    let what = format!(
        "building libferry for rdma-core {}",
        library.release.unwrap_or_default()
    );
    let log = dir.with_extension("log");
    step::run(
        &what,
        sandbox.command("sh")?.args(["-c", BUILD]),
        &log,
        Progress::Time,
    )
}

/// The files of the `libferry` for Debian 13, which a bundle has ready.
pub(crate) fn own(setup: &Setup) -> Result<PathBuf> {
    if let Some(bundle) = &setup.bundle {
        return Ok(bundle.dir.join(manifest::PROVIDER));
    }
    let root = roots::of_suite(setup, Suite::Trixie)?;
    let dir = setup.build_dir()?.join("provider");
    refresh(
        &dir,
        &key([&root.entry, &key_of_files(&setup.sources, &SOURCES)?]),
        || {
            let files = root.files(setup)?;
            build(
                setup,
                &Libibverbs::find(&files)?,
                &files.join(RDMA_CORE),
                &dir,
            )
        },
    )?;
    Ok(dir.join(INSTALLED))
}

/// The release of rdma-core that [`own`] is for.
fn own_release(setup: &Setup) -> Result<Option<u32>> {
    Ok(match &setup.bundle {
        Some(bundle) => {
            let version = bundle.manifest.guests.get("libibverbs1");
            version.and_then(|version| version.split('.').next()?.parse().ok())
        }
        None => Libibverbs::find(&roots::of_suite(setup, Suite::Trixie)?.files(setup)?)?.release,
    })
}

/// The name in the cache of the `libferry` for another release.
pub(crate) fn entry(setup: &Setup, release: u32) -> Result<String> {
    let sources = key_of_files(&setup.sources, &SOURCES)?;
    Ok(format!("libferry-{}", key([release.to_string(), sources])))
}

/// The files of a `libferry` that `library` will load. Without its `source`, that is fetched.
pub(crate) fn for_library(
    setup: &Setup,
    library: &Libibverbs,
    source: Option<&Path>,
) -> Result<PathBuf> {
    let Some(release) = library.release.filter(|_| library.is_supported()) else {
        let known = Vec::from_iter(libibverbs::supported().map(|it| it.to_string()));
        let found = library
            .release
            .map_or("an unknown release".into(), |it| it.to_string());
        bail!(
            "it builds for rdma-core {}, but the guests have {found}",
            known.join(" and ")
        );
    };
    if library.release == own_release(setup)? {
        return own(setup);
    }
    let path = setup.cache()?.join(entry(setup, release)?);
    made_once(&path, |dir| {
        let work = tempfile::tempdir_in(setup.cache()?)?;
        let source = match source {
            Some(source) => source.into(),
            None => archive::fetch_rdma_core(setup, release, work.path())?,
        };
        build(setup, library, &source, dir)?;
        // cargo's objects are of no further use.
        Ok(std::fs::remove_dir_all(dir.join("cargo"))?)
    })?;
    Ok(path.join(INSTALLED))
}
