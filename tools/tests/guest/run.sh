#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# run.sh FILE:NAME...: runs cases on guest0, which reaches the other guests through ferry-rsh.
#
# A case is a function case_NAME of the script FILE, or a test of the verbs program. It also fails
# if it leaves objects or pinned pages behind. A case that passes prints "ok NAME". The first that
# fails prints its own output with "# " in front, and ends the run.
#
# Starting a program takes an emulated CPU longer than most cases do, so this starts few.
set -u
[ "$FERRY_RANK" = 0 ] || exit 0
# shellcheck source=lib.sh
. tools/tests/guest/lib.sh

# run_case FILE NAME
run_case() {
	[[ $1 = *.sh ]] || exec verbs "$2"
	set -e -o pipefail -o errtrace
	trap 'echo "line $LINENO of ${BASH_SOURCE[0]} failed: $BASH_COMMAND" >&2' ERR
	# shellcheck source=/dev/null
	. "$1"
	"case_$2"
}

# Reads each case's process group as it starts, and kills it unless a line follows in time.
watch_cases() {
	local group limit=${CASE_TIMEOUT:-$(rounds 900 3000)}
	while read -r group; do
		read -r -t "$limit" _ || kill -KILL -- "-$group"
	done
}

# Sets $holdings. It fails unless every source has answered, since two silences would compare equal.
count_holdings() {
	local pins=$'nr_foll_pin_acquired ([0-9]+)\nnr_foll_pin_released ([0-9]+)' text
	# Each CPU keeps a part of the counts to itself until it is asked.
	[ ! -e /proc/sys/vm/stat_refresh ] || echo 1 >/proc/sys/vm/stat_refresh
	read -r -d '' text </proc/vmstat
	[[ $text =~ $pins ]] || return
	holdings="pinned $((BASH_REMATCH[1] - BASH_REMATCH[2]))"$'\n'
	[ ! -e "$DEVICE_GONE" ] || return 0
	text=$(rdma -dd resource) && [[ $text = *" qp "* ]] || return
	holdings+=${text#*: *: }$'\n'
	[ "$DEVICE" != rxe ] || return 0
	text=$(ferry ctl objects --count --guest 0) && [[ $text = *" qp "* ]] || return
	holdings+=$text
}

back_to_baseline() {
	count_holdings || return
	[ "$holdings" = "$baseline" ] || { [ -e "$DEVICE_GONE" ] && [[ $baseline = "$holdings"* ]]; }
}

count_holdings || die "cannot count the pinned pages and the RDMA objects"
baseline=$holdings
exec {watcher}> >(watch_cases >/dev/null 2>&1)
for each; do
	name=${each#*:}
	# In a process group of its own, which then holds whatever it has left running.
	set -m
	run_case "${each%:*}" "$name" >/tmp/log 2>&1 </dev/null {watcher}>&- &
	set +m
	echo $! >&$watcher
	wait $!
	status=$?
	echo >&$watcher
	kill -KILL -- -$!
	if [ $status = 0 ] && ! eventually back_to_baseline; then
		diff <(echo "$baseline") <(echo "$holdings") >>/tmp/log
		status=leak
	fi
	if [ $status != 0 ]; then
		tail -n 40 /tmp/log | sed 's/^/# /'
		echo "# status $status"
		exit 1
	fi
	echo "ok $name"
done 2>/dev/null
