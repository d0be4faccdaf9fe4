# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/units.rs. prelude.sh runs before each
# step. A function named guest_... runs in each guest.

# cargo_test FILTER...: runs the unit tests of all packages in tools.
cargo_test() {
	# libferry is built against the source of the guests' rdma-core.
	local rdma_core
	rdma_core=$(build/ferry path root-files)/usr/src/rdma-core
	exec build/ferry toolchain --read-only "$rdma_core" /usr/src/rdma-core -- \
		env -C tools cargo test --locked --release --no-fail-fast --workspace --tests -- "$@"
}

# guest_runs_kunit DIR: loads DIR/ferry.ko, whose suites run as it loads, and prints their KTAP.
guest_runs_kunit() {
	local module_dir=$1
	# This lets KUnit run all suites of the module that is loaded next.
	printf '*' >/sys/module/kunit/parameters/filter_glob
	rmmod ferry
	insmod "$module_dir/ferry.ko"
	cat /sys/kernel/debug/kunit/{ferry,rdma}*/results
}
