// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A NIC's statistics: the hardware's counters, which drivers read with admin commands, and a few
//! that only the emulator has. `ferry ctl counters` shows both.
//!
//! Counters are kept in sets of six, since one admin command returns one set. A hardware counter's
//! position in its set is that of its name in `StatsType::names` or `PortStatsType::names`.
//! `QKEY_VIOLATIONS` has no name there, and follows those that do.

use crate::{
    config::{Config, Model},
    error::AdminError,
};
use ferry_abi::{
    admin::{GetStats, StatsType},
    roce::stats::{GetPortStats, PortStatsType},
};

type CounterSet = [u64; 6];

// The sets of `StatsType` come first, then the emulator's own, and then those of `PortStatsType`.
const EMULATOR_SET: usize = StatsType::ALL.len();
const FIRST_PORT_SET: usize = EMULATOR_SET + 1;
const SET_COUNT: usize = FIRST_PORT_SET + PortStatsType::ALL.len();

/// Identifies one counter.
#[derive(Clone, Copy)]
pub(crate) struct Counter {
    set: usize,
    position: usize,
}

/// The counters of one kind of traffic.
#[derive(Clone, Copy)]
pub(crate) struct TrafficCounters {
    bytes: Counter,
    packets: Counter,
}

/// The counters of the Ethernet frames that go one way through a RoCE port.
#[derive(Clone, Copy)]
pub(crate) struct FrameCounters {
    bytes: Counter,
    frames: Counter,
    multicast_frames: Counter,
}

/// The counters of one kind of send WR.
#[derive(Clone, Copy)]
pub(crate) struct WrCounters {
    wrs: Counter,
    bytes: Counter,
    /// `None` for sends, whose set of counters has none for errors.
    errors: Option<Counter>,
}

/// The counters of one kind of NAK.
#[derive(Clone, Copy)]
pub(crate) struct NakCounters {
    pub(crate) sent: Counter,
    pub(crate) received: Counter,
}

// Each number below is a counter's position in its set. For a group of counters, such as `TX`, the
// number is the position of the group's first counter.
impl Counter {
    pub(crate) const TX: TrafficCounters = Self::traffic(StatsType::Basic, 0);
    pub(crate) const RX: TrafficCounters = Self::traffic(StatsType::Basic, 2);
    pub(crate) const RX_DROPS: Self = Self::device(StatsType::Basic, 4);
    pub(crate) const QKEY_VIOLATIONS: Self = Self::device(StatsType::Basic, 5);
    pub(crate) const SENDS: WrCounters = WrCounters {
        bytes: Self::device(StatsType::Messages, 0),
        wrs: Self::device(StatsType::Messages, 1),
        errors: None,
    };
    pub(crate) const RECV_BYTES: Self = Self::device(StatsType::Messages, 2);
    pub(crate) const RECV_WRS: Self = Self::device(StatsType::Messages, 3);
    pub(crate) const READS: WrCounters = Self::rdma(StatsType::RdmaRead);
    pub(crate) const READ_RESP_BYTES: Self = Self::device(StatsType::RdmaRead, 3);
    pub(crate) const WRITES: WrCounters = Self::rdma(StatsType::RdmaWrite);
    pub(crate) const WRITE_RECV_BYTES: Self = Self::device(StatsType::RdmaWrite, 3);
    pub(crate) const RETRANSMITTED: TrafficCounters = Self::traffic(StatsType::Network, 0);
    pub(crate) const RETRANSMIT_TIMEOUTS: Self = Self::device(StatsType::Network, 2);
    pub(crate) const UNRESPONSIVE: Self = Self::device(StatsType::Network, 3);

    pub(crate) const ADMIN_COMMANDS: Self = Self::emulator(0);
    pub(crate) const ADMIN_FAILURES: Self = Self::emulator(1);
    pub(crate) const FAILED_WRS: Self = Self::emulator(2);
    pub(crate) const REORDERED_WRS: Self = Self::emulator(3);
    pub(crate) const CQ_EVENTS: Self = Self::emulator(4);
    pub(crate) const PAGE_FAULTS: Self = Self::emulator(5);

    pub(crate) const FRAMES_OUT: FrameCounters = Self::frames(0);
    pub(crate) const FRAMES_IN: FrameCounters = Self::frames(3);
    pub(crate) const DUPLICATE_REQUESTS: Self = Self::port(PortStatsType::Errors, 0);
    pub(crate) const OUT_OF_SEQUENCE: Self = Self::port(PortStatsType::Errors, 1);
    pub(crate) const ICRC_ERRORS: Self = Self::port(PortStatsType::Errors, 2);
    pub(crate) const MALFORMED_PACKETS: Self = Self::port(PortStatsType::Errors, 3);
    pub(crate) const PKEY_VIOLATIONS: Self = Self::port(PortStatsType::Errors, 4);
    pub(crate) const LINK_DOWNED: Self = Self::port(PortStatsType::Errors, 5);
    pub(crate) const RNR_NAKS: NakCounters = Self::naks(0);
    pub(crate) const SEQUENCE_NAKS: NakCounters = Self::naks(2);
    pub(crate) const ERROR_NAKS: NakCounters = Self::naks(4);

    const fn device(set: StatsType, position: usize) -> Self {
        Self {
            set: set as usize,
            position,
        }
    }

