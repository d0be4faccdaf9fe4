// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry sandbox`: the process that has the privilege to enter a sandbox. It runs the command
//! there, and cleans up what the unprivileged `ferry` could not.
//!
//! A *sandbox* runs a command on the host with another directory as its `/`.

use super::{
    ImageEdit, Sandbox, Users,
    bubblewrap::{self, has_namespaces},
    chroot::{self, LinkedMounts},
    path_on_host,
};
use crate::{cache_entry::key, host_tools::Owners};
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

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The command to run in the sandbox, as a child of this process.
struct Job<'a> {
    argv: &'a [OsString],
    /// Set when this process gets a signal to end, or when its parent dies.
    is_interrupted: Arc<AtomicBool>,
}

impl<'a> Job<'a> {
    /// Catches the signals that would end this process before it has cleaned up.
    fn new(argv: &'a [OsString]) -> Result<Self> {
        let is_interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, is_interrupted.clone())?;
        }
        set_parent_process_death_signal(Some(Signal::TERM))?;
        Ok(Self {
            argv,
            is_interrupted,
        })
    }

    /// Runs the job through `wrapper`, which is bubblewrap or chroot, and returns its exit status,
    /// or `FAILED` if a signal has ended it. The job is killed if this process is interrupted.
    fn run(&self, mut wrapper: Command) -> Result<u8> {
        wrapper.args(self.argv);
        let mut child = wrapper.spawn().context("cannot enter the sandbox")?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status.code().map_or(FAILED, |code| code as u8));
            }
            if self.is_interrupted.load(Ordering::Relaxed) {
                child.kill()?;
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
}

/// A file of the sandbox's root file system that an *injected file* has replaced. Injected files
/// are the host's network settings, such as `/etc/resolv.conf`.
struct ReplacedFile {
    host_path: PathBuf,
    /// `None` if the root file system had no such file.
    old_contents: Option<Vec<u8>>,
}

impl ReplacedFile {
    fn restore(self) -> Result<()> {
        match self.old_contents {
            Some(contents) => fs::write(self.host_path, contents)?,
            None => fs::remove_file(self.host_path)?,
        }
        Ok(())
    }
}

/// Writes the injected files of `sandbox` into the directory `root`.
fn write_injected_files(sandbox: &Sandbox, root: &Path) -> Result<Vec<ReplacedFile>> {
    let mut replaced = Vec::new();
    for file in &sandbox.injected_files {
        let host_path = path_on_host(root, &file.path);
        let old_contents = fs::read(&host_path).ok();
        // The old file may be a hard link to a file in the cache, which must not change. So the old
        // file is removed, and not overwritten.
        let _ = fs::remove_file(&host_path);
        fs::create_dir_all(host_path.parent().unwrap_or(root))?;
        fs::write(&host_path, &file.contents)?;
        replaced.push(ReplacedFile {
            host_path,
            old_contents,
        });
    }
    Ok(replaced)
}

/// Runs `job` in a temporary chroot that imitates the mounts of `sandbox`, and returns the job's
/// exit status.
fn run_in_chroot(sandbox: &Sandbox, job: &Job<'_>) -> Result<u8> {
    // The directory is named like a cache entry, so that `ferry cache clean` removes a leftover
    // one.
    let name = format!("chroot-{}", key([fastrand::u64(..).to_ne_bytes()]));
    // The name is random already, so `tempfile` must append nothing to it.
    let private_dir = tempfile::Builder::new()
        .prefix(&name)
        .rand_bytes(0)
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(&sandbox.cache)?;
    let jail = private_dir.path().join("root");

    let mounts = LinkedMounts::create(sandbox, &jail)?;
    chroot::create_system_files(&jail)?;
    write_injected_files(sandbox, &jail)?;
    let status = job.run(chroot::command(sandbox, &jail))?;
    mounts.write_back()?;
    Ok(status)
}

/// Unpacks the input image as the root file system of `sandbox`, and runs `job` there. If the job
/// succeeds, the changed files are packed into the output image. Returns the job's exit status.
fn edit_image(mut sandbox: Sandbox, edit: &ImageEdit, job: &Job<'_>) -> Result<u8> {
    let root = sandbox.root().to_owned();
    let tools = sandbox.tools.clone();
    tools.unpack_image(Path::new(&edit.input), &root, Owners::Preserve)?;
    // The injected files are written and not mounted, so that packages can replace them.
    let replaced_files = write_injected_files(&sandbox, &root)?;
    sandbox.injected_files.clear();

    let status = if has_namespaces(&tools) {
        job.run(bubblewrap::command(&sandbox)?)?
    } else {
        chroot::create_system_files(&root)?;
        let status = job.run(chroot::command(&sandbox, &root))?;
        chroot::remove_system_files(&root)?;
        status
    };

    if status == 0 {
        // Guests can read the image, so it must keep none of the host's settings.
        for file in replaced_files {
            file.restore()?;
        }
        tools.make_image(&root, Path::new(&edit.output), Owners::Preserve)?;
    }
    Ok(status)
}

/// Gives the files that the command has written as the superuser to the user who called sudo.
fn chown_output_to_caller(sandbox: &Sandbox) -> Result<()> {
    // With `Users::One`, where one user owns all files, the command has run as the caller, who
    // therefore owns the files already.
    let (Some(caller), Users::Many) = (sandbox.sudo_caller, sandbox.users) else {
        return Ok(());
    };
    let writable_mounts = sandbox.mounts.iter().filter(|mount| mount.is_writable);
    let mut outputs: Vec<&OsString> = writable_mounts.map(|mount| &mount.host_path).collect();
    if let Some(edit) = &sandbox.image_edit {
        outputs.push(&edit.output);
    }
    for output in outputs {
        for entry in WalkDir::new(output).into_iter().flatten() {
            lchown(entry.path(), Some(caller.uid), Some(caller.gid))?;
        }
    }
    Ok(())
}

/// Runs `argv` in the sandbox that `description_file` describes, and returns its exit status.
pub fn enter_sandbox(description_file: &Path, argv: &[OsString]) -> Result<u8> {
    let sandbox: Sandbox = postcard::from_bytes(&fs::read(description_file)?)?;
    fs::remove_file(description_file)?;

    // In the usual case there is nothing to clean up, and this process can become bubblewrap.
    if sandbox.users == Users::One && has_namespaces(&sandbox.tools) {
        let error = bubblewrap::command(&sandbox)?.args(argv).exec();
        return Err(error).context("cannot run bwrap");
    }

    let job = Job::new(argv)?;
    let result = if let Some(edit) = &sandbox.image_edit {
        let result = edit_image(sandbox.clone(), edit, &job);
        // The unpacked files are removed here, because some belong to other users, and the
        // unprivileged caller could not remove those.
        let _ = fs::remove_dir_all(sandbox.root());
        result
    } else if has_namespaces(&sandbox.tools) {
        job.run(bubblewrap::command(&sandbox)?)
    } else {
        run_in_chroot(&sandbox, &job)
    };
    chown_output_to_caller(&sandbox)?;
    result
}
