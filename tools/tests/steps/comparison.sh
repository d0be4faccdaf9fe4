# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The steps of src/comparison.rs.

guest_describes_the_device() {
	build/tests/verbs adapt
	ibv_devinfo -v
	# The counters' names, without their values.
	rdma statistic | grep -o '[a-z_]*' | xargs
}
