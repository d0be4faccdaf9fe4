// SPDX-License-Identifier: GPL-2.0

//! The requests that a kernel client's queue has outstanding.
//!
//! A client's `wr_id` is usually a pointer, which the core calls through, and which dangles once
//! its request has ended. So a driver never sees it. It gets a token, which is good for one
//! completion of that request.
//!
//! A driver borrows a request's buffer list, inline data, address handle and region until its post
//! returns, and the client may free them all as soon as the request ends. So no request ends while
//! its [`Post`] is running, nor does a later one of that queue, whose end can imply the earlier's.

use crate::Notifier;
use core::cell::Cell;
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
    /// It is the first of a post that is still running. Only [`Post`] sets this.
    pub(crate) starts_post: bool,
}

/// What has come of a driver's attempt to end a request.
pub(crate) enum Outcome {
    Ended(Request),
    /// It cannot end before a running post has returned.
    Borrowed,
    /// The token is not that of an outstanding request.
    Unknown,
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
    /// The number of requests that have `starts_post`.
    running_posts: usize,
    /// The CQs that hold a completion back until a post returns.
    waiters: KVec<Arc<Notifier>>,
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
        self.running_posts -= usize::from(entry.request.starts_post);
        if let Some(older) = self.entry(entry.older) {
            older.newer = entry.newer;
        }
        match self.entry(entry.newer) {
            Some(newer) => newer.older = entry.older,
            None => self.newest = entry.older,
        }
        Some(entry)
    }

    /// Whether a post that is still running began with the request at `index` or an earlier one.
    fn is_borrowed(&mut self, mut index: u32) -> bool {
        if self.running_posts == 0 {
            return false;
        }
        while let Some(entry) = self.entry(index) {
            if entry.request.starts_post {
                return true;
            }
            index = entry.older;
        }
        false
    }

    /// Whether the request at `index` cannot end yet. If so, `waiter` is notified when it may.
    fn must_wait(&mut self, index: u32, waiter: &Arc<Notifier>) -> bool {
        if !self.is_borrowed(index) {
            return false;
        }
        if self.waiters.iter().any(|other| Arc::ptr_eq(other, waiter)) {
            return true;
        }
        // Only an SRQ has more waiters than there is room for from the start.
        if self
            .waiters
            .push(waiter.clone(), GFP_ATOMIC | __GFP_NOWARN)
            .is_err()
        {
            // The CQ's client then polls again and again, which is slow but loses nothing.
            waiter.notify_later();
        }
        true
    }

    /// Notes a request, and returns its token.
    fn add(&mut self, request: Request) -> Result<u64> {
        if self.free == NONE {
            self.grow()?;
        }
        // The top bit keeps a token from being 0, however the serial number wraps.
        self.stamp = self.stamp.wrapping_add(SERIAL) | 1 << 63;
        let index = self.free;
        let entry = Entry {
            token: self.stamp | u64::from(index),
            request,
            older: self.newest,
            newer: NONE,
        };
        self.free = core::mem::replace(self.entry(index).ok_or(ENOMEM)?, entry).older;
        if let Some(older) = self.entry(entry.older) {
            older.newer = index;
        }
        self.newest = index;
        self.unsignaled += usize::from(!request.signaled);
        self.running_posts += usize::from(request.starts_post);
        Ok(entry.token)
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
            running_posts: 0,
            waiters: KVec::with_capacity(1, GFP_KERNEL)?,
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

    /// Begins a client's post, which lasts until the result is dropped.
    pub(crate) fn begin_post(&self) -> Post<'_> {
        Post {
            outstanding: self,
            first_token: Cell::new(None),
        }
    }

    /// Ends a request, and the earlier ones that its client takes to have ended with it.
    ///
    /// After [`Outcome::Borrowed`], `waiter` is notified when it is worth trying again.
    pub(crate) fn complete(&self, token: u64, waiter: &Arc<Notifier>) -> Outcome {
        let table = &mut *self.table.lock();
        let Some(index) = table.find(token) else {
            return Outcome::Unknown;
        };
        if table.must_wait(index, waiter) {
            return Outcome::Borrowed;
        }
        let Some(Entry { request, older, .. }) = table.remove(index) else {
            return Outcome::Unknown;
        };
        table.forget_from(older, request.drains);
        Outcome::Ended(request)
    }

    /// Whether [`Self::complete`] would give [`Outcome::Borrowed`]. `waiter` is treated alike.
    pub(crate) fn must_wait(&self, token: u64, waiter: &Arc<Notifier>) -> bool {
        let table = &mut *self.table.lock();
        table
            .find(token)
            .is_some_and(|index| table.must_wait(index, waiter))
    }

    /// The queue has been reset, so its client has all its requests back.
    pub(crate) fn clear(&self) {
        let table = &mut *self.table.lock();
        table.forget_from(table.newest, true);
    }
}

/// A client's call to post. The requests that it adds cannot end until it is dropped.
pub(crate) struct Post<'a> {
    outstanding: &'a Outstanding,
    /// That of its request which has `starts_post`.
    first_token: Cell<Option<u64>>,
}

impl Post<'_> {
    /// Notes a request, and returns its token.
    pub(crate) fn add(&self, mut request: Request) -> Result<u64> {
        let table = &mut *self.outstanding.table.lock();
        // A reset on another thread can have taken the first request away.
        let first = self.first_token.get().and_then(|token| table.find(token));
        request.starts_post = first.is_none();
        let token = table.add(request)?;
        if request.starts_post {
            self.first_token.set(Some(token));
        }
        Ok(token)
    }

    /// Takes back a request that the driver has refused.
    pub(crate) fn withdraw(&self, token: u64) {
        let table = &mut *self.outstanding.table.lock();
        if let Some(index) = table.find(token) {
            table.remove(index);
        }
    }
}

impl Drop for Post<'_> {
    fn drop(&mut self) {
        let Some(token) = self.first_token.get() else {
            return;
        };
        let table = &mut *self.outstanding.table.lock();
        if let Some(first) = table.find(token).and_then(|index| table.entry(index)) {
            first.request.starts_post = false;
            table.running_posts -= 1;
        }
        while let Some(waiter) = table.waiters.pop() {
            waiter.notify_later();
        }
    }
}
