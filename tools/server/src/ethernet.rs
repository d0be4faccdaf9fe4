// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The Ethernet between the guests. It leads nowhere else, except to a tap interface that the user
//! names.
//!
//! If emulated RoCE NICs are on the switch, the switch runs in the process that emulates them,
//! `ferry device`. Otherwise it runs in the process of `ferry run` or `ferry up`. A *port* here is
//! always a port of the switch.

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

/// The guests' MTU, unless a tap interface has a smaller one.
const MTU: usize = 9000;
/// The size of the buffers for one frame, 128 KiB. No interface with a valid Ethernet MTU sends a
/// longer frame.
const MAX_FRAME_SIZE: usize = 1 << 17;

/// What is connected to the switch.
pub struct Settings {
    /// The number of network interfaces that all guests have together.
    pub interfaces: usize,
    /// The name of the tap interface that is the uplink.
    pub tap: Option<String>,
    /// The file that records every frame.
    pub pcap: Option<PathBuf>,
}

/// The sources of the frames that enter the switch.
pub(crate) struct Ports {
    sockets: Vec<Socket>,
    tap: Option<Tap>,
    pub(crate) mtu: usize,
}

/// Makes a switch with a port for each of the guests' interfaces, whose sockets are in `dir`, and a
/// last port for the tap interface. No frame enters the switch before [`Ports::serve`].
pub(crate) fn open(settings: &Settings, dir: &Path) -> Result<(Switch, Ports)> {
    let tap = match &settings.tap {
        Some(name) => Some(Tap::open(name).with_context(|| format!("--tap {name}"))?),
        None => None,
    };
    let monitor: Option<Box<dyn Interface>> = match &settings.pcap {
        Some(path) => Some(Box::new(Capture::create(path)?)),
        None => None,
    };
    let mut sockets = Vec::new();
    for index in 0..settings.interfaces {
        sockets.push(Socket::bind(&dir.join(run_dir::ethernet_socket(index)))?);
    }
    let mut interfaces: Vec<Box<dyn Interface>> = sockets.iter().map(Socket::interface).collect();
    let mut mtu = MTU;
    if let Some(tap) = &tap {
        interfaces.push(Box::new(tap.clone()));
        mtu = mtu.min(tap.mtu);
    }
    let switch = Switch::new(interfaces, monitor);
    Ok((switch, Ports { sockets, tap, mtu }))
}

impl Ports {
    /// Starts the ports' threads. Each calls `forward` with the number of its port, and with the
    /// frames that have arrived there.
    pub(crate) fn serve(self, forward: impl Fn(usize, &[&[u8]]) + Send + Sync + 'static) {
        let forward = Arc::new(forward);
        let uplink_port = self.sockets.len();
        for (port, socket) in self.sockets.into_iter().enumerate() {
            let forward = forward.clone();
            socket.serve(move |frames| forward(port, frames));
        }
        if let Some(tap) = self.tap {
            tap.serve(move |frames| forward(uplink_port, frames));
        }
    }
}

/// Starts an Ethernet that has no emulated NICs on it, and returns its MTU.
pub fn start(settings: &Settings, dir: &Path) -> Result<usize> {
    let (switch, ports) = open(settings, dir)?;
    let mtu = ports.mtu;
    ports.serve(move |port, frames| {
        for frame in frames {
            switch.forward(port, frame);
        }
    });
    Ok(mtu)
}
