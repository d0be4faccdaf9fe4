// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Counters: the hardware's, which admin commands read, and a few of the emulator's own.

use crate::{
    config::{Config, Model},
    error::Refusal,
};
use ferry_abi::{
    admin::{GetStats, StatsType},
    roce::stats::{GetPortStats, PortStatsType},
};

/// A counter's set, and its place in the set.
#[derive(Clone, Copy)]
pub(crate) struct Counter(usize, usize);

/// A counter of bytes, followed by one of packets.
#[derive(Clone, Copy)]
pub(crate) struct Traffic(Counter);

/// The set for the frames that go one way: their bytes, their number, and the multicast ones.
#[derive(Clone, Copy)]
pub(crate) struct Frames(Counter);

/// The counters of one kind of request.
#[derive(Clone, Copy)]
pub(crate) struct Requests {
    count: Counter,
    bytes: Counter,
    errors: Option<Counter>,
}

const OWN_SET: usize = StatsType::ALL.len();
const PORT_SETS: usize = OWN_SET + 1;
const OWN_NAMES: [&str; 6] = [
    "admin_commands",
    "admin_failures",
    "failed_wrs",
    "reordered_wrs",
    "cq_events",
    "page_faults",
];

impl Counter {
    pub(crate) const TX: Traffic = Traffic(Self::of(StatsType::Basic, 0));
    pub(crate) const RX: Traffic = Traffic(Self::of(StatsType::Basic, 2));
    pub(crate) const RX_DROPS: Self = Self::of(StatsType::Basic, 4);
    pub(crate) const QKEY_VIOLATIONS: Self = Self::of(StatsType::Basic, 5);
    pub(crate) const SENDS: Requests = Requests {
        count: Self::of(StatsType::Messages, 1),
        bytes: Self::of(StatsType::Messages, 0),
        errors: None,
    };
    pub(crate) const RECV_BYTES: Self = Self::of(StatsType::Messages, 2);
    pub(crate) const RECV_WRS: Self = Self::of(StatsType::Messages, 3);
    pub(crate) const READS: Requests = Self::rdma(StatsType::RdmaRead);
    pub(crate) const READ_SERVED_BYTES: Self = Self::of(StatsType::RdmaRead, 3);
    pub(crate) const WRITES: Requests = Self::rdma(StatsType::RdmaWrite);
    pub(crate) const WRITE_SERVED_BYTES: Self = Self::of(StatsType::RdmaWrite, 3);
    pub(crate) const RETRANSMITTED: Traffic = Traffic(Self::of(StatsType::Network, 0));
    pub(crate) const RETRANSMIT_TIMEOUTS: Self = Self::of(StatsType::Network, 2);
    pub(crate) const UNRESPONSIVE: Self = Self::of(StatsType::Network, 3);
    pub(crate) const ADMIN_COMMANDS: Self = Self(OWN_SET, 0);
    pub(crate) const ADMIN_FAILURES: Self = Self(OWN_SET, 1);
    pub(crate) const FAILED_WRS: Self = Self(OWN_SET, 2);
    pub(crate) const REORDERED_WRS: Self = Self(OWN_SET, 3);
    pub(crate) const CQ_EVENTS: Self = Self(OWN_SET, 4);
    pub(crate) const PAGE_FAULTS: Self = Self(OWN_SET, 5);
    pub(crate) const FRAMES_OUT: Frames = Frames(Self::of_port(PortStatsType::Traffic, 0));
    pub(crate) const FRAMES_IN: Frames = Frames(Self::of_port(PortStatsType::Traffic, 3));
    pub(crate) const DUPLICATE_REQUESTS: Self = Self::of_port(PortStatsType::Errors, 0);
    pub(crate) const OUT_OF_SEQUENCE: Self = Self::of_port(PortStatsType::Errors, 1);
    pub(crate) const ICRC_ERRORS: Self = Self::of_port(PortStatsType::Errors, 2);
    pub(crate) const MALFORMED_PACKETS: Self = Self::of_port(PortStatsType::Errors, 3);
    pub(crate) const PKEY_VIOLATIONS: Self = Self::of_port(PortStatsType::Errors, 4);
    pub(crate) const LINK_DOWNED: Self = Self::of_port(PortStatsType::Errors, 5);
    /// Those sent, and those received.
    pub(crate) const RNR_NAKS: [Self; 2] = Self::naks(0);
    pub(crate) const SEQUENCE_NAKS: [Self; 2] = Self::naks(2);
    pub(crate) const ERROR_NAKS: [Self; 2] = Self::naks(4);

