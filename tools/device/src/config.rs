// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The device's identity, limits and capabilities, and the `KEY=VALUE` words that change them.

mod profile;

pub use profile::Profile;

use ferry_abi::{admin::AdminApiVersion, admin::caps, event::AenqGroup, io, regs, roce};
use std::{fmt::Write, ops::RangeInclusive, time::Duration};

/// What is wrong with a `KEY=VALUE` setting.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SettingError {
    #[error("'{0}' is not of the form KEY=VALUE")]
    Form(String),
    #[error("there is no setting '{0}'; --set help lists them")]
    Key(String),
    #[error("{key} takes {expected}, not '{value}'")]
    Value {
        key: &'static str,
        value: String,
        expected: String,
    },
    #[error("{0} must not exceed {1}")]
    Order(&'static str, &'static str),
}

/// Which device a NIC is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Model {
    /// The AWS Elastic Fabric Adapter.
    Efa,
    /// Ferry's own RoCE device.
    Roce,
}

impl Model {
    /// The groups of asynchronous events that the device has.
    pub(crate) fn event_groups(self) -> u32 {
        match self {
            Self::Efa => AenqGroup::EFA_GROUPS,
            Self::Roce => roce::event::GROUPS,
        }
    }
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
            Self::Words(first, words) => (*first..)
                .zip(*words)
                .find_map(|(value, &word)| (word == text).then_some(value)),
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
    /// The default and the values, for each model that has the key.
    models: [Option<(u32, Kind)>; 2],
    field: fn(&mut Config) -> &mut u32,
}

macro_rules! settings {
    ($($key:literal $field:ident, $help:literal: $models:expr;)*) => {
        /// The identity, limits and capabilities of every NIC of a network.
        #[derive(Clone, Debug)]
        pub struct Config {
            /// The kind of device.
            pub model: Model,
            $(pub(crate) $field: u32,)*
        }

        impl Config {
            fn zeroed(model: Model) -> Self {
                Self { model, $($field: 0,)* }
            }
        }

        const SETTINGS: &[Setting] = &[$(
            Setting { key: $key, help: $help, models: $models, field: |config| &mut config.$field },
        )*];
    };
}

/// Gives a key its default and its values: for one model, for both, or for each in turn.
macro_rules! on {
    (efa $default:expr, $kind:expr) => { [Some(($default, $kind)), None] };
    (roce $default:expr, $kind:expr) => { [None, Some(($default, $kind))] };
    (both $default:expr, $kind:expr) => { on!($default, $kind; $default, $kind) };
    ($efa:expr, $efa_kind:expr; $roce:expr, $roce_kind:expr) => {
        [Some(($efa, $efa_kind)), Some(($roce, $roce_kind))]
    };
}

use Kind::{Number, PowerOfTwo, Words};

/// The unit in which BARs are given to processes, and the smallest page of a region.
pub(crate) const PAGE_SIZE: u32 = 4096;
/// After this an event counter is 0 again.
pub(crate) const MAX_COUNT: u64 = (1 << 31) - 1;
/// 96 GiB in pages of 4 KiB.
const PAGES: u32 = 24 << 20;
/// What drivers wait for an admin command if the device names no time.
const DRIVERS_TIMEOUT_MS: u32 = 30_000;
/// The longest time that the register can name.
const REGISTER_TIMEOUT_MS: u32 = 1500;
const SGES: u32 = roce::io::MAX_SGE as u32;
const INLINE: u32 = roce::io::MAX_INLINE_DATA as u32;