    const fn emulator(position: usize) -> Self {
        Self {
            set: EMULATOR_SET,
            position,
        }
    }

    const fn port(set: PortStatsType, position: usize) -> Self {
        Self {
            set: FIRST_PORT_SET + set as usize,
            position,
        }
    }

    const fn traffic(set: StatsType, first: usize) -> TrafficCounters {
        TrafficCounters {
            bytes: Self::device(set, first),
            packets: Self::device(set, first + 1),
        }
    }

    const fn rdma(set: StatsType) -> WrCounters {
        WrCounters {
            wrs: Self::device(set, 0),
            bytes: Self::device(set, 1),
            errors: Some(Self::device(set, 2)),
        }
    }

    const fn frames(first: usize) -> FrameCounters {
        FrameCounters {
            bytes: Self::port(PortStatsType::Traffic, first),
            frames: Self::port(PortStatsType::Traffic, first + 1),
            multicast_frames: Self::port(PortStatsType::Traffic, first + 2),
        }
    }

    const fn naks(first: usize) -> NakCounters {
        NakCounters {
            sent: Self::port(PortStatsType::Naks, first),
            received: Self::port(PortStatsType::Naks, first + 1),
        }
    }
}

/// The values of all counters of one NIC.
pub(crate) struct Counters {
    sets: [CounterSet; SET_COUNT],
    mtu: u32,
}

impl Counters {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            sets: Default::default(),
            mtu: config.mtu,
        }
    }

    fn get(&self, counter: Counter) -> u64 {
        self.sets[counter.set][counter.position]
    }

    pub(crate) fn add(&mut self, counter: Counter, amount: u32) {
        let value = &mut self.sets[counter.set][counter.position];
        *value = value.wrapping_add(amount.into());
    }

    /// Counts a send WR that has moved `length` bytes. `counters` is `None` for a kind of WR that
    /// has no counters of its own.
    pub(crate) fn count_successful_wr(&mut self, counters: Option<WrCounters>, length: u32) {
        if let Some(counters) = counters {
            self.add(counters.wrs, 1);
            self.add(counters.bytes, length);
        }
    }

    /// Counts a send WR that has failed or has been flushed.
    pub(crate) fn count_failed_wr(&mut self, counters: Option<WrCounters>) {
        self.add(Counter::FAILED_WRS, 1);
        if let Some(errors) = counters.and_then(|counters| counters.errors) {
            self.add(errors, 1);
        }
    }

    /// Counts `length` bytes, and the packets of the device's MTU that they would take.
    pub(crate) fn count_traffic(&mut self, counters: TrafficCounters, length: u32) {
        self.add(counters.bytes, length);
        self.add(counters.packets, length.div_ceil(self.mtu).max(1));
    }

    /// Counts a number of `frames`, which have so many `bytes` together.
    pub(crate) fn count_frames(
        &mut self,
        counters: FrameCounters,
        frames: u32,
        bytes: u32,
        is_multicast: bool,
    ) {
        self.add(counters.bytes, bytes);
        self.add(counters.frames, frames);
        if is_multicast {
            self.add(counters.multicast_frames, frames);
        }
    }

    /// Returns the device's and the emulator's counters, each with its name.
    pub(super) fn list(&self, model: Model) -> Vec<(&'static str, u64)> {
        let mut list = Vec::new();
        for &set in StatsType::ALL {
            let names = set.names().iter().filter_map(|name| name.to_str().ok());
            // A set's names are in the order of its values.
            list.extend(names.zip(self.sets[set as usize]));
        }
        list.extend([
            ("qkey_violations", self.get(Counter::QKEY_VIOLATIONS)),
            ("admin_commands", self.get(Counter::ADMIN_COMMANDS)),
            ("admin_failures", self.get(Counter::ADMIN_FAILURES)),
            ("failed_wrs", self.get(Counter::FAILED_WRS)),
            ("reordered_wrs", self.get(Counter::REORDERED_WRS)),
            ("cq_events", self.get(Counter::CQ_EVENTS)),
        ]);
        if model == Model::Roce {
            list.push(("page_faults", self.get(Counter::PAGE_FAULTS)));
        }
        list
    }

    /// Returns the counters of a RoCE port, each with its name.
    pub(super) fn list_port(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let names = PortStatsType::ALL.iter().flat_map(|set| set.names());
        let names = names.filter_map(|name| name.to_str().ok());
        let values = self.sets[FIRST_PORT_SET..].as_flattened();
        // The pairing relies on every port set having a name for each of its six values.
        names.zip(values.iter().copied())
    }

    pub(crate) fn get_port_stats(&self, command: &GetPortStats) -> Result<CounterSet, AdminError> {
        let Some(set) = PortStatsType::from_raw(command.stats_type) else {
            return Err(AdminError::BadValue(
                "the counter set",
                command.stats_type.into(),
            ));
        };
        Ok(self.sets[FIRST_PORT_SET + set as usize])
    }

    pub(super) fn get_stats(&self, command: &GetStats) -> Result<CounterSet, AdminError> {
        // Scope 0 is the whole device.
        if command.scope != 0 {
            return Err(AdminError::Unsupported("counters of one queue"));
        }
        let Some(set) = StatsType::from_raw(command.stats_type) else {
            return Err(AdminError::BadValue(
                "the counter set",
                command.stats_type.into(),
            ));
        };
        Ok(self.sets[set as usize])
    }
}
