// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A receive queue of an EFA: a ring in guest memory with one descriptor for each SGE. Flags mark
//! the first and the last descriptor of each receive WR.

use crate::{
    efa::{cq::SubCq, failure::Failure},
    memory::GuestMemory,
    nic::{Nic, Ring},
};
use ferry_abi::{
    admin::Key,
    io::{self, RxDesc, Sge},
};
use zerocopy::IntoBytes;

pub(in crate::efa) struct RecvQueue {
    /// The ring, among those that make up a CQ, which gets this queue's CQEs.
    pub(in crate::efa) sub_cq: SubCq,
    /// `None` for a QP that cannot receive.
    ring: Option<Ring>,
    /// The doorbell's last value: the number of descriptors ever posted, modulo 2^16.
    pub(super) doorbell: u16,
    /// The SGEs of the WR that was fetched last.
    pub(super) sg_list: Vec<Sge>,
}

/// A receive WR that has been taken off the ring. Its SGEs are in [`RecvQueue::sg_list`].
pub(super) struct FetchedReceive {
    /// Software's number for the WR, which the CQE repeats.
    pub(super) req_id: u16,
    /// What is wrong with the WR's descriptors, if anything.
    pub(super) validity: Result<(), Failure>,
}

impl RecvQueue {
    pub(in crate::efa) fn new(sub_cq: SubCq, ring: Option<Ring>) -> Self {
        Self {
            sub_cq,
            ring,
            doorbell: 0,
            sg_list: Vec::new(),
        }
    }

    pub(super) fn reset(&mut self) {
        self.doorbell = 0;
        if let Some(ring) = &mut self.ring {
            ring.cursor.rewind();
        }
    }

    /// Returns whether the ring can hold all descriptors that the doorbell value `doorbell`
    /// announces.
    pub(super) fn is_valid_doorbell(&self, doorbell: u16) -> bool {
        let ring = self.ring.as_ref();
        ring.is_some_and(|ring| ring.cursor.distance_to(doorbell) <= ring.cursor.depth())
    }

    /// Returns the number of descriptors that have been posted and not fetched.
    pub(super) fn posted(&self) -> usize {
        let ring = self.ring.as_ref();
        ring.map_or(0, |ring| ring.cursor.distance_to(self.doorbell))
    }

    /// Returns whether a posted receive WR has an SGE with `lkey`.
    pub(in crate::efa) fn uses_lkey(&self, lkey: Key, memory: &GuestMemory) -> bool {
        let Some(descriptors) = self.read_posted(memory) else {
            return false;
        };
        descriptors
            .iter()
            .any(|descriptor| io::LKEY.get(descriptor.lkey_ctrl) == lkey.0)
    }

    /// Reads all posted descriptors, and leaves them on the ring.
    fn read_posted(&self, memory: &GuestMemory) -> Option<Vec<RxDesc>> {
        let ring = self.ring.as_ref()?;
        let mut descriptors = vec![RxDesc::default(); self.posted()];
        let until_wrap = descriptors
            .len()
            .min(ring.cursor.depth() - ring.cursor.index());
        // The argument of `Ring::address` counts entries from the cursor.
        let (before_wrap, after_wrap) = descriptors.split_at_mut(until_wrap);
        memory
            .read(ring.address(0), before_wrap.as_mut_bytes())
            .ok()?;
        memory
            .read(ring.address(until_wrap), after_wrap.as_mut_bytes())
            .ok()?;
        Some(descriptors)
    }

    /// Takes the next receive WR off the ring. Returns `None` if none is posted.
    pub(super) fn fetch(&mut self, nic: &Nic) -> Option<FetchedReceive> {
        if self.posted() == 0 {
            return None;
        }
        let max_sges = self.posted().min(nic.config.max_recv_sge as usize);
        let ring = self.ring.as_mut()?;
        // `lkey_ctrl` holds the lkey, and the flags that mark a WR's first and last descriptor.
        let known_bits = io::LKEY.mask() | RxDesc::FIRST | RxDesc::LAST;
        let mut req_id = 0;
        self.sg_list.clear();
        let validity = loop {
            if self.sg_list.len() == max_sges {
                break Err(Failure::Malformed("its last SGE is missing"));
            }
            // `address(0)` is that of the descriptor at the cursor.
            let read = nic.host.memory.read_value::<RxDesc>(ring.address(0));
            ring.cursor.advance();
            let descriptor = match read {
                Ok(descriptor) => descriptor,
                Err(fault) => break Err(Failure::Dma(fault)),
            };
            let is_first = self.sg_list.is_empty();
            if is_first {
                req_id = descriptor.req_id;
            }
            let is_marked_first = descriptor.lkey_ctrl & RxDesc::FIRST != 0;
            if descriptor.lkey_ctrl & !known_bits != 0 || is_marked_first != is_first {
                break Err(Failure::Malformed("its flags are wrong"));
            }
            self.sg_list.push(Sge {
                length: descriptor.length.into(),
                key: Key(io::LKEY.get(descriptor.lkey_ctrl)),
                addr: descriptor.buf_addr,
            });
            if descriptor.lkey_ctrl & RxDesc::LAST != 0 {
                break Ok(());
            }
        };
        Some(FetchedReceive { req_id, validity })
    }
}
