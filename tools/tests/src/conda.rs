// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Today's rdma-core, libfabric, UCX and MPIs on EFA, in conda-forge's pinned builds.
//!
//! Without `micromamba` these tests are skipped.

use crate::{
    ferry::{self, outcome, under_both},
    plan::Plan,
    suite::Suite,
};
use std::{path::Path, process::Command, sync::OnceLock};

/// The two MPIs cannot share an environment. Each program finds its libraries beside it.
const SET_UP: &str = r#"
    common="rdma-core=65.0 libfabric=2.6.0 ucx=1.22.0"
    for mpi in openmpi=5.0.11 mpich=5.0.2; do
        prefix=$PWD/build/conda/${mpi%=*}
        if [ "$(cat "$prefix/made" 2>/dev/null)" != "$prefix $common $mpi" ]; then
            rm -rf "$prefix"
            micromamba create -q -y -p "$prefix" -c conda-forge $common $mpi
            echo "$prefix $common $mpi" >"$prefix/made"
        fi
    done
    build/ferry toolchain --guest-root -- make -s -f tools/tests/conda/Makefile
"#;

const VERBS: &str = "build/conda/openmpi/bin/verbs";
/// libfabric pins tens of megabytes for each process.
const TWO: &str = "--guests 2 --memory 2G";
/// With these the device has all that any generation has.
const EVERYTHING: &str = "--set in-order-128=on --set wide-ids=on";
const FEW_LIBRARIES: &[&str] = &["libfabric_efa", "libfabric_efa_direct"];

/// What a program is offered by each profile, and what happens if it asks for more.
const OFFERS: [(&str, &str); 4] = [
    (
        "efa0",
        "caps=0x26 inline=32 in_order=0 wide_ids=0 counters=0 create_counter=EINVAL inline_write=EOPNOTSUPP",
    ),
    (
        "efa1",
        "caps=0x3f inline=32 in_order=1 wide_ids=0 counters=0 create_counter=EINVAL inline_write=EOPNOTSUPP",
    ),
    (
        "efa2",
        "caps=0x7f inline=80 in_order=0 wide_ids=0 counters=256 create_counter=0 inline_write=0",
    ),
    (
        "efa3",
        "caps=0x7f inline=80 in_order=0 wide_ids=0 counters=256 create_counter=0 inline_write=0",
    ),
];

pub(crate) fn set_up() {
    static DONE: OnceLock<()> = OnceLock::new();
    DONE.get_or_init(|| drop(ferry::shell(Path::new(""), SET_UP)));
}

fn suite(name: &str, options: &str) -> Suite {
    Suite::new(name, options)
        .environment(&format!("VERBS={VERBS}"))
        .after(set_up)
}

fn verbs(name: &str, options: &str) -> Suite {
    suite(name, &format!("{EVERYTHING} {options}")).files(&["conda/efa.c"])
}

fn offers(plan: &mut Plan, start: &str, (profile, expected): (&'static str, &'static str)) {
    plan.test(&format!("{start}/offers/{profile}"), move || {
        set_up();
        let answers = under_both(|driver| {
            let mut run = ferry::run(&format!("--share . --driver {driver} --profile {profile}"));
            outcome(run.args([VERBS, "offers"])).expect_status(0).out
        });
        assert_eq!(answers.each_ref().map(|it| it.trim_end()), [expected; 2]);
    });
}

pub(crate) fn if_possible(plan: &mut Plan, add: impl FnOnce(&mut Plan)) {
    match Command::new("micromamba").arg("--version").output() {
        Ok(_) => add(plan),
        Err(_) => plan.skip("micromamba is not installed", add),
    }
}

pub(crate) fn plan(plan: &mut Plan) {
    if_possible(plan, |plan| {
        verbs("conda/ferry", TWO)
            .cases("guest/conda.sh", FEW_LIBRARIES)
            .add_to(plan);
        offers(plan, "conda", OFFERS[2]);
        verbs("conda/efa", "--driver efa").add_to(plan);
    });
}

pub(crate) fn stress(plan: &mut Plan) {
    if_possible(plan, |plan| {
        OFFERS
            .into_iter()
            .for_each(|row| offers(plan, "stress/conda", row));
        suite("stress/conda/libraries", &format!("{TWO} --timeout 3600"))
            .files(&["guest/conda.sh"])
            .add_to(plan);
        verbs("stress/conda/debug", "--kernel debug")
            .files(&["verbs/features.c", "verbs/efa_features.c"])
            .cases("guest/last_faults.sh", &["no_memory_was_leaked"])
            .add_to(plan);
    });
}
