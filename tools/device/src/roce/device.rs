// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A RoCE NIC as its guest sees it.

use super::{
    adapter::Adapter,
    notices::Notice,
    port::{self, ip},
    qps::Qps,
};
use crate::{
    check::{Path, QpAddress},
    error::Refusal,
    memory::Span,
    nic::{Counter, Device, Exchange, Nic, Wait, give_feature},
};
use ferry_abi::{
    admin::{FeatureId, Opcode, UarId},
    event::{AenqEntry, AenqGroup},
    io::Sge,
    roce::{CLOCK_OFFSET, UAR_SIZE, admin::*},
};
use std::time::Duration;

pub(crate) struct Roce {
    pub(super) adapter: Adapter,
    pub(super) qps: Qps,
}

impl Roce {
    pub(crate) fn new(nic: Nic) -> Self {
        Self {
            qps: Qps::new(&nic.config),
            adapter: Adapter::new(nic),
        }
    }

    /// From now on it is on the packet link.
    pub(crate) fn use_wire(&mut self) {
        self.adapter.port.has_wire = true;
    }
}

impl Device for Roce {
    fn nic(&self) -> &Nic {
        &self.adapter.nic
    }

    fn nic_mut(&mut self) -> &mut Nic {
        &mut self.adapter.nic
    }

    fn reset(&mut self) {
        self.adapter.reset();
        self.qps = Qps::new(&self.adapter.nic.config);
    }

    fn execute(&mut self, opcode: Opcode, exchange: &mut Exchange<'_>) -> Result<(), Refusal> {
        let Self { adapter, qps } = self;
        let flags = exchange.flags();
        let Adapter {
            nic,
            port,
            cqs,
            srqs,
            mws,
            queue_pages: pages,
            page_faults,
            notices,
            ..
        } = adapter;
        match opcode {
            Opcode::GetFeature if exchange.feature() == Some(FeatureId::RoceAttr) => {
                give_feature(exchange, port::feature(&nic.config, nic.host.name))
            }
            Opcode::SetFeature if exchange.feature() == Some(FeatureId::AenqConfig) => nic
                .execute(opcode, exchange)
                .map(|()| notices.add(Notice::Port)),
            Opcode::SetMtu => exchange.serve(|c| port.set_mtu(c, &nic.config)),
            Opcode::SetGid => exchange.serve(|c| port.set_gid(c)),
            Opcode::GetPortStats => exchange.serve(|c| nic.counters.get_port_stats(c)),
            Opcode::AttachMcast => exchange.serve(|&AttachMcast { gid, qp_num: qp }| {
                match qps.find(qp)?.transport == QpType::Ud && ip(gid).is_multicast() {
                    true => port.join(gid, qp),
                    false => Err(Refusal::Illegal(
                        "only a UD QP can join, and only a multicast address",
                    )),
                }
            }),
            Opcode::DetachMcast => exchange.serve(|&DetachMcast { gid, qp_num: qp }| {
                qps.find(qp).map(|_| port.leave(Some(gid), qp))
            }),
            Opcode::CreateCq => exchange.serve(|c| cqs.create(c, flags, nic, pages)),
            Opcode::ResizeCq => exchange.serve(|c| cqs.resize(c, flags, nic, pages)),
            Opcode::ModerateCq => exchange.serve(|c| cqs.moderate(c)),
            Opcode::DestroyCq => exchange.serve(|c| cqs.destroy(c, nic, pages, notices)),
            Opcode::CreateQp => exchange.serve(|c| qps.create(c, flags, adapter)),
            Opcode::ModifyQp => {
                exchange.serve(|c: &ModifyQp| qps.find(c.qp_num)?.modify(&c.attr, adapter))
            }
            Opcode::QueryQp => exchange.serve(|c: &QueryQp| Ok(qps.find(c.qp_num)?.query())),
            Opcode::DestroyQp => exchange.serve(|c| qps.destroy(c, adapter)),
            Opcode::CreateSrq => exchange.serve(|c| srqs.create(c, flags, (nic, cqs, pages))),
            Opcode::ModifySrq => exchange.serve(|c| srqs.modify(c, flags, nic, pages)),
            Opcode::QuerySrq => exchange.serve(|c: &QuerySrq| Ok(srqs.find(c.srqn)?.limit)),
            Opcode::DestroySrq => exchange.serve(|c| srqs.destroy(c, (nic, cqs, pages), notices)),
            Opcode::AllocXrcd => exchange.serve(|_: &AllocXrcd| srqs.xrcds.alloc().map(XrcdId)),
            Opcode::DeallocXrcd => exchange.serve(|c: &DeallocXrcd| srqs.xrcds.dealloc(c.xrcd.0)),
            Opcode::AllocMw => exchange.serve(|c| mws.alloc(c, nic)),
            Opcode::DeallocMw => exchange.serve(|c| mws.dealloc(c, nic)),
            Opcode::DeregMr => exchange.serve(|c| nic.deregister(c, |mr, _| mr.windows > 0)),
            Opcode::ModifyMr => {
                exchange.serve(|c| nic.mrs.modify(c, &mut nic.pds, |mr| mr.windows > 0))
            }
            Opcode::MapPages => exchange.serve(|c| nic.mrs.map_pages(c, &nic.host.memory)),
            Opcode::UnmapPages => exchange.serve(|c| nic.mrs.unmap_pages(c)),
            Opcode::ResolveFault => exchange.serve(|c| page_faults.resolve(c)),
            _ => nic.execute(opcode, exchange),
        }
    }

