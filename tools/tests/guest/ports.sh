# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for the state of a RoCE port. `verbs port_events`, of tools/tests/verbs, runs its two
# commands, and expects an event after each.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.

case_interface_goes_down() { verbs port_events "ip link set eth0 down" "ip link set eth0 up"; }
case_link_is_cut() { verbs port_events "ferry ctl fault link-down" "ferry ctl fault link-up"; }
