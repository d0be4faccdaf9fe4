// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A device's identity, limits and capabilities. `--set KEY=VALUE` and `--profile` change them.
//!
//! A *network* is the set of NICs that can reach each other.

mod keys;
mod profile;
mod setting;

pub use profile::Profile;
pub use setting::SettingError;

use ferry_abi::{admin::AdminApiVersion, admin::caps, event::AenqGroup, regs, roce};
use std::fmt::Write;

/// The unit in which processes map BARs, and the smallest page size of an MR.
pub(crate) const PAGE_SIZE: u32 = 4096;
/// The highest value of an EFA's event counter, which then wraps to 0.
pub(crate) const MAX_EVENT_COUNT: u64 = (1 << 31) - 1;
/// How long the C `efa` driver waits for an admin command if the device names no timeout.
const DRIVER_DEFAULT_TIMEOUT_MS: u32 = 30_000;
/// The longest admin timeout that fits in the capabilities register.
const MAX_REGISTER_TIMEOUT_MS: u32 = 1500;

/// A kind of NIC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Model {
    /// The AWS Elastic Fabric Adapter.
    #[default]
    Efa,
    /// Ferry's own RoCE device.
    Roce,
}

impl Model {
    /// Returns a bit for each group of asynchronous events that the device supports.
    pub(crate) fn event_groups(self) -> u32 {
        match self {
            Self::Efa => AenqGroup::EFA_GROUPS,
            Self::Roce => roce::event::GROUPS,
        }
    }
}

/// The identity, limits and capabilities that all NICs of a network have. [`Config::new`] makes
/// one.
///
/// Each field but `model` is a setting of `--set`. `tools/device/src/config/keys.rs` has the
/// settings' names and help texts. If a kind of NIC does not have a setting, the field is 0 or
/// false.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The kind of NIC.
    pub model: Model,

    // Identity.
    /// The index of the EFA's PCI device ID in `regs::DEVICE_IDS`.
    pub(crate) generation: u32,
    pub(crate) admin_version: u32,
    pub(crate) dma_width: u32,
    pub(crate) link_gbps: u32,
    pub(crate) node_guid: bool,
    pub(crate) pci_express: bool,

    // Behaviour.
    pub(crate) admin_timeout_ms: u32,
    pub(crate) peer_timeout_ms: u32,
    pub(crate) check_ah_gid: bool,
    pub(crate) write_twice_one_in: u32,
    /// Whether the WRs from one SRD QP to one destination may overtake each other.
    pub(crate) reorder: bool,
    pub(crate) always_fence: bool,

    // Optional features.
    pub(crate) rdma_read: bool,
    pub(crate) rdma_write: bool,
    pub(crate) unsolicited_write: bool,
    pub(crate) rnr_retry: bool,
    /// Whether an EFA promises that each aligned block of 128 bytes of a message becomes visible
    /// from its first byte to its last, and only once. The device then writes in ascending order,
    /// never places a write twice, and does not let the checker split a message.
    pub(crate) in_order_128: bool,
    /// Whether an EFA supports send WQEs of 128 bytes: `--set wide-descriptors`.
    pub(crate) wide_wqes: bool,
    /// Whether an EFA's send WQEs and CQEs can carry all 64 bits of a `wr_id`.
    pub(crate) wide_ids: bool,

    // Limits.
    pub(crate) max_qp: u32,
    pub(crate) max_cq: u32,
    pub(crate) max_pd: u32,
    pub(crate) max_ah: u32,
    pub(crate) max_mr: u32,
    pub(crate) max_counter: u32,
    pub(crate) max_mw: u32,
    pub(crate) max_srq: u32,
    pub(crate) max_xrcd: u32,
    pub(crate) max_uar: u32,
    pub(crate) max_eq: u32,
    pub(crate) max_sq_depth: u32,
    pub(crate) min_sq_depth: u32,
    pub(crate) max_rq_depth: u32,
    pub(crate) max_cq_depth: u32,
    pub(crate) sub_cqs: u32,
    pub(crate) max_tx_batch: u32,
    pub(crate) max_send_sge: u32,
    pub(crate) max_recv_sge: u32,
    pub(crate) max_inline: u32,
    pub(crate) mtu: u32,
    pub(crate) max_rdma_size: u32,
    pub(crate) max_mr_pages: u32,
    pub(crate) page_budget: u32,
}

impl Config {
    /// Starts from the defaults of `model`, and applies the `KEY=VALUE` settings in order.
    pub fn new<S: AsRef<str>>(model: Model, settings: &[S]) -> Result<Self, SettingError> {
        let mut config = Self {
            model,
            ..Self::default()
        };
        // A setting's `domain` is its default and its valid values on this kind of NIC.
        for (setting, domain) in keys::of_model(model) {
            setting.field.set(&mut config, domain.default);
        }
        for assignment in settings {
            config.apply(assignment.as_ref())?;
        }
        if config.min_sq_depth > config.max_sq_depth {
            return Err(SettingError::Order("min-sq-depth", "max-sq-depth"));
        }
        Ok(config)
    }

