# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/comparison.rs. prelude.sh runs before
# each step. A function named guest_... runs in each guest.

guest_describes_the_device() {
	# This uses what the device advertises, and prints a summary of those features.
	build/tests/verbs adapt
	ibv_devinfo -v
	# The counters' names, without their values.
	rdma statistic | grep -o '[a-z_]*' | xargs
}
