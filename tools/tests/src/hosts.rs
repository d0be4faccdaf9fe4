// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Setup on the hosts that users have. Each test imposes its host's restrictions, shows that they
//! hold, and then sets Ferry up from a fresh checkout, with nothing downloaded or built yet.
//!
//! *Setup* is Ferry's download and build, on first use, of all that its guests need. The tests run
//! on a *private host*, a throwaway overlay of the real one, where the *tester* is an ordinary user
//! who owns the checkout. The names that `Host::run` is given are functions of
//! `tools/tests/steps/hosts.sh`.

mod private;
mod unsuitable;

pub(crate) use unsuitable::plan;

use crate::{runner::Plan, support::Outcome};
// `User::Root` is the superuser, and `User::ContainerRoot` has only Docker's capabilities.
use private::{Host, User, on_a_private_host};

/// Runs `make demo`, which sets Ferry up and runs perftest. `t_typical` is a column of its results.
#[track_caller]
fn make_demo(host: &Host, user: User) -> Outcome {
    host.run(user, "make_demo")
        .expect_stdout("driver: ferry")
        .expect_stdout("Connection type : SRD")
        .expect_stdout("t_typical")
}

#[track_caller]
fn build_and_run_a_sample(host: &Host, user: User) {
    host.run(user, "build_and_run_a_sample")
        // The sample sends 2000 messages.
        .expect_stdout("verified 2000 messages");
}

/// Uses `--package jq` in a guest and in `ferry exec`, where jq prints 6 * 7 and 6 * 8.
#[track_caller]
fn add_a_package(host: &Host, user: User) {
    host.run(user, "use_jq").expect_exact_stdout("42\n48\n");
}

#[track_caller]
fn expect_only_the_testers_files(host: &Host) {
    host.run(User::Root, "list_files_of_other_owners")
        .expect_exact_stdout("");
}

/// The guests of `user` read and change a file that only the tester may open.
#[track_caller]
fn share_the_testers_file(host: &Host, user: User) {
    host.run(User::Tester, "make_private_file");
    host.run(user, "change_private_file_in_a_guest");
    host.run(User::Root, "print_and_remove_private_file")
        .expect_exact_stdout("read\nwritten\n");
}

/// The user may make namespaces and has no sudo. `/tmp` is small, and the user's cargo
/// configuration would break a build that read it.
fn user_with_namespaces(host: &Host) {
    host.run(User::Root, "set_up_host_with_namespaces");
    host.run(User::Tester, "write_broken_cargo_configuration");
    host.run(User::Tester, "check_host_with_namespaces");

    make_demo(host, User::Tester).expect_no_stderr("sudo");
    build_and_run_a_sample(host, User::Tester);
    add_a_package(host, User::Tester);
    expect_only_the_testers_files(host);
}

/// The user cannot make namespaces, so setup uses sudo and says why. Guests then boot without sudo.
fn user_with_sudo(host: &Host) {
    host.run(User::Root, "set_up_host_with_sudo");
    host.refuse_user_namespaces();
    host.run(User::Tester, "check_host_with_sudo");

    let first_demo = make_demo(host, User::Tester);
    let gives_the_reason = |line: &str| line.contains("sudo") && line.contains("user namespaces");
    assert!(
        first_demo.stderr.lines().any(gives_the_reason),
        "{first_demo}"
    );
    add_a_package(host, User::Tester);
    expect_only_the_testers_files(host);

    host.run(User::Root, "take_sudo_away");
    host.run(User::Tester, "check_no_sudo");
    make_demo(host, User::Tester).expect_no_stderr("sudo");
    build_and_run_a_sample(host, User::Tester);
    add_a_package(host, User::Tester);
}

/// The checkout is the tester's. The root user sets Ferry up from it in a container, and then
/// builds it outside the container too.
fn root_in_a_container(host: &Host) {
    host.run(User::Root, "remove_setup_tools");
    host.in_a_container(|container| {
        container.run(User::ContainerRoot, "check_container");
        make_demo(container, User::ContainerRoot);
        build_and_run_a_sample(container, User::ContainerRoot);
        share_the_testers_file(container, User::ContainerRoot);
        add_a_package(container, User::ContainerRoot);
    });

    // Outside the container, setup can make namespaces, and so runs its compilers under bubblewrap
    // and not in a chroot. Changing the sources makes it compile again.
    host.run(User::Tester, "change_sources");
    make_demo(host, User::Root);
    build_and_run_a_sample(host, User::Root);
    share_the_testers_file(host, User::Root);
}

fn add_private_host_tests(plan: &mut Plan) {
    plan.test("stress/hosts/user_with_namespaces", || {
        on_a_private_host(user_with_namespaces)
    });
    plan.test("stress/hosts/user_with_sudo", || {
        on_a_private_host(user_with_sudo)
    });
    plan.test("stress/hosts/root_in_a_container", || {
        on_a_private_host(root_in_a_container)
    });
}

/// Adds this file's tests of `make stress PART=hosts` to `plan`, the runner's list of tests.
pub(crate) fn stress(plan: &mut Plan) {
    if rustix::process::geteuid().is_root() {
        add_private_host_tests(plan);
    } else {
        plan.skip("only root can make other users", add_private_host_tests);
    }
}
