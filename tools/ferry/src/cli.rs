// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The command line.

mod cluster;
mod guests;
mod model;
mod run;
mod values;

pub(crate) use cluster::ClusterOptions;
pub(crate) use guests::{Accel, GuestOptions, KernelOptions, RootOptions};
pub(crate) use model::ModelOptions;
pub(crate) use run::{NameOptions, OnOptions, RunOptions, UpOptions, shell};
pub(crate) use values::Format;

use clap::{Args, Parser, Subcommand, error::ErrorKind};
use ferry_device::Fault;
use ferry_guest::ALIASES;
use ferry_protocol::wire::INIT_VARIABLE;
use ferry_setup::prepare::Place;
use model::offer_help;
use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};
use values::{directory, guest_port};

/// Runs RDMA programs in QEMU guests, on an emulated AWS Elastic Fabric Adapter or RoCE device.
#[derive(Parser)]
#[command(name = "ferry", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Boot guests and run COMMAND in each; without one, a shell on the first
    Run(RunOptions),
    /// Boot guests that stay, for `ferry on`
    Up(UpOptions),
    /// Run COMMAND in one of the guests that `ferry up` has booted
    On(OnOptions),
    /// End the guests that `ferry up` has booted
    Down(NameOptions),
    /// Serve emulated NICs to QEMUs of your own, and print their arguments
    Device(DeviceOptions),
    /// Show a running device's counters and objects, or inject a fault; works in a guest too
    Ctl(CtlOptions),
    /// Run COMMAND on the host among the guests' files, to build a program for them
    Exec(ExecOptions),
    /// Build a kernel module for the guests, in C or in Rust on the rdma crate, and print its path
    Module(ModuleOptions),
    /// Attach gdb to the kernel of a running guest
    Gdb(GdbOptions),
    /// List what is in the cache, or clean it
    Cache {
        #[command(subcommand)]
        action: Option<CacheAction>,
    },
    /// Say what this host lacks, and how to fix it
    Doctor,
    /// Write a bundle into a new directory
    #[command(hide = true)]
    Bundle { dir: PathBuf },
    /// Print where something is in the cache, and make it if it is missing
    #[command(hide = true)]
    Path { place: Place },
    /// Run COMMAND in the toolchain, with the checkout at /src
    #[command(hide = true)]
    Toolchain(ToolchainOptions),
    /// Run COMMAND in the sandbox that FILE describes
    #[command(hide = true)]
    Sandbox {
        file: PathBuf,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// What --version does
    #[command(hide = true)]
    Version,
    /// Build a guest kernel and the modules for it, unless they are up to date
    #[command(hide = true)]
    Prepare(PrepareOptions),
    /// Wait for the end of standard input, as a child for `ferry doctor` to examine
    #[command(hide = true)]
    Idle,
    #[command(hide = true)]
    Init,
    #[command(hide = true)]
    Agent,
    #[command(hide = true)]
    Rsh {
        host: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Return once every guest has called this
    #[command(hide = true)]
    Barrier,
    /// Wait until something listens at a guest's port, by TCP or RDMA CM, and then run COMMAND
    #[command(hide = true)]
    Wait {
        #[arg(value_name = "[GUEST:]PORT", value_parser = guest_port)]
        place: (String, u16),
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
}

#[derive(Args)]
pub(crate) struct ModuleOptions {
    #[command(flatten)]
    pub(crate) kernel: KernelOptions,
    /// Where the module and its objects go [default: DIRECTORY/build]
    #[arg(long, value_name = "DIR")]
    pub(crate) output: Option<PathBuf>,
    /// Holds the module's sources, and its Kbuild or Makefile
    #[arg(default_value = ".", value_parser = directory)]
    pub(crate) directory: PathBuf,
    /// For make, such as W=1 or clean
    #[arg(last = true)]
    pub(crate) arguments: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct ExecOptions {
    #[command(flatten)]
    pub(crate) root: RootOptions,
    /// Runs in the current directory, and can write only there and in /tmp [default: bash]
    #[arg(last = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct ToolchainOptions {
    /// Use the guests' compilers and libraries instead
    #[arg(long)]
    pub(crate) guest_root: bool,
    /// Add a Debian package to those
    #[arg(long = "package", value_name = "NAME", requires = "guest_root")]
    pub(crate) packages: Vec<String>,
    /// Give it no network, and none of the host's settings for one
    #[arg(long)]
    pub(crate) offline: bool,
    /// Show a path of the host's
    #[arg(long, num_args = 2, value_names = ["FROM", "TO"])]
    pub(crate) read_only: Vec<PathBuf>,
    /// The same for one that it may change
    #[arg(long, num_args = 2, value_names = ["FROM", "TO"])]
    pub(crate) writable: Vec<PathBuf>,
    /// Where it starts [default: /src]
    #[arg(long, value_name = "DIR")]
    pub(crate) directory: Option<PathBuf>,
    #[arg(last = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct GdbOptions {
    /// The guest to attach to
    #[arg(long, value_name = "N", default_value = "0")]
    pub(crate) guest: usize,
    /// The process of 'ferry run'; needed only while several run
    #[arg(long)]
    pub(crate) pid: Option<u32>,
    /// For gdb
    #[arg(last = true)]
    pub(crate) arguments: Vec<OsString>,
}

#[derive(Subcommand)]
pub(crate) enum CacheAction {
    /// Remove what this ferry does not use
    Clean {
        /// Remove the rest too
        #[arg(long)]
        all: bool,
    },
}

#[derive(Args)]
pub(crate) struct DeviceOptions {
    #[command(flatten)]
    pub(crate) cluster: ClusterOptions,
    #[command(flatten)]
    pub(crate) model: ModelOptions,
    /// Serve the run that owns this directory, until standard input ends.
    #[arg(long, hide = true)]
    pub(crate) run_dir: Option<PathBuf>,
    /// That run's checks.
    #[arg(long = "run-check", hide = true, requires = "run_dir")]
    checks: Vec<String>,
}

#[derive(Args)]
pub(crate) struct CtlOptions {
    /// The device's control socket; needed only while several run
    #[arg(long, value_name = "PATH", global = true)]
    pub(crate) socket: Option<PathBuf>,
    #[command(subcommand)]
    pub(crate) action: Action,
}

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Print counters as 'guestN NAME VALUE'
    Counters {
        /// Only this guest's
        #[arg(long, value_name = "N")]
        guest: Option<usize>,
        /// Only these
        names: Vec<String>,
    },
    /// Print live objects as 'guestN KIND ID KEY=VALUE...'
    Objects {
        /// Only this guest's
        #[arg(long, value_name = "N")]
        guest: Option<usize>,
        /// Print only how many there are, as 'guestN KIND COUNT'
        #[arg(long)]
        count: bool,
    },
    /// Inject faults; 'help' lists them
    Fault {
        #[arg(value_name = "SPEC", required = true)]
        specs: Vec<String>,
    },
    /// End the device's process at once, under its guests
    Kill,
}

#[derive(Args)]
pub(crate) struct PrepareOptions {
    #[command(flatten)]
    pub(crate) kernel: KernelOptions,
    /// The module that the guests will need.
    #[arg(long, default_value = "ferry", value_parser = ["ferry", "efa", "siw"])]
    pub(crate) driver: String,
    /// Only unpack the kernel's whole source, and print its path.
    #[arg(long)]
    pub(crate) source: bool,
    /// Also build the module with its KUnit suites.
    #[arg(long)]
    pub(crate) kunit: bool,
    /// Also write rust-project.json.
    #[arg(long)]
    pub(crate) rust_analyzer: bool,
    /// Print the path of the kernel's tree.
    #[arg(long)]
    pub(crate) print: bool,
    /// Instead of building the modules, run make in the kernel's tree with these arguments.
    #[arg(last = true)]
    pub(crate) kbuild: Vec<String>,
}

/// The gist of one of clap's errors, on one line.
fn one_line(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let wanted = text
        .lines()
        .map(str::trim)
        .take_while(|line| !line.starts_with("Usage:"));
    let parts: Vec<&str> = wanted
        .filter(|line| !line.is_empty() && !line.starts_with("For more"))
        .collect();
    parts
        .join(" ")
        .trim_start_matches("error: ")
        .replace(" tip: ", "; ")
}

/// Reads the command line. The error is one line.
pub(crate) fn parse() -> Result<Command, String> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    let is_called = |alias| {
        words
            .first()
            .is_some_and(|name| Path::new(name).ends_with(alias))
    };
    if let Some((_, subcommand)) = ALIASES.into_iter().find(|&(alias, _)| is_called(alias)) {
        words.splice(..1, ["ferry".into(), subcommand.into()]);
    }
    // The kernel hands init each word of its command line that it does not know itself.
    if rustix::process::getpid().is_init() && std::env::var_os(INIT_VARIABLE).is_some() {
        return Ok(Command::Init);
    }
    // Setting clap up takes an emulated CPU a noticeable part of a boot.
    if words.get(1..).is_some_and(|rest| rest == ["agent"]) {
        return Ok(Command::Agent);
    }
    // clap prints Ferry's own version for -V. The long option adds those of the parts in use.
    if words.get(1).is_some_and(|word| word == "--version") {
        return Ok(Command::Version);
    }
    let mut command = match Cli::try_parse_from(words) {
        Ok(cli) => cli.command,
        Err(error) if error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.exit()
        }
        Err(error) if error.use_stderr() => return Err(one_line(&error)),
        Err(help) => help.exit(),
    };
    match &mut command {
        Command::Run(options) => options.check()?,
        Command::Up(options) => options.guests.check()?,
        Command::Device(options) => {
            options.model.set_checks(&options.checks)?;
            options.model.parse(&options.cluster)?;
        }
        Command::Ctl(CtlOptions {
            action: Action::Fault { specs },
            ..
        }) => offer_help(specs, Fault::help),
        _ => {}
    }
    Ok(command)
}
