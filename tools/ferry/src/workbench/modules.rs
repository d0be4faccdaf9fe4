// SPDX-License-Identifier: GPL-2.0

//! The guests' `/lib/modules`. Each part is built again whenever its source or the kernel changes.

use super::{
    GuestKernel, Sandbox,
    kernel::{OUTPUT, SOURCE},
    key, lock,
    step::{self, Progress},
};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::{
    collections::HashSet,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

const SOURCES: [&str; 7] = [
    "Kbuild",
    "drivers",
    "include",
    "samples/kernel",
    "scripts/check_abi.rs",
    "scripts/extract-examples",
    "tools/tests/kernel",
];
const FERRY_STEPS: usize = 28;
const RETRANSLATE: &str = "tools/retranslate";
/// What `depmod` reads beside the modules.
const LISTS: [&str; 3] = ["modules.order", "modules.builtin", "modules.builtin.modinfo"];

/// A directory that is up to date, and the key of what it was made from.
struct Built {
    dir: PathBuf,
    key: String,
}

/// The guests' `/lib/modules`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Modules {
    pub(super) dir: PathBuf,
    pub(super) release: String,
    /// The directory `kernel` of Debian's own modules, which is too large to copy.
    pub(super) stock: Option<PathBuf>,
}

impl Modules {
    pub(crate) fn mount(&self, sandbox: &mut Sandbox, place: impl AsRef<Path>) {
        sandbox.read_only(&self.dir, &place);
        if let Some(stock) = &self.stock {
            sandbox.read_only(stock, place.as_ref().join(&self.release).join("kernel"));
        }
    }

    /// The files to load for each group of names, in order, and none of them twice.
    pub(crate) fn files(&self, groups: &[Vec<&str>]) -> Result<Vec<Vec<PathBuf>>> {
        let dir = self.dir.join(&self.release);
        let dependencies = fs::read_to_string(dir.join("modules.dep"))?;
        let needs = |name: &&str| {
            let start = format!("/{name}.ko:");
            let line = dependencies.lines().find(|line| line.contains(&start)).unwrap_or_default();
            line.split([':', ' ']).filter(|file| !file.is_empty()).rev()
        };
        let path = |file: &str| match self.stock.as_ref().zip(file.strip_prefix("kernel/")) {
            Some((stock, rest)) => stock.join(rest),
            None => dir.join(file),
        };
        let mut seen = HashSet::new();
        let files = |names: &Vec<&str>| {
            names.iter().flat_map(needs).filter(|&file| seen.insert(file)).map(path).collect()
        };
        Ok(groups.iter().map(files).collect())
    }
}

/// The modules that Kbuild has built in `dir`, relative to it.
pub(super) fn built_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let order = fs::read_to_string(dir.join("modules.order"))?;
    Ok(order.lines().map(|object| Path::new(object).with_extension("ko")).collect())
}

