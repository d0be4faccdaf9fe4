// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A learning Ethernet switch, which joins the guests' network interfaces and their RoCE NICs.

use parking_lot::Mutex;
use std::{collections::BTreeMap, ops::Range};

/// The most addresses that the switch remembers. A full table is emptied, and learnt again.
const MAX_LEARNT_ADDRESSES: usize = 4096;
const ETH_ALEN: usize = 6;
const ETH_HLEN: usize = 14;
/// The bit of an address's first byte that marks a multicast or broadcast address.
const GROUP_BIT: u8 = 1;

type MacAddress = [u8; ETH_ALEN];

/// What is plugged into a port of a [`Switch`].
pub trait Interface: Send + Sync {
    /// Accepts a frame, or drops it. The method must not wait for the frame's receiver.
    fn deliver(&self, frame: &[u8]);

    /// Returns whether senders that can pause should do so, as on a lossless Ethernet.
    fn is_congested(&self) -> bool {
        false
    }
}

/// A port with no cable.
struct Unplugged;

impl Interface for Unplugged {
    fn deliver(&self, _frame: &[u8]) {}
}

/// An Ethernet switch, with ports that are numbered from 0. VLAN tags pass through unchanged.
pub struct Switch {
    ports: Vec<Box<dyn Interface>>,
    monitor: Option<Box<dyn Interface>>,
    /// The port at which each source address was last seen.
    learnt: Mutex<BTreeMap<MacAddress, usize>>,
}

impl Switch {
    /// Makes a switch. The interface `monitor` gets a copy of every frame.
    pub fn new(ports: Vec<Box<dyn Interface>>, monitor: Option<Box<dyn Interface>>) -> Self {
        Self {
            ports,
            monitor,
            learnt: Mutex::default(),
        }
    }

    /// Makes a switch whose ports lead to no network interface.
    pub fn unplugged(port_count: usize, monitor: Option<Box<dyn Interface>>) -> Self {
        let mut ports: Vec<Box<dyn Interface>> = Vec::new();
        ports.resize_with(port_count, || Box::new(Unplugged));
        Self::new(ports, monitor)
    }

    /// Forwards a frame that has entered at port `ingress`.
    pub fn forward(&self, ingress: usize, frame: &[u8]) {
        for egress in self.route(ingress, frame) {
            self.deliver(egress, frame);
        }
    }

    /// Mirrors a frame that has entered at port `ingress`, learns its source address, and returns
    /// the ports to deliver it to. A frame that is shorter than its header goes nowhere.
    pub(crate) fn route(
        &self,
        ingress: usize,
        frame: &[u8],
    ) -> impl Iterator<Item = usize> + use<> {
        let ports = match frame.first_chunk::<ETH_HLEN>() {
            Some(header) => {
                self.mirror(frame);
                self.learn_and_look_up(ingress, header)
            }
            None => 0..0,
        };
        ports.filter(move |&egress| egress != ingress)
    }

    /// Learns the source address in `header`, and returns the ports for its destination address.
    fn learn_and_look_up(&self, ingress: usize, header: &[u8; ETH_HLEN]) -> Range<usize> {
        let destination: MacAddress = std::array::from_fn(|index| header[index]);
        let source: MacAddress = std::array::from_fn(|index| header[ETH_ALEN + index]);
        let mut learnt = self.learnt.lock();
        if source[0] & GROUP_BIT == 0 {
            learnt.insert(source, ingress);
            if learnt.len() > MAX_LEARNT_ADDRESSES {
                learnt.clear();
            }
        }
        self.egress_ports(learnt.get(&destination).copied())
    }

    /// Returns the range of just `learnt_port`, or of all ports if the address has not been learnt.
    fn egress_ports(&self, learnt_port: Option<usize>) -> Range<usize> {
        match learnt_port {
            Some(port) => port..port + 1,
            None => 0..self.ports.len(),
        }
    }

    /// Gives a copy of a frame to the monitor.
    pub(crate) fn mirror(&self, frame: &[u8]) {
        if let Some(monitor) = &self.monitor {
            monitor.deliver(frame);
        }
    }

    pub(crate) fn deliver(&self, egress: usize, frame: &[u8]) {
        self.ports[egress].deliver(frame);
    }

    /// Returns whether a frame from port `ingress` to `destination` would reach a congested port.
    pub(crate) fn is_congested(&self, ingress: usize, destination: MacAddress) -> bool {
        let learnt_port = self.learnt.lock().get(&destination).copied();
        self.egress_ports(learnt_port)
            .any(|egress| egress != ingress && self.ports[egress].is_congested())
    }
}
