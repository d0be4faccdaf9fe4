// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The Ethernet between the guests. It leads nowhere else, unless to the user's tap interface.
//!
//! Its switch is in the device's process if RoCE NICs are on it, and else in that of `ferry run`.

mod capture;
mod socket;
mod tap;

use anyhow::{Context, Result};
use capture::Capture;
use ferry_device::{Interface, Switch};
use ferry_protocol::run_dir;
use socket::Socket;
use std::{
    path::{Path, PathBuf},
    sync::Arc,
};
use tap::Tap;

/// The guests' MTU, unless a tap's is less.
const MTU: usize = 9000;
/// A longer frame is dropped. None comes from an interface whose MTU is within Ethernet's.
const LONGEST_FRAME: usize = 1 << 17;

/// What is joined to the switch.
pub struct Settings {
    /// The number of network interfaces that the guests have in all.
    pub interfaces: usize,
    /// The name of the uplink.
    pub tap: Option<String>,
    /// The file that records every frame.
    pub pcap: Option<PathBuf>,
}

/// The switch's ports, as frames come in at them.
pub(crate) struct Ports {
    sockets: Vec<Socket>,
    tap: Option<Tap>,
    pub(crate) mtu: usize,
}

/// Makes a port in `dir` for each of the guests' interfaces, and after those one for the tap.
pub(crate) fn open(settings: &Settings, dir: &Path) -> Result<(Switch, Ports)> {
    let tap = settings
        .tap
        .as_deref()
        .map(|name| Tap::open(name).with_context(|| format!("--tap {name}")));
    let tap = tap.transpose()?;
    let capture = settings.pcap.as_deref().map(Capture::create);
    let monitor = capture.transpose()?.map(|capture| Box::new(capture) as _);
    let sockets = (0..settings.interfaces)
        .map(|index| Socket::bind(&dir.join(run_dir::ethernet_socket(index))));
    let sockets: Vec<Socket> = sockets.collect::<Result<_, _>>()?;
    let mut interfaces: Vec<Box<dyn Interface>> = sockets.iter().map(Socket::interface).collect();
    interfaces.extend(tap.clone().map(|tap| Box::new(tap) as _));
    let mtu = tap.as_ref().map_or(MTU, |tap| tap.mtu.min(MTU));
    Ok((
        Switch::new(interfaces, monitor),
        Ports { sockets, tap, mtu },
    ))
}

impl Ports {
    /// Starts the threads that give `forward` a port's number, and the frames that have come there.
    pub(crate) fn serve(self, forward: impl Fn(usize, &[&[u8]]) + Send + Sync + 'static) {
        let (forward, uplink) = (Arc::new(forward), self.sockets.len());
        for (port, socket) in self.sockets.into_iter().enumerate() {
            let forward = forward.clone();
            socket.serve(move |frames| forward(port, frames));
        }
        if let Some(tap) = self.tap {
            tap.serve(move |frames| forward(uplink, frames));
        }
    }
}

/// Runs an Ethernet that has no NICs on it, and returns its MTU.
pub fn start(settings: &Settings, dir: &Path) -> Result<usize> {
    let (switch, ports) = open(settings, dir)?;
    let mtu = ports.mtu;
    ports.serve(move |port, frames| frames.iter().for_each(|frame| switch.forward(port, frame)));
    Ok(mtu)
}
