// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The subcommands that build things or manage the cache. Each passes its options to the crate
//! `ferry-setup`. The cache holds the kernels, root file systems and tools that Ferry has built or
//! downloaded. A [`Setup`] has the locations of the cache and of Ferry's sources.

use crate::{
    cli::{
        CacheAction, ExecOptions, GdbOptions, ModuleOptions, PrepareOptions, TestKernelOptions,
        ToolchainOptions,
    },
    manual,
};
use anyhow::{Context, Result};
use ferry_protocol::Stream;
use ferry_setup::{
    Setup, analyzer, cleaning, exec, gdb, prepare, test_kernel, user_module, versions,
};
use std::{env, os::unix::process::CommandExt, path::Path, process::Command};

/// The memory of the guest that `ferry exec` may fall back to. It has to be enough for a compiler.
const EXEC_GUEST_MEMORY: &str = "4G";

/// Prints a path byte for byte, so that a script can use it even if it is not UTF-8.
fn print_path(path: &Path) -> Result<()> {
    let line = [path.as_os_str().as_encoded_bytes(), b"\n"].concat();
    Stream::Out.write(&line)?;
    Ok(())
}

/// Returns a `ferry run` command that does the work of `ferry exec`, for a host without namespaces.
fn exec_in_guest(options: &ExecOptions) -> Result<Command> {
    let root = &options.root;
    let mut run = Command::new(env::current_exe()?);
    run.args(["run", "--memory", EXEC_GUEST_MEMORY]);
    run.arg("--share").arg(exec::working_directory()?);
    match &root.path {
        Some(path) => run.arg("--root").arg(path),
        None => run.args(["--suite", root.suite.name()]),
    };
    for package in &root.packages {
        run.args(["--package", package]);
    }
    run.arg("--").args(&options.command);
    Ok(run)
}

/// Runs `ferry exec`, which runs a command on the host, in the guests' root file system. The
/// command replaces this process, so the function returns only on failure.
pub(crate) fn exec(options: &ExecOptions) -> Result<u8> {
    let setup = Setup::locate()?;
    let mut command = match exec::on_host(&setup, &options.root.choice(), &options.command)? {
        Some(command) => command,
        None => {
            print_notice!(
                "this host allows no namespaces, so the command runs in a guest, \
                which has no network"
            );
            exec_in_guest(options)?
        }
    };
    Err(command.exec()).context("cannot run the command")
}

/// Runs `ferry toolchain`, which runs a command in the build container. The command replaces this
/// process, so the function returns only on failure.
pub(crate) fn toolchain(options: &ToolchainOptions) -> Result<u8> {
    let setup = Setup::locate()?;
    let build_command = exec::BuildCommand {
        in_guest_root: options.guest_root,
        packages: &options.packages,
        is_offline: options.offline,
        read_only: &options.read_only,
        writable: &options.writable,
        directory: options.directory.as_deref(),
        words: &options.command,
    };
    let mut command = build_command.command(&setup)?;
    Err(command.exec()).context("cannot enter the toolchain")
}

/// Runs `ferry module`, which builds the user's kernel module. Returns make's exit status.
pub(crate) fn module(options: &ModuleOptions) -> Result<u8> {
    let setup = Setup::locate()?;
    let source = &options.directory;
    let output = match &options.output {
        Some(dir) => dir.clone(),
        None => source.join("build"),
    };
    let kernel = &options.kernel.kernel;
    user_module::build(&setup, kernel, source, &output, &options.arguments)
}

/// Runs `ferry gdb`. gdb replaces this process, so the function returns only on failure.
pub(crate) fn gdb(options: &GdbOptions) -> Result<u8> {
    let setup = Setup::locate()?;
    gdb::attach(&setup, options.pid, options.guest, &options.arguments)
}

/// Runs `ferry cache`.
pub(crate) fn cache(action: Option<CacheAction>) -> Result<()> {
    let setup = Setup::locate()?;
    match action {
        None => cleaning::list(&setup),
        Some(CacheAction::Clean { all }) => cleaning::clean(setup, all),
    }
}

/// Runs `ferry path`, which prints where an item of the cache is.
pub(crate) fn path(place: prepare::Place) -> Result<()> {
    let setup = Setup::locate()?;
    print_path(&prepare::path(&setup, place)?)
}

/// Runs `ferry bundle`, which writes a relocatable installation of Ferry into `dir`.
pub(crate) fn bundle(dir: &Path) -> Result<()> {
    ferry_setup::bundle::write(&Setup::locate()?, dir)?;
    manual::write(&dir.join("share"))
}

/// Runs `ferry prepare`, which builds a guest kernel and its modules ahead of a run.
pub(crate) fn prepare(options: &PrepareOptions) -> Result<()> {
    let setup = Setup::locate()?;
    let kernel = &options.kernel.kernel;
    if options.source {
        return print_path(&prepare::kernel_source(&setup)?);
    }
    if !options.kbuild.is_empty() {
        return prepare::kbuild(&setup, kernel, &options.kbuild);
    }
    // This builds everything that a run with this kernel and driver needs.
    prepare::run_parts(&setup, kernel, &options.driver)?;
    if options.kunit {
        prepare::kunit_module(&setup, kernel)?;
    }
    if options.rust_analyzer {
        analyzer::write_rust_project(&setup, kernel)?;
    }
    if options.print {
        print_path(&prepare::kernel_tree(&setup, kernel, &options.driver)?)?;
    }
    Ok(())
}

/// Runs `ferry test-kernel`, which builds one of the kernels that only the slow tests boot.
pub(crate) fn test_kernel(options: &TestKernelOptions) -> Result<()> {
    let setup = Setup::locate()?;
    test_kernel::build(
        &setup,
        options.name,
        &options.settings,
        &options.make_arguments,
    )
}

/// Runs `ferry --version`: prints Ferry's version, and then those of the Debian packages in use.
pub(crate) fn version() -> Result<()> {
    Stream::Out.write(concat!("ferry ", env!("CARGO_PKG_VERSION"), "\n").as_bytes())?;
    for (package, version) in versions::in_use(&Setup::locate()?)? {
        Stream::Out.write(format!("{package} {version}\n").as_bytes())?;
    }
    Ok(())
}
