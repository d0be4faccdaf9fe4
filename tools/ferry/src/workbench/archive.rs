// SPDX-License-Identifier: GPL-2.0

//! Finds Debian's kernel packages in the archive, a mirror or a folder, and keeps them in the cache.

mod rdma_core;
mod release;

pub(super) use rdma_core::fetch_rdma_core;
pub(super) use release::{Part, Release};

use super::{Workbench, key, made_once, step};
use anyhow::{Context, Result, anyhow, ensure};
use std::{
    env,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

const MIRROR_VARIABLE: &str = "FERRY_MIRROR";
const FOLDER_VARIABLE: &str = "FERRY_KERNEL_DEBS";
const WAY_OUT: &str = "set FERRY_MIRROR to a mirror that has it, such as a dated snapshot, or \
    FERRY_KERNEL_DEBS to a folder of its .debs";
const SUITE: &str = "trixie-backports";
/// Where apt and dpkg see the directory that they work in.
const WORK: &str = "/run/debs";
/// Holds the `Release` beside its packages.
const RELEASE_FILE: &str = "release.json";

enum Origin {
    /// A line of `sources.list`.
    Apt(String),
    Folder(PathBuf),
}

/// The packages of one release of Debian's kernel.
pub(super) struct Packages {
    pub(super) dir: PathBuf,
    pub(super) release: Release,
    origin: Origin,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn debs_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let listing = fs::read_dir(folder)
        .with_context(|| format!("{FOLDER_VARIABLE}: cannot read {}", folder.display()))?;
    let mut files = Vec::from_iter(listing.flatten().map(|entry| entry.path()));
    files.retain(|file| file.extension().is_some_and(|end| end.eq_ignore_ascii_case("deb")));
    files.sort();
    Ok(files)
}

/// apt gets a mirror's password from `scripts/root`, so neither the cache nor a message has it.
fn without_login(url: &str) -> String {
    match (url.split_once("://"), url.rsplit_once('@')) {
        (Some((scheme, _)), Some((_, place))) => format!("{scheme}://{place}"),
        _ => url.into(),
    }
}

/// The line of `sources.list` for [`SUITE`].
fn mirror(bench: &Workbench) -> Result<String> {
    Ok(match variable(MIRROR_VARIABLE) {
        Some(url) => {
            let url = without_login(&url);
            let plain = url.starts_with("http") && !url.contains(char::is_whitespace);
            ensure!(plain, "{MIRROR_VARIABLE} is '{url}', which is not an http or https URL");
            // A snapshot's dates have passed. Its signature still counts.
            format!("deb [check-valid-until=no] {url} {SUITE} main")
        }
        None => fs::read_to_string(bench.root.join("etc/apt/sources.list.d/backports.list"))?,
    })
}

impl Origin {
    fn chosen(bench: &Workbench) -> Result<Self> {
        if let Some(folder) = variable(FOLDER_VARIABLE) {
            return Ok(Self::Folder(std::path::absolute(folder)?));
        }
        mirror(bench).map(Self::Apt)
    }

    fn place_in_cache(&self, bench: &Workbench) -> Result<PathBuf> {
        let mut parts = vec![bench.series()?];
        match self {
            Self::Apt(line) => parts.push(line.clone()),
            Self::Folder(folder) => parts.extend(debs_in(folder)?.iter().map(|file| {
                format!("{} {:?}", file.display(), fs::metadata(file).map(|its| its.len()).ok())
            })),
        }
        Ok(bench.cache.join(format!("debs-{}", key(parts))))
    }

    fn name(&self) -> String {
        match self {
            Self::Apt(line) => {
                let url = line.split_whitespace().find(|word| word.contains("://"));
                format!("{SUITE} at {}", url.unwrap_or_default())
            }
            Self::Folder(folder) => folder.display().to_string(),
        }
    }

    /// The control paragraphs of all that is on offer. `dir` is to work in.
    fn index(&self, bench: &Workbench, dir: &Path) -> Result<String> {
        let text = |command: &mut Command, what: &str| {
            let output = command.output()?;
            let errors = String::from_utf8_lossy(&output.stderr);
            let first = errors.lines().find(|line| !line.starts_with("W: ")).unwrap_or_default();
            ensure!(output.status.success(), "cannot read {what} ({first})");
            Ok(String::from_utf8_lossy(&output.stdout).into_owned())
        };
        match self {
            Self::Apt(line) => {
                fs::create_dir_all(dir.join("lists/partial"))?;
                fs::write(dir.join("sources.list"), line)?;
                let update = ["-qq", "--error-on=any", "update"];
                text(apt(bench, dir, "apt-get").args(update), &self.name())
                    .map_err(|why| anyhow!("{why}; for the guests' kernel, {WAY_OUT}"))?;
                let list = "for list in lists/*_Packages*; do \
                    [ ! -e \"$list\" ] || /usr/lib/apt/apt-helper cat-file \"$list\"; done";
                text(in_dir(bench, dir, "sh").args(["-ec", list]), "apt's lists")
            }
            Self::Folder(folder) => (debs_in(folder)?.iter())
                .map(|file| {
                    let mut show = bench.enter(&[&"--ro-bind", file, &"/run/deb"], "dpkg-deb");
                    let name = file.file_name().unwrap_or_default().to_string_lossy();
                    let fields = text(show.args(["--field", "/run/deb"]), &format!("{file:?}"))?;
                    Ok(format!("{}\nFilename: {name}\n\n", fields.trim_end()))
                })
                .collect(),
        }
    }

    /// Puts the packages into `dir`, each under its own name.
    fn fetch(
        &self,
        bench: &Workbench,
        dir: &Path,
        wanted: &[release::Package<'_>],
        what: &str,
    ) -> Result<()> {
        let place = |package: &release::Package<'_>| dir.join(format!("{}.deb", package.name));
        if let Self::Folder(folder) = self {
            return wanted.iter().try_for_each(|package| {
                Ok(fs::copy(folder.join(package.file), place(package)).map(drop)?)
            });
        }
        let mut download = apt(bench, dir, "apt-get");
        download.args(["-q", "download"]);
        download.args(wanted.iter().map(|it| format!("{}={}", it.name, it.version)));
        let size = wanted.iter().map(|package| package.size).sum();
        let progress = step::Progress::Bytes(dir, size);
        step::run(&format!("fetching {what}"), &mut download, &dir.join("log"), progress)?;
        let files = debs_in(dir)?;
        wanted.iter().try_for_each(|package| {
            let start = format!("{}_", package.name);
            let is_it = |name: &OsStr| name.as_encoded_bytes().starts_with(start.as_bytes());
            let file = files.iter().find(|file| file.file_name().is_some_and(is_it));
            Ok(fs::rename(file.context("apt left a package out")?, place(package))?)
        })
    }
}

fn in_dir(bench: &Workbench, dir: &Path, program: &str) -> Command {
    bench.enter_online(&[&"--bind", &dir, &WORK, &"--chdir", &WORK], program)
}

/// One of apt's programs, which knows only the source in `dir`.
fn apt(bench: &Workbench, dir: &Path, program: &str) -> Command {
    let mut command = in_dir(bench, dir, program);
    command.args([
        &format!("-oDir::State::Lists={WORK}/lists"),
        &format!("-oDir::Etc::SourceList={WORK}/sources.list"),
        "-oDir::Etc::SourceParts=/dev/null",
        "-oDir::Cache=/tmp",
        "-oAcquire::Languages=none",
        "-oAPT::Sandbox::User=root",
    ]);
    command
}

impl Packages {
    /// What has been fetched already from where the user's variables point.
    pub(super) fn locate(bench: &Workbench) -> Result<Option<Self>> {
        let origin = Origin::chosen(bench)?;
        let dir = origin.place_in_cache(bench)?;
        let Ok(text) = fs::read(dir.join(RELEASE_FILE)) else { return Ok(None) };
        Ok(Some(Self { dir, release: serde_json::from_slice(&text)?, origin }))
    }

    /// Fetches the series' newest release, once. It then stays, whatever the archive does.
    pub(super) fn fetch(bench: &Workbench) -> Result<Self> {
        let (origin, series) = (Origin::chosen(bench)?, bench.series()?);
        made_once(&origin.place_in_cache(bench)?, |dir| {
            let index = origin.index(bench, dir)?;
            let (release, wanted) = Release::newest(&index, &series).map_err(|lacking| {
                anyhow!("{} has no {lacking}; for Linux {series}, {WAY_OUT}", origin.name())
            })?;
            origin.fetch(bench, dir, &wanted, &format!("Debian's Linux {}", release.version))?;
            Ok(fs::write(dir.join(RELEASE_FILE), serde_json::to_vec(&release)?)?)
        })?;
        Self::locate(bench)?.context("the kernel's packages are gone")
    }

    /// The names of the files in `dir` that hold these parts.
    pub(super) fn files(&self, parts: &[Part]) -> Vec<String> {
        let names = parts.iter().flat_map(|&part| self.release.names(part));
        names
            .map(|name| format!("{name}.deb"))
            .filter(|name| self.dir.join(name).exists())
            .collect()
    }

    /// Fetches the package of debugging symbols into `dir`, and returns its file's name.
    pub(super) fn fetch_symbols(&self, bench: &Workbench, dir: &Path) -> Result<String> {
        let index = self.origin.index(bench, dir)?;
        let package = self.release.find(&index, Part::Symbols).map_err(|lacking| {
            anyhow!("{} has no {lacking}; for gdb, {WAY_OUT}", self.origin.name())
        })?;
        let name = format!("{}.deb", package.name);
        self.origin.fetch(bench, dir, &[package], "the kernel's symbols")?;
        Ok(name)
    }
}
