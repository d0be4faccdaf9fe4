// SPDX-License-Identifier: GPL-2.0

//! Work requests of kernel clients.

use crate::{
    ah::AhObject,
    bindings,
    mr::MrObject,

    outstanding::{Outstanding, Post, Request},
    qp,
    AccessFlags,
    Operations, //
};
use core::{marker::PhantomData, mem::MaybeUninit, slice};
use kernel::{prelude::*, sync::atomic::Relaxed};

/// A buffer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sge {
    /// Its address in the region.
    pub address: u64,
    /// Its length in bytes.
    pub length: u32,
    /// The region's local key.
    pub key: u32,
}

static_assert!(size_of::<Sge>() == size_of::<bindings::ib_sge>());
static_assert!(
    core::mem::offset_of!(Sge, length) == core::mem::offset_of!(bindings::ib_sge, length)
);
static_assert!(core::mem::offset_of!(Sge, key) == core::mem::offset_of!(bindings::ib_sge, lkey));

/// Data that goes into the descriptor, so that the client has its buffers back at once.
///
/// # Invariants
///
/// The buffers' addresses are the kernel's own, and can be read for `'a`.
#[derive(Clone, Copy)]
pub struct Inline<'a>(&'a [Sge]);

impl<'a> Inline<'a> {
    /// The data, piece by piece.
    pub fn pieces(self) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(|sge| sge.length > 0).map(|sge| {
            // SAFETY: By the type's invariant.
            unsafe { slice::from_raw_parts(sge.address as *const u8, sge.length as usize) }
        })
    }

    /// Copies the data to the start of `buffer` and returns its length; `EINVAL` if it is too long.
    pub fn copy_to(self, buffer: &mut [u8]) -> Result<usize> {
        self.pieces().try_fold(0, |done, piece| {
            buffer[done..]
                .get_mut(..piece.len())
                .ok_or(EINVAL)?
                .copy_from_slice(piece);
            Ok(done + piece.len())
        })
    }
}

/// The local side of a transfer.
#[derive(Clone, Copy)]
pub enum Data<'a> {
    /// Registered buffers.
    Buffers(&'a [Sge]),
    /// Bytes to copy.
    Inline(Inline<'a>),
}

/// The queue pair that a datagram goes to.
pub struct Destination<'a, A> {
    /// Its port.
    pub ah: &'a A,
    /// Its number.
    pub qpn: u32,
    /// Its key.
    pub qkey: u32,
}

/// A peer's memory.
#[derive(Clone, Copy)]
pub struct Remote {
    /// The address in the peer's region.
    pub address: u64,
    /// That region's remote key.
    pub key: u32,
}

/// An operand of a masked atomic operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Masked {
    /// The operand.
    pub value: u64,
    /// Its mask.
    pub mask: u64,
}

/// The new contents of a region from [`KernelVerbs::alloc_mr`](crate::KernelVerbs::alloc_mr).
pub struct Registration<'a, M> {
    /// The region.
    pub mr: &'a M,
    /// Its key from now on.
    pub key: u32,
    /// What it allows.
    pub access: AccessFlags,
    /// Its first address.
    pub iova: u64,
    /// Its length in bytes.
    pub length: u64,
    /// The size of its pages.
    pub page_size: u32,
    /// How many pages have been [set](crate::KernelVerbs::set_page).
    pub pages: usize,
}

/// What a send request asks for. Immediate data is in the CPU's byte order.
#[non_exhaustive]
pub enum Op<'a, M> {
    /// Sends a message, with immediate data or without.
    Send(Option<u32>),
    /// Writes a peer's memory, with immediate data or without.
    Write(Remote, Option<u32>),
    /// Reads a peer's memory.
    Read(Remote),
    /// Sends a message that makes its receiver invalidate this key.
    SendInvalidate(u32),
    /// Swaps the second value into a peer's word if that holds the first, and reads what it held.
    CompareSwap(Remote, u64, u64),
    /// Adds to a peer's word, and reads what it held.
    FetchAdd(Remote, u64),
    /// Fills a region.
    Register(Registration<'a, M>),
    /// Empties the region with this key.
    Invalidate(u32),
    /// Something else, such as the core's marker for draining. It can be flushed, but not run.
    Other,
    /// Like [`Op::CompareSwap`], with only the bits of each value's mask.
    MaskedCompareSwap(Remote, Masked, Masked),
    /// Like [`Op::FetchAdd`], with no carry out of the bits of the mask.
    MaskedFetchAdd(Remote, Masked),
}

