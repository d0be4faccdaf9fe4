// SPDX-License-Identifier: GPL-2.0

//! Routes the device's events, which name an object by its number, to that object's listener. A
//! *route* is one object's entry in the table.
//!
//! The device can reuse a number as soon as it has destroyed the object. So a new object may be
//! added here before the thread that destroyed the old one has removed the old route. To allow
//! that, a route is marked as *replaceable* before its object is destroyed. A second object with
//! the number of a route that is not replaceable shows that the device is faulty.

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

/// One object's route, as the table stores it.
struct Entry<V> {
    listener: V,
    /// Tells this entry from a later one with the same object number.
    serial: u32,
    is_replaceable: bool,
}

/// A table from object numbers `K`, its keys, to listeners `V`, which interrupt handlers can use.
#[pin_data]
pub(crate) struct Routes<K, V> {
    /// The lock is held while a listener is called. So once a route has been dropped, its listener
    /// is not running, and will not be called again.
    #[pin]
    entries: SpinLockIrq<RBTree<K, Entry<V>>>,
    next_serial: Atomic<u32>,
}

/// Keeps one object's entry in [`Routes`], until it is dropped.
pub(crate) struct Route<K: Ord + Unpin, V: Unpin> {
    routes: Arc<Routes<K, V>>,
    key: K,
    serial: u32,
}

impl<K: Ord + Copy + Unpin, V: Unpin> Routes<K, V> {
    /// Creates an empty table. Each kind of table needs its own `lock_class` for lockdep.
    pub(crate) fn new(lock_class: Pin<&'static LockClassKey>) -> Result<Arc<Self>> {
        let routes = pin_init!(Self {
            entries <- SpinLockIrq::new(RBTree::new(), c"routes", lock_class),
            next_serial: Atomic::new(0),
        });
        Arc::pin_init(routes, GFP_KERNEL)
    }

    /// Routes the events of the object `key` to `listener`.
    ///
    /// If `key` already has a route that is not replaceable, this fails with the error that
    /// `on_duplicate` returns.
    pub(crate) fn add(
        routes: &Arc<Self>,
        key: K,
        listener: V,
        on_duplicate: impl FnOnce() -> Error,
    ) -> Result<Route<K, V>> {
        let serial = routes.next_serial.fetch_add(1, Relaxed);
        let entry = Entry {
            listener,
            serial,
            is_replaceable: false,
        };
        let node = RBTreeNode::new(key, entry, GFP_KERNEL)?;
        let mut entries = routes.entries.lock();
        if entries.get(&key).is_some_and(|other| !other.is_replaceable) {
            drop(entries);
            return Err(on_duplicate());
        }
        // Dropping a listener may sleep, so the lock is released first.
        let replaced = entries.insert(node);
        drop(entries);
        drop(replaced);
        Ok(Route {
            routes: routes.clone(),
            key,
            serial,
        })
    }

    /// Calls `deliver` with the listener of the object `key`.
    ///
    /// An event can arrive after its object has been destroyed, so an unknown `key` is ignored.
    pub(crate) fn with(&self, key: K, deliver: impl FnOnce(&V)) {
        if let Some(entry) = self.entries.lock().get(&key) {
            deliver(&entry.listener);
        }
    }

    /// Calls `deliver` with each listener in the table.
    pub(crate) fn with_each(&self, deliver: impl Fn(&V)) {
        for entry in self.entries.lock().values() {
            deliver(&entry.listener);
        }
    }
}

/// A [`Route`] in a table of any type.
pub(crate) trait AnyRoute {
    /// Sets whether a new object with the same number may take the route's place.
    fn set_replaceable(&self, is_replaceable: bool);
}

impl<K: Ord + Unpin, V: Unpin> AnyRoute for Route<K, V> {
    fn set_replaceable(&self, is_replaceable: bool) {
        let mut entries = self.routes.entries.lock();
        let Some(entry) = entries.get_mut(&self.key) else {
            return;
        };
        if entry.serial == self.serial {
            entry.is_replaceable = is_replaceable;
        }
    }
}

impl<K: Ord + Unpin, V: Unpin> Drop for Route<K, V> {
    fn drop(&mut self) {
        let mut entries = self.routes.entries.lock();
        let serial_in_table = entries.get(&self.key).map(|entry| entry.serial);
        if serial_in_table != Some(self.serial) {
            // A new object has taken this route's place.
            return;
        }
        // Dropping a listener may sleep, so the lock is released first.
        let node = entries.remove_node(&self.key);
        drop(entries);
        drop(node);
    }
}
