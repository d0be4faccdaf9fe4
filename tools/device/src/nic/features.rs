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
    io::{SendDescriptor, WIDE_INLINE_SIZE},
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
        FeatureId::EventQueues => config.max_eq > 0,
        FeatureId::MoreQueues => config.wide_descriptors != 0 || config.max_counter > 0,
        FeatureId::Roce => config.model == Model::Roce,
        _ => true,
    }
}

pub(super) fn get(nic: &Nic, exchange: &mut Exchange<'_>) -> Result<(), Refusal> {
    let config = &nic.config;
    match exchange.feature().filter(|&id| has(config, id)) {
        Some(FeatureId::Device) => give_feature(exchange, device(config, nic.gid())),
        Some(FeatureId::Queues) => give_feature(exchange, queues(config)),
        Some(FeatureId::MoreQueues) => give_feature(exchange, more_queues(config)),
        Some(FeatureId::Network) => give_feature(
            exchange,
            NetworkFeature {
                gid: nic.gid(),
                mtu: config.mtu,
            },
        ),
        Some(FeatureId::Events) => {
            let (supported, enabled) = (config.model.event_groups(), nic.events.enabled());
            give_feature(exchange, EventsFeature { supported, enabled })
        }
        Some(FeatureId::Hints) => {
            let hints = HintsFeature {
                register_read: REGISTER_READ_TIMEOUT,
                watchdog: WATCHDOG_TIMEOUT,
                admin: if config.hints_admin_timeout() {
                    config.admin_timeout_ms as u16
                } else {
                    0
                },
                ..Default::default()
            };
            give_feature(exchange, hints)
        }
        Some(FeatureId::EventQueues) => {
            let queues = EventQueuesFeature {
                max_eq: config.max_eq,
                max_eq_depth: MAX_EQ_DEPTH,
                events: CreateEq::COMPLETION_EVENTS,
            };
            give_feature(exchange, queues)
        }
        _ => Err(Refusal::Unsupported("reading that feature")),
    }
}

fn device(config: &Config, gid: [u8; 16]) -> DeviceFeature {
    let has_guid = config.model == Model::Roce || config.node_guid != 0;
    let features = FeatureId::ALL.iter().filter(|&&id| has(config, id));
    DeviceFeature {
        features: features.map(|id| id.bit()).sum(),
        page_sizes: config.page_sizes(),
        firmware_version: 1,
        admin_version: config.admin_version,
        device_version: 1,
        doorbell_bar: DOORBELL_BAR,
        physical_address_bits: config.dma_width as u8,
        virtual_address_bits: 64,
        caps: config.caps(),
        max_rdma_size: config.max_rdma_size,
        guid: std::array::from_fn(|byte| if has_guid { gid[8 + byte] } else { 0 }),
        link_gbps: config.link_gbps as u16,
        reserved: [0; 3],
    }
}

fn queues(config: &Config) -> QueuesFeature {
    let common = QueuesFeature {
        max_qp: config.max_qp,
        max_sq_depth: config.max_sq_depth,
        max_inline: config.max_inline,
        max_rq_depth: config.max_rq_depth,
        max_cq: config.max_cq,
        max_cq_depth: config.max_cq_depth,
        sub_cqs: config.sub_cqs as u16,
        min_sq_depth: config.min_sq_depth as u16,
        max_send_sge: config.max_send_sge as u16,
        max_recv_sge: config.max_recv_sge as u16,
        max_mr: config.max_mr,
        max_mr_pages: config.max_mr_pages,
        max_pd: config.max_pd,
        max_ah: config.max_ah,
        max_sq_bytes: config.max_sq_depth * size_of::<SendDescriptor>() as u32,
        max_rdma_sge: 1,
        max_tx_batch: config.max_tx_batch as u16,
    };
    match config.model {
        Model::Efa => common,
        Model::Roce => QueuesFeature {
            sub_cqs: 0,
            max_ah: 0,
            max_sq_bytes: 0,
            max_rdma_sge: common.max_send_sge,
            ..common
        },
    }
}

fn more_queues(config: &Config) -> MoreQueuesFeature {
    let (is_wide, counts) = (config.wide_descriptors != 0, config.has(caps::COUNTERS));
    MoreQueuesFeature {
        max_inline_wide: if is_wide {
            WIDE_INLINE_SIZE as u16
        } else {
            config.max_inline as u16
        },
        reserved: [0; 6],
        counter_events: if counts { CounterEvent::ALL_BITS } else { 0 },
        max_counters: config.max_event_counters(),
        max_count: if counts { MAX_COUNT } else { 0 },
    }
}

pub(super) fn set(nic: &mut Nic, command: &SetFeature) -> Result<(), Refusal> {
    let header = &command.header;
    check_reserved(header.reserved == 0 && header.reserved2 == 0)?;
    match FeatureId::from_raw(header.id) {
        Some(FeatureId::Events) => {
            let groups = command.events.enabled;
            check(
                "the event groups",
                groups,
                groups & !nic.config.model.event_groups() == 0,
            )?;
            nic.events.enable(groups, nic.host.now);
            Ok(())
        }
        Some(FeatureId::HostInfo) => {
            let length = header.buffer.length;
            let is_whole = length as usize >= size_of::<HostInfo>();
            check("the host's description's length", length, is_whole)?;
            let info: HostInfo = nic.host.memory.read_value(header.buffer.address.get())?;
            let name = info
                .distribution
                .as_flattened()
                .split(|&byte| byte == 0)
                .next();
            trace!(
                nic.host,
                "host runs {}",
                name.unwrap_or_default().escape_ascii()
            );
            Ok(())
        }
        _ => Err(Refusal::Unsupported("writing that feature")),
    }
}
