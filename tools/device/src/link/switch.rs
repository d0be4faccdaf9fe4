// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! An Ethernet switch that learns where addresses are.

use parking_lot::Mutex;
use std::collections::BTreeMap;

/// The most addresses that are remembered. A full table is emptied, and learnt anew.
const TABLE_SIZE: usize = 4096;
const HEADER: usize = 14;

/// What a port of a [`Switch`] leads to.
pub trait Interface: Send + Sync {
    /// Takes a frame, or drops it. It must not wait for the frame's receiver.
    fn deliver(&self, frame: &[u8]);

    /// Whether senders that can wait should, as on a lossless Ethernet.
    fn is_congested(&self) -> bool {
        false
    }
}

/// A port with no cable.
struct Unplugged;

impl Interface for Unplugged {
    fn deliver(&self, _: &[u8]) {}
}

/// Ports, numbered from 0. It passes VLAN tags through.
pub struct Switch {
    ports: Vec<Box<dyn Interface>>,
    monitor: Option<Box<dyn Interface>>,
    table: Mutex<BTreeMap<[u8; 6], usize>>,
}

impl Switch {
    /// `monitor` gets a copy of every frame.
    pub fn new(ports: Vec<Box<dyn Interface>>, monitor: Option<Box<dyn Interface>>) -> Self {
        Self {
            ports,
            monitor,
            table: Mutex::default(),
        }
    }

    /// One whose ports lead to no network interface.
    pub fn unplugged(ports: usize, monitor: Option<Box<dyn Interface>>) -> Self {
        Self::new(
            (0..ports).map(|_| Box::new(Unplugged) as _).collect(),
            monitor,
        )
    }

    /// Passes on a frame that has come in at port `from`.
    pub fn forward(&self, from: usize, frame: &[u8]) {
        self.admit(from, frame)
            .for_each(|to| self.deliver(to, frame));
    }

    /// Takes note of a frame, and returns the ports that it goes to.
    pub(crate) fn admit(&self, from: usize, frame: &[u8]) -> impl Iterator<Item = usize> + use<> {
        let ports = frame.first_chunk::<HEADER>().map_or(0..0, |header| {
            self.mirror(frame);
            let [destination, source] = [0, 6].map(|at| std::array::from_fn(|n| header[at + n]));
            let mut table = self.table.lock();
            if source[0] & 1 == 0
                && table.insert(source, from).is_none()
                && table.len() > TABLE_SIZE
            {
                table.clear();
            }
            table
                .get(&destination)
                .map_or(0..self.ports.len(), |&port| port..port + 1)
        });
        ports.filter(move |&to| to != from)
    }

    pub(crate) fn mirror(&self, frame: &[u8]) {
        self.monitor
            .iter()
            .for_each(|monitor| monitor.deliver(frame));
    }

    pub(crate) fn deliver(&self, to: usize, frame: &[u8]) {
        self.ports[to].deliver(frame);
    }

    /// Whether a frame from port `from` to `mac` would meet congestion.
    pub(crate) fn is_congested(&self, from: usize, mac: [u8; 6]) -> bool {
        let known = self.table.lock().get(&mac).copied();
        let mut ports = known.map_or(0..self.ports.len(), |port| port..port + 1);
        ports.any(|to| to != from && self.ports[to].is_congested())
    }
}
