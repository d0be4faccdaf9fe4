// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The generations of EFA that `--profile` selects. `Documentation/reference/efa-device.rst` tells
//! which of their limits and features have a source, and which are assumptions.

/// A generation of EFA, named after its PCI device ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// Device 0xefa0, which has no RDMA read or write.
    Efa0,
    /// Device 0xefa1, which places aligned blocks of 128 bytes in order.
    Efa1,
    /// Device 0xefa2, the default.
    Efa2,
    /// Device 0xefa3, which has a faster link and more MRs.
    Efa3,
}

/// How both `efa0` and `efa1` differ from the defaults. 25165824 pages of 4 KiB are 96 GiB.
const BEFORE_EFA2: &[&str] = &[
    "node-guid=off",
    "link-gbps=100",
    "max-mr-pages=25165824",
    "page-budget=25165824",
    "wide-descriptors=off",
    "max-counter=0",
];

impl Profile {
    /// Every profile, with the name that users type.
    pub const ALL: [(&str, Self); 4] = [
        ("efa0", Self::Efa0),
        ("efa1", Self::Efa1),
        ("efa2", Self::Efa2),
        ("efa3", Self::Efa3),
    ];

    /// Returns the `KEY=VALUE` settings by which the profile differs from the defaults.
    pub fn settings(self) -> impl Iterator<Item = &'static str> {
        let specific: &[&str] = match self {
            Self::Efa0 => &[
                "pci-id=efa0",
                "sub-cqs=2",
                "rdma-read=off",
                "rdma-write=off",
            ],
            Self::Efa1 => &["pci-id=efa1", "in-order-128=on"],
            Self::Efa2 => &[],
            Self::Efa3 => &["pci-id=efa3", "link-gbps=400", "max-mr=524288"],
        };
        let shared = match self {
            Self::Efa0 | Self::Efa1 => BEFORE_EFA2,
            Self::Efa2 | Self::Efa3 => &[],
        };
        specific.iter().chain(shared).copied()
    }
}
