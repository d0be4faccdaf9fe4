// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The tests of each make target, and of each part of `make stress`.
//!
//! The *debug kernel* is Ferry's build of Linux with KASAN, lockdep and the like. A *plan* is the
//! list of tests that the runner is to run.

use crate::{
    builds, bundle, capture, check, clients, cluster, command, comparison, conda, confinement, efa,
    faults, hostile, hosts, install, isolation, kernels, kvm, leak_check, make, mirrors, no_kernel,
    packages, packets, pyverbs, recipes, robustness, roce, roots, runner::Plan, scripting, secrets,
    shares, units,
};

/// Tests that may run at the same time.
#[derive(Clone, Copy)]
pub(crate) struct TestSet {
    /// Names the set's file in `build/tests/durations`. For a part of `make stress`, it is also the
    /// value of `PART`.
    pub(crate) name: &'static str,
    /// Each function adds tests of one module to a plan.
    pub(crate) groups: &'static [fn(&mut Plan)],
}

const fn set(name: &'static str, groups: &'static [fn(&mut Plan)]) -> TestSet {
    TestSet { name, groups }
}

/// `make test`, which must stay within 15 minutes on 2 cores, and cannot build a kernel.
pub(crate) const TEST: TestSet = set(
    "test",
    &[
        units::plan_host,
        no_kernel::plan,
        kernels::plan,
        mirrors::plan,
        packages::plan,
        roots::plan,
        command::plan,
        shares::plan,
        confinement::plan,
        kvm::plan,
        secrets::plan,
        leak_check::plan,
        robustness::plan,
        scripting::plan,
        cluster::plan,
        check::plan,
        clients::plan,
        make::plan,
        install::plan,
        bundle::plan,
        recipes::plan,
        hosts::plan,
        efa::plan,
        conda::plan,
        roce::plan,
        packets::plan,
        capture::plan,
        comparison::plan,
        isolation::plan,
        pyverbs::plan,
    ],
);

/// `make quick`, which cannot build a kernel either.
pub(crate) const QUICK: TestSet = set(
    "quick",
    &[units::plan_host, command::quick, efa::quick, roce::quick],
);

/// `make test-debug`: the fault tests, and the other short tests that need the debug kernel.
pub(crate) const DEBUG: TestSet = set(
    "debug",
    &[
        units::plan_kunit,
        faults::plan,
        hostile::plan,
        isolation::debug,
        kernels::debug,
    ],
);

/// `make compare-faults`: the fault tests under the kernel's C driver, which fails some of them.
pub(crate) const C_DRIVER: TestSet = set("c-driver", &[faults::under_c_driver]);

/// `make test-arm64`.
pub(crate) const ARM64: TestSet = set("arm64", &[builds::arm64]);

/// `make test-cfi`.
pub(crate) const CFI: TestSet = set("cfi", &[builds::cfi]);

/// `make test-patches`.
pub(crate) const PATCHES: TestSet = set("patches", &[builds::patches]);

/// The parts of `make stress`. Each must stay under 30 minutes on 2 cores, and has a row in the
/// table of parts in `Documentation/internals/development.rst`.
pub(crate) const STRESS: &[TestSet] = &[
    set("efa", &[efa::stress, comparison::stress]),
    set("roce", &[roce::stress, packets::stress]),
    set("libraries", &[conda::stress, pyverbs::stress]),
    set("check", &[check::stress]),
    set("check-cost", &[check::stress_slowdown]),
    set("clients", &[clients::stress]),
    set("cfi-nfs", &[clients::stress_cfi_nfs]),
    set("cfi-others", &[clients::stress_cfi_others]),
    set("faults-efa", &[faults::stress_efa]),
    set("faults-roce", &[faults::stress_roce]),
    set("faults-roce-only", &[faults::stress_roce_only]),
    set("soak", &[faults::stress_soak]),
    set("kills", &[faults::stress_kills]),
    set("bystander", &[isolation::stress]),
    set("boots", &[kernels::stress]),
    set("boot-time", &[kernels::stress_boot_time]),
    set("command", &[robustness::stress, scripting::stress]),
    set("roots", &[roots::stress]),
    set(
        "install",
        &[install::stress, packages::stress, recipes::stress],
    ),
    set("hosts", &[hosts::stress]),
    set("snapshot", &[mirrors::stress]),
    set("kvm", &[kvm::stress]),
    set("dkms", &[packages::dkms]),
];

/// Finds a part of `make stress`. The error lists all parts.
pub(crate) fn stress_part(name: &str) -> Result<TestSet, String> {
    if let Some(part) = STRESS.iter().find(|part| part.name == name) {
        return Ok(*part);
    }
    let names: Vec<&str> = STRESS.iter().map(|part| part.name).collect();
    Err(format!(
        "there is no part '{name}'; the parts are {}",
        names.join(", ")
    ))
}
