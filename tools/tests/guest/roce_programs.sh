# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for Debian's own RDMA programs and the kernel's NVMe on the RoCE device, between two guests.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.
# guest0 is 192.0.2.1, and guest1 192.0.2.2. The expect_ functions of peers.sh run a command, and
# check that the devices have moved at least the given number of messages or bytes. `counter N NAME`
# reads a counter of guest N's emulated device. `quick_or_stress A B` gives B if $STRESS is set, as
# for one suite of `make stress`, and else A.
#
# These are from peers.sh and roce_peers.sh, where the server runs on guest1:
#
#   expect_sends COUNT COMMAND...
#   expect_bytes_both_ways BYTES COMMAND...
#   expect_counters_grow MINIMUM GUEST0-COUNTER GUEST1-COUNTER COMMAND...
#   pingpong COUNT PROGRAM OPTION...
#   cm_server_and_client CLIENT-OPTION... -- SERVER-COMMAND...
#   start_server PROBE COMMAND...   waits until the command PROBE prints something on guest1
#   perftest send|write|read|atomic lat|bw OPTION...
#   perftest_each_operation lat|bw|"lat bw" OPTION...
#   run_sample EXPECTED-TEXT PROGRAM
#
# $GID_IPV4 and $GID_IPV6 are indexes in the GID table. $ITERATIONS is 20, or 2000 if $STRESS is
# set.

# shellcheck source=roce_peers.sh
. tools/tests/guest/roce_peers.sh

QPERF_PORT=19765

case_ibv_devinfo() {
	ibv_devinfo -v >/tmp/out
	grep 'hca_id:.*ferry_0' /tmp/out
	grep ODP_SUPPORT_IMPLICIT /tmp/out
	grep "GID\[  $GID_IPV6\]:.*fe80::.*RoCE v2" /tmp/out
	grep "GID\[  $GID_IPV4\]:.*::ffff:192.0.2.1, RoCE v2" /tmp/out
	rdma link | grep 'state ACTIVE .* netdev eth0'
}

# rc_pingpong OPTION...: over IPv4, with the data checked.
rc_pingpong() { pingpong "$ITERATIONS" ibv_rc_pingpong -c -g $GID_IPV4 "$@"; }

case_ibv_rc_pingpong() {
	rc_pingpong
	pingpong "$ITERATIONS" ibv_rc_pingpong -c -g $GID_IPV6 -e
}

# On-demand paging: plain, with an implicit MR, and with prefetching.
case_ibv_rc_pingpong_with_paging() {
	rc_pingpong -o
	rc_pingpong -o -O
	rc_pingpong -o -P
}

# This posts by ibv_wr_send(), and not by ibv_post_send().
case_ibv_rc_pingpong_with_new_posts() { rc_pingpong -N; }

case_ibv_rc_pingpong_with_timestamps() {
	rc_pingpong -t | grep 'Min receive completion clock cycles = [1-9]'
}

case_ibv_uc_pingpong() { pingpong "$ITERATIONS" ibv_uc_pingpong -c -g $GID_IPV4; }

case_ibv_ud_pingpong() {
	pingpong "$ITERATIONS" ibv_ud_pingpong -c -g $GID_IPV4
	pingpong "$ITERATIONS" ibv_ud_pingpong -c -g $GID_IPV6
}

case_ibv_srq_pingpong() { pingpong "$ITERATIONS" ibv_srq_pingpong -c -g $GID_IPV4 -q 4; }
case_ibv_xsrq_pingpong() { pingpong "$ITERATIONS" ibv_xsrq_pingpong -g $GID_IPV4; }

case_rping() { rping_to 192.0.2.2; }

case_rping_over_ipv6() {
	ip address add 2001:db8::1/64 dev eth0 nodad
	ferry-rsh guest1 ip address add 2001:db8::2/64 dev eth0 nodad
	rping_to 2001:db8::2
}

# ucmatose and udaddy each make four connections, and send ten messages on each: 40 in all.
case_ucmatose() { expect_sends 40 cm_server_and_client -s guest1 -- ucmatose -c 4 -C 10; }
case_udaddy() { expect_sends 40 cm_server_and_client -s guest1 -- udaddy -c 4 -C 10; }

xrc_through_rdma_cm() {
	start_server "$CM_LISTENER" rdma_xserver -c x
	# The client's last line has its result, which is 0 for success.
	rdma_xclient -s guest1 -c x | grep 'end 0'
	wait "$SERVER_PID"
}

case_rdma_xserver() { expect_sends 1 xrc_through_rdma_cm; }
# run_mckey sends ten messages to a multicast group.
case_mckey() { expect_sends 10 run_mckey; }

