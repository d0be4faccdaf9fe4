// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The commands that make, change and destroy objects.
//!
//! The layouts follow `drivers/infiniband/hw/efa/efa_admin_cmds_defs.h`.

use super::{AhId, Buffer, Command, CqId, EqId, Key, Opcode, PdId, QpHandle, Qpn, UarId};
use crate::{page_list::INLINE_PAGES, Field, Split64};

commands! {
    AllocPd -> PdId,
    DeallocPd -> (),
    AllocUar -> UarId,
    DeallocUar -> (),
    CreateAh -> AhId,
    DestroyAh -> (),
    RegMr -> MrCreated,
    AllocMr -> MrCreated,
    DeregMr -> (),
    CreateEq -> EqId,
    DestroyEq -> (),
    CreateCq -> CqCreated,
    DestroyCq -> (),
    CreateQp -> QpCreated,
    ModifyQp -> (),
    QueryQp -> QpAttributes,
    DestroyQp -> (),
}

/// The bits of a memory region's permissions.
pub mod access {
    /// The device may write for a receive or a read.
    pub const LOCAL_WRITE: u8 = 1 << 0;
    /// Peers may write.
    pub const REMOTE_WRITE: u8 = 1 << 1;
    /// Peers may read.
    pub const REMOTE_READ: u8 = 1 << 2;
    /// All that are defined.
    pub const ALL: u8 = LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ;
}

codes! {
    /// A queue pair's transport.
    Transport(u8) {
        Ud = 1,
        Srd = 2,
    }

    /// A queue pair's state, numbered as in verbs.
    QpState(u32) {
        Reset = 0,
        Init = 1,
        Rtr = 2,
        Rts = 3,
        Sqd = 4,
        Sqe = 5,
        Error = 6,
    }
}

layout! {
    /// Makes a protection domain.
    AllocPd[0] {}

    /// Destroys a protection domain.
    DeallocPd[2] {
        pd: PdId,
    }

    /// Makes a user access region.
    AllocUar[0] {}

    /// Destroys a user access region.
    DeallocUar[2] {
        uar: UarId,
    }

    /// Makes an address handle. A domain may have only one for each address.
    CreateAh[18] {
        gid: [u8; 16],
        pd: PdId,
    }

    /// Destroys an address handle.
    DestroyAh[4] {
        ah: AhId,
        pd: PdId,
    }

    /// Registers memory.
    RegMr[60] {
        pd: PdId,
        reserved: u16,
        /// An inline page list, or a [`Buffer`] if the submission says so.
        pages: [Split64; INLINE_PAGES],
        length: Split64,
        /// 0 makes a region without pages, whose addresses are DMA addresses.
        page_shift: u8,
        /// Bits of [`access`].
        access: u8,
        reserved2: u16,
        /// Redundant, and may be 0.
        page_count: u32,
        iova: Split64,
    }

    /// Makes an empty memory region, for send descriptors to fill and invalidate.
    AllocMr[8] {
        pd: PdId,
        reserved: u16,
        max_pages: u32,
    }

    /// The reply to [`RegMr`] and [`AllocMr`].
    MrCreated[12] {
        lkey: Key,
        rkey: Key,
        /// A bit for each valid element of `interconnects`.
        validity: u8,
        /// The path to the memory for receives, for reads, and for incoming writes.
        interconnects: [u8; 3],
    }

    /// Destroys a memory region.
    DeregMr[4] {
        lkey: Key,
    }

    /// Makes an event queue.
    CreateEq[16] {
        depth: u16,
        vector: u8,
        entry_words: u8,
        base: Split64,
        /// Must be [`CreateEq::COMPLETION_EVENTS`].
        events: u32,
    }

    /// Destroys an event queue.
    DestroyEq[2] {
        eq: EqId,
    }

    /// Makes a completion queue: `sub_cqs` rings of `depth` entries, one after the other.
    CreateCq[24] {
        /// [`CreateCq::INTERRUPTS`].
        mode: u8,
        /// [`CreateCq::ENTRY_WORDS`] and the flags after it.
        entry: u8,
        depth: u16,
        eq: EqId,
        reserved: u16,
        base: Split64,
        /// Only for rings at a virtual address.
        lkey: Key,
        sub_cqs: u16,
        uar: UarId,
    }

    /// The reply to [`CreateCq`].
    CqCreated[12] {
        cq: CqId,
        depth: u16,
        /// An offset in the doorbell BAR.
        doorbell: u32,
        /// [`CqCreated::HAS_DOORBELL`].
        flags: u32,
    }

    /// Destroys a completion queue.
    DestroyCq[2] {
        cq: CqId,
    }

    /// Makes a queue pair.
    CreateQp[56] {
        pd: PdId,
        /// A [`Transport`].
        transport: u8,
        /// [`CreateQp::UNSOLICITED_WRITES`] and [`CreateQp::WIDE_IDS`].
        flags: u8,
        /// Unused: send descriptors live in the device.
        sq_base: Split64,
        rq_base: Split64,
        send_cq: u32,
        recv_cq: u32,
        /// Only for rings at a virtual address.
        ring_keys: [Key; 2],
        /// If that is 128 times `sq_depth`, the descriptors are wide ones.
        sq_bytes: u32,
        sq_depth: u32,
        rq_bytes: u32,
        rq_depth: u32,
        uar: UarId,
        service_level: u8,
        reserved: u8,
    }

    /// The reply to [`CreateQp`].
    QpCreated[24] {
        handle: QpHandle,
        qpn: Qpn,
        reserved: u16,
        send_sub_cq: u16,
        recv_sub_cq: u16,
        /// An offset in the doorbell BAR.
        sq_doorbell: u32,
        /// An offset in the doorbell BAR.
        rq_doorbell: u32,
        /// An offset in the descriptor BAR.
        sq_offset: u32,
    }

    /// Changes the attributes of a queue pair that `mask` names.
    ModifyQp[28] {
        mask: u32,
        handle: QpHandle,
        state: u32,
        current_state: u32,
        qkey: u32,
        sq_psn: u32,
        notify_drained: u8,
        rnr_retry: u8,
        reserved: u16,
    }

    /// Reads a queue pair's attributes.
    QueryQp[4] {
        handle: QpHandle,
    }

    /// The reply to [`QueryQp`].
    QpAttributes[16] {
        state: u32,
        qkey: u32,
        sq_psn: u32,
        draining: u8,
        rnr_retry: u8,
        reserved: u16,
    }

    /// Destroys a queue pair.
    DestroyQp[4] {
        handle: QpHandle,
    }
}

