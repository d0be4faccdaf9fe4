// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `rust-project.json`, which tells rust-analyzer of the crates that Kbuild builds.

use crate::{
    kernel::{Kernel, KernelTree, OUTPUT, SOURCE},
    modules::{self, files_in},
    setup::Setup,
    step::{self, Progress},
    toolchain,
};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::{fs, path::Path};

/// Each crate's name, its root, and which of the others it uses.
const CRATES: [(&str, &str, &[&str]); 3] = [
    (
        "ferry_abi",
        "drivers/infiniband/hw/ferry/abi/ferry_abi.rs",
        &[],
    ),
    ("rdma", "drivers/infiniband/rust/rdma.rs", &[]),
    (
        "ferry",
        "drivers/infiniband/hw/ferry/ferry.rs",
        &["rdma", "ferry_abi"],
    ),
];
const KERNEL_CRATES: [&str; 5] = ["core", "kernel", "pin_init", "zerocopy", "zerocopy_derive"];

/// Turns the sandbox's paths into the host's.
fn relocate(value: &mut Value, places: &[(&str, &Path)]) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| relocate(item, places)),
        Value::Object(fields) => fields
            .values_mut()
            .for_each(|field| relocate(field, places)),
        Value::String(text) => {
            let moved = places.iter().find_map(|(inside, outside)| {
                Some(outside.join(Path::new(text).strip_prefix(inside).ok()?))
            });
            moved
                .into_iter()
                .for_each(|path| *text = path.to_string_lossy().into());
        }
        _ => {}
    }
}

/// The kernel's generator describes its own crates. It cannot know how ours depend on each other.
pub fn write_rust_project(setup: &Setup, kernel: &Kernel) -> Result<()> {
    let tree = KernelTree::prepare(setup, kernel, "ferry")?;
    let build = tree.build_dir("ferry")?;
    let mut make = tree.make_modules(&files_in(&setup.sources, &modules::SOURCES), &build)?;
    let log = build.with_extension("log");
    step::run(
        "writing rust-project.json",
        make.arg("rust-analyzer"),
        &log,
        Progress::Time,
    )?;
    let mut project: Value = serde_json::from_slice(&fs::read(build.join("rust-project.json"))?)?;

    let crates = project["crates"]
        .as_array_mut()
        .context("the kernel's project has no crates")?;
    let index = |crates: &[Value], name: &str| {
        crates
            .iter()
            .position(|other| other["display_name"] == name)
    };
    let kernel = index(crates, "kernel").context("the kernel's project has no kernel")?;
    let mut cfg = crates[kernel]["cfg"]
        .as_array()
        .cloned()
        .unwrap_or_default();
    cfg.extend([json!("MODULE"), json!("CONFIG_FERRY_KUNIT_TEST")]);
    for (name, root, uses) in CRATES {
        let deps: Vec<Value> = KERNEL_CRATES
            .iter()
            .chain(uses)
            .map(|name| json!({ "crate": index(crates, name), "name": name }))
            .collect();
        crates.push(json!({
                "display_name": name,
                "root_module": format!("{SOURCE}/{root}"),
                "edition": "2021",
                "is_workspace_member": true,
                "deps": deps,
                "cfg": cfg,
                "env": {
                    "RUST_MODFILE": "ferry",
                    "RDMA_BINDINGS": format!("{OUTPUT}/drivers/infiniband/rust/bindings_generated.rs"),
                },
                "source": { "include_dirs": [format!("{SOURCE}/drivers"), format!("{OUTPUT}/drivers")], "exclude_dirs": [] },
            }));
    }
    let usr = toolchain::files(setup)?.join("usr");
    relocate(
        &mut project,
        &[
            (SOURCE, &setup.sources),
            (OUTPUT, &build),
            ("/cache", setup.cache()?),
            ("/linux", &tree.source),
            ("/usr", &usr),
        ],
    );
    Ok(fs::write(
        setup.sources.join("rust-project.json"),
        serde_json::to_vec_pretty(&project)?,
    )?)
}
