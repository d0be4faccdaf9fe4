// SPDX-License-Identifier: GPL-2.0

//! The work requests (WRs) that are outstanding on a kernel client's queue.
//!
//! Recording them protects a kernel client from a faulty driver in two ways.
//!
//! A client's `wr_id` is usually a pointer to a `struct ib_cqe`. The RDMA core calls that
//! structure's `done` function, and the pointer dangles once the WR has completed. So a driver
//! never sees a `wr_id`. It gets a *token*, which is valid for one completion of that WR.
//!
//! A driver borrows a WR's SGEs, inline data, AH and MR until its post verb returns, but the client
//! may free them as soon as the WR completes. So no WR completes while its [`Post`], the call of
//! the post verb, is running. Nor does a later WR of the same queue, whose completion can imply
//! that of the earlier ones.

mod table;

use super::notifier::Notifier;
use core::cell::Cell;
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};
use table::Table;

/// The kind of queue that a WR is posted to. An SRQ is a receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QueueKind {
    Send,
    Recv,
}

impl QueueKind {
    /// Returns the kind of queue that has issued `token`, if the token is genuine.
    pub(crate) fn of_token(token: u64) -> Self {
        if token & table::TOKEN_RECV != 0 {
            Self::Recv
        } else {
            Self::Send
        }
    }
}

/// What this crate remembers of an outstanding WR.
#[derive(Clone, Copy, Default)]
pub(crate) struct WrRecord {
    /// The client's ID of the WR.
    pub(crate) wr_id: u64,
    /// The total length of a receive's SGEs.
    pub(crate) recv_length: u32,
    /// Whether the client expects a completion even if the WR succeeds.
    pub(crate) signaled: bool,
    /// Whether the WR was posted in the error state. A client drains a queue that way, and takes
    /// the WR's completion to mean that all earlier WRs have completed.
    pub(crate) drains: bool,
    /// Whether the WR is the first of a post that is still running. Only [`Post`] sets this.
    pub(crate) starts_post: bool,
}

/// The result of a driver's attempt to complete a WR.
pub(crate) enum Outcome {
    /// The WR has completed, and is no longer outstanding.
    Completed(WrRecord),
    /// The WR cannot complete until a running post has returned.
    Borrowed,
    /// The token does not stand for an outstanding WR.
    Unknown,
}

/// The outstanding WRs of one send queue, receive queue or SRQ.
#[pin_data]
pub(crate) struct Outstanding {
    #[pin]
    table: SpinLockIrq<Table>,
}

impl Outstanding {
    pub(crate) fn new(kind: QueueKind) -> Result<Arc<Self>> {
        let table = Table::new(kind)?;
        Arc::pin_init(
            pin_init!(Self { table <- new_spinlock_irq!(table) }),
            GFP_KERNEL,
        )
    }

    /// Allocates room for `max_wr` WRs, in page-sized chunks, so that posting need not allocate.
    ///
    /// A failure is not reported: a post then allocates what it needs, with `GFP_ATOMIC`.
    pub(crate) fn reserve(&self, max_wr: u32) {
        let wanted_chunks = table::chunks_for(max_wr);
        while self.table.lock().chunk_count() < wanted_chunks {
            let Ok(chunk) = table::new_chunk(GFP_KERNEL) else {
                return;
            };
            let added = self.table.lock().add_chunk(chunk);
            if added.is_err() {
                return;
            }
        }
    }

    /// Begins a client's post, which runs until the result is dropped.
    pub(crate) fn begin_post(&self) -> Post<'_> {
        Post {
            outstanding: self,
            first_token: Cell::new(None),
        }
    }

    /// Completes a WR, and forgets the earlier unsignaled WRs, which get no completion of their
    /// own. If the WR drains the queue (see [`WrRecord::drains`]), all earlier WRs are forgotten.
    ///
    /// After [`Outcome::Borrowed`], `waiter` is notified when it is worth trying again.
    pub(crate) fn complete(&self, token: u64, waiter: &Arc<Notifier>) -> Outcome {
        let mut table = self.table.lock();
        let Some(index) = table.find(token) else {
            return Outcome::Unknown;
        };
        if table.is_borrowed(index) {
            table.add_waiter(waiter);
            return Outcome::Borrowed;
        }
        match table.complete(index) {
            Some(record) => Outcome::Completed(record),
            None => Outcome::Unknown,
        }
    }

    /// Returns whether [`Self::complete`] would give [`Outcome::Borrowed`] for `token`.
    ///
    /// If so, `waiter` is notified when it is worth trying again.
    pub(crate) fn wait_if_borrowed(&self, token: u64, waiter: &Arc<Notifier>) -> bool {
        let mut table = self.table.lock();
        let Some(index) = table.find(token) else {
            return false;
        };
        let is_borrowed = table.is_borrowed(index);
        if is_borrowed {
            table.add_waiter(waiter);
        }
        is_borrowed
    }

    /// Forgets every WR. The queue has been reset, so the client may free them all.
    pub(crate) fn clear(&self) {
        self.table.lock().clear();
    }
}

/// One call of a post verb. The WRs that it adds cannot complete until it is dropped.
pub(crate) struct Post<'a> {
    outstanding: &'a Outstanding,
    /// The token of the WR that this post has marked with `starts_post`.
    first_token: Cell<Option<u64>>,
}

impl Post<'_> {
    /// Records a WR as outstanding, and returns its token.
    pub(crate) fn add(&self, mut record: WrRecord) -> Result<u64> {
        let mut table = self.outstanding.table.lock();
        // A reset on another thread can have removed the post's first WR. The new WR then becomes
        // the first.
        let first_index = self.first_token.get().and_then(|token| table.find(token));
        record.starts_post = first_index.is_none();
        let token = table.add(record)?;
        if record.starts_post {
            self.first_token.set(Some(token));
        }
        Ok(token)
    }

    /// Forgets a WR that the driver has refused.
    pub(crate) fn withdraw(&self, token: u64) {
        let mut table = self.outstanding.table.lock();
        if let Some(index) = table.find(token) {
            table.remove(index);
        }
    }
}

impl Drop for Post<'_> {
    fn drop(&mut self) {
        if let Some(first_token) = self.first_token.get() {
            self.outstanding.table.lock().end_post(first_token);
        }
    }
}
