// SPDX-License-Identifier: GPL-2.0

//! What the send and receive queues of EFA and of the RoCE device share: their modes, the driver's
//! record of a WR, and the parts of a WQE that have the same layout.

use crate::verbs::{
    access::access_bits,
    mr::FastRegMr, //
};
use ferry_abi::{
    admin::Key,
    io::{
        FastMrRegReq,
        Sge, //
    },
    Field,
    Split64, //
};
use kernel::prelude::*;
use rdma::{
    qp::State,
    support::IoMapping,
    wc::Opcode,
    wr::{
        self,
        Data,
        Op, //
    }, //
};

/// The number of bytes that an atomic operation returns.
const ATOMIC_SIZE: u32 = size_of::<u64>() as u32;

/// A register by which the driver tells the device of a queue's progress.
///
/// This is a trait so that KUnit tests can record the writes.
pub(crate) trait Doorbell {
    /// Writes the register. The write is ordered after all earlier writes to memory.
    fn ring(&self, value: u32);
}

impl Doorbell for IoMapping<'_> {
    fn ring(&self, value: u32) {
        // This cannot fail: the size and the alignment were checked when the doorbell was mapped.
        let _ = self.write32(0, value);
    }
}

/// What a send or receive queue does with a posted WR. This follows from the state that `modify_qp`
/// last gave its QP, except that a device reset turns every mode but `Reset` into `Flushing`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QueueMode {
    /// The WR is refused. Entering this mode discards all outstanding WRs.
    Reset,
    /// The WR is refused.
    NotReady,
    /// The WR is given to the device.
    Ready,
    /// The device has stopped the queue. The WR is only recorded, and polling the CQ completes it
    /// with `IB_WC_WR_FLUSH_ERR`, after all earlier WRs.
    Flushing,
}

impl QueueMode {
    /// Returns the mode of the send queue of a QP in `state`.
    pub(crate) fn of_send_queue(state: State) -> Self {
        match state {
            State::Reset => Self::Reset,
            State::Init | State::Rtr | State::Sqe => Self::NotReady,
            State::Rts | State::Sqd => Self::Ready,
            State::Err => Self::Flushing,
        }
    }

    /// Returns the mode of the receive queue of a QP in `state`.
    pub(crate) fn of_recv_queue(state: State) -> Self {
        match state {
            State::Reset => Self::Reset,
            State::Init | State::Rtr | State::Rts | State::Sqd | State::Sqe => Self::Ready,
            State::Err => Self::Flushing,
        }
    }
}

/// What the driver records of a posted WR, in order to fill in its work completion.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct WrRecord {
    /// The `rdma` crate's number for the WR, which stands for the client's `wr_id`.
    pub(crate) token: u64,
    pub(crate) opcode: Opcode,
    /// The size of a receive's buffers, or of the data that a read or an atomic operation returns.
    /// This is 0 for other WRs.
    pub(crate) length: u32,
}

fn total_length(sg_list: &[wr::Sge]) -> u32 {
    let lengths = sg_list.iter().map(|sge| sge.length);
    lengths.fold(0, u32::saturating_add)
}

impl WrRecord {
    pub(crate) fn of_send<A, M>(wr: &wr::SendWr<'_, A, M>) -> Self {
        let (opcode, length) = match (&wr.op, wr.data) {
            (Op::RdmaRead { .. }, Data::SgList(sg_list)) => {
                (Opcode::RdmaRead, total_length(sg_list))
            }
            (Op::RdmaRead { .. }, _) => (Opcode::RdmaRead, 0),
            (Op::RdmaWrite { .. }, _) => (Opcode::RdmaWrite, 0),
            (Op::AtomicCmpAndSwp { .. }, _) => (Opcode::CompSwap, ATOMIC_SIZE),
            (Op::AtomicFetchAndAdd { .. }, _) => (Opcode::FetchAdd, ATOMIC_SIZE),
            (Op::MaskedAtomicCmpAndSwp { .. }, _) => (Opcode::MaskedCompSwap, ATOMIC_SIZE),
            (Op::MaskedAtomicFetchAndAdd { .. }, _) => (Opcode::MaskedFetchAdd, ATOMIC_SIZE),
            (Op::RegMr(_), _) => (Opcode::RegMr, 0),
            (Op::LocalInv { .. }, _) => (Opcode::LocalInv, 0),
            _ => (Opcode::Send, 0),
        };
        Self {
            token: wr.token,
            opcode,
            length,
        }
    }

    pub(crate) fn of_recv(wr: &wr::RecvWr<'_>) -> Self {
        Self {
            token: wr.token,
            opcode: Opcode::Recv,
            length: total_length(wr.sg_list),
        }
    }
}

/// Converts an SGE to the form that it has in a WQE.
pub(crate) fn encode_sge(sge: &wr::Sge) -> Sge {
    Sge {
        length: sge.length,
        key: Key(sge.lkey),
        addr: Split64::new(sge.addr),
    }
}

/// Checks an `IB_WR_REG_MR`, and converts it to the form that it has in a WQE.
///
/// `supported_access` has the device's access bits. `variable_key_bits` is the part of the WR's
/// `key`, the MR's new lkey and rkey, that the client may change with each registration. The other
/// bits must equal those of the lkey that the MR was created with.
pub(crate) fn encode_reg_mr<M: FastRegMr>(
    wr: &wr::RegWr<'_, M>,
    supported_access: u8,
    variable_key_bits: Field,
) -> Result<FastMrRegReq> {
    let changed_key_bits = wr.key ^ wr.mr.lkey().0;
    let key_names_mr = changed_key_bits & !variable_key_bits.mask() == 0;
    if !key_names_mr || !wr.page_size.is_power_of_two() || wr.npages == 0 {
        return Err(EINVAL);
    }
    let page_shift = wr.page_size.trailing_zeros();
    let mut flags = FastMrRegReq::PHYS_PAGE_SIZE_SHIFT.put(page_shift) as u8;
    // The address of a single page goes into the WQE itself.
    let pbl = if wr.npages == 1 {
        wr.mr.first_page()?
    } else {
        flags |= FastMrRegReq::DIRECT_PBL;
        wr.mr.page_list_address()?
    };
    Ok(FastMrRegReq {
        lkey: Key(wr.key),
        permissions: access_bits(wr.access, supported_access)?,
        flags,
        reserved: 0,
        iova: Split64::new(wr.iova),
        mr_length: Split64::new(wr.length),
        pbl: Split64::new(pbl),
    })
}
