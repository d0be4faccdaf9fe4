// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Dispatches the RoCE device's admin commands to the objects that they are for.
//!
//! An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an EFA
//! and the RoCE device have in common.

use super::{
    adapter::Adapter,
    events::PendingEvent,
    packet::gid_to_ip,
    port::{GID_TABLE_LEN, MAX_MCAST_GROUPS, MAX_MCAST_QP_ATTACH, mac_address_of},
    qp::MAX_RD_ATOMIC,
    qp_table::QpTable,
};
use crate::{
    error::AdminError,
    nic::{AdminCommand, Mr, Nic, reply_with_feature},
};
use ferry_abi::{
    admin::{FeatureId, Opcode},
    roce::{
        VERSION,
        admin::{
            AllocXrcd, AttachMcast, DeallocXrcd, DetachMcast, ModifyQp, QpType, QueryQp, QuerySrq,
            RoceAttrDesc, XrcdId,
        },
    },
};

fn roce_attr(nic: &Nic) -> RoceAttrDesc {
    RoceAttrDesc {
        version: VERSION,
        mac: mac_address_of(nic.host.name),
        max_srq: nic.config.max_srq,
        max_xrcd: nic.config.max_xrcd,
        max_mw: nic.config.max_mw,
        max_mcast_grp: MAX_MCAST_GROUPS,
        max_mcast_qp_attach: MAX_MCAST_QP_ATTACH,
        gid_tbl_len: GID_TABLE_LEN,
        max_qp_rd_atom: MAX_RD_ATOMIC,
        ..Default::default()
    }
}

/// Returns whether an MW is bound to `mr`, which then cannot be changed or deregistered.
fn has_bound_mws(mr: &Mr) -> bool {
    mr.bound_mws > 0
}

/// Executes an admin command. The commands that the RoCE device shares with EFA are passed on to
/// the [`Nic`].
pub(crate) fn execute(
    opcode: Opcode,
    admin: &mut AdminCommand<'_>,
    adapter: &mut Adapter,
    qps: &mut QpTable,
) -> Result<(), AdminError> {
    // The flags in the command's header tell the form of its page list, if it has one.
    let flags = admin.flags();
    let Adapter {
        nic,
        port,
        cqs,
        srqs,
        mws,
        queue_pages,
        page_faults,
        events,
        ..
    } = adapter;
    match opcode {
        Opcode::GetFeature if admin.feature() == Some(FeatureId::RoceAttr) => {
            reply_with_feature(admin, roce_attr(nic))
        }
        Opcode::SetFeature if admin.feature() == Some(FeatureId::AenqConfig) => {
            nic.execute(opcode, admin)?;
            // Queue a port event, so that a driver which has just enabled events learns the state
            // of the port.
            events.add(PendingEvent::Port);
            Ok(())
        }

        Opcode::SetMtu => admin.handle(|command| port.set_mtu(command, &nic.config)),
        Opcode::SetGid => admin.handle(|command| port.set_gid(command)),
        Opcode::GetPortStats => admin.handle(|command| nic.counters.get_port_stats(command)),
        Opcode::AttachMcast => admin.handle(|command: &AttachMcast| {
            let qp = qps.find(command.qp_num)?;
            if qp.qp_type != QpType::Ud || !gid_to_ip(command.gid).is_multicast() {
                return Err(AdminError::Illegal(
                    "only a UD QP can join, and only a multicast address",
                ));
            }
            port.attach_mcast(command.gid, command.qp_num)
        }),
        Opcode::DetachMcast => admin.handle(|command: &DetachMcast| {
            qps.find(command.qp_num)?;
            port.detach_mcast(command.gid, command.qp_num);
            Ok(())
        }),

        Opcode::CreateCq => admin.handle(|command| cqs.create(command, flags, nic, queue_pages)),
        Opcode::ResizeCq => admin.handle(|command| cqs.resize(command, flags, nic, queue_pages)),
        Opcode::ModerateCq => admin.handle(|command| cqs.moderate(command)),
        Opcode::DestroyCq => admin.handle(|command| cqs.destroy(command, nic, queue_pages, events)),

        Opcode::CreateQp => admin.handle(|command| qps.create(command, flags, adapter)),
        Opcode::ModifyQp => admin
            .handle(|command: &ModifyQp| qps.find(command.qp_num)?.modify(&command.attr, adapter)),
        Opcode::QueryQp => admin.handle(|command: &QueryQp| Ok(qps.find(command.qp_num)?.query())),
        Opcode::DestroyQp => admin.handle(|command| qps.destroy(command, adapter)),

        Opcode::CreateSrq => {
            admin.handle(|command| srqs.create(command, flags, nic, cqs, queue_pages))
        }
        Opcode::ModifySrq => admin.handle(|command| srqs.modify(command, flags, nic, queue_pages)),
        Opcode::QuerySrq => {
            admin.handle(|command: &QuerySrq| Ok(srqs.find(command.srqn)?.srq_limit))
        }
        Opcode::DestroySrq => {
            admin.handle(|command| srqs.destroy(command, nic, cqs, queue_pages, events))
        }
        Opcode::AllocXrcd => admin.handle(|_: &AllocXrcd| srqs.xrcds.alloc().map(XrcdId)),
        Opcode::DeallocXrcd => {
            admin.handle(|command: &DeallocXrcd| srqs.xrcds.dealloc(command.xrcd.0))
        }

        Opcode::AllocMw => admin.handle(|command| mws.alloc(command, nic)),
        Opcode::DeallocMw => admin.handle(|command| mws.dealloc(command, nic)),
        Opcode::DeregMr => admin.handle(|command| nic.dereg_mr(command, |mr, _| has_bound_mws(mr))),
        Opcode::ModifyMr => {
            admin.handle(|command| nic.mrs.modify(command, &mut nic.pds, has_bound_mws))
        }
        Opcode::MapPages => admin.handle(|command| nic.mrs.map_pages(command, &nic.host.memory)),
        Opcode::UnmapPages => admin.handle(|command| nic.mrs.unmap_pages(command)),
        Opcode::ResolveFault => admin.handle(|command| page_faults.resolve(command)),

        _ => nic.execute(opcode, admin),
    }
}
