// SPDX-License-Identifier: GPL-2.0

//! Work completions for kernel clients.

use crate::{
    bindings,
    outstanding::{Outcome, Outstanding, Request},
    qp,
    support,
    Notifier, //
};
use core::mem::MaybeUninit;
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};

c_enum! {
    /// How a request ended.
    #[non_exhaustive]
    Status {
        /// It worked.
        Success = ib_wc_status_IB_WC_SUCCESS,
        /// The message was too long.
        LocalLength = ib_wc_status_IB_WC_LOC_LEN_ERR,
        /// The request does not suit the QP.
        LocalQpOperation = ib_wc_status_IB_WC_LOC_QP_OP_ERR,
        /// A local key gave no access.
        LocalProtection = ib_wc_status_IB_WC_LOC_PROT_ERR,
        /// The QP entered the error state first.
        Flushed = ib_wc_status_IB_WC_WR_FLUSH_ERR,
        /// The peer's answer made no sense.
        BadResponse = ib_wc_status_IB_WC_BAD_RESP_ERR,
        /// The peer found the request invalid.
        RemoteInvalidRequest = ib_wc_status_IB_WC_REM_INV_REQ_ERR,
        /// The remote key gave no access.
        RemoteAccess = ib_wc_status_IB_WC_REM_ACCESS_ERR,
        /// The peer could not carry the request out.
        RemoteOperation = ib_wc_status_IB_WC_REM_OP_ERR,
        /// The peer had no receive, however often it was tried.
        RnrRetryExceeded = ib_wc_status_IB_WC_RNR_RETRY_EXC_ERR,
        /// The peer refused a reliable datagram.
        RemoteInvalidDatagram = ib_wc_status_IB_WC_REM_INV_RD_REQ_ERR,
        /// The peer gave the request up.
        RemoteAborted = ib_wc_status_IB_WC_REM_ABORT_ERR,
        /// The peer did not answer.
        ResponseTimeout = ib_wc_status_IB_WC_RESP_TIMEOUT_ERR,
        /// A key could not be bound, registered or invalidated.
        MemoryManagement = ib_wc_status_IB_WC_MW_BIND_ERR,
        /// A peer's write with immediate data had no access.
        LocalAccess = ib_wc_status_IB_WC_LOC_ACCESS_ERR,
        /// The peer did not answer, however often it was tried.
        RetryExceeded = ib_wc_status_IB_WC_RETRY_EXC_ERR,
        /// Anything else.
        General = ib_wc_status_IB_WC_GENERAL_ERR,
    }
}

c_enum! {
    /// What a request was.
    #[non_exhaustive]
    Opcode {
        /// A send.
        Send = ib_wc_opcode_IB_WC_SEND,
        /// An RDMA write.
        Write = ib_wc_opcode_IB_WC_RDMA_WRITE,
        /// An RDMA read.
        Read = ib_wc_opcode_IB_WC_RDMA_READ,
        /// A compare-and-swap.
        CompareSwap = ib_wc_opcode_IB_WC_COMP_SWAP,
        /// A fetch-and-add.
        FetchAdd = ib_wc_opcode_IB_WC_FETCH_ADD,
        /// A masked compare-and-swap.
        MaskedCompareSwap = ib_wc_opcode_IB_WC_MASKED_COMP_SWAP,
        /// A masked fetch-and-add.
        MaskedFetchAdd = ib_wc_opcode_IB_WC_MASKED_FETCH_ADD,
        /// A fast registration.
        Register = ib_wc_opcode_IB_WC_REG_MR,
        /// A local invalidation.
        Invalidate = ib_wc_opcode_IB_WC_LOCAL_INV,
        /// A receive that a message took.
        Recv = ib_wc_opcode_IB_WC_RECV,
        /// A receive that a write with immediate data took.
        RecvWrite = ib_wc_opcode_IB_WC_RECV_RDMA_WITH_IMM,
    }
}

c_enum! {
    /// The header in the first 40 bytes of a datagram's receive.
    #[non_exhaustive]
    Network {
        /// IPv4's, in the last 20 of them.
        Ipv4 = rdma_network_type_RDMA_NETWORK_IPV4,
        /// IPv6's.
        Ipv6 = rdma_network_type_RDMA_NETWORK_IPV6,
    }
}

