# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/scripting.rs. prelude.sh runs before
# each step. A function named guest_... runs in each guest. $SCRATCH is the test's temporary
# directory.
#
# $FERRY_RANK is the guest's number. ferry-barrier waits until all guests have called it, ferry-wait
# starts a command once a server listens on a port, and ferry-rsh runs a command in another guest.
# shellcheck disable=SC2016 # the other guest expands what is in single quotes

guest_uses_shares_variables_and_barriers() {
	local turn
	[ "$(cat fixed/file)" = text ]
	[ "$A|$B|${C-unset}" = "a=b c|passed|unset" ]
	mount -o remount,rw fixed || true
	if touch fixed/new 2>/dev/null; then
		# The share is read-only, so this must not be reached. The status is arbitrary.
		exit 9
	fi

	# The guests take turns. Without the barrier, the sleep would put their lines out of order.
	for turn in 0 1 2 3; do
		if ((turn % 2 == FERRY_RANK)); then
			sleep 0.3
			echo $turn >>../other/turns
		fi
		ferry-barrier
	done
	# tools/tests/src/scripting.rs has passed --env B and --seed 5.
	[ "$(ferry-rsh "guest$((1 - FERRY_RANK))" 'echo $B $FERRY_SEED')" = "passed 5" ]
	# This needs Ferry's provider, although the test's shares hide /opt and /usr/local.
	ibv_devinfo >/dev/null
	ferry-barrier

	printf "no newline"
	# guest0 ends without reaching this barrier, so the barrier must fail.
	if [ "$FERRY_RANK" = 1 ]; then
		ferry-barrier
	fi
}

# The servers start late, so that ferry-wait has to wait, and each takes a single client.
guest_serves() {
	sleep 1
	ibv_rc_pingpong -g 1 -n 10 -c
	sleep 1
	rping -s -C 1
	ferry ctl fault rnr,guest=0,percent=100
	exec ibv_rc_pingpong -g 1 -p 2000
}

injected_faults() { ferry ctl counters --guest 0 injected_faults | cut -d' ' -f3; }

guest_is_the_client() {
	# 18515 and 7174 are the default ports of ibv_rc_pingpong and rping, and 2000 is an
	# arbitrary one. The last client never ends, since the fault rnr has guest0 answer each send
	# with an RNR NAK.
	ferry-wait guest0:18515 ibv_rc_pingpong -g 1 -n 10 -c guest0
	ferry-wait 0:7174 rping -c -C 1 -a guest0
	ferry-wait guest0:2000 ibv_rc_pingpong -g 1 -p 2000 guest0 &
	# The number is arbitrary. It shows that the send is being retried without end.
	until [ "$(injected_faults)" -gt 1000 ]; do
		sleep 0.2
	done
	# Bytes that a report has to escape or replace; check_reports.py expects them.
	printf '<a>&]]>"\0\1\377\357\277\277 \033]\t\033[1mend'
	exit 3
}

check_reports() {
	cp tools/tests/steps/check_reports.py "$SCRATCH"
	env -C "$SCRATCH" "$FERRY" exec -- python3 check_reports.py
}

# guest_allocates_pds SOURCE: the argument is the text of allocate_pds.c. The step fails in the
# rounds whose seed is odd.
guest_allocates_pds() {
	local source=$1
	if [ ! -e /tmp/allocate_pds ]; then
		gcc -x c -o /tmp/allocate_pds - -libverbs <<<"$source"
	fi
	/tmp/allocate_pds
	# Each round leaves a daemon, which must be gone by the next.
	expect_failure pidof sleep
	setsid sleep 900 &
	exit $((FERRY_SEED % 2))
}

# serve_or_connect PORT COMMAND...: guest0 runs the server, and the other guest its client.
serve_or_connect() {
	local port=$1
	shift
	if [ "$FERRY_RANK" = 0 ]; then
		"$@"
	else
		ferry-wait "guest0:$port" "$@" guest0
	fi
}

# fi_pingpong_on NIC
fi_pingpong_on() {
	local nic=$1
	# The port is fi_pingpong's default, as 13337 below is ucx_perftest's.
	serve_or_connect 47592 fi_pingpong -p efa -f efa -e rdm -d "efa_$nic-rdm" -S 65536 -I 20 -c
}

# ucx_perftest_on PROGRAM DEVICE_PREFIX TRANSPORT NIC
ucx_perftest_on() {
	local program=$1 prefix=$2 transport=$3 nic=$4
	# Debian's ucx_perftest starts MPI unless its input is a terminal, as /dev/ptmx is.
	UCX_NET_DEVICES=${prefix}_$nic:1 UCX_TLS=$transport serve_or_connect 13337 \
		sh -c 'exec "$0" "$@" -t tag_lat -s 65536 -n 20 -w 0 </dev/ptmx' "$program"
}

# Prints what each NIC of guest0 has sent, one to a line.
sent_bytes() { ferry ctl counters --guest 0 tx_bytes | cut -d' ' -f3; }

# guest_uses_each_nic COMMAND...: calls the command with the number of each NIC. That NIC, and no
# other, must send at least a megabyte. Each benchmark sends 20 messages of 64 KiB.
guest_uses_each_nic() {
	local nic other before after
	for nic in 0 1 2 3; do
		mapfile -t before < <(sent_bytes)
		"$@" $nic
		ferry-barrier
		mapfile -t after < <(sent_bytes)
		for other in 0 1 2 3; do
			if ((other == nic)); then
				((after[other] - before[other] >= 1000000))
			else
				((after[other] - before[other] < 1000000))
			fi
		done
		echo "moved data over NIC $nic"
		ferry-barrier
	done
}
