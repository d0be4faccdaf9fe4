// SPDX-License-Identifier: GPL-2.0

//! Debian's binary kernel, unpacked in the cache beside what it takes to build modules for it.

use super::{Config, GuestKernel, built::WHOLE};
use crate::workbench::{
    Sandbox, Workbench,
    archive::Packages,
    key, made_once,
    step::{self, Progress},
};
use anyhow::{Context, Result, ensure};
use std::{
    fs,
    path::{Path, PathBuf},
};

/// Changes with the entry's layout.
const LAYOUT: &str = "1";
const METADATA_STEPS: usize = 23;
/// The drivers that Debian leaves out: each one's module, directory and setting.
const LEFT_OUT: [(&str, &str, &str); 2] = [
    ("efa", "drivers/infiniband/hw/efa", "CONFIG_INFINIBAND_EFA=m"),
    ("siw", "drivers/infiniband/sw/siw", "CONFIG_RDMA_SIW=m"),
];

/// The kernel's directory in the cache.
pub(in crate::workbench) struct Entry(PathBuf);

impl Entry {
    /// As `/lib/modules/RELEASE` would be before `depmod`.
    pub(in crate::workbench) fn modules(&self) -> PathBuf {
        self.0.join("modules")
    }

    pub(super) fn symbols(&self) -> PathBuf {
        self.0.join("symbols/vmlinux")
    }

    /// The source of a driver that Debian leaves out, and the setting that builds it.
    pub(in crate::workbench) fn driver(&self, module: &str) -> Option<(PathBuf, &'static str)> {
        let (_, dir, setting) = LEFT_OUT.iter().find(|(name, ..)| *name == module)?;
        Some((self.0.join("source").join(dir), setting))
    }
}

pub(super) fn place(bench: &Workbench, packages: &Packages) -> PathBuf {
    // Metadata is good only for the compiler that made it.
    let rustc = bench.version_of("rustc").unwrap_or_default();
    bench.cache.join(format!("debian-{}", key([LAYOUT, &packages.release.version, &rustc])))
}

/// The compressed ELF file in a bzImage, by the x86 boot protocol. Its length follows it.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*image.get(0x1f1)?) + 1) * 512 + word(0x248)?;
    image.get(start..start + word(0x24c)?.checked_sub(4)?)
}

fn unpack(bench: &Workbench, packages: &Packages, dir: &Path) -> Result<()> {
    let (release, log) = (&packages.release, dir.with_extension("log"));
    let mut sandbox = Sandbox::default();
    sandbox.read_only(&packages.dir, "/run/debs").writable(dir, "/linux");
    sandbox.add(&[&"--chdir", &"/linux"]);
    let enter = |program| bench.enter(&sandbox.words(), program);

    let mut files = enter("/src/scripts/unpack-kernel");
    files.arg(release.name()).args(LEFT_OUT.map(|(_, dir, _)| dir));
    step::run(&format!("unpacking Linux {}", release.name()), &mut files, &log, Progress::Time)?;

    // An emulated CPU would take seconds over this at each boot.
    let image = fs::read(dir.join("vmlinuz"))?;
    fs::write(dir.join("vmlinux.zst"), payload(&image).context("the kernel is not a bzImage")?)?;
    let unpacked = enter("zstd").args(["-dq", "--rm", "vmlinux.zst"]).status()?.success();
    ensure!(unpacked, "cannot decompress the kernel");

    let headers = [release.name(), format!("{}-common", release.abi)]
        .map(|name| format!("usr/src/linux-headers-{name}"));
    let fits = enter("/src/scripts/check-kernel").arg(&headers[0]).arg("source").output()?;
    ensure!(fits.status.success(), "{}", super::user::complaints(&fits.stderr));
    let mut metadata = enter("/src/scripts/rust-metadata");
    metadata.args(["tree", "source"]).args(headers);
    let what = "making the Rust metadata that Debian's headers lack, once";
    step::run(what, &mut metadata, &log, Progress::Lines(METADATA_STEPS))?;
    // Tells `make modules` to use the root's compilers, as for the kernels that Ferry builds.
    fs::write(dir.join("tree").join(WHOLE), place(bench, packages).as_os_str().as_encoded_bytes())?;
    Ok(fs::remove_dir_all(dir.join("usr"))?)
}

pub(super) fn prepare(bench: &Workbench) -> Result<GuestKernel<'_>> {
    let packages = Packages::fetch(bench)?;
    let entry = place(bench, &packages);
    made_once(&entry, |dir| unpack(bench, &packages, dir))?;
    let tree = entry.join("tree");
    Ok(GuestKernel {
        bench,
        name: "debian".into(),
        identity: entry.file_name().unwrap_or_default().to_string_lossy().into(),
        release: packages.release.name(),
        config: Config::of_tree(&tree)?,
        image: entry.join("vmlinux"),
        sandbox: Sandbox::default().read_only(&entry, "/linux").clone(),
        tree_inside: "/linux/tree".into(),
        source: entry.clone(),
        tree,
        debian: Some(Entry(entry)),
    })
}

/// Fetches the file that [`Entry::symbols`] names, unless it is there.
pub(in crate::workbench) fn fetch_symbols(bench: &Workbench, file: &Path) -> Result<()> {
    made_once(file.parent().unwrap_or(file), |dir| {
        let packages = Packages::fetch(bench)?;
        ensure!(
            file.starts_with(place(bench, &packages)),
            "that run has another kernel; set the variables that it was started with"
        );
        let deb = packages.fetch_symbols(bench, dir)?;
        // The kernel comes before its modules, which are most of the package.
        let take = "dpkg-deb --fsys-tarfile \"$0\" | tar -xO --occurrence \"$1\" >vmlinux";
        let mut shell = bench.enter(&[&"--bind", &dir, &"/linux", &"--chdir", &"/linux"], "sh");
        let member = format!("./usr/lib/debug/boot/vmlinux-{}", packages.release.name());
        shell.args(["-c", take, &deb, &member]);
        step::run("unpacking them", &mut shell, &dir.join("log"), Progress::Time)?;
        Ok(fs::remove_file(dir.join(deb))?)
    })
}
