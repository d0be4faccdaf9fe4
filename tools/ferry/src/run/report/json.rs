// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Formats a run's results as JSON. Users' scripts depend on the keys, which
//! `Documentation/reference/reports.rst` lists.
//!
//! A *round* is one execution of the user's command in all guests; `--repeat` asks for several. A
//! *finding* is a mistake in a program's use of RDMA that `ferry run --check` has detected. An
//! *incident* is a problem that a guest's kernel or its device has reported.

use super::Results;
use crate::run::{captures::Capture, outcome::SeededFinding};
use anyhow::Result;
use serde_json::{Value, json};

/// The value of the key `version`. It changes only if a key is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;

fn round_to_json(results: &Results, index: usize) -> Value {
    let mut guests = Vec::new();
    for command in results.commands(index) {
        guests.push(json!({
            "name": command.guest_name,
            "status": command.status,
            "stdout": command.output.map(Capture::stdout),
            "stderr": command.output.map(Capture::stderr),
        }));
    }
    let round = &results.outcome.rounds[index];
    json!({
        "seed": round.seed,
        "status": round.status,
        "seconds": round.duration.as_secs_f64(),
        "guests": guests,
        "explanation": round.explanation,
    })
}

fn finding_to_json(SeededFinding { seed, finding }: &SeededFinding) -> Value {
    json!({
        "kind": finding.kind,
        "guest": finding.guest,
        "seed": seed,
        "message": finding.summary,
        "count": finding.count,
        "details": finding.details,
        "callers": finding.callers,
    })
}

pub(super) fn format(results: &Results) -> Result<String> {
    let outcome = &results.outcome;
    let error = outcome
        .abort
        .as_ref()
        .map(|abort| json!({ "message": abort.reason, "explanation": outcome.explanation }));
    let rounds: Vec<Value> = (0..outcome.rounds.len())
        .map(|index| round_to_json(results, index))
        .collect();
    let incidents = outcome.incidents.iter().map(|incident| json!(incident));
    let check_findings = outcome.findings.iter().map(finding_to_json);
    let findings: Vec<Value> = incidents.chain(check_findings).collect();

    let report = json!({
        "version": FORMAT_VERSION,
        "status": outcome.status(),
        "seed": outcome.seed,
        "seconds": outcome.duration.as_secs_f64(),
        "error": error,
        "rounds": rounds,
        "findings": findings,
        "counters": outcome.counters,
    });
    Ok(serde_json::to_string_pretty(&report)? + "\n")
}
