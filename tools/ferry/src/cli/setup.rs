// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The options of the subcommands that build things or manage the cache, and boot no guest.

use super::{
    guests::{KernelOptions, RootOptions},
    values,
};
use clap::{Args, Subcommand};
use ferry_setup::test_kernel::TestKernel;
use std::{ffi::OsString, path::PathBuf};

#[derive(Args)]
pub(crate) struct ModuleOptions {
    #[command(flatten)]
    pub(crate) kernel: KernelOptions,
    /// The directory for the module and its object files [default: DIRECTORY/build]
    #[arg(long, value_name = "DIR")]
    pub(crate) output: Option<PathBuf>,
    /// The directory with the module's sources and its Kbuild or Makefile
    #[arg(default_value = ".", value_parser = values::directory)]
    pub(crate) directory: PathBuf,
    /// Arguments for make, such as W=1 or clean
    #[arg(last = true)]
    pub(crate) arguments: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct ExecOptions {
    #[command(flatten)]
    pub(crate) root: RootOptions,
    /// The command, which can write only in the current directory and in /tmp [default: bash]
    #[arg(last = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct ToolchainOptions {
    /// Use the guests' compilers and libraries instead of the build container's
    #[arg(long)]
    pub(crate) guest_root: bool,
    /// Add a Debian package to the guests' root file system; repeatable
    #[arg(long = "package", value_name = "NAME", requires = "guest_root")]
    pub(crate) packages: Vec<String>,
    /// Give the command no network, and none of the host's network settings
    #[arg(long)]
    pub(crate) offline: bool,
    /// Mount the host's path FROM at TO, read-only
    #[arg(long, num_args = 2, value_names = ["FROM", "TO"])]
    pub(crate) read_only: Vec<PathBuf>,
    /// Mount the host's path FROM at TO, writable
    #[arg(long, num_args = 2, value_names = ["FROM", "TO"])]
    pub(crate) writable: Vec<PathBuf>,
    /// The command's working directory [default: /src]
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
    /// The process id of the `ferry run`; needed only if several are running
    #[arg(long)]
    pub(crate) pid: Option<u32>,
    /// Arguments for gdb
    #[arg(last = true)]
    pub(crate) arguments: Vec<OsString>,
}

#[derive(Subcommand)]
pub(crate) enum CacheAction {
    /// Remove the entries that this version of Ferry does not use
    Clean {
        /// Remove every entry
        #[arg(long)]
        all: bool,
    },
}

#[derive(Args)]
pub(crate) struct PrepareOptions {
    #[command(flatten)]
    pub(crate) kernel: KernelOptions,
    /// The RDMA driver that the guests will load
    #[arg(long, default_value = "ferry", value_parser = ["ferry", "efa", "siw"])]
    pub(crate) driver: String,
    /// Only unpack the kernel's whole source, and print its path
    #[arg(long)]
    pub(crate) source: bool,
    /// Also build the driver with its KUnit suites
    #[arg(long)]
    pub(crate) kunit: bool,
    /// Also write rust-project.json
    #[arg(long)]
    pub(crate) rust_analyzer: bool,
    /// Print the path of the kernel's build tree
    #[arg(long)]
    pub(crate) print: bool,
    /// Instead of building the modules, run make in the kernel's tree with these arguments
    #[arg(last = true)]
    pub(crate) kbuild: Vec<String>,
}

#[derive(Args)]
pub(crate) struct TestKernelOptions {
    /// The kernel to build
    pub(crate) name: TestKernel,
    /// Settings to add to the kernel's configuration, such as CONFIG_WERROR=y
    pub(crate) settings: Vec<String>,
    /// Arguments for make, in place of the goals that build the whole kernel
    #[arg(last = true)]
    pub(crate) make_arguments: Vec<String>,
}