/// The end of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The request's id.
    pub id: u64,
    /// What it was.
    pub opcode: Opcode,
    /// How it ended.
    pub status: Status,
    /// The device's own code for that.
    pub vendor_error: u32,
    /// The bytes that arrived.
    pub length: u32,
    /// The sender's immediate data, in the CPU's byte order.
    pub immediate: Option<u32>,
    /// The sender's QP.
    pub source_qpn: u32,
    /// The sender's LID, or what the device has in its place.
    pub source_lid: u32,
    /// The key that the sender has invalidated. There is no immediate data then.
    pub invalidated: Option<u32>,
    /// The datagram's network header.
    pub network: Option<Network>,
    /// The datagram's service level.
    pub service_level: u8,
    /// The datagram's VLAN.
    pub vlan: Option<u16>,
}

impl Completion {
    /// A completion that says nothing more.
    pub fn new(id: u64, opcode: Opcode, status: Status) -> Self {
        Self {
            id,
            opcode,
            status,
            vendor_error: 0,
            length: 0,
            immediate: None,
            source_qpn: 0,
            source_lid: 0,
            invalidated: None,
            network: None,
            service_level: 0,
            vlan: None,
        }
    }
}

/// A completion that a driver has given while its request was still borrowed by a post.
struct Held {
    qp: qp::Ref,
    completion: Completion,
}

/// Polls a kernel client's CQ.
///
/// A completion that has to wait for a post is held here. The driver is not polled meanwhile, so
/// the completions keep their order, and there is never a second one to hold.
#[pin_data]
pub(crate) struct Poller {
    /// The address of the CQ, to be compared.
    cq: usize,
    notifier: Arc<Notifier>,
    /// Locked for the whole of a poll.
    #[pin]
    held: SpinLockIrq<Option<Held>>,
}

impl Poller {
    pub(crate) fn new(
        cq: *mut bindings::ib_cq,
        notifier: &Arc<Notifier>,
    ) -> Result<Pin<KBox<Self>>> {
        let poller = pin_init!(Self {
            cq: cq.addr(),
            notifier: notifier.clone(),
            held <- new_spinlock_irq!(None),
        });
        KBox::pin_init(poller, GFP_KERNEL)
    }

    /// The queue of `qp` that `id` would be of, if that completes on this CQ.
    fn queue_of<'a>(&self, qp: &'a qp::Ref, id: u64) -> Option<&'a Outstanding> {
        qp.0.extra.as_deref()?.of_token(id, self.cq)
    }

    /// Fills the start of `room` with the held completion and then those that `poll_driver` gives,
    /// and returns their number.
    pub(crate) fn poll(
        &self,
        room: &mut [MaybeUninit<bindings::ib_wc>],
        poll_driver: impl FnOnce(&mut Completions<'_>) -> Result,
    ) -> Result<usize> {
        let mut held = self.held.lock();
        let earlier = held.take();
        let mut completions = Completions {
            room,
            filled: 0,
            poller: self,
            held: &mut held,
        };
        if let Some(Held { qp, completion }) = earlier {
            // The request may have been refused since, or its QP reset. That is nothing to warn of.
            let _ = completions.try_push(&qp, &completion);
        }
        if completions.is_full() {
            return Ok(completions.filled);
        }
        match poll_driver(&mut completions) {
            Err(why) if completions.filled == 0 => Err(why),
            _ => Ok(completions.filled),
        }
    }

    /// Whether a client that has just armed the CQ should poll it again.
    ///
    /// While a completion waits for a post, the answer is no, and the client is notified when that
    /// post returns. An interrupt handler that polled until then would never let the post go on.
    pub(crate) fn has_missed(&self, driver_has_more: bool) -> bool {
        let held = self.held.lock();
        let Some(Held { qp, completion }) = &*held else {
            return driver_has_more;
        };
        match self.queue_of(qp, completion.id) {
            Some(queue) => !queue.must_wait(completion.id, &self.notifier),
            None => true,
        }
    }
}

