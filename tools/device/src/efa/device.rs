// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! [`Efa`], the emulated EFA, and its side of the [`Device`] trait: admin commands and doorbells go
//! from here to the objects that they are for.
//!
//! A *UAR* (user access region) is one process's part of the doorbell BAR. The *checker* is
//! `ferry run --check`, which reports programs' mistakes.

use super::{
    adapter::Adapter,
    doorbell::{Doorbell, SharedDoorbells},
    failure::Failure,
    polling::Poller,
    qp_table::QpTable,
};
use crate::{
    bar::Region,
    check::{MAX_CHECKED_BYTES, RemoteBuffer},
    error::AdminError,
    nic::{AdminCommand, Device, LOCAL_READ, Nic, PollScope, QpWait},
    random::Seed,
};
use ferry_abi::{admin::*, io::Sge};
use std::{sync::Arc, time::Duration};
use vm_memory::MmapRegion;

/// One emulated EFA.
pub(crate) struct Efa {
    pub(super) adapter: Adapter,
    pub(super) qps: QpTable,
    pub(super) poller: Poller,
    /// The number of NICs in the network.
    nic_count: usize,
}

impl Efa {
    pub(crate) fn new(nic: Nic, seed: Seed, nic_count: usize) -> Self {
        Self {
            qps: QpTable::new(&nic.config),
            adapter: Adapter::new(nic, seed),
            poller: Poller::default(),
            nic_count,
        }
    }

    /// Destroys an AH, and flushes the WRs that still use it.
    fn destroy_ah(&mut self, command: &DestroyAh) -> Result<(), AdminError> {
        let adapter = &mut self.adapter;
        adapter.ahs.destroy(command, &mut adapter.nic)?;
        if let Some(checker) = &adapter.nic.checker {
            checker.on_destroy_ah(command.ah.0);
        }
        for qp in self.qps.iter_mut() {
            qp.fail_pending_wrs(|wr| wr.ah == command.ah, Failure::AhDestroyed, adapter);
        }
        Ok(())
    }

    fn attach_counter(&mut self, command: &AttachEventCounter) -> Result<(), AdminError> {
        let qp = self.qps.get_mut(command.attachment.qp_handle.0)?;
        if qp.state > QpState::Init {
            return Err(AdminError::Illegal(
                "a counter is attached only in reset or init",
            ));
        }
        self.adapter
            .event_counters
            .attach(&command.attachment, qp.uar, &mut qp.counters)
    }

    fn detach_counter(&mut self, command: &DetachEventCounter) -> Result<(), AdminError> {
        let qp = self.qps.get_mut(command.attachment.qp_handle.0)?;
        self.adapter
            .event_counters
            .detach(&command.attachment, qp.uar, &mut qp.counters)
    }

    fn dealloc_uar(&mut self, command: &DeallocUar) -> Result<(), AdminError> {
        self.adapter.nic.uars.dealloc(command.uar.0)?;
        self.adapter.sq_bar.release_uar(command.uar);
        Ok(())
    }

    /// Deregisters an MR, unless a posted receive WR uses it. Real EFAs are reported to refuse that
    /// too; see `Documentation/reference/efa-device.rst`.
    fn dereg_mr_unless_busy(&mut self, command: &DeregMr) -> Result<(), AdminError> {
        let nic = &mut self.adapter.nic;
        let mut user_qp_nums = Vec::new();
        let result = nic.dereg_mr(command, |mr, host| {
            for qp in self.qps.iter() {
                if qp.pd == mr.pd && qp.rq.uses_lkey(mr.key, &host.memory) {
                    user_qp_nums.push(qp.qp_num);
                }
            }
            !user_qp_nums.is_empty()
        });
        if let Some(checker) = &nic.checker {
            for qp_num in user_qp_nums {
                checker.report_mr_in_use_by_receive(qp_num.0.into(), command.lkey.0);
            }
        }
        result
    }

    /// Passes a doorbell write on to its queue. Returns `None` if the UAR that the doorbell belongs
    /// to has no such queue.
    fn route_doorbell(&mut self, offset: usize, value: u32) -> Option<()> {
        let adapter = &mut self.adapter;
        let (uar, doorbell) = Doorbell::at(offset, &adapter.nic.config)?;
        match doorbell {
            Doorbell::Cq(index) => {
                if adapter.cqs.uar_of(index).ok()? != uar {
                    return None;
                }
                adapter.cqs.write_doorbell(index, value, &mut adapter.nic);
            }
            Doorbell::Send(index) | Doorbell::Recv(index) => {
                let qp = self.qps.get_mut(index).ok().filter(|qp| qp.uar == uar)?;
                match (&adapter.doorbells, doorbell) {
                    // The next poll finds the value, as if the write had not trapped.
                    (Some(shared), _) => shared.store(offset as u32, value),
                    (None, Doorbell::Send(_)) => qp.ring_send_doorbell(value as u16, adapter),
                    (None, _) => qp.ring_recv_doorbell(value as u16, adapter),
                }
            }
        }
        Some(())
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
        self.qps = QpTable::new(&self.adapter.nic.config);
    }

