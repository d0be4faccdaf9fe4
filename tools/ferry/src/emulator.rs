// SPDX-License-Identifier: GPL-2.0

//! `ferry device`: the process that runs the model for every NIC of a network.

mod control;
mod engine;
mod vfio;

use crate::{
    cli::DeviceOptions,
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

/// Starts the threads that serve the sockets in `dir`.
fn start(options: &DeviceOptions, seed: u64, dir: &Path) -> Result<()> {
    let (config, faults) =
        options.model.parse(options.device, options.guests).map_err(anyhow::Error::msg)?;
    let vectors: Vec<_> = (0..options.guests).map(|_| vfio::Vectors::new(&config)).collect();
    let lines = vectors
        .iter()
        .cloned()
        .map(|vectors| -> InterruptLine { Box::new(move |vector| vectors.raise(vector)) });
    let epoch = Instant::now();
    let network = Network::new(&config, seed, Box::new(move || epoch.elapsed()), lines.collect());
    if let Some(path) = &options.model.trace {
        let file = File::create(path)
            .with_context(|| format!("--trace: cannot write {}", path.display()))?;
        network.set_trace(Box::new(LineWriter::new(TraceFile { file, failed: false })));
    }
    faults.iter().for_each(|fault| network.inject(fault));

    let engine = Arc::new(Engine::new(network));
    // How many CPUs a user's own guests have is not known.
    let polls = options.model.polls(2 * options.guests);
    for (nic, vectors) in vectors.into_iter().enumerate() {
        vfio::serve(
            &dir.join(run_dir::nic_socket(nic)),
            &config,
            engine.clone(),
            nic,
            vectors,
            polls,
        )?;
    }
    control::serve(&dir.join(run_dir::CONTROL_SOCKET), engine.clone())?;
    thread::spawn(move || engine.keep_time(polls));
    Ok(())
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
        start(options, seed, dir)?;
        Stream::Out.write(b"\n")?;
        io::copy(&mut io::stdin(), &mut io::sink())?;
        return Ok(());
    }

    let mut signals = Signals::new(TERM_SIGNALS)?;
    let dir = RunDir::new()?;
    start(options, seed, dir.path())?;
    for nic in 0..options.guests {
        let device = qemu_device(&dir.path().join(run_dir::nic_socket(nic)), None);
        let memory = "-object memory-backend-memfd,id=ram,size=1G,share=on";
        Stream::Out.write(
            format!("-machine q35,memory-backend=ram {memory} -device '{device}'\n").as_bytes(),
        )?;
    }
    say!("serving with --seed {seed}; each line above is for one QEMU, and Ctrl-C ends");
    signals.forever().next();
    Ok(())
}
