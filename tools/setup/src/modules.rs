// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Builds the out-of-tree modules that the guests load, and lays them out as `/lib/modules`.
//!
//! A module is built again whenever its source or the kernel changes.
//!
//! A build's *key* is a hash of its inputs.

use crate::{
    cache_entry::{key, key_of_files, rebuild_if_changed},
    kernel::{Builder, FERRY_DRIVER, KernelTree, MODULE_OUTPUT_MOUNT, ModuleFile},
    subprocess::{Progress, capture, run_step},
    toolchain,
};
use anyhow::{Context, Result, ensure};
use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

/// The files and directories from which three things are built: `ferry.ko`, the sample of kernel
/// code that uses the verbs (`samples/kernel`), and the modules that tests load.
pub(crate) const FERRY_SOURCES: &[&str] = &[
    "Kbuild",
    "drivers",
    "include",
    "samples/kernel",
    "scripts/check_abi.rs",
    "tools/tests/kernel",
];
/// About how many lines make prints while it builds [`FERRY_SOURCES`]. Only the progress report
/// uses the number.
const FERRY_BUILD_LINES: usize = 28;
/// The source of `retranslate.ko`, which works around a race in QEMU's emulation of several CPUs.
const RETRANSLATE_SOURCE: &str = "tools/retranslate";
/// As a list of names in a directory, this stands for the directory itself.
const WHOLE_DIRECTORY: &[&str] = &[""];
/// The files that `depmod` reads beside the modules themselves.
const DEPMOD_INPUTS: [&str; 3] = [
    "modules.order",
    "modules.builtin",
    "modules.builtin.modinfo",
];

/// What one call of Kbuild is to build.
struct ModuleBuild<'a> {
    /// The name of the output directory, and of the module in messages.
    name: &'a str,
    /// The source consists of the files and directories `source_names` in `source_dir`.
    source_dir: &'a Path,
    source_names: &'a [&'a str],
    /// A `CONFIG_NAME=value` argument for make.
    setting: Option<&'a str>,
    progress: Progress<'a>,
}

/// The up-to-date output directory of a [`ModuleBuild`].
struct ModuleOutput {
    dir: PathBuf,
    /// The key of the modules' source and of the kernel.
    key: String,
}

/// All out-of-tree modules that the guests of one `ferry run` have.
pub(crate) struct ModuleSet {
    /// The name of the directory in which `tools/setup/src/boot.rs` lays these modules out with
    /// their kernel. It is `boot`, followed by each RDMA driver in the set, as in `boot-ferry-efa`.
    pub(crate) name: String,
    outputs: Vec<ModuleOutput>,
}

impl ModuleSet {
    /// Returns the key of each build in the set.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().map(|output| output.key.as_str())
    }
}

/// Returns the modules that Kbuild has built in `dir`, as paths relative to `dir`.
pub(crate) fn modules_built_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let modules_order = fs::read_to_string(dir.join("modules.order"))?;
    let modules = modules_order
        .lines()
        .map(|object| Path::new(object).with_extension("ko"));
    Ok(modules.collect())
}

/// Returns the files and directories `names` in `dir`, for [`KernelTree::make_modules`].
pub(crate) fn module_files(dir: &Path, names: &[&str]) -> Vec<ModuleFile> {
    let to_file = |name: &&str| ModuleFile {
        host_path: dir.join(name),
        name: name.into(),
    };
    names.iter().map(to_file).collect()
}

/// Copies the modules that Kbuild has built in `build_dir` to the same paths under `destination`.
fn copy_modules(build_dir: &Path, destination: &Path) -> Result<()> {
    fs::create_dir_all(destination)?;
    for module in modules_built_in(build_dir)? {
        let original = build_dir.join(&module);
        let copy = destination.join(&module);
        fs::create_dir_all(copy.parent().unwrap_or(destination))?;
        fs::copy(&original, copy).with_context(|| format!("cannot copy {}", original.display()))?;
    }
    Ok(())
}

