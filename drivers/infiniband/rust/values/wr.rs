// SPDX-License-Identifier: GPL-2.0

//! The work requests (WRs) of kernel clients, as a driver is given them.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::access::AccessFlags;
use crate::bindings;
use core::{mem::offset_of, slice};
use kernel::prelude::*;

/// A scatter/gather element: `struct ib_sge`, whose layout it has.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sge {
    /// The address of the buffer within its MR.
    pub addr: u64,
    /// The length of the buffer, in bytes.
    pub length: u32,
    /// The local key of the MR.
    pub lkey: u32,
}

static_assert!(size_of::<Sge>() == size_of::<bindings::ib_sge>());
static_assert!(offset_of!(Sge, length) == offset_of!(bindings::ib_sge, length));
static_assert!(offset_of!(Sge, lkey) == offset_of!(bindings::ib_sge, lkey));

impl Sge {
    /// Borrows one of C's lists as a slice, or returns `None` if the list is not aligned.
    ///
    /// # Safety
    ///
    /// If `num_sge` is positive, `sg_list` points to that many SGEs, which do not change for `'a`.
    pub(crate) unsafe fn borrow_list<'a>(
        sg_list: *const bindings::ib_sge,
        num_sge: c_int,
    ) -> Option<&'a [Self]> {
        if num_sge <= 0 {
            return Some(&[]);
        }
        let sg_list = sg_list.cast::<Self>();
        if !sg_list.is_aligned() {
            return None;
        }
        // SAFETY: The list is aligned and holds `num_sge` SGEs that do not change for `'a`. `Sge`
        // has the layout of `ib_sge`.
        Some(unsafe { slice::from_raw_parts(sg_list, num_sge as usize) })
    }
}

/// The data of an `IB_SEND_INLINE` WR, which the driver copies into the WQE.
///
/// # Invariants
///
/// The address of each SGE is a kernel virtual address, and its bytes can be read for `'a`.
#[derive(Clone, Copy)]
pub struct Inline<'a>(&'a [Sge]);

impl<'a> Inline<'a> {
    /// Wraps the SGEs of an inline WR.
    ///
    /// # Safety
    ///
    /// The address of each SGE is a kernel virtual address, and its bytes can be read for `'a`.
    pub(crate) unsafe fn new(sg_list: &'a [Sge]) -> Self {
        // INVARIANT: The safety requirement is the invariant.
        Self(sg_list)
    }

    /// Returns the bytes of each SGE that is not empty.
    pub fn slices(self) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(|sge| sge.length > 0).map(|sge| {
            // SAFETY: By the type's invariant, the SGE's bytes can be read for `'a`.
            unsafe { slice::from_raw_parts(sge.addr as *const u8, sge.length as usize) }
        })
    }

    /// Copies the data to the start of `buffer`, and returns its length.
    ///
    /// Fails with `EINVAL` if the data is longer than `buffer`.
    pub fn copy_to(self, buffer: &mut [u8]) -> Result<usize> {
        let mut copied = 0;
        for source in self.slices() {
            let target = buffer[copied..].get_mut(..source.len()).ok_or(EINVAL)?;
            target.copy_from_slice(source);
            copied += source.len();
        }
        Ok(copied)
    }
}

/// The local memory of a send WR.
#[derive(Clone, Copy)]
pub enum Data<'a> {
    /// Buffers in MRs, which the device reads or writes.
    SgList(&'a [Sge]),
    /// Bytes that the driver copies into the WQE.
    Inline(Inline<'a>),
}

/// Where a datagram goes: the fields of `struct ib_ud_wr`. `A` is the driver's type of AH.
pub struct Destination<'a, A> {
    /// The AH that leads to the peer's port.
    pub ah: &'a A,
    /// The number of the peer's QP.
    pub remote_qpn: u32,
    /// The Q_Key of the peer's QP.
    pub remote_qkey: u32,
}

/// The peer's memory that an RDMA or atomic operation works on.
#[derive(Clone, Copy)]
pub struct Remote {
    /// The address within the peer's MR.
    pub remote_addr: u64,
    /// The remote key of the peer's MR.
    pub rkey: u32,
}

/// An operand of a masked atomic operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Masked {
    /// The operand.
    pub value: u64,
    /// The operand's mask.
    pub mask: u64,
}

