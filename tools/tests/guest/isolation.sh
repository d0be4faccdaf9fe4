#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# isolation.sh FAULT...: injects each admin fault, and prints what still works for another program,
# the bystander, as "FAULT traffic=0|1 verbs=0|1". See tools/tests/src/isolation.rs.
#
# An admin fault makes the emulated device mishandle one command of its control queue. traffic=1
# means that the bystander's QPs still move data, and verbs=1 that its other verbs still work.
set -eu
# shellcheck source=lib.sh
. tools/tests/guest/lib.sh

# rebind_and_report FAULT: for the commands that only probe and unbind send. Here the bystander is a
# program that starts afterwards.
rebind_and_report() {
	local fault=$1
	rebind 2>/dev/null || true
	if verbs send_write_and_read 2>/dev/null; then
		echo "$fault traffic=1 verbs=1"
	else
		echo "$fault traffic=0 verbs=0"
	fi
}

for fault; do
	case $fault in
	# FAULT ends with op=COMMAND, and these patterns match the commands of probe and unbind.
	# under_fault checks that the device has injected the fault.
	*-feature | *-eq) under_fault "$fault" rebind_and_report "$fault" ;;
	*) verbs bystander "$fault" ;;
	esac
	rebind
done
