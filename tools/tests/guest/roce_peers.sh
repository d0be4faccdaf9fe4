# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Functions that run a program between two guests with RoCE devices, in addition to those of
# peers.sh.
#
# guest0, 192.0.2.1, is the client, and guest1, 192.0.2.2, the server. The expect_ functions of
# peers.sh run a command, and check that the devices have moved at least the given number of
# messages or bytes.
#
# These are from peers.sh:
#
#   expect_sends COUNT COMMAND...
#   expect_counters_grow MINIMUM GUEST0-COUNTER GUEST1-COUNTER COMMAND...
#   server_and_client PORT COMMAND...
#   start_server PROBE COMMAND...   waits until the command PROBE prints something on guest1
# shellcheck disable=SC2034 # the scripts that source this one read the variables

# shellcheck source=peers.sh
. tools/tests/guest/peers.sh
# shellcheck source=nvme.sh
. tools/tests/guest/nvme.sh

# The indexes of eth0's two GIDs, which are the same in both guests.
GID_IPV6=0
GID_IPV4=1

ITERATIONS=20
if [ -n "${STRESS-}" ]; then
	ITERATIONS=2000
fi

# A command for start_server that finds a listener of rdma_cm.
CM_LISTENER="rdma resource show cm_id | grep LISTEN"

# cm_server_and_client CLIENT-OPTION... -- COMMAND...: runs the command as a server that listens
# through rdma_cm, and then here with the options added. Both must succeed.
cm_server_and_client() {
	local client_options=()
	while [ "$1" != -- ]; do
		client_options+=("$1")
		shift
	done
	shift
	start_server "$CM_LISTENER" "$@"
	"$@" "${client_options[@]}"
	wait "$SERVER_PID"
}

# rping_to ADDRESS: the server reads ten messages of 1000 bytes from the client.
rping_to() {
	local address=$1
	expect_counters_grow 10000 rdma_read_resp_bytes rdma_read_bytes \
		cm_server_and_client -c -- rping -s -a "$address" -V -C 10 -S 1000
}

# Sends ten messages to a multicast group that guest1 has joined.
run_mckey() {
	# strace's unit is the microsecond, so this is next to no delay.
	local delay=1
	ferry-rsh guest1 rm -f /tmp/mckey </dev/null
	start_server "grep -s joined /tmp/mckey" \
		"timeout 120 stdbuf -oL mckey -m 239.1.2.3 -b 192.0.2.2 -C 10 >/tmp/mckey"
	# mckey does not wait for its sends, and rxe drops those that are left at its end. So on
	# rxe, strace slows mckey.
	if [ "$DEVICE" = rxe ]; then
		delay=200ms
	fi
	strace -o /dev/null -e inject=write,ioctl:delay_exit=$delay mckey -m 239.1.2.3 -b 192.0.2.1 -C 10 -s
	wait "$SERVER_PID"
}

# perftest send|write|read|atomic lat|bw OPTION...
perftest() {
	local operation=$1 measure=$2 size=1024 command
	shift 2
	command=("ib_${operation}_$measure" -F -n "$ITERATIONS" "$@")
	if [ "$operation" != atomic ]; then
		command+=(-s "$size")
	fi
	# With -R, perftest connects through rdma_cm.
	if [[ $* = *-R* ]]; then
		command=(cm_server_and_client guest1 -- "${command[@]}")
	else
		command=(server_and_client "$PERFTEST_PORT" "${command[@]}")
	fi

	local bytes=$((ITERATIONS * size))
	case $operation in
	send) expect_sends "$ITERATIONS" "${command[@]}" ;;
	write) expect_counters_grow $bytes rdma_write_bytes rdma_write_recv_bytes "${command[@]}" ;;
	read) expect_counters_grow $bytes rdma_read_bytes rdma_read_resp_bytes "${command[@]}" ;;
	atomic) expect_counters_grow "$ITERATIONS" tx_pkts rx_pkts "${command[@]}" ;;
	esac
}

# perftest_each_operation lat|bw|"lat bw" OPTION...
perftest_each_operation() {
	local measures=$1 operation measure
	shift
	for operation in send write read atomic; do
		for measure in $measures; do
			perftest $operation "$measure" "$@"
		done
	done
}

# nvme_between_guests USE_SRQ ADDRESS: guest1 exports a disk at the address, and guest0 verifies it.
nvme_between_guests() {
	local use_srq=$1 address=$2
	ferry-rsh guest1 ". tools/tests/guest/nvme.sh; export_disk $use_srq $address"
	connect_disk "$address"
	# The target moves the data: a write to the disk by RDMA reads, and a read by RDMA writes.
	# 1 MiB is a loose lower bound for each.
	expect_counters_grow $((1 << 20)) rdma_read_resp_bytes rdma_write_bytes \
		verify_disk "$(quick_or_stress 2M 16M)"
	disconnect_disk
	ferry-rsh guest1 ". tools/tests/guest/nvme.sh; withdraw_disk"
	expect_equal "NVMe's errors" "$(dmesg | grep -iE 'nvme.*(error|fail|timeout)' || true)" ""
	expect_equal "NVMe's QPs" "$(rdma resource show qp | grep nvme || true)" ""

	# ib_core keeps its pool of CQs until the device goes, and run.sh would take that pool for a
	# leak. So the device is removed and added again.
	if [ "$DEVICE" = rxe ]; then
		rdma link delete rxe0
		rdma link add rxe0 type rxe netdev eth0
	else
		rebind
	fi
}
