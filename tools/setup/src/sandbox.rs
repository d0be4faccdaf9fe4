// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs a command with another directory as its root file system: a step of a build, `ferry exec`
//! or gdb. QEMU and the guests run outside any such sandbox.
//!
//! A [`Sandbox`] describes that directory, the mounts and the environment. [`Sandbox::command`]
//! writes that description to a file, and starts this program again as `ferry sandbox FILE`, with
//! the privilege that the module `privilege` finds. That process, in the module `process`, enters
//! the sandbox with bubblewrap, or with a plain chroot in a container that allows no namespaces.

mod bubblewrap;
mod chroot;
mod linked_tree;
mod privilege;
mod process;

pub(crate) use bubblewrap::has_namespaces;
pub(crate) use privilege::Privilege;
pub use process::enter_sandbox;

use crate::{host_tools::HostTools, subprocess::capture};
use anyhow::{Context, Result};
use rustix::process::{getegid, geteuid};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    fs,
    path::{Path, PathBuf},
    process::Command,
};
use tempfile::NamedTempFile;
use walkdir::WalkDir;

const DEFAULT_ENVIRONMENT: [(&str, &str); 3] = [
    ("PATH", "/usr/sbin:/usr/bin"),
    ("HOME", "/tmp"),
    ("LANG", "C.UTF-8"),
];
const PROXY_VARIABLES: [&str; 6] = [
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
];
/// The directories that are made anew in each sandbox, whatever the root file system has in them.
const PRIVATE_DIRS: [&str; 4] = ["/dev", "/proc", "/run", "/tmp"];

// The paths in the types below are `OsString`s, because serde refuses a `PathBuf` that is not
// UTF-8.

/// A file or directory of the host's that appears in the sandbox.
#[derive(Clone, Serialize, Deserialize)]
struct Mount {
    host_path: OsString,
    mount_point: OsString,
    is_writable: bool,
}

/// A file that the sandbox has in place of the root file system's own, such as the host's
/// `/etc/resolv.conf`.
#[derive(Clone, Serialize, Deserialize)]
struct InjectedFile {
    /// The file's path in the sandbox.
    path: OsString,
    contents: Vec<u8>,
}

/// The erofs images of a sandbox whose command changes the root file system itself.
#[derive(Clone, Serialize, Deserialize)]
struct ImageEdit {
    /// The image from which the root file system is unpacked before the command runs.
    input: OsString,
    /// The image into which the root file system is packed if the command succeeds.
    output: OsString,
}

/// A user id and a group id.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Ids {
    uid: u32,
    gid: u32,
}

/// How many users can own files in a sandbox.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Users {
    One,
    /// The command gives files to other users, as installing packages does. That takes more
    /// privilege.
    Many,
}

/// The description of a sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Sandbox {
    tools: HostTools,
    /// Ferry's cache directory, in which a chroot's directory is put together.
    cache: OsString,
    /// The host's directory that becomes `/`.
    root: OsString,
    /// Set if the command is to change the root file system itself.
    image_edit: Option<ImageEdit>,
    mounts: Vec<Mount>,
    injected_files: Vec<InjectedFile>,
    environment: BTreeMap<OsString, OsString>,
    /// The command's working directory, as a path in the sandbox.
    current_dir: OsString,
    has_network: bool,
    users: Users,
    /// The user who runs Ferry, if the sandbox is entered through sudo.
    sudo_caller: Option<Ids>,
}

impl Sandbox {
    /// Describes a sandbox with the files of `root` read-only, an empty `/tmp` and `/run`, and no
    /// network. A chroot cannot enforce this: there the files are writable, and the command has the
    /// host's network.
    pub(crate) fn new(tools: HostTools, cache: &Path, root: &Path) -> Self {
        let environment = DEFAULT_ENVIRONMENT.map(|(name, value)| (name.into(), value.into()));
        let sandbox = Self {
            tools,
            cache: cache.into(),
            root: root.into(),
            image_edit: None,
            mounts: Vec::new(),
            injected_files: Vec::new(),
            environment: environment.into(),
            current_dir: "/".into(),
            has_network: false,
            users: Users::One,
            sudo_caller: None,
        };
        sandbox.inherit_env(&["TERM"])
    }

    /// Mounts `host_path` at `mount_point`, read-only.
    pub(crate) fn read_only(
        mut self,
        host_path: impl AsRef<Path>,
        mount_point: impl AsRef<Path>,
    ) -> Self {
        self.mounts.push(Mount {
            host_path: absolute(host_path.as_ref()),
            mount_point: mount_point.as_ref().into(),
            is_writable: false,
        });
        self
    }

