// SPDX-License-Identifier: GPL-2.0

//! Fetches the source of a newer rdma-core than the Debian root has.

use super::{MIRROR_VARIABLE, Workbench, apt, in_dir, mirror};
use anyhow::{Context, Result, ensure};
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

fn run(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", errors.lines().next().unwrap_or_default());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Returns the source's directory, which is in `dir`.
pub(crate) fn fetch_rdma_core(bench: &Workbench, release: u32, dir: &Path) -> Result<PathBuf> {
    let fetch = || {
        say!("fetching the source of rdma-core {release}");
        let line = mirror(bench)?.replacen("deb ", "deb-src ", 1);
        let [forky, sid] = ["forky", "sid"].map(|suite| line.replace(super::SUITE, suite));
        fs::create_dir_all(dir.join("lists/partial"))?;
        fs::write(dir.join("sources.list"), format!("{forky}\n{sid}\n"))?;
        run(apt(bench, dir, "apt-get").args(["-qq", "--error-on=any", "update"]))?;
        let offers = run(apt(bench, dir, "apt-cache").args(["showsrc", "rdma-core"]))?;
        let mut versions = offers.lines().filter_map(|line| line.strip_prefix("Version: "));
        let version = versions.find(|version| version.starts_with(&format!("{release}.")));
        let version = version.with_context(|| {
            format!("forky and sid lack it; {MIRROR_VARIABLE} can name a dated snapshot")
        })?;
        let download = ["-qq", "source", "--tar-only", "--download-only"];
        run(apt(bench, dir, "apt-get").args(download).arg(format!("rdma-core={version}")))?;
        let unpack = "mkdir source && \
            tar -xf rdma-core_*.orig.tar.?z -C source --strip-components=1 --no-same-owner";
        run(in_dir(bench, dir, "sh").args(["-c", unpack])).map(|_| dir.join("source"))
    };
    fetch().with_context(|| format!("cannot fetch the source of rdma-core {release}"))
}
