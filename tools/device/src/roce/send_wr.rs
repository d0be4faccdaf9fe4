// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A send WR: the device's own copy of a send WQE, checked and decoded.
//!
//! The guest can change its ring at any time, so a WQE is copied once and only the copy is used.
//!
//! "IBA" is volume 1 of the InfiniBand Architecture Specification.
//!
//! "Count" has two meanings here. A WQE's *count in its ring* is its sequence number in the send
//! queue, and is the WR's `tag`. The field `wqe.count` is the number of SGEs, or of inline bytes.

use super::{
    mw::{KeyScope, MwTable},
    packet::gid_to_ip,
    queue::Queue,
    transport::{ATOMIC_SIZE, AtomicMasks, Message},
    wr_error::WrError,
};
use crate::{memory::GuestMemory, nic::Nic};
use ferry_abi::{
    admin::Key,
    roce::{
        MAX_MSG_SIZE,
        admin::{QpAttr, QpType},
        io::{
            BindMwSegment, DatagramSegment, FastMrRegReq, MaskedAtomicSegment, RdmaSegment,
            SendWqe, Sge, WqeOpcode,
        },
    },
};
use zerocopy::{FromBytes, IntoBytes};

/// The bit that marks a controlled Q_Key, which only privileged software can give to a QP.
const CONTROLLED_QKEY: u32 = 1 << 31;

/// A send WR that has been fetched from its ring, and has not completed.
pub(crate) struct SendWr {
    /// The fixed part of the WQE.
    pub(crate) wqe: SendWqe,
    /// The WQE's SGEs. With the inline flag, this memory holds the inline data instead.
    pub(crate) sg_list: Vec<Sge>,
    /// The WQE's count in its ring, by which its CQE identifies it.
    pub(crate) tag: u32,
    /// The number of bytes that the WR moves. [`Self::decode`] sets it.
    pub(crate) length: u32,
}

/// What a valid send WR asks for.
#[derive(Clone, Copy)]
pub(crate) enum WrAction {
    /// A message goes to the peer.
    Transmit(Message),
    /// An MR or an MW of this NIC is registered, bound or invalidated.
    Local(WqeOpcode),
}

/// Returns the flags that `wqe` may have.
fn allowed_flags(wqe: &SendWqe, opcode: WqeOpcode) -> u8 {
    let mut allowed = SendWqe::SIGNALED | SendWqe::FENCE | SendWqe::SOLICITED;
    if opcode.sends_data() {
        allowed |= SendWqe::INLINE | SendWqe::WITH_IMM;
    }
    // The immediate data and the rkey to invalidate share a field.
    if opcode == WqeOpcode::Send && wqe.flags & SendWqe::WITH_IMM == 0 {
        allowed |= SendWqe::WITH_INV;
    }
    allowed
}

impl SendWr {
    /// Creates an empty WR for the WQE whose sequence number is `tag`, for [`Self::read`] to fill
    /// in. `sg_list` is a vector to reuse, whose contents do not matter.
    pub(crate) fn new(tag: u32, sg_list: Vec<Sge>) -> Self {
        Self {
            wqe: SendWqe::default(),
            sg_list,
            tag,
            length: 0,
        }
    }

    pub(crate) fn has_flag(&self, flag: u8) -> bool {
        self.wqe.flags & flag != 0
    }

    pub(crate) fn opcode(&self) -> Option<WqeOpcode> {
        WqeOpcode::from_raw(self.wqe.opcode)
    }

    /// Returns the WR's inline data, if it has the inline flag. [`Self::read`] must have succeeded.
    pub(crate) fn inline_data(&self) -> Option<&[u8]> {
        if !self.has_flag(SendWqe::INLINE) {
            return None;
        }
        Some(&self.sg_list.as_bytes()[..self.wqe.count.into()])
    }

    /// Returns the WQE's *segment*, the part whose type `S` depends on the opcode and on the type
    /// of the QP.
    fn segment<S: FromBytes + Default>(&self) -> S {
        match S::read_from_prefix(self.wqe.segment.as_bytes()) {
            Ok((segment, _padding)) => segment,
            Err(_) => S::default(),
        }
    }

