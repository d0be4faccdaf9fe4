// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The spinlock of the data path.

use crate::lock::SpinLock;
use std::{mem::ManuallyDrop, sync::mpsc, thread, time::Duration};

#[test]
fn the_spinlock_loses_no_update_under_contention() {
    // These numbers are arbitrary.
    const THREADS: u32 = 4;
    const INCREMENTS: u32 = 10_000;

    let counter = SpinLock::new(0);
    thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                for increment in 0..INCREMENTS {
                    let mut guard = counter.lock();
                    let value = *guard;
                    // Even on one CPU, an occasional yield lets the other threads run while the
                    // lock is held.
                    if increment % 1000 == 0 {
                        thread::yield_now();
                    }
                    *guard = value + 1;
                }
            });
        }
    });
    assert_eq!(*counter.lock(), THREADS * INCREMENTS);
}

#[test]
fn a_spinlock_that_is_kept_locked_excludes_others_until_its_resumed_guard_is_dropped() {
    let lock = SpinLock::new(1);
    lock.lock().keep_locked();
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| sender.send(*lock.lock()));
        // The other thread must not get the lock while this one waits. The time is arbitrary.
        let too_early = receiver.recv_timeout(Duration::from_millis(20));

        // SAFETY: This thread has kept the lock, and has no guard of it.
        let mut guard = unsafe { lock.resume() };
        **guard = 2;
        drop(ManuallyDrop::into_inner(guard));
        assert!(too_early.is_err());
        assert_eq!(receiver.recv(), Ok(2));
    });
}

#[test]
fn a_disabled_spinlock_never_waits() {
    let mut lock = SpinLock::new(1);
    // SAFETY: The first guard is given up before the second is taken.
    unsafe { lock.disable() };
    lock.lock().keep_locked();
    assert_eq!(*lock.lock(), 1);
}
