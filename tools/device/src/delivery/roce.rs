// SPDX-License-Identifier: GPL-2.0

//! The turn of a RoCE send queue. Its requests run one after the other, so every order that
//! InfiniBand promises holds, fences included.

use super::{Courier, Progress, RETRY_INTERVAL, SEGMENT};
use crate::{
    fabric::{Fabric, Ticket},
    fault::Site,
    nic::{
        Counter, Nic,
        roce::{Failure, Rebuff, Request, Segment, Waiter, is_multicast},
    },
    world::World,
};
use ferry_abi::roce::{
    MULTICAST_QPN,
    admin::{QpNumber, Transport},
    io::Operation,
};
use std::time::Duration;

/// What a request costs of its queue's turn, however little it moves.
const REQUEST_COST: u32 = 1024;
/// How long an unreliable request waits for its receiver's pages before it is lost.
const PAGING_PATIENCE: Duration = Duration::from_secs(10);

struct Turn<'a> {
    lists: &'a mut Courier,
    nics: &'a mut [Nic],
    world: &'a mut World,
    fabric: &'a mut Fabric,
    /// For the queue's next turn.
    ticket: Ticket,
}

pub(super) fn turn(
    lists: &mut Courier,
    ticket: Ticket,
    nics: &mut [Nic],
    world: &mut World,
    fabric: &mut Fabric,
) -> usize {
    let Some(ticket) = nics[ticket.source.nic].begin_turn(ticket) else { return 0 };
    Turn { lists, nics, world, fabric, ticket }.run() as usize
}

impl Turn<'_> {
    fn run(&mut self) -> u32 {
        let (from, index) = (self.ticket.source.nic, self.ticket.source.qp);
        let (mut spent, mut delay) = (0, Duration::ZERO);
        while spent < SEGMENT && delay.is_zero() {
            let Some(mut request) = self.nics[from].next_request(index, self.world, self.fabric)
            else {
                self.nics[from].rest(index, self.world, self.fabric);
                return spent;
            };
            let before = request.done;
            let result = self.attempt(&mut request);
            spent += REQUEST_COST + (request.done - before);
            let (nic, world, fabric) = (&mut self.nics[from], &mut *self.world, &mut *self.fabric);
            match result {
                Ok(Progress::Again(wait)) => {
                    nic.keep_request(index, request);
                    delay = wait;
                }
                result => nic.end_request(index, request, result.map(drop), world, fabric),
            }
        }
        self.fabric.schedule(self.ticket, self.world.now, delay);
        spent
    }

    fn attempt(&mut self, request: &mut Request) -> Result<Progress, Failure> {
        let from = self.ticket.source.nic;
        if request.not_before > self.world.now {
            return Ok(Progress::Again(request.not_before - self.world.now));
        }
        let Some(packet) = request.packet? else {
            return self.nics[from].work_locally(request).map(|()| Progress::Done);
        };
        let length = (packet.length - request.done).min(SEGMENT);
        let waiter = Waiter { ticket: self.ticket, request: request.serial };
        let segment = Segment { packet: &packet, offset: request.done, length, waiter };
        if !self.nics[from].gather_request(request, &segment, &mut self.lists.local, self.world)? {
            return Ok(Progress::Again(RETRY_INTERVAL));
        }
        let lost = packet.transport == Transport::Ud
            && self.world.faults.strike(from, Site::Datagram).is_some();
        let answer = match packet.destination {
            _ if lost => Err(Rebuff::Dropped("a fault was injected")),
            _ if packet.source_gid == [0; 16] => Err(Rebuff::Dropped("its source GID is gone")),
            QpNumber(MULTICAST_QPN) if is_multicast(packet.address.gid) => {
                self.multicast(request, &segment)
            }
            _ => self.unicast(request, &segment),
        };
        let sent = if packet.operation == Operation::Read { 0 } else { length };
        self.nics[from].count_traffic(Counter::TX, sent);
        let (reliable, now) = (packet.transport.is_reliable(), self.world.now);
        match answer {
            Ok(()) => request.note_progress(),
            Err(Rebuff::Paging) if reliable || request.waited(now) < PAGING_PATIENCE => {
                return Ok(Progress::Again(RETRY_INTERVAL));
            }
            Err(why) if reliable => {
                return self.nics[from]
                    .retry(request, why, length, self.world)
                    .map(Progress::Again);
            }
            Err(why) => {
                trace!(self.world, from, "message dropped: {why}");
                return Ok(Progress::Done);
            }
        }
        request.done += length;
        Ok(if request.done == packet.length {
            Progress::Done
        } else {
            Progress::Again(Duration::ZERO)
        })
    }

    fn reaches(&self, to: usize) -> bool {
        self.nics[to].is_online() && self.fabric.connects(self.ticket.source.nic, to)
    }

    fn unicast(&mut self, request: &Request, segment: &Segment<'_>) -> Result<(), Rebuff> {
        // A NIC's own addresses come first: every guest may have the same one on a private link.
        let mut nics = [self.ticket.source.nic].into_iter().chain(0..self.nics.len());
        let to = nics
            .find(|&nic| self.nics[nic].has_gid(segment.packet.address.gid))
            .filter(|&nic| self.reaches(nic))
            .ok_or(Rebuff::Dropped("its destination cannot be reached"))?;
        self.transfer(request, segment, to, segment.packet.destination)
    }

    /// Members that cannot take the datagram at once miss it.
    fn multicast(&mut self, request: &Request, segment: &Segment<'_>) -> Result<(), Rebuff> {
        for to in 0..self.nics.len() {
            let mut place = 0;
            while let Some(member) = self.nics[to].group_member(segment.packet.address.gid, place) {
                if self.reaches(to) {
                    if let Err(why) = self.transfer(request, segment, to, member) {
                        trace!(self.world, to, "qp {member:?} missed a multicast: {why}");
                    }
                }
                place += 1;
            }
        }
        Ok(())
    }

    /// Moves a segment between two NICs, which may be the same.
    fn transfer(
        &mut self,
        request: &Request,
        segment: &Segment<'_>,
        to: usize,
        qp: QpNumber,
    ) -> Result<(), Rebuff> {
        let (from, Courier { local, remote }) = (self.ticket.source.nic, &mut *self.lists);
        let index = self.nics[to].admit_segment(qp, segment, remote, self.world, self.fabric)?;
        let (near, far, operands) =
            (&self.nics[from].memory, &self.nics[to].memory, &segment.packet.remote);
        let update = |change: &dyn Fn(u64) -> u64| {
            let old = far.update(remote.first().map_or(0, |span| span.address), change)?;
            near.scatter(&old.to_le_bytes(), local)
        };
        let copied = match (segment.packet.operation, request.inline()) {
            (Operation::Read, _) => far.copy(remote, near, local),
            (Operation::FetchAdd, _) => update(&|old| old.wrapping_add(operands.operand)),
            (Operation::CompareSwap, _) => {
                update(&|old| if old == operands.compare { operands.operand } else { old })
            }
            (Operation::AtomicWrite, _) => update(&|_| operands.operand),
            // Every earlier write is in memory already.
            (Operation::Flush, _) => Ok(()),
            (_, Some(bytes)) => far.scatter(bytes, remote),
            (_, None) => near.copy(local, far, remote),
        };
        self.nics[to].conclude_segment(index, segment, copied, self.world, self.fabric)?;
        if segment.packet.operation == Operation::Read {
            self.nics[from].count_traffic(Counter::RX, segment.length);
        }
        Ok(())
    }
}
