// SPDX-License-Identifier: GPL-2.0

//! `ferry device`: the process that runs the model for every NIC of a network.

mod backlog;
mod check;
mod control;
mod engine;
mod load;
mod sharing;
mod vfio;
mod workers;

use crate::{
    cli::DeviceOptions,
    ethernet, pci,
    recording::{self, Recording},
    run_dir::{self, RunDir},
    stdio::Stream,
};
use anyhow::{Result, bail};
use check::Findings;
use engine::Engine;
use ferry_device::{Check, InterruptLine, Model, Network};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::{consts::TERM_SIGNALS, iterator::Signals};
use std::{
    fs::File,
    io::{self, LineWriter, Write},
    path::Path,
    sync::Arc,
    thread,
    time::Instant,
};

/// Starts the threads that serve the sockets in `dir`. Returns the Ethernet's MTU, if it has one.
fn start(options: &DeviceOptions, seed: u64, dir: &Path) -> Result<Option<usize>> {
    let cluster = &options.cluster;
    let (config, faults) = options.model.parse(cluster).map_err(anyhow::Error::msg)?;
    // A guest with rxe has a NIC too, for the faults of its packets. It is never served.
    let vectors: Vec<_> = (0..cluster.all_nics()).map(|_| vfio::Vectors::new(&config)).collect();
    let lines = vectors
        .iter()
        .cloned()
        .map(|vectors| -> InterruptLine { Box::new(move |vector| vectors.raise(vector)) });
    let epoch = Instant::now();
    let mut network =
        Network::new(&config, seed, Arc::new(move || epoch.elapsed()), lines.collect())
            .with_guests(cluster.number(0), cluster.nics);
    let mut ports = None;
    // On either link, a RoCE NIC shares its port of the switch with its guest's interface.
    if cluster.model() == Some(Model::Roce) {
        let (switch, its_ports) = ethernet::open(cluster, dir)?;
        network = network.with_ethernet(switch);
        ports = Some(its_ports);
    }
    if cluster.has_packets(&faults) {
        network = network.with_packets();
    }
    if let Some(path) = &options.model.trace {
        network.set_trace(Box::new(LineWriter::new(Recording::create("--trace", path)?)));
    }
    faults.iter().for_each(|fault| network.inject(fault));
    let checks = &options.model.checks;
    let guests =
        cluster.numbers().enumerate().filter(|&(index, _)| cluster.device(index).is_emulated());
    let (findings, collector) =
        (!checks.is_empty()).then(|| Findings::new(dir, guests)).transpose()?.unzip();
    if let Some(findings) = &findings {
        network = network.with_checks(checks, seed, findings.reporter());
    }

    let polls = options.model.polls(&config);
    let engine = Arc::new(Engine::new(network, config.model, polls));
    if let Some(collector) = collector {
        let (engine, wants_stale) = (engine.clone(), checks.contains(&Check::StaleRegion));
        thread::spawn(move || collector.run(&engine, wants_stale));
    }
    let is_served = |nic: usize| cluster.device(nic / cluster.nics).is_emulated();
    for (nic, vectors) in vectors.into_iter().enumerate().filter(|(nic, _)| is_served(*nic)) {
        vfio::serve(
            &dir.join(run_dir::nic_socket(nic)),
            &config,
            engine.clone(),
            nic,
            vectors,
            polls,
        )?;
    }
    let served = (0..cluster.all_nics()).filter(|&nic| is_served(nic)).collect();
    let server = control::Server {
        engine: engine.clone(),
        guests: cluster.numbers(),
        per_guest: cluster.nics,
        served,
        findings,
        has_ethernet_of_a_run: ports.is_some() && options.run_dir.is_some(),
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

pub(crate) fn serve(options: &DeviceOptions) -> Result<()> {
    // With one thread gone the guests would hang. With the process gone they see a dead device.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(crate::FAILED.into());
    }));

    let seed = options.model.seed.unwrap_or_else(|| fastrand::u32(..).into());
    // Each NIC takes a descriptor for each of its interrupts.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    if let Some(dir) = &options.run_dir {
        // Standard input is a socket to the run. It is watched at once, since a start can block.
        let watcher = thread::spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            std::process::exit(0)
        });
        let mtu = start(options, seed, dir)?.map_or(String::new(), |mtu| mtu.to_string());
        writeln!(File::from(rustix::stdio::stdin().try_clone_to_owned()?), "{mtu}")?;
        let _ = watcher.join();
        return Ok(());
    }

    let mut signals = Signals::new(TERM_SIGNALS)?;
    let dir = RunDir::new()?;
    let mtu = start(options, seed, dir.path())?;
    let cluster = &options.cluster;
    for index in 0..cluster.count() {
        let mut line = String::from(
            "-machine q35,memory-backend=ram -object memory-backend-memfd,id=ram,size=1G,share=on",
        );
        let interfaces = mtu.map(|mtu| pci::interfaces(cluster, index, dir.path(), mtu));
        let nics = pci::nics(cluster, index, dir.path(), false, false);
        for (option, value) in nics.into_iter().chain(interfaces.unwrap_or_default()) {
            let quote = if value.contains('"') { "'" } else { "" };
            line += &format!(" {option} {quote}{value}{quote}");
        }
        Stream::Out.write(format!("{line}\n").as_bytes())?;
    }
    say!("serving with --seed {seed}; each line above is for one QEMU, and Ctrl-C ends");
    signals.forever().next();
    if let Some(why) = recording::failure() {
        bail!(why);
    }
    Ok(())
}
