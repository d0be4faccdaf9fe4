// SPDX-License-Identifier: GPL-2.0

//! Reference-counted device objects that several verbs objects share.
//!
//! An object is created for its first user and destroyed after its last. This serves EFA's AHs, of
//! which the device allows only one for each PD and address, and the user access region (UAR) that
//! has all kernel clients' doorbells.

use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{
        new_mutex,
        Arc,
        Mutex, //
    }, //
};

/// A *slot*, which holds the object for one key of the table while that object exists. It has
/// nothing to do with the admin queue's slots.
///
/// Each slot has its own lock, under which the object is created and destroyed. So two objects for
/// one key never exist at once, and other keys need not wait for those admin commands.
struct Slot<V> {
    object: Option<V>,
    /// The number of [`SharedRef`]s that use the object.
    users: usize,
}

/// A slot in the table. The entry counts references separately from `Slot::users`, because the
/// table's lock, and not the slot's, protects `references`.
struct TableEntry<V> {
    slot: Arc<Mutex<Slot<V>>>,
    /// The number of [`SharedRef`]s that point to the slot.
    references: usize,
}

type Table<K, V> = Arc<Mutex<RBTree<K, TableEntry<V>>>>;

/// Holds at most one object `V` for each key `K`, for as long as the key has a [`SharedRef`]. The
/// key of an AH is its destination GID.
pub(crate) struct SharedObjects<K, V> {
    table: Table<K, V>,
}

/// A counted reference to one of the [`SharedObjects`]. Dropping the last one drops the object.
pub(crate) struct SharedRef<K: Ord + Unpin, V: Unpin> {
    table: Table<K, V>,
    key: K,
    slot: Arc<Mutex<Slot<V>>>,
}

impl<K: Ord + Copy + Unpin, V: Unpin> SharedObjects<K, V> {
    pub(crate) fn new() -> Result<Self> {
        let table = Arc::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL)?;
        Ok(Self { table })
    }

    /// Counts a reference to the slot for `key`, which is added if need be, and returns the slot.
    fn reference_slot(&self, key: K) -> Result<Arc<Mutex<Slot<V>>>> {
        let mut table = self.table.lock();
        if table.get(&key).is_none() {
            let empty = Slot {
                object: None,
                users: 0,
            };
            let entry = TableEntry {
                slot: Arc::pin_init(new_mutex!(empty), GFP_KERNEL)?,
                references: 0,
            };
            table.try_create_and_insert(key, entry, GFP_KERNEL)?;
        }
        let entry = table.get_mut(&key).ok_or(ENOENT)?;
        entry.references += 1;
        Ok(entry.slot.clone())
    }

    /// Takes a reference to the object for `key`. If there is no such object, `create` makes it.
    ///
    /// A reference gives no access to the object. So this also returns what `read` copies out of
    /// the object, such as its number.
    pub(crate) fn get_or_create<R>(
        &self,
        key: K,
        create: impl FnOnce() -> Result<V>,
        read: impl FnOnce(&V) -> Result<R>,
    ) -> Result<(SharedRef<K, V>, R)> {
        // After a failure, dropping the reference undoes both `TableEntry::references` and
        // `Slot::users`.
        let reference = SharedRef {
            table: self.table.clone(),
            key,
            slot: self.reference_slot(key)?,
        };
        let mut slot = reference.slot.lock();
        slot.users += 1;
        let object = match &mut slot.object {
            Some(object) => object,
            vacant => vacant.insert(create()?),
        };
        let value = read(object)?;
        drop(slot);
        Ok((reference, value))
    }
}

impl<K: Ord + Unpin, V: Unpin> SharedRef<K, V> {
    /// Calls `destroy` and drops the object, if this is the only reference to it.
    ///
    /// If `destroy` fails, the object stays. After a success, the caller must drop the reference.
    pub(crate) fn try_release(&self, destroy: impl FnOnce(&V) -> Result) -> Result {
        let mut slot = self.slot.lock();
        if slot.users != 1 {
            return Ok(());
        }
        if let Some(object) = &slot.object {
            destroy(object)?;
        }
        slot.object = None;
        Ok(())
    }
}

impl<K: Ord + Unpin, V: Unpin> Drop for SharedRef<K, V> {
    fn drop(&mut self) {
        let mut slot = self.slot.lock();
        slot.users -= 1;
        if slot.users == 0 {
            slot.object = None;
        }
        drop(slot);

        let mut table = self.table.lock();
        let Some(entry) = table.get_mut(&self.key) else {
            return;
        };
        entry.references -= 1;
        if entry.references == 0 {
            table.remove(&self.key);
        }
    }
}
