# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for RoCE on an interface that is stacked on a guest's eth0, such as a VLAN, and in a network
# namespace. Two guests.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh. In a
# script for on_both_guests, $HOST is 1 in guest0 and 2 in guest1. `counter N NAME` reads a counter
# of guest N's emulated device.
# shellcheck disable=SC2016 # each guest expands $HOST

# shellcheck source=roce_peers.sh
. tools/tests/guest/roce_peers.sh

# The stacked interface is named "upper". It gets no link-local address, and so only one GID.
CONFIGURE_UPPER='ip link set upper addrgenmode none up; ip address add 198.51.100.$HOST/24 dev upper'

# Prints the index of the GID of "upper", or fails if it has none yet.
upper_gid() {
	local file
	file=$(grep -slx upper /sys/class/infiniband/*/ports/1/gid_attrs/ndevs/* || true)
	if [ -z "$file" ]; then
		return 1
	fi
	echo "${file##*/}"
}

# rping_over TYPE [OPTION...]: the arguments are those of `ip link add ... type`.
rping_over() {
	on_both_guests "ip link add link eth0 name upper type $*; $CONFIGURE_UPPER"
	eventually upper_gid
	rping_to 198.51.100.2
	on_both_guests "ip link delete upper"
}

case_vlan() { rping_over vlan id 5; }
case_macvlan() { rping_over macvlan; }
case_ipvlan() { rping_over ipvlan mode l2; }

# The guests are in VLANs 5 and 6. Each is told the other's MAC address, so only the tags keep them
# apart. Guest N's MAC address is 02:fe:44:00:00:0(N + 1), and 3 - HOST is the other guest's $HOST.
case_vlans_are_kept_apart() {
	local gid received_before
	on_both_guests "ip link add link eth0 name upper type vlan id \$((4 + HOST)); $CONFIGURE_UPPER"'
		ip neighbour add 198.51.100.$((3 - HOST)) lladdr 02:fe:44:00:00:0$((3 - HOST)) dev upper'
	gid=$(eventually upper_gid)
	received_before=$(counter 1 rx_frames)

	# This starts the server on guest1, and waits until it listens.
	start_endless_server "$(listening_on "$PERFTEST_PORT")" "ibv_rc_pingpong -e -g $gid"
	if ibv_rc_pingpong -g "$gid" guest1 2>/tmp/out; then
		die "the ping-pong has reached another VLAN"
	fi
	grep 'retry counter exceeded' /tmp/out
	expect_equal "guest1's rx_frames" "$(counter 1 rx_frames)" "$received_before"
	kill_endless_server
	on_both_guests "ip link delete upper"
}

# The RDMA device moves into a container's namespace, and is used there through a macvlan.
case_device_in_a_namespace() {
	rdma system set netns exclusive
	ip netns add container
	rdma dev set ferry_0 netns container
	expect_equal "the list of devices outside" "$(rdma dev)" ""
	ip link add link eth0 name upper netns container type macvlan
	HOST=1 ip netns exec container sh -ec "$CONFIGURE_UPPER"
	ferry-rsh guest1 "HOST=2; ip link add link eth0 name upper type macvlan; $CONFIGURE_UPPER" </dev/null

	start_server "$CM_LISTENER" rping -s -a 198.51.100.2 -V -C 10
	# rping numbers its ten messages from 0, so rdma-ping-9 is the last.
	ip netns exec container rping -c -a 198.51.100.2 -V -v -C 10 | grep rdma-ping-9
	wait "$SERVER_PID"

	ferry-rsh guest1 ip link delete upper </dev/null
	# The device comes back once its namespace has gone.
	ip netns delete container
	eventually test -e /sys/class/infiniband/ferry_0
	eventually rdma system set netns shared
}
