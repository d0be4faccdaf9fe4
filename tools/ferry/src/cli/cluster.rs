// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The options that define the cluster: how many guests there are, which RDMA devices they have,
//! and the network between them.
//!
//! A guest has an *index*, which counts the guests of this run from 0, and a *number*, which is in
//! its name and its address. The two differ only with `--first-guest`.

use super::values;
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

const MAX_GUESTS: usize = 64;
const MAX_NICS_PER_GUEST: usize = 32;
/// Each NIC takes threads and file descriptors in the device server.
const MAX_TOTAL_NICS: usize = 256;
/// The guests of all joined runs share one /24 subnet.
const MAX_TOTAL_GUESTS: usize = 254;

/// How the emulated RoCE devices reach each other.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Link {
    /// The device copies straight from one guest's memory to the other's
    Direct,
    /// The device sends RoCE v2 packets over the guests' Ethernet
    Packets,
}

#[derive(Args)]
pub(crate) struct ClusterOptions {
    /// The guests' RDMA device, or a list such as roce,rxe with one for each guest; the last
    /// repeats
    #[arg(long = "device", value_name = "DEVICE", default_value = "efa")]
    #[arg(value_delimiter = ',', value_parser = values::device())]
    #[arg(ignore_case = true, action = ArgAction::Set)]
    pub(crate) devices: Vec<Device>,
    /// The number of guests [default: one for each device in the list]
    #[arg(long, value_name = "N", value_parser = values::count(MAX_GUESTS))]
    guests: Option<usize>,
    /// The number of RDMA devices in each guest
    #[arg(long, value_name = "N", default_value = "1")]
    #[arg(value_parser = values::count(MAX_NICS_PER_GUEST))]
    pub(crate) nics: usize,
    /// How the RoCE device carries its traffic [default: direct, unless an option needs packets]
    #[arg(long, ignore_case = true)]
    link: Option<Link>,
    /// Capture every frame of the guests' Ethernet in FILE, for Wireshark
    #[arg(long, value_name = "FILE")]
    pub(crate) pcap: Option<PathBuf>,
    /// Connect the guests' Ethernet to a tap interface, to join runs on other machines
    #[arg(long, value_name = "NAME", value_parser = values::interface)]
    pub(crate) tap: Option<String>,
    /// The number of this run's first guest, so that joined runs have distinct names and addresses
    #[arg(long, value_name = "N", default_value = "0", requires = "tap")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(0..MAX_TOTAL_GUESTS as u64))]
    first_guest: usize,
    /// The number of guests in all joined runs [default: up to this run's last guest]
    #[arg(long, value_name = "N", requires = "tap")]
    #[arg(value_parser = values::count(MAX_TOTAL_GUESTS))]
    total_guests: Option<usize>,
}

impl ClusterOptions {
    /// Returns the number of guests in this run.
    pub(crate) fn guest_count(&self) -> usize {
        self.guests.unwrap_or(self.devices.len())
    }

    /// Returns the number of guests in all runs that `--tap` joins.
    pub(crate) fn total_guests(&self) -> usize {
        self.total_guests.unwrap_or(self.guest_numbers().end)
    }

    pub(crate) fn guest_numbers(&self) -> Range<usize> {
        self.first_guest..self.first_guest + self.guest_count()
    }

    pub(crate) fn guest_number(&self, index: usize) -> usize {
        self.first_guest + index
    }

    /// Makes the run large enough to have a guest with `number`, unless `--guests` was given.
    pub(super) fn grow_to_include(&mut self, number: usize) {
        if self.guests.is_none() {
            let needed = number.saturating_sub(self.first_guest).saturating_add(1);
            self.guests = Some(needed.min(MAX_GUESTS).max(self.devices.len()));
        }
    }

    /// Returns the kind of RDMA device that the guest at `index` has.
    pub(crate) fn device(&self, index: usize) -> Device {
        self.devices[index.min(self.devices.len() - 1)]
    }

    /// Returns the number of Ethernet interfaces in each guest. An EFA needs none of its own, but
    /// every other RDMA device is paired with one.
    pub(crate) fn interfaces(&self) -> usize {
        // `validate_guests` lets an EFA mix with no other device, so the guest at index 0 stands
        // for all.
        match self.device(0) {
            // That one interface carries the guests' TCP/IP traffic.
            Device::Efa => 1,
            _ => self.nics,
        }
    }

