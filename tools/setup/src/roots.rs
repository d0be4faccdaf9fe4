// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' Debian root file systems: one for each suite, or release of Debian, and one for each
//! set of packages added to a suite.
//!
//! Here a *root* is always a root file system, and never the superuser. A cache *entry* is a
//! directory in Ferry's cache, which is `~/.cache/ferry` by default. A *bundle* is a ready-built
//! copy of Ferry, as opposed to a checkout of its source.

use crate::{
    cache_entry::{ensure_free_space, key, key_of_files},
    lock_file,
    manifest::ROOT_IMAGE,
    mirror::{self, MIRROR_VARIABLE, SNAPSHOT_VARIABLE},
    root_image::RootImage,
    setup::Setup,
    subprocess::{Progress, run_step},
    toolchain::{self, SCRIPTS_MOUNT},
};
use anyhow::{Context, Result};
use clap::ValueEnum;
use std::path::Path;

const PACKAGE_LIST: &str = "scripts/packages/guests.txt";
const BOOTSTRAP_SCRIPT: &str = "scripts/make-guest-root";
/// The disk space for a root while it is bootstrapped, and for its image.
const GIB_TO_BOOTSTRAP: u64 = 3;
/// About how many lines mmdebstrap prints. Only the progress report uses the number.
const BOOTSTRAP_LINES: usize = 17;
const OUTPUT_MOUNT: &str = "/run/output";

/// The value of the `--suite` option: the release of Debian that the guests run.
#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Suite {
    /// Debian 13
    #[default]
    Trixie,
    /// Debian testing
    Forky,
    /// Debian unstable
    Sid,
}

impl Suite {
    /// Returns Debian's code name for the suite.
    pub fn name(self) -> &'static str {
        match self {
            Self::Trixie => "trixie",
            Self::Forky => "forky",
            Self::Sid => "sid",
        }
    }
}

/// Returns the name of the cache entry of `suite`'s root. The names of the roots with added
/// packages begin with the same text.
pub(crate) fn entry_name(setup: &Setup, suite: Suite) -> Result<String> {
    let key = key_of_files(&setup.sources, &[PACKAGE_LIST, BOOTSTRAP_SCRIPT])?;
    if suite != Suite::Trixie {
        return Ok(format!("root-{}-{key}", suite.name()));
    }
    Ok(setup.bundle_entry("root").unwrap_or(format!("root-{key}")))
}

/// Installs Debian's `suite` from nothing, and writes it to `image`, whose name is [`ROOT_IMAGE`].
fn bootstrap(setup: &Setup, suite: Suite, image: &Path) -> Result<()> {
    let dir = image.parent().unwrap_or(image);
    // `scripts/choose-archive` looks for `debian.lock` beside the directory `scripts`, as in a
    // checkout, so the file is mounted there.
    let lock_file_mount = Path::new(SCRIPTS_MOUNT).with_file_name(lock_file::NAME);
    // mmdebstrap runs in the toolchain, the root with Ferry's compilers. It gives files to several
    // users, which `with_many_users` allows.
    let mut sandbox = toolchain::sandbox(setup)?
        .with_many_users()
        .writable(dir, OUTPUT_MOUNT)
        .read_only(setup.sources.join(lock_file::NAME), lock_file_mount);
    ensure_free_space(setup.cache()?, GIB_TO_BOOTSTRAP)?;
    for variable in [MIRROR_VARIABLE, SNAPSHOT_VARIABLE] {
        if let Some(url) = mirror::url_in(variable)? {
            sandbox = sandbox.env(variable, url);
        }
    }
    let sandbox = sandbox.with_network(&setup.sources)?;

    let mut script = sandbox.command(&toolchain::script("make-guest-root"))?;
    script.arg(suite.name());
    script.arg(Path::new(OUTPUT_MOUNT).join(ROOT_IMAGE));
    script.args(setup.read_package_list(PACKAGE_LIST)?);
    let description = format!("making the guests' root of Debian {}, once", suite.name());
    let log = dir.with_extension("log");
    let progress = Progress::Lines(BOOTSTRAP_LINES);
    run_step(&description, &mut script, &log, progress)
}

/// Returns the root of `suite`, and bootstraps it at first use. A bundle has the root of Debian 13
/// ready.
pub(crate) fn of_suite(setup: &Setup, suite: Suite) -> Result<RootImage> {
    if let (Some(root), Suite::Trixie) = (RootImage::of_bundle(setup), suite) {
        return Ok(root);
    }
    let entry = entry_name(setup, suite)?;
    RootImage::cached(setup, entry, |image| bootstrap(setup, suite, image))
}

/// Returns the root that the guests have without `--suite`, `--package` and `--root`.
pub(crate) fn default_root(setup: &Setup) -> Result<RootImage> {
    of_suite(setup, Suite::default())
}

/// Returns `base` with `packages` added. Each set of packages is installed only once, in whatever
/// order it is given.
pub(crate) fn with_packages(
    setup: &Setup,
    base: RootImage,
    packages: &[String],
) -> Result<RootImage> {
    if packages.is_empty() {
        return Ok(base);
    }
    let mut packages = packages.to_vec();
    packages.sort();
    packages.dedup();

    let names = packages.join(", ");
    let entry = format!("{}-{}", base.entry, key(&packages));
    let write_image = |image: &Path| base.add_packages(setup, &names, &packages, image);
    RootImage::cached(setup, entry, write_image).with_context(|| format!("cannot add {names}"))
}
