# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash disable=SC2016 # each guest expands $HOST
# RoCE on the interfaces that are stacked on a guest's own, and in network namespaces.

# shellcheck source=roce_peers.sh
. tools/tests/guest/roce_peers.sh

# The address of an interface v is the first GID after those of eth0.
ADDRESS_V='ip link set v addrgenmode none up; ip address add 198.51.100.$HOST/24 dev v'

gid_on_v() {
	local file
	file=$(grep -slx v /sys/class/infiniband/*/ports/1/gid_attrs/ndevs/* || true)
	[ -n "$file" ] && echo "${file##*/}"
}

# rping_on TYPE...
rping_on() {
	on_both "ip link add link eth0 name v type $*; $ADDRESS_V"
	eventually gid_on_v
	rping_to 198.51.100.2
	on_both "ip link delete v"
}

case_vlan() { rping_on vlan id 5; }
case_macvlan() { rping_on macvlan; }
case_ipvlan() { rping_on ipvlan mode l2; }

# Each knows where the other is, so only the tags keep them apart.
case_vlans_are_kept_apart() {
	local index received
	on_both "ip link add link eth0 name v type vlan id \$((4 + HOST)); $ADDRESS_V"'
		ip neighbour add 198.51.100.$((3 - HOST)) lladdr 02:fe:44:00:00:0$((3 - HOST)) dev v'
	index=$(eventually gid_on_v) received=$(counter 1 rx_frames)
	serve "ss -Hltn sport 18515" "echo \$\$ >/tmp/server; exec ibv_rc_pingpong -e -g $index"
	! ibv_rc_pingpong -g "$index" guest1 2>/tmp/out || die "it reached another VLAN"
	grep 'retry counter exceeded' /tmp/out
	expect "guest1's rx_frames" "$(counter 1 rx_frames)" "$received"
	ferry-rsh guest1 'kill $(cat /tmp/server)' </dev/null
	on_both "ip link delete v"
}

case_device_in_a_namespace() {
	rdma system set netns exclusive
	ip netns add container
	rdma dev set ferry_0 netns container
	expect "the devices left behind" "$(rdma dev)" ""
	ip link add link eth0 name v netns container type macvlan
	HOST=1 ip netns exec container sh -ec "$ADDRESS_V"
	ferry-rsh guest1 "HOST=2; ip link add link eth0 name v type macvlan; $ADDRESS_V" </dev/null
	serve "$CM_LISTENS" rping -s -a 198.51.100.2 -V -C 10
	ip netns exec container rping -c -a 198.51.100.2 -V -v -C 10 | grep rdma-ping-9
	wait "$server"
	ferry-rsh guest1 ip link delete v </dev/null
	# The device comes back once its namespace has gone.
	ip netns delete container
	eventually test -e /sys/class/infiniband/ferry_0
	eventually rdma system set netns shared
}
