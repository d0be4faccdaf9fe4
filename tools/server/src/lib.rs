// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The device server, `ferry device`: the process that holds the *model*, which is the emulated
//! NICs of the crate `ferry-device`.
//!
//! The server presents each NIC of the model to a QEMU over vfio-user (`vfio`), runs the model on
//! its threads (`engine`), answers `ferry ctl` (`control`), completes the findings of `--check`
//! with what the guests know (`check`), and switches the guests' Ethernet ([`ethernet`]).

#![warn(
    clippy::multiple_unsafe_ops_per_block,
    clippy::undocumented_unsafe_blocks
)]

#[macro_use]
extern crate ferry_protocol;

mod backlog;
mod check;
mod control;
mod engine;
pub mod ethernet;
mod load;
pub mod recording;
mod sharing;
mod vfio;
mod workers;

pub use load::cores;

use anyhow::Result;
use engine::Engine;
use ferry_device::{Check, Config, Fault, InterruptLine, Model, Network};
use ferry_protocol::run_dir;
use recording::Recording;
use std::{
    io::LineWriter,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicBool},
    thread,
    time::Instant,
};

/// The network to serve.
pub struct Settings {
    pub config: Config,
    /// The faults to inject before any guest starts.
    pub faults: Vec<Fault>,
    /// The kinds of mistake that `--check` looks for in programs. Empty without that option.
    pub checks: Vec<Check>,
    pub seed: u64,
    /// The number of the first guest, as in `guest0`. The other guests have the following numbers.
    pub first_guest: usize,
    /// For each guest, from the first on, whether it has emulated NICs, and not a software driver
    /// such as `rxe`.
    pub is_emulated: Vec<bool>,
    pub nics_per_guest: usize,
    pub ethernet: ethernet::Settings,
    /// Whether the NICs exchange Ethernet frames (`--link packets`). Otherwise a sender hands each
    /// message directly to the receiving NIC.
    pub has_packets: bool,
    /// Whether the device polls for new WRs in shared memory (`--doorbell poll`), so that QEMU need
    /// not trap a doorbell for each.
    pub polls: bool,
    /// The file of `--trace`.
    pub trace: Option<PathBuf>,
    /// Whether the guests are those of `ferry run` or `ferry up`, which need their Ethernet even
    /// after `ferry ctl kill`.
    pub is_for_run: bool,
}

impl Settings {
    fn guest_numbers(&self) -> Range<usize> {
        self.first_guest..self.first_guest + self.is_emulated.len()
    }

    /// Returns the number of NICs in the model. A guest with `rxe` has NICs there too, which hold
    /// the faults for its packets, but which no QEMU sees.
    fn nic_count(&self) -> usize {
        self.is_emulated.len() * self.nics_per_guest
    }

    /// Returns the indices of the NICs that are served to a QEMU.
    fn served_nics(&self) -> Vec<usize> {
        (0..self.nic_count())
            .filter(|nic| self.is_emulated[nic / self.nics_per_guest])
            .collect()
    }
}

/// Makes the model, whose NIC N raises its interrupts on `vectors[N]`. With RoCE NICs, also makes
/// the Ethernet switch, with its sockets in `dir`, and returns the switch's ports.
fn build_network(
    settings: &Settings,
    vectors: &[vfio::Vectors],
    dir: &Path,
) -> Result<(Network, Option<ethernet::Ports>)> {
    let mut lines: Vec<InterruptLine> = Vec::new();
    for nic_vectors in vectors {
        let nic_vectors = nic_vectors.clone();
        lines.push(Box::new(move |vector| nic_vectors.raise(vector)));
    }
    let start = Instant::now();
    let clock = Arc::new(move || start.elapsed());
    let mut network = Network::new(&settings.config, settings.seed, clock, lines)
        .with_guests(settings.first_guest, settings.nics_per_guest);
    network.on_driver_mismatch(Arc::new(|message| print_notice!("{message}")));

    let mut ports = None;
    // With or without `--link packets`, a RoCE NIC shares its port of the switch with its guest's
    // network interface.
    if settings.config.model == Model::Roce {
        let (switch, switch_ports) = ethernet::open(&settings.ethernet, dir)?;
        network = network.with_ethernet(switch);
        ports = Some(switch_ports);
    }
    if settings.has_packets {
        network = network.with_packets();
    }
    if let Some(path) = &settings.trace {
        let file = Recording::create("--trace", path)?;
        network.set_trace(Box::new(LineWriter::new(file)));
    }
    for fault in &settings.faults {
        network.inject(fault);
    }
    Ok((network, ports))
}

/// Starts the threads that serve the sockets in `dir`. Returns the MTU of the guests' Ethernet, if
/// this process is its switch.
pub fn start(settings: &Settings, dir: &Path) -> Result<Option<usize>> {
    let config = &settings.config;
    let vectors: Vec<_> = (0..settings.nic_count())
        .map(|_| vfio::Vectors::new(config))
        .collect();
    let (mut network, ports) = build_network(settings, &vectors, dir)?;

    let mut findings = None;
    let mut collector = None;
    if !settings.checks.is_empty() {
        let (handle, new_collector) = check::open(
            dir,
            settings.first_guest,
            &settings.is_emulated,
            &settings.checks,
        )?;
        network = network.with_checks(&settings.checks, settings.seed, handle.reporter());
        findings = Some(handle);
        collector = Some(new_collector);
    }

    let engine = Arc::new(Engine::new(network, config.model, settings.polls));
    if let Some(collector) = collector {
        let engine = engine.clone();
        thread::spawn(move || collector.run(&engine.network));
    }
    let served_nics = settings.served_nics();
    for &nic in &served_nics {
        let socket = dir.join(run_dir::nic_socket(nic));
        vfio::serve(&socket, config, engine.clone(), nic, vectors[nic].clone())?;
    }
    let control = control::Server {
        engine: engine.clone(),
        guest_numbers: settings.guest_numbers(),
        nics_per_guest: settings.nics_per_guest,
        served_nics,
        findings,
        outlives_kill: ports.is_some() && settings.is_for_run,
        is_killed: AtomicBool::new(false),
    };
    control.serve(&dir.join(run_dir::CONTROL_SOCKET))?;
    let mtu = ports.as_ref().map(|ports| ports.mtu);
    if let Some(ports) = ports {
        let engine = engine.clone();
        ports.serve(move |port, frames| engine.forward(port, frames));
    }
    thread::spawn(move || engine.run_timer_thread());
    Ok(mtu)
}
