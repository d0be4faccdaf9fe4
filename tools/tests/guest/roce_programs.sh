# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Debian's own RDMA programs and the kernel's NVMe, between two guests with the RoCE device.

# shellcheck source=peers.sh
. tools/tests/guest/peers.sh
# shellcheck source=nvme.sh
. tools/tests/guest/nvme.sh

# Both guests have their GIDs in this order.
IPV6=0 IPV4=1
ROUNDS=$(rounds 20 2000)
CM_LISTENS="rdma resource show cm_id | grep LISTEN"

case_ibv_devinfo() {
	ibv_devinfo -v >/tmp/out
	grep 'hca_id:.*ferry_0' /tmp/out
	grep ODP_SUPPORT_IMPLICIT /tmp/out
	grep "GID\[  $IPV6\]:.*fe80::.*RoCE v2" /tmp/out
	grep "GID\[  $IPV4\]:.*::ffff:192.0.2.1, RoCE v2" /tmp/out
	rdma link | grep 'state ACTIVE .* netdev eth0'
}

case_ibv_rc_pingpong() {
	pingpong "$ROUNDS" ibv_rc_pingpong -c -g $IPV4
	pingpong "$ROUNDS" ibv_rc_pingpong -c -g $IPV6 -e
}

case_ibv_rc_pingpong_with_paging() {
	pingpong "$ROUNDS" ibv_rc_pingpong -c -g $IPV4 -o
	pingpong "$ROUNDS" ibv_rc_pingpong -c -g $IPV4 -o -O
	pingpong "$ROUNDS" ibv_rc_pingpong -c -g $IPV4 -o -P
}

case_ibv_rc_pingpong_with_new_posts() { pingpong "$ROUNDS" ibv_rc_pingpong -c -g $IPV4 -N; }
case_ibv_uc_pingpong() { pingpong "$ROUNDS" ibv_uc_pingpong -c -g $IPV4; }

case_ibv_ud_pingpong() {
	pingpong "$ROUNDS" ibv_ud_pingpong -c -g $IPV4
	pingpong "$ROUNDS" ibv_ud_pingpong -c -g $IPV6
}

case_ibv_srq_pingpong() { pingpong "$ROUNDS" ibv_srq_pingpong -c -g $IPV4 -q 4; }
case_ibv_xsrq_pingpong() { pingpong "$ROUNDS" ibv_xsrq_pingpong -g $IPV4; }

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

case_rping() { rping_to 192.0.2.2; }

case_rping_over_ipv6() {
	ip address add 2001:db8::1/64 dev eth0 nodad
	ferry-rsh guest1 ip address add 2001:db8::2/64 dev eth0 nodad
	rping_to 2001:db8::2
}

case_ucmatose() { moves 40 send_wrs recv_wrs by_cm -s guest1 -- ucmatose -c 4 -C 10; }
case_udaddy() { moves 40 send_wrs recv_wrs by_cm -s guest1 -- udaddy -c 4 -C 10; }

multicast() {
	serve "grep joined /tmp/mckey" "stdbuf -oL mckey -m 239.1.2.3 -b 192.0.2.2 -C 10 >/tmp/mckey"
	mckey -m 239.1.2.3 -b 192.0.2.1 -C 10 -s
	wait "$server"
}

case_mckey() { moves 10 send_wrs recv_wrs multicast; }

case_qperf() {
	local test counters tests="rc_bw rc_rdma_read_lat ver_rc_fetch_add"
	[ -z "${STRESS-}" ] || tests="$tests rc_lat rc_bi_bw rc_rdma_write_bw rc_rdma_write_lat ver_rc_compare_swap"
	serve "ss -Hltn sport 19765" qperf
	for test in $tests; do
		case $test in
		*read*) counters=(rdma_read_bytes rdma_read_resp_bytes) ;;
		*) counters=(tx_pkts rx_pkts) ;;
		esac
		moves 10 "${counters[@]}" qperf guest1 --use_cm 1 --time 1 "$test"
	done
	qperf guest1 quit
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

case_perftest() {
	each_perftest "$(rounds bw "lat bw")" -x $IPV4
	perftest write lat -x $IPV4
}

case_perftest_through_rdma_cm() { each_perftest "$(rounds lat "lat bw")" -R; }
case_perftest_with_paging() { each_perftest "$(rounds bw "lat bw")" -x $IPV4 --odp; }
case_perftest_on_xrc() { each_perftest "$(rounds bw "lat bw")" -x $IPV4 -c XRC; }

# Debian's build starts MPI unless its input is a terminal.
ucx() {
	local command=(ucx_perftest -x rc_verbs -d ferry_0:1 -w 2 -n "$ROUNDS" "$@")
	serve "ss -Hltn sport 13337" "${command[@]}" "</dev/ptmx"
	"${command[@]}" guest1 </dev/ptmx
	wait "$server"
}

case_ucx_perftest() {
	moves "$ROUNDS" send_wrs recv_wrs ucx -t am_lat
	[ -z "${STRESS-}" ] || moves $((ROUNDS * 4096)) rdma_write_bytes rdma_write_recv_bytes ucx -t put_bw -D zcopy -s 4096
}

case_direct_transfer_sample() { moves 100 recv_wrs send_wrs both_run verified build/samples/direct_transfer; }

case_implicit_odp_sample() {
	local before
	before=$(counter 0 rx_bytes)
	build/samples/implicit_odp | grep verified
	(($(counter 0 rx_bytes) > before))
}

# nvme_between_guests USE_SRQ
nvme_between_guests() {
	ferry-rsh guest1 ". tools/tests/guest/nvme.sh; export_disk $1"
	connect_disk 192.0.2.2
	moves $((1 << 20)) rdma_read_resp_bytes rdma_write_bytes verify_disk "$(rounds 2M 16M)"
	disconnect_disk
	ferry-rsh guest1 ". tools/tests/guest/nvme.sh; withdraw_disk"
	expect "complaints" "$(dmesg | grep -iE 'nvme.*(error|fail|timeout)' || true)" ""
	expect "QPs of NVMe" "$(rdma resource show qp | grep nvme || true)" ""
	# The core keeps its pool of CQs until the device goes.
	rebind
}

case_nvme() { nvme_between_guests 0; }
case_nvme_with_srq() { nvme_between_guests 1; }