    const fn naks(place: usize) -> [Self; 2] {
        [
            Self::of_port(PortStatsType::Naks, place),
            Self::of_port(PortStatsType::Naks, place + 1),
        ]
    }

    const fn of_port(set: PortStatsType, place: usize) -> Self {
        Self(PORT_SETS + set as usize, place)
    }

    const fn rdma(kind: StatsType) -> Requests {
        Requests {
            count: Self::of(kind, 0),
            bytes: Self::of(kind, 1),
            errors: Some(Self::of(kind, 2)),
        }
    }

    const fn of(kind: StatsType, place: usize) -> Self {
        Self(kind as usize, place)
    }
}

pub(crate) struct Counters {
    sets: [[u64; 6]; PORT_SETS + PortStatsType::ALL.len()],
    mtu: u32,
}

impl Counters {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            sets: Default::default(),
            mtu: config.mtu,
        }
    }

    pub(crate) fn add(&mut self, Counter(set, place): Counter, amount: u32) {
        self.sets[set][place] = self.sets[set][place].wrapping_add(amount.into());
    }

    /// Counts a request that has moved `length` bytes, or has failed.
    pub(crate) fn count_request(&mut self, kind: Option<Requests>, length: Option<u32>) {
        match (kind, length) {
            (Some(kind), Some(length)) => {
                self.add(kind.count, 1);
                self.add(kind.bytes, length);
            }
            (None, Some(_)) => {}
            (_, None) => {
                self.add(Counter::FAILED_WRS, 1);
                kind.and_then(|kind| kind.errors)
                    .into_iter()
                    .for_each(|errors| self.add(errors, 1));
            }
        }
    }

    pub(super) fn list(&self, model: Model) -> Vec<(&'static str, u64)> {
        let hardware = StatsType::ALL.iter().flat_map(|&kind| {
            let names = kind.names().iter().filter_map(|name| name.to_str().ok());
            names.zip(self.sets[kind as usize])
        });
        let Counter(set, place) = Counter::QKEY_VIOLATIONS;
        (hardware.chain([("qkey_violations", self.sets[set][place])]))
            .chain(OWN_NAMES.into_iter().zip(self.sets[OWN_SET]))
            .filter(|&(name, _)| model == Model::Roce || name != "page_faults")
            .collect()
    }

    pub(crate) fn count_traffic(&mut self, Traffic(bytes): Traffic, length: u32) {
        self.add(bytes, length);
        self.add(
            Counter(bytes.0, bytes.1 + 1),
            length.div_ceil(self.mtu).max(1),
        );
    }

    pub(crate) fn count_frames(
        &mut self,
        Frames(Counter(set, place)): Frames,
        frames: u32,
        bytes: u32,
        is_multicast: bool,
    ) {
        for (ahead, amount) in [bytes, frames, frames * u32::from(is_multicast)]
            .into_iter()
            .enumerate()
        {
            self.add(Counter(set, place + ahead), amount);
        }
    }

    pub(super) fn list_port(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let names = PortStatsType::ALL
            .iter()
            .flat_map(|set| set.names())
            .filter_map(|name| name.to_str().ok());
        names.zip(self.sets[PORT_SETS..].as_flattened().iter().copied())
    }

    pub(crate) fn get_port_stats(
        &self,
        &GetPortStats { stats_type: set }: &GetPortStats,
    ) -> Result<[u64; 6], Refusal> {
        let known =
            PortStatsType::from_raw(set).ok_or(Refusal::Value("the counter set", set.into()))?;
        Ok(self.sets[PORT_SETS + known as usize])
    }

    pub(super) fn get_stats(&self, command: &GetStats) -> Result<[u64; 6], Refusal> {
        if command.scope != 0 {
            return Err(Refusal::Unsupported("counters of one queue"));
        }
        let kind = StatsType::from_raw(command.stats_type);
        Ok(self.sets
            [kind.ok_or(Refusal::Value("the counter set", command.stats_type.into()))? as usize])
    }
}
