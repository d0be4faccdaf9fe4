// SPDX-License-Identifier: GPL-2.0

//! What only an EFA has: address handles, and its own queues and doorbells.

pub(crate) mod ah;
pub(crate) mod cq;
mod doorbell;
mod polling;
pub(crate) mod qp;
mod recv;
mod request;
mod send;

pub(crate) use doorbell::Doorbell;
pub(crate) use polling::Polling;
pub(crate) use request::{Packet, Request};

use super::{Counter, Nic, admin::Exchange, ring};
use crate::{error::Refusal, fabric::Fabric, world::World};
use ferry_abi::admin::Opcode;

impl Nic {
    pub(crate) fn execute_efa(
        &mut self,
        opcode: Opcode,
        exchange: &mut Exchange<'_>,
        world: &mut World,
        fabric: &mut Fabric,
    ) -> Result<(), Refusal> {
        match opcode {
            Opcode::CreateAh => exchange.serve(world, |c, world| self.create_ah(c, world)),
            Opcode::DestroyAh => {
                exchange.serve(world, |c, world| self.destroy_ah(c, world, fabric))
            }
            Opcode::CreateCq => exchange.serve(world, |c, _| self.create_cq(c)),
            Opcode::DestroyCq => exchange.serve(world, |c, _| self.destroy_cq(c)),
            Opcode::CreateQp => exchange.serve(world, |c, _| self.create_qp(c)),
            Opcode::ModifyQp => exchange.serve(world, |c, world| self.modify_qp(c, world, fabric)),
            Opcode::QueryQp => exchange.serve(world, |c, _| self.query_qp(c)),
            Opcode::DestroyQp => exchange.serve(world, |c, _| self.destroy_qp(c, fabric)),
            _ => Err(Refusal::Opcode(opcode as u8)),
        }
    }
}
