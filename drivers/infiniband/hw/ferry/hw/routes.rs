// SPDX-License-Identifier: GPL-2.0

//! Who hears of the events of each of the device's objects.

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
        LockClassKey,
        SpinLockIrq, //
    },
};

struct Entry<V> {
    value: V,
    /// Tells it from a later entry with the same key.
    serial: u32,
    /// Its object is being destroyed, so the device may hand out its number again.
    retiring: bool,
}

#[pin_data]
pub(crate) struct Routes<K, V> {
    /// Held while a value is in use, so none is once it has been removed.
    #[pin]
    entries: SpinLockIrq<RBTree<K, Entry<V>>>,
    serial: Atomic<u32>,
}

/// An object's entry, until this is dropped.
pub(crate) struct Route<K: Ord + Unpin, V: Unpin> {
    routes: Arc<Routes<K, V>>,
    key: K,
    serial: u32,
}

impl<K: Ord + Copy + Unpin, V: Unpin> Routes<K, V> {
    /// Lockdep knows the lock by `class`.
    pub(crate) fn new(class: Pin<&'static LockClassKey>) -> Result<Arc<Self>> {
        let routes = pin_init!(Self {
            entries <- SpinLockIrq::new(RBTree::new(), c"routes", class),
            serial: Atomic::new(0),
        });
        Arc::pin_init(routes, GFP_KERNEL)
    }

    /// Adds an entry. If the key is a live object's, the error is what `duplicate` returns.
    pub(crate) fn add(
        routes: &Arc<Self>,
        key: K,
        value: V,
        duplicate: impl FnOnce() -> Error,
    ) -> Result<Route<K, V>> {
        let serial = routes.serial.fetch_add(1, Relaxed);
        let entry = Entry {
            value,
            serial,
            retiring: false,
        };
        let node = RBTreeNode::new(key, entry, GFP_KERNEL)?;
        let mut entries = routes.entries.lock();
        if entries.get(&key).is_some_and(|other| !other.retiring) {
            drop(entries);
            return Err(duplicate());
        }
        // Dropping a value may sleep, so that happens after the lock is released.
        let replaced = entries.insert(node);
        drop(entries);
        drop(replaced);
        Ok(Route {
            routes: routes.clone(),
            key,
            serial,
        })
    }

    /// Calls `act` with the value of `key`. An event can cross its object's end, so it may have
    /// none.
    pub(crate) fn with(&self, key: K, act: impl FnOnce(&V)) {
        if let Some(entry) = self.entries.lock().get(&key) {
            act(&entry.value);
        }
    }

    pub(crate) fn for_each(&self, act: impl Fn(&V)) {
        self.entries
            .lock()
            .values()
            .for_each(|entry| act(&entry.value));
    }
}

pub(crate) trait Retire {
    /// Says whether the device may hand out the object's number again.
    fn set_retiring(&self, retiring: bool);
}

impl<K: Ord + Unpin, V: Unpin> Retire for Route<K, V> {
    fn set_retiring(&self, retiring: bool) {
        let mut entries = self.routes.entries.lock();
        if let Some(entry) = entries
            .get_mut(&self.key)
            .filter(|it| it.serial == self.serial)
        {
            entry.retiring = retiring;
        }
    }
}

impl<K: Ord + Unpin, V: Unpin> Drop for Route<K, V> {
    fn drop(&mut self) {
        let mut entries = self.routes.entries.lock();
        let own = entries
            .get(&self.key)
            .is_some_and(|it| it.serial == self.serial);
        let node = own.then(|| entries.remove_node(&self.key));
        drop(entries);
        drop(node);
    }
}