/// A fast registration: `struct ib_reg_wr`. `M` is the driver's type of MR.
pub struct RegWr<'a, M> {
    /// The MR to register, which [`alloc_mr`](crate::Operations::alloc_mr) has made.
    pub mr: &'a M,
    /// The lkey and rkey that the MR has from this WR on.
    pub key: u32,
    /// What the MR allows.
    pub access: AccessFlags,
    /// The address of the MR's first byte.
    pub iova: u64,
    /// The length of the MR, in bytes.
    pub length: u64,
    /// The size of the MR's pages, in bytes.
    pub page_size: u32,
    /// The number of pages that [`set_page`](crate::Operations::set_page) has set.
    pub npages: usize,
}

/// The `enum ib_wr_opcode` of a send WR, with its operands. `M` is the driver's type of MR.
pub enum Op<'a, M> {
    /// `IB_WR_SEND` or `IB_WR_SEND_WITH_IMM`.
    Send {
        /// The immediate data, in the CPU's byte order.
        imm_data: Option<u32>,
    },
    /// A send that also makes its receiver invalidate an rkey.
    SendWithInv {
        /// The rkey that the receiver invalidates.
        invalidate_rkey: u32,
    },
    /// `IB_WR_RDMA_WRITE` or `IB_WR_RDMA_WRITE_WITH_IMM`.
    RdmaWrite {
        /// The memory to write.
        remote: Remote,
        /// The immediate data, in the CPU's byte order.
        imm_data: Option<u32>,
    },
    /// An RDMA read.
    RdmaRead {
        /// The memory to read.
        remote: Remote,
    },
    /// An atomic compare-and-swap, which also reads the old value.
    AtomicCmpAndSwp {
        /// The 64-bit word to change.
        remote: Remote,
        /// The value that the word must hold.
        compare: u64,
        /// The value to store if the word holds `compare`.
        swap: u64,
    },
    /// An atomic addition, which also reads the old value.
    AtomicFetchAndAdd {
        /// The 64-bit word to change.
        remote: Remote,
        /// The value to add.
        add: u64,
    },
    /// A compare-and-swap of some of a word's bits.
    MaskedAtomicCmpAndSwp {
        /// The 64-bit word to change.
        remote: Remote,
        /// The value that the word must hold, in the bits of the mask.
        compare: Masked,
        /// The value to store if the word matches `compare`, in the bits of the mask.
        swap: Masked,
    },
    /// An atomic addition to several fields of a word at once.
    MaskedAtomicFetchAndAdd {
        /// The 64-bit word to change.
        remote: Remote,
        /// The value to add. No carry leaves a bit that is set in the mask.
        add: Masked,
    },
    /// A fast registration of an MR.
    RegMr(RegWr<'a, M>),
    /// The invalidation of a local MR.
    LocalInv {
        /// The rkey of the MR.
        invalidate_rkey: u32,
    },
    /// An opcode that this crate does not know, or that does not suit the QP's transport.
    ///
    /// The RDMA core posts such a WR to drain a datagram QP. A driver cannot execute it, but must
    /// flush it in the error state.
    Other,
}

/// A send WR: `struct ib_send_wr`. `A` and `M` are the driver's types of AH and MR.
pub struct SendWr<'a, A, M> {
    /// Stands for the client's `wr_id`, which a driver never sees. The driver puts the token into
    /// the WR's [completion](crate::wc::Wc::token), and the token is valid for only that one
    /// completion.
    pub token: u64,
    /// The operation.
    pub op: Op<'a, M>,
    /// The local memory.
    pub data: Data<'a>,
    /// Where the WR goes, if it is on a datagram QP and has an AH.
    pub destination: Option<Destination<'a, A>>,
    /// `IB_SEND_SIGNALED`: the client wants a completion even if the WR succeeds. On a QP with
    /// `SigType::AllWr`, the driver must complete a WR without this flag too.
    pub signaled: bool,
    /// `IB_SEND_FENCE`: the WR must wait for earlier RDMA reads and atomic operations.
    pub fence: bool,
    /// `IB_SEND_SOLICITED`: the receiver should get a solicited event.
    pub solicited: bool,
}

impl<'a, A, M> SendWr<'a, A, M> {
    /// Makes a signaled WR that has no other flag and no destination.
    pub fn new(token: u64, op: Op<'a, M>, data: Data<'a>) -> Self {
        Self {
            token,
            op,
            data,
            destination: None,
            signaled: true,
            fence: false,
            solicited: false,
        }
    }
}

/// A receive WR: `struct ib_recv_wr`.
pub struct RecvWr<'a> {
    /// Stands for the client's `wr_id`, as [`SendWr::token`] does.
    pub token: u64,
    /// The buffers that take the message.
    pub sg_list: &'a [Sge],
}
