// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' Debian roots: one for each suite, and one for each set of packages added to that.

use crate::{
    entry::{key, key_of_files, need_space},
    lock_file, mirror,
    root_image::RootImage,
    setup::Setup,
    step::{self, Progress},
    toolchain::{self, SCRIPTS},
};
use anyhow::{Context, Result};
use clap::ValueEnum;
use std::{collections::BTreeSet, path::Path};

const LIST: &str = "scripts/packages/guests.txt";
const SCRIPT: &str = "scripts/make-guest-root";
/// GiB for the root while it is made, and its image.
const SPACE: u64 = 3;
/// The lines that mmdebstrap writes.
const STEPS: usize = 17;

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
    pub fn name(self) -> &'static str {
        match self {
            Self::Trixie => "trixie",
            Self::Forky => "forky",
            Self::Sid => "sid",
        }
    }
}

/// The name of a suite's root in the cache. Those with added packages begin with it.
pub(crate) fn entry(setup: &Setup, suite: Suite) -> Result<String> {
    let key = key_of_files(&setup.sources, &[LIST, SCRIPT])?;
    Ok(match suite {
        Suite::Trixie => setup.bundle_entry("root").unwrap_or(format!("root-{key}")),
        _ => format!("root-{}-{key}", suite.name()),
    })
}

fn bootstrap(setup: &Setup, suite: Suite, image: &Path) -> Result<()> {
    let dir = image.parent().unwrap_or(image);
    let mut sandbox = toolchain::sandbox(setup)?
        .many_users()
        .writable(dir, "/run/output");
    need_space(setup.cache()?, SPACE)?;
    sandbox = sandbox.read_only(
        setup.sources.join(lock_file::NAME),
        "/run/ferry/debian.lock",
    );
    for name in [mirror::MIRROR_VARIABLE, mirror::SNAPSHOT_VARIABLE] {
        if let Some(url) = mirror::url_in(name)? {
            sandbox = sandbox.variable(name, url);
        }
    }
    let mut script = sandbox
        .online(&setup.sources)?
        .command(&format!("{SCRIPTS}/make-guest-root"))?;
    script
        .arg(suite.name())
        .arg(Path::new("/run/output").join(crate::manifest::ROOT_IMAGE));
    script.args(setup.packages(LIST)?);
    let what = format!("making the guests' root of Debian {}, once", suite.name());
    step::run(
        &what,
        &mut script,
        &dir.with_extension("log"),
        Progress::Lines(STEPS),
    )
}

pub(crate) fn of_suite(setup: &Setup, suite: Suite) -> Result<RootImage> {
    match RootImage::of_bundle(setup) {
        Some(root) if suite == Suite::Trixie => Ok(root),
        _ => RootImage::made_once(setup, entry(setup, suite)?, |new| {
            bootstrap(setup, suite, new)
        }),
    }
}

/// `base` with `packages`. Each set of them is installed once.
pub(crate) fn with_packages(
    setup: &Setup,
    base: RootImage,
    packages: &[String],
) -> Result<RootImage> {
    if packages.is_empty() {
        return Ok(base);
    }
    let packages = Vec::from_iter(BTreeSet::from_iter(packages.iter().cloned()));
    let names = packages.join(", ");
    let entry = format!("{}-{}", base.entry, key(&packages));
    RootImage::made_once(setup, entry, |new| {
        base.extend(setup, &names, &packages, new)
    })
    .with_context(|| format!("cannot add {names}"))
}