    /// Returns where the WR goes: a datagram to its own address, any other to the QP's peer.
    pub(crate) fn destination(&self, qp_type: QpType, qp_attr: &QpAttr) -> DatagramSegment {
        if !qp_type.is_datagram() {
            return DatagramSegment {
                av: qp_attr.av,
                remote_qpn: qp_attr.dest_qp_num,
                ..Default::default()
            };
        }
        let mut destination: DatagramSegment = self.segment();
        // A WR cannot choose a controlled Q_Key, and gets that of its QP instead (IBA C10-15).
        if destination.remote_qkey & CONTROLLED_QKEY != 0 {
            destination.remote_qkey = qp_attr.qkey;
        }
        destination
    }

    /// Copies the WQE from `queue`, and makes the checks that do not depend on the QP.
    pub(crate) fn read(
        &mut self,
        queue: &Queue,
        memory: &GuestMemory,
    ) -> Result<WqeOpcode, WrError> {
        // The fixed part is at offset 0 of the WQE, and the SGEs or the inline data follow it.
        queue.read_wqe(memory, self.tag, 0, self.wqe.as_mut_bytes())?;
        let opcode = self
            .opcode()
            .ok_or(WrError::Malformed("no such operation"))?;
        if self.wqe.flags & !allowed_flags(&self.wqe, opcode) != 0 {
            return Err(WrError::Malformed("a flag does not suit the operation"));
        }
        let count = usize::from(self.wqe.count);
        let size = if self.has_flag(SendWqe::INLINE) {
            count
        } else {
            count * size_of::<Sge>()
        };
        if size > queue.layout.max_inline_data() as usize {
            return Err(WrError::Malformed(
                "its SGEs or its inline data do not fit in it",
            ));
        }
        self.sg_list
            .resize(size.div_ceil(size_of::<Sge>()), Sge::default());
        let bytes = &mut self.sg_list.as_mut_bytes()[..size];
        queue.read_wqe(memory, self.tag, size_of::<SendWqe>(), bytes)?;
        Ok(opcode)
    }

    /// Returns the number of bytes that the WR moves, which must be at most `max_length`.
    fn message_length(&self, opcode: WqeOpcode, max_length: u32) -> Result<u32, WrError> {
        let local_length = match self.inline_data() {
            Some(bytes) => bytes.len() as u64,
            None => self.sg_list.iter().map(|sge| u64::from(sge.length)).sum(),
        };
        if opcode.is_atomic() {
            // The SGEs must have room for the original value.
            if local_length < ATOMIC_SIZE.into() {
                return Err(WrError::TooLong {
                    length: ATOMIC_SIZE.into(),
                    limit: local_length,
                });
            }
            return Ok(ATOMIC_SIZE);
        }
        if matches!(opcode, WqeOpcode::AtomicWrite | WqeOpcode::Flush) && self.wqe.count != 0 {
            return Err(WrError::Malformed("it must have no SGEs"));
        }
        if opcode == WqeOpcode::AtomicWrite {
            return Ok(ATOMIC_SIZE);
        }
        if local_length > max_length.into() {
            return Err(WrError::TooLong {
                length: local_length,
                limit: max_length.into(),
            });
        }
        Ok(local_length as u32)
    }

    /// Checks the WR against the type of its QP and its port's MTU, and returns what it asks for.
    /// `opcode` is what [`Self::read`] has returned.
    pub(crate) fn decode(
        &mut self,
        opcode: WqeOpcode,
        qp_type: QpType,
        port_mtu: u32,
    ) -> Result<WrAction, WrError> {
        let is_datagram = qp_type.is_datagram();
        if !opcode.is_supported_on(qp_type) || (is_datagram && self.has_flag(SendWqe::WITH_INV)) {
            return Err(WrError::Malformed(
                "the QP's type does not have that operation",
            ));
        }
        if matches!(
            opcode,
            WqeOpcode::RegMr | WqeOpcode::LocalInv | WqeOpcode::BindMw
        ) {
            return Ok(WrAction::Local(opcode));
        }
        let max_length = if is_datagram { port_mtu } else { MAX_MSG_SIZE };
        self.length = self.message_length(opcode, max_length)?;
        if is_datagram && self.segment::<DatagramSegment>().reserved != 0 {
            return Err(WrError::Malformed("a reserved bit is set"));
        }
        if opcode.is_masked() {
            return Ok(WrAction::Transmit(self.masked_atomic_message(opcode)));
        }
        Ok(WrAction::Transmit(Message {
            opcode,
            length: self.length,
            flags: self.wqe.flags,
            imm_data: self.wqe.imm_data,
            remote: if is_datagram {
                RdmaSegment::default()
            } else {
                self.segment()
            },
            masks: AtomicMasks::default(),
        }))
    }

