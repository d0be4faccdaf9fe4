// SPDX-License-Identifier: GPL-2.0

//! What is kept of a kernel client's queue pair, to check its completions by.

use super::{Capacity, State};
use crate::{
    bindings,
    outstanding::Outstanding,
    wr, //
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc, //
    },
};

pub(crate) struct Queues {
    send: Arc<Outstanding>,
    recv: Arc<Outstanding>,
    /// `recv` is an SRQ's, which outlasts the QP's states.
    shares_receives: bool,
    /// The addresses of the send CQ and the receive CQ, to be compared.
    cqs: [usize; 2],
    signal_all: bool,
    in_error: Atomic<bool>,
    /// The client has modified the QP, and so has finished making it.
    modified: Atomic<bool>,
}

impl Queues {
    pub(super) fn new(
        cqs: [*mut bindings::ib_cq; 2],
        shared: Option<Arc<Outstanding>>,
        signal_all: bool,
    ) -> Result<KBox<Self>> {
        let queues = Self {
            send: Outstanding::new(false)?,
            shares_receives: shared.is_some(),
            recv: shared.map_or_else(|| Outstanding::new(true), Ok)?,
            cqs: cqs.map(|cq| cq.addr()),
            signal_all,
            in_error: Atomic::new(false),
            modified: Atomic::new(false),
        };
        Ok(KBox::new(queues, GFP_KERNEL)?)
    }

    fn own_receives(&self) -> Option<&Outstanding> {
        (!self.shares_receives).then_some(&*self.recv)
    }

    pub(super) fn reserve(&self, capacity: &Capacity) {
        self.send.reserve(capacity.send_wr);
        self.own_receives()
            .inspect(|recv| recv.reserve(capacity.recv_wr));
    }

    pub(super) fn note_first_modify(&self) {
        self.modified.store(true, Release);
    }

    /// The client has moved the QP to `state`.
    pub(super) fn enter(&self, state: State) {
        self.in_error.store(state == State::Error, Relaxed);
        if state == State::Reset {
            self.send.clear();
            self.own_receives().inspect(|recv| recv.clear());
        }
    }

    /// One of the two, of a QP of type `kind`. `None` for receives that belong on an SRQ.
    pub(crate) fn for_post(&self, kind: u32, receives: bool) -> Option<wr::Queue<'_>> {
        Some(wr::Queue {
            outstanding: if receives {
                self.own_receives()?
            } else {
                &self.send
            },
            kind,
            signal_all: self.signal_all,
            in_error: self.in_error.load(Relaxed),
        })
    }

    /// The queue that `token` would be of, if that completes on the CQ at address `cq`.
    pub(crate) fn of_token(&self, token: u64, cq: usize) -> Option<&Outstanding> {
        let receive = Outstanding::is_receive(token);
        // An SRQ can have receives while a QP on it is being made, and their completions name that
        // QP. A request on the QP's own queues shows that the client has finished making it.
        if receive && self.shares_receives && !self.modified.load(Acquire) {
            return None;
        }
        let queue = if receive { &self.recv } else { &self.send };
        (self.cqs[usize::from(receive)] == cq).then_some(&**queue)
    }
}
