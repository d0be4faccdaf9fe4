// SPDX-License-Identifier: GPL-2.0

//! The black-box tests of EFA. The C driver passing them shows that the device is not bent to suit
//! ours.

use crate::{plan::Plan, suite::Suite};

const LIMITED: &str =
    "--guests 2 --set page-budget=1024 --set reorder=off --set peer-timeout-ms=60000";

pub(crate) fn plan(plan: &mut Plan) {
    for driver in ["ferry", "efa"] {
        let suite = |name: &str, options: &str| {
            Suite::new(&format!("{driver}/{name}"), &format!("--driver {driver} {options}"))
                .environment(&format!("EXPECTED_DRIVER={driver}"))
        };
        suite("verbs", "")
            .files(&["verbs/features.c", "verbs/efa_features.c", "verbs/efa_errors.c"])
            .cases("verbs/memory.c", &["page_lists", "access_matrix"])
            .add_to(plan);
        suite("behaviour", "--guests 2").files(&["guest/behaviour.sh"]).add_to(plan);
        suite("programs", "--guests 2").files(&["guest/programs.sh"]).add_to(plan);
        // The C driver has no part in the data path, which is all that the doorbell mode changes.
        if driver == "ferry" {
            suite("poll", "--guests 2 --doorbell poll")
                .files(&["verbs/features.c", "verbs/efa_features.c", "verbs/efa_errors.c"])
                .files(&["guest/kernel_verbs.sh", "guest/programs.sh"])
                .add_to(plan);
        }
        let limited = suite("limited", LIMITED).files(&["guest/limited.sh"]);
        if driver == "ferry" {
            limited.add_to(plan);
            suite("kernel_verbs", "--guests 2").files(&["guest/kernel_verbs.sh"]).add_to(plan);
        } else {
            // It takes a fatal error, after which the C driver cannot close a file without a WARN.
            limited.without("err_8_peer_is_reset").add_to(plan);
        }
    }
}
