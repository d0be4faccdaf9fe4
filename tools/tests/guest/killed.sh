# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The case for what is left after `ferry ctl kill`, which ends the device's process. It must be the
# last of its boot.

device_has_stopped_answering() { ! ferry ctl counters; }

# With RoCE NICs, the device's process is also the switch of the guests' Ethernet.
case_ethernet_outlives_the_device() {
	touch "$DEVICE_GONE"
	ferry ctl kill
	eventually device_has_stopped_answering
	# A process that was about to end would have done so after this.
	sleep 1
	expect_equal "the other guest's name" "$(timeout 60 ferry-rsh guest1 hostname </dev/null)" guest1
}
