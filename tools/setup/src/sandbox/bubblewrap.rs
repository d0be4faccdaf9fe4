// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Enters a sandbox with bubblewrap, which uses mount, PID, network and user namespaces.
//!
//! A *sandbox* runs a command on the host with another directory as its `/`.

use super::{InjectedFile, Mount, PRIVATE_DIRS, Sandbox, Users, path_on_host};
use crate::{
    host_tools::{BUBBLEWRAP, HostTools},
    subprocess::capture,
};
use anyhow::Result;
use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::geteuid,
};
use std::{
    fs::{self, File},
    io,
    os::{fd::IntoRawFd, unix::fs::FileExt},
    path::Path,
    process::Command,
    sync::OnceLock,
};

/// The capabilities that the superuser keeps in a sandbox whose command gives no files to other
/// users. With these the command can work in another user's directory and switch to that user, but
/// cannot change a mount.
const ROOT_CAPABILITIES: [&str; 5] = [
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_CHOWN",
    "CAP_SETUID",
    "CAP_SETGID",
];

/// Whether the host lets bubblewrap make all the namespaces of a sandbox. The answer is found by a
/// trial, and then remembered.
pub(crate) fn has_namespaces(tools: &HostTools) -> bool {
    static HAS_NAMESPACES: OnceLock<bool> = OnceLock::new();
    *HAS_NAMESPACES.get_or_init(|| {
        let mut bwrap = tools.command(BUBBLEWRAP);
        bwrap.args(["--unshare-pid", "--unshare-net", "--ro-bind", "/", "/"]);
        bwrap.args(["--dev", "/dev", "--proc", "/proc", "true"]);
        capture(&mut bwrap).is_ok()
    })
}

/// Creates the directory `path` in the sandbox. Left to itself, bubblewrap would create directories
/// that only the sandbox's superuser can enter.
fn create_dir(bwrap: &mut Command, path: &Path) {
    bwrap.args(["--perms", "755", "--dir"]).arg(path);
}

/// Mounts the contents of `host_dir` in `sandbox_dir`, read-only, and leaves room for the paths in
/// `reserved`.
///
/// A mount point cannot be created inside a read-only mount. So each directory on the way to a
/// reserved path is made anew in the sandbox's tmpfs, and its other entries are mounted one by one.
fn mount_contents(
    bwrap: &mut Command,
    host_dir: &Path,
    sandbox_dir: &Path,
    reserved: &[&Path],
) -> io::Result<()> {
    for entry in fs::read_dir(host_dir)? {
        let entry = entry?;
        let file_type = entry.file_type()?;
        let path = sandbox_dir.join(entry.file_name());
        if reserved.contains(&path.as_path()) {
            continue;
        }
        let leads_to_reserved = reserved.iter().any(|reserved| reserved.starts_with(&path));
        if leads_to_reserved {
            // A symbolic link is left out, since bubblewrap would follow it to create the mount
            // point.
            if file_type.is_dir() {
                create_dir(bwrap, &path);
                mount_contents(bwrap, &entry.path(), &path, reserved)?;
            }
        } else if file_type.is_symlink() {
            let target = fs::read_link(entry.path())?;
            bwrap.arg("--symlink").arg(target).arg(path);
        } else {
            bwrap.arg("--ro-bind").arg(entry.path()).arg(path);
        }
    }
    Ok(())
}

/// Whether the directory `root` lacks a file or directory at `mount_point` to mount something over.
fn needs_new_mount_point(root: &Path, mount_point: &Path) -> bool {
    // `/dev`, `/proc`, `/run` and `/tmp` are made anew in each sandbox and are writable, so
    // bubblewrap can create anything in them.
    if PRIVATE_DIRS.iter().any(|dir| mount_point.starts_with(dir)) {
        return false;
    }
    match fs::symlink_metadata(path_on_host(root, mount_point)) {
        Ok(metadata) => metadata.is_symlink(),
        Err(_) => true,
    }
}

