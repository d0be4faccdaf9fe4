// SPDX-License-Identifier: GPL-2.0

//! The device's identity, limits and capabilities, and the `KEY=VALUE` words that change them.

use ferry_abi::{admin::Format, admin::caps, io, regs};
use std::{fmt::Write, ops::RangeInclusive};

/// What is wrong with a `KEY=VALUE` setting.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SettingError {
    #[error("'{0}' is not of the form KEY=VALUE")]
    Form(String),
    #[error("there is no setting '{0}'; --set help lists them")]
    Key(String),
    #[error("{key} takes {expected}, not '{value}'")]
    Value { key: &'static str, value: String, expected: String },
    #[error("{0} must not exceed {1}")]
    Order(&'static str, &'static str),
}

/// The values that a key takes.
enum Kind {
    Number(RangeInclusive<u32>),
    PowerOfTwo(RangeInclusive<u32>),
    /// Words that stand for consecutive numbers, from the one given.
    Words(u32, &'static [&'static str]),
}

const SWITCH: Kind = Kind::Words(0, &["off", "on"]);

impl Kind {
    fn parse(&self, text: &str) -> Option<u32> {
        match self {
            Self::Number(range) => text.parse().ok().filter(|value| range.contains(value)),
            Self::PowerOfTwo(range) => (text.parse().ok())
                .filter(|value: &u32| range.contains(value) && value.is_power_of_two()),
            Self::Words(first, words) => {
                (*first..).zip(*words).find_map(|(value, &word)| (word == text).then_some(value))
            }
        }
    }

    fn show(&self, value: u32) -> String {
        match self {
            Self::Words(first, words) => words[(value - first) as usize].into(),
            _ => value.to_string(),
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Number(range) => format!("{} to {}", range.start(), range.end()),
            Self::PowerOfTwo(range) => {
                format!("a power of two, {} to {}", range.start(), range.end())
            }
            Self::Words(_, words) => words.join("|"),
        }
    }
}

struct Setting {
    key: &'static str,
    help: &'static str,
    kind: Kind,
    field: fn(&mut Config) -> &mut u32,
}