settings! {
    "pci-id" generation, "the PCI device ID":
        on!(efa 2, Words(0, &["efa0", "efa1", "efa2", "efa3", "efa4"]));
    "admin-format" admin_version, "the admin interface's version":
        on!(both 3, Words(1, &["0.1", "0.2", "0.3"]));
    "dma-width" dma_width, "address bits that the device drives": on!(both 48, Number(32..=64));
    "link-gbps" link_gbps, "the speed that the port reports": on!(200, Number(0..=3200); 100, Number(0..=3200));
    "node-guid" node_guid, "the device has a node GUID": on!(efa 1, SWITCH);
    "pci-express" express, "a PCI Express function, with function-level reset": on!(efa 1, SWITCH);
    "admin-timeout-ms" admin_timeout_ms, "for an admin command; 0 is 30000, or 1500 under an admin fault":
        on!(both 0, Number(0..=60_000));
    "busy-mr" busy_mr, "refuse to deregister a region that a posted receive uses": on!(efa 1, SWITCH);
    "check-ah-gid" check_ah_gid, "refuse an AH for an address that no device has": on!(efa 1, SWITCH);
    "check-empty-write" check_empty_write, "check the lkey of a write of no bytes": on!(efa 1, SWITCH);
    "check-unsolicited" check_unsolicited, "both ends must agree on unsolicited writes": on!(efa 1, SWITCH);
    "write-twice" write_twice, "one write in so many is placed twice; 0 is none":
        on!(efa 256, Number(0..=1 << 20));
    "reorder" reorder, "SRD delivers out of order": on!(efa 1, SWITCH);
    "rdma-read" rdma_read, "RDMA read": on!(efa 1, SWITCH);
    "rdma-write" rdma_write, "RDMA write": on!(efa 1, SWITCH);
    "unsolicited-write" unsolicited, "writes with immediate that take no receive": on!(efa 1, SWITCH);
    "rnr-retry" rnr_retry, "a QP's RNR retry count can be set": on!(efa 1, SWITCH);
    "in-order-128" in_order, "aligned blocks of 128 bytes are placed in order, and once": on!(efa 0, SWITCH);
    "wide-descriptors" wide_descriptors, "descriptors of 128 bytes, with 80 inline and inline writes":
        on!(efa 1, SWITCH);
    "wide-ids" wide_ids, "request ids of 64 bits": on!(efa 0, SWITCH);
    "always-fence" always_fence, "no request passes an earlier read or atomic, even without a fence":
        on!(roce 1, SWITCH);
    "max-qp" max_qp, "queue pairs": on!(256, Number(1..=4096); 1 << 15, Number(1..=1 << 16));
    "max-cq" max_cq, "completion queues": on!(512, Number(1..=4096); 1 << 15, Number(1..=1 << 16));
    "max-pd" max_pd, "protection domains": on!(256, Number(1..=4096); 1 << 15, Number(1..=1 << 16));
    "max-ah" max_ah, "address handles": on!(efa 1024, Number(1..=0xffff));
    "max-mr" max_mr, "memory regions": on!(1 << 18, Number(1..=1 << 20); 1 << 19, Number(1..=1 << 20));
    "max-counter" max_counter, "completion counters; 0 is none": on!(efa 256, Number(0..=4096));
    "max-mw" max_mw, "memory windows": on!(roce 1 << 16, Number(1..=1 << 20));
    "max-srq" max_srq, "shared receive queues": on!(roce 1 << 14, Number(1..=1 << 16));
    "max-xrcd" max_xrcd, "XRC domains": on!(roce 1024, Number(1..=1 << 16));
    "max-uar" max_uar, "open contexts": on!(256, Number(1..=1024); 1024, Number(1..=1024));
    "max-eq" max_eq, "completion vectors; 0 leaves CQs without events":
        on!(8, Number(0..=63); 8, Number(1..=63));
    "max-sq-depth" max_sq_depth, "requests in a send queue":
        on!(4096, PowerOfTwo(2..=1 << 14); 1 << 15, PowerOfTwo(1..=1 << 15));
    "min-sq-depth" min_sq_depth, "the smallest send queue": on!(efa 0, Number(0..=1 << 14));
    "max-rq-depth" max_rq_depth, "descriptors in a receive queue":
        on!(both 1 << 15, PowerOfTwo(1..=1 << 15));
    "max-cq-depth" max_cq_depth, "entries in a CQ":
        on!(1 << 15, PowerOfTwo(1..=1 << 15); 1 << 18, PowerOfTwo(1..=1 << 20));
    "sub-cqs" sub_cqs, "rings that make up a CQ": on!(efa 1, Number(1..=4));
    "max-tx-batch" max_tx_batch, "sends for one doorbell; 0 is any number": on!(efa 0, Number(0..=1 << 14));
    "max-send-sge" max_send_sge, "buffers in a send":
        on!(2, Number(1..=io::TX_DESC_NUM_BUFS as u32); SGES, Number(2..=SGES));
    "max-recv-sge" max_recv_sge, "buffers in a receive": on!(3, Number(1..=16); SGES, Number(1..=SGES));
    "max-inline" max_inline, "inline bytes in a send":
        on!(32, Number(0..=io::TX_DESC_INLINE_MAX_SIZE as u32); INLINE, Number(0..=INLINE));
    "mtu" mtu, "bytes in a datagram": on!(8928, Number(256..=65_000); 4096, PowerOfTwo(256..=4096));
    "max-rdma-size" max_rdma_size, "bytes in a read or write": on!(efa 1 << 30, Number(1..=1 << 30));
    "max-mr-pages" max_mr_pages, "pages in one memory region":
        on!(2 * PAGES, Number(1..=2 * PAGES); PAGES, Number(1..=PAGES));
    "page-budget" page_budget, "pages, of any size, in all regions":
        on!(2 * PAGES, Number(1..=2 * PAGES); PAGES, Number(1..=PAGES));
    "max-page-size" max_page_size, "bytes in a region's largest page":
        on!(1 << 31, PowerOfTwo(1 << 12..=1 << 31); 1 << 30, PowerOfTwo(1 << 12..=1 << 30));
    "peer-timeout-ms" peer_timeout_ms, "wait for a silent peer": on!(efa 1000, Number(1..=3_600_000));
}

/// The settings that `model` has, each with its default and its values.
fn settings_of(model: Model) -> impl Iterator<Item = (&'static Setting, &'static (u32, Kind))> {
    SETTINGS
        .iter()
        .filter_map(move |setting| Some((setting, setting.models[model as usize].as_ref()?)))
}

