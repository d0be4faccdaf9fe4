// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The kernels that Ferry builds. Each is built once, under a key of all that shapes it.

use super::{Config, KernelTree, jobs};
use crate::{
    archive::{Packages, Part},
    entry::{key, lock, made_once},
    sandbox::Sandbox,
    setup::Setup,
    step::{self, Progress},
    toolchain,
};
use anyhow::{Context, Result, ensure};
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

/// Names a source tree to build in place of Debian's.
const SOURCE_VARIABLE: &str = "FERRY_KERNEL_SOURCE";
/// Written last. It holds the source tree's path.
pub(crate) const WHOLE: &str = ".whole";
const BUILD_STEPS: usize = 2100;

#[derive(Clone, Copy)]
pub(crate) struct Kind {
    name: &'static str,
    fragments: &'static [&'static str],
    /// KASAN instruments Rust only in a kernel that clang builds.
    clang: bool,
}

pub(crate) const FAST: Kind = Kind {
    name: "fast",
    fragments: &[".config.fragment"],
    clang: false,
};
pub(crate) const DEBUG: Kind = Kind {
    name: "debug",
    fragments: &[".config.fragment", ".config.debug.fragment"],
    clang: true,
};

/// A source tree, which may not have been unpacked yet.
struct Source {
    path: PathBuf,
    version: String,
}

impl Source {
    fn of_user() -> Result<Option<Self>> {
        let Some(path) = std::env::var_os(SOURCE_VARIABLE) else {
            return Ok(None);
        };
        let path = fs::canonicalize(&path)
            .ok()
            .filter(|path| path.join("Kconfig").is_file());
        let path = path
            .with_context(|| format!("{SOURCE_VARIABLE} does not name a kernel's source tree"))?;
        let version = format!(
            "{} {}",
            path.display(),
            fs::read_to_string(path.join("Makefile"))?
        );
        Ok(Some(Self { path, version }))
    }

    fn of_debian(setup: &Setup, packages: &Packages) -> Result<Self> {
        let version = packages.release.version.clone();
        Ok(Self {
            path: setup
                .cache_path()?
                .join(format!("linux-{}", key([&version]))),
            version,
        })
    }

    fn unpack(setup: &Setup) -> Result<Self> {
        if let Some(source) = Self::of_user()? {
            return Ok(source);
        }
        let packages = Packages::fetch(setup)?;
        let source = Self::of_debian(setup, &packages)?;
        made_once(&source.path, |dir| {
            let sandbox = toolchain::sandbox(setup)?
                .writable(dir, "/linux")
                .read_only(&packages.dir, "/run/debs");
            let unpack = "dpkg-deb --fsys-tarfile \"/run/debs/$0\" | \
                tar -xO --wildcards '*/linux-source-*.tar.xz' | \
                tar -xJ -C /linux --strip-components=1 --no-same-owner";
            let mut shell = sandbox.command("sh")?;
            shell.args(["-c", unpack]).arg(packages.file(Part::Source)?);
            let what = format!("unpacking Linux {}", source.version);
            step::run(
                &what,
                &mut shell,
                &dir.with_extension("log"),
                Progress::Time,
            )
        })?;
        Ok(source)
    }
}

/// The whole source of the kernels that Ferry builds.
pub(crate) fn unpack_source(setup: &Setup) -> Result<PathBuf> {
    Ok(Source::unpack(setup)?.path)
}

/// A kernel's directory in the cache.
struct Tree<'a> {
    setup: &'a Setup,
    kind: Kind,
    name: String,
    path: PathBuf,
    source: PathBuf,
    settings: Vec<String>,
}

impl<'a> Tree<'a> {
    fn locate(setup: &'a Setup, kind: Kind, source: &Source) -> Result<Self> {
        let mut settings = Vec::new();
        for fragment in kind.fragments {
            let text = fs::read_to_string(setup.sources.join(fragment))
                .with_context(|| format!("cannot read {fragment}"))?;
            settings.extend(
                text.lines()
                    .filter(|line| line.starts_with("CONFIG_"))
                    .map(String::from),
            );
        }
        let key = key(settings
            .iter()
            .chain([&source.version, &toolchain::rustc_version(setup)?]));
        let name = format!("kernel-{}-{key}", kind.name);
        let path = setup.cache_path()?.join(&name);
        Ok(Self {
            setup,
            kind,
            name,
            path,
            source: source.path.clone(),
            settings,
        })
    }

