#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# run.sh FILE:NAME...: runs cases on guest0, which reaches the other guests through ferry-rsh.
#
# A case is a function case_NAME of the script FILE, or a test of the verbs program. It also fails
# if it leaves objects or pinned pages behind. A case that passes prints "ok NAME". The first that
# fails prints its own output with "# " in front, and ends the run.
set -u
[ "$FERRY_RANK" = 0 ] || exit 0
# shellcheck source=lib.sh
. tools/tests/guest/lib.sh

if [ "$1" = --one ]; then
	set -e -o pipefail -o errtrace
	trap 'echo "line $LINENO of ${BASH_SOURCE[0]} failed: $BASH_COMMAND" >&2' ERR
	# shellcheck source=/dev/null
	case $2 in
	*.sh) . "$2" && "case_$3" ;;
	*) verbs "$3" ;;
	esac
	exit
fi

holdings() {
	awk '/^nr_foll_pin_acq/ { n += $2 } /^nr_foll_pin_rel/ { n -= $2 } END { print "pinned", n }' \
		/proc/vmstat
	[ -e "$DEVICE_GONE" ] && return
	[ "$DEVICE" = rxe ] || ferry ctl objects --count --guest 0
	rdma -dd resource | cut -d' ' -f3-
}

back_to_baseline() {
	local now
	now=$(holdings)
	[ "$now" = "$baseline" ] || { [ -e "$DEVICE_GONE" ] && [ "$now" = "${baseline%%$'\n'*}" ]; }
}

baseline=$(holdings)
for each; do
	file=${each%:*} name=${each#*:}
	timeout -s KILL "${CASE_TIMEOUT:-$(rounds 900 4800)}" bash "$0" --one "$file" "$name" >/tmp/log 2>&1 </dev/null &
	wait $!
	status=$?
	# timeout leads a process group, which holds whatever the case left running.
	kill -KILL -- -$! 2>/dev/null
	if [ $status = 0 ] && ! eventually back_to_baseline; then
		diff <(echo "$baseline") <(holdings) >>/tmp/log
		status=leak
	fi
	if [ $status != 0 ]; then
		tail -n 40 /tmp/log | sed 's/^/# /'
		echo "# status $status"
		exit 1
	fi
	echo "ok $name"
done 2>/dev/null
