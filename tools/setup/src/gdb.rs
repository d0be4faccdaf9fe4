// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry gdb`: the gdb of the guests' root, attached to the kernel of a running guest.

use crate::{
    boot::BootKernel,
    entry::{key, made_once},
    kernel, root_image,
    roots::{self, Suite},
    setup::Setup,
};
use anyhow::{Context, Result, bail, ensure};
use ferry_protocol::run_dir;
use std::{
    ffi::OsString,
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

/// The link in a run's directory that leads to its kernel.
const KERNEL: &str = "kernel";

/// Lets `ferry gdb` find the kernel of the run whose directory is `dir`.
pub fn offer(dir: &Path, kernel: &BootKernel) -> Result<()> {
    Ok(symlink(&kernel.dir, dir.join(KERNEL))?)
}

fn find_run(pid: Option<u32>) -> Result<PathBuf> {
    let mut runs = run_dir::live()?;
    runs.retain(|dir| dir.join(KERNEL).exists() && (pid.is_none() || run_dir::owner(dir) == pid));
    match (runs.as_slice(), pid) {
        ([], None) => bail!("no `ferry run` is running"),
        ([], Some(pid)) => bail!("process {pid} is not a `ferry run` of this user"),
        ([dir], _) => Ok(dir.clone()),
        (several, _) => {
            let pids = several
                .iter()
                .filter_map(|dir| Some(run_dir::owner(dir)?.to_string()));
            bail!(
                "several are running; give --pid one of: {}",
                Vec::from_iter(pids).join(" ")
            )
        }
    }
}

/// The guests' `/lib/modules`, unpacked in the cache.
fn module_files(setup: &Setup, kernel: &BootKernel) -> Result<Vec<PathBuf>> {
    let mut layers = Vec::new();
    for image in kernel.module_images() {
        let identity = format!(
            "{:?} {:?}",
            image.canonicalize()?,
            image.metadata()?.modified()?
        );
        let path = setup.cache()?.join(format!("modules-{}", key([identity])));
        made_once(&path, |dir| {
            root_image::unpack(&setup.host_tools()?, &image, dir)
        })?;
        layers.push(path);
    }
    Ok(layers)
}

/// Becomes gdb with `arguments`. `pid` is that of the run, if the user has named it.
pub fn attach(setup: &Setup, pid: Option<u32>, guest: usize, arguments: &[OsString]) -> Result<u8> {
    let dir = find_run(pid)?;
    let socket = dir.join(run_dir::gdb_socket(guest));
    ensure!(socket.exists(), "the run has no guest{guest}");
    let kernel = BootKernel::open(dir.join(KERNEL))?;
    let release = kernel.release()?;
    let symbols = match kernel.symbols() {
        Some(symbols) => symbols,
        None => kernel::fetch_symbols(setup, &release)?,
    };
    let root = roots::of_suite(setup, Suite::Trixie)?.files(setup)?;
    let mut sandbox = setup
        .sandbox(&root)?
        .read_only(socket, "/run/gdb")
        .read_only(symbols, "/run/vmlinux");
    // The lower image, if there is one, has Debian's own modules.
    for (layer, part) in module_files(setup, &kernel)?.iter().zip(["", "kernel"]) {
        let path = Path::new(&release).join(part);
        sandbox = sandbox.read_only(layer.join(&path), Path::new("/usr/lib/modules").join(path));
    }
    let mut gdb = sandbox.command("gdb")?;
    gdb.args(["-q", "/run/vmlinux", "-ex", "target remote /run/gdb"])
        .args(arguments);
    // Ctrl-C is for gdb, which stops the guest with it. It would end the sandbox.
    let mut shielded = Command::new("env");
    shielded
        .arg("--ignore-signal=INT")
        .arg(gdb.get_program())
        .args(gdb.get_args());
    Err(shielded.exec()).context("cannot run gdb")
}
