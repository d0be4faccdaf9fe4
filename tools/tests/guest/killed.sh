# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The case for what is left after `ferry ctl kill`, which makes the emulated NICs vanish. The case
# must be the last of its boot.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh. The
# device's process is the host process that emulates the NICs.

device_has_stopped_answering() { ! ferry ctl counters; }

# With RoCE NICs, the device's process is also the switch of the guests' Ethernet, so it must
# outlive the kill.
case_ethernet_outlives_the_device() {
	# This tells run.sh not to ask the device for its objects afterwards.
	touch "$DEVICE_GONE"
	ferry ctl kill
	eventually device_has_stopped_answering
	# If the kill wrongly ended the whole process, the switch would be gone within a second.
	sleep 1
	expect_equal "the other guest's name" "$(timeout 60 ferry-rsh guest1 hostname </dev/null)" guest1
}
