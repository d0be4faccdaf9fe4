// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The queues whose requests complete on a CQ. A cookie is an index into the CQ's table of them.

use super::Cq;
use crate::{
    error::{ENOMEM, Result},
    object::Held,
    qp::Ledger,
    srq::SharedQueue,
};
use std::ptr::NonNull;

#[derive(Clone, Copy)]
pub(crate) enum Source {
    Sends(NonNull<Ledger>),
    Receives(NonNull<Ledger>),
    Shared(NonNull<SharedQueue>),
}

enum Entry {
    Used(Source),
    /// With the next free cookie.
    Free(Option<u32>),
}

/// Every source in it is alive, by the promise made to [`Subscription::new`].
#[derive(Default)]
pub(super) struct Sources {
    entries: Vec<Entry>,
    free: Option<u32>,
}

impl Sources {
    fn insert(&mut self, source: Source) -> Result<u32> {
        if let Some(cookie) = self.free {
            if let Some(entry @ &mut Entry::Free(next)) = self.entries.get_mut(cookie as usize) {
                (*entry, self.free) = (Entry::Used(source), next);
                return Ok(cookie);
            }
        }
        let cookie = self.entries.len().try_into().map_err(|_| ENOMEM)?;
        self.entries.try_reserve(1)?;
        self.entries.push(Entry::Used(source));
        Ok(cookie)
    }

    fn remove(&mut self, cookie: u32) {
        if let Some(entry) = self.entries.get_mut(cookie as usize) {
            *entry = Entry::Free(self.free.replace(cookie));
        }
    }

    /// Ends the request with this tag. Returns its `wr_id` and whether it is a receive, or `None`
    /// if there is no such request.
    #[inline(always)]
    pub(super) fn complete(&self, cookie: u32, tag: u32) -> Option<(u64, bool)> {
        let Entry::Used(source) = self.entries.get(cookie as usize)? else {
            return None;
        };
        // SAFETY: The type's invariant.
        unsafe {
            match source {
                Source::Sends(ledger) => Some((ledger.as_ref().complete(tag)?, false)),
                Source::Receives(ledger) => Some((ledger.as_ref().complete(tag)?, true)),
                Source::Shared(queue) => Some((queue.as_ref().complete(tag)?, true)),
            }
        }
    }
}

/// A source's place in a CQ. Dropping it takes the source's unread completions along.
pub(crate) struct Subscription {
    cq: Held<Cq>,
    cookie: u32,
}

impl Subscription {
    /// # Safety
    ///
    /// The source outlives the result, which is not leaked.
    pub(crate) unsafe fn new(cq: &Cq, source: Source) -> Result<Self> {
        let cookie = cq.reader.lock().sources.insert(source)?;
        Ok(Self {
            cq: Held::new(cq),
            cookie,
        })
    }

    pub(crate) fn cookie(&self) -> u32 {
        self.cookie
    }

    /// Drops the source's unread completions. The device must be making no more.
    pub(crate) fn purge(&self) {
        self.cq.reader.lock().purge(self.cookie);
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut reader = self.cq.reader.lock();
        reader.purge(self.cookie);
        reader.sources.remove(self.cookie);
    }
}
