// SPDX-License-Identifier: GPL-2.0

//! The admin queue: many commands in flight, each waited for by the thread that sent it.

use crate::ring::Memory;
use ferry_abi::{
    admin::{Completion, Format, Submission, ID_MASK},
    ring::Cursor, //
};
use kernel::{
    prelude::*,
    sync::{
        new_condvar, new_mutex, new_spinlock, new_spinlock_irq, CondVar, Mutex, SpinLock,
        SpinLockIrq,
    }, //
};
use rdma::support::Signal;

/// The entries of both rings, and the most commands in flight. So neither ring can overflow.
pub(crate) const DEPTH: usize = 32;

#[derive(Clone, Copy)]
enum Slot {
    Idle,
    /// With the id that the completion must have.
    Waiting(u16),
    Done(Completion),
}

/// Why a completion was ignored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stray {
    Checksum,
    /// No command with its id is waiting: it is late, repeated or made up.
    Unexpected,
}

/// The rings' positions, and which commands wait for what.
pub(crate) struct Commands {
    format: Format,
    submissions: Cursor,
    completions: Cursor,
    slots: KVec<Slot>,
    closed: bool,
}

impl Commands {
    pub(crate) fn new(format: Format) -> Result<Self> {
        let start = Cursor::new(DEPTH as u32).ok_or(EINVAL)?;
        let slots = KVec::from_elem(Slot::Idle, DEPTH, GFP_KERNEL)?;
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
        mut submission: Submission,
    ) -> Result<u16> {
        if self.closed {
            return Err(ENODEV);
        }
        let cursor = &mut self.submissions;
        // The upper bits tell a command from the slot's earlier ones.
        submission.id = (cursor.doorbell().wrapping_mul(DEPTH as u16) | slot as u16) & ID_MASK;
        submission.flags |= if cursor.phase() { Submission::PHASE } else { 0 };
        ring.put(
            *cursor,
            &submission.encode(self.format)[..self.format.entry_size()],
        )?;
        *self.slots.get_mut(slot).ok_or(EINVAL)? = Slot::Waiting(submission.id);
        cursor.advance();
        Ok(cursor.doorbell())
    }

    /// Takes the new completions from `ring`, and gives `report` the slot of each or its fault.
    pub(crate) fn reap(
        &mut self,
        ring: &impl Memory,
        mut report: impl FnMut(Result<usize, Stray>),
    ) {
        ring.drain(&mut self.completions, |completion: Completion| {
            let id = completion.id & ID_MASK;
            let index = usize::from(id) % DEPTH;
            report(match self.slots[index] {
                _ if completion.checksum != completion.expected_checksum(self.format) => {
                    Err(Stray::Checksum)
                }
                Slot::Waiting(expected) if expected == id => {
                    self.slots[index] = Slot::Done(completion);
                    Ok(index)
                }
                _ => Err(Stray::Unexpected),
            });
        });
    }

    /// Ends the wait of `slot`, and returns its completion if that has come.
    pub(crate) fn collect(&mut self, slot: usize) -> Option<Completion> {
        match core::mem::replace(self.slots.get_mut(slot)?, Slot::Idle) {
            Slot::Done(completion) => Some(completion),
            _ => None,
        }
    }
}

/// [`Commands`], with the locks and the waiting.
#[pin_data]
pub(crate) struct AdminQueue {
    #[pin]
    commands: SpinLockIrq<Commands>,
    /// Held by the thread that rings the doorbell, which must not be preempted while others rely on it.
    #[pin]
    bell: SpinLock<()>,
    #[pin]
    signals: [Signal; DEPTH],
    /// A bit for each slot that no thread holds.
    #[pin]
    vacant: Mutex<u32>,
    #[pin]
    vacated: CondVar,
}

/// A thread's hold on a slot.
pub(crate) struct Seat<'a> {
    queue: &'a AdminQueue,
    slot: usize,
    /// No other thread held one then.
    alone: bool,
}

impl AdminQueue {
    pub(crate) fn new(format: Format) -> impl PinInit<Self, Error> {
        const_assert!(DEPTH == u32::BITS as usize);
        try_pin_init!(Self {
            commands <- new_spinlock_irq!(Commands::new(format)?),
            bell <- new_spinlock!(()),
            signals <- pin_init::pin_init_array_from_fn(|_| Signal::new()),
            vacant <- new_mutex!(u32::MAX),
            vacated <- new_condvar!(),
        })
    }

    /// Waits for a slot.
    pub(crate) fn seat(&self) -> Seat<'_> {
        let mut vacant = self.vacant.lock();
        while *vacant == 0 {
            self.vacated.wait(&mut vacant);
        }
        let (slot, alone) = (vacant.trailing_zeros() as usize, *vacant == u32::MAX);
        *vacant &= !(1 << slot);
        Seat {
            queue: self,
            slot,
            alone,
        }
    }

    /// Wakes the threads whose commands have completed. Returns how many, and any entry's fault.
    pub(crate) fn reap(&self, ring: &impl Memory) -> (u64, Option<Stray>) {
        let (mut completed, mut stray) = (0, None);
        self.commands.lock().reap(ring, |slot| match slot {
            Ok(slot) => {
                self.signals[slot].raise();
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
        self.signals.iter().for_each(Signal::raise);
    }
}

impl Seat<'_> {
    /// Writes the command and sees to it that `ring_doorbell` announces it, here or on another CPU.
    ///
    /// A write to the device can be slow. So no lock that others wait for is held meanwhile, and
    /// whoever is ringing rings once more for all that have come since.
    pub(crate) fn submit(
        &self,
        ring: &impl Memory,
        submission: Submission,
        ring_doorbell: impl Fn(u16),
    ) -> Result {
        self.queue.signals[self.slot].clear();
        let mut commands = self.queue.commands.lock();
        let mut count = commands.submit(ring, self.slot, submission)?;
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

    /// Whether the command is unanswered, and was the only one. Other senders need the CPU more.
    pub(crate) fn is_alone_and_waiting(&self) -> bool {
        self.alone
            && matches!(
                self.queue.commands.lock().slots.get(self.slot),
                Some(Slot::Waiting(_))
            )
    }

    /// Says whether the wait ended before the timeout.
    pub(crate) fn wait(&self, milliseconds: u32) -> bool {
        self.queue.signals[self.slot].wait(milliseconds)
    }

    pub(crate) fn collect(&self) -> Option<Completion> {
        self.queue.commands.lock().collect(self.slot)
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        *self.queue.vacant.lock() |= 1 << self.slot;
        self.queue.vacated.notify_one();
    }
}
