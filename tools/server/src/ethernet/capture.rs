// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--pcap`: a file of all frames, in libpcap's format.

use super::LONGEST_FRAME;
use crate::recording::{self, Recording};
use anyhow::{Result, bail};
use ferry_device::Interface;
use parking_lot::Mutex;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use std::{io::BufWriter, path::Path, time::UNIX_EPOCH};

pub(super) struct Capture(Mutex<PcapWriter<BufWriter<Recording>>>);

impl Capture {
    pub(super) fn create(path: &Path) -> Result<Self> {
        let file = BufWriter::with_capacity(2 * LONGEST_FRAME, Recording::create("--pcap", path)?);
        let header = PcapHeader {
            snaplen: LONGEST_FRAME as u32,
            ..Default::default()
        };
        let mut writer = PcapWriter::with_header(file, header)?;
        writer.flush()?;
        if let Some(why) = recording::failure() {
            bail!(why);
        }
        Ok(Self(Mutex::new(writer)))
    }

    /// Each frame is one write, so the file is whole however the run ends, and a pipe shows it at
    /// once.
    fn record(&self, frame: &[u8]) -> Result<()> {
        let mut writer = self.0.lock();
        writer.write_packet(&PcapPacket::new(
            UNIX_EPOCH.elapsed()?,
            frame.len() as u32,
            frame,
        )?)?;
        Ok(writer.flush()?)
    }
}

impl Interface for Capture {
    fn deliver(&self, frame: &[u8]) {
        // The recording reports the file's errors, so this fails only for a time that pcap lacks.
        if let Err(why) = self.record(frame) {
            print_notice!("--pcap: a frame is left out: {why:#}");
        }
    }
}
