// SPDX-License-Identifier: GPL-2.0

//! Keeps memory that its owner has given up, but that the device may still use.
//!
//! Memory is left in that state when the device refuses a destroy, or does not answer a command. A
//! [`Record`] then holds the memory until the device has confirmed the object's destruction, or has
//! been reset.
//!
//! A record also keeps the object's parents, such as its PD, from being destroyed. Otherwise the
//! device could give a parent's number to another process, while the object still refers to it.
//!
//! A `Slot` is the place in the admin queue where a command's completion arrives, even after the
//! command has timed out.

use super::{succeeded, CommandError, Hardware};
use crate::hw::admin::Slot;
use ferry_abi::admin::{AcqEntry, AqEntry, Command, Opcode, Status};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex,
        Mutex, //
    },
};

/// Identifies an object that can be the parent of others. The default value identifies no object.
///
/// The top byte is the opcode that destroys the object, and the rest is the object's number.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct ObjectId(u32);

/// The most parents that an object has. A QP can have a PD, a user access region (the page with its
/// doorbell), two CQs and an SRQ.
const MAX_PARENTS: usize = 5;

/// The parents of an object. Unused entries have the default value.
pub(crate) type ParentIds = [ObjectId; MAX_PARENTS];

impl ObjectId {
    /// Returns the ID of the object that `destroy` destroys.
    pub(crate) fn of(destroy: &impl Command) -> Self {
        Self::destroyed_by(&AqEntry::new(destroy, AqEntry::NO_FLAGS)).unwrap_or_default()
    }

    /// Returns the ID of the object that `command` destroys, if such an object can be a parent.
    fn destroyed_by(command: &AqEntry) -> Option<Self> {
        use Opcode::*;
        match command.opcode()? {
            DeallocPd | DeallocUar | DestroyCq | DestroyEq | DestroySrq | DeallocXrcd => {
                // Each of these commands starts with the object's number, of at most 24 bits.
                let [low, middle, high, ..] = command.payload;
                Some(Self(u32::from_le_bytes([
                    low,
                    middle,
                    high,
                    command.opcode,
                ])))
            }
            _ => None,
        }
    }

    /// Pads `ids` to the length of [`ParentIds`].
    pub(crate) fn list<const N: usize>(ids: [Self; N]) -> ParentIds {
        const { assert!(N <= MAX_PARENTS) };
        let mut parents = ParentIds::default();
        parents[..N].copy_from_slice(&ids);
        parents
    }
}

/// What has to happen next, before a record's memory can be released.
pub(crate) enum Awaiting {
    /// The completion of a create that has timed out. If the device has created the object after
    /// all, the driver destroys it.
    CreateCompletion {
        slot: Slot,
        create: AqEntry,
        /// Builds the destroy from the create and its completion.
        destroy_command: fn(&AqEntry, &AcqEntry) -> Option<AqEntry>,
    },
    /// The completion of a command that has timed out, and that only reads the memory.
    Completion(Slot),
    /// A chance to send this destroy. The chance comes after another object has been destroyed or a
    /// record has been added, but only once no record has this object as a parent.
    Retry(AqEntry),
    /// The completion of a destroy that has timed out. The destroy is not repeated meanwhile,
    /// because the device may already have given the object's number to another object.
    DestroyCompletion { slot: Slot, destroy: AqEntry },
    /// The next reset of the device.
    Reset,
}

impl Awaiting {
    /// Returns what to wait for after `destroy` has failed with `error`.
    pub(crate) fn after_failed_destroy(destroy: AqEntry, error: CommandError) -> Self {
        match error {
            CommandError::Unanswered(slot, _) => Self::DestroyCompletion { slot, destroy },
            CommandError::NotSent => Self::Reset,
            CommandError::Refused(status) => match Status::from_raw(status) {
                // The device knows no object with that number. A retry could destroy a new object
                // that has been given the number, so the memory is kept until a reset instead.
                Some(Status::IllegalParameter) => Self::Reset,
                _ => Self::Retry(destroy),
            },
        }
    }

    /// Returns the completion that is being waited for, if there is one and it has arrived.
    fn completion(&self) -> Option<AcqEntry> {
        match self {
            Self::CreateCompletion { slot, .. }
            | Self::Completion(slot)
            | Self::DestroyCompletion { slot, .. } => slot.completion(),
            Self::Retry(_) | Self::Reset => None,
        }
    }
}

/// Memory that is released when the record is dropped.
struct Record {
    awaiting: Awaiting,
    parents: ParentIds,
    _memory: KBox<dyn Send>,
}

/// All records of one device.
pub(super) struct DeferredReleases {
    records: Pin<KBox<Mutex<KVVec<Record>>>>,
    /// Whether `records` has any entry. This flag lets an ordinary destroy skip the lock. No
    /// ordering is needed, because the RDMA core destroys an object before it destroys the object's
    /// parents.
    has_records: Atomic<bool>,
    /// Whether anything has happened since the last retries that could now let one succeed.
    should_retry: Atomic<bool>,
}

/// Returns whether the object that `destroy` destroys is a parent in one of the `records`.
fn is_a_parent(records: &[Record], destroy: &AqEntry) -> bool {
    let Some(id) = ObjectId::destroyed_by(destroy) else {
        return false;
    };
    records.iter().any(|record| record.parents.contains(&id))
}

