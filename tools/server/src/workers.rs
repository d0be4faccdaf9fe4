// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A pool of threads, each of which takes over one busy NIC at a time from the timer thread.
//!
//! The device server's *timer thread* does the emulated NICs' work when it falls due. With a
//! worker, one NIC's long copies do not delay the other NICs.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{SyncSender, sync_channel},
    },
    thread,
};

pub(super) struct Workers {
    /// A channel to each worker, for the index of a NIC. The channels have no buffer, so a send
    /// succeeds only if its worker is idle.
    channels: Vec<SyncSender<usize>>,
    /// For each NIC, whether a worker has it.
    is_taken: Arc<[AtomicBool]>,
}

impl Workers {
    /// Starts `worker_count` threads, for a network of `nic_count` NICs.
    ///
    /// A worker calls `work` with the index of its NIC, and with a function that gives the NIC
    /// back.
    pub(super) fn start(
        worker_count: usize,
        nic_count: usize,
        work: impl Fn(usize, &dyn Fn()) + Clone + Send + 'static,
    ) -> Self {
        let is_taken: Arc<[AtomicBool]> = (0..nic_count).map(|_| AtomicBool::new(false)).collect();
        let mut channels = Vec::new();
        for _ in 0..worker_count {
            let (sender, receiver) = sync_channel::<usize>(0);
            channels.push(sender);
            let work = work.clone();
            let is_taken = is_taken.clone();
            thread::spawn(move || {
                for nic in receiver {
                    let give_back = || is_taken[nic].store(false, SeqCst);
                    work(nic, &give_back);
                }
            });
        }
        Self { channels, is_taken }
    }

    /// Returns whether a worker has `nic`.
    pub(super) fn has(&self, nic: usize) -> bool {
        self.is_taken[nic].load(SeqCst)
    }

    /// Hands `nic` to an idle worker, and returns whether there was one.
    pub(super) fn try_hand_over(&self, nic: usize) -> bool {
        // The flag is set first, since the worker may clear it again before `try_send` has
        // returned.
        self.is_taken[nic].store(true, SeqCst);
        for channel in &self.channels {
            let sent = channel.try_send(nic);
            if sent.is_ok() {
                return true;
            }
        }
        self.is_taken[nic].store(false, SeqCst);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::{Barrier, mpsc::channel};

    #[test]
    fn only_an_idle_worker_takes_a_nic_and_has_it_until_it_gives_it_back() {
        // The barrier is for two threads: the worker, and the test.
        let may_finish = Arc::new(Barrier::new(2));
        let (finished_sender, finished) = channel();
        let worker_count = 1;
        let nic_count = 3;
        let workers = Workers::start(worker_count, nic_count, {
            let may_finish = may_finish.clone();
            move |nic, give_back| {
                may_finish.wait();
                give_back();
                finished_sender.send(nic).unwrap();
            }
        });
        // The worker's thread may not be waiting yet.
        while !workers.try_hand_over(2) {}
        // The only worker has NIC 2, and so cannot take NIC 0.
        assert!(!workers.try_hand_over(0));
        assert_eq!([0, 1, 2].map(|nic| workers.has(nic)), [false, false, true]);
        may_finish.wait();
        assert_eq!(finished.recv(), Ok(2));
        assert!(!workers.has(2));
    }
}
