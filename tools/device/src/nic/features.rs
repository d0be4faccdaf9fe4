// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The admin commands `GetFeature` and `SetFeature`, with which a driver learns the device's
//! attributes and limits, and configures the device.

use super::{Nic, command::AdminCommand, eq::MAX_EQ_DEPTH};
use crate::{
    bar::DOORBELL_BAR,
    config::{Config, MAX_EVENT_COUNT, Model},
    error::{AdminError, check_reserved, check_value},
};
use ferry_abi::{
    admin::*,
    io::{TX_DESC_INLINE_MAX_SIZE_128, TxWqe},
};

// The timeouts that the device suggests to drivers are generous, since the host may be too busy to
// run the device for a while.
const REGISTER_READ_TIMEOUT_MS: u16 = 2000;
const WATCHDOG_TIMEOUT_MS: u16 = 3000;

/// Answers a `GetFeature` command with `feature`.
pub(crate) fn reply_with_feature<F: Feature>(
    admin: &mut AdminCommand<'_>,
    feature: F,
) -> Result<(), AdminError> {
    admin.handle(|command: &GetFeature<F>| {
        check_header(&command.0)?;
        Ok(feature)
    })
}

fn check_header(header: &FeatureHeader) -> Result<(), AdminError> {
    check_reserved(header.reserved == 0 && header.reserved2 == 0)
}

fn is_supported(config: &Config, id: FeatureId) -> bool {
    match id {
        FeatureId::EventQueueAttr => config.max_eq > 0,
        FeatureId::QueueAttr2 => config.wide_wqes || config.max_counter > 0,
        FeatureId::RoceAttr => config.model == Model::Roce,
        _ => true,
    }
}

/// Executes `GetFeature`, for the features that both the EFA and the RoCE device have.
pub(super) fn get(nic: &Nic, admin: &mut AdminCommand<'_>) -> Result<(), AdminError> {
    let config = &nic.config;
    match admin.feature().filter(|&id| is_supported(config, id)) {
        Some(FeatureId::DeviceAttr) => reply_with_feature(admin, device_attr(nic)),
        Some(FeatureId::QueueAttr1) => reply_with_feature(admin, queue_attr_1(config)),
        Some(FeatureId::QueueAttr2) => reply_with_feature(admin, queue_attr_2(config)),
        Some(FeatureId::HwHints) => reply_with_feature(admin, hw_hints(config)),
        Some(FeatureId::NetworkAttr) => {
            let attr = NetworkAttrDesc {
                addr: nic.gid(),
                mtu: config.mtu,
            };
            reply_with_feature(admin, attr)
        }
        Some(FeatureId::AenqConfig) => {
            let attr = AenqDesc {
                supported_groups: config.model.event_groups(),
                enabled_groups: nic.events.enabled_groups(),
            };
            reply_with_feature(admin, attr)
        }
        Some(FeatureId::EventQueueAttr) => {
            let attr = EventQueueAttrDesc {
                max_eq: config.max_eq,
                max_eq_depth: MAX_EQ_DEPTH,
                event_bitmask: CreateEq::COMPLETION_EVENTS,
            };
            reply_with_feature(admin, attr)
        }
        _ => Err(AdminError::Unsupported("reading that feature")),
    }
}

fn hw_hints(config: &Config) -> HwHints {
    let mut hints = HwHints {
        mmio_read_timeout: REGISTER_READ_TIMEOUT_MS,
        driver_watchdog_timeout: WATCHDOG_TIMEOUT_MS,
        ..Default::default()
    };
    if config.hints_admin_timeout() {
        hints.admin_completion_timeout = config.admin_timeout_ms as u16;
    }
    hints
}

fn device_attr(nic: &Nic) -> DeviceAttrDesc {
    let config = &nic.config;
    let mut guid = [0; 8];
    if config.model == Model::Roce || config.node_guid {
        // The GUID is the interface ID, which is the second half of the GID.
        guid.copy_from_slice(&nic.gid()[8..]);
    }
    let features = FeatureId::ALL
        .iter()
        .filter(|&&id| is_supported(config, id));
    DeviceAttrDesc {
        supported_features: features.map(|id| id.bit()).sum(),
        page_size_cap: config.page_size_cap(),
        // The emulated firmware and device each have only one version.
        fw_version: 1,
        admin_api_version: config.admin_version,
        device_version: 1,
        db_bar: DOORBELL_BAR,
        phys_addr_width: config.dma_width as u8,
        virt_addr_width: 64,
        device_caps: config.caps(),
        max_rdma_size: config.max_rdma_size,
        guid,
        max_link_speed_gbps: config.link_gbps as u16,
        reserved: [0; 3],
    }
}

