// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A kernel's configuration, and what the guests need of it.

use anyhow::{Context, Result};
use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

/// What a guest loads before it has its files, and the setting of each.
pub(crate) const BOOT_MODULES: [(&str, &str); 5] = [
    ("virtio_pci", "VIRTIO_PCI"),
    ("virtio_console", "VIRTIO_CONSOLE"),
    ("virtio_blk", "VIRTIO_BLK"),
    ("erofs", "EROFS_FS"),
    ("overlay", "OVERLAY_FS"),
];

/// The setting that each driver takes.
const DRIVERS: [(&str, &str); 4] = [
    ("ferry", "RUST"),
    ("efa", "INFINIBAND_EFA"),
    ("rdma_rxe", "RDMA_RXE"),
    ("siw", "RDMA_SIW"),
];

/// What QEMU's machine, Ferry's init and libibverbs take.
const NEEDED: &str = "X86_64 MODULES BLK_DEV_INITRD ACPI PCI_MSI SERIAL_8250_CONSOLE PRINTK BINFMT_ELF \
    BINFMT_SCRIPT PROC_FS SYSFS DEVTMPFS TMPFS UNIX98_PTYS FUTEX MULTIUSER UNIX INET VIRTIO_NET \
    INFINIBAND_USER_ACCESS";

/// The settings that are not off, without `CONFIG_`.
pub struct Config(HashMap<String, String>);

impl Config {
    fn parse(text: &str) -> Self {
        let settings = text
            .lines()
            .filter_map(|line| line.strip_prefix("CONFIG_")?.split_once('='));
        Self(
            settings
                .map(|(name, value)| (name.into(), value.trim_matches('"').into()))
                .collect(),
        )
    }

    /// The file of a built tree that has its settings.
    pub(crate) fn file(tree: &Path) -> PathBuf {
        tree.join("include/config/auto.conf")
    }

    pub(crate) fn read(file: &Path) -> Result<Self> {
        let text = fs::read_to_string(file);
        Ok(Self::parse(&text.with_context(|| {
            format!("cannot read {}", file.display())
        })?))
    }

    pub(crate) fn of_tree(tree: &Path) -> Result<Self> {
        Self::read(&Self::file(tree))
    }

    pub fn value(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn is_module(&self, name: &str) -> bool {
        self.value(name) == "m"
    }

    /// The settings to change before a guest can boot this kernel and load `driver`.
    pub(crate) fn lacks(&self, driver: &str) -> Vec<String> {
        let mut needed = Vec::from_iter(NEEDED.split_whitespace());
        needed.extend(BOOT_MODULES.map(|(_, setting)| setting));
        let setting = DRIVERS.iter().find(|(module, _)| *module == driver);
        needed.extend(setting.map(|(_, setting)| setting));
        needed.retain(|name| !self.is_on(name));
        let mut lacking = Vec::from_iter(needed.iter().map(|name| format!("CONFIG_{name}")));
        let ours = driver == "ferry";
        for (setting, in_the_way) in [
            ("MODULE_SIG_FORCE=n", self.is_on("MODULE_SIG_FORCE")),
            ("TRIM_UNUSED_KSYMS=n", self.is_on("TRIM_UNUSED_KSYMS")),
            // Built in, it would take the device first.
            (
                "INFINIBAND_EFA=m",
                ours && self.value("INFINIBAND_EFA") == "y",
            ),
        ] {
            lacking.extend(in_the_way.then(|| format!("CONFIG_{setting}")));
        }
        lacking
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fast(changes: &str) -> Config {
        let fragment = include_str!("../../../../.config.fragment");
        let mut config = Config::parse(&format!("{fragment}\nCONFIG_X86_64=y\n{changes}"));
        config.0.retain(|_, value| value != "n");
        config
    }

    #[test]
    fn the_fast_kernel_lacks_nothing() {
        for driver in ["ferry", "efa", "rdma_rxe", "siw"] {
            assert_eq!(fast("").lacks(driver), [""; 0]);
        }
    }

    #[test]
    fn only_the_chosen_driver_counts() {
        let config = fast("CONFIG_RUST=n\nCONFIG_RDMA_SIW=n\nCONFIG_INFINIBAND_EFA=y");
        assert_eq!(
            config.lacks("ferry"),
            ["CONFIG_RUST", "CONFIG_INFINIBAND_EFA=m"]
        );
        assert_eq!(config.lacks("siw"), ["CONFIG_RDMA_SIW"]);
        assert_eq!(config.lacks("efa"), [""; 0]);
    }

    #[test]
    fn the_root_file_system_may_be_a_module() {
        assert_eq!(fast("CONFIG_EROFS_FS=m").lacks("ferry"), [""; 0]);
        assert_eq!(
            fast("CONFIG_EROFS_FS=n").lacks("ferry"),
            ["CONFIG_EROFS_FS"]
        );
    }
}
