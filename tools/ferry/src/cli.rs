// SPDX-License-Identifier: GPL-2.0

//! The command line.

mod cluster;
mod values;

pub(crate) use cluster::{ClusterOptions, Device};
pub(crate) use values::{Kernel, name};

use crate::wire::INIT_VARIABLE;
use clap::{Args, Parser, Subcommand, ValueEnum, error::ErrorKind};
use ferry_device::{Config, Fault, Model, Profile};
use serde::{Deserialize, Serialize};
use std::{
    ffi::OsString,
    io::Write,
    path::{Path, PathBuf},
};
use values::{count, directory, kernel, mebibytes, package, profile, root};

/// The device can name any other only in a hint, whose milliseconds that takes for microseconds.
const C_DRIVERS_TIMEOUTS: &str =
    "--set: with --driver efa, admin-timeout-ms takes 0 to 1500, or 30000";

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
    /// Say what this host lacks, and how to mend it
    Doctor,
    /// Write the manual pages and the shells' completions under a prefix's share directory
    #[command(hide = true)]
    Manual { share: PathBuf },
    /// Build a guest kernel and the modules for it, unless they are up to date
    #[command(hide = true)]
    Prepare(PrepareOptions),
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
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Driver {
    /// Ferry's driver, in Rust
    Ferry,
    /// The kernel's driver, in C
    Efa,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Suite {
    /// Debian 13
    Trixie,
    /// Debian testing
    Forky,
    /// Debian unstable
    Sid,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Doorbell {
    /// poll if the host has a free core beside the guests' CPUs, and else trap
    Auto,
    /// Each doorbell is a message from QEMU
    Trap,
    /// The device watches busy queues in shared memory
    Poll,
}

#[derive(Args)]
pub(crate) struct RunOptions {
    #[command(flatten)]
    pub(crate) cluster: ClusterOptions,
    /// The driver of an EFA [default: ferry]
    #[arg(long)]
    pub(crate) driver: Option<Driver>,
    /// CPUs for each guest
    #[arg(long, value_name = "N", default_value = "2", value_parser = count(64))]
    pub(crate) cpus: usize,
    /// Memory for each guest, such as 512M or 4G
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = mebibytes)]
    pub(crate) memory: u64,
    /// The guests' CPU, as for QEMU; 'help' lists them [default: the host's under KVM, else x86-64-v3]
    #[arg(long, value_name = "MODEL")]
    pub(crate) cpu: Option<String>,
    #[command(flatten)]
    pub(crate) kernel: KernelOptions,
    /// A directory that the guests can write at the same path, and start in
    #[arg(long, value_name = "DIR", value_parser = directory)]
    pub(crate) share: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) root: RootOptions,
    #[command(flatten)]
    pub(crate) model: ModelOptions,
    /// Fail the run if it takes longer, boot included
    #[arg(long, value_name = "SECONDS", value_parser = count(u32::MAX.into()))]
    pub(crate) timeout: Option<usize>,
    /// Runs as root in every guest, with FERRY_RANK and FERRY_GUESTS set
    #[arg(last = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct KernelOptions {
    /// The guests' kernel: debian; fast or debug, which are built on first use; or a built tree
    #[arg(long, value_name = "NAME|DIR", default_value = "debian", value_parser = kernel)]
    pub(crate) kernel: Kernel,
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
pub(crate) struct RootOptions {
    /// Add a Debian package to the guests' files; repeatable
    #[arg(long = "package", value_name = "NAME", value_parser = package)]
    pub(crate) packages: Vec<String>,
    /// The Debian that the guests' files come from
    #[arg(long, default_value = "trixie", ignore_case = true)]
    pub(crate) suite: Suite,
    /// The guests' files instead: a directory or a tar archive, such as `docker export` gives
    #[arg(long = "root", value_name = "PATH", value_parser = root, conflicts_with_all = ["packages", "suite"])]
    pub(crate) path: Option<PathBuf>,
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
pub(crate) struct ModelOptions {
    /// How the device learns of posted work [default: auto]
    #[arg(long)]
    doorbell: Option<Doorbell>,
    /// The generation of EFA: efa0, efa1, efa2 or efa3 [default: efa2]
    #[arg(long, value_name = "NAME", value_parser = profile)]
    profile: Option<Profile>,
    /// Change a limit, capability or identity of the device; 'help' lists the keys
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Inject a fault; 'help' lists them
    #[arg(long, value_name = "SPEC")]
    pub(crate) fault: Vec<String>,
    /// Decides the order of deliveries and the chances of faults [default: random]
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<u64>,
    /// Write decoded admin commands, work requests and completions to FILE
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,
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
}

#[derive(Args)]
pub(crate) struct CtlOptions {
    /// The device's control socket; needed only while several run
    #[arg(long, value_name = "PATH", global = true)]
    pub(crate) socket: Option<PathBuf>,
    #[command(subcommand)]
    pub(crate) action: Action,
}

#[derive(Subcommand, Serialize, Deserialize)]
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

/// Prints `text` and ends the program if one of `words` is `help`.
fn offer_help(words: &[String], text: impl Fn() -> String) {
    if words.iter().any(|word| word == "help") {
        let _ = std::io::stdout().write_all(text().as_bytes());
        std::process::exit(0);
    }
}

/// The cores that this process may use, less the host's load over the last minute.
fn free_cores() -> f64 {
    let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let load: f64 = load.split(' ').next().and_then(|word| word.parse().ok()).unwrap_or(0.0);
    std::thread::available_parallelism().map_or(1, usize::from) as f64 - load.floor()
}

impl ModelOptions {
    /// Whether doorbells are polled, beside guests that have so many `cpus` in all.
    pub(crate) fn polls(&self, cpus: usize) -> bool {
        match self.doorbell.unwrap_or(Doorbell::Auto) {
            Doorbell::Auto => free_cores() > cpus as f64,
            chosen => chosen == Doorbell::Poll,
        }
    }
    /// The profile's settings, and on top of those the user's.
    pub(crate) fn settings(&self) -> Vec<&str> {
        let mut all: Vec<&str> = self.profile.into_iter().flat_map(Profile::settings).collect();
        all.extend(self.set.iter().map(String::as_str).filter(|&word| word != "help"));
        all
    }