fn queue_attr_1(config: &Config) -> QueueAttrDesc1 {
    let efa = QueueAttrDesc1 {
        max_qp: config.max_qp,
        max_sq_depth: config.max_sq_depth,
        inline_buf_size: config.max_inline,
        max_rq_depth: config.max_rq_depth,
        max_cq: config.max_cq,
        max_cq_depth: config.max_cq_depth,
        sub_cqs_per_cq: config.sub_cqs as u16,
        min_sq_depth: config.min_sq_depth as u16,
        max_wr_send_sges: config.max_send_sge as u16,
        max_wr_recv_sges: config.max_recv_sge as u16,
        max_mr: config.max_mr,
        max_mr_pages: config.max_mr_pages,
        max_pd: config.max_pd,
        max_ah: config.max_ah,
        max_llq_size: config.max_sq_depth * size_of::<TxWqe>() as u32,
        max_wr_rdma_sges: 1,
        max_tx_batch: config.max_tx_batch as u16,
    };
    match config.model {
        Model::Efa => efa,
        // Unlike an EFA, the RoCE device has no CQs that consist of several rings, no AH objects,
        // and no send queues in a BAR.
        Model::Roce => QueueAttrDesc1 {
            sub_cqs_per_cq: 0,
            max_ah: 0,
            max_llq_size: 0,
            max_wr_rdma_sges: efa.max_wr_send_sges,
            ..efa
        },
    }
}

fn queue_attr_2(config: &Config) -> QueueAttrDesc2 {
    let mut attr = QueueAttrDesc2 {
        inline_buf_size_ex: config.max_inline as u16,
        max_event_counters: config.max_event_counters(),
        ..Default::default()
    };
    if config.wide_wqes {
        attr.inline_buf_size_ex = TX_DESC_INLINE_MAX_SIZE_128 as u16;
    }
    if config.has_cap(caps::EVENT_COUNTERS) {
        attr.supported_event_counter_qp_events = CounterEvent::ALL_BITS;
        attr.event_counter_max_val = MAX_EVENT_COUNT;
    }
    attr
}

/// Executes `SetFeature`.
pub(super) fn set(nic: &mut Nic, command: &SetFeature) -> Result<(), AdminError> {
    let header = &command.header;
    check_header(header)?;
    match FeatureId::from_raw(header.feature_id) {
        Some(FeatureId::AenqConfig) => {
            let groups = command.aenq.enabled_groups;
            let unsupported = groups & !nic.config.model.event_groups();
            check_value("the event groups", groups, unsupported == 0)?;
            nic.events.enable(groups, nic.host.now);
            Ok(())
        }
        Some(FeatureId::HostInfo) => set_host_info(nic, header.control_buffer),
        _ => Err(AdminError::Unsupported("writing that feature")),
    }
}

/// Reads the driver's description of itself and of its operating system. The "host" here is the
/// machine that the NIC is plugged into, which is the guest.
fn set_host_info(nic: &mut Nic, buffer: CtrlBuffInfo) -> Result<(), AdminError> {
    let is_complete = buffer.length as usize >= size_of::<HostInfo>();
    check_value("the length of the host info", buffer.length, is_complete)?;
    let info: HostInfo = nic.host.memory.read_value(buffer.address.get())?;
    let padded_name = info.os_dist_str.as_flattened();
    let name = padded_name
        .split(|&byte| byte == 0)
        .next()
        .unwrap_or_default();
    trace!(nic.host, "host runs {}", name.escape_ascii());
    check_driver_version(nic, &info)
}

/// Refuses a RoCE driver that is built for another version of the interface, and tells the user to
/// rebuild the driver. The driver then gives up by itself, when it reads the device's version.
fn check_driver_version(nic: &mut Nic, info: &HostInfo) -> Result<(), AdminError> {
    let version = HostInfo::DRIVER_MAJOR.get(info.driver_ver);
    if nic.config.model != Model::Roce || version == u32::from(ferry_abi::roce::VERSION) {
        return Ok(());
    }
    // Removing the callback from the NIC limits each NIC to one message, however often its guest
    // tries.
    if let Some(report) = nic.host.report_driver_mismatch.take() {
        report(&format!("{}: {}", nic.host.name, AdminError::DriverVersion));
    }
    Err(AdminError::DriverVersion)
}
