// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The `ferry` command, which runs RDMA programs in QEMU guests on an emulated RDMA device.
//!
//! One static binary is several programs: the *launcher*, which starts and supervises the guests
//! from the host, the server of the emulated devices, and in each guest the init, the *agent* that
//! runs commands for the launcher, and helper commands such as `ferry-rsh`. This crate parses the
//! command line for all of them, and holds the launcher. To read the launcher, start at [`run`].

#![warn(
    clippy::multiple_unsafe_ops_per_block,
    clippy::undocumented_unsafe_blocks
)]

#[macro_use]
extern crate ferry_protocol;

mod checks;
mod cli;
mod confinement;
mod cpu;
mod ctl;
mod device;
mod doctor;
mod limits;
mod manual;
mod pci;
mod qemu_options;
mod run;
mod setup;
mod share;
mod suppressions;
mod up;

use anyhow::Result;
use cli::{Command, RunOptions, UpOptions};
use ferry_protocol::FAILED;
use std::{io, process::ExitCode};

/// The exit status for a wrong command line.
const USAGE_ERROR: u8 = 2;

/// Gives options a `'static` lifetime, so that the threads of a run can borrow them.
fn leak<T>(options: T) -> &'static T {
    Box::leak(Box::new(options))
}

/// Runs a subcommand, and returns the exit status.
fn dispatch(command: Command) -> Result<u8> {
    // Gives exit status 0 to a subcommand that returns no status of its own.
    let success = |()| 0;
    match command {
        Command::Run(RunOptions { guests, .. }) | Command::Up(UpOptions { guests, .. })
            if guests.cpu.as_deref() == Some("help") =>
        {
            run::list_cpus().map(success)
        }
        Command::Run(options) => run::run(leak(options)),
        Command::Up(options) if options.serve => run::serve(leak(options)),
        Command::Up(options) => up::up(&options),
        Command::On(options) => up::on(options),
        Command::Down(options) => up::down(&options),
        Command::Device(options) => device::serve(&options).map(success),
        Command::Ctl(options) => ctl::ctl(options).map(success),
        Command::Exec(options) => setup::exec(&options),
        Command::Module(options) => setup::module(&options),
        Command::Gdb(options) => setup::gdb(&options),
        Command::Cache { action } => setup::cache(action).map(success),
        Command::Doctor => doctor::doctor(),
        Command::Bundle { dir } => setup::bundle(&dir).map(success),
        Command::Prepare(options) => setup::prepare(&options).map(success),
        Command::TestKernel(options) => setup::test_kernel(&options).map(success),
        Command::Path { place } => setup::path(place).map(success),
        Command::Toolchain(options) => setup::toolchain(&options),
        Command::Sandbox { file, command } => ferry_setup::enter_sandbox(&file, &command),
        Command::Version => setup::version().map(success),
        // `ferry doctor` starts this subcommand, to find out whether the host lets a process read
        // its child's memory.
        Command::Idle => {
            io::copy(&mut io::stdin(), &mut io::sink())?;
            Ok(0)
        }
        Command::Init => ferry_guest::init(),
        Command::Agent => ferry_guest::agent(),
        Command::Rsh { host, command } => ferry_guest::rsh(&host, &command),
        Command::Barrier => ferry_guest::barrier(),
        Command::Wait { server, command } => {
            ferry_guest::wait_for_port(&server.host, server.port, &command)
        }
    }
}

fn main() -> ExitCode {
    let command = match cli::parse() {
        Ok(command) => command,
        Err(message) => {
            print_notice!("{message}");
            return USAGE_ERROR.into();
        }
    };
    match dispatch(command) {
        Ok(status) => status.into(),
        Err(error) => {
            print_notice!("{error:#}");
            FAILED.into()
        }
    }
}
