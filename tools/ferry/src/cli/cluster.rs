// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The options that say which guests there are, and what is between them.

use super::values::{count, device, interface, name};
use clap::{ArgAction, Args, ValueEnum, builder::RangedU64ValueParser};
use ferry_device::{Fault, Model};
use ferry_protocol::wire::Device;
use ferry_server::ethernet;
use std::{
    ffi::OsString,
    io,
    ops::Range,
    path::{self, PathBuf},
};

const MAX_GUESTS: u64 = 64;
const MAX_NICS: u64 = 32;
/// Each has threads and descriptors in the device's process.
const MAX_ALL_NICS: usize = 256;
/// As many as their subnet has addresses.
const MAX_TOTAL_GUESTS: u64 = 254;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Link {
    /// The device copies from one guest's memory to the other's
    Direct,
    /// RoCE v2 packets on the guests' Ethernet
    Packets,
}

#[derive(Args)]
pub(crate) struct ClusterOptions {
    /// Each guest's RDMA device. In a list, such as roce,rxe, the last is for all further guests
    #[arg(long = "device", value_name = "DEVICE", default_value = "efa", value_delimiter = ',', value_parser = device(), ignore_case = true, action = ArgAction::Set)]
    pub(crate) devices: Vec<Device>,
    /// The number of guests [default: one for each device in the list]
    #[arg(long, value_name = "N", value_parser = count(MAX_GUESTS))]
    guests: Option<usize>,
    /// RDMA devices in each guest
    #[arg(long, value_name = "N", default_value = "1", value_parser = count(MAX_NICS))]
    pub(crate) nics: usize,
    /// What carries the RoCE device's traffic [default: direct, unless an option needs packets]
    #[arg(long, ignore_case = true)]
    link: Option<Link>,
    /// Record every frame of the guests' Ethernet in FILE, for Wireshark
    #[arg(long, value_name = "FILE")]
    pub(crate) pcap: Option<PathBuf>,
    /// Join the guests' Ethernet to a tap interface, and so to runs on other machines
    #[arg(long, value_name = "NAME", value_parser = interface)]
    pub(crate) tap: Option<String>,
    /// The first guest's number, which keeps names and addresses apart between joined runs
    #[arg(long, value_name = "N", default_value = "0", requires = "tap", value_parser = RangedU64ValueParser::<usize>::new().range(0..MAX_TOTAL_GUESTS))]
    first_guest: usize,
    /// The number of guests in all joined runs [default: up to this run's last]
    #[arg(long, value_name = "N", requires = "tap", value_parser = count(MAX_TOTAL_GUESTS))]
    total_guests: Option<usize>,
}

impl ClusterOptions {
    pub(crate) fn count(&self) -> usize {
        self.guests.unwrap_or(self.devices.len())
    }

    /// Those of all guests. A guest's are numbered in a row.
    pub(crate) fn all_nics(&self) -> usize {
        self.count() * self.nics
    }

    /// A guest's network interfaces. Every device but an EFA goes with one.
    pub(crate) fn interfaces(&self) -> usize {
        if self.device(0) == Device::Efa {
            1
        } else {
            self.nics
        }
    }

    /// Unless the user has said how many guests there are, makes them enough for one `number`.
    pub(super) fn reach(&mut self, number: usize) {
        let wanted = number.saturating_sub(self.first_guest).saturating_add(1);
        self.guests
            .get_or_insert(wanted.min(MAX_GUESTS as usize).max(self.devices.len()));
    }

    /// The guests' numbers. An index counts from 0 instead.
    pub(crate) fn numbers(&self) -> Range<usize> {
        self.first_guest..self.first_guest + self.count()
    }

    pub(crate) fn number(&self, index: usize) -> usize {
        self.first_guest + index
    }

    pub(crate) fn total(&self) -> usize {
        self.total_guests.unwrap_or(self.numbers().end)
    }

