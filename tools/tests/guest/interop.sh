# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash disable=SC2016 # each guest expands $HOST
# Ferry against Soft-RoCE, over the version of IP in $FAMILY. guest0 is the client.

# shellcheck source=roce_peers.sh
. tools/tests/guest/roce_peers.sh

PREFIX=192.0.2. GID=$IPV4
if [ "$FAMILY" = 6 ]; then
	PREFIX=2001:db8:: GID=2
	[ -e /tmp/has-ipv6 ] || on_both 'ip address add 2001:db8::$HOST/64 dev eth0 nodad; touch /tmp/has-ipv6'
fi

case_pingpongs() {
	local kind
	for kind in rc uc ud; do pingpong "$ROUNDS" "ibv_${kind}_pingpong" -c -g "$GID"; done
	pingpong "$ROUNDS" ibv_srq_pingpong -c -g "$GID" -q 4
}

case_perftest() { each_perftest bw -x "$GID"; }
case_perftest_latency() { each_perftest lat -x "$GID"; }
case_rping() { rping_to "${PREFIX}2"; }
case_ucmatose() { moves 40 send_wrs recv_wrs by_cm -s "${PREFIX}2" -b "${PREFIX}1" -- ucmatose -c 4 -C 10 -b "${PREFIX}2"; }

# The kernel's rdma_cm joins no IPv6 group on RoCE v2, whatever the driver, so mckey cannot.
case_multicast() {
	if [ "$FAMILY" = 4 ]; then
		moves 10 send_wrs recv_wrs multicast
	else
		# rxe hears a group only once the IP stack has joined it.
		[ "$NIC_GUEST" = 1 ] || ferry-rsh guest1 ip address add ff0e::1:1/128 dev eth0 autojoin </dev/null
		moves 2 send_wrs recv_wrs verbs reach_a_member
	fi
}

case_nvme() { nvme_between_guests 0 "${PREFIX}2"; }

case_rc_on_a_bad_network() {
	local kind signs=(duplicate_requests out_of_sequence retrans_pkts) before=() index
	for index in "${!signs[@]}"; do before[index]=$(counter "$NIC_GUEST" "${signs[index]}"); done
	ferry ctl fault packet-{loss,duplicate,reorder},percent=5
	serve "$CM_LISTENS" "echo \$\$ >/tmp/server; exec rping -s -a ${PREFIX}2 -S 20000"
	rping -c -a "${PREFIX}2" -V -v -C 20 -S 20000 | grep -c rdma-ping- | grep -x 20
	# The client says only once that it is leaving, which may be lost.
	ferry-rsh guest1 'kill $(cat /tmp/server) || true' </dev/null
	wait "$server" || true
	for kind in send write read; do
		pair 18515 "ib_${kind}_bw" -F -x "$GID" -s 16384 -n "$ROUNDS" -t 8 -u 16
	done
	pair 18515 ib_atomic_bw -F -x "$GID" -n 100 -u 16
	ferry ctl fault clear
	for index in "${!signs[@]}"; do
		(($(counter "$NIC_GUEST" "${signs[index]}") > before[index])) || die "no ${signs[index]}"
	done
}
