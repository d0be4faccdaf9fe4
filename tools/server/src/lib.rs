// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs the model for every NIC of a network, serves the NICs to QEMU over vfio-user, and switches
//! the guests' Ethernet.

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
use check::Findings;
use engine::Engine;
use ferry_device::{Check, Config, Fault, InterruptLine, Model, Network};
use ferry_protocol::run_dir;
use recording::Recording;
use std::{
    io::LineWriter,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Instant,
};

/// The network to serve.
pub struct Settings {
    pub config: Config,
    pub faults: Vec<Fault>,
    pub checks: Vec<Check>,
    pub seed: u64,
    /// The first guest's number.
    pub first_guest: usize,
    /// For each guest, whether its NICs are emulated ones.
    pub is_emulated: Vec<bool>,
    pub nics_per_guest: usize,
    pub ethernet: ethernet::Settings,
    /// The NICs are on the packet link, and not on the direct one.
    pub has_packets: bool,
    /// The doorbells are polled, and not trapped.
    pub polls: bool,
    pub trace: Option<PathBuf>,
    /// The guests are those of a run, which needs their Ethernet even after `ferry ctl kill`.
    pub is_for_run: bool,
}

/// Starts the threads that serve the sockets in `dir`. Returns the Ethernet's MTU, if it has one.
pub fn start(settings: &Settings, dir: &Path) -> Result<Option<usize>> {
    let &Settings {
        ref config,
        seed,
        first_guest,
        nics_per_guest,
        polls,
        ..
    } = settings;
    let numbers = first_guest..first_guest + settings.is_emulated.len();
    let all_nics = numbers.len() * nics_per_guest;
    // A guest with rxe has a NIC too, for the faults of its packets. It is never served.
    let vectors: Vec<_> = (0..all_nics).map(|_| vfio::Vectors::new(config)).collect();
    let lines = vectors
        .iter()
        .cloned()
        .map(|vectors| -> InterruptLine { Box::new(move |vector| vectors.raise(vector)) });
    let epoch = Instant::now();
    let mut network = Network::new(
        config,
        seed,
        Arc::new(move || epoch.elapsed()),
        lines.collect(),
    )
    .with_guests(first_guest, nics_per_guest);
    let mut ports = None;
    // On either link, a RoCE NIC shares its port of the switch with its guest's interface.
    if config.model == Model::Roce {
        let (switch, its_ports) = ethernet::open(&settings.ethernet, dir)?;
        network = network.with_ethernet(switch);
        ports = Some(its_ports);
    }
    if settings.has_packets {
        network = network.with_packets();
    }
    if let Some(path) = &settings.trace {
        network.set_trace(Box::new(LineWriter::new(Recording::create(
            "--trace", path,
        )?)));
    }
    network.on_driver_mismatch(Arc::new(|message| print_notice!("{message}")));
    for fault in &settings.faults {
        network.inject(fault);
    }
    let checks = &settings.checks;
    let guests = numbers
        .clone()
        .enumerate()
        .filter(|&(index, _)| settings.is_emulated[index]);
    let (findings, collector) = (!checks.is_empty())
        .then(|| Findings::new(dir, guests))
        .transpose()?
        .unzip();
    if let Some(findings) = &findings {
        network = network.with_checks(checks, seed, findings.reporter());
    }

    let engine = Arc::new(Engine::new(network, config.model, polls));
    if let Some(collector) = collector {
        let (engine, wants_stale) = (engine.clone(), checks.contains(&Check::StaleRegion));
        thread::spawn(move || collector.run(&engine, wants_stale));
    }
    let is_served = |nic: usize| settings.is_emulated[nic / nics_per_guest];
    for (nic, vectors) in vectors
        .into_iter()
        .enumerate()
        .filter(|(nic, _)| is_served(*nic))
    {
        vfio::serve(
            &dir.join(run_dir::nic_socket(nic)),
            config,
            engine.clone(),
            nic,
            vectors,
            polls,
        )?;
    }
    let served = (0..all_nics).filter(|&nic| is_served(nic)).collect();
    let server = control::Server {
        engine: engine.clone(),
        guests: numbers,
        per_guest: nics_per_guest,
        served,
        findings,
        has_ethernet_of_a_run: ports.is_some() && settings.is_for_run,
        is_killed: false.into(),
    };
    server.serve(&dir.join(run_dir::CONTROL_SOCKET))?;
    let mtu = ports.as_ref().map(|ports| ports.mtu);
    if let Some(ports) = ports {
        let engine = engine.clone();
        ports.serve(move |port, frames| engine.forward(port, frames));
    }
    thread::spawn(move || engine.keep_time());
    Ok(mtu)
}
