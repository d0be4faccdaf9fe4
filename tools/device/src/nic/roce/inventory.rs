// SPDX-License-Identifier: GPL-2.0

//! What only a RoCE NIC holds, for people to read.

use super::Nic;
use std::net::Ipv6Addr;

impl Nic {
    pub(crate) fn roce_census(&self) -> [(&'static str, usize); 7] {
        let roce = &self.state.roce;
        [
            ("cq", roce.cqs.len()),
            ("qp", roce.qps.len()),
            ("srq", roce.srqs.len()),
            ("xrcd", roce.xrcds.len()),
            ("mw", roce.windows.len()),
            ("group", roce.groups.len()),
            ("queue_pages", roce.queue_pages),
        ]
    }

    pub(crate) fn describe_roce(&self, lines: &mut Vec<String>) {
        let roce = &self.state.roce;
        let ip = |gid| Ipv6Addr::from(gid).to_canonical();
        let gids = (0..).zip(&roce.gids).filter(|(_, gid)| **gid != [0; 16]);
        lines.extend(
            gids.map(|(index, &gid): (u32, _)| format!("gid {index:#x} address={}", ip(gid))),
        );
        lines.extend(roce.cqs.iter().map(|(id, cq)| {
            format!(
                "cq {id:#x} depth={} entries={} eq={:?}",
                cq.queue.shape.depth, cq.queue.count, cq.eq
            )
        }));
        lines.extend(roce.qps.iter().map(|(_, qp)| {
            let pd = qp.owner.map_or(String::new(), |(pd, _)| format!(" pd={pd:?}"));
            let own = &qp.attributes;
            let peer = match qp.transport.is_datagram() {
                true => format!("qkey={:#x}", own.qkey),
                false => format!("peer={} peer_qp={:?}", ip(own.path.gid), own.peer),
            };
            format!(
                "qp {:?}{pd} transport={:?} state={:?} {peer}",
                qp.number, qp.transport, qp.state
            )
            .to_lowercase()
        }));
        lines.extend(roce.srqs.iter().map(|(_, srq)| {
            let xrcd = srq.xrc.map_or(String::new(), |(xrcd, _)| format!(" xrcd={xrcd:?}"));
            format!(
                "srq {:?} pd={:?} depth={} limit={}{xrcd}",
                srq.number, srq.pd, srq.queue.shape.depth, srq.limit
            )
        }));
        lines.extend(roce.xrcds.iter().map(|(id, _)| format!("xrcd {id:#x}")));
        lines.extend(roce.windows.iter().map(|(_, window)| {
            let region = (window.bound.as_ref())
                .map_or(String::new(), |bound| format!(" mr={:?}", bound.binding.region));
            format!("mw {:?} pd={:?} type={}{region}", window.key, window.pd, window.kind)
        }));
        lines.extend(
            roce.groups
                .iter()
                .map(|(&gid, members)| format!("group {} qps={}", ip(gid), members.len())),
        );
    }
}
