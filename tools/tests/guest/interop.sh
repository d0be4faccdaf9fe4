# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for Ferry's RoCE device against Soft-RoCE, over the IP version in $IP_VERSION. guest0 is the
# client, and $NIC_GUEST is the guest that has Ferry's device.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh. The
# expect_ functions of peers.sh run a command, and check that the devices have moved at least the
# given number of messages or bytes. `counter N NAME` reads a counter of guest N's emulated device.
#
# These are from peers.sh and roce_peers.sh, where the server runs on guest1:
#
#   expect_sends COUNT COMMAND...
#   pingpong COUNT PROGRAM OPTION...
#   server_and_client PORT COMMAND...
#   cm_server_and_client CLIENT-OPTION... -- SERVER-COMMAND...
#   start_endless_server PROBE COMMAND-LINE   waits until the command PROBE prints something

# shellcheck source=roce_peers.sh
. tools/tests/guest/roce_peers.sh

# Sets the guests' addresses and the index of their GIDs.
set_up_case() {
	if [ "$IP_VERSION" = 4 ]; then
		CLIENT=192.0.2.1
		SERVER=192.0.2.2
		GID=$GID_IPV4
		return
	fi
	CLIENT=2001:db8::1
	SERVER=2001:db8::2
	# The new address gets the first GID after eth0's link-local and IPv4 ones.
	GID=2
	if [ ! -e /tmp/has-ipv6 ]; then
		# shellcheck disable=SC2016 # each guest expands it
		on_both_guests 'ip address add 2001:db8::$HOST/64 dev eth0 nodad; touch /tmp/has-ipv6'
	fi
}

case_pingpongs() {
	local transport
	for transport in rc uc ud; do
		pingpong "$ITERATIONS" "ibv_${transport}_pingpong" -c -g "$GID"
	done
	pingpong "$ITERATIONS" ibv_srq_pingpong -c -g "$GID" -q 4
}

case_perftest() { perftest_each_operation bw -x "$GID"; }
case_perftest_latency() { perftest_each_operation lat -x "$GID"; }
case_rping() { rping_to "$SERVER"; }

case_ucmatose() {
	# There are four connections with ten messages each.
	expect_sends 40 cm_server_and_client -s "$SERVER" -b "$CLIENT" -- ucmatose -c 4 -C 10 -b "$SERVER"
}

case_multicast() {
	if [ "$IP_VERSION" = 4 ]; then
		# run_mckey sends ten messages.
		expect_sends 10 run_mckey
		return
	fi
	# The kernel's rdma_cm joins no IPv6 group on RoCE v2, whatever the driver, so mckey cannot
	# be used. rxe hears a group only once the IP stack has joined it, so guest1 does that if it
	# has rxe.
	if [ "$NIC_GUEST" = 0 ]; then
		ferry-rsh guest1 ip address add ff0e::1:1/128 dev eth0 autojoin </dev/null
	fi
	expect_sends 2 verbs reach_a_member
}

# nvme_between_guests USE_SRQ ADDRESS: guest1 exports a disk, and guest0 verifies it.
case_nvme() { nvme_between_guests 0 "$SERVER"; }

# RC delivers all data although packets are lost, duplicated and reordered.
case_rc_on_a_bad_network() {
	local recovery_counters=(duplicate_requests out_of_sequence retrans_pkts) name operation
	local -A before
	for name in "${recovery_counters[@]}"; do
		before[$name]=$(counter "$NIC_GUEST" "$name")
	done
	ferry ctl fault packet-{loss,duplicate,reorder},percent=5

	# If the NIC's guest is the client, it responds only to rping's RDMA reads and writes. They are
	# long, so that some of their packets arrive out of sequence whatever the seed.
	start_endless_server "$CM_LISTENER" "rping -s -a $SERVER -S 60000"
	# With -v, rping prints a line for each of its 20 messages.
	rping -c -a "$SERVER" -V -v -C 20 -S 60000 | grep -c rdma-ping- | grep -x 20
	# The client sends its disconnect only once, and that packet may be lost. So the server may
	# or may not have ended.
	kill_endless_server || true
	wait "$SERVER_PID" || true

	# -u 16 sets the QPs' ACK timeout to about a quarter of a second.
	for operation in send write read; do
		server_and_client "$PERFTEST_PORT" "ib_${operation}_bw" -F -x "$GID" -s 16384 -n "$ITERATIONS" -t 8 -u 16
	done
	server_and_client "$PERFTEST_PORT" ib_atomic_bw -F -x "$GID" -n 100 -u 16

	ferry ctl fault clear
	for name in "${recovery_counters[@]}"; do
		(($(counter "$NIC_GUEST" "$name") > ${before[$name]})) || die "the counter $name has not grown"
	done
}
