# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The case for a kernel that patches its code while another CPU runs it. QEMU can then go on running
# its old translation of that code, which the module ferry_retranslate repairs.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.
# `quick_or_stress A B` gives B under `make stress`, and else A.

REPAIR_COUNT=/sys/module/ferry_retranslate/parameters/repairs

# Without ferry_retranslate, each repair would have been an oops. The short form passes even if
# nothing needed a repair.
case_code_is_patched_under_a_running_cpu() {
	local deadline=$((SECONDS + $(quick_or_stress 2 1200)))
	# CPU 1 keeps the scheduler busy, while CPU 0 flips a static key in the scheduler's code.
	taskset -c 1 sh -c 'while :; do echo; done | cat >/dev/null' &
	taskset -cp 0 $BASHPID
	# Three repairs, an arbitrary number, are enough. With fewer, the loop ends at the deadline.
	while ((SECONDS < deadline && $(<$REPAIR_COUNT) < 3)); do
		for _ in {1..10}; do
			echo 1 >/proc/sys/kernel/sched_schedstats
			echo 0 >/proc/sys/kernel/sched_schedstats
		done
	done
	if is_stress; then
		(($(<$REPAIR_COUNT) > 0)) || die "no translation went stale"
	fi
}