    /// Applies one `KEY=VALUE` setting.
    fn apply(&mut self, assignment: &str) -> Result<(), SettingError> {
        let Some((key, text)) = assignment.split_once('=') else {
            return Err(SettingError::Form(assignment.into()));
        };
        let mut settings = keys::of_model(self.model);
        let Some((setting, domain)) = settings.find(|(setting, _)| setting.key == key) else {
            return Err(SettingError::Key(key.into()));
        };
        let Some(value) = domain.values.parse(text) else {
            return Err(SettingError::Value {
                key: setting.key,
                value: text.into(),
                expected: domain.values.describe(),
            });
        };
        setting.field.set(self, value);
        Ok(())
    }

    /// Returns the text of `--set help`: a line for each key, with its present value, its meaning
    /// and the values that it takes.
    pub fn help(mut self) -> String {
        let mut text = String::new();
        for (setting, domain) in keys::of_model(self.model) {
            let value = domain.values.format(setting.field.get(&mut self));
            let assignment = format!("{}={value}", setting.key);
            let values = domain.values.describe();
            let _ = writeln!(text, "{assignment:26}{} ({values})", setting.help);
        }
        text
    }

    /// Returns the number of MSI-X vectors: one for the admin queue, and one for each EQ.
    pub fn vectors(&self) -> u32 {
        1 + self.max_eq
    }

    /// Returns whether the device limits how many send WQEs one doorbell may announce.
    pub fn limits_batches(&self) -> bool {
        self.max_tx_batch != 0
    }

    /// Returns whether the device is a PCI Express endpoint. A guest sees the PCI Express link of
    /// such a device only if the device is behind a PCI Express root port.
    pub fn is_express(&self) -> bool {
        self.pci_express
    }

    /// Returns whether the admin timeout is too long for the capabilities register, so that the
    /// device has to report the timeout in the admin feature `HwHints`. The C `efa` driver cannot
    /// be given such a timeout, since it takes the hint's milliseconds for microseconds.
    pub fn hints_admin_timeout(&self) -> bool {
        self.admin_timeout_ms > MAX_REGISTER_TIMEOUT_MS
            && self.admin_timeout_ms != DRIVER_DEFAULT_TIMEOUT_MS
    }

    /// Returns the admin timeout in the units of the capabilities register, where 0 leaves the
    /// timeout to the driver.
    pub(crate) fn admin_timeout_units(&self) -> u32 {
        if self.admin_timeout_ms == DRIVER_DEFAULT_TIMEOUT_MS {
            return 0;
        }
        let timeout_ms = self.admin_timeout_ms.min(MAX_REGISTER_TIMEOUT_MS);
        timeout_ms.div_ceil(regs::CAPS_TIME_UNIT_MS)
    }

    /// Returns a mask in which bit N is set if an MR can have pages of 2^N bytes.
    pub(crate) fn page_size_cap(&self) -> u64 {
        let max_page_size: u64 = match self.model {
            Model::Efa => 2 << 30,  // 2 GiB
            Model::Roce => 1 << 30, // 1 GiB
        };
        // The difference has every bit from that of `PAGE_SIZE` to that of `max_page_size`.
        2 * max_page_size - u64::from(PAGE_SIZE)
    }

    pub(crate) fn pci_vendor_id(&self) -> u16 {
        match self.model {
            Model::Efa => regs::VENDOR_ID,
            Model::Roce => roce::VENDOR_ID,
        }
    }

    pub(crate) fn pci_device_id(&self) -> u16 {
        match self.model {
            Model::Efa => regs::DEVICE_IDS[self.generation as usize],
            Model::Roce => roce::DEVICE_ID,
        }
    }

    /// Returns the layout of the admin queue's entries.
    pub(crate) fn admin_format(&self) -> AdminApiVersion {
        AdminApiVersion::from_register(self.admin_version).unwrap_or(AdminApiVersion::V1)
    }

    /// Returns the capability flags that the device reports.
    pub(crate) fn caps(&self) -> u32 {
        if self.model == Model::Roce {
            return caps::RDMA_READ | caps::RDMA_WRITE | caps::RNR_RETRY;
        }
        let flag = |is_set: bool, cap: u32| if is_set { cap } else { 0 };
        flag(self.rdma_read, caps::RDMA_READ)
            | flag(self.rdma_write, caps::RDMA_WRITE)
            | flag(
                self.rdma_write && self.unsolicited_write,
                caps::UNSOLICITED_WRITE_RECV,
            )
            | flag(self.rnr_retry, caps::RNR_RETRY)
            | flag(self.in_order_128, caps::DATA_POLLING_128)
            | flag(self.max_counter > 0, caps::EVENT_COUNTERS)
            | flag(self.wide_ids, caps::SQ_64_BIT_REQ_ID)
    }

    pub(crate) fn has_cap(&self, cap: u32) -> bool {
        self.caps() & cap != 0
    }

    /// Returns the number of event counters. A driver builds each completion counter from two event
    /// counters: one for successes and one for errors.
    pub(crate) fn max_event_counters(&self) -> u32 {
        2 * self.max_counter
    }
}
