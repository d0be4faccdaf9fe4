// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `make rust-analyzer`: writes `rust-project.json`, which describes the crates that Kbuild builds
//! to rust-analyzer.
//!
//! The kernel's generator describes the kernel's own crates. It cannot know how Ferry's crates
//! depend on each other, so those are added here.
//!
//! The *toolchain* is the Debian root file system that has Ferry's compilers, and a *sandbox* runs
//! a command on the host with such a directory as its `/`.

use crate::{
    kernel::{
        FERRY_DRIVER, Kernel, KernelTree, LINUX_MOUNT, MODULE_OUTPUT_MOUNT, MODULE_SOURCE_MOUNT,
    },
    modules::{FERRY_SOURCES, module_files},
    setup::Setup,
    subprocess::{Progress, run_step},
    toolchain::{self, CACHE_MOUNT},
};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::{fs, path::Path};

const PROJECT_FILE: &str = "rust-project.json";

/// One of Ferry's crates in the kernel.
struct Crate {
    name: &'static str,
    root_module: &'static str,
    /// Ferry's other crates that this one uses. They must come before this one in [`FERRY_CRATES`].
    dependencies: &'static [&'static str],
}

const FERRY_CRATES: [Crate; 3] = [
    Crate {
        name: "ferry_abi",
        root_module: "drivers/infiniband/hw/ferry/abi/ferry_abi.rs",
        dependencies: &[],
    },
    Crate {
        name: "rdma",
        root_module: "drivers/infiniband/rust/rdma.rs",
        dependencies: &[],
    },
    Crate {
        name: "ferry",
        root_module: "drivers/infiniband/hw/ferry/ferry.rs",
        dependencies: &["rdma", "ferry_abi"],
    },
];

/// The kernel's crates, which each of Ferry's crates can use.
const KERNEL_CRATES: [&str; 5] = ["core", "kernel", "pin_init", "zerocopy", "zerocopy_derive"];

/// Returns the index of the crate `name`, by which the project's other crates refer to it.
fn index_of(crates: &[Value], name: &str) -> Option<usize> {
    crates
        .iter()
        .position(|description| description["display_name"] == name)
}

/// Appends Ferry's crates to those of the kernel, with the paths that they have in the sandbox.
fn add_ferry_crates(crates: &mut Vec<Value>) -> Result<()> {
    let kernel_index = index_of(crates, "kernel").context("the kernel's project has no kernel")?;
    let kernel_cfg = crates[kernel_index]["cfg"].as_array();
    let mut cfg = kernel_cfg.cloned().unwrap_or_default();
    cfg.extend([
        json!("MODULE"),
        json!("CONFIG_INFINIBAND_FERRY_KUNIT_TEST"),
        json!("CONFIG_RUST_RDMA_KUNIT_TEST"),
    ]);

    // The `rdma` crate includes bindgen's output by the variable `RDMA_BINDINGS`.
    let bindings = format!("{MODULE_OUTPUT_MOUNT}/drivers/infiniband/rust/bindings_generated.rs");
    let include_dirs =
        [MODULE_SOURCE_MOUNT, MODULE_OUTPUT_MOUNT].map(|top| format!("{top}/drivers"));
    for ferry_crate in FERRY_CRATES {
        let dependencies: Vec<Value> = KERNEL_CRATES
            .iter()
            .chain(ferry_crate.dependencies)
            .map(|name| json!({ "crate": index_of(crates, name), "name": name }))
            .collect();
        crates.push(json!({
            "display_name": ferry_crate.name,
            "root_module": format!("{MODULE_SOURCE_MOUNT}/{}", ferry_crate.root_module),
            "edition": "2021",
            "is_workspace_member": true,
            "deps": dependencies,
            "cfg": cfg,
            "env": { "RUST_MODFILE": "ferry", "RDMA_BINDINGS": bindings },
            "source": { "include_dirs": include_dirs, "exclude_dirs": [] },
        }));
    }
    Ok(())
}

/// Replaces each path of the sandbox in `value` by the host's path of the same file. `mounts` pairs
/// each mount point with its directory on the host.
fn use_host_paths(value: &mut Value, mounts: &[(&str, &Path)]) {
    match value {
        Value::Array(items) => {
            for item in items {
                use_host_paths(item, mounts);
            }
        }
        Value::Object(fields) => {
            for field in fields.values_mut() {
                use_host_paths(field, mounts);
            }
        }
        Value::String(text) => {
            for (mount_point, host_dir) in mounts {
                if let Ok(relative) = Path::new(text).strip_prefix(mount_point) {
                    *text = host_dir.join(relative).to_string_lossy().into_owned();
                    break;
                }
            }
        }
        _ => {}
    }
}

/// Writes `rust-project.json` at the top of the checkout, for a build against `kernel`.
pub fn write_rust_project(setup: &Setup, kernel: &Kernel) -> Result<()> {
    let tree = KernelTree::prepare(setup, kernel, Some(FERRY_DRIVER))?;
    let output = tree.output_dir(FERRY_DRIVER)?;
    let mut make = tree.make_modules(&module_files(&setup.sources, FERRY_SOURCES), &output)?;
    make.arg("rust-analyzer");
    let log = output.with_extension("log");
    run_step("writing rust-project.json", &mut make, &log, Progress::Time)?;

    let mut project: Value = serde_json::from_slice(&fs::read(output.join(PROJECT_FILE))?)?;
    let crates = project["crates"]
        .as_array_mut()
        .context("the kernel's project has no crates")?;
    add_ferry_crates(crates)?;

    let toolchain_usr = toolchain::prepare(setup)?.join("usr");
    let mounts = [
        (MODULE_SOURCE_MOUNT, setup.sources.as_path()),
        (MODULE_OUTPUT_MOUNT, &output),
        (CACHE_MOUNT, setup.cache()?),
        (LINUX_MOUNT, &tree.srctree),
        ("/usr", &toolchain_usr),
    ];
    use_host_paths(&mut project, &mounts);
    let text = serde_json::to_vec_pretty(&project)?;
    Ok(fs::write(setup.sources.join(PROJECT_FILE), text)?)
}