case_qperf() {
	local tests=(rc_bw rc_rdma_read_lat ver_rc_fetch_add) test counters
	if is_stress; then
		tests+=(rc_lat rc_bi_bw rc_rdma_write_bw rc_rdma_write_lat ver_rc_compare_swap)
	fi
	# qperf's server sends its rdma_cm port over TCP before it listens on that port, so a quick
	# client is rejected. This delay holds back the server's TCP, but not its device's packets.
	ferry-rsh guest1 tc qdisc add dev eth0 root netem delay 200ms
	start_server "$(listening_on $QPERF_PORT)" qperf
	for test in "${tests[@]}"; do
		case $test in
		*read*) counters=(rdma_read_bytes rdma_read_resp_bytes) ;;
		*) counters=(tx_pkts rx_pkts) ;;
		esac
		# qperf runs for a time and not for a count, so 10 is an arbitrary, low minimum.
		expect_counters_grow 10 "${counters[@]}" qperf guest1 --use_cm 1 --time 1 "$test"
	done
	qperf guest1 quit
	wait "$SERVER_PID"
	ferry-rsh guest1 tc qdisc delete dev eth0 root
}

case_perftest() {
	perftest_each_operation "$(quick_or_stress bw "lat bw")" -x $GID_IPV4
	perftest write lat -x $GID_IPV4
}

case_perftest_through_rdma_cm() { perftest_each_operation "$(quick_or_stress lat "lat bw")" -R; }
case_perftest_with_paging() { perftest_each_operation "$(quick_or_stress bw "lat bw")" -x $GID_IPV4 --odp; }
case_perftest_on_xrc() { perftest_each_operation "$(quick_or_stress bw "lat bw")" -x $GID_IPV4 -c XRC; }

# run_ucx_perftest OPTION...: Debian's ucx_perftest starts MPI unless its input is a terminal, as
# /dev/ptmx is.
run_ucx_perftest() {
	local command=(ucx_perftest -x rc_verbs -d ferry_0:1 -w 2 -n "$ITERATIONS" "$@")
	start_server "$(listening_on "$UCX_PORT")" "${command[@]}" "</dev/ptmx"
	"${command[@]}" guest1 </dev/ptmx
	wait "$SERVER_PID"
}

case_ucx_perftest() {
	expect_sends "$ITERATIONS" run_ucx_perftest -t am_lat
	if is_stress; then
		expect_counters_grow $((ITERATIONS * 4096)) rdma_write_bytes rdma_write_recv_bytes \
			run_ucx_perftest -t put_bw -D zcopy -s 4096
	fi
}

# In the sample, guest0 is the receiver. The minimum of 100 WRs is arbitrary, and shows that the
# sample's 2000 messages have gone through the devices.
case_direct_transfer_sample() {
	expect_counters_grow 100 recv_wrs send_wrs run_sample verified build/samples/direct_transfer
}

case_implicit_odp_sample() {
	local received_before
	received_before=$(counter 0 rx_bytes)
	build/samples/implicit_odp | grep verified
	(($(counter 0 rx_bytes) > received_before))
}

# nvme_between_guests USE_SRQ ADDRESS: guest1 exports a disk, and guest0 verifies it.
case_nvme() { nvme_between_guests 0 192.0.2.2; }
case_nvme_with_srq() { nvme_between_guests 1 192.0.2.2; }

# InfiniBand's standard counters. Those of data count in units of four bytes.
PORT_COUNTERS=/sys/class/infiniband/ferry_0/ports/1/counters

# expect_port_counter NAME VALUE
expect_port_counter() {
	local name=$1 value=$2
	expect_equal "$name" "$(<"$PORT_COUNTERS/$name")" "$value"
}

port_counters_are_current() { [ "$(<$PORT_COUNTERS/port_xmit_data)" = $(($(counter 0 tx_frame_bytes) / 4)) ]; }

case_port_counters() {
	local downed_before
	rping_to 192.0.2.2
	eventually port_counters_are_current
	# rping has moved 10000 bytes.
	(($(<$PORT_COUNTERS/port_xmit_data) > 10000 / 4))
	expect_port_counter port_rcv_data $(($(counter 0 rx_frame_bytes) / 4))
	expect_port_counter port_xmit_packets "$(counter 0 tx_frames)"
	expect_port_counter port_rcv_packets "$(counter 0 rx_frames)"
	expect_port_counter multicast_xmit_packets "$(counter 0 tx_multicast_frames)"

	downed_before=$(<$PORT_COUNTERS/link_downed)
	verbs port_events "ferry ctl fault link-down,guest=0" "ferry ctl fault link-up"
	expect_port_counter link_downed $((downed_before + 1))
	expect_equal "what is not a number" "$(grep -hvx '[0-9]*' $PORT_COUNTERS/* || true)" ""
}

# 2 MiB is a loose lower bound for what the program tools/tests/mpi/windows.c moves.
case_open_mpi_one_sided() { expect_bytes_both_ways $((2 << 20)) run_mpi build/tests/windows; }
