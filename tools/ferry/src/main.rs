// SPDX-License-Identifier: GPL-2.0

//! The `ferry` command. The same binary is the emulated device's process and the guests' init.

/// Ferry's own words, which go to standard error. They are lost quietly if that is closed.
macro_rules! say {
    ($($words:tt)*) => {
        drop($crate::wire::Stream::Err.write(format!("ferry: {}\n", format_args!($($words)*)).as_bytes()))
    };
}

mod cli;
mod control;
mod cpu;
mod emulator;
mod ethernet;
mod guest;
mod manual;
mod run;
mod run_dir;
mod wire;
mod workbench;

use cli::Command;
use std::process::ExitCode;

/// The status when the command line is wrong.
const MISUSED: u8 = 2;
/// The status when Ferry or a guest's kernel fails, as opposed to the user's command.
const FAILED: u8 = 125;

fn dispatch(command: Command) -> anyhow::Result<u8> {
    match command {
        Command::Run(options) => run::run(&options),
        Command::Device(options) => emulator::serve(&options).map(|()| 0),
        Command::Ctl(options) => control::ctl(options).map(|()| 0),
        Command::Exec(options) => workbench::exec::exec(&options),
        Command::Module(options) => workbench::user_module::build(&options),
        Command::Gdb(options) => workbench::gdb::attach(&options),
        Command::Cache { action } => workbench::cache::manage(action).map(|()| 0),
        Command::Doctor => workbench::doctor::examine(),
        Command::Manual { share } => manual::write(&share).map(|()| 0),
        Command::Prepare(options) => workbench::prepare(&options).map(|()| 0),
        Command::Init => guest::init(),
        Command::Agent => guest::agent(),
        Command::Rsh { host, command } => guest::rsh(&host, &command),
    }
}

fn main() -> ExitCode {
    let command = match cli::parse() {
        Ok(command) => command,
        Err(why) => {
            say!("{why}");
            return MISUSED.into();
        }
    };
    let status = dispatch(command).unwrap_or_else(|why| {
        say!("{why:#}");
        FAILED
    });
    status.into()
}
