// SPDX-License-Identifier: GPL-2.0

//! What the device may still use, though no one else does.
//!
//! A record holds an object's memory until the device has confirmed its end, or has been reset.
//! It also keeps the objects that it names from being destroyed, and so their numbers from being
//! given to another process.

use super::{succeeded, Failure, Hardware};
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

/// An object that others can be made from: the opcode that destroys it, and its number.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Name(u32);

/// What an object was made from. The default name is no object's.
pub(crate) type Names = [Name; 5];

impl Name {
    /// The object that `destroy` destroys.
    pub(crate) fn of(destroy: &impl Command) -> Self {
        Self::destroyed_by(&AqEntry::new(destroy, 0)).unwrap_or_default()
    }

    fn destroyed_by(submission: &AqEntry) -> Option<Self> {
        use Opcode::*;
        let [low, middle, high, ..] = submission.payload;
        matches!(
            submission.opcode()?,
            DeallocPd | DeallocUar | DestroyCq | DestroyEq | DestroySrq | DeallocXrcd
        )
        .then_some(Self(u32::from_le_bytes([
            low,
            middle,
            high,
            submission.opcode,
        ])))
    }

    pub(crate) fn list<const N: usize>(names: [Self; N]) -> Names {
        const { assert!(N <= size_of::<Names>() / size_of::<Self>()) };
        core::array::from_fn(|index| names.get(index).copied().unwrap_or_default())
    }
}

/// What a record waits for.
pub(crate) enum Step {
    /// The answer to a create, which the function turns into its destroy.
    Creating(Slot, AqEntry, fn(&AqEntry, &AcqEntry) -> Option<AqEntry>),
    /// The answer to a command that only reads the memory.
    Reading(Slot),
    /// A chance for its destroy: when no record names it, and something else has been destroyed.
    Due(AqEntry),
    /// The answer to its destroy. That is never sent twice, since the number may be another's.
    Destroying(Slot, AqEntry),
    /// The next reset.
    Reset,
}

impl Step {
    /// What follows once `destroy` has failed.
    pub(crate) fn after(destroy: AqEntry, failure: Failure) -> Self {
        match failure {
            Failure::Late(slot, _) => Self::Destroying(slot, destroy),
            Failure::NotSent => Self::Reset,
            Failure::Refused(status) => match Status::from_raw(status) {
                // The device knows no such object, so a later try could hit another's.
                Some(Status::IllegalParameter) => Self::Reset,
                _ => Self::Due(destroy),
            },
        }
    }
}

struct Record {
    step: Step,
    parents: Names,
    _memory: KBox<dyn Send>,
}

pub(super) struct Parked {
    records: Pin<KBox<Mutex<KVVec<Record>>>>,
    /// Whether there are records. The core orders an object's end before that of its parents.
    any: Atomic<bool>,
    /// Something has changed since destroys were last tried.
    retry: Atomic<bool>,
}

fn is_named(records: &[Record], destroy: &AqEntry) -> bool {
    Name::destroyed_by(destroy)
        .is_some_and(|name| records.iter().any(|record| record.parents.contains(&name)))
}

impl Parked {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            records: KBox::pin_init(new_mutex!(KVVec::new()), GFP_KERNEL)?,
            any: Atomic::new(false),
            retry: Atomic::new(false),
        })
    }

    pub(super) fn leak(&self) {
        core::mem::forget(core::mem::take(&mut *self.records.lock()));
    }
}

impl Hardware<'_> {
    /// Keeps `memory` until `step` and those after it have come to an end.
    pub(crate) fn park<M: Send + 'static>(&self, step: Step, parents: Names, memory: M) {
        if !self.is_stopped() {
            let mut records = self.parked.records.lock();
            let room = records.reserve(1, GFP_KERNEL);
            if let Ok(room) = room.and_then(|()| KBox::<M>::new_uninit(GFP_KERNEL)) {
                let record = Record {
                    step,
                    parents,
                    _memory: room.write(memory),
                };
                // It has been reserved.
                let _ = records.push_within_capacity(record);
                self.parked.any.store(true, Relaxed);
                return self.parked.retry.store(true, Relaxed);
            }
        }
        self.fence(fmt!(
            "kept an object, and there is no memory to note that in"
        ));
        if self.is_unfenceable() {
            core::mem::forget(memory);
        }
    }

    /// Sends `destroy`, unless a parked object names what it destroys: `None`.
    pub(crate) fn destroy(&self, destroy: AqEntry) -> Option<Result<(), Failure>> {
        let any = self.parked.any.load(Relaxed);
        if any && Name::destroyed_by(&destroy).is_some() && !self.admin.is_closed() {
            self.retry_parked();
            if is_named(&self.parked.records.lock(), &destroy) {
                return None;
            }
        }
        let result = self.execute(destroy).map(drop);
        if any && result.is_ok() {
            self.parked.retry.store(true, Relaxed);
        }
        Some(result)
    }

    /// Takes a record as far as it can go without a wait. `None` is its end.
    fn advance(&self, step: Step, records: &[Record], retry: bool) -> Option<Step> {
        let answer = match &step {
            Step::Creating(slot, ..) | Step::Reading(slot) | Step::Destroying(slot, _) => {
                slot.answer()
            }
            Step::Due(_) | Step::Reset => None,
        };
        let destroy = match (step, answer) {
            (Step::Creating(_, create, undo), Some(answer)) if succeeded(&answer) => {
                undo(&create, &answer)?
            }
            (Step::Destroying(_, destroy), Some(answer)) if !succeeded(&answer) => {
                return Some(Step::after(destroy, Failure::Refused(answer.status)));
            }
            (_, Some(_)) => return None,
            (Step::Due(destroy), None) if retry && !is_named(records, &destroy) => destroy,
            (step, None) => return Some(step),
        };
        let failure = self.execute(destroy).err()?;
        Some(Step::after(destroy, failure))
    }

    /// Acts on late answers, and tries again the destroys that may now work.
    pub(crate) fn retry_parked(&self) {
        if !self.parked.any.load(Relaxed) || self.admin.is_closed() {
            return;
        }
        let mut records = self.parked.records.lock();
        let mut retry = self.parked.retry.xchg(false, Relaxed);
        loop {
            let (before, mut index) = (records.len(), 0);
            while let Some(record) = records.get_mut(index) {
                let step = core::mem::replace(&mut record.step, Step::Reset);
                if let Some(step) = self.advance(step, &records, retry) {
                    records[index].step = step;
                    index += 1;
                } else {
                    let last = records.len() - 1;
                    records.swap(index, last);
                    records.pop();
                }
            }
            if records.len() == before {
                break;
            }
            retry = true;
        }
        self.parked.any.store(!records.is_empty(), Relaxed);
    }
}
