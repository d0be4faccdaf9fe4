// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Mounts a guest's file systems.
//!
//! The root file system and `/lib/modules` are overlays. Their lower layers come read-only from the
//! host, as erofs disks or over virtiofs, and their upper layers are in the guest's memory. Init
//! assembles them in the initramfs, under `/lower`, `/upper` and `/merged`.

use crate::{commands, files, provider};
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
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{chroot, symlink},
    },
    path::Path,
};

/// Creates the directory `target`, and mounts a file system on it.
fn create_and_mount(
    source: &str,
    target: &Path,
    fs_type: &str,
    flags: MountFlags,
    options: &CStr,
) -> Result<()> {
    let context = || format!("cannot mount {}", target.display());
    fs::create_dir_all(target).with_context(context)?;
    mount(source, target, fs_type, flags, options).with_context(context)
}

/// Mounts a file system that has no backing device, such as proc or tmpfs.
fn mount_virtual(fs_type: &str, target: &str, options: &CStr) -> Result<()> {
    let target = Path::new(target);
    create_and_mount(fs_type, target, fs_type, MountFlags::empty(), options)
}

/// Mounts `source` at `/lower/NAME`, as the lower layer of an overlay, and returns that path.
fn mount_lower(name: &str, source: &str, fs_type: &str) -> Result<String> {
    let target = format!("/lower/{name}");
    create_and_mount(source, target.as_ref(), fs_type, MountFlags::RDONLY, c"")?;
    Ok(target)
}

/// Mounts the image on a disk such as `vda` as a lower layer, and returns its mount point.
fn mount_lower_disk(disk: &str) -> Result<String> {
    mount_lower(disk, &format!("/dev/{disk}"), "erofs")
}

/// Puts a writable layer over `lower_dirs`, and returns the overlay's mount point.
fn mount_overlay(name: &str, lower_dirs: &[String]) -> Result<String> {
    let lower = lower_dirs.join(":");
    let upper = format!("/upper/{name}");
    let work = format!("{upper}.work");
    fs::create_dir(&upper)?;
    fs::create_dir(&work)?;
    // With metacopy, `chown` does not copy a file's data into memory.
    let options = format!("lowerdir={lower},upperdir={upper},workdir={work},xino=off,metacopy=on");
    let target = format!("/merged/{name}");
    mount_virtual("overlay", &target, &CString::new(options)?)?;
    Ok(target)
}

/// Mounts the file systems, and makes the links in `/dev`, that every program expects.
fn mount_standard() -> Result<()> {
    mount_virtual("proc", "/proc", c"")?;
    mount_virtual("sysfs", "/sys", c"")?;
    mount_virtual("devtmpfs", "/dev", c"")?;
    mount_virtual("devpts", "/dev/pts", c"")?;
    mount_virtual("tmpfs", "/dev/shm", c"")?;
    mount_virtual("tmpfs", "/run", c"mode=755")?;
    mount_virtual("tmpfs", "/run/lock", c"")?;
    mount_virtual("tmpfs", "/tmp", c"")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    symlink("/proc/self/fd/0", "/dev/stdin")?;
    symlink("/proc/self/fd/1", "/dev/stdout")?;
    symlink("/proc/self/fd/2", "/dev/stderr")?;
    Ok(())
}

/// Bind-mounts a file or a directory, and first creates a mount point of the same type.
fn bind(source: &Path, target: &Path) -> io::Result<()> {
    if source.is_dir() {
        fs::create_dir_all(target)?;
    } else {
        files::create_parent_dirs(target)?;
        let _ = fs::remove_file(target);
        File::create(target)?;
    }
    mount_bind(source, target)?;
    Ok(())
}

/// Replaces the initramfs with the guest's real root file system, and mounts what programs expect
/// there.
pub(crate) fn switch_root() -> Result<()> {
    mount_virtual("devtmpfs", "/dev", c"")?;
    mount_virtual("tmpfs", "/upper", c"mode=755")?;

    // The launcher sets these variables, in `tools/ferry/src/run/disks.rs`. It names a disk for the
    // root file system only if that is an image, and not a directory of the host.
    let root_layer = match env::var(ROOT_VARIABLE) {
        Ok(disk) => mount_lower_disk(&disk)?,
        Err(_) => mount_lower(ROOT_TAG, ROOT_TAG, "virtiofs")?,
    };
    let root = mount_overlay("root", &[root_layer])?;

    let mut module_layers = Vec::new();
    for disk in env::var(MODULES_VARIABLE)?.split(',') {
        module_layers.push(mount_lower_disk(disk)?);
    }
    let modules = mount_overlay("modules", &module_layers)?;

    // After the switch, only this descriptor leads to the initramfs, so the bind mounts below take
    // their sources through it.
    let initramfs = File::open("/")?;
    env::set_current_dir(root)?;
    mount_move(".", "/")?;
    chroot(".")?;
    mount_standard()?;

    for (initramfs_path, target) in [
        (modules.as_str(), "/lib/modules"),
        (INITRAMFS_PROVIDER, provider::MOUNT_POINT),
        (INITRAMFS_PROGRAM, commands::FERRY_BINARY),
    ] {
        let source = format!("/proc/self/fd/{}{initramfs_path}", initramfs.as_raw_fd());
        bind(source.as_ref(), target.as_ref()).with_context(|| format!("cannot mount {target}"))?;
    }
    Ok(())
}

/// Mounts debugfs and the other file systems that a kernel may lack, as far as this one has them.
pub(crate) fn mount_optional() -> Result<()> {
    let supported = fs::read_to_string("/proc/filesystems")?;
    for (fs_type, target) in [
        ("debugfs", "/sys/kernel/debug"),
        ("configfs", "/sys/kernel/config"),
        ("cgroup2", "/sys/fs/cgroup"),
        ("hugetlbfs", "/dev/hugepages"),
        ("mqueue", "/dev/mqueue"),
    ] {
        if supported.split_whitespace().any(|word| word == fs_type) {
            mount_virtual(fs_type, target, c"")?;
        }
    }
    Ok(())
}

/// Mounts the directories of `--share` at the paths that they have on the host.
pub(crate) fn mount_shares(shares: &[Share]) -> Result<()> {
    // A share that lies inside another must be mounted after the outer one. A share's virtiofs tag
    // comes from its index before sorting.
    let mut sorted: Vec<(usize, &Share)> = shares.iter().enumerate().collect();
    sorted.sort_by_key(|(_, share)| &share.path);
    for (index, share) in sorted {
        let flags = if share.read_only {
            MountFlags::RDONLY
        } else {
            MountFlags::empty()
        };
        create_and_mount(&share_tag(index), &share.path, "virtiofs", flags, c"")?;
    }
    Ok(())
}
