// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The uplink: a tap interface that the user has made.

use super::LONGEST_FRAME;
use anyhow::{Context, Result, anyhow};
use ferry_device::Interface;
use rustix::{io::Errno, net::netdevice::name_to_index};
use std::{
    io,
    os::unix::net::UnixDatagram,
    sync::{Arc, Once, mpsc},
    thread,
};
use tun::AbstractDevice;

/// Frames that have been read and not yet passed on. Beyond these the interface's own queue fills.
const BACKLOG: usize = 1024;
/// The most that are passed on together, and so answered with one acknowledgement.
const BATCH: usize = 32;

#[derive(Clone)]
pub(super) struct Tap {
    device: Arc<tun::Device>,
    name: String,
    pub(super) mtu: usize,
}

fn explain(error: io::Error) -> anyhow::Error {
    match Errno::from_io_error(&error) {
        Some(Errno::INVAL) => anyhow!("it is not a tap interface with one queue"),
        Some(Errno::BUSY) => anyhow!("another program has it open"),
        Some(Errno::PERM) => anyhow!("it belongs to another user"),
        _ => anyhow::Error::new(error).context("/dev/net/tun"),
    }
}

impl Tap {
    pub(super) fn open(name: &str) -> Result<Self> {
        // Root would otherwise make a new one, which leads nowhere.
        name_to_index(UnixDatagram::unbound()?, name).ok().with_context(|| {
            format!(
                "there is no such interface; make it with: ip tuntap add {name} mode tap user $USER"
            )
        })?;
        let mut config = tun::Configuration::default();
        config
            .tun_name(name)
            .layer(tun::Layer::L2)
            .platform_config(|it| {
                it.ensure_root_privileges(false);
            });
        let device = tun::create(&config).map_err(|why| explain(why.into()))?;
        Ok(Self {
            mtu: device.mtu()?.into(),
            device: Arc::new(device),
            name: name.into(),
        })
    }

    pub(super) fn serve(self, forward: impl Fn(&[&[u8]]) + Send + 'static) {
        let (sender, frames) = mpsc::sync_channel::<Vec<u8>>(BACKLOG);
        thread::spawn(move || {
            let mut buffer = vec![0; LONGEST_FRAME];
            loop {
                match self.device.recv(&mut buffer) {
                    Ok(length) => drop(sender.send(buffer[..length].into())),
                    Err(why) => break print_notice!("{} is gone: {why}", self.name),
                }
            }
        });
        thread::spawn(move || {
            while let Ok(first) = frames.recv() {
                let batch: Vec<_> = [first]
                    .into_iter()
                    .chain(frames.try_iter())
                    .take(BATCH)
                    .collect();
                forward(&batch.iter().map(Vec::as_slice).collect::<Vec<_>>());
            }
        });
    }
}

impl Interface for Tap {
    fn deliver(&self, frame: &[u8]) {
        static WARNING: Once = Once::new();
        if self
            .device
            .send(frame)
            .is_err_and(|why| Errno::from_io_error(&why) == Some(Errno::IO))
        {
            WARNING.call_once(|| print_notice!("{} is down, so frames to it are lost", self.name));
        }
    }
}
