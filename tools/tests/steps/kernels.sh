# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/kernels.rs. prelude.sh runs before
# each step. A function named guest_... runs in each guest.
#
# $FERRY_RANK is the guest's number. ferry-rsh runs a command in another guest.

guest_uses_ferry_and_prints_its_release() {
	# This is an arbitrary test of tools/tests/verbs, which shows that the device moves data.
	build/tests/verbs immediate_data
	test -d /sys/module/ferry
	uname -r
}

guest_shows_cpu_and_peers_devices() {
	grep -m 1 Nehalem /proc/cpuinfo
	ferry-rsh "guest$((1 - FERRY_RANK))" ibv_devices
}

# Prints each interface's state, and then the number of their link-local routes. The states are read
# without starting a program, which would give the kernel more time to bring the interfaces up.
guest_shows_links_and_routes() {
	local file state
	for file in /sys/class/net/eth*/operstate; do
		read -r state <"$file"
		echo "$state"
	done
	# The file has a route's address, and then its prefix length in hexadecimal: 80 is /128.
	grep -Ec '^fe80[0-9a-f]{28} 80 .* eth[0-9]$' /proc/net/ipv6_route
}