/// A send request, for a driver whose address handles are `A` and whose regions are `M`.
#[non_exhaustive]
pub struct Send<'a, A, M> {
    /// For the completion, and good for only one. It is not the client's `wr_id`.
    pub id: u64,
    /// What to do.
    pub op: Op<'a, M>,
    /// The local memory.
    pub data: Data<'a>,
    /// On a datagram QP, where a transfer goes.
    pub destination: Option<Destination<'a, A>>,
    /// Whether the client wants a completion on success.
    pub signaled: bool,
    /// Whether the request must wait for earlier reads.
    pub fence: bool,
    /// Whether the receiver should get a solicited event.
    pub solicited: bool,
}

impl<'a, A, M> Send<'a, A, M> {
    /// A signaled request without a destination.
    pub fn new(id: u64, op: Op<'a, M>, data: Data<'a>) -> Self {
        Self {
            id,
            op,
            data,
            destination: None,
            signaled: true,
            fence: false,
            solicited: false,
        }
    }
}

/// A receive.
pub struct Recv<'a> {
    /// For the completion, and good for only one. It is not the client's `wr_id`.
    pub id: u64,
    /// Where the message goes.
    pub buffers: &'a [Sge],
}

/// `struct ib_srd_wr`: a transfer on a [`qp::Type::DriverDatagram`] QP.
///
/// It is declared here because the crate is also built where `efa_verbs.h` is not at hand.
#[repr(C)]
struct SrdWr {
    wr: bindings::ib_send_wr,
    ah: *mut bindings::ib_ah,
    remote_qpn: u32,
    remote_qkey: u32,
}

/// `struct ib_srd_rdma_wr`: a read or a write on such a QP.
#[repr(C)]
struct SrdRdmaWr {
    wr: SrdWr,
    remote_addr: u64,
    rkey: u32,
}

/// A `T` at any address. Clients such as iSER keep their requests in packed structures.
#[repr(C, packed)]
struct Unaligned<T>(T);

/// How many buffers of lists that are not aligned can be copied for one call of a driver.
pub(crate) const COPIES: usize = 32;

/// `None` if the list is not aligned.
///
/// # Safety
///
/// If `count` is positive, `list` points to so many buffers that stay as they are for `'a`.
pub(crate) unsafe fn buffers<'a>(list: *const bindings::ib_sge, count: c_int) -> Option<&'a [Sge]> {
    let list = list.cast::<Sge>();
    match usize::try_from(count) {
        Ok(1..) if !list.is_aligned() => None,
        // SAFETY: The caller vouches for the list, which is aligned. `Sge` has `ib_sge`'s layout.
        Ok(count @ 1..) => Some(unsafe { slice::from_raw_parts(list, count) }),
        _ => Some(&[]),
    }
}

/// The queue that a list is posted to.
#[derive(Clone, Copy)]
pub(crate) struct Queue<'a> {
    pub(crate) outstanding: &'a Outstanding,
    /// The type of its QP.
    pub(crate) kind: u32,
    pub(crate) signal_all: bool,
    pub(crate) in_error: bool,
}

/// Walks a client's list of requests, and remembers where it is for the client's `bad_wr`.
///
/// # Invariants
///
/// `next` is null, or starts a list that a client has posted to `queue`, of a device of `T`. The
/// list and all that it refers to are valid for `'a`, because no request can end while `post`
/// lives. Requests and their lists of buffers need not be aligned.
pub(crate) struct Chain<'a, T, W> {
    next: *const W,
    /// The last request that the driver was given, and its token.
    current: *const W,
    token: Option<u64>,
    /// There was no memory to note `next` in.
    exhausted: bool,
    /// For copies of lists that are not aligned. `None` once that of `next` has not fitted.
    spare: Option<&'a mut [MaybeUninit<Sge>]>,
    queue: Queue<'a>,
    post: &'a Post<'a>,
    _list: PhantomData<&'a T>,
}

