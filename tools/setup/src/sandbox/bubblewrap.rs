// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A sandbox that is made of namespaces.

use super::{Sandbox, on_host};
use crate::host_tools::{BUBBLEWRAP, HostTools, output};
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

/// What the sandbox has of its own, whatever the root has there.
const OWN_MOUNTS: &str = "--dev /dev --proc /proc --perms 1777 --tmpfs /tmp --tmpfs /run";
const OWN_PLACES: [&str; 4] = ["/dev", "/proc", "/tmp", "/run"];
/// With these, root can work in another user's directory, and can change no mount.
const ROOT_CAPABILITIES: &str = "--cap-drop ALL --cap-add CAP_DAC_OVERRIDE --cap-add CAP_FOWNER \
    --cap-add CAP_CHOWN --cap-add CAP_SETUID --cap-add CAP_SETGID";

/// Whether bubblewrap can make all the namespaces that a sandbox has.
pub(crate) fn has_namespaces(tools: &HostTools) -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    let trial = "--unshare-pid --unshare-net --ro-bind / / --dev /dev --proc /proc true";
    *ANSWER.get_or_init(|| output(tools.command(BUBBLEWRAP).args(trial.split(' '))).is_ok())
}

/// Shows what `from` holds at `to`, piece by piece along `places`, so that those can be made.
fn mount_around(bwrap: &mut Command, from: &Path, to: &Path, places: &[&Path]) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let kind = entry.file_type()?;
        let to = to.join(entry.file_name());
        if places.contains(&to.as_path()) {
            continue;
        } else if places.iter().any(|place| place.starts_with(&to)) {
            // A link is left out, since bubblewrap would follow it to make the place.
            if kind.is_dir() {
                bwrap.args(["--perms", "755", "--dir"]).arg(&to);
                mount_around(bwrap, &entry.path(), &to, places)?;
            }
        } else if kind.is_symlink() {
            bwrap
                .arg("--symlink")
                .arg(fs::read_link(entry.path())?)
                .arg(to);
        } else {
            bwrap.arg("--ro-bind").arg(entry.path()).arg(to);
        }
    }
    Ok(())
}

fn mount_root(bwrap: &mut Command, sandbox: &Sandbox) -> io::Result<()> {
    let root = sandbox.root();
    if sandbox.images.is_some() {
        bwrap.arg("--bind").arg(root).arg("/");
        return Ok(());
    }
    let mounts = sandbox.mounts.iter().map(|mount| &mount.to);
    let files = sandbox.files.iter().map(|(place, _)| place);
    let mut places = Vec::from_iter(mounts.chain(files).map(Path::new));
    places.retain(|place| !OWN_PLACES.iter().any(|own| place.starts_with(own)));
    places.retain(|place| {
        !fs::symlink_metadata(on_host(root, place)).is_ok_and(|it| !it.is_symlink())
    });
    places.extend(OWN_PLACES.map(Path::new));
    mount_around(bwrap, root, Path::new("/"), &places)
}

pub(super) fn command(sandbox: &Sandbox) -> Result<Command> {
    let mut bwrap = sandbox.tools.command(BUBBLEWRAP);
    bwrap.env_clear().envs(&sandbox.environment);
    bwrap.args(["--die-with-parent", "--unshare-pid"]);
    if !sandbox.has_network {
        bwrap.arg("--unshare-net");
    }
    if !geteuid().is_root() {
        bwrap.args(["--unshare-user", "--uid", "0", "--gid", "0"]);
    } else if sandbox.has_many_users {
        bwrap.args(["--cap-add", "ALL"]);
    } else {
        bwrap.args(ROOT_CAPABILITIES.split_whitespace());
    }

    mount_root(&mut bwrap, sandbox)?;
    bwrap.args(OWN_MOUNTS.split(' '));
    for (place, contents) in &sandbox.files {
        // bubblewrap inherits the descriptor, and closes it.
        let file = File::from(memfd_create("settings", MemfdFlags::empty())?);
        file.write_all_at(contents, 0)?;
        let descriptor = file.into_raw_fd().to_string();
        bwrap
            .args(["--perms", "644", "--ro-bind-data", &descriptor])
            .arg(place);
    }
    for mount in &sandbox.mounts {
        // By itself bubblewrap would make directories that only the sandbox's root can enter.
        if let Some(parent) = Path::new(&mount.to).parent() {
            bwrap.args(["--perms", "755", "--dir"]).arg(parent);
        }
        let kind = if mount.is_writable {
            "--bind"
        } else {
            "--ro-bind"
        };
        bwrap.arg(kind).arg(&mount.from).arg(&mount.to);
    }
    if sandbox.images.is_none() {
        bwrap.args(["--remount-ro", "/"]);
    }
    bwrap.arg("--chdir").arg(&sandbox.directory).arg("--");
    if let Some((user, group)) = sandbox.user() {
        bwrap.args(["setpriv", "--clear-groups", &format!("--reuid={user}")]);
        bwrap.args([&format!("--regid={group}"), "--"]);
    }
    Ok(bwrap)
}