macro_rules! settings {
    ($($key:literal $field:ident = $default:expr, $kind:expr, $help:literal;)*) => {
        /// The identity, limits and capabilities of every NIC of a network.
        #[derive(Clone, Debug)]
        pub struct Config {
            $(pub(crate) $field: u32,)*
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        const SETTINGS: &[Setting] = &[$(
            Setting { key: $key, help: $help, kind: $kind, field: |config| &mut config.$field },
        )*];
    };
}

use Kind::{Number, PowerOfTwo, Words};

/// 96 GiB in pages of 4 KiB.
const PAGES: u32 = 24 << 20;

settings! {
    "pci-id" generation = 2, Words(0, &["efa0", "efa1", "efa2", "efa3", "efa4"]), "the PCI device ID";
    "admin-format" admin_version = 3, Words(1, &["0.1", "0.2", "0.3"]), "the admin interface's version";
    "dma-width" dma_width = 48, Number(32..=64), "address bits that the device drives";
    "link-gbps" link_gbps = 100, Number(0..=3200), "the speed that the port reports";
    "reorder" reorder = 1, SWITCH, "SRD delivers out of order";
    "rdma-read" rdma_read = 1, SWITCH, "RDMA read";
    "rdma-write" rdma_write = 1, SWITCH, "RDMA write";
    "unsolicited-write" unsolicited = 1, SWITCH, "writes with immediate that take no receive";
    "rnr-retry" rnr_retry = 1, SWITCH, "a QP's RNR retry count can be set";
    "max-qp" max_qp = 256, Number(1..=4096), "queue pairs";
    "max-cq" max_cq = 512, Number(1..=4096), "completion queues";
    "max-pd" max_pd = 256, Number(1..=4096), "protection domains";
    "max-ah" max_ah = 1024, Number(1..=0xffff), "address handles";
    "max-mr" max_mr = 1 << 18, Number(1..=1 << 20), "memory regions";
    "max-uar" max_uar = 256, Number(1..=1024), "open contexts";
    "max-eq" max_eq = 8, Number(0..=63), "completion vectors; 0 leaves CQs without events";
    "max-sq-depth" max_sq_depth = 4096, PowerOfTwo(2..=1 << 14), "requests in a send queue";
    "min-sq-depth" min_sq_depth = 0, Number(0..=1 << 14), "the smallest send queue";
    "max-rq-depth" max_rq_depth = 1 << 15, PowerOfTwo(1..=1 << 15), "buffers in a receive queue";
    "max-cq-depth" max_cq_depth = 1 << 15, PowerOfTwo(1..=1 << 15), "entries in a CQ";
    "sub-cqs" sub_cqs = 2, Number(1..=4), "rings that make up a CQ";
    "max-tx-batch" max_tx_batch = 0, Number(0..=1 << 14), "sends for one doorbell; 0 is any number";
    "max-send-sge" max_send_sge = 2, Number(1..=io::SEND_SGES as u32), "buffers in a send";
    "max-recv-sge" max_recv_sge = 3, Number(1..=16), "buffers in a receive";
    "max-inline" max_inline = 32, Number(0..=io::INLINE_SIZE as u32), "inline bytes in a send";
    "mtu" mtu = 8928, Number(256..=65_000), "bytes in a message";
    "max-rdma-size" max_rdma_size = 1 << 30, Number(1..=1 << 30), "bytes in a read or write";
    "max-mr-pages" max_mr_pages = PAGES, Number(1..=PAGES), "pages in one memory region";
    "page-budget" page_budget = PAGES, Number(1..=PAGES), "pages, of any size, in all regions";
    "peer-timeout-ms" peer_timeout_ms = 1000, Number(1..=3_600_000), "wait for a silent peer";
}

impl Config {
    /// Applies `KEY=VALUE` settings, in order, to the defaults.
    pub fn from_settings<S: AsRef<str>>(settings: &[S]) -> Result<Self, SettingError> {
        let mut config = Self::default();
        for text in settings.iter().map(AsRef::as_ref) {
            let (key, value) =
                (text.split_once('=')).ok_or_else(|| SettingError::Form(text.into()))?;
            let setting = (SETTINGS.iter().find(|setting| setting.key == key))
                .ok_or_else(|| SettingError::Key(key.into()))?;
            *(setting.field)(&mut config) =
                (setting.kind.parse(value)).ok_or_else(|| SettingError::Value {
                    key: setting.key,
                    value: value.into(),
                    expected: setting.kind.describe(),
                })?;
        }
        if config.min_sq_depth > config.max_sq_depth {
            return Err(SettingError::Order("min-sq-depth", "max-sq-depth"));
        }
        Ok(config)
    }

    /// A line for each key: its default, what it means and what it takes.
    pub fn help() -> String {
        let mut text = String::new();
        for setting in SETTINGS {
            let default = setting.kind.show(*(setting.field)(&mut Self::default()));
            let assignment = format!("{}={default}", setting.key);
            let (help, values) = (setting.help, setting.kind.describe());
            let _ = writeln!(text, "{assignment:26}{help} ({values})");
        }
        text
    }

    /// The number of MSI-X vectors: one for the admin queue, and one for each event queue.
    pub fn vectors(&self) -> u32 {
        1 + self.max_eq
    }

    pub(crate) fn device_id(&self) -> u16 {
        regs::DEVICE_IDS[self.generation as usize]
    }

    pub(crate) fn format(&self) -> Format {
        Format::from_version(self.admin_version).unwrap_or(Format::V1)
    }

    pub(crate) fn caps(&self) -> u32 {
        (self.rdma_read * caps::RDMA_READ)
            | (self.rdma_write * caps::RDMA_WRITE)
            | (self.rdma_write * self.unsolicited * caps::UNSOLICITED_WRITES)
            | (self.rnr_retry * caps::RNR_RETRY)
    }

    pub(crate) fn has(&self, cap: u32) -> bool {
        self.caps() & cap != 0
    }
}
