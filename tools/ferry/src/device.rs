// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry device`: the process that serves the emulated NICs to QEMU over vfio-user.
//!
//! `ferry run` starts this process for its guests. A user can also start it for QEMUs of their own.
//! The server itself is the crate `ferry-server`.

use crate::{
    cli::{ClusterOptions, DeviceOptions, ModelSetup},
    limits,
    pci::{self, NicWiring},
    qemu_options::QemuOptions,
};
use anyhow::{Result, bail};
use ferry_protocol::{FAILED, Stream, run_dir::RunDir};
use ferry_server::{Settings, recording};
use signal_hook::{consts::TERM_SIGNALS, iterator::Signals};
use std::{
    fs::File,
    io::{self, Write},
    panic,
    path::Path,
    process, thread,
};

/// Starts the server's threads, with its sockets in `dir`. Returns the MTU of the guests' Ethernet
/// if the server also runs that Ethernet's switch, as it does for RoCE.
fn start_server(options: &DeviceOptions, seed: u64, dir: &Path) -> Result<Option<usize>> {
    let DeviceOptions { cluster, model, .. } = options;
    let ModelSetup { config, faults } = model.resolve(cluster).map_err(anyhow::Error::msg)?;
    // `guest_number` turns a guest's index, which counts from 0, into the number in its name.
    let settings = Settings {
        checks: model.checks.clone(),
        seed,
        first_guest: cluster.guest_number(0),
        is_emulated: (0..cluster.guest_count())
            .map(|index| cluster.device(index).is_emulated())
            .collect(),
        nics_per_guest: cluster.nics,
        ethernet: cluster.ethernet(),
        has_packets: cluster.uses_packets(&faults),
        polls: model.polls(&config),
        trace: model.trace.clone(),
        is_for_run: options.run_dir.is_some(),
        config,
        faults,
    };
    ferry_server::start(&settings, dir)
}

/// Makes a panic in any thread end the process. With only one thread gone the guests would hang,
/// but with the process gone they see a dead device.
fn exit_on_panic() {
    let print_panic = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        print_panic(info);
        process::exit(FAILED.into());
    }));
}

/// Serves the guests of a `ferry run`, whose directory is `dir`.
///
/// Standard input is a socket, whose other end is in `tools/ferry/src/run/device.rs`. Once the
/// server is ready, this function writes one line there: the Ethernet's MTU, or nothing. When the
/// socket closes, the process exits.
fn serve_run(options: &DeviceOptions, seed: u64, dir: &Path) -> Result<()> {
    // The watcher starts first, since the server's start blocks if `--trace` or `--pcap` names a
    // FIFO that has no reader. The process must exit with the run even then.
    let watcher = thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(0)
    });
    let mtu = start_server(options, seed, dir)?;
    let line = mtu.map(|mtu| mtu.to_string()).unwrap_or_default();
    let mut run_socket = File::from(rustix::stdio::stdin().try_clone_to_owned()?);
    writeln!(run_socket, "{line}")?;
    let _ = watcher.join();
    Ok(())
}

/// Returns the options that the user's own QEMU needs to be the guest at `index`, counted from 0.
/// `mtu` is the result of [`start_server`].
fn qemu_options(
    cluster: &ClusterOptions,
    index: usize,
    dir: &Path,
    mtu: Option<usize>,
) -> Result<QemuOptions> {
    let mut options = QemuOptions::default();
    // The server maps the guest's memory, which must therefore be shared.
    options.add("-machine", "q35,memory-backend=ram");
    options.add("-object", "memory-backend-memfd,id=ram,size=1G,share=on");
    pci::add_nics(&mut options, cluster, index, dir, NicWiring::default())?;
    if let Some(mtu) = mtu {
        pci::add_interfaces(&mut options, cluster, index, dir, mtu);
    }
    Ok(options)
}

/// Prints the options for the user's own QEMUs, and serves them until a signal arrives.
fn serve_standalone(options: &DeviceOptions, seed: u64) -> Result<()> {
    let mut signals = Signals::new(TERM_SIGNALS)?;
    let dir = RunDir::new()?;
    let mtu = start_server(options, seed, dir.path())?;
    for index in 0..options.cluster.guest_count() {
        let line = qemu_options(&options.cluster, index, dir.path(), mtu)?.to_shell_line();
        Stream::Out.write(format!("{line}\n").as_bytes())?;
    }
    print_notice!("serving with --seed {seed}; each line above is for one QEMU, and Ctrl-C ends");

    // This blocks until the first signal.
    signals.forever().next();
    // A file of `--trace` or `--pcap` that could not be written in full is an error.
    if let Some(message) = recording::failure() {
        bail!(message);
    }
    Ok(())
}

/// Runs `ferry device`.
pub(crate) fn serve(options: &DeviceOptions) -> Result<()> {
    exit_on_panic();
    let seed = options.model.choose_seed();
    // Each interrupt vector of each NIC takes a file descriptor.
    limits::raise_open_file_limit()?;
    match &options.run_dir {
        Some(dir) => serve_run(options, seed, dir),
        None => serve_standalone(options, seed),
    }
}
