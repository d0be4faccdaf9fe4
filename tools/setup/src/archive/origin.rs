// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A place that has Debian's kernel packages: an archive that apt reads, or a folder.

use super::release::Package;
use crate::{
    host_tools::output,
    lock_file::LockFile,
    mirror::{self, SNAPSHOT_VARIABLE},
    setup::Setup,
    step::{self, Progress},
    toolchain,
};
use anyhow::{Context, Result, anyhow};
use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

const FOLDER_VARIABLE: &str = "FERRY_KERNEL_DEBS";
pub(super) const WAY_OUT: &str = "set FERRY_MIRROR to a mirror that has it, such as a dated \
    snapshot, or FERRY_KERNEL_DEBS to a folder of its .debs";
const SUITE: &str = "trixie-backports";
/// Where apt and dpkg see the directory that they work in.
const WORK: &str = "/run/debs";
/// What apt says of a mirror that is there, and has no such suite.
const NO_SUCH_SUITE: [&str; 2] = ["does not have a Release file", "404"];

pub(super) enum Origin {
    /// An archive's URL.
    Apt(String),
    Folder(PathBuf),
}

fn debs_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let listing = fs::read_dir(folder)
        .with_context(|| format!("{FOLDER_VARIABLE}: cannot read {}", folder.display()))?;
    let mut files = Vec::from_iter(listing.flatten().map(|entry| entry.path()));
    files.retain(|file| {
        file.extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("deb"))
    });
    files.sort();
    Ok(files)
}

/// The URL of the user's mirror, or else of the one that the toolchain came from.
pub(super) fn mirror_url(setup: &Setup) -> Result<String> {
    if let Some(url) = mirror::chosen()? {
        return Ok(url);
    }
    let file = toolchain::files(setup)?.join("etc/apt/sources.list.d/backports.list");
    let line = fs::read_to_string(file)?;
    let url = line.split_whitespace().find(|word| word.contains("://"));
    Ok(url.context("the toolchain names no mirror")?.into())
}

/// Runs `program` in `dir`, with the host's network.
pub(super) fn in_dir(setup: &Setup, dir: &Path, program: &str) -> Result<Command> {
    let sandbox = toolchain::sandbox(setup)?
        .writable(dir, WORK)
        .directory(WORK);
    sandbox.online(&setup.sources)?.command(program)
}

/// One of apt's programs, which knows only the sources that [`update`] was given in `dir`.
pub(super) fn apt(setup: &Setup, dir: &Path, program: &str) -> Result<Command> {
    let mut command = in_dir(setup, dir, program)?;
    command.args([
        &format!("-oDir::State::Lists={WORK}/lists"),
        &format!("-oDir::Etc::SourceList={WORK}/sources.list"),
        "-oDir::Etc::SourceParts=/dev/null",
        "-oDir::Cache=/tmp",
        "-oAcquire::Languages=none",
        // The archive may be a snapshot, whose dates have passed. Its signature still counts.
        "-oAcquire::Check-Valid-Until=false",
    ]);
    Ok(command)
}

/// Fetches the indexes of `sources`, which are the lines of a `sources.list`, into `dir`.
pub(super) fn update(setup: &Setup, dir: &Path, sources: &str) -> Result<()> {
    let _ = fs::remove_dir_all(dir.join("lists"));
    fs::create_dir_all(dir.join("lists/partial"))?;
    fs::write(dir.join("sources.list"), sources)?;
    output(apt(setup, dir, "apt-get")?.args(["-qq", "--error-on=any", "update"])).map(drop)
}

impl Origin {
    pub(super) fn chosen(setup: &Setup) -> Result<Self> {
        match mirror::variable(FOLDER_VARIABLE) {
            Some(folder) => Ok(Self::Folder(std::path::absolute(folder)?)),
            None => mirror_url(setup).map(Self::Apt),
        }
    }

