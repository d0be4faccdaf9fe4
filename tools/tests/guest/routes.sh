# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash disable=SC2016 # each guest expands $HOST
# RoCE through a router, and between a guest's own NICs. Each of the two guests has two.

# shellcheck source=roce_peers.sh
. tools/tests/guest/roce_peers.sh

# Each guest's eth0 gets an address in a subnet of its own. It is the first GID after the usual ones.
ROUTED_GID=2
ROUTE='10.$((3 - HOST)).0.0/24 via 10.$HOST.0.254 dev eth0'

# device_of INTERFACE
device_of() {
	local file
	file=$(grep -lx "$1" /sys/class/infiniband/*/ports/1/gid_attrs/ndevs/0)
	cut -d / -f 5 <<<"$file"
}

# The router between those subnets is a network namespace behind guest1's eth1.
set_up_router() {
	on_both 'ip address add 10.$HOST.0.1/24 dev eth0'
	ferry-rsh guest1 "set -e; ip netns add router
		ip link add link eth1 name both netns router type macvlan
		ip -n router address add 10.1.0.254/24 dev both
		ip -n router address add 10.2.0.254/24 dev both
		ip -n router link set both up" </dev/null
	touch /tmp/has-router
}

# use_router FORWARDS HOP_LIMIT
use_router() {
	[ -e /tmp/has-router ] || set_up_router
	ferry-rsh guest1 "ip netns exec router sh -c 'cd /proc/sys/net/ipv4; echo $1 >ip_forward
		echo 0 | tee conf/*/send_redirects'" </dev/null
	on_both "ip route replace $ROUTE hoplimit $2"
}

routed_pingpong() { echo "ibv_rc_pingpong -d $(device_of eth0) -g $ROUTED_GID -e -c -s 20000 -n $ROUNDS"; }

expect_no_answer() {
	serve "ss -Hltn sport 18515" "echo \$\$ >/tmp/server; exec $(routed_pingpong)"
	! $(routed_pingpong) guest1 2>/tmp/out || die "it reached the other subnet"
	grep 'retry counter exceeded' /tmp/out
	ferry-rsh guest1 'kill $(cat /tmp/server)' </dev/null
	wait "$server" || true
}

case_router_does_not_forward() {
	use_router 0 64
	expect_no_answer
}

case_hop_limit_runs_out() {
	use_router 1 1
	expect_no_answer
}

case_router_forwards() {
	use_router 1 2
	serve "ss -Hltn sport 18515" "$(routed_pingpong)"
	$(routed_pingpong) guest1
	wait "$server"
	by_cm -c -- rping -s -a 10.2.0.1 -V -C 10 -S 20000
}

is_listening() { ss -Hltn sport 18515 | grep -q .; }

case_between_own_nics() {
	local gid
	for gid in $IPV6 $IPV4; do
		ibv_rc_pingpong -d "$(device_of eth1)" -g "$gid" -e -n "$ROUNDS" &
		eventually is_listening
		ibv_rc_pingpong -d "$(device_of eth0)" -g "$gid" -e -n "$ROUNDS" localhost
		wait $!
	done
}
