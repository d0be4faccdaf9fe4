// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The subcommands that `ferry-setup` carries out.

use crate::cli::{
    CacheAction, ExecOptions, GdbOptions, ModuleOptions, PrepareOptions, ToolchainOptions,
};
use anyhow::{Context, Result};
use ferry_protocol::Stream;
use ferry_setup::{Setup, analyzer, cleaning, exec, gdb, prepare, user_module, versions};
use std::{os::unix::process::CommandExt, path::Path, process::Command};

/// What a compiler is likely to need, for `ferry exec` in a guest.
const EXEC_MEMORY: &str = "4G";

fn print_path(path: &Path) -> Result<()> {
    Ok(Stream::Out.write(&[path.as_os_str().as_encoded_bytes(), b"\n"].concat())?)
}

/// A `ferry run` that does what `ferry exec` would, on a host that has no namespaces.
fn exec_in_guest(options: &ExecOptions) -> Result<Command> {
    print_notice!(
        "this host allows no namespaces, so the command runs in a guest, which has no network"
    );
    let root = &options.root;
    let mut run = Command::new(std::env::current_exe()?);
    run.args(["run", "--memory", EXEC_MEMORY, "--share"])
        .arg(exec::working_directory()?);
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

pub(crate) fn exec(options: &ExecOptions) -> Result<u8> {
    let setup = Setup::locate()?;
    let on_host = exec::on_host(&setup, &options.root.choice(), &options.command)?;
    let mut command = on_host.map_or_else(|| exec_in_guest(options), Ok)?;
    Err(command.exec()).context("cannot run the command")
}

pub(crate) fn toolchain(options: &ToolchainOptions) -> Result<u8> {
    let setup = Setup::locate()?;
    let command = exec::BuildCommand {
        in_guest_root: options.guest_root,
        packages: &options.packages,
        is_offline: options.offline,
        read_only: &options.read_only,
        writable: &options.writable,
        directory: options.directory.as_deref(),
        words: &options.command,
    };
    Err(command.command(&setup)?.exec()).context("cannot enter the toolchain")
}

pub(crate) fn module(options: &ModuleOptions) -> Result<u8> {
    let source = &options.directory;
    let output = options
        .output
        .clone()
        .unwrap_or_else(|| source.join("build"));
    let kernel = &options.kernel.kernel;
    user_module::build(
        &Setup::locate()?,
        kernel,
        source,
        &output,
        &options.arguments,
    )
}

pub(crate) fn gdb(options: &GdbOptions) -> Result<u8> {
    gdb::attach(
        &Setup::locate()?,
        options.pid,
        options.guest,
        &options.arguments,
    )
}

pub(crate) fn cache(action: Option<CacheAction>) -> Result<()> {
    match action {
        None => cleaning::list(&Setup::locate()?),
        Some(CacheAction::Clean { all }) => cleaning::clean(Setup::locate()?, all),
    }
}

pub(crate) fn path(place: prepare::Place) -> Result<()> {
    print_path(&prepare::path(&Setup::locate()?, place)?)
}

pub(crate) fn bundle(dir: &Path) -> Result<()> {
    ferry_setup::bundle::write(&Setup::locate()?, dir)?;
    crate::manual::write(&dir.join("share"))
}

pub(crate) fn prepare(options: &PrepareOptions) -> Result<()> {
    let setup = Setup::locate()?;
    let kernel = &options.kernel.kernel;
    if options.source {
        return print_path(&prepare::kernel_source(&setup)?);
    } else if !options.kbuild.is_empty() {
        return prepare::kbuild(&setup, kernel, &options.kbuild);
    }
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

/// Prints Ferry's version, and then those of the Debian packages in use.
pub(crate) fn version() -> Result<()> {
    Stream::Out.write(concat!("ferry ", env!("CARGO_PKG_VERSION"), "\n").as_bytes())?;
    for (name, version) in versions::in_use(&Setup::locate()?)? {
        Stream::Out.write(format!("{name} {version}\n").as_bytes())?;
    }
    Ok(())
}