impl RegMr {
    /// Puts `buffer` in place of the inline list.
    pub fn set_buffer(&mut self, buffer: Buffer) {
        let [low, high] = buffer.address.halves();
        self.pages[0] = Split64::from_halves(buffer.length, low);
        self.pages[1] = Split64::from_halves(high, 0);
    }

    /// Reads the inline list as a buffer.
    pub fn buffer(&self) -> Buffer {
        let ([length, low], [high, _]) = (self.pages[0].halves(), self.pages[1].halves());
        Buffer {
            length,
            address: Split64::from_halves(low, high),
        }
    }
}

impl CreateEq {
    /// The queue takes completion events.
    pub const COMPLETION_EVENTS: u32 = 1 << 0;
}

impl CreateCq {
    /// The queue can be armed, and reports to `eq`.
    pub const INTERRUPTS: u8 = 1 << 5;
    /// The size of an entry in 32-bit words: 4 or 8.
    pub const ENTRY_WORDS: Field = Field::new(4, 0);
    /// Receives from unknown senders carry the sender's address. Needs 8 words.
    pub const SOURCE_GID: u8 = 1 << 5;
    /// Send completions carry ids of 64 bits.
    pub const WIDE_IDS: u8 = 1 << 6;
}

impl CqCreated {
    /// `doorbell` is valid.
    pub const HAS_DOORBELL: u32 = 1 << 0;
}

impl CreateQp {
    /// Incoming writes with immediate data consume no receive.
    pub const UNSOLICITED_WRITES: u8 = 1 << 2;
    /// Send requests have ids of 64 bits. Their CQ must have such ids too.
    pub const WIDE_IDS: u8 = 1 << 3;
}

impl ModifyQp {
    /// Sets `state`.
    pub const STATE: u32 = 1 << 0;
    /// The transition starts from `current_state`.
    pub const CURRENT_STATE: u32 = 1 << 1;
    /// Sets `qkey`.
    pub const QKEY: u32 = 1 << 2;
    /// Sets `sq_psn`.
    pub const SQ_PSN: u32 = 1 << 3;
    /// Sets `notify_drained`.
    pub const NOTIFY_DRAINED: u32 = 1 << 4;
    /// Sets `rnr_retry`.
    pub const RNR_RETRY: u32 = 1 << 5;
    /// All that are defined.
    pub const ALL: u32 = (1 << 6) - 1;
    /// The retry count that means for ever.
    pub const RNR_FOREVER: u8 = 7;
}
