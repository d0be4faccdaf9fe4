// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Configures and builds a kernel from source, in the toolchain.
//!
//! Every kernel that Ferry builds is `tinyconfig` plus a list of settings. This module builds the
//! kernels of `--kernel fast` and `--kernel debug`, and those of `ferry test-kernel`, which only
//! tests boot.
//!
//! The *toolchain* is the Debian root file system that has Ferry's compilers, and a *sandbox* runs
//! a command on the host with such a directory as its `/`.

use super::{LINUX_MOUNT, build_dir, jobs_option};
use crate::{
    sandbox::Sandbox,
    setup::Setup,
    subprocess::{Progress, run_step},
};
use anyhow::{Context, Result, ensure};
use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

/// The file in a build directory that lists the settings with which it was last configured.
const SETTINGS_RECORD: &str = "configured";

/// The compiler that builds a kernel, and the architecture that it builds for.
#[derive(Clone, Copy)]
pub(crate) enum Compiler {
    Gcc,
    Clang,
    ClangForArm64,
}

impl Compiler {
    fn make_variables(self) -> &'static [&'static str] {
        match self {
            Self::Gcc => &[],
            Self::Clang => &["LLVM=1"],
            Self::ClangForArm64 => &["LLVM=1", "ARCH=arm64"],
        }
    }

    /// Returns make's goals for a kernel image that QEMU can boot, and for all modules.
    pub(crate) fn default_goals(self) -> [&'static str; 2] {
        match self {
            Self::Gcc | Self::Clang => ["vmlinux", "modules"],
            Self::ClangForArm64 => ["Image", "modules"],
        }
    }
}

/// Returns the `CONFIG_NAME=value` lines of configuration fragments, given by their paths in
/// Ferry's sources.
pub(crate) fn read_fragments(setup: &Setup, fragments: &[&str]) -> Result<Vec<String>> {
    let mut settings = Vec::new();
    for fragment in fragments {
        let text = fs::read_to_string(setup.sources.join(fragment))
            .with_context(|| format!("cannot read {fragment}"))?;
        let lines = text.lines().filter(|line| line.starts_with("CONFIG_"));
        settings.extend(lines.map(String::from));
    }
    Ok(settings)
}

/// One kernel to be built. The caller must hold `cache_entry::lock` on `objtree` for the whole
/// build.
pub(crate) struct KernelBuild<'a> {
    /// The kernel's name in messages.
    pub(crate) name: &'a str,
    pub(crate) compiler: Compiler,
    /// The `CONFIG_NAME=value` lines to add to `tinyconfig`. A later one overrides an earlier one.
    pub(crate) settings: &'a [String],
    /// The kernel's source, on the host.
    pub(crate) srctree: &'a Path,
    /// Kbuild's output directory, on the host.
    pub(crate) objtree: &'a Path,
    /// A sandbox of the toolchain in which `objtree` is writable at `objtree_mount`.
    pub(crate) sandbox: Sandbox,
    pub(crate) objtree_mount: PathBuf,
}

impl KernelBuild<'_> {
    /// Returns a command that runs make for this kernel. The caller adds the goals.
    pub(crate) fn make(&self) -> Result<Command> {
        let sandbox = self.sandbox.clone().read_only(self.srctree, LINUX_MOUNT);
        let mut make = sandbox.command("make")?;
        make.args(["--no-print-directory", &jobs_option(), "-C", LINUX_MOUNT]);
        make.arg(format!("O={}", self.objtree_mount.display()));
        make.args(self.compiler.make_variables());
        Ok(make)
    }

    /// Returns the file that takes the output of the build's steps.
    pub(super) fn log(&self) -> PathBuf {
        self.objtree.with_extension("log")
    }

    /// Writes the kernel's `.config`, and fails if Kconfig does not accept all of the settings.
    ///
    /// A directory that has these settings already is left alone, because configuring it again
    /// would make an interrupted build start over.
    pub(crate) fn configure(&self) -> Result<()> {
        let settings = self.settings.join("\n") + "\n";
        let record = self.objtree.join(SETTINGS_RECORD);
        if fs::read_to_string(&record).is_ok_and(|recorded| recorded == settings) {
            return Ok(());
        }
        let _ = fs::remove_file(&record);
        fs::create_dir_all(self.objtree)?;

        let description = format!("configuring the {} kernel", self.name);
        self.run_kconfig(&description, "tinyconfig")?;
        let config_file = self.objtree.join(".config");
        let tinyconfig = fs::read_to_string(&config_file)?;
        fs::write(&config_file, tinyconfig + &settings)?;
        self.run_kconfig("adding Ferry's settings", "olddefconfig")?;

        let dropped = dropped_settings(self.settings, &fs::read_to_string(&config_file)?);
        ensure!(
            dropped.is_empty(),
            "this kernel does not take {}; see {}",
            dropped.join(", "),
            config_file.display()
        );
        Ok(fs::write(record, settings)?)
    }

    fn run_kconfig(&self, description: &str, goal: &str) -> Result<()> {
        let mut make = self.make()?;
        run_step(description, make.arg(goal), &self.log(), Progress::Time)
    }

    /// Records that the build has finished, and where its source is.
    pub(crate) fn mark_complete(&self) -> Result<()> {
        build_dir::mark_complete(self.objtree, self.srctree)
    }
}

/// Returns those of `settings` that turn something on, but are missing from `config`, the text of a
/// `.config`. Kconfig silently drops a setting whose dependencies are not met.
fn dropped_settings(settings: &[String], config: &str) -> Vec<String> {
    // Collecting into a map leaves the last value of each name.
    let values: BTreeMap<&str, &str> = settings
        .iter()
        .filter_map(|setting| setting.split_once('='))
        .collect();
    let mut dropped = Vec::new();
    for (name, value) in values {
        let setting = format!("{name}={value}");
        if value != "n" && !config.lines().any(|line| line == setting) {
            dropped.push(setting);
        }
    }
    dropped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_that_kconfig_drops_or_changes_is_reported() {
        let settings = ["CONFIG_A=y", "CONFIG_B=y", "CONFIG_C=y", "CONFIG_D=n"].map(String::from);
        let dropped = dropped_settings(&settings, "CONFIG_A=y\nCONFIG_B=m\n");
        assert_eq!(dropped, ["CONFIG_B=y", "CONFIG_C=y"]);
    }

    #[test]
    fn a_later_setting_overrides_an_earlier_one() {
        let settings = ["CONFIG_A=y", "CONFIG_A=m"].map(String::from);
        assert!(dropped_settings(&settings, "CONFIG_A=m\n").is_empty());
        assert_eq!(dropped_settings(&settings, "CONFIG_A=y\n"), ["CONFIG_A=m"]);
    }
}
