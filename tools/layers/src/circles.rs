// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Finds sibling modules that import each other in a circle.
//!
//! A module counts together with its descendants: if `a::x` uses `b::y`, then `a` uses `b`. A
//! module and its own descendants may use each other.

use crate::imports::Import;
use petgraph::{algo::tarjan_scc, graphmap::DiGraphMap};
use std::fmt::Write;

/// Returns a description of each circle among the `imports` of one crate.
pub(crate) fn check(imports: &[Import<'_>]) -> Vec<String> {
    // A node is a module's path, and an edge holds one of the imports that cause it.
    let mut graph: DiGraphMap<&[String], &Import<'_>> = DiGraphMap::new();
    for import in imports {
        let first_difference = import
            .from
            .iter()
            .zip(&import.to)
            .position(|(from, to)| from != to);
        if let Some(depth) = first_difference {
            graph.add_edge(&import.from[..=depth], &import.to[..=depth], import);
        }
    }

    let mut errors = Vec::new();
    for mut circle in tarjan_scc(&graph) {
        // Each strongly connected component is a circle, unless it is a single module.
        if circle.len() == 1 {
            continue;
        }
        circle.sort();
        let names: Vec<String> = circle.iter().map(|module| module.join("::")).collect();
        let mut error = format!("{} import each other in a circle:", names.join(", "));
        for (from, to, import) in graph.all_edges() {
            if circle.contains(&from) && circle.contains(&to) {
                // Writing to a `String` cannot fail.
                let _ = write!(error, "\n    {}", import.location());
            }
        }
        errors.push(error);
    }
    errors
}
