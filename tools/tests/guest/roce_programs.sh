# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# Debian's own RDMA programs and the kernel's NVMe, between two guests with the RoCE device.

# shellcheck source=roce_peers.sh
. tools/tests/guest/roce_peers.sh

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

case_ibv_rc_pingpong_with_timestamps() {
	pingpong "$ROUNDS" ibv_rc_pingpong -c -g $IPV4 -t | grep 'Min receive completion clock cycles = [1-9]'
}

case_ibv_uc_pingpong() { pingpong "$ROUNDS" ibv_uc_pingpong -c -g $IPV4; }

case_ibv_ud_pingpong() {
	pingpong "$ROUNDS" ibv_ud_pingpong -c -g $IPV4
	pingpong "$ROUNDS" ibv_ud_pingpong -c -g $IPV6
}

case_ibv_srq_pingpong() { pingpong "$ROUNDS" ibv_srq_pingpong -c -g $IPV4 -q 4; }
case_ibv_xsrq_pingpong() { pingpong "$ROUNDS" ibv_xsrq_pingpong -g $IPV4; }

case_rping() { rping_to 192.0.2.2; }

case_rping_over_ipv6() {
	ip address add 2001:db8::1/64 dev eth0 nodad
	ferry-rsh guest1 ip address add 2001:db8::2/64 dev eth0 nodad
	rping_to 2001:db8::2
}

case_ucmatose() { moves 40 send_wrs recv_wrs by_cm -s guest1 -- ucmatose -c 4 -C 10; }
case_udaddy() { moves 40 send_wrs recv_wrs by_cm -s guest1 -- udaddy -c 4 -C 10; }

xrc_through_rdma_cm() {
	serve "$CM_LISTENS" rdma_xserver -c x
	rdma_xclient -s guest1 -c x | grep 'end 0'
	wait "$server"
}

case_rdma_xserver() { moves 1 send_wrs recv_wrs xrc_through_rdma_cm; }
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

case_nvme() { nvme_between_guests 0 192.0.2.2; }
case_nvme_with_srq() { nvme_between_guests 1 192.0.2.2; }

port_counter() { cat /sys/class/infiniband/ferry_0/ports/1/counters/"$1"; }
has_standard_counters() { [ "$(port_counter port_xmit_data)" = $(($(counter 0 tx_frame_bytes) / 4)) ]; }

case_port_counters() {
	local downed
	rping_to 192.0.2.2
	eventually has_standard_counters
	(($(port_counter port_xmit_data) > 2500))
	expect port_rcv_data "$(port_counter port_rcv_data)" $(($(counter 0 rx_frame_bytes) / 4))
	expect port_xmit_packets "$(port_counter port_xmit_packets)" "$(counter 0 tx_frames)"
	expect port_rcv_packets "$(port_counter port_rcv_packets)" "$(counter 0 rx_frames)"
	expect multicast_xmit_packets "$(port_counter multicast_xmit_packets)" "$(counter 0 tx_multicast_frames)"
	downed=$(port_counter link_downed)
	verbs port_events "ferry ctl fault link-down,guest=0" "ferry ctl fault link-up"
	expect link_downed "$(port_counter link_downed)" $((downed + 1))
	expect "what is no number" "$(cat /sys/class/infiniband/ferry_0/ports/1/counters/* | grep -vx '[0-9]*' || true)" ""
}

case_open_mpi_one_sided() { one_sided build/tests/windows; }
