// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs the toolchain's apt on a `sources.list` of Ferry's choice, with its state in a working
//! directory.
//!
//! Nothing is installed, and the toolchain's own lists of packages are not touched.
//!
//! The *toolchain* is the Debian root file system that has Ferry's compilers, and a *sandbox* runs
//! a command on the host with such a directory as its `/`.

use crate::{mirror, setup::Setup, subprocess::capture, toolchain};
use anyhow::{Context, Result};
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

/// Where a directory of `.deb` files, or apt's working directory, is mounted in a sandbox.
pub(crate) const DEBS_MOUNT: &str = "/run/debs";

/// Returns the URL of the user's mirror, or else of the mirror that the toolchain came from.
pub(super) fn mirror_url(setup: &Setup) -> Result<String> {
    if let Some(url) = mirror::chosen()? {
        return Ok(url);
    }
    // `scripts/choose-archive` wrote this file when the toolchain was made.
    let sources_file = toolchain::prepare(setup)?.join("etc/apt/sources.list.d/backports.list");
    let sources = fs::read_to_string(sources_file)?;
    let url = sources.split_whitespace().find(|word| word.contains("://"));
    Ok(url.context("the toolchain names no mirror")?.into())
}

/// Returns the names of the files in `dir`, in order.
pub(super) fn file_names_in(dir: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(dir)? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    names.sort();
    Ok(names)
}

/// apt with its sources, its indexes and its downloads in `work_dir`.
pub(super) struct Apt<'a> {
    pub(super) setup: &'a Setup,
    pub(super) work_dir: &'a Path,
}

impl Apt<'_> {
    /// Returns a command that runs the toolchain's `program` in the working directory, with the
    /// host's network.
    pub(super) fn plain_command(&self, program: &str) -> Result<Command> {
        toolchain::sandbox(self.setup)?
            .writable(self.work_dir, DEBS_MOUNT)
            .current_dir(DEBS_MOUNT)
            .with_network(&self.setup.sources)?
            .command(program)
    }

    /// Returns a command that runs `apt-get` or `apt-cache` on the sources of the last
    /// [`Self::update`].
    pub(super) fn command(&self, program: &str) -> Result<Command> {
        let mut command = self.plain_command(program)?;
        command.args([
            &format!("-oDir::State::Lists={DEBS_MOUNT}/lists"),
            &format!("-oDir::Etc::SourceList={DEBS_MOUNT}/sources.list"),
            "-oDir::Etc::SourceParts=/dev/null",
            "-oDir::Cache=/tmp",
            "-oAcquire::Languages=none",
            // The archive may be a snapshot, whose indexes have expired. Their signatures are
            // still verified.
            "-oAcquire::Check-Valid-Until=false",
        ]);
        Ok(command)
    }

    fn lists_dir(&self) -> PathBuf {
        self.work_dir.join("lists")
    }

    /// Fetches the indexes of `sources`, the text of a `sources.list`, in place of any earlier
    /// ones.
    pub(super) fn update(&self, sources: &str) -> Result<()> {
        let _ = fs::remove_dir_all(self.lists_dir());
        fs::create_dir_all(self.lists_dir().join("partial"))?;
        fs::write(self.work_dir.join("sources.list"), sources)?;
        let mut apt_get = self.command("apt-get")?;
        capture(apt_get.args(["-qq", "--error-on=any", "update"]))?;
        Ok(())
    }

    /// Returns the text of the `Packages` indexes that [`Self::update`] has fetched.
    pub(super) fn packages_indexes(&self) -> Result<String> {
        let mut text = String::new();
        for name in file_names_in(&self.lists_dir())? {
            if name.contains("_Packages") {
                // apt may keep an index compressed, in a format of its own choice.
                let mut helper = self.plain_command("/usr/lib/apt/apt-helper")?;
                helper.arg("cat-file").arg(format!("lists/{name}"));
                text += &capture(&mut helper)?;
                text += "\n";
            }
        }
        Ok(text)
    }
}