    /// Returns the kind of NIC to emulate, or `None` if all guests use the kernel's software
    /// devices.
    pub(crate) fn model(&self) -> Option<Model> {
        self.devices.iter().find_map(|device| match device {
            Device::Efa => Some(Model::Efa),
            Device::Roce => Some(Model::Roce),
            Device::Rxe | Device::Siw => None,
        })
    }

    /// Returns the settings of the guests' Ethernet switch.
    pub(crate) fn ethernet(&self) -> ethernet::Settings {
        ethernet::Settings {
            interfaces: self.guest_count() * self.interfaces(),
            tap: self.tap.clone(),
            pcap: self.pcap.clone(),
        }
    }

    /// Names, for an error message, the first option that works only with `--link packets`.
    fn option_needing_packets(&self, faults: &[Fault]) -> Option<&'static str> {
        if self.pcap.is_some() {
            Some("--pcap")
        } else if self.tap.is_some() {
            Some("--tap")
        } else if faults.iter().any(Fault::needs_packets) {
            Some("a packet fault")
        } else if self.devices.contains(&Device::Rxe) {
            Some("rxe")
        } else if self.link == Some(Link::Packets) {
            Some("--link packets")
        } else {
            None
        }
    }

    /// Returns whether the emulated NICs send real packets.
    pub(crate) fn uses_packets(&self, faults: &[Fault]) -> bool {
        self.model().is_some() && self.option_needing_packets(faults).is_some()
    }

    /// Rejects options that contradict each other or exceed a limit.
    pub(super) fn validate(&self, faults: &[Fault]) -> Result<(), String> {
        self.validate_guests()?;
        self.validate_link(faults)
    }

    fn validate_guests(&self) -> Result<(), String> {
        let devices = &self.devices;
        let is_mixed = devices.iter().any(|device| *device != devices[0]);
        let speaks_roce = |device: &Device| matches!(device, Device::Roce | Device::Rxe);
        if is_mixed && !devices.iter().all(speaks_roce) {
            return Err("--device: only roce and rxe can talk to each other".into());
        }
        if devices.len() > self.guest_count().min(MAX_GUESTS) {
            return Err("--device lists more devices than there are guests".into());
        }
        if self.guest_count() * self.nics > MAX_TOTAL_NICS {
            return Err(format!(
                "--nics: the guests can have at most {MAX_TOTAL_NICS} in all"
            ));
        }
        let end = self.guest_numbers().end;
        if end > MAX_TOTAL_GUESTS {
            let highest = MAX_TOTAL_GUESTS - 1;
            return Err(format!(
                "--first-guest: no guest can have a number above {highest}"
            ));
        }
        if end > self.total_guests() {
            let last = end - 1;
            return Err(format!(
                "--total-guests: this run has guest{last}, so there are at least {end}"
            ));
        }
        Ok(())
    }

    fn validate_link(&self, faults: &[Fault]) -> Result<(), String> {
        let wants_direct = self.link == Some(Link::Direct);
        match (self.model(), self.option_needing_packets(faults)) {
            (Some(Model::Efa), Some(option)) => Err(format!(
                "{option} needs --device roce: EFA's packets are not public, \
                but --trace shows its traffic"
            )),
            (Some(_), Some(option)) if wants_direct => Err(format!(
                "{option} needs packets, which --link direct does not have"
            )),
            (None, _) if wants_direct => {
                Err("--link direct is only for --device efa and --device roce".into())
            }
            _ => Ok(()),
        }
    }

    /// Turns the options back into arguments, for the run's `ferry device` process.
    ///
    /// `--link` is always among them. Some of `faults` are injected only after boot, so the process
    /// could not tell from its own `--fault` options whether it needs packets.
    pub(crate) fn to_arguments(&self, faults: &[Fault]) -> io::Result<Vec<OsString>> {
        let devices: Vec<&str> = self.devices.iter().map(|device| device.name()).collect();
        let link = if self.uses_packets(faults) {
            "packets"
        } else {
            "direct"
        };
        let mut arguments: Vec<OsString> = vec![
            format!("--device={}", devices.join(",")).into(),
            format!("--guests={}", self.guest_count()).into(),
            format!("--nics={}", self.nics).into(),
            format!("--link={link}").into(),
        ];
        if let Some(tap) = &self.tap {
            arguments.push(format!("--tap={tap}").into());
            arguments.push(format!("--first-guest={}", self.first_guest).into());
        }
        if let Some(path) = &self.pcap {
            arguments.push("--pcap".into());
            arguments.push(path::absolute(path)?.into());
        }
        Ok(arguments)
    }
}
