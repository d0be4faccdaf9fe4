// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! An EFA as its guest sees it.

use super::{
    adapter::Adapter,
    doorbell::{Doorbell, SharedDoorbells},
    failure::Failure,
    polling::Poller,
    qps::Qps,
};
use crate::{
    bar::Region,
    check::MAX_CHECKED_BYTES,
    error::AdminError,
    nic::{AdminCommand, Device, Nic, QpWait},
    random::Seed,
};
use ferry_abi::{admin::*, io::Sge};
use std::{sync::Arc, time::Duration};
use vm_memory::MmapRegion;

pub(crate) struct Efa {
    pub(super) adapter: Adapter,
    pub(super) qps: Qps,
    pub(super) poller: Poller,
    /// The number of NICs in its network.
    nics: usize,
}

impl Efa {
    pub(crate) fn new(nic: Nic, seed: Seed, nics: usize) -> Self {
        let qps = Qps::new(&nic.config);
        Self {
            adapter: Adapter::new(nic, seed),
            qps,
            poller: Poller::default(),
            nics,
        }
    }
}

impl Device for Efa {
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
        let Self { adapter, qps, .. } = self;
        let Adapter {
            nic,
            ahs,
            cqs,
            descriptors,
            event_counters,
            ..
        } = adapter;
        let counts = nic.config.has_cap(caps::EVENT_COUNTERS);
        match opcode {
            Opcode::CreateAh => admin.handle(|c| ahs.create(c, nic, self.nics)),
            Opcode::DestroyAh => admin.handle(|c: &DestroyAh| {
                adapter.ahs.destroy(c, &mut adapter.nic)?;
                adapter
                    .nic
                    .checker
                    .iter()
                    .for_each(|checker| checker.on_destroy_ah(c.ah.0));
                for qp in qps.iter_mut() {
                    qp.fail_requests(|request| request.ah == c.ah, Failure::AhDestroyed, adapter);
                }
                Ok(())
            }),
            Opcode::CreateCq => admin.handle(|c| cqs.create(c, nic)),
            Opcode::DestroyCq => admin.handle(|c| cqs.destroy(c, nic)),
            Opcode::CreateQp => admin.handle(|c| qps.create(c, adapter)),
            Opcode::ModifyQp => {
                admin.handle(|c: &ModifyQp| qps.get_mut(c.qp_handle.0)?.modify(c, adapter))
            }
            Opcode::QueryQp => admin.handle(|c: &QueryQp| Ok(qps.get_mut(c.qp_handle.0)?.query())),
            Opcode::DestroyQp => admin.handle(|c| qps.destroy(c, adapter)),
            Opcode::CreateEventCounter if counts => admin.handle(|c| event_counters.create(c, nic)),
            Opcode::DestroyEventCounter if counts => {
                admin.handle(|c| event_counters.destroy(c, nic))
            }
            Opcode::ModifyEventCounter if counts => admin.handle(|c| event_counters.modify(c, nic)),
            Opcode::AttachEventCounter if counts => {
                admin.handle(|AttachEventCounter { attachment }| {
                    let qp = qps.get_mut(attachment.qp_handle.0)?;
                    if qp.state > QpState::Init {
                        return Err(AdminError::Illegal(
                            "a counter is attached only in reset or init",
                        ));
                    }
                    event_counters.attach(attachment, qp.uar, &mut qp.counters)
                })
            }
            Opcode::DetachEventCounter if counts => {
                admin.handle(|DetachEventCounter { attachment }| {
                    let qp = qps.get_mut(attachment.qp_handle.0)?;
                    event_counters.detach(attachment, qp.uar, &mut qp.counters)
                })
            }
            Opcode::DeallocUar => admin.handle(|&DeallocUar { uar }| {
                nic.uars
                    .dealloc(uar.0)
                    .map(|()| descriptors.release_uar(uar))
            }),
            Opcode::DeregMr if nic.config.busy_mr => admin.handle(|c: &DeregMr| {
                let mut users = Vec::new();
                let result = nic.dereg_mr(c, |mr, host| {
                    let names_it = qps
                        .iter()
                        .filter(|qp| qp.pd == mr.pd && qp.rq.names(mr.key, &host.memory));
                    users.extend(names_it.map(|qp| qp.qpn));
                    !users.is_empty()
                });
                if let Some(checker) = &nic.checker {
                    for qpn in users {
                        checker.report_mr_in_use_by_receive(qpn.0.into(), c.lkey.0);
                    }
                }
                result
            }),
            _ => nic.execute(opcode, admin),
        }
    }

    fn write_doorbell(&mut self, offset: usize, value: u32) {
        let Self { adapter, qps, .. } = self;
        match Doorbell::at(offset, &adapter.nic.config) {
            Some((uar, Doorbell::Cq(cq))) if adapter.cqs.uar_of(cq).ok() == Some(uar) => {
                return adapter.cqs.ring(cq, value, &mut adapter.nic);
            }
            Some((uar, doorbell @ (Doorbell::Send(index) | Doorbell::Recv(index)))) => {
                if let Some(qp) = qps.get_mut(index).ok().filter(|qp| qp.uar == uar) {
                    return match (&adapter.doorbells, doorbell) {
                        (Some(shared), _) => shared.store(offset as u32, value),
                        (None, Doorbell::Send(_)) => qp.ring_send(value as u16, adapter),
                        (None, _) => qp.ring_recv(value as u16, adapter),
                    };
                }
            }
            _ => {}
        }
        trace!(
            adapter.nic.host,
            "ignored doorbell {offset:#x}: its UAR has no such queue"
        );
    }

    fn write_send_queue_bar(&mut self, offset: usize, data: &[u8]) {
        self.adapter.descriptors.write(offset, data);
    }

    fn share_bar(&mut self, region: Region, memory: Arc<MmapRegion>) {
        match region {
            Region::SendQueues => self.adapter.descriptors.share(memory),
            Region::Doorbells => self.adapter.doorbells = Some(SharedDoorbells::new(memory)),
            _ => {}
        }
    }

    fn poll_doorbells(&mut self, scope: crate::nic::PollScope) {
        let all = scope == crate::nic::PollScope::All;
        let Self {
            adapter,
            qps,
            poller,
            ..
        } = self;
        if adapter.doorbells.is_some() {
            poller.poll(
                all,
                qps.span(),
                (adapter.nic.host.now, adapter.nic.busy_poll_time),
                |range| {
                    let (index, changes) = adapter.doorbells.as_mut()?.poll(range)?;
                    qps.get_mut(index)
                        .into_iter()
                        .for_each(|qp| qp.ring(changes, adapter));
                    Some(index)
                },
            );
        }
    }

    fn next_poll(&self) -> Option<Duration> {
        let Adapter { nic, doorbells, .. } = &self.adapter;
        (doorbells.is_some() && self.qps.len() > 0).then(|| {
            self.poller
                .wait(nic.host.now, nic.busy_poll_time, self.nics)
        })
    }

    fn reseed(&mut self, seed: Seed) {
        self.adapter.reseed(seed);
    }

    fn waits(&self) -> Vec<QpWait> {
        self.qps.iter().filter_map(|qp| qp.wait()).collect()
    }

    fn resolve_remote_buffer(&mut self, qp: u32, range: Sge) -> Option<crate::check::RemoteBuffer> {
        let (pd, mut spans) = (self.qps.find(Qpn(qp as u16)).ok()?.pd, Vec::new());
        self.adapter
            .nic
            .mrs
            .translate(
                pd,
                &range,
                crate::nic::LOCAL_READ,
                0,
                range.length.min(MAX_CHECKED_BYTES),
                &mut spans,
            )
            .ok()?;
        Some(crate::check::RemoteBuffer {
            sge: range,
            dma_ranges: spans,
        })
    }

    fn suspect_cq_overruns(&mut self) {
        self.qps
            .iter()
            .for_each(|qp| qp.suspect_overruns(false, &mut self.adapter));
    }

    fn object_counts(&self) -> Vec<(&'static str, usize)> {
        let Adapter {
            nic,
            ahs,
            cqs,
            event_counters,
            ..
        } = &self.adapter;
        let [uars, pds, mrs, pages, eqs] = nic.object_counts();
        let (ahs, cqs, qps) = (("ah", ahs.len()), ("cq", cqs.len()), ("qp", self.qps.len()));
        vec![
            uars,
            pds,
            ahs,
            mrs,
            pages,
            eqs,
            cqs,
            qps,
            ("counter", event_counters.len()),
        ]
    }

    fn describe_objects(&self) -> Vec<String> {
        let Adapter {
            nic,
            ahs,
            cqs,
            event_counters,
            ..
        } = &self.adapter;
        (nic.uars
            .describe()
            .chain(nic.pds.describe())
            .chain(ahs.describe()))
        .chain(
            nic.mrs
                .describe()
                .chain(nic.eqs.describe())
                .chain(cqs.describe()),
        )
        .chain(
            self.qps
                .iter()
                .map(|qp| qp.describe())
                .chain(event_counters.describe()),
        )
        .collect()
    }
}
