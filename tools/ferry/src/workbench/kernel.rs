// SPDX-License-Identifier: GPL-2.0

//! The guests' kernels. Each is built once, in the cache, under a key of all that shapes it.

use super::{Workbench, key, lock, step};
use crate::cli::Kernel;
use anyhow::{Context, Result, ensure};
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

/// Names a source tree to build in place of Debian's.
const SOURCE_VARIABLE: &str = "FERRY_KERNEL_SOURCE";
/// Written last. It holds the source tree's path.
const WHOLE: &str = ".whole";
const BUILD_STEPS: usize = 2100;

/// A kernel in the cache.
pub(crate) struct KernelTree<'a> {
    pub(super) bench: &'a Workbench,
    pub(super) kind: Kernel,
    /// The directory's name in the cache.
    pub(super) name: String,
    pub(super) source: PathBuf,
    settings: Vec<String>,
}

impl Kernel {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Fast => "fast",
            Self::Debug => "debug",
        }
    }

    fn fragments(self) -> &'static [&'static str] {
        match self {
            Self::Fast => &[".config.fragment"],
            Self::Debug => &[".config.fragment", ".config.debug.fragment"],
        }
    }
}

impl Workbench {
    /// The name and the version of the root's first package whose name `matches`.
    fn package(&self, matches: impl Fn(&str) -> bool) -> Result<(String, String)> {
        let status = fs::read_to_string(self.root.join("var/lib/dpkg/status"))?;
        let mut packages = status.split("\n\n").filter_map(|entry| {
            let field = |name| entry.lines().find_map(|line| line.strip_prefix(name));
            Some((field("Package: ")?.to_owned(), field("Version: ")?.to_owned()))
        });
        packages.find(|(name, _)| matches(name)).context("the Debian root lacks a package")
    }

    /// Where the kernel's source is once it has been unpacked, and its version.
    fn kernel_source(&self) -> Result<(PathBuf, String)> {
        if let Some(path) = std::env::var_os(SOURCE_VARIABLE) {
            let path = fs::canonicalize(&path).ok().filter(|path| path.join("Kconfig").is_file());
            let path = path.with_context(|| {
                format!("{SOURCE_VARIABLE} does not name a kernel's source tree")
            })?;
            let version =
                format!("{} {}", path.display(), fs::read_to_string(path.join("Makefile"))?);
            return Ok((path, version));
        }
        let (_, version) = self.source_package()?;
        Ok((self.cache.join(format!("linux-{}", key([&version]))), version))
    }

    fn source_package(&self) -> Result<(String, String)> {
        self.package(|name| name.starts_with("linux-source-"))
    }

    /// Unpacks Debian's kernel source, unless something is at `path`.
    fn unpack_source(&self, path: &Path) -> Result<()> {
        let _alone = (!path.exists()).then(|| lock(path)).transpose()?;
        if !path.exists() {
            let (package, version) = self.source_package()?;
            let part = path.with_extension("part");
            let _ = fs::remove_dir_all(&part);
            fs::create_dir(&part)?;
            let mut tar = self.enter(&[&"--bind", &part, &"/linux"], "tar");
            tar.args([
                "-xf",
                &format!("/usr/src/{package}.tar.xz"),
                "-C/linux",
                "--strip-components=1",
                "--no-same-owner",
            ]);
            step::run(
                &format!("unpacking Linux {version}"),
                &mut tar,
                &path.with_extension("log"),
                None,
            )?;
            fs::rename(part, path)?;
        }
        Ok(())
    }
}

impl<'a> KernelTree<'a> {
    /// Names the kernel, and builds nothing.
    pub(super) fn locate(bench: &'a Workbench, kind: Kernel) -> Result<Self> {
        let mut settings = Vec::new();
        for fragment in kind.fragments() {
            let text = fs::read_to_string(bench.sources.join(fragment))
                .with_context(|| format!("cannot read {fragment}"))?;
            settings
                .extend(text.lines().filter(|line| line.starts_with("CONFIG_")).map(String::from));
        }
        let (source, version) = bench.kernel_source()?;
        let (_, rustc) = bench.package(|name| name == "rustc")?;
        let name =
            format!("kernel-{}-{}", kind.name(), key(settings.iter().chain([&version, &rustc])));
        Ok(Self { bench, kind, name, source, settings })
    }

    /// Builds the kernel, or what is left of an interrupted build, unless the cache has it.
    pub(crate) fn prepare(bench: &'a Workbench, kind: Kernel) -> Result<Self> {
        let tree = Self::locate(bench, kind)?;
        bench.unpack_source(&tree.source)?;
        let _alone = (!tree.is_built()).then(|| lock(&tree.path())).transpose()?;
        if !tree.is_built() {
            tree.build(&tree.settings)?;
        }
        Ok(tree)
    }

    pub(super) fn is_built(&self) -> bool {
        self.path().join(WHOLE).exists()
    }

    fn build(&self, settings: &[String]) -> Result<()> {
        let (path, kind) = (self.path(), self.kind.name());
        let (log, inside) = (path.with_extension("log"), self.inside());
        fs::create_dir_all(&path)?;
        // Configuring again would make an interrupted build start over.
        let config = path.join(".config");
        if !path.join("include/generated/compile.h").exists()
            && !path.join("include/generated/bounds.h").exists()
        {
            let mut tiny = self.make_in("/linux");
            tiny.arg(format!("O={inside}")).arg("tinyconfig");
            step::run(&format!("configuring the {kind} kernel"), &mut tiny, &log, None)?;
            fs::write(&config, fs::read_to_string(&config)? + &settings.join("\n") + "\n")?;
            step::run("adding Ferry's settings", self.make().arg("olddefconfig"), &log, None)?;
        }
        check_config(&config, settings)?;
        let what = format!(
            "building the {kind} kernel in {}, once (10 minutes on 2 cores)",
            path.display()
        );
        step::run(&what, self.make().args(["vmlinux", "modules"]), &log, Some(BUILD_STEPS))?;
        Ok(fs::write(path.join(WHOLE), self.source.as_os_str().as_encoded_bytes())?)
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.bench.cache.join(&self.name)
    }

    /// The tree's path in the root.
    pub(crate) fn inside(&self) -> String {
        format!("/cache/{}", self.name)
    }

    fn make_in(&self, dir: &str) -> Command {
        let jobs = std::thread::available_parallelism().map_or(1, usize::from);
        let mut make = self.bench.enter(&[&"--ro-bind", &self.source, &"/linux"], "make");
        make.args(["--no-print-directory", "-C", dir, &format!("-j{jobs}")]);
        // KASAN instruments Rust only in a kernel that clang builds.
        make.args((self.kind == Kernel::Debug).then_some("LLVM=1"));
        make
    }

    /// Runs make in the tree.
    pub(super) fn make(&self) -> Command {
        self.make_in(&self.inside())
    }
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
