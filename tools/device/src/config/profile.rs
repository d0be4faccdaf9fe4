// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The generations of EFA. `Documentation/reference/efa-device.rst` says which figures have a source.

/// A generation's identity, limits and capabilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is named by its PCI device ID")]
pub enum Profile {
    Efa0,
    Efa1,
    Efa2,
    Efa3,
}

impl Profile {
    /// Each, with its name.
    pub const ALL: [(&str, Self); 4] = [
        ("efa0", Self::Efa0),
        ("efa1", Self::Efa1),
        ("efa2", Self::Efa2),
        ("efa3", Self::Efa3),
    ];

    /// The settings by which it differs from the defaults.
    pub fn settings(self) -> impl Iterator<Item = &'static str> {
        const OLDER: &str = "node-guid=off link-gbps=100 max-mr-pages=25165824 page-budget=25165824 \
            wide-descriptors=off max-counter=0";
        let groups: &[&str] = match self {
            Self::Efa0 => &["pci-id=efa0 sub-cqs=2 rdma-read=off rdma-write=off", OLDER],
            Self::Efa1 => &["pci-id=efa1 in-order-128=on", OLDER],
            Self::Efa2 => &[],
            Self::Efa3 => &["pci-id=efa3 link-gbps=400 max-mr=524288"],
        };
        groups.iter().flat_map(|group| group.split(' '))
    }
}
