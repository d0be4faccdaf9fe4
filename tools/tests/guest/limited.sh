# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# For a device with --set page-budget=1024, reorder=off and a long peer-timeout-ms.

case_page_budget() { verbs reach_page_budget; }

case_order_is_kept_on_request() {
	expect "overtakings" "$(verbs count_overtaking)" 0
	ferry-rsh guest1 build/samples/srd_transfer </dev/null &
	build/samples/srd_transfer | grep ' 0 were overtaken'
	wait $!
}

case_err_8_peer_is_reset() { verbs peer_is_reset; }
