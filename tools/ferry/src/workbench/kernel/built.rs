// SPDX-License-Identifier: GPL-2.0

//! The kernels that Ferry builds. Each is built once, under a key of all that shapes it.

use super::{Config, GuestKernel, jobs};
use crate::workbench::{
    Sandbox, Workbench,
    archive::{Packages, Part},
    key, lock, made_once,
    step::{self, Progress},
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
pub(super) const WHOLE: &str = ".whole";
const BUILD_STEPS: usize = 2100;

#[derive(Clone, Copy)]
pub(super) struct Kind {
    name: &'static str,
    fragments: &'static [&'static str],
    /// KASAN instruments Rust only in a kernel that clang builds.
    clang: bool,
}

pub(super) const FAST: Kind = Kind { name: "fast", fragments: &[".config.fragment"], clang: false };
pub(super) const DEBUG: Kind =
    Kind { name: "debug", fragments: &[".config.fragment", ".config.debug.fragment"], clang: true };

/// A source tree, which may not have been unpacked yet.
struct Source {
    path: PathBuf,
    version: String,
}

impl Source {
    fn of_user() -> Result<Option<Self>> {
        let Some(path) = std::env::var_os(SOURCE_VARIABLE) else { return Ok(None) };
        let path = fs::canonicalize(&path).ok().filter(|path| path.join("Kconfig").is_file());
        let path = path
            .with_context(|| format!("{SOURCE_VARIABLE} does not name a kernel's source tree"))?;
        let version = format!("{} {}", path.display(), fs::read_to_string(path.join("Makefile"))?);
        Ok(Some(Self { path, version }))
    }

    fn of_debian(bench: &Workbench, packages: &Packages) -> Self {
        let version = packages.release.version.clone();
        Self { path: bench.cache.join(format!("linux-{}", key([&version]))), version }
    }

    fn unpack(bench: &Workbench) -> Result<Self> {
        if let Some(source) = Self::of_user()? {
            return Ok(source);
        }
        let packages = Packages::fetch(bench)?;
        let source = Self::of_debian(bench, &packages);
        made_once(&source.path, |dir| {
            let mut sandbox = Sandbox::default();
            sandbox.writable(dir, "/linux").read_only(&packages.dir, "/run/debs");
            let unpack = "dpkg-deb --fsys-tarfile \"/run/debs/$0\" | \
                tar -xO --wildcards '*/linux-source-*.tar.xz' | \
                tar -xJ -C /linux --strip-components=1 --no-same-owner";
            let mut shell = bench.enter(&sandbox.words(), "sh");
            shell.args(["-c", unpack]).args(packages.files(&[Part::Source]));
            let (what, log) =
                (format!("unpacking Linux {}", source.version), dir.with_extension("log"));
            step::run(&what, &mut shell, &log, Progress::Time)
        })?;
        Ok(source)
    }
}

/// The whole source of the kernels that Ferry builds.
pub(in crate::workbench) fn unpack_source(bench: &Workbench) -> Result<PathBuf> {
    Ok(Source::unpack(bench)?.path)
}

/// A kernel's directory in the cache.
struct Tree<'a> {
    bench: &'a Workbench,
    kind: Kind,
    name: String,
    source: PathBuf,
    settings: Vec<String>,
}

impl<'a> Tree<'a> {
    fn locate(bench: &'a Workbench, kind: Kind, source: &Source) -> Result<Self> {
        let mut settings = Vec::new();
        for fragment in kind.fragments {
            let text = fs::read_to_string(bench.sources.join(fragment))
                .with_context(|| format!("cannot read {fragment}"))?;
            settings
                .extend(text.lines().filter(|line| line.starts_with("CONFIG_")).map(String::from));
        }
        let key = key(settings.iter().chain([&source.version, &bench.version_of("rustc")?]));
        let name = format!("kernel-{}-{key}", kind.name);
        Ok(Self { bench, kind, name, source: source.path.clone(), settings })
    }

    fn path(&self) -> PathBuf {
        self.bench.cache.join(&self.name)
    }

    fn inside(&self) -> String {
        format!("/cache/{}", self.name)
    }

    fn sandbox(&self) -> Sandbox {
        Sandbox::default().read_only(&self.source, "/linux").clone()
    }

    fn make_in(&self, dir: &str) -> Command {
        let mut make = self.bench.enter(&self.sandbox().words(), "make");
        make.args(["--no-print-directory", "-C", dir, &jobs()]);
        make.args(self.kind.clang.then_some("LLVM=1"));
        make
    }

    fn is_built(&self) -> bool {
        self.path().join(WHOLE).exists()
    }

    /// Builds the kernel, or what is left of an interrupted build.
    fn build(&self) -> Result<()> {
        let (path, kind, inside) = (self.path(), self.kind.name, self.inside());
        let (log, config) = (path.with_extension("log"), path.join(".config"));
        let run = |what: &str, dir, arguments: &[&str], progress| {
            step::run(what, self.make_in(dir).args(arguments), &log, progress)
        };
        fs::create_dir_all(&path)?;
        // Configuring again would make an interrupted build start over.
        if !path.join("include/generated/compile.h").exists()
            && !path.join("include/generated/bounds.h").exists()
        {
            let what = format!("configuring the {kind} kernel");
            run(&what, "/linux", &[&format!("O={inside}"), "tinyconfig"], Progress::Time)?;
            fs::write(&config, fs::read_to_string(&config)? + &self.settings.join("\n") + "\n")?;
            run("adding Ferry's settings", &inside, &["olddefconfig"], Progress::Time)?;
        }
        check_config(&config, &self.settings)?;
        let what = format!("building the {kind} kernel in {}, once", path.display());
        run(&what, &inside, &["vmlinux", "modules"], Progress::Lines(BUILD_STEPS))?;
        Ok(fs::write(path.join(WHOLE), self.source.as_os_str().as_encoded_bytes())?)
    }
}

pub(super) fn entries(bench: &Workbench, packages: Option<&Packages>) -> Result<Vec<PathBuf>> {
    let source = Source::of_user()?.or(packages.map(|it| Source::of_debian(bench, it)));
    // Until the release is known any kernel may be the one, and kernels are dear.
    let Some(source) = source else {
        return Ok(["kernel-", "linux-"].map(|start| bench.cache.join(start)).into());
    };
    let trees = [FAST, DEBUG].map(|kind| Ok(Tree::locate(bench, kind, &source)?.path()));
    trees.into_iter().chain([Ok(source.path)]).collect()
}

pub(super) fn prepare(bench: &Workbench, kind: Kind) -> Result<GuestKernel<'_>> {
    let tree = Tree::locate(bench, kind, &Source::unpack(bench)?)?;
    let path = tree.path();
    let _alone = (!tree.is_built()).then(|| lock(&path)).transpose()?;
    if !tree.is_built() {
        tree.build()?;
    }
    Ok(GuestKernel {
        bench,
        name: kind.name.into(),
        release: super::user::release(&path)?,
        config: Config::of_tree(&path)?,
        image: path.join("vmlinux"),
        sandbox: tree.sandbox(),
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
