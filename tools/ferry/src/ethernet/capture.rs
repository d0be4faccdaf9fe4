// SPDX-License-Identifier: GPL-2.0

//! `--pcap`: a file of all frames, in libpcap's format.

use super::LONGEST_FRAME;
use crate::stdio::{self, Blocking};
use anyhow::Result;
use ferry_device::Interface;
use parking_lot::Mutex;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use std::{fs::File, io::BufWriter, path::Path, time::UNIX_EPOCH};

type Writer = PcapWriter<BufWriter<Blocking<File>>>;

/// `None` once it could not be written.
pub(super) struct Capture(Mutex<Option<Writer>>);

/// Each frame is one write, so the file is whole however the run ends, and a pipe shows it at once.
fn record(writer: &mut Writer, frame: &[u8]) -> Result<()> {
    writer.write_packet(&PcapPacket::new(UNIX_EPOCH.elapsed()?, frame.len() as u32, frame)?)?;
    Ok(writer.flush()?)
}

impl Capture {
    pub(super) fn create(path: &Path) -> Result<Self> {
        let file = BufWriter::with_capacity(2 * LONGEST_FRAME, stdio::create(path)?);
        let header = PcapHeader { snaplen: LONGEST_FRAME as u32, ..Default::default() };
        let mut writer = PcapWriter::with_header(file, header)?;
        writer.flush()?;
        Ok(Self(Mutex::new(Some(writer))))
    }
}

impl Interface for Capture {
    fn deliver(&self, frame: &[u8]) {
        let mut writer = self.0.lock();
        if let Some(Err(why)) = writer.as_mut().map(|writer| record(writer, frame)) {
            say!("the capture is incomplete: {why:#}");
            *writer = None;
        }
    }
}
