// SPDX-License-Identifier: GPL-2.0

//! The admin queue, through which the driver sends commands to the device.
//!
//! The admin queue consists of a ring of commands (AQ) and a ring of their completions (ACQ). Many
//! commands can be in flight, and each is waited for by the thread that sent it. A command in
//! flight occupies a *slot*, whose index is in the low bits of the command's ID.

use super::ring::Memory;
use ferry_abi::{
    admin::{AcqEntry, AdminApiVersion, AqEntry, COMMAND_ID_MASK},
    ring::Cursor, //
};
use kernel::{
    prelude::*,
    sync::{
        new_condvar,
        new_mutex,
        new_spinlock,
        new_spinlock_irq,
        Arc,
        CondVar,
        Mutex,
        SpinLock,
        SpinLockIrq, //
    },
};
use rdma::support::TimedCompletion;

/// The number of entries in each ring. It is also the number of slots, so neither ring can
/// overflow.
pub(crate) const DEPTH: usize = 32;

/// The state of a slot's most recent command.
#[derive(Clone, Copy)]
enum CommandState {
    /// The slot has never been used.
    Unused,
    InFlight {
        command_id: u16,
    },
    Completed(AcqEntry),
}

/// Why a completion from the device was ignored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BadCompletion {
    /// The completion's checksum is wrong.
    Checksum,
    /// No command with the completion's ID is in flight, so the device has repeated or invented the
    /// completion.
    Unexpected,
}

/// The positions in both rings, and the state of each slot. This type has no lock, and never waits.
pub(crate) struct AdminRings {
    version: AdminApiVersion,
    aq_cursor: Cursor,
    acq_cursor: Cursor,
    slots: KVec<CommandState>,
    /// No more commands are accepted, because the device has failed or is being reset.
    closed: bool,
}

impl AdminRings {
    pub(crate) fn new(version: AdminApiVersion) -> Result<Self> {
        let start = Cursor::new(DEPTH as u32).ok_or(EINVAL)?;
        Ok(Self {
            version,
            aq_cursor: start,
            acq_cursor: start,
            slots: KVec::from_elem(CommandState::Unused, DEPTH, GFP_KERNEL)?,
            closed: false,
        })
    }

    /// Writes a command for `slot` to the ring `aq`, and returns the value for the doorbell: the
    /// number of commands submitted so far, modulo 2^16.
    pub(crate) fn submit(
        &mut self,
        aq: &impl Memory,
        slot: usize,
        mut command: AqEntry,
    ) -> Result<u16> {
        if self.closed {
            return Err(ENODEV);
        }
        // The bits above the slot's index tell this command from the slot's earlier ones.
        let sequence = self.aq_cursor.doorbell().wrapping_mul(DEPTH as u16);
        let command_id = (sequence | slot as u16) & COMMAND_ID_MASK;
        command.command_id = command_id;
        if self.aq_cursor.phase() {
            command.flags |= AqEntry::PHASE;
        }
        let bytes = command.encode(self.version);
        aq.put(self.aq_cursor, &bytes[..self.version.aq_entry_size()])?;

        let state = self.slots.get_mut(slot).ok_or(EINVAL)?;
        *state = CommandState::InFlight { command_id };
        self.aq_cursor.advance();
        Ok(self.aq_cursor.doorbell())
    }

    /// Takes the new completions from the ring `acq`, and stores each in its slot.
    ///
    /// For each completion, `report` gets the slot's index, or the reason why it was ignored.
    pub(crate) fn process_completions(
        &mut self,
        acq: &impl Memory,
        mut report: impl FnMut(Result<usize, BadCompletion>),
    ) {
        acq.drain(&mut self.acq_cursor, |completion: AcqEntry| {
            if completion.checksum != completion.expected_checksum(self.version) {
                report(Err(BadCompletion::Checksum));
                return;
            }
            let completed_id = completion.command_id & COMMAND_ID_MASK;
            let slot = usize::from(completed_id) % DEPTH;
            match self.slots[slot] {
                CommandState::InFlight { command_id } if command_id == completed_id => {
                    self.slots[slot] = CommandState::Completed(completion);
                    report(Ok(slot));
                }
                _ => report(Err(BadCompletion::Unexpected)),
            }
        });
    }