impl<'a, T, W> Chain<'a, T, W> {
    /// Has `act` walk a list. If it fails, the request that it had come to is written to `bad`.
    ///
    /// # Safety
    ///
    /// `first` and `queue` satisfy the type's invariant, and `bad` is valid for writes.
    pub(crate) unsafe fn post(
        mut first: *const W,
        queue: Queue<'a>,
        bad: *mut *const W,
        mut act: impl FnMut(&mut Chain<'_, T, W>) -> Result,
    ) -> c_int {
        let post = queue.outstanding.begin_post();
        let (why, culprit) = loop {
            let mut spare = [MaybeUninit::uninit(); COPIES];
            // INVARIANT: The caller vouches for the list.
            let mut chain = Chain {
                next: first,
                current: first,
                token: None,
                exhausted: false,
                spare: Some(&mut spare),
                queue,
                post: &post,
                _list: PhantomData,
            };
            break match (act(&mut chain), chain.token) {
                (Err(why), None) => (why, first),
                (Err(why), Some(token)) => {
                    post.withdraw(token);
                    (why, chain.current)
                }
                (Ok(()), _) if chain.next.is_null() => return 0,
                (Ok(()), Some(_)) if chain.spare.is_none() => {
                    first = chain.next;
                    continue;
                }
                (Ok(()), _) => (if chain.exhausted { ENOMEM } else { EINVAL }, chain.next),
            };
        };
        // SAFETY: The caller vouches for `bad`.
        unsafe { bad.write(culprit) };
        why.to_errno()
    }

    /// The next request as an `R`, or `None` at the list's end.
    ///
    /// # Safety
    ///
    /// The next request, if any, is an `R` or the start of one.
    unsafe fn peek<R>(&self) -> Option<&'a Unaligned<R>> {
        // SAFETY: By the type's invariant and the caller's promise. Any address is aligned for it.
        unsafe { self.next.cast::<Unaligned<R>>().as_ref() }
    }

    /// A request's buffers, or a copy of their list. `None` if there is no room for that.
    ///
    /// # Safety
    ///
    /// As for [`buffers`].
    unsafe fn buffers(&mut self, list: *const bindings::ib_sge, count: c_int) -> Option<&'a [Sge]> {
        // SAFETY: The caller vouches for the list.
        unsafe { buffers(list, count) }.or_else(|| {
            let (copy, rest) = self.spare.take()?.split_at_mut_checked(count as usize)?;
            self.spare = Some(rest);
            for (index, place) in copy.iter_mut().enumerate() {
                // SAFETY: The list has `count` buffers, and `Sge` has the layout of `ib_sge`.
                place.write(unsafe { list.cast::<Sge>().add(index).read_unaligned() });
            }
            // SAFETY: All of `copy` has been written, and it is borrowed for `'a`.
            Some(unsafe { slice::from_raw_parts(copy.as_ptr().cast(), copy.len()) })
        })
    }

    /// Moves on to the next request, after which comes `next`, and returns its token.
    fn advance(&mut self, next: *const W, wr_id: u64, signaled: bool, room: u32) -> Option<u64> {
        let request = Request {
            wr_id,
            room,
            signaled,
            drains: self.queue.in_error,
            ..Default::default()
        };
        let token = self.post.add(request);
        self.exhausted = token.is_err();
        (self.token, self.current, self.next) = (Some(token.ok()?), self.next, next);
        self.token
    }
}

impl<'a, T> Iterator for Chain<'a, T, bindings::ib_recv_wr> {
    type Item = Recv<'a>;

