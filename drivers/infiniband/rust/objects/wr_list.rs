// SPDX-License-Identifier: GPL-2.0

//! Decodes the linked list of work requests (WRs) that a kernel client posts.
//!
//! A driver gets the list as an iterator. Each WR that it takes is recorded as outstanding, and
//! gets a *token*, which stands for the client's `wr_id` until the WR completes. If the driver
//! fails, the list knows which WR to report in `bad_wr`.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{
    object::Object,
    outstanding::{Post, WrRecord},
    work_queues::PostTarget, //
};
use crate::{
    bindings,
    values::{
        access::AccessFlags,
        qp::{SigType, Type},
        wr::{Data, Destination, Inline, Masked, Op, RecvWr, RegWr, Remote, SendWr, Sge}, //
    },
};
use core::{marker::PhantomData, mem::MaybeUninit, slice};
use kernel::{prelude::*, sync::atomic::Relaxed};

/// The number of SGEs of unaligned lists that can be copied for one call of the driver.
pub(crate) const MAX_COPIED_SGES: usize = 32;

/// `struct ib_srd_wr`: a send on a [`Type::Srd`] (scalable reliable datagram) QP.
///
/// It is declared here because this crate must also build without `include/rdma/efa_verbs.h`.
#[repr(C)]
struct SrdWr {
    wr: bindings::ib_send_wr,
    ah: *mut bindings::ib_ah,
    remote_qpn: u32,
    remote_qkey: u32,
}

/// `struct ib_srd_rdma_wr`: an RDMA read or write on a [`Type::Srd`] QP.
#[repr(C)]
struct SrdRdmaWr {
    wr: SrdWr,
    remote_addr: u64,
    rkey: u32,
}

/// A `W` at any address. Clients such as iSER keep their WRs in packed structures.
#[repr(C, packed)]
struct Unaligned<W>(W);

/// The types that a driver keeps for the objects which a send WR can name.
pub(crate) trait SendWrObjects {
    /// The driver's part of an AH.
    type Ah;
    /// The driver's part of an MR.
    type Mr;
}

/// A cursor in a client's list of `W`s, which is posted to a device of the driver `T`.
///
/// # Invariants
///
/// `next` is null, or starts a list that a client has posted to `target`. The list and all that it
/// refers to are valid for `'a`, because no WR can complete while `post`, which stands for the
/// running call of the post verb, lives. Neither the WRs nor their lists of SGEs need be aligned.
pub(crate) struct WrList<'a, T, W> {
    next: *const W,
    /// The last WR that the driver was given.
    current: *const W,
    /// The token of `current`, or `None` if the driver has not been given any WR.
    current_token: Option<u64>,
    /// Whether the iterator has ended early, because there was no memory to record `next` in.
    is_out_of_memory: bool,
    /// Room for copies of unaligned lists of SGEs. It is `None` if the iterator has ended early,
    /// because the list of `next` did not fit.
    sge_copies: Option<&'a mut [MaybeUninit<Sge>]>,
    target: PostTarget<'a>,
    post: &'a Post<'a>,
    _driver: PhantomData<&'a T>,
}

