// SPDX-License-Identifier: GPL-2.0

//! The requests that a kernel client's queue has outstanding.
//!
//! A client's `wr_id` is usually a pointer, which the core calls through, and which dangles once
//! its request has ended. So a driver never sees it. It gets a token, which is good for one
//! completion of that request.

use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};

/// Entries are kept in chunks of a page, so that a table can grow where nothing may sleep.
const CHUNK: usize = 128;
/// The parts of a token: its entry, whether that is a receive's, and a serial number.
const INDEX: u64 = (1 << 24) - 1;
const RECEIVE: u64 = 1 << 24;
const SERIAL: u64 = 1 << 25;
/// Ends a list.
const NONE: u32 = u32::MAX;

/// What is kept of a request.
#[derive(Clone, Copy, Default)]
pub(crate) struct Request {
    pub(crate) wr_id: u64,
    /// The size of a receive's buffers.
    pub(crate) room: u32,
    /// Its client expects a completion on success too.
    pub(crate) signaled: bool,
    /// It was posted in the error state, so its client takes its end for that of all before it.
    pub(crate) drains: bool,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    /// 0 while the entry is free.
    token: u64,
    request: Request,
    /// Entries in use are linked in the order of posting, and free ones through `older`.
    older: u32,
    newer: u32,
}

struct Table {
    chunks: KVec<KVec<Entry>>,
    free: u32,
    newest: u32,
    unsignaled: usize,
    /// The last token, without its entry.
    stamp: u64,
}

impl Table {
    fn entry(&mut self, index: u32) -> Option<&mut Entry> {
        let index = index as usize;
        self.chunks.get_mut(index / CHUNK)?.get_mut(index % CHUNK)
    }

    fn grow(&mut self) -> Result {
        let (first, flags) = (self.chunks.len() * CHUNK, GFP_ATOMIC | __GFP_NOWARN);
        if (first + CHUNK) as u64 > INDEX {
            return Err(ENOMEM);
        }
        self.chunks.reserve(1, flags)?;
        self.adopt(KVec::from_elem(Entry::default(), CHUNK, flags)?)
    }

    fn adopt(&mut self, mut chunk: KVec<Entry>) -> Result {
        let (first, mut free) = (self.chunks.len() * CHUNK, self.free);
        for (within, entry) in chunk.iter_mut().enumerate().rev() {
            entry.older = core::mem::replace(&mut free, (first + within) as u32);
        }
        self.chunks.push(chunk, GFP_ATOMIC | __GFP_NOWARN)?;
        self.free = free;
        Ok(())
    }

    /// The entry that `token` is good for.
    fn find(&mut self, token: u64) -> Option<u32> {
        let index = (token & INDEX) as u32;
        (token != 0 && self.entry(index)?.token == token).then_some(index)
    }

    /// Frees an entry that is in use, and returns what it held.
    fn remove(&mut self, index: u32) -> Option<Entry> {
        let free = Entry {
            older: self.free,
            ..Default::default()
        };
        let entry = core::mem::replace(self.entry(index)?, free);
        self.free = index;
        self.unsignaled -= usize::from(!entry.request.signaled);
        if let Some(older) = self.entry(entry.older) {
            older.newer = entry.newer;
        }
        match self.entry(entry.newer) {
            Some(newer) => newer.older = entry.older,
            None => self.newest = entry.older,
        }
        Some(entry)
    }

    /// Forgets the requests from `index` back: `all` of them, or else the unsignaled ones.
    fn forget_from(&mut self, mut index: u32, all: bool) {
        while let Some(&mut entry) = self.entry(index) {
            if !all && self.unsignaled == 0 {
                return;
            }
            if all || !entry.request.signaled {
                self.remove(index);
            }
            index = entry.older;
        }
    }
}

/// A send queue's, a receive queue's or a shared one's.
#[pin_data]
pub(crate) struct Outstanding {
    #[pin]
    table: SpinLockIrq<Table>,
}

impl Outstanding {
    pub(crate) fn new(receives: bool) -> Result<Arc<Self>> {
        let table = Table {
            chunks: KVec::new(),
            free: NONE,
            newest: NONE,
            unsignaled: 0,
            stamp: if receives { RECEIVE } else { 0 },
        };
        Arc::pin_init(
            pin_init!(Self { table <- new_spinlock_irq!(table) }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn is_receive(token: u64) -> bool {
        token & RECEIVE != 0
    }

    /// Makes room for `count` requests, so that posting need not allocate. If this fails, it does.
    pub(crate) fn reserve(&self, count: u32) {
        // One more is taken for a moment by a request that the driver refuses.
        let chunks = (u64::from(count).min(INDEX - CHUNK as u64 * 2) as usize + 1).div_ceil(CHUNK);
        while self.table.lock().chunks.len() < chunks {
            let Ok(chunk) = KVec::from_elem(Entry::default(), CHUNK, GFP_KERNEL) else {
                return;
            };
            if self.table.lock().adopt(chunk).is_err() {
                return;
            }
        }
    }

    /// Notes a request, and returns its token.
    pub(crate) fn add(&self, request: Request) -> Result<u64> {
        let table = &mut *self.table.lock();
        if table.free == NONE {
            table.grow()?;
        }
        // The top bit keeps a token from being 0, however the serial number wraps.
        table.stamp = table.stamp.wrapping_add(SERIAL) | 1 << 63;
        let (index, older) = (table.free, table.newest);
        let entry = Entry {
            token: table.stamp | u64::from(index),
            request,
            older,
            newer: NONE,
        };
        table.free = core::mem::replace(table.entry(index).ok_or(ENOMEM)?, entry).older;
        if let Some(older) = table.entry(older) {
            older.newer = index;
        }
        table.newest = index;
        table.unsignaled += usize::from(!request.signaled);
        Ok(entry.token)
    }

    /// Takes back a request that was refused, and says whether it had not ended by then.
    pub(crate) fn withdraw(&self, token: u64) -> bool {
        let table = &mut *self.table.lock();
        table
            .find(token)
            .and_then(|index| table.remove(index))
            .is_some()
    }

    /// Ends a request, and the earlier ones that its client takes to have ended with it.
    pub(crate) fn complete(&self, token: u64) -> Option<Request> {
        let table = &mut *self.table.lock();
        let Entry { request, older, .. } =
            table.find(token).and_then(|index| table.remove(index))?;
        table.forget_from(older, request.drains);
        Some(request)
    }

    /// The queue has been reset, so its client has all its requests back.
    pub(crate) fn clear(&self) {
        let table = &mut *self.table.lock();
        table.forget_from(table.newest, true);
    }
}
