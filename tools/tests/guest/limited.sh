# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for two guests whose EFA has --set page-budget=1024, reorder=off and a long peer-timeout-ms.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.
# `verbs NAME` runs a test or a helper program (a tool) of tools/tests/verbs. page-budget limits the
# pages of all MRs together.

# shellcheck source=peers.sh
. tools/tests/guest/peers.sh

case_page_budget() { verbs reach_page_budget; }

case_order_is_kept_on_request() {
	expect_equal "the number of overtaken messages" "$(verbs count_overtaking)" 0
	# run_sample TEXT PROGRAM: runs the sample in both guests. On guest0 it must print TEXT.
	run_sample ' 0 were overtaken' build/samples/srd_transfer
}

# The 8 in the name is the vendor_err with which a WR completes if the peer's device is reset.
case_err_8_peer_is_reset() { verbs peer_is_reset; }
