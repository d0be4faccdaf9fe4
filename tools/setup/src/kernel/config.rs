// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A kernel's configuration, and the options that a guest needs in it.

use super::FERRY_DRIVER;
use anyhow::{Context, Result};
use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

/// A module of the kernel, and the Kconfig option that builds it.
pub(crate) struct KernelModule {
    pub(crate) name: &'static str,
    option: &'static str,
}

impl KernelModule {
    const fn new(name: &'static str, option: &'static str) -> Self {
        Self { name, option }
    }
}

/// The modules that a guest needs before it can mount its root file system. Each module may also be
/// built in.
pub(crate) const BOOT_MODULES: [KernelModule; 5] = [
    KernelModule::new("virtio_pci", "VIRTIO_PCI"),
    KernelModule::new("virtio_console", "VIRTIO_CONSOLE"),
    KernelModule::new("virtio_blk", "VIRTIO_BLK"),
    KernelModule::new("erofs", "EROFS_FS"),
    KernelModule::new("overlay", "OVERLAY_FS"),
];

/// The RDMA drivers that a guest can load. `ferry.ko` is built out of tree and has no option in the
/// kernel, so it is listed with `RUST`, which it needs.
const DRIVERS: [KernelModule; 4] = [
    KernelModule::new(FERRY_DRIVER, "RUST"),
    KernelModule::new("efa", "INFINIBAND_EFA"),
    KernelModule::new("rdma_rxe", "RDMA_RXE"),
    KernelModule::new("siw", "RDMA_SIW"),
];

/// The options that QEMU's machine, the guests' init and libibverbs need.
const REQUIRED_OPTIONS: [&str; 20] = [
    "X86_64",
    "MODULES",
    "BLK_DEV_INITRD",
    "ACPI",
    "PCI_MSI",
    "SERIAL_8250_CONSOLE",
    "PRINTK",
    "BINFMT_ELF",
    "BINFMT_SCRIPT",
    "PROC_FS",
    "SYSFS",
    "DEVTMPFS",
    "TMPFS",
    "UNIX98_PTYS",
    "FUTEX",
    "MULTIUSER",
    "UNIX",
    "INET",
    "VIRTIO_NET",
    "INFINIBAND_USER_ACCESS",
];

/// The options that keep a kernel from loading unsigned modules that are built out of tree.
const CONFLICTING_OPTIONS: [&str; 2] = ["MODULE_SIG_FORCE", "TRIM_UNUSED_KSYMS"];

/// The configuration of a built kernel. Options are named without their `CONFIG_` prefix.
pub struct Config {
    /// The value of each option that is not off.
    values: HashMap<String, String>,
}

impl Config {
    fn parse(text: &str) -> Self {
        let values = text
            .lines()
            .filter_map(|line| line.strip_prefix("CONFIG_")?.split_once('='))
            .map(|(option, value)| (option.into(), value.trim_matches('"').into()))
            .collect();
        Self { values }
    }

    /// Returns the file in a kernel's build directory that has its configuration.
    pub(crate) fn file_in(objtree: &Path) -> PathBuf {
        objtree.join("include/config/auto.conf")
    }

    /// Reads an `auto.conf`, or a copy of one.
    pub(crate) fn read(file: &Path) -> Result<Self> {
        let text =
            fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
        Ok(Self::parse(&text))
    }

    /// Reads the configuration of the kernel that was built in `objtree`.
    pub(crate) fn of_objtree(objtree: &Path) -> Result<Self> {
        Self::read(&Self::file_in(objtree))
    }

    /// Returns the value of `option` without quotes, or an empty string if the option is off.
    pub fn value(&self, option: &str) -> &str {
        self.values.get(option).map_or("", String::as_str)
    }

    /// Whether `option` is built in, is a module, or has any other value.
    pub fn is_on(&self, option: &str) -> bool {
        self.values.contains_key(option)
    }

    /// Whether `option` is built as a module.
    pub fn is_module(&self, option: &str) -> bool {
        self.value(option) == "m"
    }

    /// Returns the settings that must change before a guest can boot this kernel and load `driver`.
    pub(crate) fn missing_settings(&self, driver: Option<&str>) -> Vec<String> {
        let mut required = REQUIRED_OPTIONS.to_vec();
        required.extend(BOOT_MODULES.map(|module| module.option));
        if let Some(module) = DRIVERS.iter().find(|module| Some(module.name) == driver) {
            required.push(module.option);
        }

        let mut missing = Vec::new();
        for option in required {
            if !self.is_on(option) {
                missing.push(format!("CONFIG_{option}"));
            }
        }
        for option in CONFLICTING_OPTIONS {
            if self.is_on(option) {
                missing.push(format!("CONFIG_{option}=n"));
            }
        }
        // A built-in efa driver would bind to the NIC before ferry.ko is loaded, so efa must be a
        // module.
        if driver == Some(FERRY_DRIVER) && self.value("INFINIBAND_EFA") == "y" {
            missing.push("CONFIG_INFINIBAND_EFA=m".into());
        }
        missing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the settings that `driver` misses in the kernel of `--kernel fast`, once the lines
    /// `changes` are appended to its configuration.
    fn missing_in_fast_kernel(changes: &str, driver: &str) -> Vec<String> {
        let fragment = include_str!("../../../../.config.fragment");
        // The fragment is made to look like an auto.conf: Kconfig would add X86_64, and leave out
        // the options that are off.
        let mut config = Config::parse(&format!("{fragment}\nCONFIG_X86_64=y\n{changes}"));
        config.values.retain(|_, value| value != "n");
        config.missing_settings(Some(driver))
    }

    #[test]
    fn the_fast_kernel_suits_every_driver() {
        for driver in ["ferry", "efa", "rdma_rxe", "siw"] {
            assert!(missing_in_fast_kernel("", driver).is_empty());
        }
    }

    #[test]
    fn only_the_options_of_the_chosen_driver_are_required() {
        let changes = "CONFIG_RUST=n\nCONFIG_RDMA_SIW=n\nCONFIG_INFINIBAND_EFA=y";
        assert_eq!(
            missing_in_fast_kernel(changes, "ferry"),
            ["CONFIG_RUST", "CONFIG_INFINIBAND_EFA=m"]
        );
        assert_eq!(missing_in_fast_kernel(changes, "siw"), ["CONFIG_RDMA_SIW"]);
        assert!(missing_in_fast_kernel(changes, "efa").is_empty());
    }

    #[test]
    fn the_root_file_system_may_be_a_module() {
        assert!(missing_in_fast_kernel("CONFIG_EROFS_FS=m", "ferry").is_empty());
        assert_eq!(
            missing_in_fast_kernel("CONFIG_EROFS_FS=n", "ferry"),
            ["CONFIG_EROFS_FS"]
        );
    }
}
