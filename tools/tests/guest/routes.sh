# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for RoCE through an IP router, and between a guest's own NICs. There are two guests,
# with two NICs each.
#
# The cases that call use_router give each guest's eth0 an address in a subnet of its own. The
# router between those subnets is a network namespace behind guest1's eth1.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh. In a
# script for on_both_guests, $HOST is 1 in guest0 and 2 in guest1.
#
# `start_server PROBE COMMAND...` starts a server on guest1, and waits until the command PROBE
# prints something there. start_endless_server does so for a server that has to be killed.
# shellcheck disable=SC2016 # each guest expands $HOST

# shellcheck source=roce_peers.sh
. tools/tests/guest/roce_peers.sh

# The routed address gets the first GID after eth0's link-local and IPv4 ones.
ROUTED_GID=2
# 3 - HOST is the other guest's $HOST.
ROUTE_TO_OTHER_GUEST='10.$((3 - HOST)).0.0/24 via 10.$HOST.0.254 dev eth0'

# rdma_device_of INTERFACE
rdma_device_of() {
	local interface=$1 file
	file=$(grep -lx "$interface" /sys/class/infiniband/*/ports/1/gid_attrs/ndevs/0)
	cut -d / -f 5 <<<"$file"
}

make_router() {
	on_both_guests 'ip address add 10.$HOST.0.1/24 dev eth0'
	ferry-rsh guest1 "set -e
		ip netns add router
		ip link add link eth1 name both netns router type macvlan
		ip -n router address add 10.1.0.254/24 dev both
		ip -n router address add 10.2.0.254/24 dev both
		ip -n router link set both up" </dev/null
	touch /tmp/has-router
}

# use_router IP_FORWARD HOP_LIMIT: IP_FORWARD is 1 if the router is to forward, and else 0. A packet
# needs a hop limit of 2 to pass the router.
use_router() {
	local ip_forward=$1 hop_limit=$2
	if [ ! -e /tmp/has-router ]; then
		make_router
	fi
	# An ICMP redirect would teach the guests to go around the router, so redirects are off.
	ferry-rsh guest1 "ip netns exec router sh -c 'cd /proc/sys/net/ipv4; echo $ip_forward >ip_forward
		echo 0 | tee conf/*/send_redirects'" </dev/null
	on_both_guests "ip route replace $ROUTE_TO_OTHER_GUEST hoplimit $hop_limit"
}

# Prints the command of a ping-pong between the routed addresses.
routed_pingpong() {
	echo "ibv_rc_pingpong -d $(rdma_device_of eth0) -g $ROUTED_GID -e -c -s 20000 -n $ITERATIONS"
}

expect_retries_to_run_out() {
	start_endless_server "$(listening_on "$PERFTEST_PORT")" "$(routed_pingpong)"
	if $(routed_pingpong) guest1 2>/tmp/out; then
		die "the ping-pong has reached the other subnet"
	fi
	grep 'retry counter exceeded' /tmp/out
	kill_endless_server
	wait "$SERVER_PID" || true
}

case_router_does_not_forward() {
	use_router 0 64
	expect_retries_to_run_out
}

case_hop_limit_runs_out() {
	use_router 1 1
	expect_retries_to_run_out
}

case_router_forwards() {
	use_router 1 2
	start_server "$(listening_on "$PERFTEST_PORT")" "$(routed_pingpong)"
	$(routed_pingpong) guest1
	wait "$SERVER_PID"
	# This runs the rping server on guest1, and then its client here, with -c added.
	cm_server_and_client -c -- rping -s -a 10.2.0.1 -V -C 10 -S 20000
}

local_server_listens() { ss -Hltn sport "$PERFTEST_PORT" | grep -q .; }

case_between_own_nics() {
	local gid server
	for gid in $GID_IPV6 $GID_IPV4; do
		ibv_rc_pingpong -d "$(rdma_device_of eth1)" -g "$gid" -e -n "$ITERATIONS" &
		server=$!
		eventually local_server_listens
		ibv_rc_pingpong -d "$(rdma_device_of eth0)" -g "$gid" -e -n "$ITERATIONS" localhost
		wait $server
	done
}