fn copy_modules(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    built_in(from)?.iter().try_for_each(|module| {
        let (from, to) = (from.join(module), to.join(module));
        fs::create_dir_all(to.parent().unwrap_or(&to))?;
        fs::copy(&from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
    })
}

impl GuestKernel<'_> {
    /// Has `build` bring a directory up to date, unless it was made from `parts` and this kernel.
    fn refresh(
        &self,
        name: &str,
        parts: Vec<Vec<u8>>,
        build: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Built> {
        let key = key(parts.into_iter().chain([self.identity.clone().into()]));
        let dir = self.bench.build.join(&self.name).join(name);
        let (stamp, _alone) = (dir.join("key"), lock(&dir)?);
        if fs::read_to_string(&stamp).ok().as_ref() != Some(&key) {
            let _ = fs::remove_file(&stamp);
            fs::create_dir_all(&dir)?;
            build(&dir)?;
            fs::write(stamp, &key)?;
        }
        Ok(Built { dir, key })
    }

    /// Builds the modules in `source`, which depend on the `files` there.
    fn build(
        &self,
        name: &str,
        (source, files): (&Path, &[&str]),
        settings: &[&str],
        progress: Progress<'_>,
    ) -> Result<Built> {
        let mut parts = Vec::new();
        for entry in files.iter().flat_map(|it| WalkDir::new(source.join(it)).sort_by_file_name()) {
            parts.extend(fs::read(entry?.path()).ok());
        }
        self.refresh(name, parts, |dir| {
            let mut make = self.make_modules(Sandbox::default().read_only(source, SOURCE), dir);
            // A guest reads the whole file to load it, and debugging information is most of it.
            make.args(settings).args(["CONFIG_DEBUG_INFO=", "modules"]);
            let what = format!("building the module {name} for Linux {}", self.release);
            step::run(&what, &mut make, &dir.with_extension("log"), progress)
        })
    }

    fn build_ferry(&self, name: &str, setting: &str) -> Result<Built> {
        self.build(name, (&self.bench.sources, &SOURCES), &[setting], Progress::Lines(FERRY_STEPS))
    }

    /// Builds a `ferry.ko` that runs its KUnit suites when it is loaded.
    pub(super) fn kunit_module(&self) -> Result<()> {
        ensure!(self.config.is_on("KUNIT"), "this kernel has no KUnit; --kernel debug has");
        self.build_ferry("ferry-kunit", "CONFIG_FERRY_KUNIT_TEST=y").map(drop)
    }

    /// The kernel's own modules, Ferry's, and `driver` if that is neither.
    pub(crate) fn modules(&self, driver: &str) -> Result<Modules> {
        let mut parts = Vec::new();
        // A user's tree has been checked only against the driver that was asked for.
        let wants_ferry = driver == "ferry" || !self.name.starts_with("tree-");
        // A tree with Ferry's patches brings its own.
        let has_ferry = wants_ferry && !self.config.is_on("INFINIBAND_FERRY");
        if has_ferry {
            parts.push(self.build_ferry("ferry", "CONFIG_FERRY_CLIENTS=m")?);
        }
        let source = self.bench.sources.join(RETRANSLATE);
        parts.push(self.build("retranslate", (&source, &["."]), &[], Progress::Time)?);
        let left_out = self.debian.as_ref().and_then(|entry| entry.driver(driver));
        if let Some((source, setting)) = &left_out {
            parts.push(self.build(driver, (source, &[]), &[setting], Progress::Time)?);
        }

        // Guests may be reading one set, so another driver gets a set of its own.
        let name = match has_ferry && left_out.is_none() {
            true => "lib".into(),
            false => format!("lib-{driver}"),
        };
        let modules = Modules {
            dir: self.bench.build.join(&self.name).join(&name).join("modules"),
            release: self.release.clone(),
            stock: self.debian.as_ref().map(|entry| entry.modules().join("kernel")),
        };
        let keys = parts.iter().map(|part| part.key.clone().into()).collect();
        self.refresh(&name, keys, |_| self.install(&modules, &parts))?;
        Ok(modules)
    }

    fn install(&self, modules: &Modules, parts: &[Built]) -> Result<()> {
        let _ = fs::remove_dir_all(&modules.dir);
        let dir = modules.dir.join(&self.release);
        fs::create_dir_all(dir.join("kernel"))?;
        parts.iter().try_for_each(|part| copy_modules(&part.dir, &dir.join("updates")))?;
        let lists = self.debian.as_ref().map_or(self.tree.clone(), |entry| entry.modules());
        LISTS.iter().try_for_each(|list| fs::copy(lists.join(list), dir.join(list)).map(drop))?;

        let (mut sandbox, inside) = (Sandbox::default(), format!("{OUTPUT}/lib/modules"));
        sandbox.writable(&modules.dir, &inside);
        if let Some(stock) = &modules.stock {
            sandbox.read_only(stock, format!("{inside}/{}/kernel", self.release));
            // For DKMS and its like, once `--package` has brought the headers.
            symlink(format!("/usr/src/linux-headers-{}", self.release), dir.join("build"))?;
        } else {
            copy_modules(&self.tree, &dir.join("kernel"))?;
        }
        let mut depmod = self.bench.enter(&sandbox.words(), "depmod");
        ensure!(depmod.args(["-b", OUTPUT, &self.release]).status()?.success(), "depmod failed");
        Ok(())
    }
}
