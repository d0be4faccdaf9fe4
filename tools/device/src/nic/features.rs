// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What the device says about itself.

use super::{Exchange, Nic, eq::MAX_EQ_DEPTH};
use crate::{
    bar::DOORBELL_BAR,
    config::{Config, MAX_COUNT, Model},
    error::{Refusal, check, check_reserved},
};
use ferry_abi::{
    admin::*,
    io::{TX_DESC_INLINE_MAX_SIZE_128, TxWqe},
};

/// In milliseconds, and generous: the host may be too busy to run the device for a while.
const REGISTER_READ_TIMEOUT: u16 = 2000;
const WATCHDOG_TIMEOUT: u16 = 3000;

pub(crate) fn give_feature<F: Feature>(
    exchange: &mut Exchange<'_>,
    feature: F,
) -> Result<(), Refusal> {
    exchange.serve(|command: &GetFeature<F>| {
        check_reserved(command.0.reserved == 0 && command.0.reserved2 == 0)?;
        Ok(feature)
    })
}

fn has(config: &Config, id: FeatureId) -> bool {
    match id {
        FeatureId::EventQueueAttr => config.max_eq > 0,
        FeatureId::QueueAttr2 => config.wide_descriptors != 0 || config.max_counter > 0,
        FeatureId::RoceAttr => config.model == Model::Roce,
        _ => true,
    }
}

pub(super) fn get(nic: &Nic, exchange: &mut Exchange<'_>) -> Result<(), Refusal> {
    let config = &nic.config;
    match exchange.feature().filter(|&id| has(config, id)) {
        Some(FeatureId::DeviceAttr) => give_feature(exchange, device(config, nic.gid())),
        Some(FeatureId::QueueAttr1) => give_feature(exchange, queues(config)),
        Some(FeatureId::QueueAttr2) => give_feature(exchange, more_queues(config)),
        Some(FeatureId::NetworkAttr) => give_feature(
            exchange,
            NetworkAttrDesc {
                addr: nic.gid(),
                mtu: config.mtu,
            },
        ),
        Some(FeatureId::AenqConfig) => {
            let (supported, enabled) = (config.model.event_groups(), nic.events.enabled());
            give_feature(
                exchange,
                AenqDesc {
                    supported_groups: supported,
                    enabled_groups: enabled,
                },
            )
        }
        Some(FeatureId::HwHints) => {
            let hints = HwHints {
                mmio_read_timeout: REGISTER_READ_TIMEOUT,
                driver_watchdog_timeout: WATCHDOG_TIMEOUT,
                admin_completion_timeout: if config.hints_admin_timeout() {
                    config.admin_timeout_ms as u16
                } else {
                    0
                },
                ..Default::default()
            };
            give_feature(exchange, hints)
        }
        Some(FeatureId::EventQueueAttr) => {
            let queues = EventQueueAttrDesc {
                max_eq: config.max_eq,
                max_eq_depth: MAX_EQ_DEPTH,
                event_bitmask: CreateEq::COMPLETION_EVENTS,
            };
            give_feature(exchange, queues)
        }
        _ => Err(Refusal::Unsupported("reading that feature")),
    }
}

fn device(config: &Config, gid: [u8; 16]) -> DeviceAttrDesc {
    let has_guid = config.model == Model::Roce || config.node_guid != 0;
    let features = FeatureId::ALL.iter().filter(|&&id| has(config, id));
    DeviceAttrDesc {
        supported_features: features.map(|id| id.bit()).sum(),
        page_size_cap: config.page_sizes(),
        fw_version: 1,
        admin_api_version: config.admin_version,
        device_version: 1,
        db_bar: DOORBELL_BAR,
        phys_addr_width: config.dma_width as u8,
        virt_addr_width: 64,
        device_caps: config.caps(),
        max_rdma_size: config.max_rdma_size,
        guid: std::array::from_fn(|byte| if has_guid { gid[8 + byte] } else { 0 }),
        max_link_speed_gbps: config.link_gbps as u16,
        reserved: [0; 3],
    }
}

fn queues(config: &Config) -> QueueAttrDesc1 {
    let common = QueueAttrDesc1 {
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
        Model::Efa => common,
        Model::Roce => QueueAttrDesc1 {
            sub_cqs_per_cq: 0,
            max_ah: 0,
            max_llq_size: 0,
            max_wr_rdma_sges: common.max_wr_send_sges,
            ..common
        },
    }
}

fn more_queues(config: &Config) -> QueueAttrDesc2 {
    let (is_wide, counts) = (
        config.wide_descriptors != 0,
        config.has(caps::EVENT_COUNTERS),
    );
    QueueAttrDesc2 {
        inline_buf_size_ex: if is_wide {
            TX_DESC_INLINE_MAX_SIZE_128 as u16
        } else {
            config.max_inline as u16
        },
        reserved: [0; 6],
        supported_event_counter_qp_events: if counts { CounterEvent::ALL_BITS } else { 0 },
        max_event_counters: config.max_event_counters(),
        event_counter_max_val: if counts { MAX_COUNT } else { 0 },
    }
}

pub(super) fn set(nic: &mut Nic, command: &SetFeature) -> Result<(), Refusal> {
    let header = &command.header;
    check_reserved(header.reserved == 0 && header.reserved2 == 0)?;
    match FeatureId::from_raw(header.feature_id) {
        Some(FeatureId::AenqConfig) => {
            let groups = command.aenq.enabled_groups;
            check(
                "the event groups",
                groups,
                groups & !nic.config.model.event_groups() == 0,
            )?;
            nic.events.enable(groups, nic.host.now);
            Ok(())
        }
        Some(FeatureId::HostInfo) => {
            let length = header.control_buffer.length;
            let is_whole = length as usize >= size_of::<HostInfo>();
            check("the host's description's length", length, is_whole)?;
            let info: HostInfo = nic
                .host
                .memory
                .read_value(header.control_buffer.address.get())?;
            let name = info
                .os_dist_str
                .as_flattened()
                .split(|&byte| byte == 0)
                .next();
            trace!(
                nic.host,
                "host runs {}",
                name.unwrap_or_default().escape_ascii()
            );
            check_driver_version(nic, &info)
        }
        _ => Err(Refusal::Unsupported("writing that feature")),
    }
}

/// Refuses a RoCE driver that is built for another version of the interface, and tells the user to
/// rebuild it. The driver then gives up by itself, when it reads the device's version.
fn check_driver_version(nic: &mut Nic, info: &HostInfo) -> Result<(), Refusal> {
    let version = HostInfo::DRIVER_MAJOR.get(info.driver_ver);
    if nic.config.model != Model::Roce || version == u32::from(ferry_abi::roce::VERSION) {
        return Ok(());
    }
    // Taking the callback limits each NIC to one message, however often its guest tries.
    if let Some(report) = nic.host.report_driver_mismatch.take() {
        report(&format!("{}: {}", nic.host.name, Refusal::DriverVersion));
    }
    Err(Refusal::DriverVersion)
}