impl<'a, T, W> WrList<'a, T, W> {
    /// Has `post_to_driver` consume a list, and returns what a post verb returns: 0, or a negative
    /// errno.
    ///
    /// If the room for copies of SGEs runs out, `post_to_driver` is called again with the rest of
    /// the list. After a failure, `bad_wr` points to the first WR that has not been posted.
    ///
    /// # Safety
    ///
    /// - `first` is null, or starts a list that a client is posting to `target`, on a device of
    ///   `T`. The list, and all that it refers to, is valid until its WRs complete.
    /// - `bad_wr` is valid for writes.
    pub(crate) unsafe fn post(
        mut first: *const W,
        target: PostTarget<'a>,
        bad_wr: *mut *const W,
        mut post_to_driver: impl FnMut(&mut WrList<'_, T, W>) -> Result,
    ) -> c_int {
        let post = target.outstanding.begin_post();
        let (error, failed_wr) = loop {
            let mut sge_copies = [MaybeUninit::uninit(); MAX_COPIED_SGES];
            // INVARIANT: `first` starts the client's list, or the rest of it, and `post` runs.
            let mut list = WrList {
                next: first,
                current: first,
                current_token: None,
                is_out_of_memory: false,
                sge_copies: Some(&mut sge_copies),
                target,
                post: &post,
                _driver: PhantomData,
            };
            if let Err(error) = post_to_driver(&mut list) {
                if let Some(token) = list.current_token {
                    post.withdraw(token);
                }
                break (error, list.current);
            }
            if list.next.is_null() {
                return 0;
            }
            if list.is_out_of_memory {
                break (ENOMEM, list.next);
            }
            // The driver has stopped early without an error, or one WR alone has too many SGEs.
            if list.sge_copies.is_some() || list.current_token.is_none() {
                break (EINVAL, list.next);
            }
            first = list.next;
        };
        // SAFETY: `bad_wr` is valid for writes.
        unsafe { bad_wr.write(failed_wr) };
        error.to_errno()
    }

    /// Borrows the next WR as the C structure `R`, or returns `None` at the end of the list.
    ///
    /// # Safety
    ///
    /// The next WR, if there is one, is an `R` or the start of one.
    unsafe fn peek<R>(&self) -> Option<&'a Unaligned<R>> {
        // SAFETY: By the type's invariant, `next` is null or valid for `'a`. It points to an `R`,
        // and every address is aligned for an `Unaligned`.
        unsafe { self.next.cast::<Unaligned<R>>().as_ref() }
    }

    /// Borrows a WR's SGEs, or copies them if they are not aligned.
    ///
    /// Returns `None` if there is no room for the copy.
    ///
    /// # Safety
    ///
    /// If `num_sge` is positive, `sg_list` points to that many SGEs, which do not change for `'a`.
    unsafe fn sg_list(
        &mut self,
        sg_list: *const bindings::ib_sge,
        num_sge: c_int,
    ) -> Option<&'a [Sge]> {
        // SAFETY: `sg_list` points to `num_sge` SGEs that do not change for `'a`.
        if let Some(aligned) = unsafe { Sge::borrow_list(sg_list, num_sge) } {
            return Some(aligned);
        }

        let room = self.sge_copies.take()?;
        let (copy, remaining_room) = room.split_at_mut_checked(num_sge as usize)?;
        self.sge_copies = Some(remaining_room);
        for (index, slot) in copy.iter_mut().enumerate() {
            let source = sg_list.cast::<Sge>().wrapping_add(index);
            // SAFETY: `index` is less than `num_sge`, and `Sge` has the layout of `ib_sge`.
            slot.write(unsafe { source.read_unaligned() });
        }
        // SAFETY: Every element of `copy` has been written, and `copy` is borrowed for `'a`.
        Some(unsafe { slice::from_raw_parts(copy.as_ptr().cast(), copy.len()) })
    }

    /// Records the next WR as outstanding, moves on to `successor`, and returns the WR's token.
    /// Returns `None` if there is no memory to record the WR in.
    fn advance(&mut self, successor: *const W, mut record: WrRecord) -> Option<u64> {
        // A client drains a queue by posting in the error state. The completion of such a WR ends
        // all earlier WRs too.
        record.drains = self.target.in_error;
        let added = self.post.add(record);
        self.is_out_of_memory = added.is_err();
        let token = added.ok()?;
        self.current_token = Some(token);
        self.current = self.next;
        self.next = successor;
        Some(token)
    }
}

impl<'a, T> Iterator for WrList<'a, T, bindings::ib_recv_wr> {
    type Item = RecvWr<'a>;