/// Mounts the sandbox's `/`. It is read-only, unless the command is to change the root file system
/// for a new image.
fn mount_root(bwrap: &mut Command, sandbox: &Sandbox) -> io::Result<()> {
    let root = sandbox.root();
    if sandbox.image_edit.is_some() {
        bwrap.arg("--bind").arg(root).arg("/");
        return Ok(());
    }
    let mount_points = sandbox.mounts.iter().map(|mount| &mount.mount_point);
    let injected_paths = sandbox.injected_files.iter().map(|file| &file.path);
    let mut reserved: Vec<&Path> = mount_points
        .chain(injected_paths)
        .map(Path::new)
        .filter(|path| needs_new_mount_point(root, path))
        .collect();
    reserved.extend(PRIVATE_DIRS.map(Path::new));
    mount_contents(bwrap, root, Path::new("/"), &reserved)
}

/// Mounts the file systems of [`PRIVATE_DIRS`].
fn mount_private_dirs(bwrap: &mut Command) {
    bwrap.args(["--dev", "/dev"]);
    bwrap.args(["--proc", "/proc"]);
    bwrap.args(["--perms", "1777", "--tmpfs", "/tmp"]);
    bwrap.args(["--tmpfs", "/run"]);
}

/// Puts `file`, one of the host's network settings, into the sandbox. bubblewrap gets it in memory,
/// so that a password in it is never on a command line.
fn inject_file(bwrap: &mut Command, file: &InjectedFile) -> io::Result<()> {
    let memfd = File::from(memfd_create("settings", MemfdFlags::empty())?);
    memfd.write_all_at(&file.contents, 0)?;
    // bubblewrap inherits the file descriptor, and closes it.
    let fd = memfd.into_raw_fd().to_string();
    bwrap.args(["--perms", "644", "--ro-bind-data", &fd]);
    bwrap.arg(&file.path);
    Ok(())
}

fn add_mount(bwrap: &mut Command, mount: &Mount) {
    if let Some(parent) = Path::new(&mount.mount_point).parent() {
        create_dir(bwrap, parent);
    }
    if mount.is_writable {
        bwrap.arg("--bind");
    } else {
        bwrap.arg("--ro-bind");
    }
    bwrap.arg(&mount.host_path).arg(&mount.mount_point);
}

/// Makes the command the superuser in the sandbox, with no more capabilities than it needs.
fn set_privileges(bwrap: &mut Command, users: Users) {
    if !geteuid().is_root() {
        bwrap.args(["--unshare-user", "--uid", "0", "--gid", "0"]);
    } else if users == Users::Many {
        bwrap.args(["--cap-add", "ALL"]);
    } else {
        bwrap.args(["--cap-drop", "ALL"]);
        for capability in ROOT_CAPABILITIES {
            bwrap.args(["--cap-add", capability]);
        }
    }
}

/// Returns a command that enters `sandbox`, for the caller to add a program and its arguments to.
pub(super) fn command(sandbox: &Sandbox) -> Result<Command> {
    let mut bwrap = sandbox.tools.command(BUBBLEWRAP);
    bwrap.env_clear().envs(&sandbox.environment);
    bwrap.args(["--die-with-parent", "--unshare-pid"]);
    if !sandbox.has_network {
        bwrap.arg("--unshare-net");
    }
    set_privileges(&mut bwrap, sandbox.users);

    mount_root(&mut bwrap, sandbox)?;
    mount_private_dirs(&mut bwrap);
    for file in &sandbox.injected_files {
        inject_file(&mut bwrap, file)?;
    }
    for mount in &sandbox.mounts {
        add_mount(&mut bwrap, mount);
    }
    if sandbox.image_edit.is_none() {
        bwrap.args(["--remount-ro", "/"]);
    }

    bwrap.arg("--chdir").arg(&sandbox.current_dir).arg("--");
    // Under sudo, the command switches back to the user who runs Ferry.
    if let Some(user) = sandbox.unprivileged_user() {
        bwrap.args(["setpriv", "--clear-groups"]);
        bwrap.arg(format!("--reuid={}", user.uid));
        bwrap.arg(format!("--regid={}", user.gid));
        bwrap.arg("--");
    }
    Ok(bwrap)
}
