# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# What is left after `ferry ctl kill`. It must end its boot.

case_ethernet_outlives_the_device() {
	touch "$DEVICE_GONE"
	ferry ctl kill
	eventually device_is_silent
	# A process that was about to end would have done so by now.
	sleep 1
	expect "the other guest's name" "$(timeout 60 ferry-rsh guest1 hostname </dev/null)" guest1
}

device_is_silent() { ! ferry ctl counters; }