    fn next(&mut self) -> Option<RecvWr<'a>> {
        // SAFETY: Every WR of this list is an `ib_recv_wr`.
        let wr = unsafe { self.peek::<bindings::ib_recv_wr>() }?;
        // SAFETY: By the type's invariant, the WR's SGEs are valid for `'a`.
        let sg_list = unsafe { self.sg_list(wr.0.sg_list, wr.0.num_sge) }?;
        let lengths = sg_list.iter().map(|sge| sge.length);
        let record = WrRecord {
            // SAFETY: The union's other member is a pointer, whose bits are a valid `u64`.
            wr_id: unsafe { wr.0.__bindgen_anon_1.wr_id },
            recv_length: lengths.fold(0, u32::saturating_add),
            signaled: true,
            ..Default::default()
        };
        let token = self.advance(wr.0.next, record)?;
        Some(RecvWr { token, sg_list })
    }
}

impl<'a, T: SendWrObjects> WrList<'a, T, bindings::ib_send_wr> {
    fn qp_type(&self) -> Option<Type> {
        self.target.qp_type.try_into().ok()
    }

    /// Returns where the next WR goes, if it is on a datagram QP and has an AH.
    ///
    /// # Safety
    ///
    /// The next WR is a send, an RDMA read or an RDMA write, and not the one that drains a queue.
    unsafe fn destination(&self) -> Option<Destination<'a, T::Ah>> {
        let (ah, remote_qpn, remote_qkey) = match self.qp_type()? {
            Type::Ud | Type::Gsi => {
                // SAFETY: On these QPs, a WR that moves data is an `ib_ud_wr`.
                let wr = unsafe { self.peek::<bindings::ib_ud_wr>() }?;
                (wr.0.ah, wr.0.remote_qpn, wr.0.remote_qkey)
            }
            Type::Srd => {
                // SAFETY: On an SRD QP, a WR that moves data starts with an `ib_srd_wr`.
                let wr = unsafe { self.peek::<SrdWr>() }?;
                (wr.0.ah, wr.0.remote_qpn, wr.0.remote_qkey)
            }
            _ => return None,
        };
        if ah.is_null() {
            return None;
        }
        Some(Destination {
            // SAFETY: By the type's invariant, the AH belongs to a device of `T`, and is live (not
            // destroyed) for `'a`.
            ah: unsafe { Object::<_, T::Ah>::data(ah) },
            remote_qpn,
            remote_qkey,
        })
    }

    /// Returns the peer's memory of the next WR, or `None` if the WR names none on this transport.
    ///
    /// # Safety
    ///
    /// `wr` is the next WR, and its opcode is that of an RDMA read or write.
    unsafe fn remote(&self, wr: &Unaligned<bindings::ib_send_wr>) -> Option<Remote> {
        match self.qp_type()? {
            Type::Rc | Type::Uc => {
                // SAFETY: On these QPs, an RDMA read or write is an `ib_rdma_wr`.
                let wr = unsafe { self.peek::<bindings::ib_rdma_wr>() }?;
                Some(Remote {
                    remote_addr: wr.0.remote_addr,
                    rkey: wr.0.rkey,
                })
            }
            Type::Srd => {
                // The RDMA core drains a queue with an RDMA write that has no SGEs, and that WR is
                // not an `ib_srd_rdma_wr`.
                if wr.0.opcode == bindings::ib_wr_opcode_IB_WR_RDMA_WRITE && wr.0.num_sge <= 0 {
                    return None;
                }
                // SAFETY: On an SRD QP, every other RDMA read or write is an `ib_srd_rdma_wr`.
                let wr = unsafe { self.peek::<SrdRdmaWr>() }?;
                Some(Remote {
                    remote_addr: wr.0.remote_addr,
                    rkey: wr.0.rkey,
                })
            }
            _ => None,
        }
    }

    /// Decodes the next WR as an atomic operation, or returns `None` if the QP is not RC.
    ///
    /// # Safety
    ///
    /// The opcode of the next WR is that of an atomic operation.
    unsafe fn atomic_op(&self) -> Option<Op<'a, T::Mr>> {
        if self.qp_type()? != Type::Rc {
            return None;
        }
        // SAFETY: On an RC QP, an atomic operation is an `ib_atomic_wr`.
        let wr = unsafe { self.peek::<bindings::ib_atomic_wr>() }?;
        let remote = Remote {
            remote_addr: wr.0.remote_addr,
            rkey: wr.0.rkey,
        };
        // A client initializes only the operands of its opcode, so no other operand is read.
        let masked_compare_add = || Masked {
            value: wr.0.compare_add,
            mask: wr.0.compare_add_mask,
        };
        let op = match wr.0.wr.opcode {
            bindings::ib_wr_opcode_IB_WR_ATOMIC_CMP_AND_SWP => Op::AtomicCmpAndSwp {
                remote,
                compare: wr.0.compare_add,
                swap: wr.0.swap,
            },
            bindings::ib_wr_opcode_IB_WR_ATOMIC_FETCH_AND_ADD => Op::AtomicFetchAndAdd {
                remote,
                add: wr.0.compare_add,
            },
            bindings::ib_wr_opcode_IB_WR_MASKED_ATOMIC_CMP_AND_SWP => Op::MaskedAtomicCmpAndSwp {
                remote,
                compare: masked_compare_add(),
                swap: Masked {
                    value: wr.0.swap,
                    mask: wr.0.swap_mask,
                },
            },
            bindings::ib_wr_opcode_IB_WR_MASKED_ATOMIC_FETCH_AND_ADD => {
                Op::MaskedAtomicFetchAndAdd {
                    remote,
                    add: masked_compare_add(),
                }
            }
            _ => return None,
        };
        Some(op)
    }

    /// Decodes the next WR as a fast registration.
    ///
    /// # Safety
    ///
    /// The opcode of the next WR is `IB_WR_REG_MR`.
    unsafe fn reg_wr(&self) -> Option<RegWr<'a, T::Mr>> {
        // SAFETY: A WR with this opcode is an `ib_reg_wr`.
        let wr = unsafe { self.peek::<bindings::ib_reg_wr>() }?;
        let mr = wr.0.mr;
        // SAFETY: By the type's invariant, the MR belongs to a device of `T`, and is live for `'a`.
        let object = unsafe { Object::<_, T::Mr>::from_raw(mr) };
        let npages = match &object.extra {
            Some(extra) => extra.npages.load(Relaxed),
            None => 0,
        };
        Some(RegWr {
            mr: &object.data,
            key: wr.0.key,
            access: AccessFlags::from_c_int(wr.0.access),
            // SAFETY: The MR is valid. Only `ib_map_mr_sg` sets `iova`, and not during a post.
            iova: unsafe { (*mr).iova },
            // SAFETY: The MR is valid. Only `ib_map_mr_sg` sets `length`, and not during a post.
            length: unsafe { (*mr).length },
            // SAFETY: The MR is valid. Only `ib_map_mr_sg` sets `page_size`, and not during a post.
            page_size: unsafe { (*mr).page_size },
            npages,
        })
    }

    /// Decodes the operation of the next WR, or returns `None` for [`Op::Other`].
    ///
    /// # Safety
    ///
    /// `wr` is the next WR.
    unsafe fn op(&self, wr: &Unaligned<bindings::ib_send_wr>) -> Option<Op<'a, T::Mr>> {
        // SAFETY: Both members of the union are 32-bit integers.
        let imm_data = || Some(u32::from_be(unsafe { wr.0.ex.imm_data }));
        // SAFETY: Both members of the union are 32-bit integers.
        let invalidate_rkey = || unsafe { wr.0.ex.invalidate_rkey };

        let op = match wr.0.opcode {
            bindings::ib_wr_opcode_IB_WR_SEND => Op::Send { imm_data: None },
            bindings::ib_wr_opcode_IB_WR_SEND_WITH_IMM => Op::Send {
                imm_data: imm_data(),
            },
            bindings::ib_wr_opcode_IB_WR_SEND_WITH_INV => Op::SendWithInv {
                invalidate_rkey: invalidate_rkey(),
            },
            bindings::ib_wr_opcode_IB_WR_RDMA_WRITE => Op::RdmaWrite {
                // SAFETY: `wr` is the next WR, and an RDMA write.
                remote: unsafe { self.remote(wr) }?,
                imm_data: None,
            },
            bindings::ib_wr_opcode_IB_WR_RDMA_WRITE_WITH_IMM => Op::RdmaWrite {
                // SAFETY: `wr` is the next WR, and an RDMA write.
                remote: unsafe { self.remote(wr) }?,
                imm_data: imm_data(),
            },
            bindings::ib_wr_opcode_IB_WR_RDMA_READ => Op::RdmaRead {
                // SAFETY: `wr` is the next WR, and an RDMA read.
                remote: unsafe { self.remote(wr) }?,
            },
            bindings::ib_wr_opcode_IB_WR_ATOMIC_CMP_AND_SWP
            | bindings::ib_wr_opcode_IB_WR_ATOMIC_FETCH_AND_ADD
            | bindings::ib_wr_opcode_IB_WR_MASKED_ATOMIC_CMP_AND_SWP
            | bindings::ib_wr_opcode_IB_WR_MASKED_ATOMIC_FETCH_AND_ADD => {
                // SAFETY: The next WR has the opcode of an atomic operation.
                unsafe { self.atomic_op() }?
            }
            bindings::ib_wr_opcode_IB_WR_LOCAL_INV => Op::LocalInv {
                invalidate_rkey: invalidate_rkey(),
            },
            // SAFETY: The next WR has the opcode `IB_WR_REG_MR`.
            bindings::ib_wr_opcode_IB_WR_REG_MR => Op::RegMr(unsafe { self.reg_wr() }?),
            _ => return None,
        };
        Some(op)
    }
}

