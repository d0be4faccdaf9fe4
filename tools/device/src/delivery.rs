// SPDX-License-Identifier: GPL-2.0

//! A request's turn on the fabric: the only place where two NICs meet.

mod efa;
mod roce;

use crate::{
    config::Model,
    fabric::{Fabric, Ticket},
    memory::Span,
    nic::Nic,
    world::World,
};
use std::time::Duration;

/// The bytes of one request that move in one turn.
const SEGMENT: u32 = 256 << 10;
/// How often a request looks again at what gives no sign when it changes.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// How a request's turn ends, short of failure.
enum Progress {
    Done,
    Again(Duration),
}

/// Carries out turns. It keeps its lists so that a turn allocates nothing.
#[derive(Default)]
pub(crate) struct Courier {
    local: Vec<Span>,
    remote: Vec<Span>,
}

impl Courier {
    /// Moves a queue along, and returns what that cost, in bytes.
    pub(crate) fn turn(
        &mut self,
        ticket: Ticket,
        nics: &mut [Nic],
        world: &mut World,
        fabric: &mut Fabric,
    ) -> usize {
        let nic = &nics[ticket.source.nic];
        match nic.config.model {
            _ if nic.is_paused() => {
                fabric.schedule(ticket, world.now, RETRY_INTERVAL);
                0
            }
            Model::Efa => efa::turn(self, ticket, nics, world, fabric),
            Model::Roce => roce::turn(self, ticket, nics, world, fabric),
        }
    }
}
