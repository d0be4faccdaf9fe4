// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Debian's binary kernel, unpacked in the cache beside what it takes to build modules for it.

use super::{Config, KernelTree, built::WHOLE, user::check_kernel};
use crate::{
    archive::Packages,
    entry::{key, made_once},
    host_tools::output,
    setup::Setup,
    step::{self, Progress},
    toolchain::{self, SCRIPTS},
};
use anyhow::{Context, Result};
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

/// Changes with the entry's layout.
const LAYOUT: &str = "2";
const METADATA_STEPS: usize = 23;
const MODULES_IMAGE: &str = "modules.erofs";
/// The drivers that Debian leaves out: each one's module, directory and setting.
const LEFT_OUT: [(&str, &str, &str); 2] = [
    (
        "efa",
        "drivers/infiniband/hw/efa",
        "CONFIG_INFINIBAND_EFA=m",
    ),
    ("siw", "drivers/infiniband/sw/siw", "CONFIG_RDMA_SIW=m"),
];

/// The kernel's directory in the cache.
pub(crate) struct Entry(PathBuf);

impl Entry {
    /// As `/lib/modules` would be before `depmod`.
    pub(crate) fn modules(&self) -> PathBuf {
        self.0.join("modules")
    }

    /// The same as an image.
    pub(crate) fn modules_image(&self) -> PathBuf {
        self.0.join(MODULES_IMAGE)
    }

    /// The source of a driver that Debian leaves out, and the setting that builds it.
    pub(crate) fn driver(&self, module: &str) -> Option<(PathBuf, &'static str)> {
        let (_, dir, setting) = LEFT_OUT.iter().find(|(name, ..)| *name == module)?;
        Some((self.0.join("source").join(dir), setting))
    }
}

/// The kernel's name in the cache.
pub(super) fn entry(setup: &Setup, packages: &Packages) -> Result<String> {
    // Metadata is good only for the compiler that made it.
    let rustc = toolchain::rustc_version(setup)?;
    Ok(format!(
        "debian-{}",
        key([LAYOUT, &packages.release.version, &rustc])
    ))
}

/// The compressed ELF file in a bzImage, by the x86 boot protocol. Its length follows it.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*image.get(0x1f1)?) + 1) * 512 + word(0x248)?;
    image.get(start..start + word(0x24c)?.checked_sub(4)?)
}

/// The length of a signed module without its signature.
fn unsigned_length(module: &[u8]) -> Option<usize> {
    let signed = module.strip_suffix(b"~Module signature appended~\n")?;
    let (rest, [.., a, b, c, d]) = signed.split_last_chunk::<12>()?;
    rest.len()
        .checked_sub(u32::from_be_bytes([*a, *b, *c, *d]) as usize)
}

/// An emulated CPU takes as long to check a module's signature as to load the module. The package's
/// own signature has been checked.
fn remove_signatures(modules: &Path) -> Result<()> {
    for entry in WalkDir::new(modules) {
        let path = entry?.into_path();
        if path.extension().is_none_or(|ending| ending != "ko") {
            continue;
        }
        if let Some(length) = unsigned_length(&fs::read(&path)?) {
            File::options()
                .write(true)
                .open(&path)?
                .set_len(length as u64)?;
        }
    }
    Ok(())
}

/// Fills `dir`, which will be renamed to `place`.
fn unpack(setup: &Setup, packages: &Packages, dir: &Path, place: &Path) -> Result<()> {
    let release = &packages.release;
    let log = dir.with_extension("log");
    let sandbox = toolchain::sandbox(setup)?
        .read_only(&packages.dir, "/run/debs")
        .writable(dir, "/linux")
        .directory("/linux");

    let mut files = sandbox.command(&format!("{SCRIPTS}/unpack-kernel"))?;
    files
        .arg(release.name())
        .args(LEFT_OUT.map(|(_, dir, _)| dir));
    step::run(
        &format!("unpacking Linux {}", release.name()),
        &mut files,
        &log,
        Progress::Time,
    )?;
    remove_signatures(&dir.join("modules"))?;
    setup.host_tools()?.make_image(
        &dir.join("modules"),
        &dir.join(MODULES_IMAGE),
        &["--all-root"],
    )?;

    // An emulated CPU would take seconds over this at each boot.
    let image = fs::read(dir.join("vmlinuz"))?;
    fs::write(
        dir.join("vmlinux.zst"),
        payload(&image).context("the kernel is not a bzImage")?,
    )?;
    output(
        sandbox
            .command("zstd")?
            .args(["-dq", "--rm", "vmlinux.zst"]),
    )
    .context("cannot decompress the kernel")?;

    let headers = [release.name(), format!("{}-common", release.abi)]
        .map(|name| format!("usr/src/linux-headers-{name}"));
    check_kernel(&sandbox, &[headers[0].as_ref(), "source".as_ref()])?;
    let mut metadata = sandbox.command(&format!("{SCRIPTS}/rust-metadata"))?;
    metadata.args(["tree", "source"]).args(headers);
    let what = "making the Rust metadata that Debian's headers lack, once";
    step::run(what, &mut metadata, &log, Progress::Lines(METADATA_STEPS))?;
    // Tells `make modules` to use the toolchain, as for the kernels that Ferry builds.
    fs::write(
        dir.join("tree").join(WHOLE),
        place.as_os_str().as_encoded_bytes(),
    )?;
    Ok(fs::remove_dir_all(dir.join("usr"))?)
}

pub(super) fn prepare(setup: &Setup) -> Result<KernelTree<'_>> {
    let packages = Packages::fetch(setup)?;
    let identity = entry(setup, &packages)?;
    let place = setup.cache()?.join(&identity);
    made_once(&place, |dir| unpack(setup, &packages, dir, &place))?;
    let tree = place.join("tree");
    Ok(KernelTree {
        setup,
        name: "debian".into(),
        identity,
        release: packages.release.name(),
        config: Config::of_tree(&tree)?,
        image: place.join("vmlinux"),
        sandbox: toolchain::sandbox(setup)?.read_only(&tree, "/linux/tree"),
        tree_inside: "/linux/tree".into(),
        source: place.clone(),
        tree,
        debian: Some(Entry(place)),
    })
}

/// The kernel that `uname -r` calls `release`, with its symbols. It is fetched at first use.
pub(crate) fn fetch_symbols(setup: &Setup, release: &str) -> Result<PathBuf> {
    let packages = Packages::fetch(setup)?;
    anyhow::ensure!(
        packages.release.name() == release,
        "that run has another kernel; set the variables that it was started with"
    );
    let place = packages.dir.join("symbols");
    made_once(&place, |dir| {
        let deb = packages.fetch_symbols(setup, dir)?;
        // The package has the kernel once, and links to it under similar names. Of a link, tar
        // prints nothing.
        let take = "dpkg-deb --fsys-tarfile \"$0\" | tar -xO --wildcards '*/vmlinux*' >vmlinux && \
            test -s vmlinux";
        let sandbox = toolchain::sandbox(setup)?
            .writable(dir, "/linux")
            .directory("/linux");
        let mut shell = sandbox.command("sh")?;
        shell.args(["-c", take, &deb]);
        step::run(
            "unpacking them",
            &mut shell,
            &dir.join("log"),
            Progress::Time,
        )?;
        Ok(fs::remove_file(dir.join(deb))?)
    })?;
    Ok(place.join("vmlinux"))
}
