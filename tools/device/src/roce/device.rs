// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A RoCE NIC as its guest sees it.

use super::{
    adapter::Adapter,
    notices::Notice,
    port::{self, ip},
    qps::Qps,
};
use crate::{
    check::{ConnectionAttr, QpAddress},
    error::AdminError,
    nic::{AdminCommand, Counter, Device, Nic, QpWait, reply_with_feature},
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

    fn execute(&mut self, opcode: Opcode, admin: &mut AdminCommand<'_>) -> Result<(), AdminError> {
        let Self { adapter, qps } = self;
        let flags = admin.flags();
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
            Opcode::GetFeature if admin.feature() == Some(FeatureId::RoceAttr) => {
                reply_with_feature(admin, port::feature(&nic.config, nic.host.name))
            }
            Opcode::SetFeature if admin.feature() == Some(FeatureId::AenqConfig) => nic
                .execute(opcode, admin)
                .map(|()| notices.add(Notice::Port)),
            Opcode::SetMtu => admin.handle(|c| port.set_mtu(c, &nic.config)),
            Opcode::SetGid => admin.handle(|c| port.set_gid(c)),
            Opcode::GetPortStats => admin.handle(|c| nic.counters.get_port_stats(c)),
            Opcode::AttachMcast => admin.handle(|&AttachMcast { gid, qp_num: qp }| {
                match qps.find(qp)?.transport == QpType::Ud && ip(gid).is_multicast() {
                    true => port.join(gid, qp),
                    false => Err(AdminError::Illegal(
                        "only a UD QP can join, and only a multicast address",
                    )),
                }
            }),
            Opcode::DetachMcast => admin.handle(|&DetachMcast { gid, qp_num: qp }| {
                qps.find(qp).map(|_| port.leave(Some(gid), qp))
            }),
            Opcode::CreateCq => admin.handle(|c| cqs.create(c, flags, nic, pages)),
            Opcode::ResizeCq => admin.handle(|c| cqs.resize(c, flags, nic, pages)),
            Opcode::ModerateCq => admin.handle(|c| cqs.moderate(c)),
            Opcode::DestroyCq => admin.handle(|c| cqs.destroy(c, nic, pages, notices)),
            Opcode::CreateQp => admin.handle(|c| qps.create(c, flags, adapter)),
            Opcode::ModifyQp => {
                admin.handle(|c: &ModifyQp| qps.find(c.qp_num)?.modify(&c.attr, adapter))
            }
            Opcode::QueryQp => admin.handle(|c: &QueryQp| Ok(qps.find(c.qp_num)?.query())),
            Opcode::DestroyQp => admin.handle(|c| qps.destroy(c, adapter)),
            Opcode::CreateSrq => admin.handle(|c| srqs.create(c, flags, (nic, cqs, pages))),
            Opcode::ModifySrq => admin.handle(|c| srqs.modify(c, flags, nic, pages)),
            Opcode::QuerySrq => admin.handle(|c: &QuerySrq| Ok(srqs.find(c.srqn)?.limit)),
            Opcode::DestroySrq => admin.handle(|c| srqs.destroy(c, (nic, cqs, pages), notices)),
            Opcode::AllocXrcd => admin.handle(|_: &AllocXrcd| srqs.xrcds.alloc().map(XrcdId)),
            Opcode::DeallocXrcd => admin.handle(|c: &DeallocXrcd| srqs.xrcds.dealloc(c.xrcd.0)),
            Opcode::AllocMw => admin.handle(|c| mws.alloc(c, nic)),
            Opcode::DeallocMw => admin.handle(|c| mws.dealloc(c, nic)),
            Opcode::DeregMr => admin.handle(|c| nic.dereg_mr(c, |mr, _| mr.bound_mws > 0)),
            Opcode::ModifyMr => {
                admin.handle(|c| nic.mrs.modify(c, &mut nic.pds, |mr| mr.bound_mws > 0))
            }
            Opcode::MapPages => admin.handle(|c| nic.mrs.map_pages(c, &nic.host.memory)),
            Opcode::UnmapPages => admin.handle(|c| nic.mrs.unmap_pages(c)),
            Opcode::ResolveFault => admin.handle(|c| page_faults.resolve(c)),
            _ => nic.execute(opcode, admin),
        }
    }

    fn write_doorbell(&mut self, offset: usize, value: u32) {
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

    fn read_doorbell_bar(&self, offset: usize, data: &mut [u8]) {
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

    fn raise_events(&mut self) {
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
            nic.report_async_event(
                group,
                AenqEntry {
                    syndrome,
                    data,
                    ..Default::default()
                },
            );
        }
    }

    fn set_link(&mut self, state: crate::nic::LinkState) {
        let up = state == crate::nic::LinkState::Up;
        if std::mem::replace(&mut self.adapter.port.is_up, up) != up {
            self.adapter.notices.add(Notice::Port);
            self.adapter
                .nic
                .counters
                .add(Counter::LINK_DOWNED, (!up).into());
        }
    }

    fn has_gid(&self, gid: [u8; 16]) -> bool {
        self.adapter.port.has_gid_on_any_vlan(gid)
    }

    fn waits(&self) -> Vec<QpWait> {
        self.qps
            .iter()
            .filter_map(|qp| qp.wait(&self.adapter.nic.host.memory))
            .collect()
    }

    fn resolve_remote_buffer(&mut self, qp: u32, range: Sge) -> Option<crate::check::RemoteBuffer> {
        self.qps
            .find(QpNumber(qp))
            .ok()?
            .locate_range(range, &self.adapter)
    }

    fn connection_attr(&mut self, to: QpAddress, from: QpAddress) -> Option<ConnectionAttr> {
        let named = self
            .qps
            .find(QpNumber(to.qp_num))
            .ok()
            .and_then(|qp| qp.path(&self.adapter));
        let mut others = self.qps.iter().filter_map(|qp| qp.path(&self.adapter));
        named.or_else(|| others.find(|path| path.remote == from))
    }

    fn object_counts(&self) -> Vec<(&'static str, usize)> {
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
        nic.object_counts().into_iter().chain(own).collect()
    }

    fn describe_objects(&self) -> Vec<String> {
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
