#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# reboot.sh under_load|during_blocked_removal: reboots the guest at a bad moment for the driver.
# tools/tests/src/faults.rs checks the outcome.
#
# start_tool, of lib.sh, runs a helper program of tools/tests/verbs in the background, and sets
# $TOOL_PID.
set -eu
# shellcheck source=lib.sh
. tools/tests/guest/lib.sh

under_load() {
	# This starts endless traffic from a test module in the kernel.
	start_kernel_load
	start_tool leave_work_behind
	start_tool steady_traffic
}

# A process that stays in a verb keeps ib_core from unregistering the device.
during_blocked_removal() {
	local unbinder
	start_tool stay_in_a_verb
	# This tool is given the process of stay_in_a_verb, which it kills at its end.
	start_tool deregister_during_removal "$TOOL_PID"
	unbind &
	unbinder=$!
	wait "$TOOL_PID"
	wait "$unbinder"
	bind

	# This time the driver itself unregisters the device, to restart it after a reset. The stuck
	# process keeps the unregistration from ever ending.
	start_tool stay_in_a_verb
	# This tool injects a fault after which the driver has to reset the device.
	verbs reset_takes_the_port_down
	eventually test ! -e /sys/class/infiniband_verbs/uverbs0
}

moment=$1
"$moment"
# This is reboot(RB_AUTOBOOT). The guests have no reboot command.
python3 -c 'import ctypes; ctypes.CDLL(None).reboot(0x01234567)'
