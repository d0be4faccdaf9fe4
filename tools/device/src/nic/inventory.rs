// SPDX-License-Identifier: GPL-2.0

//! What a NIC holds, for people to read.

use super::Nic;
use crate::config::Model;
use std::net::Ipv6Addr;

impl Nic {
    pub(crate) fn census(&self) -> Vec<(&'static str, u64)> {
        let state = &self.state;
        let counts = [
            ("uar", state.uars.len()),
            ("pd", state.pds.len()),
            ("ah", state.ahs.len()),
            ("mr", state.mrs.len()),
            ("mr_pages", state.mr_pages as usize),
            ("eq", state.eqs.len()),
            ("cq", state.cqs.len()),
            ("qp", state.qps.len()),
        ];
        let mut counts = Vec::from(counts);
        if self.config.model == Model::Roce {
            counts.retain(|(kind, _)| !["ah", "cq", "qp"].contains(kind));
            counts.extend(self.roce_census());
        }
        counts.into_iter().map(|(kind, count)| (kind, count as u64)).collect()
    }

    pub(crate) fn describe(&self) -> Vec<String> {
        let state = &self.state;
        let mut lines = Vec::new();
        lines.extend(state.uars.iter().map(|(id, _)| format!("uar {id:#x}")));
        lines.extend(state.pds.iter().map(|(id, _)| format!("pd {id:#x}")));
        lines.extend(
            (state.ahs.iter()).map(|(id, ah)| {
                format!("ah {id:#x} pd={:?} gid={}", ah.pd, Ipv6Addr::from(ah.gid))
            }),
        );
        lines.extend(state.mrs.iter().map(|(_, mr)| {
            let range = mr.contents.as_ref().map_or(String::new(), |contents| {
                format!(
                    " iova={:#x} length={} page_shift={} access={:#x}",
                    contents.iova, contents.length, contents.page_shift, contents.access
                )
            });
            format!("mr {:?} pd={:?} pages={}{range}", mr.key, mr.pd, mr.charge)
        }));
        lines.extend(state.eqs.iter().map(|(id, eq)| format!("eq {id:#x} vector={}", eq.vector)));
        lines.extend(state.cqs.iter().map(|(id, cq)| {
            let eq = cq.eq.map_or(String::new(), |eq| format!(" eq={eq:?}"));
            format!("cq {id:#x} uar={:?} depth={} entries={}{eq}", cq.uar, cq.depth, cq.produced)
        }));
        lines.extend(state.qps.iter().map(|(_, qp)| {
            let (sends, receives) = (qp.sq.pending.len(), qp.rq.posted());
            format!(
                "qp {:?} pd={:?} transport={:?} state={:?} qkey={:#x} sends={sends} receives={receives}",
                qp.qpn, qp.pd, qp.transport, qp.state, qp.qkey
            )
            .to_lowercase()
        }));
        self.describe_roce(&mut lines);
        lines
    }
}
