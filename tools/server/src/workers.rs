// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Threads that each take one NIC's backlog off the timer thread.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{SyncSender, sync_channel},
    },
    thread,
};

pub(super) struct Workers {
    /// A send succeeds only if its worker is waiting.
    inboxes: Vec<SyncSender<usize>>,
    /// For each NIC, whether a worker has it.
    taken: Arc<[AtomicBool]>,
}

impl Workers {
    /// `work` is given a NIC, and a function that gives it back.
    pub(super) fn start(
        count: usize,
        nics: usize,
        work: impl Fn(usize, &dyn Fn()) + Clone + Send + 'static,
    ) -> Self {
        let taken: Arc<[AtomicBool]> = (0..nics).map(|_| AtomicBool::new(false)).collect();
        let start = |_| {
            let ((inbox, jobs), work, taken) =
                (sync_channel::<usize>(0), work.clone(), taken.clone());
            thread::spawn(move || {
                jobs.iter()
                    .for_each(|nic| work(nic, &|| taken[nic].store(false, SeqCst)))
            });
            inbox
        };
        Self {
            inboxes: (0..count).map(start).collect(),
            taken,
        }
    }

    pub(super) fn has(&self, nic: usize) -> bool {
        self.taken[nic].load(SeqCst)
    }

    /// Says whether a worker was free for `nic`.
    pub(super) fn take(&self, nic: usize) -> bool {
        self.taken[nic].store(true, SeqCst);
        let is_taken = self.inboxes.iter().any(|inbox| inbox.try_send(nic).is_ok());
        if !is_taken {
            self.taken[nic].store(false, SeqCst);
        }
        is_taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::{Barrier, mpsc::channel};

    #[test]
    fn a_nic_is_taken_only_by_a_free_worker_and_until_that_gives_it_back() {
        let (gate, (ended, ends)) = (Arc::new(Barrier::new(2)), channel());
        let its_gate = gate.clone();
        let workers = Workers::start(1, 3, move |nic, release| {
            its_gate.wait();
            release();
            ended.send(nic).unwrap();
        });
        while !workers.take(2) {}
        assert!(!workers.take(0));
        assert_eq!([0, 1, 2].map(|nic| workers.has(nic)), [false, false, true]);
        gate.wait();
        assert_eq!(ends.recv(), Ok(2));
        assert!(!workers.has(2));
    }
}
