// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The command line: its subcommands, and the checks that clap cannot make by itself.
//!
//! clap turns the doc comments of subcommands and options into `--help` and the man pages. Hidden
//! subcommands are for the Makefile, the scripts and Ferry's own child processes.

mod cluster;
mod device;
mod guests;
mod model;
mod run;
mod setup;
mod values;

pub(crate) use cluster::ClusterOptions;
pub(crate) use device::{CtlAction, CtlOptions, DeviceOptions};
pub(crate) use guests::{Accel, GuestOptions};
pub(crate) use model::ModelSetup;
pub(crate) use run::{NameOptions, OnOptions, RunOptions, UpOptions, interactive_shell};
pub(crate) use setup::{
    CacheAction, ExecOptions, GdbOptions, ModuleOptions, PrepareOptions, TestKernelOptions,
    ToolchainOptions,
};
pub(crate) use values::{ReportFile, ReportFormat};

use clap::{Parser, Subcommand, error::ErrorKind};
use ferry_guest::ALIASES;
use ferry_protocol::wire::INIT_VARIABLE;
use ferry_setup::prepare::Place;
use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};
use values::GuestPort;

/// Runs RDMA programs in QEMU guests, on an emulated AWS Elastic Fabric Adapter or RoCE device.
#[derive(Parser)]
#[command(name = "ferry", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Boot guests and run COMMAND in each, or without COMMAND open a shell in the first guest
    Run(RunOptions),
    /// Boot a cluster of guests and leave it running, for `ferry on`
    Up(UpOptions),
    /// Run COMMAND in one guest of the cluster that `ferry up` has booted
    On(OnOptions),
    /// Shut down the cluster that `ferry up` has booted
    Down(NameOptions),
    /// Serve emulated NICs to your own QEMU processes, and print the QEMU arguments to use
    Device(DeviceOptions),
    /// Show a running device's counters and objects, or inject a fault; works in a guest too
    Ctl(CtlOptions),
    /// Run COMMAND on the host in the guests' root file system, to build a program for the guests
    Exec(ExecOptions),
    /// Build a kernel module for the guests, in C or in Rust on the rdma crate, and print its path
    Module(ModuleOptions),
    /// Attach gdb to the kernel of a running guest
    Gdb(GdbOptions),
    /// List the contents of Ferry's cache, or clean it
    Cache {
        #[command(subcommand)]
        action: Option<CacheAction>,
    },
    /// Check that this host can run Ferry, and print how to fix what is missing
    Doctor,
    /// Write a bundle, a relocatable installation of Ferry, into a new directory
    #[command(hide = true)]
    Bundle { dir: PathBuf },
    /// Print the path of an item in the cache, and build the item if it is missing
    #[command(hide = true)]
    Path { place: Place },
    /// Run COMMAND in the build container, with the checkout at /src
    #[command(hide = true)]
    Toolchain(ToolchainOptions),
    /// Run COMMAND in the sandbox that FILE describes
    #[command(hide = true)]
    Sandbox {
        file: PathBuf,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// Print the versions of Ferry and of the packages that it uses, as --version does
    #[command(hide = true)]
    Version,
    /// Build a guest kernel and its modules, unless they are up to date
    #[command(hide = true)]
    Prepare(PrepareOptions),
    /// Build one of the kernels that only the slow tests boot, in build/kernels/NAME
    #[command(hide = true)]
    TestKernel(TestKernelOptions),
    /// Wait for the end of standard input; `ferry doctor` needs a child process to examine
    #[command(hide = true)]
    Idle,
    /// Run as a guest's process 1
    #[command(hide = true)]
    Init,
    /// Run as a guest's agent, which init starts
    #[command(hide = true)]
    Agent,
    /// Run a shell command in another guest
    #[command(hide = true)]
    Rsh {
        host: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Wait until every guest has called this command
    #[command(hide = true)]
    Barrier,
    /// Wait until a guest listens on a TCP or RDMA CM port, and then run COMMAND
    #[command(hide = true)]
    Wait {
        #[arg(value_name = "[GUEST:]PORT", value_parser = values::guest_port)]
        server: GuestPort,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
}

/// Reduces one of clap's error messages to one line, without the usage text.
fn one_line(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let lines: Vec<&str> = text
        .lines()
        .map(str::trim)
        .take_while(|line| !line.starts_with("Usage:"))
        .filter(|line| !line.is_empty() && !line.starts_with("For more"))
        .collect();
    lines
        .join(" ")
        .trim_start_matches("error: ")
        .replace(" tip: ", "; ")
}

/// Returns the process's arguments, with an alias such as `ferry-rsh` expanded to `ferry rsh`.
fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<OsString> = env::args_os().collect();
    let program = arguments.first().cloned().unwrap_or_default();
    let alias = ALIASES
        .into_iter()
        .find(|alias| Path::new(&program).ends_with(alias.name));
    if let Some(alias) = alias {
        arguments.splice(..1, ["ferry".into(), alias.subcommand.into()]);
    }
    arguments
}

/// Recognises the command lines that must not go through clap.
fn parse_without_clap(arguments: &[OsString]) -> Option<Command> {
    // The kernel passes boot parameters that it does not know to init as arguments, which clap
    // would reject. So init is recognised by its pid and its environment.
    if rustix::process::getpid().is_init() && env::var_os(INIT_VARIABLE).is_some() {
        return Some(Command::Init);
    }
    match arguments {
        // On an emulated CPU, setting clap up would be a noticeable part of a boot.
        [_, subcommand] if subcommand == "agent" => Some(Command::Agent),
        // clap would print only Ferry's own version, as it does for -V.
        [_, option, ..] if option == "--version" => Some(Command::Version),
        _ => None,
    }
}

/// Parses and validates the command line. An error is one line. A request for help prints the help
/// and exits the process.
pub(crate) fn parse() -> Result<Command, String> {
    let arguments = arguments();
    if let Some(command) = parse_without_clap(&arguments) {
        return Ok(command);
    }
    let mut command = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli.command,
        Err(help) if help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            help.exit()
        }
        Err(error) if error.use_stderr() => return Err(one_line(&error)),
        Err(help) => help.exit(),
    };
    match &mut command {
        Command::Run(options) => options.validate()?,
        Command::Up(options) => options.guests.validate()?,
        Command::Device(options) => options.validate()?,
        Command::Ctl(options) => options.exit_if_help_requested(),
        _ => {}
    }
    Ok(command)
}
