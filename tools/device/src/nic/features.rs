// SPDX-License-Identifier: GPL-2.0

//! What the device says about itself.

use super::{Nic, admin::Exchange, events::MAX_EQ_DEPTH};
use crate::{
    config::Model,
    error::{Refusal, check, check_reserved},
    pci::DOORBELL_BAR,
    world::World,
};
use ferry_abi::{admin::*, io::SendDescriptor};
use zerocopy::FromBytes;

/// In milliseconds, and generous: the host may be too busy to run the device for a while.
const REGISTER_READ_TIMEOUT: u16 = 2000;
const WATCHDOG_TIMEOUT: u16 = 3000;

fn give<F: Feature>(
    exchange: &mut Exchange<'_>,
    world: &mut World,
    feature: F,
) -> Result<(), Refusal> {
    exchange.serve(world, |command: &GetFeature<F>, _| {
        check_reserved(command.0.reserved == 0 && command.0.reserved2 == 0)?;
        Ok(feature)
    })
}

impl Nic {
    fn features(&self) -> impl Iterator<Item = FeatureId> {
        let (has_eqs, model) = (self.config.max_eq > 0, self.config.model);
        FeatureId::ALL.iter().copied().filter(move |id| match id {
            FeatureId::EventQueues => has_eqs,
            FeatureId::Roce => model == Model::Roce,
            _ => true,
        })
    }

    pub(crate) fn get_feature(
        &self,
        exchange: &mut Exchange<'_>,
        world: &mut World,
    ) -> Result<(), Refusal> {
        let config = &self.config;
        let id =
            FeatureHeader::read_from_prefix(exchange.payload()).map_or(0, |(header, _)| header.id);
        match self.features().find(|&feature| feature as u8 == id) {
            Some(FeatureId::Device) => give(exchange, world, self.device_feature()),
            Some(FeatureId::Queues) => give(exchange, world, self.queues_feature()),
            Some(FeatureId::Network) => {
                give(exchange, world, NetworkFeature { gid: self.gid(), mtu: config.mtu })
            }
            Some(FeatureId::Events) => {
                let enabled = self.state.events.enabled();
                give(
                    exchange,
                    world,
                    EventsFeature { supported: config.model.event_groups(), enabled },
                )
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
                give(exchange, world, hints)
            }
            Some(FeatureId::EventQueues) => {
                let queues = EventQueuesFeature {
                    max_eq: config.max_eq,
                    max_eq_depth: MAX_EQ_DEPTH,
                    events: CreateEq::COMPLETION_EVENTS,
                };
                give(exchange, world, queues)
            }
            Some(FeatureId::Roce) => give(exchange, world, self.roce_feature()),
            Some(FeatureId::HostInfo) | None => Err(Refusal::Unsupported("reading that feature")),
        }
    }

    fn device_feature(&self) -> DeviceFeature {
        let has_guid = self.config.model == Model::Roce || self.config.node_guid != 0;
        DeviceFeature {
            features: self.features().map(FeatureId::bit).sum(),
            page_sizes: self.config.page_sizes(),
            firmware_version: 1,
            admin_version: self.config.admin_version,
            device_version: 1,
            doorbell_bar: DOORBELL_BAR,
            physical_address_bits: self.config.dma_width as u8,
            virtual_address_bits: 64,
            caps: self.config.caps(),
            max_rdma_size: self.config.max_rdma_size,
            guid: std::array::from_fn(|byte| if has_guid { self.gid()[8 + byte] } else { 0 }),
            link_gbps: self.config.link_gbps as u16,
            reserved: [0; 3],
        }
    }

    fn queues_feature(&self) -> QueuesFeature {
        let config = &self.config;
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

    pub(crate) fn set_feature(
        &mut self,
        command: &SetFeature,
        world: &mut World,
    ) -> Result<(), Refusal> {
        let header = &command.header;
        check_reserved(header.reserved == 0 && header.reserved2 == 0)?;
        match FeatureId::from_raw(header.id) {
            Some(FeatureId::Events) => {
                let groups = command.events.enabled;
                check("the event groups", groups, groups & !self.config.model.event_groups() == 0)?;
                self.state.events.enable(groups, world.now);
                self.report_link();
                Ok(())
            }
            Some(FeatureId::HostInfo) => {
                let length = header.buffer.length;
                check(
                    "the host's description's length",
                    length,
                    length as usize >= size_of::<HostInfo>(),
                )?;
                let info: HostInfo = self.memory.read_value(header.buffer.address.get())?;
                let name = info.distribution.as_flattened().split(|&byte| byte == 0).next();
                trace!(world, self.index, "host runs {}", name.unwrap_or_default().escape_ascii());
                Ok(())
            }
            _ => Err(Refusal::Unsupported("writing that feature")),
        }
    }
}
