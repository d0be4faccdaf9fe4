// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The crates whose top-level modules have a fixed order, and the check of that order.

use crate::{imports::Import, modules::Crate};

/// The order of one crate's top-level modules.
pub(crate) struct Layers {
    /// The file of the crate's root module.
    pub(crate) root_file: &'static str,
    /// The layers, from the lowest. A module may use only those of lower layers, and so not the
    /// ones beside it. The crate's root module is above all layers.
    pub(crate) order: &'static [&'static [&'static str]],
}

/// The layers that `Documentation/internals/architecture.rst` draws.
pub(crate) const ALL: [Layers; 3] = [
    Layers {
        root_file: "drivers/infiniband/rust/rdma.rs",
        order: &[
            &["bindings"],
            &["macros", "support"],
            &["values"],
            &["objects"],
            &["device"],
            // These are the crate's public modules, which only re-export items of the lower layers.
            &[
                "comp_cntr",
                "ioctl",
                "odp",
                "pma",
                "qp",
                "roce",
                "srq",
                "wc",
                "wr",
            ],
            &["tests"],
        ],
    },
    Layers {
        root_file: "drivers/infiniband/hw/ferry/ferry.rs",
        order: &[
            &["hw"],
            &["verbs"],
            &["kverbs"],
            &["efa", "roce"],
            &["instance"],
            &["recovery"],
            &["tests"],
        ],
    },
    Layers {
        root_file: "tools/device/src/lib.rs",
        order: &[
            &["config", "memory", "random", "trace"],
            &["bar", "error", "fault"],
            &["check", "table"],
            &["nic"],
            &["link"],
            &["efa", "roce"],
            &["network"],
        ],
    },
];

impl Layers {
    /// The index of the layer that has the top-level module `name`.
    fn layer_of(&self, name: &str) -> Option<usize> {
        self.order.iter().position(|layer| layer.contains(&name))
    }

    /// Returns a line for each module of `krate` that is in no layer, and for each of its `imports`
    /// that does not point downwards.
    pub(crate) fn check(&self, krate: &Crate, imports: &[Import<'_>]) -> Vec<String> {
        let mut errors = Vec::new();
        for path in krate.modules.keys() {
            let [name] = path.as_slice() else { continue };
            if self.layer_of(name).is_none() {
                errors.push(format!("{}: `{name}` is in no layer", self.root_file));
            }
        }
        for import in imports {
            // An empty path is the crate's root module, which may use every layer.
            let Some(from) = import.from.first() else {
                continue;
            };
            let Some(to) = import.to.first() else {
                errors.push(format!(
                    "{}, but `{from}` must not use the crate's root",
                    import.location()
                ));
                continue;
            };
            if to != from && self.layer_of(to) >= self.layer_of(from) {
                errors.push(format!(
                    "{}, but `{from}` must not use `{to}`",
                    import.location()
                ));
            }
        }
        errors
    }
}