impl<'a, T: SendWrObjects> Iterator for WrList<'a, T, bindings::ib_send_wr> {
    type Item = SendWr<'a, T::Ah, T::Mr>;

    fn next(&mut self) -> Option<Self::Item> {
        // SAFETY: Every WR of this list starts with an `ib_send_wr`.
        let wr = unsafe { self.peek::<bindings::ib_send_wr>() }?;
        let has_flag = |flag: bindings::ib_send_flags| wr.0.send_flags & flag != 0;
        // SAFETY: `wr` is the next WR.
        let op = unsafe { self.op(wr) }.unwrap_or(Op::Other);

        // Only a WR that moves data need have initialized its SGEs and its destination.
        let moves_data = !matches!(op, Op::RegMr(_) | Op::LocalInv { .. } | Op::Other);
        let mut sg_list: &[Sge] = &[];
        let mut destination = None;
        if moves_data {
            // SAFETY: By the type's invariant, the SGEs of such a WR are valid for `'a`.
            sg_list = unsafe { self.sg_list(wr.0.sg_list, wr.0.num_sge) }?;
            // SAFETY: On a datagram QP only sends, RDMA reads and RDMA writes move data, and the WR
            // that drains a queue is decoded as `Op::Other`.
            destination = unsafe { self.destination() };
        }
        let data = if has_flag(bindings::ib_send_flags_IB_SEND_INLINE) {
            // SAFETY: With this flag a client's SGEs hold kernel virtual addresses. By the type's
            // invariant, their bytes are valid for `'a`.
            Data::Inline(unsafe { Inline::new(sg_list) })
        } else {
            Data::SgList(sg_list)
        };

        let signaled = has_flag(bindings::ib_send_flags_IB_SEND_SIGNALED);
        let record = WrRecord {
            // SAFETY: The union's other member is a pointer, whose bits are a valid `u64`.
            wr_id: unsafe { wr.0.__bindgen_anon_1.wr_id },
            signaled: signaled || self.target.sq_sig_type == SigType::AllWr,
            ..Default::default()
        };
        let token = self.advance(wr.0.next, record)?;
        Some(SendWr {
            token,
            op,
            data,
            destination,
            signaled,
            fence: has_flag(bindings::ib_send_flags_IB_SEND_FENCE),
            solicited: has_flag(bindings::ib_send_flags_IB_SEND_SOLICITED),
        })
    }
}
