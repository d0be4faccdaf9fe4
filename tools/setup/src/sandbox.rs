// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs a command of setup among another root's files. No run of guests needs this.
//!
//! The command is `ferry sandbox`, which is given the privilege that it needs. It then uses
//! bubblewrap, or a plain chroot in a container that allows no namespaces.

mod bubblewrap;
mod chroot;
mod mirror;
mod privilege;
mod process;

pub(crate) use bubblewrap::has_namespaces;
pub(crate) use privilege::Privilege;
pub use process::enter_sandbox;

use crate::host_tools::{HostTools, output};
use anyhow::{Context, Result};
use rustix::process::{getegid, geteuid};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    fs,
    path::Path,
    process::Command,
};
use walkdir::WalkDir;

const ENVIRONMENT: [(&str, &str); 3] = [
    ("PATH", "/usr/sbin:/usr/bin"),
    ("HOME", "/tmp"),
    ("LANG", "C.UTF-8"),
];
const PROXIES: [&str; 6] = [
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
];

/// The paths in here are `OsString`, since serde refuses a `PathBuf` that is not UTF-8.
#[derive(Clone, Serialize, Deserialize)]
struct Mount {
    from: OsString,
    to: OsString,
    is_writable: bool,
}

/// Has the root be a copy of an image that the command can change, and that becomes a new image.
#[derive(Clone, Serialize, Deserialize)]
struct Images {
    old: OsString,
    new: OsString,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Sandbox {
    tools: HostTools,
    /// Where a chroot is put together.
    cache: OsString,
    root: OsString,
    images: Option<Images>,
    mounts: Vec<Mount>,
    /// Files that take the place of the root's, each with its contents.
    files: Vec<(OsString, Vec<u8>)>,
    environment: BTreeMap<OsString, OsString>,
    directory: OsString,
    has_network: bool,
    /// The command gives files to other users, as installing packages does.
    has_many_users: bool,
    /// The caller's user and group, if the sandbox is entered through sudo.
    caller: Option<(u32, u32)>,
}

impl Sandbox {
    /// It has the files of `root` to read, an empty `/tmp` and `/run`, and no network.
    pub(crate) fn new(tools: HostTools, cache: &Path, root: &Path) -> Self {
        let mut environment =
            BTreeMap::from(ENVIRONMENT.map(|(name, it)| (name.into(), it.into())));
        environment.extend(env::var_os("TERM").map(|term| ("TERM".into(), term)));
        Self {
            tools,
            cache: cache.into(),
            root: root.into(),
            images: None,
            mounts: Vec::new(),
            files: Vec::new(),
            environment,
            directory: "/".into(),
            has_network: false,
            has_many_users: false,
            caller: None,
        }
    }

    fn mount(mut self, from: &Path, to: &Path, is_writable: bool) -> Self {
        let from = std::path::absolute(from).unwrap_or(from.into());
        self.mounts.push(Mount {
            from: from.into(),
            to: to.into(),
            is_writable,
        });
        self
    }

    pub(crate) fn read_only(self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Self {
        self.mount(from.as_ref(), to.as_ref(), false)
    }

    pub(crate) fn writable(self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Self {
        self.mount(from.as_ref(), to.as_ref(), true)
    }

    pub(crate) fn variable(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.environment
            .insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    /// Passes on those of these variables that this process has.
    pub(crate) fn inherit(mut self, names: &[&str]) -> Self {
        for name in names {
            self.environment
                .extend(env::var_os(name).map(|value| (name.into(), value)));
        }
        self
    }

    pub(crate) fn directory(mut self, directory: impl AsRef<Path>) -> Self {
        self.directory = directory.as_ref().into();
        self
    }

    pub(crate) fn many_users(mut self) -> Self {
        self.has_many_users = true;
        self
    }

    /// Has the root be unpacked from `old`, and packed into `new` if the command succeeds.
    pub(crate) fn changing_image(mut self, old: &Path, new: &Path) -> Self {
        self.images = Some(Images {
            old: old.into(),
            new: new.into(),
        });
        self.many_users()
    }

    /// Gives it the host's network, with the settings that `scripts/host-settings` finds.
    pub(crate) fn online(mut self, sources: &Path) -> Result<Self> {
        let dir = tempfile::tempdir()?;
        let mut script = Command::new(sources.join("scripts/host-settings"));
        output(script.arg(dir.path())).context("cannot read the host's network settings")?;
        for entry in WalkDir::new(dir.path()) {
            let entry = entry?;
            if entry.file_type().is_file() {
                let place = Path::new("/").join(entry.path().strip_prefix(dir.path())?);
                self.files.push((place.into(), fs::read(entry.path())?));
            }
        }
        self.has_network = true;
        Ok(self.inherit(&PROXIES))
    }

    /// A command that runs `program` in the sandbox. It fails if the host allows no sandbox.
    pub(crate) fn command(&self, program: &str) -> Result<Command> {
        let privilege = Privilege::acquire(&self.tools, self.has_many_users)?;
        let mut sandbox = self.clone();
        if privilege == Privilege::Sudo {
            sandbox.caller = Some((geteuid().as_raw(), getegid().as_raw()));
        }
        // The settings may hold passwords, so they go in a private file and on no command line.
        // The sandbox's process removes the file once it has read it.
        let (file, path) = tempfile::NamedTempFile::with_prefix("ferry-sandbox-")?.keep()?;
        postcard::to_io(&sandbox, file)?;
        let mut command = privilege.command(&self.tools, &env::current_exe()?);
        command
            .arg("sandbox")
            .arg(std::path::absolute(path)?)
            .args(["--", program]);
        Ok(command)
    }

    fn root(&self) -> &Path {
        self.root.as_ref()
    }

    /// The user and group that the command runs as, if those are not the sandbox's own.
    fn user(&self) -> Option<(u32, u32)> {
        self.caller.filter(|_| !self.has_many_users)
    }
}

/// Where `place`, which is a path in `root`, is on the host.
fn on_host(root: &Path, place: impl AsRef<Path>) -> std::path::PathBuf {
    let place = place.as_ref();
    root.join(place.strip_prefix("/").unwrap_or(place))
}
