// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry sandbox`: the process that enters a sandbox, once it has the privilege to.

use super::{Images, Sandbox, bubblewrap, chroot, has_namespaces, on_host};
use anyhow::{Context, Result};
use ferry_protocol::FAILED;
use rustix::process::{Signal, set_parent_process_death_signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use std::{
    ffi::OsString,
    fs::{self, Permissions},
    os::unix::{
        fs::{PermissionsExt, lchown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};
use walkdir::WalkDir;

/// Runs `command`, and kills it if this process is told to end, which then can clear up.
fn run(command: &mut Command, must_end: &AtomicBool) -> Result<u8> {
    let mut child = command.spawn().context("cannot enter the sandbox")?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status.code().map_or(FAILED, |code| code as u8));
        } else if must_end.load(Ordering::Relaxed) {
            child.kill()?;
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// Writes the sandbox's files into `root`, and returns what they have replaced.
fn write_files(sandbox: &Sandbox, root: &Path) -> Result<Vec<(PathBuf, Option<Vec<u8>>)>> {
    let mut replaced = Vec::new();
    for (place, contents) in &sandbox.files {
        let path = on_host(root, place);
        let old = fs::read(&path).ok();
        // The old file may be a link to one in the cache.
        let _ = fs::remove_file(&path);
        fs::create_dir_all(path.parent().unwrap_or(root))?;
        fs::write(&path, contents)?;
        replaced.push((path, old));
    }
    Ok(replaced)
}

fn run_in_chroot(sandbox: &Sandbox, words: &[OsString], must_end: &AtomicBool) -> Result<u8> {
    // The name is that of an entry, so that cleaning the cache removes one that is left behind.
    let name = format!("chroot-{:012x}", fastrand::u64(..1 << 48));
    let mut builder = tempfile::Builder::new();
    builder
        .prefix(&name)
        .rand_bytes(0)
        .permissions(Permissions::from_mode(0o700));
    let private = builder.tempdir_in(&sandbox.cache)?;
    let jail = private.path().join("root");
    let mounts = chroot::Mounts::new(sandbox, &jail)?;
    chroot::furnish(&jail)?;
    write_files(sandbox, &jail)?;
    let status = run(chroot::command(sandbox, &jail).args(words), must_end)?;
    mounts.write_back().map(|()| status)
}

fn change_image(
    mut sandbox: Sandbox,
    images: &Images,
    words: &[OsString],
    must_end: &AtomicBool,
) -> Result<u8> {
    let root = sandbox.root().to_owned();
    sandbox
        .tools
        .unpack_image(images.old.as_ref(), &root, &["--preserve"])?;
    let replaced = write_files(&sandbox, &root)?;
    sandbox.files.clear();
    let status = if has_namespaces(&sandbox.tools) {
        run(bubblewrap::command(&sandbox)?.args(words), must_end)?
    } else {
        chroot::furnish(&root)?;
        let status = run(chroot::command(&sandbox, &root).args(words), must_end)?;
        chroot::unfurnish(&root)?;
        status
    };
    if status == 0 {
        // Guests read the image, so it keeps none of the host's settings.
        for (path, old) in replaced {
            match old {
                Some(contents) => fs::write(path, contents)?,
                None => fs::remove_file(path)?,
            }
        }
        sandbox.tools.make_image(&root, images.new.as_ref(), &[])?;
    }
    Ok(status)
}

/// Gives what root has written through sudo to the user who called that.
fn give_back(sandbox: &Sandbox) -> Result<()> {
    let Some((user, group)) = sandbox.caller.filter(|_| sandbox.has_many_users) else {
        return Ok(());
    };
    let mounts = sandbox
        .mounts
        .iter()
        .filter(|mount| mount.is_writable)
        .map(|mount| &mount.from);
    for path in mounts.chain(sandbox.images.iter().map(|images| &images.new)) {
        for entry in WalkDir::new(path).into_iter().flatten() {
            lchown(entry.path(), Some(user), Some(group))?;
        }
    }
    Ok(())
}

/// Runs the command `words` in the sandbox that `file` describes, and returns its status.
pub fn enter_sandbox(file: &Path, words: &[OsString]) -> Result<u8> {
    let sandbox: Sandbox = postcard::from_bytes(&fs::read(file)?)?;
    fs::remove_file(file)?;
    if !sandbox.has_many_users && has_namespaces(&sandbox.tools) {
        return Err(bubblewrap::command(&sandbox)?.args(words).exec()).context("cannot run bwrap");
    }

    let must_end = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, must_end.clone())?;
    }
    set_parent_process_death_signal(Some(Signal::TERM))?;
    let status = if let Some(images) = &sandbox.images {
        let status = change_image(sandbox.clone(), images, words, &must_end);
        // The caller could not remove the files of other owners.
        let _ = fs::remove_dir_all(sandbox.root());
        status
    } else if has_namespaces(&sandbox.tools) {
        run(bubblewrap::command(&sandbox)?.args(words), &must_end)
    } else {
        run_in_chroot(&sandbox, words, &must_end)
    };
    give_back(&sandbox)?;
    status
}
