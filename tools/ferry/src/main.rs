// SPDX-License-Identifier: GPL-2.0

//! The `ferry` command. The same binary is the emulated device's process and the guests' init.

/// Ferry's own words, which go to standard error. They are lost quietly if that is closed.
macro_rules! say {
    ($($words:tt)*) => {
        drop($crate::stdio::Stream::Err.write(format!("ferry: {}\n", format_args!($($words)*)).as_bytes()))
    };
}

mod channel;
mod check;
mod cli;
mod client;
mod control;
mod cpu;
mod emulator;
mod ethernet;
mod guest;
mod manual;
mod pci;
mod recording;
mod run;
mod run_dir;
mod share;
mod stdio;
mod terminal;
mod up;
mod wire;
mod workbench;

use cli::{Command, RunOptions, UpOptions};
use std::process::ExitCode;

/// The status when the command line is wrong.
const MISUSED: u8 = 2;
/// The status when Ferry or a guest's kernel fails, as opposed to the user's command.
const FAILED: u8 = 125;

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
        Command::Device(options) => emulator::serve(&options).map(|()| 0),
        Command::Ctl(options) => control::ctl(options).map(|()| 0),
        Command::Exec(options) => workbench::exec::exec(&options),
        Command::Module(options) => workbench::user_module::build(&options),
        Command::Gdb(options) => workbench::gdb::attach(&options),
        Command::Cache { action } => workbench::cache::manage(action).map(|()| 0),
        Command::Doctor => workbench::doctor::examine(),
        Command::Manual { share } => manual::write(&share).map(|()| 0),
        Command::Prepare(options) => workbench::prepare(&options).map(|()| 0),
        Command::ServeShare => share::serve(),
        Command::Init => guest::init(),
        Command::Agent => guest::agent(),
        Command::Rsh { host, command } => guest::rsh(&host, &command),
        Command::Barrier => guest::barrier(),
        Command::Wait { place, command } => guest::wait_for_port(&place, &command),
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
