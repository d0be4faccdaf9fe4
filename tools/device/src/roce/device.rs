// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A RoCE NIC as a [`Device`]: its doorbells, its events, and what it shows of its objects.

use super::{adapter::Adapter, admin, events::PendingEvent, qp::Qp, qp_table::QpTable};
use crate::{
    check::{ConnectionAttr, QpAddress, RemoteBuffer},
    error::AdminError,
    nic::{AdminCommand, Counter, Device, LinkState, Nic, QpWait},
};
use ferry_abi::{
    admin::Opcode,
    event::{AenqEntry, AenqGroup},
    io::Sge,
    roce::{CLOCK_OFFSET, UAR_SIZE, admin::QpNumber},
};
use std::time::Duration;

/// One RoCE NIC.
pub(crate) struct Roce {
    pub(super) adapter: Adapter,
    pub(super) qps: QpTable,
}

impl Roce {
    pub(crate) fn new(nic: Nic) -> Self {
        Self {
            qps: QpTable::new(&nic.config),
            adapter: Adapter::new(nic),
        }
    }

    /// Puts the NIC on the *packet link*, which sends real RoCE v2 frames through an emulated
    /// switch. By default it is on the *direct link*, which hands data straight to other NICs.
    pub(crate) fn use_wire(&mut self) {
        self.adapter.port.is_on_packet_link = true;
    }

    /// Writes an asynchronous event to the asynchronous event notification queue (AENQ), which must
    /// have room.
    fn report_event(&mut self, event: PendingEvent) {
        let adapter = &mut self.adapter;
        // An `AenqEntry` is an entry of that queue. Its `syndrome` tells the event within its
        // group.
        let mut entry = AenqEntry::default();
        let group = match event {
            PendingEvent::Port => {
                entry.syndrome = adapter.port.is_up.into();
                AenqGroup::Port
            }
            PendingEvent::Object(event, number) => {
                trace!(adapter.nic.host, "event {event:?} of {number:#x}");
                entry.syndrome = event as u16;
                entry.data[0] = number;
                AenqGroup::Object
            }
            PendingEvent::PageFault(slot) => {
                let Some(fault) = adapter.page_faults.unanswered_event(slot) else {
                    return;
                };
                entry.data = zerocopy::transmute!(fault);
                AenqGroup::PageFault
            }
        };
        adapter.nic.report_async_event(group, entry);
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
        self.qps = QpTable::new(&self.adapter.nic.config);
    }

    fn execute(
        &mut self,
        opcode: Opcode,
        command: &mut AdminCommand<'_>,
    ) -> Result<(), AdminError> {
        admin::execute(opcode, command, &mut self.adapter, &mut self.qps)
    }

    /// A doorbell's value is the number of a QP. The write has an effect only at the start of that
    /// QP's own user access region (UAR), so that no process can ring another's QPs.
    fn write_doorbell(&mut self, offset: usize, value: u32) {
        match self.qps.find(QpNumber(value)) {
            Ok(qp) if qp.doorbell_offset() == Some(offset) => qp.ring_doorbell(&mut self.adapter),
            _ => trace!(
                self.adapter.nic.host,
                "ignored doorbell {offset:#x}: its UAR has no QP {value:#x}"
            ),
        }
    }

    /// Each UAR has the NIC's clock at `CLOCK_OFFSET`. Nothing else in the BAR can be read.
    fn read_doorbell_bar(&self, offset: usize, data: &mut [u8]) {
        if offset % UAR_SIZE as usize == CLOCK_OFFSET && data.len() == size_of::<u64>() {
            data.copy_from_slice(&self.adapter.nic.host.timestamp().to_le_bytes());
        }
    }

    fn next_poll(&self) -> Option<Duration> {
        if !self.adapter.page_faults.to_wake.is_empty() {
            return Some(Duration::ZERO);
        }
        let deadline = self.adapter.cqs.deadline()?;
        Some(deadline.saturating_sub(self.adapter.nic.host.now))
    }

    fn raise_events(&mut self) {
        self.adapter.cqs.raise_events(&mut self.adapter.nic);
        while self.adapter.nic.has_room_for_event() {
            let Some(event) = self.adapter.events.pop() else {
                break;
            };
            self.report_event(event);
        }
    }

    fn set_link(&mut self, state: LinkState) {
        let adapter = &mut self.adapter;
        let is_up = state == LinkState::Up;
        if adapter.port.is_up == is_up {
            return;
        }
        adapter.port.is_up = is_up;
        adapter.events.add(PendingEvent::Port);
        if !is_up {
            adapter.nic.counters.add(Counter::LINK_DOWNED, 1);
        }
    }

    fn has_gid(&self, gid: [u8; 16]) -> bool {
        self.adapter.port.has_gid_on_any_vlan(gid)
    }

    fn waits(&self) -> Vec<QpWait> {
        let memory = &self.adapter.nic.host.memory;
        self.qps
            .iter()
            .filter_map(|qp| qp.waiting_for(memory))
            .collect()
    }

    fn resolve_remote_buffer(&mut self, qp_num: u32, remote: Sge) -> Option<RemoteBuffer> {
        let qp = self.qps.find(QpNumber(qp_num)).ok()?;
        qp.resolve_remote_buffer(remote, &self.adapter)
    }

    fn connection_attr(
        &mut self,
        destination: QpAddress,
        sender: QpAddress,
    ) -> Option<ConnectionAttr> {
        // Prefer the QP that the sender addresses. If that QP is missing or not connected, look for
        // one that names the sender as its peer.
        let addressed_qp = self.qps.find(QpNumber(destination.qp_num)).ok();
        if let Some(attr) = addressed_qp.and_then(|qp| qp.connection_attr(&self.adapter)) {
            return Some(attr);
        }
        self.qps
            .iter()
            .filter_map(|qp| qp.connection_attr(&self.adapter))
            .find(|attr| attr.remote == sender)
    }

    fn object_counts(&self) -> Vec<(&'static str, usize)> {
        let adapter = &self.adapter;
        let mut counts = adapter.nic.object_counts().to_vec();
        counts.extend([
            ("cq", adapter.cqs.len()),
            ("qp", self.qps.len()),
            ("srq", adapter.srqs.len()),
            ("xrcd", adapter.srqs.xrcds.len()),
            ("mw", adapter.mws.len()),
            ("group", adapter.port.mcast_group_count()),
            ("queue_pages", adapter.queue_pages.total()),
        ]);
        counts
    }

    fn describe_objects(&self) -> Vec<String> {
        let adapter = &self.adapter;
        let mut lines = Vec::new();
        lines.extend(adapter.nic.uars.describe());
        lines.extend(adapter.nic.pds.describe());
        lines.extend(adapter.nic.mrs.describe());
        lines.extend(adapter.nic.eqs.describe());
        lines.extend(adapter.port.describe_gids());
        lines.extend(adapter.cqs.describe());
        lines.extend(self.qps.iter().map(Qp::describe));
        lines.extend(adapter.srqs.describe());
        lines.extend(adapter.mws.describe());
        lines.extend(adapter.port.describe_mcast_groups());
        lines
    }
}
