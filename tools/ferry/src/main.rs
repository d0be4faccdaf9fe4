// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The `ferry` command. The same binary is the emulated device's process and the guests' init.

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
mod run;
mod setup;
mod share;
mod suppressions;
mod up;

use cli::{Command, RunOptions, UpOptions};
use ferry_protocol::FAILED;
use std::process::ExitCode;

/// The status when the command line is wrong.
const MISUSED: u8 = 2;

fn dispatch(command: Command) -> anyhow::Result<u8> {
    match command {
        Command::Run(RunOptions { guests, .. }) | Command::Up(UpOptions { guests, .. })
            if guests.cpu.as_deref() == Some("help") =>
        {
            run::list_cpus()
        }
        Command::Run(options) => run::run(Box::leak(Box::new(options))),
        Command::Up(options) if options.serve => run::serve(Box::leak(Box::new(options))),
        Command::Up(options) => up::up(&options),
        Command::On(options) => up::on(options),
        Command::Down(options) => up::down(&options),
        Command::Device(options) => device::serve(&options).map(|()| 0),
        Command::Ctl(options) => ctl::ctl(options).map(|()| 0),
        Command::Exec(options) => setup::exec(&options),
        Command::Module(options) => setup::module(&options),
        Command::Gdb(options) => setup::gdb(&options),
        Command::Cache { action } => setup::cache(action).map(|()| 0),
        Command::Doctor => doctor::examine(),
        Command::Bundle { dir } => setup::bundle(&dir).map(|()| 0),
        Command::Prepare(options) => setup::prepare(&options).map(|()| 0),
        Command::Path { place } => setup::path(place).map(|()| 0),
        Command::Toolchain(options) => setup::toolchain(&options),
        Command::Sandbox { file, command } => ferry_setup::enter_sandbox(&file, &command),
        Command::Version => setup::version().map(|()| 0),
        Command::Idle => Ok(std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).map(|_| 0)?),
        Command::Init => ferry_guest::init(),
        Command::Agent => ferry_guest::agent(),
        Command::Rsh { host, command } => ferry_guest::rsh(&host, &command),
        Command::Barrier => ferry_guest::barrier(),
        Command::Wait { place, command } => ferry_guest::wait_for_port(&place, &command),
    }
}

fn main() -> ExitCode {
    let command = match cli::parse() {
        Ok(command) => command,
        Err(why) => {
            print_notice!("{why}");
            return MISUSED.into();
        }
    };
    let status = dispatch(command).unwrap_or_else(|why| {
        print_notice!("{why:#}");
        FAILED
    });
    status.into()
}