    /// The settings and the faults, checked together with `cluster`.
    pub(crate) fn parse(&self, cluster: &ClusterOptions) -> Result<(Config, Vec<Fault>), String> {
        let model = cluster.model().ok_or("--device: only efa and roce are emulated")?;
        if self.profile.is_some() && model != Model::Efa {
            return Err("--profile is only for --device efa".into());
        }
        offer_help(&self.fault, Fault::help);
        let config = Config::new(model, &self.settings()).map_err(|why| format!("--set: {why}"))?;
        offer_help(&self.set, || config.clone().help());
        let faults = self.fault.iter().map(|spec| Fault::parse(spec, cluster.numbers()));
        let faults: Vec<_> =
            faults.collect::<Result<_, _>>().map_err(|why| format!("--fault: {why}"))?;
        cluster.check(&faults).map(|()| (config, faults))
    }
}

impl RunOptions {
    /// The kernel module that drives a guest's device.
    pub(crate) fn module(&self, index: usize) -> &'static str {
        match (self.cluster.device(index), self.driver) {
            (Device::Efa, Some(Driver::Efa)) => "efa",
            (Device::Efa | Device::Roce, _) => "ferry",
            (Device::Rxe, _) => "rdma_rxe",
            (Device::Siw, _) => "siw",
        }
    }

    fn check(&self) -> Result<(), String> {
        if self.driver == Some(Driver::Efa) && self.cluster.model() != Some(Model::Efa) {
            return Err("--driver efa is only for --device efa".into());
        }
        let emulated_only = [
            ("--driver", self.driver.is_some()),
            ("--doorbell", self.model.doorbell.is_some()),
            ("--profile", self.model.profile.is_some()),
            ("--set", !self.model.set.is_empty()),
            ("--fault", !self.model.fault.is_empty()),
            ("--trace", self.model.trace.is_some()),
        ];
        match emulated_only.iter().find(|(_, given)| *given) {
            _ if self.cluster.model().is_some() => {
                let (config, _) = self.model.parse(&self.cluster)?;
                match self.driver == Some(Driver::Efa) && config.hints_admin_timeout() {
                    true => Err(C_DRIVERS_TIMEOUTS.into()),
                    false => Ok(()),
                }
            }
            Some((option, _)) => {
                Err(format!("{option} is only for --device efa and --device roce"))
            }
            None => self.cluster.check(&[]),
        }
    }
}

/// The gist of one of clap's errors, on one line.
fn one_line(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let wanted = text.lines().map(str::trim).take_while(|line| !line.starts_with("Usage:"));
    let parts: Vec<&str> =
        wanted.filter(|line| !line.is_empty() && !line.starts_with("For more")).collect();
    parts.join(" ").trim_start_matches("error: ").replace(" tip: ", "; ")
}

/// Reads the command line. The error is one line.
pub(crate) fn parse() -> Result<Command, String> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    if words.first().is_some_and(|name| Path::new(name).ends_with("ferry-rsh")) {
        words.insert(1, "rsh".into());
    }
    // The kernel hands init each word of its command line that it does not know itself.
    if rustix::process::getpid().is_init() && std::env::var_os(INIT_VARIABLE).is_some() {
        return Ok(Command::Init);
    }
    let command = match Cli::try_parse_from(words) {
        Ok(cli) => cli.command,
        Err(error) if error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.exit()
        }
        Err(error) if error.use_stderr() => return Err(one_line(&error)),
        Err(help) => help.exit(),
    };
    match &command {
        Command::Run(options) => options.check()?,
        Command::Device(options) => drop(options.model.parse(&options.cluster)?),
        Command::Ctl(CtlOptions { action: Action::Fault { specs }, .. }) => {
            offer_help(specs, Fault::help)
        }
        _ => {}
    }
    Ok(command)
}
