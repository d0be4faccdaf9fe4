# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/pyverbs.rs. prelude.sh runs before
# each step. A function named guest_... runs in each guest.

guest_runs_tests_of_new_rdma_core() {
	# rdma-core must be version 65 or later.
	dpkg --compare-versions "$(dpkg-query -W -f '${Version}' libibverbs1)" gt 65~
	tools/tests/guest/pyverbs.sh
}
