# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for the state of a RoCE port. The tool runs its two commands, and expects an event after each.

case_interface_goes_down() { verbs port_events "ip link set eth0 down" "ip link set eth0 up"; }
case_link_is_cut() { verbs port_events "ferry ctl fault link-down" "ferry ctl fault link-up"; }
