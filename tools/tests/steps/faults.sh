# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/faults.rs. prelude.sh runs before
# each step. A function named guest_... runs in each guest.
#
# `ferry ctl fault` tells the emulated device to misbehave.

# Stands in for the guest's `ferry`, and drops `ferry ctl fault` for admin and completion faults.
ferry_without_injection() {
	# In `ferry ctl fault FAULT`, $3 is the fault.
	case ${3-} in
	admin-* | completion-*) exit 0 ;;
	esac
	exec /usr/local/bin/ferry "$@"
}

# guest_runs_cases_without_injection FILE:NAME...: prints the line in which each case complains.
guest_runs_cases_without_injection() {
	local test_case
	# /usr/local/sbin comes before /usr/local/bin in $PATH, so this script hides the real
	# command.
	{
		echo '#!/bin/bash'
		as_script ferry_without_injection
	} >/usr/local/sbin/ferry
	chmod +x /usr/local/sbin/ferry

	# shellcheck source=../guest/lib.sh
	. tools/tests/guest/lib.sh
	for test_case; do
		# The case before may have failed while the driver was unbound.
		rebind
		tools/tests/guest/run.sh "tools/tests/guest/$test_case" | grep 'was not injected'
	done
}