    /// Returns the completion of the most recent command in `slot`, if it has arrived.
    pub(crate) fn completion(&self, slot: usize) -> Option<AcqEntry> {
        match *self.slots.get(slot)? {
            CommandState::Completed(completion) => Some(completion),
            _ => None,
        }
    }

    fn is_in_flight(&self, slot: usize) -> bool {
        matches!(self.slots[slot], CommandState::InFlight { .. })
    }
}

/// Which slots are in use. Each field is a set, with one bit for each slot.
struct SlotPool {
    free: u32,
    /// The slots whose commands have timed out.
    timed_out: u32,
    /// The slots whose `Slot` has been dropped, but whose commands may still be in flight.
    released: u32,
}

/// The set of all slots.
const ALL_SLOTS: u32 = u32::MAX;

/// What [`AdminQueue::process_completions`] has found.
#[derive(Default)]
pub(crate) struct Processed {
    /// The number of commands that have completed.
    pub(crate) completed: u64,
    /// Why a completion was ignored, if any was.
    pub(crate) bad: Option<BadCompletion>,
}

/// The admin queue: [`AdminRings`], with the locking and the waiting that threads need to share it.
#[pin_data]
pub(crate) struct AdminQueue {
    #[pin]
    rings: SpinLockIrq<AdminRings>,
    /// The thread that writes the doorbell holds this lock. Other threads rely on the holder to
    /// ring for their commands too, and would be delayed if the holder were preempted. So this is a
    /// spinlock.
    #[pin]
    doorbell_lock: SpinLock<()>,
    /// For each slot, what the sender of its command sleeps on.
    #[pin]
    waiters: [TimedCompletion; DEPTH],
    #[pin]
    pool: Mutex<SlotPool>,
    #[pin]
    slot_freed: CondVar,
}

/// The exclusive use of a slot. Once dropped, the slot is reused only after its command completes.
pub(crate) struct Slot {
    queue: Arc<AdminQueue>,
    /// This is [`DEPTH`] after [`Self::into_raw`], so that the drop does not release the slot.
    index: usize,
    /// Whether no other slot was in use when this one was acquired. Only then does the sender spin
    /// for its completion before it sleeps.
    pub(crate) was_only_one: bool,
}

impl AdminQueue {
    pub(crate) fn new(version: AdminApiVersion) -> Result<Arc<Self>> {
        const_assert!(DEPTH == ALL_SLOTS.count_ones() as usize);
        let pool = SlotPool {
            free: ALL_SLOTS,
            timed_out: 0,
            released: 0,
        };
        let queue = try_pin_init!(Self {
            rings <- new_spinlock_irq!(AdminRings::new(version)?),
            doorbell_lock <- new_spinlock!(()),
            waiters <- pin_init::pin_init_array_from_fn(|_| TimedCompletion::new()),
            pool <- new_mutex!(pool),
            slot_freed <- new_condvar!(),
        });
        Arc::pin_init(queue, GFP_KERNEL)
    }

    /// Frees the released slots whose commands are no longer in flight.
    fn reclaim_slots(&self, pool: &mut SlotPool) {
        let mut unchecked = pool.released;
        while unchecked != 0 {
            let index = unchecked.trailing_zeros();
            let bit = 1 << index;
            unchecked &= !bit;
            if self.rings.lock().is_in_flight(index as usize) {
                continue;
            }
            pool.released &= !bit;
            pool.timed_out &= !bit;
            pool.free |= bit;
            self.slot_freed.notify_one();
        }
    }

    /// Waits for a free slot. Returns `None` if there is none and the queue has been closed.
    pub(crate) fn acquire(queue: &Arc<Self>) -> Option<Slot> {
        let mut pool = queue.pool.lock();
        queue.reclaim_slots(&mut pool);
        while pool.free == 0 {
            if queue.is_closed() {
                return None;
            }
            queue.slot_freed.wait(&mut pool);
        }
        let was_only_one = pool.free == ALL_SLOTS;
        let index = pool.free.trailing_zeros();
        pool.free &= !(1 << index);
        Some(Slot {
            queue: queue.clone(),
            index: index as usize,
            was_only_one,
        })
    }