impl DeferredReleases {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            records: KBox::pin_init(new_mutex!(KVVec::new()), GFP_KERNEL)?,
            has_records: Atomic::new(false),
            should_retry: Atomic::new(false),
        })
    }

    /// Adds a record. If the record cannot be allocated, `memory` is handed back undropped.
    fn add<M: Send + 'static>(
        &self,
        awaiting: Awaiting,
        parents: ParentIds,
        memory: M,
    ) -> Result<(), M> {
        let mut records = self.records.lock();
        if records.reserve(1, GFP_KERNEL).is_err() {
            return Err(memory);
        }
        let Ok(allocation) = KBox::<M>::new_uninit(GFP_KERNEL) else {
            return Err(memory);
        };
        let record = Record {
            awaiting,
            parents,
            _memory: allocation.write(memory),
        };
        // This cannot fail, because the capacity was reserved above.
        let _ = records.push_within_capacity(record);
        self.has_records.store(true, Relaxed);
        self.should_retry.store(true, Relaxed);
        Ok(())
    }

    /// Leaks the memory of all records, for a device that cannot be stopped.
    pub(super) fn leak(&self) {
        let records = core::mem::take(&mut *self.records.lock());
        core::mem::forget(records);
    }
}

impl Hardware<'_> {
    /// Keeps `memory` until the device can no longer reach it. `awaiting` is the first thing that
    /// has to happen before then.
    pub(crate) fn defer_release<M: Send + 'static>(
        &self,
        awaiting: Awaiting,
        parents: ParentIds,
        mut memory: M,
    ) {
        if !self.reset_was_tried() {
            memory = match self.deferred.add(awaiting, parents, memory) {
                Ok(()) => return,
                Err(memory) => memory,
            };
            self.reset_after_error(fmt!(
                "kept an object, and there is no memory to note that in"
            ));
        }
        // After a successful reset, `memory` can simply be dropped.
        if self.reset_has_failed() {
            core::mem::forget(memory);
        }
    }

    /// Runs the command `destroy`.
    ///
    /// If the object is the parent of one whose destroy was deferred, this sends nothing, and
    /// returns `None`.
    pub(crate) fn destroy(&self, destroy: AqEntry) -> Option<Result<(), CommandError>> {
        let has_records = self.deferred.has_records.load(Relaxed);
        if has_records && ObjectId::destroyed_by(&destroy).is_some() && !self.admin.is_closed() {
            self.retry_deferred();
            if is_a_parent(&self.deferred.records.lock(), &destroy) {
                return None;
            }
        }
        let result = self.execute(destroy).map(drop);
        if has_records && result.is_ok() {
            // The destroyed object may have been the reason why the device refused another destroy.
            self.deferred.should_retry.store(true, Relaxed);
        }
        Some(result)
    }

    /// Sends a record's `destroy`. Returns what to wait for next, or `None` if it has succeeded.
    fn send_deferred_destroy(&self, destroy: AqEntry) -> Option<Awaiting> {
        match self.execute(destroy) {
            Ok(_) => None,
            Err(error) => Some(Awaiting::after_failed_destroy(destroy, error)),
        }
    }

    /// Takes a record's next step, if that is possible now. A destroy that awaits a retry is sent
    /// only if `may_retry` is set.
    ///
    /// Returns what the record waits for afterwards, or `None` if its memory can be released.
    fn advance(&self, awaiting: Awaiting, records: &[Record], may_retry: bool) -> Option<Awaiting> {
        let Some(completion) = awaiting.completion() else {
            return match awaiting {
                Awaiting::Retry(destroy) if may_retry && !is_a_parent(records, &destroy) => {
                    self.send_deferred_destroy(destroy)
                }
                unchanged => Some(unchanged),
            };
        };
        match awaiting {
            Awaiting::CreateCompletion {
                slot,
                create,
                destroy_command,
            } if succeeded(&completion) => {
                // The destroy needs a slot of the admin queue, and all others may be in use. So the
                // create's slot is given up first.
                drop(slot);
                self.send_deferred_destroy(destroy_command(&create, &completion)?)
            }
            Awaiting::DestroyCompletion { destroy, .. } if !succeeded(&completion) => {
                let error = CommandError::Refused(completion.status);
                Some(Awaiting::after_failed_destroy(destroy, error))
            }
            // A create has failed, a destroy has succeeded, or the device has finished reading.
            _ => None,
        }
    }

    /// Acts on completions that have arrived late, and retries the destroys that may now succeed.
    pub(crate) fn retry_deferred(&self) {
        if !self.deferred.has_records.load(Relaxed) || self.admin.is_closed() {
            return;
        }
        let mut records = self.deferred.records.lock();
        let mut may_retry = self.deferred.should_retry.xchg(false, Relaxed);
        // Releasing one record can unblock its parents' records, so go on while any is released.
        loop {
            let count_before = records.len();
            self.advance_all(&mut records, may_retry);
            if records.len() == count_before {
                break;
            }
            may_retry = true;
        }
        self.deferred
            .has_records
            .store(!records.is_empty(), Relaxed);
    }

    /// Advances each of the `records` once, and drops those that are finished.
    fn advance_all(&self, records: &mut KVVec<Record>, may_retry: bool) {
        let mut index = 0;
        while let Some(record) = records.get_mut(index) {
            // `Reset` is only a placeholder, while `advance` owns the real value.
            let awaiting = core::mem::replace(&mut record.awaiting, Awaiting::Reset);
            match self.advance(awaiting, records, may_retry) {
                Some(next) => {
                    records[index].awaiting = next;
                    index += 1;
                }
                None => {
                    let last = records.len() - 1;
                    records.swap(index, last);
                    records.pop();
                }
            }
        }
    }
}
