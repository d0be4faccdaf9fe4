// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' modules. Each is built again whenever its source or the kernel changes.

use crate::{
    entry::{key, key_of_files, refresh},
    host_tools::output,
    kernel::{KernelTree, OUTPUT},
    step::{self, Progress},
    toolchain,
};
use anyhow::{Context, Result, ensure};
use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

/// What `ferry.ko` and the test modules beside it are built from.
pub(crate) const SOURCES: [&str; 7] = [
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
const LISTS: [&str; 3] = [
    "modules.order",
    "modules.builtin",
    "modules.builtin.modinfo",
];

/// A directory of modules that is up to date, and the key of what it was made from.
pub(crate) struct Built {
    dir: PathBuf,
    pub(crate) key: String,
}

/// The modules that Kbuild has built in `dir`, relative to it.
pub(crate) fn built_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let order = fs::read_to_string(dir.join("modules.order"))?;
    Ok(order
        .lines()
        .map(|object| Path::new(object).with_extension("ko"))
        .collect())
}

/// The files in `dir` that have these `names`, for [`KernelTree::make_modules`].
pub(crate) fn files_in(dir: &Path, names: &[&str]) -> Vec<(PathBuf, PathBuf)> {
    names
        .iter()
        .map(|name| (dir.join(name), name.into()))
        .collect()
}

fn copy_modules(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for module in built_in(from)? {
        let file = from.join(&module);
        let copy = to.join(&module);
        fs::create_dir_all(copy.parent().unwrap_or(to))?;
        fs::copy(&file, copy).with_context(|| format!("cannot copy {}", file.display()))?;
    }
    Ok(())
}

impl KernelTree<'_> {
    /// Where what is called `name` is built for this kernel.
    pub(crate) fn build_dir(&self, name: &str) -> Result<PathBuf> {
        Ok(self.setup.build_dir()?.join(&self.name).join(name))
    }

    /// Builds the modules that the `files` in `source` make up.
    fn build(
        &self,
        name: &str,
        source: &Path,
        files: &[&str],
        setting: Option<&str>,
        progress: Progress<'_>,
    ) -> Result<Built> {
        let key = key([&key_of_files(source, files)?, &self.identity]);
        let dir = self.build_dir(name)?;
        refresh(&dir, &key, || {
            let mut make = self.make_modules(&files_in(source, files), &dir)?;
            // A guest reads the whole file to load it, and debugging information is most of it.
            make.args(setting).args(["CONFIG_DEBUG_INFO=", "modules"]);
            let what = format!("building the module {name} for Linux {}", self.release);
            step::run(&what, &mut make, &dir.with_extension("log"), progress)
        })?;
        Ok(Built { dir, key })
    }

    fn build_ferry(&self, name: &str, setting: &str) -> Result<Built> {
        self.build(
            name,
            &self.setup.sources,
            &SOURCES,
            Some(setting),
            Progress::Lines(FERRY_STEPS),
        )
    }

    /// Builds a `ferry.ko` that runs its KUnit suites when it is loaded.
    pub(crate) fn kunit_module(&self) -> Result<()> {
        ensure!(
            self.config.is_on("KUNIT"),
            "this kernel has no KUnit; --kernel debug has"
        );
        self.build_ferry("ferry-kunit", "CONFIG_FERRY_KUNIT_TEST=y")
            .map(drop)
    }

    /// Builds Ferry's modules, and those of `drivers` that the kernel lacks. Returns them with a
    /// name for this set of modules.
    pub(crate) fn build_modules(&self, drivers: &[&str]) -> Result<(String, Vec<Built>)> {
        let mut name = String::from("boot");
        let mut parts = Vec::new();
        // A user's tree has been checked only against the driver that was asked for.
        let wants_ferry = drivers.contains(&"ferry") || !self.name.starts_with("tree-");
        // A tree with Ferry's patches brings its own.
        if wants_ferry && !self.config.is_on("INFINIBAND_FERRY") {
            parts.push(self.build_ferry("ferry", "CONFIG_FERRY_CLIENTS=m")?);
            name += "-ferry";
        }
        let source = self.setup.sources.join(RETRANSLATE);
        parts.push(self.build("retranslate", &source, &[""], None, Progress::Time)?);
        for driver in drivers {
            if let Some((source, setting)) = self.debian.as_ref().and_then(|it| it.driver(driver)) {
                parts.push(self.build(driver, &source, &[""], Some(setting), Progress::Time)?);
                name += &format!("-{driver}");
            }
        }
        Ok((name, parts))
    }

    /// Fills `modules` as `/lib/modules`. Debian's own modules are too large to copy, so they are
    /// only listed there.
    pub(crate) fn install_modules(&self, modules: &Path, parts: &[Built]) -> Result<()> {
        let _ = fs::remove_dir_all(modules);
        let dir = modules.join(&self.release);
        fs::create_dir_all(dir.join("kernel"))?;
        for part in parts {
            copy_modules(&part.dir, &dir.join("updates"))?;
        }
        let stock = self
            .debian
            .as_ref()
            .map(|entry| entry.modules().join(&self.release));
        for list in LISTS {
            fs::copy(
                stock.as_ref().unwrap_or(&self.tree).join(list),
                dir.join(list),
            )?;
        }

        let inside = format!("{OUTPUT}/lib/modules");
        let mut sandbox = toolchain::sandbox(self.setup)?.writable(modules, &inside);
        if let Some(stock) = stock {
            let place = format!("{inside}/{}/kernel", self.release);
            sandbox = sandbox.read_only(stock.join("kernel"), place);
            // For DKMS and its like, once `--package` has brought the headers.
            symlink(
                format!("/usr/src/linux-headers-{}", self.release),
                dir.join("build"),
            )?;
        } else {
            copy_modules(&self.tree, &dir.join("kernel"))?;
        }
        let mut depmod = sandbox.command("depmod")?;
        output(depmod.args(["-b", OUTPUT, &self.release]))
            .map(drop)
            .context("depmod failed")
    }
}
