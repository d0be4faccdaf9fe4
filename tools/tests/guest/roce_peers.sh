# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash disable=SC2034 # its users read the variables
# Runs programs between two guests that have RoCE devices.

# shellcheck source=peers.sh
. tools/tests/guest/peers.sh
# shellcheck source=nvme.sh
. tools/tests/guest/nvme.sh

# Both guests have their GIDs in this order.
IPV6=0 IPV4=1
ROUNDS=$(rounds 20 2000)
CM_LISTENS="rdma resource show cm_id | grep LISTEN"

# by_cm OPTION... -- COMMAND...: a server that listens through rdma_cm, and a client with the options.
by_cm() {
	local client=()
	while [ "$1" != -- ]; do
		client+=("$1")
		shift
	done
	shift
	serve "$CM_LISTENS" "$@"
	"$@" "${client[@]}"
	wait "$server"
}

rping_to() { moves 10000 rdma_read_resp_bytes rdma_read_bytes by_cm -c -- rping -s -a "$1" -V -C 10 -S 1000; }

multicast() {
	ferry-rsh guest1 rm -f /tmp/mckey </dev/null
	serve "grep -s joined /tmp/mckey" "timeout 120 stdbuf -oL mckey -m 239.1.2.3 -b 192.0.2.2 -C 10 >/tmp/mckey"
	# It does not wait for its sends, and rxe drops those that are left at its end. So it is slowed.
	strace -o /dev/null -e inject=write,ioctl:delay_exit="$([ "$DEVICE" = rxe ] && echo 200ms || echo 1)" \
		mckey -m 239.1.2.3 -b 192.0.2.1 -C 10 -s
	wait "$server"
}

# perftest OPERATION lat|bw OPTION...
perftest() {
	local run=(pair 18515) options=(-F -n "$ROUNDS" "${@:3}")
	[[ $* != *-R* ]] || run=(by_cm guest1 --)
	[ "$1" = atomic ] || options+=(-s 1024)
	case $1 in
	send) run=("$ROUNDS" send_wrs recv_wrs "${run[@]}") ;;
	write) run=($((ROUNDS * 1024)) rdma_write_bytes rdma_write_recv_bytes "${run[@]}") ;;
	read) run=($((ROUNDS * 1024)) rdma_read_bytes rdma_read_resp_bytes "${run[@]}") ;;
	atomic) run=("$ROUNDS" tx_pkts rx_pkts "${run[@]}") ;;
	esac
	moves "${run[@]}" "ib_$1_$2" "${options[@]}"
}

# each_perftest "lat bw" OPTION...
each_perftest() {
	local operation kind
	for operation in send write read atomic; do
		for kind in $1; do
			perftest $operation "$kind" "${@:2}"
		done
	done
}

# nvme_between_guests USE_SRQ ADDRESS
nvme_between_guests() {
	ferry-rsh guest1 ". tools/tests/guest/nvme.sh; export_disk $1 $2"
	connect_disk "$2"
	moves $((1 << 20)) rdma_read_resp_bytes rdma_write_bytes verify_disk "$(rounds 2M 16M)"
	disconnect_disk
	ferry-rsh guest1 ". tools/tests/guest/nvme.sh; withdraw_disk"
	expect "complaints" "$(dmesg | grep -iE 'nvme.*(error|fail|timeout)' || true)" ""
	expect "QPs of NVMe" "$(rdma resource show qp | grep nvme || true)" ""
	# The core keeps its pool of CQs until the device goes.
	if [ "$DEVICE" = rxe ]; then
		rdma link delete rxe0
		rdma link add rxe0 type rxe netdev eth0
	else
		rebind
	fi
}