    /// Debian's archive as it was at `date`.
    pub(super) fn snapshot(setup: &Setup, date: &str) -> Result<Self> {
        let base = match mirror::url_in(SNAPSHOT_VARIABLE)? {
            Some(url) => url,
            None => LockFile::read(&setup.sources)?.get("snapshot")?.into(),
        };
        Ok(Self::Apt(format!("{}/{date}", base.trim_end_matches('/'))))
    }

    /// What tells this origin from others.
    pub(super) fn identity(&self) -> Result<Vec<String>> {
        let describe = |file: &PathBuf| {
            format!(
                "{} {:?}",
                file.display(),
                fs::metadata(file).map(|its| its.len()).ok()
            )
        };
        Ok(match self {
            Self::Apt(url) => vec![url.clone()],
            Self::Folder(folder) => debs_in(folder)?.iter().map(describe).collect(),
        })
    }

    pub(super) fn name(&self) -> String {
        match self {
            Self::Apt(url) => format!("{SUITE} at {url}"),
            Self::Folder(folder) => folder.display().to_string(),
        }
    }

    /// The control paragraphs of all that is on offer. `dir` is to work in.
    pub(super) fn index(&self, setup: &Setup, dir: &Path) -> Result<String> {
        match self {
            Self::Apt(url) => {
                match update(setup, dir, &format!("deb {url} {SUITE} main\n")) {
                    // Backports close some years after their Debian's release.
                    Err(why) if NO_SUCH_SUITE.iter().any(|it| why.to_string().contains(it)) => {
                        return Ok(String::new());
                    }
                    Err(why) => {
                        return Err(anyhow!("cannot read {} ({why}); {WAY_OUT}", self.name()));
                    }
                    Ok(()) => {}
                }
                let list = "for list in lists/*_Packages*; do \
                    [ ! -e \"$list\" ] || /usr/lib/apt/apt-helper cat-file \"$list\"; done";
                output(in_dir(setup, dir, "sh")?.args(["-ec", list]))
                    .context("cannot read apt's lists")
            }
            Self::Folder(folder) => {
                let mut index = String::new();
                for file in debs_in(folder)? {
                    let sandbox = toolchain::sandbox(setup)?.read_only(&file, "/run/deb");
                    let fields = output(sandbox.command("dpkg-deb")?.args(["--field", "/run/deb"]))
                        .with_context(|| format!("cannot read {}", file.display()))?;
                    let name = file.file_name().unwrap_or_default().to_string_lossy();
                    index += &format!("{}\nFilename: {name}\n\n", fields.trim_end());
                }
                Ok(index)
            }
        }
    }

    /// Puts the packages into `dir`, each under its own name.
    pub(super) fn fetch(
        &self,
        setup: &Setup,
        dir: &Path,
        wanted: &[Package<'_>],
        what: &str,
    ) -> Result<()> {
        let place = |package: &Package<'_>| dir.join(format!("{}.deb", package.name));
        if let Self::Folder(folder) = self {
            for package in wanted {
                fs::copy(folder.join(package.file), place(package))?;
            }
            return Ok(());
        }
        let mut download = apt(setup, dir, "apt-get")?;
        download.args(["-q", "download"]);
        download.args(
            wanted
                .iter()
                .map(|it| format!("{}={}", it.name, it.version)),
        );
        let progress = Progress::Bytes(dir, wanted.iter().map(|package| package.size).sum());
        step::run(
            &format!("fetching {what}"),
            &mut download,
            &dir.join("log"),
            progress,
        )?;
        let files = debs_in(dir)?;
        for package in wanted {
            let start = format!("{}_", package.name);
            let is_it = |name: &OsStr| name.as_encoded_bytes().starts_with(start.as_bytes());
            let file = files
                .iter()
                .find(|file| file.file_name().is_some_and(is_it));
            fs::rename(file.context("apt left a package out")?, place(package))?;
        }
        Ok(())
    }
}
