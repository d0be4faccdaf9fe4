// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The kernel's own users of verbs, its *clients*, on the RoCE device: NFS, iSER, SRP and RDS. Each
//! runs between two guests, with its server on guest1. `samples/clients` has the scripts that set
//! them up, and `tools/tests/guest/clients.sh` has the scenarios.
//!
//! The *debug kernel* is Ferry's build of Linux with KASAN, lockdep and the like. CFI is the
//! kernel's control-flow integrity.

use crate::{
    builds,
    runner::{Plan, add_tests},
    support::{Run, ferry_run, in_guests},
};

/// The servers and tools that NFS and iSER need. With one list for both, the guests' root file
/// system is built only once.
const PACKAGES: &str = "--package nfs-kernel-server --package open-iscsi";

/// Lists of the scenarios of `tools/tests/guest/clients.sh`.
const TRANSFER_ONLY: &[&str] = &["transfer"];
const WITH_FAULTS: &[&str] = &["transfer", "link_down", "reset"];

struct Client {
    /// The client's part of the tests' names.
    name: &'static str,
    /// The client's name in `samples/clients`.
    sample: &'static str,
    /// The client's options of `ferry run`.
    options: &'static str,
}

const CLIENTS: &[Client] = &[
    Client {
        name: "nfs3",
        sample: "nfs",
        options: "--env VERSION=3",
    },
    Client {
        name: "nfs4",
        sample: "nfs",
        options: "",
    },
    Client {
        name: "iser",
        sample: "iser",
        options: "",
    },
    Client {
        name: "srp",
        sample: "srp",
        options: "",
    },
    Client {
        name: "rds",
        sample: "rds",
        options: "",
    },
];

impl Client {
    /// Runs the scenarios in one boot, and prints how each has ended.
    fn run(&self, options: &str, scenarios: &[&str]) {
        let packages = match self.sample {
            "nfs" | "iser" => PACKAGES,
            _ => "",
        };
        // `SIZE` is the amount of data in a transfer. A later `--env` overrides it.
        let outcome = ferry_run(&format!(
            "--guests 2 --share . --env SIZE=4M {packages} {options} {}",
            self.options
        ))
        .args(["tools/tests/guest/clients.sh", self.sample])
        .args(scenarios)
        .succeed();
        assert_eq!(outcome.stdout_lines().len(), scenarios.len(), "{outcome}");
        print!("{}", outcome.stdout);
    }
}

/// SRP and RDS, the clients that need no package, work when run as the manual shows.
fn srp_and_rds() {
    let options = "--device roce --guests 2 --share samples/clients --env SIZE=1M --fail-fast";
    in_guests(options, "./run.sh srp && ./run.sh rds")
        .expect_status(0)
        .expect_exact_stdout("srp: verified\nrds: verified\n");
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(plan, "clients", [srp_and_rds]);
}

/// Adds this file's tests of `make stress PART=clients`.
pub(crate) fn stress(plan: &mut Plan) {
    for client in CLIENTS {
        let group = format!("stress/clients/{}", client.name);
        plan.test(&format!("{group}/link_down_and_reset"), || {
            client.run("--device roce", WITH_FAULTS)
        });
        plan.test(&format!("{group}/rxe_serves"), || {
            client.run("--device roce,rxe", TRANSFER_ONLY)
        });
        plan.test(&format!("{group}/rxe_is_the_client"), || {
            // `--device` lists a device for each guest: guest0 connects, and guest1 serves.
            // `NIC_GUEST` is the number of the guest with Ferry's device.
            client.run("--device rxe,roce --env NIC_GUEST=1", TRANSFER_ONLY);
        });
    }
}

/// Adds a client's test on the debug kernel with CFI. The test builds that kernel.
fn add_on_cfi_kernel(plan: &mut Plan, client: &'static Client) {
    // On a busy host the NFS client loses a race in ib_cm, so these tests run alone. See
    // `Documentation/guides/kernel-clients.rst`.
    plan.test_alone(&format!("stress/clients/{}/checked", client.name), || {
        builds::build_cfi();
        client.run(
            &format!("--device roce {} --env SIZE=1M", builds::CFI_KERNEL),
            WITH_FAULTS,
        );
    });
}

/// Adds this file's tests of `make stress PART=cfi-nfs`.
pub(crate) fn stress_cfi_nfs(plan: &mut Plan) {
    for client in CLIENTS.iter().filter(|client| client.sample == "nfs") {
        add_on_cfi_kernel(plan, client);
    }
}

/// Adds this file's tests of `make stress PART=cfi-others`.
pub(crate) fn stress_cfi_others(plan: &mut Plan) {
    for client in CLIENTS.iter().filter(|client| client.sample != "nfs") {
        add_on_cfi_kernel(plan, client);
    }
}
