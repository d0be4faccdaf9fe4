# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The steps of src/pyverbs.rs.

guest_runs_tests_of_new_rdma_core() {
	dpkg --compare-versions "$(dpkg-query -W -f '${Version}' libibverbs1)" gt 65~
	tools/tests/guest/pyverbs.sh
}
