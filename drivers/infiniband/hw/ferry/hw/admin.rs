// SPDX-License-Identifier: GPL-2.0

//! The admin queue: many commands in flight, each waited for by the thread that sent it.

use super::ring::Memory;
use ferry_abi::{
    admin::{AcqEntry, AdminApiVersion, AqEntry, COMMAND_ID_MASK},
    ring::Cursor, //
};
use kernel::{
    prelude::*,
    sync::{
        new_condvar, new_mutex, new_spinlock, new_spinlock_irq, Arc, CondVar, Mutex, SpinLock,
        SpinLockIrq,
    }, //
};
use rdma::support::TimedCompletion;

/// The entries of both rings, and the most commands in flight. So neither ring can overflow.
pub(crate) const DEPTH: usize = 32;

#[derive(Clone, Copy)]
enum State {
    Idle,
    /// With the id that the completion must have.
    Waiting(u16),
    Done(AcqEntry),
}

/// Why a completion was ignored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stray {
    Checksum,
    /// No command with its id is waiting: it is repeated or made up.
    Unexpected,
}

/// The rings' positions, and which commands wait for what.
pub(crate) struct Commands {
    format: AdminApiVersion,
    submissions: Cursor,
    completions: Cursor,
    slots: KVec<State>,
    closed: bool,
}

impl Commands {
    pub(crate) fn new(format: AdminApiVersion) -> Result<Self> {
        let start = Cursor::new(DEPTH as u32).ok_or(EINVAL)?;
        let slots = KVec::from_elem(State::Idle, DEPTH, GFP_KERNEL)?;
        Ok(Self {
            format,
            submissions: start,
            completions: start,
            slots,
            closed: false,
        })
    }

    /// Writes a command for `slot` to `ring`, and returns the count for the doorbell.
    pub(crate) fn submit(
        &mut self,
        ring: &impl Memory,
        slot: usize,
        mut submission: AqEntry,
    ) -> Result<u16> {
        if self.closed {
            return Err(ENODEV);
        }
        let cursor = &mut self.submissions;
        // The upper bits tell a command from the slot's earlier ones.
        submission.command_id =
            (cursor.doorbell().wrapping_mul(DEPTH as u16) | slot as u16) & COMMAND_ID_MASK;
        submission.flags |= if cursor.phase() { AqEntry::PHASE } else { 0 };
        ring.put(
            *cursor,
            &submission.encode(self.format)[..self.format.aq_entry_size()],
        )?;
        *self.slots.get_mut(slot).ok_or(EINVAL)? = State::Waiting(submission.command_id);
        cursor.advance();
        Ok(cursor.doorbell())
    }

    /// Takes the new completions from `ring`, and gives `report` the slot of each or its fault.
    pub(crate) fn reap(
        &mut self,
        ring: &impl Memory,
        mut report: impl FnMut(Result<usize, Stray>),
    ) {
        ring.drain(&mut self.completions, |completion: AcqEntry| {
            let id = completion.command_id & COMMAND_ID_MASK;
            let index = usize::from(id) % DEPTH;
            report(match self.slots[index] {
                _ if completion.checksum != completion.expected_checksum(self.format) => {
                    Err(Stray::Checksum)
                }
                State::Waiting(expected) if expected == id => {
                    self.slots[index] = State::Done(completion);
                    Ok(index)
                }
                _ => Err(Stray::Unexpected),
            });
        });
    }

    /// The completion of the last command of `slot`, if that has come.
    pub(crate) fn answer(&self, slot: usize) -> Option<AcqEntry> {
        match *self.slots.get(slot)? {
            State::Done(completion) => Some(completion),
            _ => None,
        }
    }
}

/// Sets of slots, a bit for each.
struct Pool {
    vacant: u32,
    /// Their commands have timed out.
    late: u32,
    /// No one holds them, but the device may still answer.
    abandoned: u32,
}

/// [`Commands`], with the locks and the waiting.
#[pin_data]
pub(crate) struct AdminQueue {
    #[pin]
    commands: SpinLockIrq<Commands>,
    /// Held by the thread that rings the doorbell, which must not be preempted while others rely on
    /// it.
    #[pin]
    bell: SpinLock<()>,
    #[pin]
    signals: [TimedCompletion; DEPTH],
    #[pin]
    pool: Mutex<Pool>,
    #[pin]
    vacated: CondVar,
}

/// A hold on a slot. It is used again only once its command has been answered.
pub(crate) struct Slot {
    queue: Arc<AdminQueue>,
    index: usize,
}

