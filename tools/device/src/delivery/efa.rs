// SPDX-License-Identifier: GPL-2.0

//! The turn of a request of an EFA.

use super::{Courier, Progress, RETRY_INTERVAL, SEGMENT};
use crate::{
    error::Failure,
    fabric::{Fabric, Ticket},
    fault::Site,
    nic::{
        Counter, Nic,
        efa::{Packet, Request},
    },
    world::World,
};
use ferry_abi::{
    admin::{ModifyQp, Transport},
    io::Operation,
};
use std::time::Duration;

/// The first wait for a receiver that is not ready. It doubles, [`RNR_DOUBLINGS`] times at most.
const RNR_DELAY: Duration = Duration::from_micros(200);
const RNR_DOUBLINGS: u32 = 6;
/// Between the two times that a write is placed.
const REPEAT_DELAY: Duration = Duration::from_micros(200);

pub(super) fn turn(
    courier: &mut Courier,
    ticket: Ticket,
    nics: &mut [Nic],
    world: &mut World,
    fabric: &mut Fabric,
) -> usize {
    let from = ticket.source.nic;
    let Some(mut request) = nics[from].request(ticket) else { return 0 };
    let before = request.done;
    match courier.attempt(&mut request, from, nics, world, fabric) {
        Ok(Progress::Again(delay)) => {
            nics[from].keep(ticket, request);
            fabric.schedule(ticket, world.now, delay);
        }
        result => nics[from].retire(ticket, result.map(|_| ()), world, fabric),
    }
    (request.done - before) as usize
}

impl Courier {
    fn attempt(
        &mut self,
        request: &mut Request,
        from: usize,
        nics: &mut [Nic],
        world: &mut World,
        fabric: &Fabric,
    ) -> Result<Progress, Failure> {
        let packet = request.packet;
        let offset = request.done;
        let length = (packet.length - offset).min(SEGMENT);
        nics[from].gather(request, offset, length, &mut self.local)?;
        let to = Nic::owner_of(request.gid)
            .filter(|&to| nics.get(to).is_some_and(Nic::is_online) && fabric.connects(from, to));
        if packet.operation != Operation::Read {
            nics[from].count_traffic(Counter::TX, length);
        }

        if packet.transport == Transport::Ud {
            let lost = world.faults.strike(from, Site::Datagram).is_some();
            match to.filter(|_| !lost) {
                None => trace!(world, from, "datagram lost"),
                Some(to) => {
                    if let Err(why) = self.transfer(request, length, from, to, nics, world) {
                        trace!(world, from, "datagram dropped: {why}");
                    }
                }
            }
            return Ok(Progress::Done);
        }

        let Some(to) = to else {
            return Self::await_peer(request, &mut nics[from], length, world);
        };
        nics[from].note_answer(request.ah);
        request.silent_since = None;
        if *request.peer_epoch.get_or_insert(nics[to].epoch) != nics[to].epoch {
            return Err(Failure::PeerReset);
        }
        if std::mem::take(&mut request.twice) && self.place(&packet, length, from, to, nics, world)
        {
            trace!(world, from, "the write will be placed again");
            nics[from].count_traffic(Counter::RETRANSMITTED, length);
            return Ok(Progress::Again(REPEAT_DELAY));
        }
        match self.transfer(request, length, from, to, nics, world) {
            Ok(()) if request.done == packet.length => Ok(Progress::Done),
            Ok(()) => Ok(Progress::Again(Duration::ZERO)),
            Err(Failure::NotReady)
                if request.rnr_retry == ModifyQp::RNR_FOREVER
                    || request.rnr_count < request.rnr_retry.into() =>
            {
                if request.rnr_count == 0 {
                    trace!(world, from, "retrying: {}", Failure::NotReady);
                }
                let delay = RNR_DELAY * (1 << request.rnr_count.min(RNR_DOUBLINGS));
                request.rnr_count = request.rnr_count.saturating_add(1);
                Ok(Progress::Again(delay.max(fabric.retry_pace())))
            }
            Err(why) => Err(why),
        }
    }

    fn await_peer(
        request: &mut Request,
        nic: &mut Nic,
        length: u32,
        world: &World,
    ) -> Result<Progress, Failure> {
        let timeout = Duration::from_millis(nic.config.peer_timeout_ms.into());
        let left =
            timeout.saturating_sub(world.now - *request.silent_since.get_or_insert(world.now));
        nic.counters.add(Counter::RETRANSMIT_TIMEOUTS, 1);
        if !left.is_zero() {
            nic.count_traffic(Counter::RETRANSMITTED, length);
            Ok(Progress::Again(left.min(RETRY_INTERVAL)))
        } else if nic.has_answered(request.ah) {
            nic.counters.add(Counter::UNRESPONSIVE, 1);
            Err(Failure::Unresponsive)
        } else {
            Err(Failure::Unreachable)
        }
    }

    /// Places the start of a write and completes nothing, as when an acknowledgement is lost.
    fn place(
        &mut self,
        packet: &Packet,
        length: u32,
        from: usize,
        to: usize,
        nics: &mut [Nic],
        world: &mut World,
    ) -> bool {
        let plain = Packet { immediate: None, ..*packet };
        nics[to].agrees_with(packet)
            && nics[to].admit(&plain, 0, length, &mut self.remote, world).is_ok()
            && nics[from].memory.copy(&self.local, &nics[to].memory, &self.remote).is_ok()
    }

    /// Moves the next `length` bytes of a request between two NICs, which may be the same.
    fn transfer(
        &mut self,
        request: &mut Request,
        length: u32,
        from: usize,
        to: usize,
        nics: &mut [Nic],
        world: &mut World,
    ) -> Result<(), Failure> {
        let packet: &Packet = &request.packet;
        let admitted = nics[to].admit(packet, request.done, length, &mut self.remote, world);
        let receipt = admitted.inspect_err(|_| nics[to].counters.add(Counter::RX_DROPS, 1))?;

        let (near, far) = (&nics[from].memory, &nics[to].memory);
        let copied = match (packet.operation, request.inline()) {
            (Operation::Read, _) => far.copy(&self.remote, near, &self.local),
            (_, None) => near.copy(&self.local, far, &self.remote),
            (_, Some(bytes)) => far.scatter(bytes, &self.remote),
        };
        nics[to].conclude(packet, length, receipt, copied.map_err(Failure::Dma), world);
        copied?;
        if packet.operation == Operation::Read {
            nics[from].count_traffic(Counter::RX, length);
        }
        request.done += length;
        Ok(())
    }
}
