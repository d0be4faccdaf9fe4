// SPDX-License-Identifier: GPL-2.0

//! Device objects that several verbs objects share.

use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex}, //
};

/// A key's value, and how many leases have it. Values are made and dropped under this lock, so two
/// for one key never exist at once, and other keys do not wait for the device meanwhile.
type Slot<V> = Arc<Mutex<(Option<V>, usize)>>;

/// The slots, each with the number of leases that know of it.
type Slots<K, V> = Arc<Mutex<RBTree<K, (Slot<V>, usize)>>>;

/// Holds at most one `V` for each key, for as long as the key has a [`Lease`].
pub(crate) struct Shared<K, V>(Slots<K, V>);

pub(crate) struct Lease<K: Ord + Unpin, V: Unpin> {
    slots: Slots<K, V>,
    key: K,
    slot: Slot<V>,
}

impl<K: Ord + Copy + Unpin, V: Unpin> Shared<K, V> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(Arc::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL)?))
    }

    fn find(&self, key: K) -> Result<Slot<V>> {
        let mut slots = self.0.lock();
        if slots.get(&key).is_none() {
            let slot = Arc::pin_init(new_mutex!((None, 0)), GFP_KERNEL)?;
            slots.try_create_and_insert(key, (slot, 0), GFP_KERNEL)?;
        }
        let (slot, finders) = slots.get_mut(&key).ok_or(ENOENT)?;
        *finders += 1;
        Ok(slot.clone())
    }

    /// Returns a lease on the value of `key`, which `make` makes if need be, and what `read` finds.
    pub(crate) fn lease<R>(
        &self,
        key: K,
        make: impl FnOnce() -> Result<V>,
        read: impl FnOnce(&V) -> Result<R>,
    ) -> Result<(Lease<K, V>, R)> {
        let lease = Lease {
            slots: self.0.clone(),
            key,
            slot: self.find(key)?,
        };
        let found = {
            let (value, leases) = &mut *lease.slot.lock();
            *leases += 1;
            read(match value {
                Some(value) => value,
                None => value.insert(make()?),
            })?
        };
        Ok((lease, found))
    }
}

impl<K: Ord + Unpin, V: Unpin> Lease<K, V> {
    /// Drops the value if this is its only lease and `destroy` succeeds. The lease must go next.
    pub(crate) fn try_release(&self, destroy: impl FnOnce(&V) -> Result) -> Result {
        if let (value @ Some(_), 1) = &mut *self.slot.lock() {
            value.as_ref().map_or(Ok(()), destroy)?;
            *value = None;
        }
        Ok(())
    }
}

impl<K: Ord + Unpin, V: Unpin> Drop for Lease<K, V> {
    fn drop(&mut self) {
        {
            let (value, leases) = &mut *self.slot.lock();
            *leases -= 1;
            if *leases == 0 {
                *value = None;
            }
        }
        let mut slots = self.slots.lock();
        if let Some((_, finders)) = slots.get_mut(&self.key) {
            *finders -= 1;
            if *finders == 0 {
                slots.remove(&self.key);
            }
        }
    }
}
