// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--tap`: the switch's uplink, which is a tap interface that the user has created on the host.

use super::MAX_FRAME_SIZE;
use anyhow::{Result, anyhow, bail};
use ferry_device::Interface;
use rustix::{io::Errno, net::netdevice::name_to_index};
use std::{
    io,
    os::unix::net::UnixDatagram,
    sync::{Arc, Once, mpsc},
    thread,
};
use tun::AbstractDevice;

/// The most frames that have been read and not yet forwarded. Beyond these, the kernel's own queue
/// for the interface fills.
const MAX_QUEUED_FRAMES: usize = 1024;
/// The most frames that are forwarded together. A RoCE NIC answers them with one acknowledgement.
const MAX_BATCH: usize = 32;

#[derive(Clone)]
pub(super) struct Tap {
    device: Arc<tun::Device>,
    name: String,
    pub(super) mtu: usize,
}

/// Turns the error of opening a tap interface into one that tells the user what is wrong.
fn explain_open_error(error: io::Error) -> anyhow::Error {
    match Errno::from_io_error(&error) {
        Some(Errno::INVAL) => anyhow!("it is not a tap interface with one queue"),
        Some(Errno::BUSY) => anyhow!("another program has it open"),
        Some(Errno::PERM) => anyhow!("it belongs to another user"),
        _ => anyhow::Error::new(error).context("/dev/net/tun"),
    }
}

impl Tap {
    pub(super) fn open(name: &str) -> Result<Self> {
        // For the superuser, opening an unknown name would create an interface that leads nowhere,
        // so the name is looked up first. The lookup of the name needs a socket, but any socket
        // will do.
        if name_to_index(UnixDatagram::unbound()?, name).is_err() {
            bail!(
                "there is no such interface; make it with: ip tuntap add {name} mode tap user $USER"
            );
        }
        let mut config = tun::Configuration::default();
        config.tun_name(name);
        config.layer(tun::Layer::L2);
        config.platform_config(|platform| {
            // The crate `tun` is not to configure the interface, which only the superuser may do.
            platform.ensure_root_privileges(false);
        });
        let device = tun::create(&config).map_err(|error| explain_open_error(error.into()))?;
        Ok(Self {
            mtu: device.mtu()?.into(),
            device: Arc::new(device),
            name: name.into(),
        })
    }

    /// Starts two threads. One reads frames from the interface, and the other passes them to
    /// `forward` in batches.
    pub(super) fn serve(self, forward: impl Fn(&[&[u8]]) + Send + 'static) {
        let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED_FRAMES);
        thread::spawn(move || self.read_frames(&sender));
        thread::spawn(move || {
            while let Ok(first) = receiver.recv() {
                let mut batch = vec![first];
                batch.extend(receiver.try_iter().take(MAX_BATCH - 1));
                let frames: Vec<&[u8]> = batch.iter().map(Vec::as_slice).collect();
                forward(&frames);
            }
        });
    }

    /// Sends each frame of the interface to `sender`, until the interface is deleted.
    fn read_frames(&self, sender: &mpsc::SyncSender<Vec<u8>>) {
        let mut buffer = vec![0; MAX_FRAME_SIZE];
        loop {
            match self.device.recv(&mut buffer) {
                Ok(length) => {
                    let _ = sender.send(buffer[..length].to_vec());
                }
                Err(error) => {
                    print_notice!("{} is gone: {error}", self.name);
                    return;
                }
            }
        }
    }
}

impl Interface for Tap {
    fn deliver(&self, frame: &[u8]) {
        static WARNING: Once = Once::new();
        let Err(error) = self.device.send(frame) else {
            return;
        };
        // A write to a tap interface that is down fails with `EIO`.
        if Errno::from_io_error(&error) == Some(Errno::IO) {
            WARNING.call_once(|| print_notice!("{} is down, so frames to it are lost", self.name));
        }
    }
}
