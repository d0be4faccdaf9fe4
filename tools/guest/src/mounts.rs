// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A guest's file systems.

use anyhow::{Context, Result};
use ferry_protocol::wire::{
    INITRAMFS_PROGRAM, INITRAMFS_PROVIDER, MODULES_VARIABLE, ROOT_TAG, ROOT_VARIABLE, Share,
    share_tag,
};
use rustix::mount::{MountFlags, mount, mount_bind, mount_move};
use std::{
    env,
    ffi::{CStr, CString},
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::symlink},
    path::Path,
};

fn mount_new(source: &str, target: &Path, kind: &str, options: &CStr) -> Result<()> {
    fs::create_dir_all(target)
        .and_then(|()| Ok(mount(source, target, kind, MountFlags::empty(), options)?))
        .with_context(|| format!("cannot mount {}", target.display()))
}

/// Mounts the image on `disk`, or else the directory that the host serves as the root. Returns where.
fn mount_lower(disk: Option<&str>) -> Result<String> {
    let target = format!("/lower/{}", disk.unwrap_or(ROOT_TAG));
    fs::create_dir_all(&target)?;
    let mounted = match disk {
        Some(disk) => mount(
            format!("/dev/{disk}"),
            &target,
            "erofs",
            MountFlags::RDONLY,
            c"",
        ),
        None => mount(ROOT_TAG, &target, "virtiofs", MountFlags::RDONLY, c""),
    };
    mounted.with_context(|| format!("cannot mount {target}"))?;
    Ok(target)
}

/// Puts a writable layer in memory over the directories `lower`, at `/merged/NAME`.
fn mount_overlay(name: &str, lower: &[String]) -> Result<()> {
    let upper = format!("/upper/{name}");
    let work = format!("{upper}.work");
    fs::create_dir(&upper)?;
    fs::create_dir(&work)?;
    // With metacopy a change of owner copies no data.
    let layers = format!(
        "lowerdir={},upperdir={upper},workdir={work},xino=off,metacopy=on",
        lower.join(":")
    );
    mount_new(
        "overlay",
        &Path::new("/merged").join(name),
        "overlay",
        &CString::new(layers)?,
    )
}

/// Makes the guest's files the root in place of the initramfs, and mounts what programs expect.
pub(super) fn make_root() -> Result<()> {
    mount_new("devtmpfs", Path::new("/dev"), "devtmpfs", c"")?;
    mount_new("tmpfs", Path::new("/upper"), "tmpfs", c"mode=755")?;
    mount_overlay(
        "root",
        &[mount_lower(env::var(ROOT_VARIABLE).ok().as_deref())?],
    )?;
    let disks = env::var(MODULES_VARIABLE)?;
    let modules: Result<Vec<String>> = disks.split(',').map(|it| mount_lower(Some(it))).collect();
    mount_overlay("modules", &modules?)?;

    let initramfs = File::open("/")?;
    env::set_current_dir("/merged/root")?;
    mount_move(".", "/")?;
    std::os::unix::fs::chroot(".")?;

    for (target, kind, options) in [
        ("/proc", "proc", c""),
        ("/sys", "sysfs", c""),
        ("/dev", "devtmpfs", c""),
        ("/dev/pts", "devpts", c""),
        ("/dev/shm", "tmpfs", c""),
        ("/run", "tmpfs", c"mode=755"),
        ("/run/lock", "tmpfs", c""),
        ("/tmp", "tmpfs", c""),
    ] {
        mount_new(kind, Path::new(target), kind, options)?;
    }
    for (name, target) in [
        ("fd", ""),
        ("stdin", "/0"),
        ("stdout", "/1"),
        ("stderr", "/2"),
    ] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    for (from, to) in [
        ("/merged/modules", "/lib/modules"),
        (INITRAMFS_PROVIDER, "/opt/ferry"),
        (INITRAMFS_PROGRAM, "/usr/local/bin/ferry"),
    ] {
        let from = format!("/proc/self/fd/{}{from}", initramfs.as_raw_fd());
        bind(from.as_ref(), to.as_ref()).with_context(|| format!("cannot mount {to}"))?;
    }
    Ok(())
}

/// Shows the file or directory `from` at `to`, whatever the root has there.
fn bind(from: &Path, to: &Path) -> std::io::Result<()> {
    if from.is_dir() {
        fs::create_dir_all(to)?;
    } else {
        fs::create_dir_all(to.parent().unwrap_or(to))?;
        let _ = fs::remove_file(to);
        File::create(to)?;
    }
    Ok(mount_bind(from, to)?)
}

/// Mounts those of the other file systems that the kernel has.
pub(super) fn add_optional() -> Result<()> {
    let known = fs::read_to_string("/proc/filesystems")?;
    [
        ("/sys/kernel/debug", "debugfs"),
        ("/sys/kernel/config", "configfs"),
        ("/sys/fs/cgroup", "cgroup2"),
        ("/dev/hugepages", "hugetlbfs"),
        ("/dev/mqueue", "mqueue"),
    ]
    .into_iter()
    .filter(|(_, kind)| known.split_whitespace().any(|word| word == *kind))
    .try_for_each(|(target, kind)| mount_new(kind, Path::new(target), kind, c""))
}

/// Mounts the shared directories at the paths that they have on the host.
pub(super) fn share(shares: &[Share]) -> Result<()> {
    let mut shares = Vec::from_iter(shares.iter().enumerate());
    // One that lies in another goes on top of it.
    shares.sort_by_key(|(_, share)| &share.path);
    shares
        .into_iter()
        .try_for_each(|(index, Share { path, read_only })| {
            let flags = if *read_only {
                MountFlags::RDONLY
            } else {
                MountFlags::empty()
            };
            fs::create_dir_all(path)
                .and_then(|()| Ok(mount(share_tag(index), path, "virtiofs", flags, c"")?))
                .with_context(|| format!("cannot mount {}", path.display()))
        })
}
