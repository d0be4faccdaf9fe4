// SPDX-License-Identifier: GPL-2.0

//! `libferry`, for the release of rdma-core that the guests have.

use super::{
    INSTALLED, Sandbox, Workbench, archive, key,
    libibverbs::{self, Libibverbs},
    made_once,
    step::{self, Progress},
};
use anyhow::{Result, bail, ensure};
use std::{
    fs,
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

const SOURCES: [&str; 6] = [
    "Documentation/man",
    "drivers/infiniband/hw/ferry/abi",
    "include",
    "scripts/check_abi.rs",
    "scripts/provider",
    "tools/provider",
];
const BUILD: &str = "export RDMA_CORE=/run/rdma-core LIBIBVERBS=/run/libibverbs.so \
    CARGO_TARGET_DIR=/tmp/cargo DESTDIR=/run/out PREFIX=/usr LIBDIR=/usr/lib/x86_64-linux-gnu
    scripts/provider build /tmp/built && scripts/provider install /tmp/built";

impl Workbench {
    pub(super) fn provider_entry(&self, release: u32) -> Result<PathBuf> {
        let mut parts = vec![release.to_string().into_bytes()];
        for dir in SOURCES.map(|dir| WalkDir::new(self.sources.join(dir)).sort_by_file_name()) {
            for entry in dir {
                parts.extend(fs::read(entry?.path()).ok());
            }
        }
        Ok(self.cache.join(format!("libferry-{}", key(parts))))
    }

    /// That for the Debian root's own release, as `make` has installed it for the guests.
    fn built_provider(&self) -> Result<PathBuf> {
        let installed = self.sources.join(INSTALLED).exists();
        let files = self.sources.join(if installed { "guest" } else { "build/provider/guest" });
        ensure!(files.is_dir(), "libferry is missing from {}: run make", files.display());
        Ok(files)
    }

    /// The files of a `libferry` that `library` will load. Without its `source`, that is fetched.
    pub(super) fn provider(&self, library: &Libibverbs, source: Option<&Path>) -> Result<PathBuf> {
        let Some(release) = library.release.filter(|_| library.is_supported()) else {
            let known = Vec::from_iter(libibverbs::supported().map(|it| it.to_string()));
            let found = library.release.map_or("an unknown release".into(), |it| it.to_string());
            bail!("it builds for rdma-core {}, but the guests have {found}", known.join(" and "));
        };
        if library.release == Libibverbs::find(&self.root)?.release {
            return self.built_provider();
        }
        let entry = self.provider_entry(release)?;
        made_once(&entry, |dir| {
            let work = tempfile::tempdir_in(dir)?;
            let source = match source {
                Some(source) => source.into(),
                None => archive::fetch_rdma_core(self, release, work.path())?,
            };
            let mut sandbox = Sandbox::default();
            sandbox.read_only(source, "/run/rdma-core").writable(dir, "/run/out");
            sandbox.read_only(&library.file, "/run/libibverbs.so");
            step::run(
                &format!("building libferry for rdma-core {release}"),
                self.enter_online(&sandbox.words(), "sh").args(["-c", BUILD]),
                &entry.with_extension("log"),
                Progress::Time,
            )
        })?;
        Ok(entry)
    }
}
