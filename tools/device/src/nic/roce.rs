// SPDX-License-Identifier: GPL-2.0

//! What only the RoCE device has.

mod cq;
mod failure;
mod inventory;
mod notices;
mod paging;
mod port;
mod qp;
mod queue;
mod receives;
mod request;
mod responder;
mod send;
mod srq;
mod states;
mod window;

pub(crate) use failure::{Failure, Rebuff};
pub(crate) use paging::Waiter;
pub(crate) use port::is_multicast;
pub(crate) use request::{Request, Segment};

use super::{Counter, Nic, admin::Exchange};
use crate::{
    config::Config,
    error::Refusal,
    fabric::{Fabric, Source},
    table::Table,
    world::World,
};
use ferry_abi::{
    Field,
    admin::{CqId, Opcode},
    roce::{
        admin::{AllocXrcd, QpNumber},
        event::PageFault,
    },
};
use std::collections::{BTreeMap, BTreeSet};

/// In the number of a QP or an SRQ: its place in its table.
const INDEX: Field = Field::new(15, 0);

/// The number of an object. Its top byte tells it from earlier ones in the same place, and is
/// neither 0 nor 0xff, so that it is none of the numbers that have a meaning.
fn number_of((index, generation): (u32, u32)) -> u32 {
    ((generation % 254 + 1) << 16) | index
}

pub(crate) struct State {
    gids: Vec<[u8; 16]>,
    groups: BTreeMap<[u8; 16], Vec<QpNumber>>,
    cqs: Table<cq::Cq>,
    /// Those with entries that have not been checked against their arming.
    fresh_cqs: Vec<CqId>,
    qps: Table<qp::Qp>,
    gsi: Option<u32>,
    srqs: Table<srq::Srq>,
    /// Each with its number of users.
    xrcds: Table<u32>,
    windows: Table<window::Window>,
    /// The pages of all queues, which have a budget of their own.
    queue_pages: usize,
    /// The latest of each send queue in the network.
    page_faults: BTreeMap<Source, (PageFault, paging::Wait)>,
    notices: BTreeSet<notices::Notice>,
}

impl State {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            gids: Vec::new(),
            groups: BTreeMap::new(),
            cqs: Table::new("CQ", config.max_cq),
            fresh_cqs: Vec::new(),
            qps: Table::new("QP", config.max_qp),
            gsi: None,
            srqs: Table::new("SRQ", config.max_srq),
            xrcds: Table::new("XRCD", config.max_xrcd),
            windows: Table::new("MW", config.max_mw),
            queue_pages: 0,
            page_faults: BTreeMap::new(),
            notices: BTreeSet::new(),
        }
    }
}

impl Nic {
    pub(crate) fn execute_roce(
        &mut self,
        opcode: Opcode,
        exchange: &mut Exchange<'_>,
        world: &mut World,
        fabric: &mut Fabric,
    ) -> Result<(), Refusal> {
        let flags = exchange.flags();
        match opcode {
            Opcode::SetGid => exchange.serve(world, |c, _| self.set_gid(c)),
            Opcode::AttachGroup => exchange.serve(world, |c, _| self.attach_group(c)),
            Opcode::DetachGroup => exchange.serve(world, |c, _| self.detach_group(c)),
            Opcode::CreateCq => exchange.serve(world, |c, _| self.add_cq(c, flags)),
            Opcode::ResizeCq => exchange.serve(world, |c, _| self.resize_cq(c, flags)),
            Opcode::DestroyCq => exchange.serve(world, |c, _| self.remove_cq(c)),
            Opcode::CreateQp => exchange.serve(world, |c, _| self.add_qp(c, flags)),
            Opcode::ModifyQp => exchange.serve(world, |c, world| self.change_qp(c, world, fabric)),
            Opcode::QueryQp => exchange.serve(world, |c, _| self.read_qp(c)),
            Opcode::DestroyQp => exchange.serve(world, |c, world| self.remove_qp(c, world, fabric)),
            Opcode::CreateSrq => exchange.serve(world, |c, _| self.create_srq(c, flags)),
            Opcode::ModifySrq => exchange.serve(world, |c, _| self.modify_srq(c, flags)),
            Opcode::QuerySrq => exchange.serve(world, |c, _| self.query_srq(c)),
            Opcode::DestroySrq => exchange.serve(world, |c, _| self.destroy_srq(c)),
            Opcode::AllocXrcd => exchange.serve(world, |_: &AllocXrcd, _| self.alloc_xrcd()),
            Opcode::DeallocXrcd => exchange.serve(world, |c, _| self.dealloc_xrcd(c)),
            Opcode::AllocMw => exchange.serve(world, |c, _| self.alloc_mw(c)),
            Opcode::DeallocMw => exchange.serve(world, |c, _| self.dealloc_mw(c)),
            Opcode::ModifyMr => exchange.serve(world, |c, _| self.modify_mr(c)),
            Opcode::MapPages => exchange.serve(world, |c, _| self.map_pages(c)),
            Opcode::UnmapPages => exchange.serve(world, |c, _| self.unmap_pages(c)),
            Opcode::ResolveFault => {
                exchange.serve(world, |c, world| self.resolve_fault(c, world, fabric))
            }
            _ => Err(Refusal::Opcode(opcode as u8)),
        }
    }

    /// Raises the events for all that has happened since the last call, so one interrupt does.
    pub(crate) fn announce_news(&mut self, world: &mut World) {
        self.announce_completions(world);
        self.announce_notices(world);
    }
}