impl KernelTree<'_> {
    /// Returns the directory for the output `name` of a build against this kernel.
    pub(crate) fn output_dir(&self, name: &str) -> Result<PathBuf> {
        Ok(self.setup.build_dir()?.join(&self.name).join(name))
    }

    /// Runs Kbuild for `build`, unless its output is up to date.
    fn build(&self, build: &ModuleBuild<'_>) -> Result<ModuleOutput> {
        let source_key = key_of_files(build.source_dir, build.source_names)?;
        let key = key([&source_key, &self.identity]);
        let dir = self.output_dir(build.name)?;
        rebuild_if_changed(&dir, &key, || {
            let files = module_files(build.source_dir, build.source_names);
            let mut make = self.make_modules(&files, &dir)?;
            make.args(build.setting);
            // A guest reads the whole of a module to load it, and debugging information would be
            // most of the file, so the build leaves it out.
            make.args(["CONFIG_DEBUG_INFO=", "modules"]);
            let description = format!(
                "building the module {} for Linux {}",
                build.name, self.release
            );
            let log = dir.with_extension("log");
            run_step(&description, &mut make, &log, build.progress)
        })?;
        Ok(ModuleOutput { dir, key })
    }

    /// Builds Ferry's driver with `setting`, into the output directory `name`.
    fn build_ferry(&self, name: &str, setting: &str) -> Result<ModuleOutput> {
        self.build(&ModuleBuild {
            name,
            source_dir: &self.setup.sources,
            source_names: FERRY_SOURCES,
            setting: Some(setting),
            progress: Progress::Lines(FERRY_BUILD_LINES),
        })
    }

    /// Builds the C module `name`, whose source is the whole of `source_dir`.
    fn build_c_module(
        &self,
        name: &str,
        source_dir: &Path,
        setting: Option<&str>,
    ) -> Result<ModuleOutput> {
        self.build(&ModuleBuild {
            name,
            source_dir,
            source_names: WHOLE_DIRECTORY,
            setting,
            progress: Progress::Time,
        })
    }

    /// Builds a `ferry.ko` that runs its KUnit suites when it is loaded. `tools/tests/src/units.rs`
    /// loads it from the output directory, `ferry-kunit`.
    pub(crate) fn build_kunit_module(&self) -> Result<()> {
        ensure!(
            self.config.is_on("KUNIT"),
            "this kernel has no KUnit; --kernel debug has"
        );
        self.build_ferry("ferry-kunit", "CONFIG_FERRY_KUNIT_TEST=y")?;
        Ok(())
    }

    /// Whether guests that load one of `drivers` get a `ferry.ko` that is built out of tree.
    fn needs_ferry_module(&self, drivers: &[&str]) -> bool {
        // A kernel that is built with the patches of `scripts/patches` has its own `ferry.ko`, or
        // has the driver built in.
        if self.config.is_on("INFINIBAND_FERRY") {
            return false;
        }
        match self.builder {
            // `tools/setup/src/kernel/user.rs` has checked a user's kernel only against the driver
            // that the guests load. With another driver the kernel may lack Rust, and a build of
            // `ferry.ko` would fail.
            Builder::User => drivers.contains(&FERRY_DRIVER),
            Builder::Debian(_) | Builder::Ferry => true,
        }
    }

    /// Builds Ferry's own modules. For Debian's kernel, it also builds those of `drivers` that
    /// Debian leaves out.
    pub(crate) fn build_modules(&self, drivers: &[&str]) -> Result<ModuleSet> {
        // This becomes a directory's name. See `ModuleSet::name`.
        let mut name = String::from("boot");
        let mut outputs = Vec::new();
        if self.needs_ferry_module(drivers) {
            // With this setting, `Kbuild` also builds `samples/kernel` and `tools/tests/kernel`.
            outputs.push(self.build_ferry(FERRY_DRIVER, "CONFIG_FERRY_CLIENTS=m")?);
            name += "-ferry";
        }

        let retranslate_source = self.setup.sources.join(RETRANSLATE_SOURCE);
        outputs.push(self.build_c_module("retranslate", &retranslate_source, None)?);

        if let Some(debian) = self.debian() {
            for module in drivers {
                if let Some(driver) = debian.omitted_driver(module) {
                    let source = debian.source_of(driver);
                    outputs.push(self.build_c_module(module, &source, Some(driver.setting))?);
                    name += &format!("-{module}");
                }
            }
        }
        Ok(ModuleSet { name, outputs })
    }

    /// Fills `lib_modules` as a guest's `/lib/modules`, with `modules` and the kernel's own
    /// modules.
    ///
    /// Debian's own modules are too large to copy. They are only listed in `depmod`'s files, and a
    /// guest mounts them from an image of their own.
    pub(crate) fn install_modules(&self, modules: &ModuleSet, lib_modules: &Path) -> Result<()> {
        let _ = fs::remove_dir_all(lib_modules);
        let release_dir = lib_modules.join(&self.release);
        fs::create_dir_all(release_dir.join("kernel"))?;
        for output in &modules.outputs {
            copy_modules(&output.dir, &release_dir.join("updates"))?;
        }

        let in_tree_modules = match self.debian() {
            Some(debian) => debian.modules_dir(),
            None => self.objtree.clone(),
        };
        for file in DEPMOD_INPUTS {
            fs::copy(in_tree_modules.join(file), release_dir.join(file))?;
        }

        let mount_point = format!("{MODULE_OUTPUT_MOUNT}/lib/modules");
        let mut sandbox = toolchain::sandbox(self.setup)?.writable(lib_modules, &mount_point);
        if self.debian().is_some() {
            let kernel_mount_point = format!("{mount_point}/{}/kernel", self.release);
            sandbox = sandbox.read_only(in_tree_modules.join("kernel"), kernel_mount_point);
            // DKMS in a guest follows this symbolic link, once `--package` has installed the
            // headers.
            let headers = format!("/usr/src/linux-headers-{}", self.release);
            symlink(headers, release_dir.join("build"))?;
        } else {
            copy_modules(&in_tree_modules, &release_dir.join("kernel"))?;
        }

        let mut depmod = sandbox.command("depmod")?;
        depmod.args(["--basedir", MODULE_OUTPUT_MOUNT, &self.release]);
        capture(&mut depmod).context("depmod failed")?;
        Ok(())
    }
}
