// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry-layers CHECKOUT`: fails if a module of the driver, the model or the launcher uses one that
//! is not below it.

use anyhow::{Context, Result, anyhow, ensure};
use proc_macro2::{TokenStream, TokenTree};
use std::{fs, path::Path};
use walkdir::WalkDir;

/// The modules in a folder.
struct Layers {
    folder: &'static str,
    /// The module whose children they are, or `None` for a crate's root.
    parent: Option<&'static str>,
    /// From the lowest. Those joined by `|` are one layer, and must not use each other.
    order: &'static str,
}

/// Between crates, cargo allows no circle. `abi` is a crate of its own.
const ALL: [Layers; 8] = [
    Layers {
        folder: "drivers/infiniband/hw/ferry",
        parent: None,
        order: "abi hw verbs kverbs efa|roce instance recovery tests ferry",
    },
    Layers {
        folder: "tools/device/src",
        parent: None,
        order: "trace|random|config|memory bar|error|fault table|check nic link efa|roce network lib",
    },
    Layers {
        folder: "tools/protocol/src",
        parent: None,
        order: "channel|check|modules|run_dir|stdio control|wire terminal client lib",
    },
    Layers {
        folder: "tools/guest/src",
        parent: None,
        order: "cpus|inode_cache|marker|modules|mounts|mpi|netlink|oom|processes|provider|retry|writeback \
            device_nodes|early|network|ports|virtio_port check|job barrier|rsh|setup lib",
    },
    Layers {
        folder: "tools/server/src",
        parent: None,
        order: "backlog|load|recording|sharing|workers engine|ethernet check|vfio control lib",
    },
    Layers {
        folder: "tools/setup/src",
        parent: None,
        order: "dpkg|entry|host_tools|libibverbs|lock_file|mirror|step manifest|sandbox setup \
            root_image toolchain|user_root archive|roots kernel|provider guest_files|modules boot \
            analyzer|bundle|cleaning|doctor|exec|gdb|prepare|user_module|versions lib",
    },
    Layers {
        folder: "tools/ferry/src",
        parent: None,
        order: "checks|confinement|cpu|limits share|suppressions cli ctl|manual|pci|up device|doctor|run|setup main",
    },
    Layers {
        folder: "tools/ferry/src/run",
        parent: Some("run"),
        order: "disks|initramfs|join_key|kernel_arguments|outcome|output qemu|report|supervisor \
            console|group|input device|printer|share guest commands|sessions cluster",
    },
];

/// The first segment below `parent` of each path that `rest` starts with: of one, or of a list in
/// braces.
fn first_segments(rest: &[TokenTree], parent: Option<&str>) -> Vec<String> {
    let TokenTree::Group(list) = &rest[0] else {
        let first = rest[0].to_string();
        return match parent {
            None => vec![first],
            Some(parent) if first == parent && rest.len() > 3 => first_segments(&rest[3..], None),
            Some(_) => Vec::new(),
        };
    };
    let list = Vec::from_iter(list.stream());
    let paths = list
        .split(|token| token.to_string() == ",")
        .filter(|path| !path.is_empty());
    paths
        .flat_map(|path| first_segments(path, parent))
        .collect()
}

/// What `tokens` name in `parent`, from a module that lies `depth` below that.
fn root_names(tokens: TokenStream, parent: Option<&str>, depth: usize) -> Vec<String> {
    let tokens = Vec::from_iter(tokens);
    let is = |at: usize, text: &str| match tokens.get(at) {
        None | Some(TokenTree::Group(_)) => false,
        Some(token) => token.to_string() == text,
    };
    let (mut names, mut supers) = (Vec::new(), 0);
    for (at, token) in tokens.iter().enumerate() {
        let goes_on = is(at + 1, ":") && is(at + 2, ":") && at + 3 < tokens.len();
        if let TokenTree::Group(group) = token {
            let is_module = at >= 2 && is(at - 2, "mod");
            // In `super::{super::a}` the list goes on from where the path has come to.
            names.extend(root_names(
                group.stream(),
                parent,
                depth.saturating_sub(supers) + usize::from(is_module),
            ));
        }
        if goes_on && is(at, "super") {
            supers += 1;
        } else if !is(at, ":") {
            supers = 0;
        }
        if goes_on && is(at, "crate") {
            names.extend(first_segments(&tokens[at + 3..], parent));
        } else if goes_on && is(at, "super") && supers == depth {
            names.extend(first_segments(&tokens[at + 3..], None));
        }
    }
    names
}