    /// Returns the message of a masked atomic operation. If the masks make no difference, the
    /// message is that of a plain atomic operation, which other makers' NICs understand too.
    fn masked_atomic_message(&self, opcode: WqeOpcode) -> Message {
        let segment: MaskedAtomicSegment = self.segment();
        let opcode = match (opcode, segment.compare_mask, segment.operand_mask) {
            (WqeOpcode::MaskedCompareSwap, u64::MAX, u64::MAX) => WqeOpcode::CompareSwap,
            (WqeOpcode::MaskedFetchAdd, _, 0) => WqeOpcode::FetchAdd,
            _ => opcode,
        };
        Message {
            opcode,
            length: self.length,
            flags: self.wqe.flags,
            imm_data: 0,
            remote: RdmaSegment {
                remote_addr: segment.remote_addr,
                // The masks leave no room for the rkey in the segment, so it is in `imm_data`.
                rkey: Key(self.wqe.imm_data),
                compare: segment.compare,
                operand: segment.operand,
                ..Default::default()
            },
            masks: AtomicMasks {
                compare: segment.compare_mask,
                operand: segment.operand_mask,
            },
        }
    }

    /// Executes a WR whose action is [`WrAction::Local`] with this `opcode`.
    pub(crate) fn execute_locally(
        &self,
        opcode: WqeOpcode,
        scope: KeyScope,
        mws: &mut MwTable,
        nic: &mut Nic,
    ) -> Result<(), WrError> {
        match opcode {
            WqeOpcode::RegMr => {
                let segment: FastMrRegReq = self.segment();
                nic.mrs
                    .fast_register(scope.pd, &segment, &nic.host.memory)
                    .map_err(|reason| WrError::KeyOperation(segment.lkey, reason))
            }
            WqeOpcode::BindMw => {
                let segment: BindMwSegment = self.segment();
                mws.bind(scope, &segment, nic)
                    .map_err(|reason| WrError::KeyOperation(segment.mw_rkey, reason))
            }
            // A local invalidate.
            _ => {
                let key = Key(self.wqe.imm_data);
                mws.invalidate(scope, key, nic)
                    .map_err(|reason| WrError::KeyOperation(key, reason))
            }
        }
    }

    /// Describes the WR for the NIC's log.
    pub(crate) fn describe(&self, action: &WrAction, qp_type: QpType, qp_attr: &QpAttr) -> String {
        let message = match action {
            WrAction::Transmit(message) => message,
            WrAction::Local(opcode) => return format!("{opcode:?}"),
        };
        let destination = self.destination(qp_type, qp_attr);
        let mut text = format!(
            "{:?} of {} bytes, peer {} qp {:?}",
            message.opcode,
            message.length,
            gid_to_ip(destination.av.dgid),
            destination.remote_qpn
        );
        if qp_type.is_datagram() {
            text += &format!(" qkey {:#x}", destination.remote_qkey);
        } else if message.opcode != WqeOpcode::Send {
            text += &format!(
                ", rkey {:?} at {:#x}",
                message.remote.rkey, message.remote.remote_addr
            );
        }
        if self.has_flag(SendWqe::WITH_IMM) {
            text += &format!(", immediate {:#x}", message.imm_data);
        }
        if self.has_flag(SendWqe::WITH_INV) {
            text += &format!(", invalidate {:#x}", message.imm_data);
        }
        if self.has_flag(SendWqe::INLINE) {
            text += ", inline";
        }
        text
    }
}