    /// Takes the new completions from the ring `acq`, and wakes the threads that wait for them.
    pub(crate) fn process_completions(&self, acq: &impl Memory) -> Processed {
        let mut processed = Processed::default();
        let mut rings = self.rings.lock();
        rings.process_completions(acq, |outcome| match outcome {
            Ok(slot) => {
                self.waiters[slot].complete();
                processed.completed += 1;
            }
            Err(reason) => processed.bad = Some(reason),
        });
        processed
    }

    /// Refuses all further commands, and wakes every thread that waits for a command or a slot.
    pub(crate) fn close(&self) {
        self.rings.lock().closed = true;
        // Wait for a doorbell write in progress, since none may reach a device that is being reset.
        drop(self.doorbell_lock.lock());
        for waiter in &self.waiters {
            waiter.complete();
        }
        // Without the lock, a thread that has just found the queue open could miss this wake-up.
        let _pool = self.pool.lock();
        self.slot_freed.notify_all();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.rings.lock().closed
    }

    /// Returns the completion of a slot's command, if it has arrived. `index` comes from
    /// [`Slot::into_raw`].
    pub(crate) fn completion(&self, index: u8) -> Option<AcqEntry> {
        self.rings.lock().completion(index.into())
    }
}

impl Slot {
    /// Returns the slot's index, and keeps the slot in use until [`Self::from_raw`] takes it back.
    pub(crate) fn into_raw(mut self) -> u8 {
        let index = self.index as u8;
        self.index = DEPTH;
        index
    }

    /// Takes back a slot whose `index` has come from [`Self::into_raw`].
    pub(crate) fn from_raw(queue: &Arc<AdminQueue>, index: u8) -> Self {
        Self {
            queue: queue.clone(),
            index: index.into(),
            was_only_one: false,
        }
    }

    /// Writes `command` to the ring `aq`, and makes sure that the doorbell is rung for it.
    ///
    /// A doorbell write can be slow, so no thread waits for another's. If another thread is ringing
    /// the doorbell, this returns at once. That thread then rings again, for all the commands that
    /// were written in the meantime.
    pub(crate) fn submit(
        &self,
        aq: &impl Memory,
        command: AqEntry,
        ring_doorbell: impl Fn(u16),
    ) -> Result {
        self.queue.waiters[self.index].reinit();
        let mut rings = self.queue.rings.lock();
        let mut doorbell_value = rings.submit(aq, self.index, command)?;
        let Some(doorbell_guard) = self.queue.doorbell_lock.try_lock() else {
            return Ok(());
        };
        loop {
            drop(rings);
            ring_doorbell(doorbell_value);
            rings = self.queue.rings.lock();
            let newest_value = rings.aq_cursor.doorbell();
            if newest_value == doorbell_value {
                // `doorbell_lock` must be released before `rings`. Otherwise another thread could
                // write a command, find `doorbell_lock` taken, and rely on this thread, which has
                // already rung for the last time.
                drop(doorbell_guard);
                return Ok(());
            }
            doorbell_value = newest_value;
        }
    }

    /// Sleeps until the command completes or the queue is closed. Returns `false` on a timeout.
    pub(crate) fn wait(&self, timeout_ms: u32) -> bool {
        self.queue.waiters[self.index].wait_timeout(timeout_ms)
    }

    /// Returns the completion of the slot's command, if it has arrived.
    pub(crate) fn completion(&self) -> Option<AcqEntry> {
        self.queue.completion(self.index as u8)
    }

    /// Records that the slot's command has timed out. Returns whether the commands of all slots
    /// have now timed out, in which case no further command could be sent.
    pub(crate) fn mark_timed_out(&self) -> bool {
        let mut pool = self.queue.pool.lock();
        pool.timed_out |= 1 << self.index;
        self.queue.reclaim_slots(&mut pool);
        pool.timed_out == ALL_SLOTS
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.index < DEPTH {
            let mut pool = self.queue.pool.lock();
            pool.released |= 1 << self.index;
            self.queue.reclaim_slots(&mut pool);
        }
    }
}