    fn execute(&mut self, opcode: Opcode, admin: &mut AdminCommand<'_>) -> Result<(), AdminError> {
        let Self { adapter, qps, .. } = self;
        let Adapter {
            nic,
            ahs,
            cqs,
            event_counters,
            ..
        } = adapter;
        let has_counters = nic.config.has_cap(caps::EVENT_COUNTERS);
        match opcode {
            Opcode::CreateAh => admin.handle(|command| ahs.create(command, nic, self.nic_count)),
            Opcode::DestroyAh => admin.handle(|command| self.destroy_ah(command)),
            Opcode::CreateCq => admin.handle(|command| cqs.create(command, nic)),
            Opcode::DestroyCq => admin.handle(|command| cqs.destroy(command, nic)),
            Opcode::CreateQp => admin.handle(|command| qps.create(command, adapter)),
            Opcode::ModifyQp => admin.handle(|command: &ModifyQp| {
                qps.get_mut(command.qp_handle.0)?.modify(command, adapter)
            }),
            Opcode::QueryQp => {
                admin.handle(|command: &QueryQp| Ok(qps.get_mut(command.qp_handle.0)?.query()))
            }
            Opcode::DestroyQp => admin.handle(|command| qps.destroy(command, adapter)),
            Opcode::CreateEventCounter if has_counters => {
                admin.handle(|command| event_counters.create(command, nic))
            }
            Opcode::DestroyEventCounter if has_counters => {
                admin.handle(|command| event_counters.destroy(command, nic))
            }
            Opcode::ModifyEventCounter if has_counters => {
                admin.handle(|command| event_counters.modify(command, nic))
            }
            Opcode::AttachEventCounter if has_counters => {
                admin.handle(|command| self.attach_counter(command))
            }
            Opcode::DetachEventCounter if has_counters => {
                admin.handle(|command| self.detach_counter(command))
            }
            Opcode::DeallocUar => admin.handle(|command| self.dealloc_uar(command)),
            Opcode::DeregMr => admin.handle(|command| self.dereg_mr_unless_busy(command)),
            _ => nic.execute(opcode, admin),
        }
    }

    fn write_doorbell(&mut self, offset: usize, value: u32) {
        let routed = self.route_doorbell(offset, value);
        if routed.is_none() {
            trace!(
                self.adapter.nic.host,
                "ignored doorbell {offset:#x}: its UAR has no such queue"
            );
        }
    }

    fn write_send_queue_bar(&mut self, offset: usize, data: &[u8]) {
        self.adapter.sq_bar.write(offset, data);
    }

    fn share_bar(&mut self, region: Region, memory: Arc<MmapRegion>) {
        match region {
            Region::SendQueues => self.adapter.sq_bar.share(memory),
            Region::Doorbells => self.adapter.doorbells = Some(SharedDoorbells::new(memory)),
            Region::Config | Region::Registers => {}
        }
    }

    fn poll_doorbells(&mut self, scope: PollScope) {
        let Self {
            adapter,
            qps,
            poller,
            ..
        } = self;
        if adapter.doorbells.is_none() {
            return;
        }
        let now = adapter.nic.host.now;
        let busy_poll_time = adapter.nic.busy_poll_time;
        // The closure serves the first QP among `qp_indices` whose doorbells have changed, and
        // returns that QP's index.
        poller.poll(scope, qps.slot_count(), now, busy_poll_time, |qp_indices| {
            let change = adapter.doorbells.as_mut()?.next_change(qp_indices)?;
            if let Ok(qp) = qps.get_mut(change.qp_index) {
                qp.ring_doorbells(&change, adapter);
            }
            Some(change.qp_index)
        });
    }

    fn next_poll(&self) -> Option<Duration> {
        if self.adapter.doorbells.is_none() || self.qps.len() == 0 {
            return None;
        }
        let nic = &self.adapter.nic;
        Some(
            self.poller
                .time_to_next_poll(nic.host.now, nic.busy_poll_time, self.nic_count),
        )
    }

    fn reseed(&mut self, seed: Seed) {
        self.adapter.reseed(seed);
    }

    fn waits(&self) -> Vec<QpWait> {
        self.qps.iter().filter_map(|qp| qp.wait()).collect()
    }

    fn resolve_remote_buffer(&mut self, qp_num: u32, remote: Sge) -> Option<RemoteBuffer> {
        let pd = self.qps.find(Qpn(qp_num as u16)).ok()?.pd;
        let length = remote.length.min(MAX_CHECKED_BYTES);
        let mut dma_ranges = Vec::new();
        let mrs = &self.adapter.nic.mrs;
        // The checker wants the memory from offset 0, whatever access the MR allows.
        mrs.translate(pd, &remote, LOCAL_READ, 0, length, &mut dma_ranges)
            .ok()?;
        Some(RemoteBuffer {
            sge: remote,
            dma_ranges,
        })
    }

    fn suspect_cq_overruns(&mut self) {
        for qp in self.qps.iter() {
            qp.suspect_cq_overruns(&mut self.adapter);
        }
    }

    fn object_counts(&self) -> Vec<(&'static str, usize)> {
        let adapter = &self.adapter;
        let [uars, pds, mrs, mr_pages, eqs] = adapter.nic.object_counts();
        vec![
            uars,
            pds,
            ("ah", adapter.ahs.len()),
            mrs,
            mr_pages,
            eqs,
            ("cq", adapter.cqs.len()),
            ("qp", self.qps.len()),
            ("counter", adapter.event_counters.len()),
        ]
    }

    fn describe_objects(&self) -> Vec<String> {
        let adapter = &self.adapter;
        let mut lines = Vec::new();
        lines.extend(adapter.nic.uars.describe());
        lines.extend(adapter.nic.pds.describe());
        lines.extend(adapter.ahs.describe());
        lines.extend(adapter.nic.mrs.describe());
        lines.extend(adapter.nic.eqs.describe());
        lines.extend(adapter.cqs.describe());
        lines.extend(self.qps.iter().map(|qp| qp.describe()));
        lines.extend(adapter.event_counters.describe());
        lines
    }
}
