# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# The kernel patches its code under a CPU that is running it.

REPAIRS=/sys/module/ferry_retranslate/parameters/repairs

# Without ferry_retranslate, each repair would have been an oops.
case_code_is_patched_under_a_running_cpu() {
	local end=$((SECONDS + $(rounds 2 1200)))
	taskset -c 1 sh -c 'while :; do echo; done | cat >/dev/null' &
	taskset -cp 0 $BASHPID
	while ((SECONDS < end && $(<$REPAIRS) < 3)); do
		for _ in {1..10}; do
			echo 1 >/proc/sys/kernel/sched_schedstats
			echo 0 >/proc/sys/kernel/sched_schedstats
		done
	done
	[ -z "${STRESS-}" ] || (($(<$REPAIRS) > 0)) || die "no translation went stale"
}