    fn next(&mut self) -> Option<Recv<'a>> {
        // SAFETY: That is the type of the list's requests.
        let wr = unsafe { self.peek::<bindings::ib_recv_wr>() }?;
        // SAFETY: By the type's invariant.
        let buffers = unsafe { self.buffers(wr.0.sg_list, wr.0.num_sge) }?;
        let room = buffers
            .iter()
            .fold(0, |sum: u32, buffer| sum.saturating_add(buffer.length));
        // SAFETY: Any bits are a number, also those of the union's pointer.
        let wr_id = unsafe { wr.0.__bindgen_anon_1.wr_id };
        let id = self.advance(wr.0.next, wr_id, true, room)?;
        Some(Recv { id, buffers })
    }
}

impl<'a, T: Operations> Chain<'a, T, bindings::ib_send_wr> {
    /// Where the next request goes, if it is on a datagram QP and has an address handle.
    ///
    /// # Safety
    ///
    /// The next request is a send, a read or a write, and not the core's marker for draining.
    unsafe fn destination(&self) -> Option<Destination<'a, T::Ah>> {
        let (ah, qpn, qkey) = match qp::Type::try_from(self.queue.kind).ok()? {
            qp::Type::Ud | qp::Type::Gsi => {
                // SAFETY: On these QPs such a request is an `ib_ud_wr`.
                let wr = unsafe { self.peek::<bindings::ib_ud_wr>() }?;
                (wr.0.ah, wr.0.remote_qpn, wr.0.remote_qkey)
            }
            qp::Type::DriverDatagram => {
                // SAFETY: On this QP such a request starts with an `ib_srd_wr`.
                let wr = unsafe { self.peek::<SrdWr>() }?;
                (wr.0.ah, wr.0.remote_qpn, wr.0.remote_qkey)
            }
            _ => return None,
        };
        if ah.is_null() {
            return None;
        }
        // SAFETY: By the type's invariant the handle is one of this device, and live for `'a`.
        let ah = unsafe { AhObject::<T>::data(ah) };
        Some(Destination { ah, qpn, qkey })
    }

    /// Decodes the next request's operation from the structure that it is the start of.
    fn op(&self, wr: &Unaligned<bindings::ib_send_wr>) -> Option<Op<'a, T::Mr>> {
        let remote = || match qp::Type::try_from(self.queue.kind).ok()? {
            qp::Type::Rc | qp::Type::Uc => {
                // SAFETY: On these QPs a read or a write is an `ib_rdma_wr`.
                let wr = unsafe { self.peek::<bindings::ib_rdma_wr>() }?;
                Some(Remote {
                    address: wr.0.remote_addr,
                    key: wr.0.rkey,
                })
            }
            qp::Type::DriverDatagram
                if wr.0.opcode != bindings::ib_wr_opcode_IB_WR_RDMA_WRITE || wr.0.num_sge > 0 =>
            {
                // SAFETY: On this QP every read or write but the drain marker has that layout.
                let wr = unsafe { self.peek::<SrdRdmaWr>() }?;
                Some(Remote {
                    address: wr.0.remote_addr,
                    key: wr.0.rkey,
                })
            }
            _ => None,
        };
        let atomic = || {
            if self.queue.kind != qp::Type::Rc as u32 {
                return None;
            }
            // SAFETY: On an RC QP an atomic operation is an `ib_atomic_wr`.
            let wr = unsafe { self.peek::<bindings::ib_atomic_wr>() }?;
            Some((
                Remote {
                    address: wr.0.remote_addr,
                    key: wr.0.rkey,
                },
                wr,
            ))
        };
        let masked = |value, mask| Masked { value, mask };
        // SAFETY: Both of the union's members are 32-bit numbers.
        let extra = || unsafe { wr.0.ex.imm_data };
        Some(match wr.0.opcode {
            bindings::ib_wr_opcode_IB_WR_SEND => Op::Send(None),
            bindings::ib_wr_opcode_IB_WR_SEND_WITH_IMM => Op::Send(Some(u32::from_be(extra()))),
            bindings::ib_wr_opcode_IB_WR_RDMA_WRITE => Op::Write(remote()?, None),
            bindings::ib_wr_opcode_IB_WR_RDMA_WRITE_WITH_IMM => {
                Op::Write(remote()?, Some(u32::from_be(extra())))
            }
            bindings::ib_wr_opcode_IB_WR_RDMA_READ => Op::Read(remote()?),
            bindings::ib_wr_opcode_IB_WR_SEND_WITH_INV => Op::SendInvalidate(extra()),
            bindings::ib_wr_opcode_IB_WR_ATOMIC_CMP_AND_SWP => {
                atomic().map(|(remote, wr)| Op::CompareSwap(remote, wr.0.compare_add, wr.0.swap))?
            }
            bindings::ib_wr_opcode_IB_WR_ATOMIC_FETCH_AND_ADD => {
                atomic().map(|(remote, wr)| Op::FetchAdd(remote, wr.0.compare_add))?
            }
            bindings::ib_wr_opcode_IB_WR_MASKED_ATOMIC_CMP_AND_SWP => {
                atomic().map(|(remote, wr)| {
                    let compare = masked(wr.0.compare_add, wr.0.compare_add_mask);
                    Op::MaskedCompareSwap(remote, compare, masked(wr.0.swap, wr.0.swap_mask))
                })?
            }
            bindings::ib_wr_opcode_IB_WR_MASKED_ATOMIC_FETCH_AND_ADD => {
                atomic().map(|(remote, wr)| {
                    Op::MaskedFetchAdd(remote, masked(wr.0.compare_add, wr.0.compare_add_mask))
                })?
            }
            bindings::ib_wr_opcode_IB_WR_LOCAL_INV => Op::Invalidate(extra()),
            // SAFETY: This opcode starts an `ib_reg_wr`, whose region is a live one of this device
            // that the client does not map again while it posts.
            bindings::ib_wr_opcode_IB_WR_REG_MR => unsafe {
                let wr = self.peek::<bindings::ib_reg_wr>()?;
                let object = MrObject::<T>::get(wr.0.mr);
                Op::Register(Registration {
                    mr: &object.data,
                    key: wr.0.key,
                    access: AccessFlags::from_verb(wr.0.access),
                    iova: (*wr.0.mr).iova,
                    length: (*wr.0.mr).length,
                    page_size: (*wr.0.mr).page_size,
                    pages: object
                        .extra
                        .as_ref()
                        .map_or(0, |extra| extra.pages.load(Relaxed)),
                })
            },
            _ => return None,
        })
    }
}