    fn ring(&mut self, offset: usize, value: u32) {
        let is_its = |uar: UarId| usize::from(uar.0) * UAR_SIZE as usize == offset;
        match self.qps.find(QpNumber(value)) {
            Ok(qp) if qp.send.as_ref().is_some_and(|send| is_its(send.uar)) => {
                qp.ring(&mut self.adapter)
            }
            _ => trace!(
                self.adapter.nic.host,
                "ignored doorbell {offset:#x}: its UAR has no QP {value:#x}"
            ),
        }
    }

    fn read_doorbells(&self, offset: usize, data: &mut [u8]) {
        if offset % UAR_SIZE as usize == CLOCK_OFFSET && data.len() == size_of::<u64>() {
            data.copy_from_slice(&self.adapter.nic.host.timestamp().to_le_bytes());
        }
    }

    fn next_poll(&self) -> Option<Duration> {
        let Adapter {
            nic,
            cqs,
            page_faults,
            ..
        } = &self.adapter;
        let held = || {
            cqs.deadline()
                .map(|deadline| deadline.saturating_sub(nic.host.now))
        };
        (!page_faults.wakeups.is_empty())
            .then_some(Duration::ZERO)
            .or_else(held)
    }

    fn announce(&mut self) {
        let Adapter {
            nic,
            port,
            cqs,
            page_faults,
            notices,
            ..
        } = &mut self.adapter;
        cqs.announce(nic);
        while let Some(notice) = nic.has_room_for_event().then(|| notices.take()).flatten() {
            let (group, syndrome, data) = match notice {
                Notice::Port => (AenqGroup::Port, port.is_up.into(), [0; 12]),
                Notice::Object(event, number) => {
                    trace!(nic.host, "event {event:?} of {number:#x}");
                    let data = std::array::from_fn(|word| if word == 0 { number } else { 0 });
                    (AenqGroup::Object, event as u16, data)
                }
                Notice::PageFault(slot) => match page_faults.unanswered(slot) {
                    Some(fault) => (AenqGroup::PageFault, 0, zerocopy::transmute!(fault)),
                    None => continue,
                },
            };
            nic.report(
                group,
                AenqEntry {
                    syndrome,
                    data,
                    ..Default::default()
                },
            );
        }
    }

    fn set_link(&mut self, up: bool) {
        if std::mem::replace(&mut self.adapter.port.is_up, up) != up {
            self.adapter.notices.add(Notice::Port);
            self.adapter
                .nic
                .counters
                .add(Counter::LINK_DOWNED, (!up).into());
        }
    }

    fn has_address(&self, gid: [u8; 16]) -> bool {
        self.adapter.port.has_gid_on_any_vlan(gid)
    }

    fn waits(&self) -> Vec<Wait> {
        self.qps
            .iter()
            .filter_map(|qp| qp.wait(&self.adapter.nic.host.memory))
            .collect()
    }

    fn locate(&mut self, qp: u32, range: Sge) -> Option<(Sge, Vec<Span>)> {
        self.qps
            .find(QpNumber(qp))
            .ok()?
            .locate_range(range, &self.adapter)
    }

    fn path(&mut self, to: QpAddress, from: QpAddress) -> Option<Path> {
        let named = self
            .qps
            .find(QpNumber(to.qp))
            .ok()
            .and_then(|qp| qp.path(&self.adapter));
        let mut others = self.qps.iter().filter_map(|qp| qp.path(&self.adapter));
        named.or_else(|| others.find(|path| path.peer == from))
    }

    fn census(&self) -> Vec<(&'static str, usize)> {
        let Adapter {
            nic,
            port,
            cqs,
            srqs,
            mws,
            queue_pages,
            ..
        } = &self.adapter;
        let own = [
            ("cq", cqs.len()),
            ("qp", self.qps.len()),
            ("srq", srqs.len()),
            ("xrcd", srqs.xrcds.len()),
            ("mw", mws.len()),
            ("group", port.group_count()),
            ("queue_pages", queue_pages.total()),
        ];
        nic.census().into_iter().chain(own).collect()
    }

    fn describe(&self) -> Vec<String> {
        let Adapter {
            nic,
            port,
            cqs,
            srqs,
            mws,
            ..
        } = &self.adapter;
        (nic.uars
            .describe()
            .chain(nic.pds.describe())
            .chain(nic.mrs.describe()))
        .chain(
            nic.eqs
                .describe()
                .chain(port.describe_gids())
                .chain(cqs.describe()),
        )
        .chain(
            self.qps
                .describe()
                .chain(srqs.describe())
                .chain(mws.describe()),
        )
        .chain(port.describe_groups())
        .collect()
    }
}
