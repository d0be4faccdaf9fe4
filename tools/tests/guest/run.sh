#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# run.sh FILE:NAME...: runs test cases on guest0, which reaches the other guests through ferry-rsh.
#
# A case is a function case_NAME of the script FILE, or a TEST(NAME) of the verbs program if FILE is
# a C file. A script's case ends at its first command that fails, and runs after the script's
# function set_up_case, if there is one. A case also fails if it leaves RDMA objects or pinned pages
# behind.
#
# The results are KTAP, under the names FILE:NAME. The first case that fails has its output printed
# as diagnostic lines, and ends the run.
#
# Starting a program takes an emulated CPU longer than most cases do, so this script starts few.
#
# The verbs program is that of tools/tests/verbs, ferry-rsh is a remote shell between guests, and
# $FERRY_RANK is the guest's number.
set -u
if [ "$FERRY_RANK" != 0 ]; then
	exit 0
fi
# shellcheck source=lib.sh
. tools/tests/guest/lib.sh

CASE_LOG=/tmp/log

# run_case FILE:NAME: runs in a subshell.
run_case() {
	local case_file=${1%:*} case_name=${1#*:}
	if [[ $case_file = *.c ]]; then
		exec verbs "$case_name"
	fi
	set -e -o pipefail -o errtrace
	trap 'echo "line $LINENO of ${BASH_SOURCE[0]} failed: $BASH_COMMAND" >&2' ERR
	# shellcheck source=/dev/null
	. "$case_file"
	if declare -F set_up_case >/dev/null; then
		set_up_case
	fi
	"case_$case_name"
}

# Reads each case's process group as the case starts. Kills that group unless a second line, which
# marks the case's end, follows within the timeout: $CASE_TIMEOUT seconds, or else 900, or 3000 if
# $STRESS is set.
watchdog() {
	local group seconds=${CASE_TIMEOUT:-$(quick_or_stress 900 3000)}
	while read -r group; do
		if ! read -r -t "$seconds" _; then
			kill -KILL -- "-$group"
		fi
	done
}

# Sets $resources to a description of the pinned pages, of ib_core's objects and of the device's.
# Fails unless each source has answered, since two empty answers would compare equal.
count_resources() {
	local pin_counts=$'nr_foll_pin_acquired ([0-9]+)\nnr_foll_pin_released ([0-9]+)' text
	# Each CPU keeps a part of the counts to itself until it is asked.
	if [ -e /proc/sys/vm/stat_refresh ]; then
		echo 1 >/proc/sys/vm/stat_refresh
	fi
	read -r -d '' text </proc/vmstat
	[[ $text =~ $pin_counts ]] || return 1
	resources="pinned $((BASH_REMATCH[1] - BASH_REMATCH[2]))"$'\n'
	# A case makes this file if it kills the emulated device, whose objects then cannot be
	# counted.
	if [ -e "$DEVICE_GONE" ]; then
		return 0
	fi

	text=$(rdma -dd resource) || return 1
	[[ $text = *" qp "* ]] || return 1
	# This drops the device's index and name, since binding the driver again changes the index.
	resources+=${text#*: *: }$'\n'
	if [ "$DEVICE" = rxe ]; then
		return 0
	fi

	text=$(ferry ctl objects --count --guest 0) || return 1
	[[ $text = *" qp "* ]] || return 1
	resources+=$text
}

# Whether the resources are those that were counted before the first case.
is_back_to_baseline() {
	count_resources || return 1
	if [ -e "$DEVICE_GONE" ]; then
		# Only the pinned pages can still be counted.
		[[ $baseline = "$resources"* ]]
	else
		[ "$resources" = "$baseline" ]
	fi
}

# run_and_check_case FILE:NAME: sets $status to the case's exit status, or to "leak".
run_and_check_case() {
	local id=$1 group
	# With job control the case gets a process group, which holds whatever it leaves running.
	set -m
	run_case "$id" >$CASE_LOG 2>&1 </dev/null {watchdog_fd}>&- &
	group=$!
	set +m
	echo $group >&$watchdog_fd
	wait $group
	status=$?
	echo >&$watchdog_fd
	kill -KILL -- -$group

	if [ $status = 0 ] && ! eventually is_back_to_baseline; then
		diff <(echo "$baseline") <(echo "$resources") >>$CASE_LOG
		status=leak
	fi
}

count_resources || die "cannot count the pinned pages and the RDMA objects"
baseline=$resources
exec {watchdog_fd}> >(watchdog >/dev/null 2>&1)

echo "KTAP version 1"
echo "1..$#"
case_number=0
for case_id; do
	case_number=$((case_number + 1))
	# Standard error is dropped. There bash would report each killed job, and `kill` would
	# complain of a group that is already empty.
	run_and_check_case "$case_id" 2>/dev/null
	if [ "$status" != 0 ]; then
		tail -n 40 $CASE_LOG | awk '{ print "# " $0 }'
		echo "# status $status"
		echo "not ok $case_number $case_id"
		exit 1
	fi
	echo "ok $case_number $case_id"
done
