# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# For a device with --set page-budget=1024, reorder=off and a long peer-timeout-ms.

# shellcheck source=peers.sh
. tools/tests/guest/peers.sh

case_page_budget() { verbs reach_page_budget; }

case_order_is_kept_on_request() {
	expect "overtakings" "$(verbs count_overtaking)" 0
	both_run ' 0 were overtaken' build/samples/srd_transfer
}

case_err_8_peer_is_reset() { verbs peer_is_reset; }