/// What is wrong with `source`, which is at `file` in the folder of these `layers`.
fn check(layers: &Layers, file: &Path, source: &str) -> Result<Vec<String>> {
    let rank = |name: &str| {
        layers
            .order
            .split(' ')
            .position(|layer| layer.split('|').any(|it| it == name))
    };
    let path = file.with_extension("");
    let own = path
        .iter()
        .next()
        .context("it has no name")?
        .to_string_lossy();
    let own_rank = rank(&own).with_context(|| format!("`{own}` is in no layer"))?;
    let tokens = source.parse().map_err(|why| anyhow!("{why}"))?;
    // Any other name is one that the root defines or passes on, and the root is above all.
    let names = root_names(tokens, layers.parent, path.iter().count()).into_iter();
    let against = names.filter(|name| *name != own && rank(name).is_none_or(|it| it >= own_rank));
    Ok(against
        .map(|name| format!("`{own}` must not use `{name}`"))
        .collect())
}

fn main() -> Result<()> {
    let (checkout, mut faults) = (std::env::args().nth(1).context("name the checkout")?, 0);
    for layers in &ALL {
        let folder = layers.folder;
        let root = Path::new(&checkout).join(folder);
        for entry in WalkDir::new(&root)
            .into_iter()
            .filter_entry(|it| it.file_name() != "abi")
        {
            let path = entry?.into_path();
            if path.extension().is_some_and(|it| it == "rs") {
                let file = path.strip_prefix(&root)?;
                let place = format!("{folder}/{}", file.display());
                for fault in
                    check(layers, file, &fs::read_to_string(&path)?).context(place.clone())?
                {
                    eprintln!("{place}: {fault}");
                    faults += 1;
                }
            }
        }
    }
    ensure!(
        faults == 0,
        "imports go against the layers of Documentation/internals/architecture.rst"
    );
    Ok(())
}

#[test]
fn every_way_to_import_against_the_layers_is_found() {
    let layers = Layers {
        folder: "",
        parent: None,
        order: "low left|right top",
    };
    let faults = |file: &str, source: &str| check(&layers, file.as_ref(), source).unwrap();
    for (file, source) in [
        ("left.rs", "use crate::top::A;"),
        ("left.rs", "use crate::{low::A, top::{B, C}};"),
        ("left.rs", "use crate::{{top}};"),
        ("left.rs", "use super::top;"),
        ("left/a.rs", "fn f() { g(super::super::top::A) }"),
        ("left/a.rs", "use super::{super::top, b};"),
        ("left/a.rs", "macro_rules! m { () => { $crate::top::A } }"),
        ("left.rs", "mod tests { use super::super::top; }"),
    ] {
        assert_eq!(
            faults(file, source),
            ["`left` must not use `top`"],
            "{source}"
        );
    }
    assert_eq!(
        faults("left.rs", "use crate::right;"),
        ["`left` must not use `right`"]
    );
    assert_eq!(
        faults("low.rs", "use crate::Passed;"),
        ["`low` must not use `Passed`"]
    );
    let fine = "use crate::{left::a, low}; use super::top; pub(crate) fn f() {} // crate::top";
    assert_eq!(faults("left/a.rs", fine), [""; 0]);
    assert!(check(&layers, "new.rs".as_ref(), "").is_err());
}

#[test]
fn the_children_of_a_module_have_layers_too() {
    let layers = Layers {
        folder: "",
        parent: Some("run"),
        order: "low top",
    };
    let faults = |source: &str| check(&layers, "low.rs".as_ref(), source).unwrap();
    for source in [
        "use super::top;",
        "use crate::run::top::A;",
        "use crate::{a, run::{top}};",
    ] {
        assert_eq!(faults(source), ["`low` must not use `top`"], "{source}");
    }
    assert_eq!(
        faults("use crate::{top, cli::A}; pub(in crate::run) fn f() {}"),
        [""; 0]
    );
}