/// A client's room for completions.
///
/// # Examples
///
/// ```
/// use rdma::wc::{Completion, Completions, Opcode, Status};
///
/// /// The body of a `poll_cq`. `next` takes the id and the length of a receive off the device's
/// /// ring.
/// fn poll(
///     qp: &rdma::qp::Ref,
///     out: &mut Completions<'_>,
///     mut next: impl FnMut() -> Option<(u64, u32)>,
/// ) {
///     while !out.is_full() {
///         let Some((id, length)) = next() else { return };
///         let mut completion = Completion::new(id, Opcode::Recv, Status::Success);
///         completion.length = length;
///         out.push(qp, &completion);
///     }
/// }
/// ```
pub struct Completions<'a> {
    room: &'a mut [MaybeUninit<bindings::ib_wc>],
    filled: usize,
    poller: &'a Poller,
    held: &'a mut Option<Held>,
}

impl Completions<'_> {
    /// Whether there is no more room. Ask after each push: any one may take all that is left.
    pub fn is_full(&self) -> bool {
        self.filled == self.room.len() || self.held.is_some()
    }

    /// Adds a completion of `qp`. It is dropped if that QP is destroyed, or if there is no room.
    ///
    /// It is also dropped unless its id is that of an outstanding request of `qp` which completes
    /// on this CQ. A request is no longer outstanding once it has been refused, once its QP has
    /// been reset, and, if it is unsignaled, once a later one has ended. A QP can take no
    /// receive from its SRQ before it has first been modified.
    ///
    /// If the post of that request or of an earlier one of its queue is still running, the client
    /// gets the completion only when that post has returned.
    pub fn push(&mut self, qp: &qp::Ref, completion: &Completion) {
        if self.try_push(qp, completion).is_err() && support::may_log() {
            pr_warn!("dropped a completion that ends no outstanding request\n");
        }
    }

    /// `ENOENT` if the completion ends no outstanding request.
    fn try_push(&mut self, qp: &qp::Ref, completion: &Completion) -> Result {
        let raw_qp = qp.0.raw();
        if self.is_full() || raw_qp.is_null() {
            return Ok(());
        }
        let queue = self.poller.queue_of(qp, completion.id).ok_or(ENOENT)?;
        match queue.complete(completion.id, &self.poller.notifier) {
            Outcome::Ended(request) => self.write(raw_qp, &request, completion),
            Outcome::Borrowed => {
                *self.held = Some(Held {
                    qp: qp.clone(),
                    completion: *completion,
                });
            }
            Outcome::Unknown => return Err(ENOENT),
        }
        Ok(())
    }

    /// Gives the client the completion of a request that has ended, if it expects one.
    fn write(&mut self, qp: *mut bindings::ib_qp, request: &Request, completion: &Completion) {
        let Some(place) = self.room.get_mut(self.filled) else {
            return;
        };
        let mut completion = *completion;
        if completion.status == Status::Success {
            // Such a request need not have a `wr_cqe`.
            if !request.signaled {
                return;
            }
            // The client would read beyond its buffers.
            if Outstanding::is_receive(completion.id)
                && completion.opcode != Opcode::RecvWrite
                && completion.length > request.room
            {
                completion.status = Status::General;
            }
        }
        // SAFETY: A work completion holds integers and raw pointers.
        let wc = place.write(unsafe { core::mem::zeroed() });
        wc.__bindgen_anon_1.wr_id = request.wr_id;
        wc.qp = qp;
        wc.opcode = completion.opcode as u32;
        wc.status = completion.status as u32;
        wc.vendor_err = completion.vendor_error;
        wc.byte_len = completion.length;
        wc.src_qp = completion.source_qpn;
        wc.slid = completion.source_lid;
        if let Some(immediate) = completion.immediate {
            wc.ex.imm_data = immediate.to_be();
            wc.wc_flags = bindings::ib_wc_flags_IB_WC_WITH_IMM as i32;
        } else if let Some(key) = completion.invalidated {
            wc.ex.invalidate_rkey = key;
            wc.wc_flags = bindings::ib_wc_flags_IB_WC_WITH_INVALIDATE as i32;
        }
        if let Some(network) = completion.network {
            (wc.network_hdr_type, wc.sl, wc.port_num) =
                (network as u8, completion.service_level, 1);
            wc.wc_flags |= (bindings::ib_wc_flags_IB_WC_GRH
                | bindings::ib_wc_flags_IB_WC_WITH_NETWORK_HDR_TYPE)
                as i32;
        }
        if let Some(vlan) = completion.vlan {
            wc.vlan_id = vlan;
            wc.wc_flags |= bindings::ib_wc_flags_IB_WC_WITH_VLAN as i32;
        }
        self.filled += 1;
    }
}
