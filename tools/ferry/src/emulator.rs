// SPDX-License-Identifier: GPL-2.0

//! `ferry device`: the process that runs the model for every NIC of a network.

mod control;
mod engine;
mod vfio;

use crate::{
    cli::DeviceOptions,
    ethernet,
    run_dir::{self, RunDir},
    wire::Stream,
};
use anyhow::{Context, Result};
use engine::Engine;
use ferry_device::{InterruptLine, Network};
use signal_hook::{consts::TERM_SIGNALS, iterator::Signals};
use std::{
    fs::File,
    io::{self, LineWriter, Write},
    path::Path,
    sync::Arc,
    thread,
    time::Instant,
};

/// The trace's file, which says so the first time that it cannot be written.
struct TraceFile {
    file: File,
    failed: bool,
}

impl Write for TraceFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).inspect_err(|why| {
            if !std::mem::replace(&mut self.failed, true) {
                say!("the trace is incomplete: {why}");
            }
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// QEMU's `-device` for the NIC that is served at `socket`, on `bus`.
pub(crate) fn qemu_device(socket: &Path, bus: Option<&str>) -> String {
    // A device that is late breaks the connection for good, and a busy host can make it late.
    let socket = socket.display();
    let bus = bus.map_or(String::new(), |bus| format!(r#""bus":"{bus}","#));
    format!(
        r#"{{"driver":"vfio-user-pci",{bus}"x-msg-timeout":60000,"socket":{{"type":"unix","path":"{socket}"}}}}"#
    )
}

/// Starts the threads that serve the sockets in `dir`. Returns the Ethernet's MTU, if it has one.
fn start(options: &DeviceOptions, seed: u64, dir: &Path) -> Result<Option<usize>> {
    let cluster = &options.cluster;
    let (config, faults) = options.model.parse(cluster).map_err(anyhow::Error::msg)?;
    // A guest with rxe has a NIC too, for the faults of its packets. It is never served.
    let vectors: Vec<_> = (0..cluster.count()).map(|_| vfio::Vectors::new(&config)).collect();
    let lines = vectors
        .iter()
        .cloned()
        .map(|vectors| -> InterruptLine { Box::new(move |vector| vectors.raise(vector)) });
    let epoch = Instant::now();
    let mut network =
        Network::new(&config, seed, Arc::new(move || epoch.elapsed()), lines.collect());
    let mut ports = None;
    if cluster.has_packets(&faults) {
        let (switch, its_ports) = ethernet::open(cluster, dir)?;
        (network, ports) = (network.with_switch(switch, cluster.number(0)), Some(its_ports));
    }
    if let Some(path) = &options.model.trace {
        let file = File::create(path)
            .with_context(|| format!("--trace: cannot write {}", path.display()))?;
        network.set_trace(Box::new(LineWriter::new(TraceFile { file, failed: false })));
    }
    faults.iter().for_each(|fault| network.inject(fault));

    let engine = Arc::new(Engine::new(network));
    // How many CPUs a user's own guests have is not known.
    let polls = options.model.polls(2 * cluster.count());
    let is_served = |nic: usize| cluster.device(nic).is_emulated();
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
    let served = (0..cluster.count()).filter(|&nic| is_served(nic)).collect();
    let server = control::Server { engine: engine.clone(), guests: cluster.numbers(), served };
    server.serve(&dir.join(run_dir::CONTROL_SOCKET))?;
    let mtu = ports.as_ref().map(|ports| ports.mtu);
    if let Some(ports) = ports {
        let engine = engine.clone();
        ports.serve(move |port, frames| engine.forward(port, frames));
    }
    thread::spawn(move || engine.keep_time(polls));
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
    if let Some(dir) = &options.run_dir {
        let mtu = start(options, seed, dir)?.map_or(String::new(), |mtu| mtu.to_string());
        Stream::Out.write(format!("{mtu}\n").as_bytes())?;
        io::copy(&mut io::stdin(), &mut io::sink())?;
        return Ok(());
    }

    let mut signals = Signals::new(TERM_SIGNALS)?;
    let dir = RunDir::new()?;
    let (mtu, cluster) = (start(options, seed, dir.path())?, &options.cluster);
    for nic in 0..cluster.count() {
        let mut line = String::from(
            "-machine q35,memory-backend=ram -object memory-backend-memfd,id=ram,size=1G,share=on",
        );
        if cluster.device(nic).is_emulated() {
            let device = qemu_device(&dir.path().join(run_dir::nic_socket(nic)), None);
            line += &format!(" -device '{device}'");
        }
        if let Some(mtu) = mtu {
            let socket = dir.path().join(run_dir::ethernet_socket(nic));
            let [backend, interface] = ethernet::qemu_interface(&socket, cluster.number(nic), mtu);
            line += &format!(" -netdev {backend} -device {interface}");
        }
        Stream::Out.write(format!("{line}\n").as_bytes())?;
    }
    say!("serving with --seed {seed}; each line above is for one QEMU, and Ctrl-C ends");
    signals.forever().next();
    Ok(())
}