    fn inside(&self) -> String {
        format!("/cache/{}", self.name)
    }

    fn sandbox(&self) -> Result<Sandbox> {
        Ok(toolchain::sandbox(self.setup)?.read_only(&self.source, "/linux"))
    }

    fn make_in(&self, dir: &str) -> Result<Command> {
        let mut make = self
            .sandbox()?
            .writable(&self.path, self.inside())
            .command("make")?;
        make.args(["--no-print-directory", "-C", dir, &jobs()]);
        make.args(self.kind.clang.then_some("LLVM=1"));
        Ok(make)
    }

    fn is_built(&self) -> bool {
        self.path.join(WHOLE).exists()
    }

    /// Builds the kernel, or what is left of an interrupted build.
    fn build(&self) -> Result<()> {
        let path = &self.path;
        let kind = self.kind.name;
        let inside = self.inside();
        let log = path.with_extension("log");
        let config = path.join(".config");
        let run = |what: &str, dir, arguments: &[&str], progress| {
            step::run(what, self.make_in(dir)?.args(arguments), &log, progress)
        };
        fs::create_dir_all(path)?;
        // Configuring again would make an interrupted build start over.
        if !path.join("include/generated/compile.h").exists()
            && !path.join("include/generated/bounds.h").exists()
        {
            let what = format!("configuring the {kind} kernel");
            run(
                &what,
                "/linux",
                &[&format!("O={inside}"), "tinyconfig"],
                Progress::Time,
            )?;
            fs::write(
                &config,
                fs::read_to_string(&config)? + &self.settings.join("\n") + "\n",
            )?;
            run(
                "adding Ferry's settings",
                &inside,
                &["olddefconfig"],
                Progress::Time,
            )?;
        }
        check_config(&config, &self.settings)?;
        let what = format!("building the {kind} kernel in {}, once", path.display());
        run(
            &what,
            &inside,
            &["vmlinux", "modules"],
            Progress::Lines(BUILD_STEPS),
        )?;
        Ok(fs::write(
            path.join(WHOLE),
            self.source.as_os_str().as_encoded_bytes(),
        )?)
    }
}

/// The names of the kernels' entries in the cache, and of their source's.
pub(crate) fn entries(setup: &Setup, packages: &Packages) -> Result<Vec<String>> {
    let source = Source::of_user()?.map_or_else(|| Source::of_debian(setup, packages), Ok)?;
    let mut names = Vec::from_iter(
        source
            .path
            .file_name()
            .map(|it| it.to_string_lossy().into()),
    );
    for kind in [FAST, DEBUG] {
        names.push(Tree::locate(setup, kind, &source)?.name);
    }
    Ok(names)
}

pub(crate) fn prepare(setup: &Setup, kind: Kind) -> Result<KernelTree<'_>> {
    let tree = Tree::locate(setup, kind, &Source::unpack(setup)?)?;
    let path = tree.path.clone();
    let _alone = (!tree.is_built()).then(|| lock(&path)).transpose()?;
    if !tree.is_built() {
        tree.build()?;
    }
    Ok(KernelTree {
        setup,
        name: kind.name.into(),
        release: super::user::release(&path)?,
        config: Config::of_tree(&path)?,
        image: path.join("vmlinux"),
        sandbox: tree.sandbox()?.read_only(&path, tree.inside()),
        tree_inside: tree.inside().into(),
        tree: path,
        identity: tree.name,
        source: tree.source,
        debian: None,
    })
}

/// Kconfig drops a setting whose dependencies are not met, and says nothing.
fn check_config(config: &Path, settings: &[String]) -> Result<()> {
    let text = fs::read_to_string(config)?;
    let wanted = settings.iter().filter(|setting| !setting.ends_with("=n"));
    let lost: Vec<&str> = wanted
        .map(String::as_str)
        .filter(|&setting| !text.lines().any(|line| line == setting))
        .collect();
    ensure!(
        lost.is_empty(),
        "this kernel does not take {}; see {}",
        lost.join(", "),
        config.display()
    );
    Ok(())
}