    /// Mounts `host_path` at `mount_point`, and lets the command change it.
    pub(crate) fn writable(
        mut self,
        host_path: impl AsRef<Path>,
        mount_point: impl AsRef<Path>,
    ) -> Self {
        self.mounts.push(Mount {
            host_path: absolute(host_path.as_ref()),
            mount_point: mount_point.as_ref().into(),
            is_writable: true,
        });
        self
    }

    /// Sets an environment variable of the command.
    pub(crate) fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.environment
            .insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    /// Passes on each of the environment variables `names` that this process has.
    fn inherit_env(mut self, names: &[&str]) -> Self {
        for name in names {
            if let Some(value) = env::var_os(name) {
                self = self.env(name, value);
            }
        }
        self
    }

    /// Sets the command's working directory, as a path in the sandbox.
    pub(crate) fn current_dir(mut self, dir: impl AsRef<Path>) -> Self {
        self.current_dir = dir.as_ref().into();
        self
    }

    /// Lets the command give files to other users. See [`Users::Many`].
    pub(crate) fn with_many_users(mut self) -> Self {
        self.users = Users::Many;
        self
    }

    /// Makes the root file system a writable copy of the erofs image `input`. If the command
    /// succeeds, the changed copy becomes the image `output`. The copy's directory is removed in
    /// any case.
    pub(crate) fn editing_image(mut self, input: &Path, output: &Path) -> Self {
        self.image_edit = Some(ImageEdit {
            input: input.into(),
            output: output.into(),
        });
        self.with_many_users()
    }

    /// Gives the sandbox the host's network, with the host's settings for DNS, proxies,
    /// certificates, apt and cargo. `scripts/host-settings` in the directory `sources` collects
    /// those settings.
    pub(crate) fn with_network(mut self, sources: &Path) -> Result<Self> {
        let settings_dir = tempfile::tempdir()?;
        let mut script = Command::new(sources.join("scripts/host-settings"));
        script.arg(settings_dir.path());
        capture(&mut script).context("cannot read the host's network settings")?;

        for entry in WalkDir::new(settings_dir.path()) {
            let entry = entry?;
            if entry.file_type().is_file() {
                let relative_path = entry.path().strip_prefix(settings_dir.path())?;
                self.injected_files.push(InjectedFile {
                    path: Path::new("/").join(relative_path).into(),
                    contents: fs::read(entry.path())?,
                });
            }
        }
        self.has_network = true;
        Ok(self.inherit_env(&PROXY_VARIABLES))
    }

    /// Returns a command that runs `program` in the sandbox, for the caller to add arguments to.
    /// The command can be run only once. Fails if the host does not give the privilege for a
    /// sandbox.
    pub(crate) fn command(&self, program: &str) -> Result<Command> {
        let privilege = Privilege::acquire(&self.tools, self.users)?;
        let mut sandbox = self.clone();
        if privilege == Privilege::Sudo {
            sandbox.sudo_caller = Some(Ids {
                uid: geteuid().as_raw(),
                gid: getegid().as_raw(),
            });
        }

        // The network settings may hold passwords, so the description goes into a private file and
        // not onto a command line. `ferry sandbox` removes the file once it has read it.
        let (file, path) = NamedTempFile::with_prefix("ferry-sandbox-")?.keep()?;
        postcard::to_io(&sandbox, file)?;

        let mut command = privilege.command(&self.tools, &env::current_exe()?);
        command.arg("sandbox").arg(std::path::absolute(path)?);
        command.args(["--", program]);
        Ok(command)
    }

    fn root(&self) -> &Path {
        Path::new(&self.root)
    }

    /// Returns the user to whom the command must switch from the superuser. Under sudo that is the
    /// caller, unless the command needs to be the superuser to give files to other users.
    fn unprivileged_user(&self) -> Option<Ids> {
        match self.users {
            Users::One => self.sudo_caller,
            Users::Many => None,
        }
    }
}

/// Makes `path` absolute, because the programs that enter a sandbox have another working directory.
fn absolute(path: &Path) -> OsString {
    std::path::absolute(path).unwrap_or(path.into()).into()
}

/// Returns the host's path of the file that is at `path` when the directory `root` is `/`.
fn path_on_host(root: &Path, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    root.join(path.strip_prefix("/").unwrap_or(path))
}