impl AdminQueue {
    pub(crate) fn new(format: AdminApiVersion) -> Result<Arc<Self>> {
        const_assert!(DEPTH == u32::BITS as usize);
        let queue = try_pin_init!(Self {
            commands <- new_spinlock_irq!(Commands::new(format)?),
            bell <- new_spinlock!(()),
            signals <- pin_init::pin_init_array_from_fn(|_| TimedCompletion::new()),
            pool <- new_mutex!(Pool { vacant: u32::MAX, late: 0, abandoned: 0 }),
            vacated <- new_condvar!(),
        });
        Arc::pin_init(queue, GFP_KERNEL)
    }

    /// Frees the abandoned slots that the device is done with.
    fn sweep(&self, pool: &mut Pool) {
        let mut rest = pool.abandoned;
        while rest != 0 {
            let (index, bit) = (rest.trailing_zeros() as usize, 1 << rest.trailing_zeros());
            rest &= !bit;
            if !matches!(self.commands.lock().slots[index], State::Waiting(_)) {
                pool.abandoned &= !bit;
                pool.late &= !bit;
                pool.vacant |= bit;
                self.vacated.notify_one();
            }
        }
    }

    /// Waits for a slot, and says whether it is the only one in use. `None` once the queue is
    /// closed.
    pub(crate) fn acquire(queue: &Arc<Self>) -> Option<(Slot, bool)> {
        let mut pool = queue.pool.lock();
        queue.sweep(&mut pool);
        while pool.vacant == 0 {
            if queue.is_closed() {
                return None;
            }
            queue.vacated.wait(&mut pool);
        }
        let (index, alone) = (pool.vacant.trailing_zeros(), pool.vacant == u32::MAX);
        pool.vacant &= !(1 << index);
        Some((Slot::from_raw(queue, index as u8), alone))
    }

    /// Wakes the threads whose commands have completed. Returns how many, and any entry's fault.
    pub(crate) fn reap(&self, ring: &impl Memory) -> (u64, Option<Stray>) {
        let (mut completed, mut stray) = (0, None);
        self.commands.lock().reap(ring, |slot| match slot {
            Ok(slot) => {
                self.signals[slot].complete();
                completed += 1;
            }
            Err(why) => stray = Some(why),
        });
        (completed, stray)
    }

    /// Refuses commands from now on, and ends the waits of those in flight.
    pub(crate) fn close(&self) {
        self.commands.lock().closed = true;
        // No doorbell may reach a device that is being reset.
        drop(self.bell.lock());
        self.signals.iter().for_each(TimedCompletion::complete);
        let _pool = self.pool.lock();
        self.vacated.notify_all();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.commands.lock().closed
    }

    /// The answer for a slot that has been through [`Slot::into_raw`].
    pub(crate) fn answer(&self, slot: u8) -> Option<AcqEntry> {
        self.commands.lock().answer(slot.into())
    }
}

impl Slot {
    /// Gives up the value but not the hold, which [`Self::from_raw`] takes over.
    pub(crate) fn into_raw(mut self) -> u8 {
        core::mem::replace(&mut self.index, DEPTH) as u8
    }

    pub(crate) fn from_raw(queue: &Arc<AdminQueue>, index: u8) -> Self {
        Self {
            queue: queue.clone(),
            index: index.into(),
        }
    }

    /// Writes the command and sees to it that `ring_doorbell` announces it, here or on another CPU.
    ///
    /// A write to the device can be slow. So no lock that others wait for is held meanwhile, and
    /// whoever is ringing rings once more for all that have come since.
    pub(crate) fn submit(
        &self,
        ring: &impl Memory,
        submission: AqEntry,
        ring_doorbell: impl Fn(u16),
    ) -> Result {
        self.queue.signals[self.index].reinit();
        let mut commands = self.queue.commands.lock();
        let mut count = commands.submit(ring, self.index, submission)?;
        let Some(bell) = self.queue.bell.try_lock() else {
            return Ok(());
        };
        loop {
            drop(commands);
            ring_doorbell(count);
            commands = self.queue.commands.lock();
            let rung = core::mem::replace(&mut count, commands.submissions.doorbell());
            if rung == count {
                // Before `commands`, or a command could be left to a thread that has finished.
                drop(bell);
                return Ok(());
            }
        }
    }

    /// Says whether the wait ended before the timeout.
    pub(crate) fn wait(&self, milliseconds: u32) -> bool {
        self.queue.signals[self.index].wait_timeout(milliseconds)
    }

    pub(crate) fn answer(&self) -> Option<AcqEntry> {
        self.queue.answer(self.index as u8)
    }

    /// Notes that the command has timed out, and says whether that leaves no slot for another.
    pub(crate) fn mark_late(&self) -> bool {
        let mut pool = self.queue.pool.lock();
        pool.late |= 1 << self.index;
        self.queue.sweep(&mut pool);
        pool.late == u32::MAX
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.index < DEPTH {
            let mut pool = self.queue.pool.lock();
            pool.abandoned |= 1 << self.index;
            self.queue.sweep(&mut pool);
        }
    }
}
