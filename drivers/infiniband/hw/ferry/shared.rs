// SPDX-License-Identifier: GPL-2.0

//! Device objects that several verbs objects share.

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{new_mutex, Arc, Mutex}, //
};

/// Holds at most one `V` for each key, for as long as the key has a [`Lease`].
///
/// Values are made and dropped under the lock, so two for one key never exist at once.
pub(crate) struct Shared<K, V>(Arc<Mutex<RBTree<K, (V, usize)>>>);

pub(crate) struct Lease<K: Ord + Unpin, V: Unpin> {
    shared: Shared<K, V>,
    key: K,
}

impl<K: Ord + Copy + Unpin, V: Unpin> Shared<K, V> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(Arc::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL)?))
    }

    /// Returns a lease on the value of `key`, which `make` makes if need be, and what `read` finds.
    pub(crate) fn lease<R>(
        &self,
        key: K,
        make: impl FnOnce() -> Result<V>,
        read: impl FnOnce(&V) -> R,
    ) -> Result<(Lease<K, V>, R)> {
        let mut values = self.0.lock();
        if values.get(&key).is_none() {
            let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
            values.insert(node.into_node(key, (make()?, 0)));
        }
        let (value, leases) = values.get_mut(&key).ok_or(ENOENT)?;
        *leases += 1;
        Ok((
            Lease {
                shared: Self(self.0.clone()),
                key,
            },
            read(value),
        ))
    }
}

impl<K: Ord + Unpin, V: Unpin> Drop for Lease<K, V> {
    fn drop(&mut self) {
        let mut values = self.shared.0.lock();
        if let Some((_, leases)) = values.get_mut(&self.key) {
            *leases -= 1;
            if *leases == 0 {
                values.remove(&self.key);
            }
        }
    }
}
