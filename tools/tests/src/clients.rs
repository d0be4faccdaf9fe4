// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The kernel's clients in `samples/clients`, on Debian's kernel and under the checkers.

use crate::{builds, ferry::script, plan::Plan};

const PACKAGES: &str = "--package nfs-kernel-server --package open-iscsi";
/// Each test's name, its client, and its options.
const CLIENTS: [(&str, &str, &str); 5] = [
    ("nfs3", "nfs", "--env VERSION=3"),
    ("nfs4", "nfs", ""),
    ("iser", "iser", ""),
    ("srp", "srp", ""),
    ("rds", "rds", ""),
];

const DISTURBANCES: &str = "transfer cut fence";

fn trials(client: &str, options: &str, trials: &str) {
    let packages = if ["nfs", "iser"].contains(&client) {
        PACKAGES
    } else {
        ""
    };
    let options = format!("--guests 2 --share . --env SIZE=4M {packages} {options}");
    let result = script(
        &options,
        &format!("tools/tests/guest/clients.sh {client} {trials}"),
    );
    let result = result.expect_status(0);
    assert_eq!(
        result.out.lines().count(),
        trials.split(' ').count(),
        "{result}"
    );
    print!("{}", result.out);
}

/// The two that need no package, through the samples' own script.
pub(crate) fn plan(plan: &mut Plan) {
    plan.test("clients/srp_and_rds", || {
        let options = "--device roce --guests 2 --share samples/clients --env SIZE=1M --fail-fast";
        let result = script(options, "./run.sh srp && ./run.sh rds").expect_status(0);
        assert_eq!(result.out, "srp: verified\nrds: verified\n");
    });
}

pub(crate) fn stress(plan: &mut Plan) {
    for (name, client, own) in CLIENTS {
        for (kind, options, list) in [
            ("disturbed", "--device roce", DISTURBANCES),
            ("rxe_serves", "--device roce,rxe", "transfer"),
            (
                "rxe_is_the_client",
                "--device rxe,roce --env NIC_GUEST=1",
                "transfer",
            ),
        ] {
            let test = move || trials(client, &format!("{options} {own}"), list);
            plan.test(&format!("stress/clients/{name}/{kind}"), test);
        }
    }
}

/// This builds the kernel with CFI.
fn checked(plan: &mut Plan, wanted: fn(&str) -> bool) {
    for (name, client, own) in CLIENTS.into_iter().filter(|(_, client, _)| wanted(client)) {
        // On a busy host the NFS client loses a race in ib_cm; see Documentation/guides/kernel-clients.rst.
        plan.test_alone(&format!("stress/clients/{name}/checked"), move || {
            builds::build_cfi();
            let options = format!("--device roce {} --env SIZE=1M {own}", builds::CFI);
            trials(client, &options, DISTURBANCES);
        });
    }
}

pub(crate) fn stress_cfi_nfs(plan: &mut Plan) {
    checked(plan, |client| client == "nfs");
}

pub(crate) fn stress_cfi_others(plan: &mut Plan) {
    checked(plan, |client| client != "nfs");
}
