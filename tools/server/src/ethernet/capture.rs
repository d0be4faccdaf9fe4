// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--pcap`: records every frame that passes the switch, in a file of libpcap's format.

use super::MAX_FRAME_SIZE;
use crate::recording::{self, Recording};
use anyhow::{Result, bail};
use ferry_device::Interface;
use parking_lot::Mutex;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use std::{io::BufWriter, path::Path, time::UNIX_EPOCH};

/// The switch's monitor port, which gets a copy of every frame.
pub(super) struct Capture(Mutex<PcapWriter<BufWriter<Recording>>>);

impl Capture {
    pub(super) fn create(path: &Path) -> Result<Self> {
        // A `Recording` is a file that stops at its first failed write. "--pcap" names it in
        // messages.
        let file = Recording::create("--pcap", path)?;
        // The buffer holds any frame together with its record's header.
        let buffered = BufWriter::with_capacity(2 * MAX_FRAME_SIZE, file);
        let header = PcapHeader {
            snaplen: MAX_FRAME_SIZE as u32,
            ..Default::default()
        };
        let mut writer = PcapWriter::with_header(buffered, header)?;
        writer.flush()?;
        // A `Recording` returns no errors, so a failed write of the header shows only here.
        if let Some(failure) = recording::failure() {
            bail!(failure);
        }
        Ok(Self(Mutex::new(writer)))
    }

    /// Records a frame with a single write. So the file is valid however the run ends, and the
    /// reader of a pipe sees the frame at once.
    fn record(&self, frame: &[u8]) -> Result<()> {
        let mut writer = self.0.lock();
        let packet = PcapPacket::new(UNIX_EPOCH.elapsed()?, frame.len() as u32, frame)?;
        writer.write_packet(&packet)?;
        writer.flush()?;
        Ok(())
    }
}

impl Interface for Capture {
    fn deliver(&self, frame: &[u8]) {
        // The `Recording` reports the file's errors. The only error left here is a time that pcap
        // cannot express.
        if let Err(error) = self.record(frame) {
            print_notice!("--pcap: a frame is left out: {error:#}");
        }
    }
}