impl Config {
    /// Applies `KEY=VALUE` settings, in order, to the defaults of `model`.
    pub fn new<S: AsRef<str>>(model: Model, settings: &[S]) -> Result<Self, SettingError> {
        let mut config = Self::zeroed(model);
        settings_of(model)
            .for_each(|(setting, (default, _))| *(setting.field)(&mut config) = *default);
        for text in settings.iter().map(AsRef::as_ref) {
            let (key, value) =
                (text.split_once('=')).ok_or_else(|| SettingError::Form(text.into()))?;
            let (setting, (_, kind)) = (settings_of(model).find(|(setting, _)| setting.key == key))
                .ok_or_else(|| SettingError::Key(key.into()))?;
            *(setting.field)(&mut config) =
                (kind.parse(value)).ok_or_else(|| SettingError::Value {
                    key: setting.key,
                    value: value.into(),
                    expected: kind.describe(),
                })?;
        }
        if config.min_sq_depth > config.max_sq_depth {
            return Err(SettingError::Order("min-sq-depth", "max-sq-depth"));
        }
        Ok(config)
    }

    /// A line for each key: its value, what it means and what it takes.
    pub fn help(mut self) -> String {
        let mut text = String::new();
        for (
            Setting {
                key, help, field, ..
            },
            (_, kind),
        ) in settings_of(self.model)
        {
            let assignment = format!("{key}={}", kind.show(*field(&mut self)));
            let _ = writeln!(text, "{assignment:26}{help} ({})", kind.describe());
        }
        text
    }

    /// The number of MSI-X vectors: one for the admin queue, and one for each event queue.
    pub fn vectors(&self) -> u32 {
        1 + self.max_eq
    }

    /// Whether one doorbell may announce only so many sends.
    pub fn limits_batches(&self) -> bool {
        self.max_tx_batch != 0
    }

    /// Whether the device is a PCI Express endpoint, which shows its link only behind a port.
    pub fn is_express(&self) -> bool {
        self.express != 0
    }

    /// Whether the admin timeout is one that only a hint can name.
    pub fn hints_admin_timeout(&self) -> bool {
        self.admin_timeout_ms > REGISTER_TIMEOUT_MS && self.admin_timeout_ms != DRIVERS_TIMEOUT_MS
    }

    /// The admin timeout as the register has it, for a device that has been given `admin_faults`.
    pub(crate) fn admin_timeout_units(&self, admin_faults: bool) -> u32 {
        match self.admin_timeout_ms {
            0 if admin_faults => REGISTER_TIMEOUT_MS / regs::CAPS_TIME_UNIT_MS,
            DRIVERS_TIMEOUT_MS => 0,
            set => set
                .min(REGISTER_TIMEOUT_MS)
                .div_ceil(regs::CAPS_TIME_UNIT_MS),
        }
    }

    /// How long an injected `delay` holds a completion, from a driver that was told of `units`.
    ///
    /// One that has started before the fault came waits for 30 s or a little more. What is too late
    /// under a fault must still be too late for that.
    pub(crate) fn admin_delay(&self, delay: Duration, units: u32) -> Duration {
        let late = delay > Duration::from_millis(REGISTER_TIMEOUT_MS.into());
        match (self.admin_timeout_ms, units) {
            (0, 0) if late => delay + Duration::from_secs(35),
            _ => delay,
        }
    }

    /// A bit for each size that a region's pages can have.
    pub(crate) fn page_sizes(&self) -> u64 {
        2 * u64::from(self.max_page_size) - u64::from(PAGE_SIZE)
    }

    /// The vendor and the device.
    pub(crate) fn pci_id(&self) -> (u16, u16) {
        match self.model {
            Model::Efa => (regs::VENDOR_ID, regs::DEVICE_IDS[self.generation as usize]),
            Model::Roce => (roce::VENDOR_ID, roce::DEVICE_ID),
        }
    }

    pub(crate) fn format(&self) -> AdminApiVersion {
        AdminApiVersion::from_register(self.admin_version).unwrap_or(AdminApiVersion::V1)
    }

    pub(crate) fn caps(&self) -> u32 {
        if self.model == Model::Roce {
            return caps::RDMA_READ | caps::RDMA_WRITE | caps::RNR_RETRY;
        }
        (self.rdma_read * caps::RDMA_READ)
            | (self.rdma_write * caps::RDMA_WRITE)
            | (self.rdma_write * self.unsolicited * caps::UNSOLICITED_WRITE_RECV)
            | (self.rnr_retry * caps::RNR_RETRY)
            | (self.in_order * caps::DATA_POLLING_128)
            | (self.max_counter.min(1) * caps::EVENT_COUNTERS)
            | (self.wide_ids * caps::SQ_64_BIT_REQ_ID)
    }

    /// Each completion counter is two of them.
    pub(crate) fn max_event_counters(&self) -> u32 {
        2 * self.max_counter
    }

    pub(crate) fn has(&self, cap: u32) -> bool {
        self.caps() & cap != 0
    }
}