impl<'a, T: Operations> Iterator for Chain<'a, T, bindings::ib_send_wr> {
    type Item = Send<'a, T::Ah, T::Mr>;

    fn next(&mut self) -> Option<Self::Item> {
        // SAFETY: That is the type of the list's requests.
        let wr = unsafe { self.peek::<bindings::ib_send_wr>() }?;
        let has = |flag: bindings::ib_send_flags| wr.0.send_flags & flag != 0;
        let signaled = has(bindings::ib_send_flags_IB_SEND_SIGNALED) || self.queue.signal_all;
        // SAFETY: Any bits are a number, also those of the union's pointer.
        let wr_id = unsafe { wr.0.__bindgen_anon_1.wr_id };
        let op = self.op(wr).unwrap_or(Op::Other);
        let transfers = !matches!(op, Op::Register(_) | Op::Invalidate(_) | Op::Other);
        let buffers = if transfers {
            // SAFETY: By the type's invariant. Only a transfer's list need be initialised.
            unsafe { self.buffers(wr.0.sg_list, wr.0.num_sge) }?
        } else {
            &[]
        };
        let destination = if transfers {
            // SAFETY: The request is a transfer, which the marker for draining is not.
            unsafe { self.destination() }
        } else {
            None
        };
        Some(Send {
            id: self.advance(wr.0.next, wr_id, signaled, 0)?,
            op,
            // INVARIANT: With this flag a client gives addresses of its own memory.
            data: if has(bindings::ib_send_flags_IB_SEND_INLINE) {
                Data::Inline(Inline(buffers))
            } else {
                Data::Buffers(buffers)
            },
            destination,
            signaled: has(bindings::ib_send_flags_IB_SEND_SIGNALED),
            fence: has(bindings::ib_send_flags_IB_SEND_FENCE),
            solicited: has(bindings::ib_send_flags_IB_SEND_SOLICITED),
        })
    }
}
