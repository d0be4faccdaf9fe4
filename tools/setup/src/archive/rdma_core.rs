// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Fetches the source of an rdma-core that is newer than Debian 13's, to build `libferry`, the
//! libibverbs provider of Ferry's RoCE device, against.

use super::apt::{Apt, file_names_in, mirror_url};
use crate::{dpkg, mirror::MIRROR_VARIABLE, setup::Setup, subprocess::capture};
use anyhow::{Context, Result};
use std::{
    fs,
    path::{Path, PathBuf},
};

/// The subdirectory of the working directory into which the source is unpacked.
const SOURCE_DIR: &str = "source";

/// Returns the version of a source package of rdma-core `release` in Debian testing or unstable.
fn find_version(apt: &Apt<'_>, release: u32) -> Result<String> {
    let mut apt_cache = apt.command("apt-cache")?;
    let records = capture(apt_cache.args(["showsrc", "rdma-core"]))?;
    let prefix = format!("{release}.");
    dpkg::parse_control(&records)?
        .iter()
        .filter_map(|record| record.get("Version"))
        .find(|version| version.starts_with(&prefix))
        .map(String::from)
        .with_context(|| {
            format!("forky and sid lack it; {MIRROR_VARIABLE} can name a dated snapshot")
        })
}

fn fetch_and_unpack(setup: &Setup, release: u32, work_dir: &Path) -> Result<PathBuf> {
    let url = mirror_url(setup)?;
    print_notice!("fetching the source of rdma-core {release}");
    let apt = Apt { setup, work_dir };
    // forky is Debian testing, and sid is Debian unstable.
    let sources = format!("deb-src {url} forky main\ndeb-src {url} sid main\n");
    apt.update(&sources)?;

    let version = find_version(&apt, release)?;
    let mut apt_get = apt.command("apt-get")?;
    apt_get.args(["-qq", "source", "--tar-only", "--download-only"]);
    capture(apt_get.arg(format!("rdma-core={version}")))?;

    // Upstream's tarball may come with its signature, NAME.orig.tar.gz.asc.
    let tarball = file_names_in(work_dir)?
        .into_iter()
        .find(|name| name.contains(".orig.tar.") && !name.ends_with(".asc"))
        .context("apt left the tarball out")?;
    let source = work_dir.join(SOURCE_DIR);
    fs::create_dir(&source)?;
    let mut tar = apt.plain_command("tar")?;
    tar.args(["--extract", "--file", &tarball, "--directory", SOURCE_DIR]);
    tar.args(["--strip-components=1", "--no-same-owner"]);
    capture(&mut tar)?;
    Ok(source)
}

/// Fetches the source of rdma-core `release`, such as 65, and returns its directory in `work_dir`.
pub(crate) fn fetch_rdma_core(setup: &Setup, release: u32, work_dir: &Path) -> Result<PathBuf> {
    fetch_and_unpack(setup, release, work_dir)
        .with_context(|| format!("cannot fetch the source of rdma-core {release}"))
}