    pub(crate) fn device(&self, index: usize) -> Device {
        self.devices[index.min(self.devices.len() - 1)]
    }

    /// That of the guests which have an emulated device.
    pub(crate) fn model(&self) -> Option<Model> {
        self.devices.iter().find_map(|device| match device {
            Device::Efa => Some(Model::Efa),
            Device::Roce => Some(Model::Roce),
            Device::Rxe | Device::Siw => None,
        })
    }

    pub(crate) fn ethernet(&self) -> ethernet::Settings {
        ethernet::Settings {
            interfaces: self.count() * self.interfaces(),
            tap: self.tap.clone(),
            pcap: self.pcap.clone(),
        }
    }

    /// The first option that the direct link cannot serve.
    fn need_for_packets(&self, faults: &[Fault]) -> Option<&'static str> {
        let needs = [
            ("--pcap", self.pcap.is_some()),
            ("--tap", self.tap.is_some()),
            ("a packet fault", faults.iter().any(Fault::needs_packets)),
            ("rxe", self.devices.contains(&Device::Rxe)),
            ("--link packets", self.link == Some(Link::Packets)),
        ];
        needs
            .into_iter()
            .find_map(|(option, given)| given.then_some(option))
    }

    /// Whether emulated NICs are on the packet link.
    pub(crate) fn has_packets(&self, faults: &[Fault]) -> bool {
        self.model().is_some() && self.need_for_packets(faults).is_some()
    }

    pub(super) fn check(&self, faults: &[Fault]) -> Result<(), String> {
        let (devices, end) = (&self.devices, self.numbers().end);
        let is_roce = |device: &Device| matches!(device, Device::Roce | Device::Rxe);
        if devices.iter().any(|device| *device != devices[0]) && !devices.iter().all(is_roce) {
            return Err("--device: only roce and rxe can talk to each other".into());
        } else if devices.len() > self.count().min(MAX_GUESTS as usize) {
            return Err("--device lists more devices than there are guests".into());
        } else if self.all_nics() > MAX_ALL_NICS {
            return Err(format!(
                "--nics: the guests can have at most {MAX_ALL_NICS} in all"
            ));
        } else if end > MAX_TOTAL_GUESTS as usize {
            return Err(format!(
                "--first-guest: no guest can have a number above {}",
                MAX_TOTAL_GUESTS - 1
            ));
        } else if end > self.total() {
            return Err(format!(
                "--total-guests: this run has guest{}, so there are at least {end}",
                end - 1
            ));
        }
        match (self.model(), self.need_for_packets(faults), self.link) {
            (Some(Model::Efa), Some(option), _) => Err(format!(
                "{option} needs --device roce: EFA's packets are not public, but --trace shows its traffic"
            )),
            (Some(_), Some(option), Some(Link::Direct)) => Err(format!(
                "{option} needs packets, which --link direct does not have"
            )),
            (None, _, Some(Link::Direct)) => {
                Err("--link direct is only for --device efa and --device roce".into())
            }
            _ => Ok(()),
        }
    }

    /// The same options for the device's process, on the link that `faults` need.
    pub(crate) fn arguments(&self, faults: &[Fault]) -> io::Result<Vec<OsString>> {
        let devices: Vec<_> = self.devices.iter().map(|device| device.name()).collect();
        let link = if self.has_packets(faults) {
            Link::Packets
        } else {
            Link::Direct
        };
        let mut words = vec![
            format!("--device={}", devices.join(",")),
            format!("--guests={}", self.count()),
            format!("--nics={}", self.nics),
            format!("--link={}", name(&link)),
        ];
        if let Some(tap) = &self.tap {
            words.extend([
                format!("--tap={tap}"),
                format!("--first-guest={}", self.first_guest),
            ]);
        }
        let mut words: Vec<OsString> = words.into_iter().map(Into::into).collect();
        if let Some(path) = &self.pcap {
            words.extend(["--pcap".into(), path::absolute(path)?.into()]);
        }
        Ok(words)
    }
}
