// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Fetches the source of a newer rdma-core than the guests' root has.

use super::origin::{apt, in_dir, mirror_url, update};
use crate::{host_tools::output, mirror::MIRROR_VARIABLE, setup::Setup};
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};

const UNPACK: &str = "mkdir source && \
    tar -xf rdma-core_*.orig.tar.?z -C source --strip-components=1 --no-same-owner";

fn fetch(setup: &Setup, release: u32, dir: &Path) -> Result<PathBuf> {
    let url = mirror_url(setup)?;
    print_notice!("fetching the source of rdma-core {release}");
    update(
        setup,
        dir,
        &format!("deb-src {url} forky main\ndeb-src {url} sid main\n"),
    )?;
    let offers = output(apt(setup, dir, "apt-cache")?.args(["showsrc", "rdma-core"]))?;
    let mut versions = offers
        .lines()
        .filter_map(|line| line.strip_prefix("Version: "));
    let version = versions.find(|version| version.starts_with(&format!("{release}.")));
    let version = version.with_context(|| {
        format!("forky and sid lack it; {MIRROR_VARIABLE} can name a dated snapshot")
    })?;
    let download = ["-qq", "source", "--tar-only", "--download-only"];
    output(
        apt(setup, dir, "apt-get")?
            .args(download)
            .arg(format!("rdma-core={version}")),
    )?;
    output(in_dir(setup, dir, "sh")?.args(["-c", UNPACK]))?;
    Ok(dir.join("source"))
}

/// Returns the source's directory, which is in `dir`.
pub(crate) fn fetch_rdma_core(setup: &Setup, release: u32, dir: &Path) -> Result<PathBuf> {
    fetch(setup, release, dir)
        .with_context(|| format!("cannot fetch the source of rdma-core {release}"))
}
