// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry device`: the server's process, for a run or for the user's own QEMUs.

use crate::{cli::DeviceOptions, limits, pci};
use anyhow::{Result, bail};
use ferry_protocol::{Stream, run_dir::RunDir};
use ferry_server::{Settings, recording};
use signal_hook::{consts::TERM_SIGNALS, iterator::Signals};
use std::{
    fs::File,
    io::{self, Write},
    path::Path,
    thread,
};

/// Starts to serve the sockets in `dir`. Returns the Ethernet's MTU, if the server has one.
fn start(options: &DeviceOptions, seed: u64, dir: &Path) -> Result<Option<usize>> {
    let DeviceOptions { cluster, model, .. } = options;
    let (config, faults) = model.parse(cluster).map_err(anyhow::Error::msg)?;
    let settings = Settings {
        checks: model.checks.clone(),
        seed,
        first_guest: cluster.number(0),
        is_emulated: (0..cluster.count())
            .map(|index| cluster.device(index).is_emulated())
            .collect(),
        nics_per_guest: cluster.nics,
        ethernet: cluster.ethernet(),
        has_packets: cluster.has_packets(&faults),
        polls: model.polls(&config),
        trace: model.trace.clone(),
        is_for_run: options.run_dir.is_some(),
        config,
        faults,
    };
    ferry_server::start(&settings, dir)
}

pub(crate) fn serve(options: &DeviceOptions) -> Result<()> {
    // With one thread gone the guests would hang. With the process gone they see a dead device.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(ferry_protocol::FAILED.into());
    }));

    let seed = options
        .model
        .seed
        .unwrap_or_else(|| fastrand::u32(..).into());
    // Each NIC takes a descriptor for each of its interrupts.
    limits::allow_most_files()?;
    if let Some(dir) = &options.run_dir {
        // Standard input is a socket to the run. It is watched at once, since a start can block.
        let watcher = thread::spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            std::process::exit(0)
        });
        let mtu = start(options, seed, dir)?.map_or(String::new(), |mtu| mtu.to_string());
        writeln!(
            File::from(rustix::stdio::stdin().try_clone_to_owned()?),
            "{mtu}"
        )?;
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
    print_notice!("serving with --seed {seed}; each line above is for one QEMU, and Ctrl-C ends");
    signals.forever().next();
    if let Some(why) = recording::failure() {
        bail!(why);
    }
    Ok(())
}
