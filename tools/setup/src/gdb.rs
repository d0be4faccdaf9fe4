// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry gdb`: attaches gdb to the kernel of a running guest.
//!
//! The gdb program comes from the guests' root file system. It runs in a sandbox on the host, and
//! connects to the gdb stub of the guest's QEMU.
//!
//! A *run* is one `ferry run`, which boots guests in QEMU. A *sandbox* runs a command on the host
//! with another directory as its `/`.

use crate::{
    boot::BootKernel,
    cache_entry::{create_once, key},
    kernel, root_image, roots,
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

/// The symbolic link in a run's directory that leads to the run's [`BootKernel`].
const KERNEL_LINK: &str = "kernel";
const SOCKET_MOUNT: &str = "/run/gdb";
const VMLINUX_MOUNT: &str = "/run/vmlinux";

/// Records in `dir`, the directory of a run, which kernel its guests boot, for `ferry gdb` to find.
pub fn offer(dir: &Path, kernel: &BootKernel) -> Result<()> {
    Ok(symlink(&kernel.dir, dir.join(KERNEL_LINK))?)
}

/// Returns the directory of the `ferry run` with process id `pid`, or else of the user's only run.
fn find_run(pid: Option<u32>) -> Result<PathBuf> {
    let mut runs = run_dir::live()?;
    runs.retain(|dir| dir.join(KERNEL_LINK).exists());
    if pid.is_some() {
        runs.retain(|dir| run_dir::owner(dir) == pid);
    }
    match (runs.as_slice(), pid) {
        ([], None) => bail!("no `ferry run` is running"),
        ([], Some(pid)) => bail!("process {pid} is not a `ferry run` of this user"),
        ([dir], _) => Ok(dir.clone()),
        (several, _) => {
            let pids: Vec<String> = several
                .iter()
                .filter_map(|dir| run_dir::owner(dir))
                .map(|pid| pid.to_string())
                .collect();
            bail!("several are running; give --pid one of: {}", pids.join(" "))
        }
    }
}

/// Unpacks `image`, a layer of the guests' `/lib/modules`, into the cache, and returns its
/// directory.
fn unpack_modules(setup: &Setup, image: &Path) -> Result<PathBuf> {
    let real_path = image.canonicalize()?;
    let modified = image.metadata()?.modified()?;
    let entry = format!("modules-{}", key([format!("{real_path:?} {modified:?}")]));
    let path = setup.cache()?.join(entry);
    create_once(&path, |dir| {
        root_image::unpack(&setup.host_tools()?, image, dir)
    })?;
    Ok(path)
}

/// Replaces this process by a gdb that is attached to guest number `guest`, and returns only on
/// failure. The `u8`, a subcommand's exit status, is therefore never returned.
///
/// `pid` is the process id of the run, if the user has given one. `arguments` are passed to gdb.
pub fn attach(setup: &Setup, pid: Option<u32>, guest: usize, arguments: &[OsString]) -> Result<u8> {
    let run = find_run(pid)?;
    let socket = run.join(run_dir::gdb_socket(guest));
    ensure!(socket.exists(), "the run has no guest{guest}");
    let kernel = BootKernel::open(run.join(KERNEL_LINK))?;
    let release = kernel.release()?;
    let vmlinux = match kernel.symbols() {
        Some(vmlinux) => vmlinux,
        None => kernel::fetch_symbols(setup, &release)?,
    };

    let root = roots::default_root(setup)?.unpacked(setup)?;
    let mut sandbox = setup
        .sandbox(&root)?
        .read_only(socket, SOCKET_MOUNT)
        .read_only(vmlinux, VMLINUX_MOUNT);
    // gdb gets the guest's modules, so that it can load their symbols. A guest stacks them in
    // layers. The upper layer is all of /lib/modules/RELEASE. Debian's kernel has a lower layer
    // too, which fills the subdirectory `kernel`.
    // `module_images` lists the upper layer first, and so does `layer_dirs`.
    let layer_dirs = [PathBuf::from(&release), Path::new(&release).join("kernel")];
    for (image, dir) in kernel.module_images().iter().zip(layer_dirs) {
        let layer = unpack_modules(setup, image)?;
        sandbox = sandbox.read_only(layer.join(&dir), Path::new("/usr/lib/modules").join(&dir));
    }

    let mut gdb = sandbox.command("gdb")?;
    gdb.args(["--quiet", VMLINUX_MOUNT]);
    gdb.arg("-ex").arg(format!("target remote {SOCKET_MOUNT}"));
    gdb.args(arguments);

    // In gdb, Ctrl-C stops the guest. The processes that enter the sandbox get the signal too, and
    // must not die of it, so `env` starts them with SIGINT ignored.
    let error = Command::new("env")
        .arg("--ignore-signal=INT")
        .arg(gdb.get_program())
        .args(gdb.get_args())
        .exec();
    Err(error).context("cannot run gdb")
}
