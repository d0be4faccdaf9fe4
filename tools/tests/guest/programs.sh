# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Debian's own RDMA programs, between two guests.

# pair PORT COMMAND...: runs a server on guest1 and its client here. Both must succeed.
pair() {
	local port=$1 server
	shift
	ferry-rsh guest1 "$@" </dev/null &
	server=$!
	ferry-rsh guest1 "until ss -Hltn sport $port | grep -q .; do sleep 0.1; done" </dev/null
	"$@" guest1
	wait $server
}

# moves LEAST NEAR FAR COMMAND...: the command must add so much to a counter of each guest's device,
# and the driver must show the same figure as the device.
moves() {
	local least=$1 near=$2 far=$3 before_near before_far
	shift 3
	before_near=$(counter 0 "$near") before_far=$(counter 1 "$far")
	"$@"
	(($(counter 0 "$near") - before_near >= least)) || die "guest0's $near did not move"
	(($(counter 1 "$far") - before_far >= least)) || die "guest1's $far did not move"
	expect "$near in sysfs" "$(cat "/sys/class/infiniband/efa_0/ports/1/hw_counters/$near")" "$(counter 0 "$near")"
}

perftest() { pair 18515 "$1" -c SRD -x 0 -F -n 200 -s 1024 "${@:2}"; }

case_ibv_devinfo() {
	ibv_devinfo | grep PORT_ACTIVE
	expect "the driver" "$(basename "$(readlink /sys/class/infiniband/efa_0/device/driver)")" "$EXPECTED_DRIVER"
}

case_ibv_ud_pingpong() {
	moves 200 send_wrs recv_wrs pair 18515 ibv_ud_pingpong -g 0 -n 200 --chk | tee /tmp/out
	expect "reports of invalid data" "$(grep -c 'invalid data' /tmp/out || true)" 0
}

case_ibv_ud_pingpong_with_events() { moves 200 send_wrs recv_wrs pair 18515 ibv_ud_pingpong -g 0 -n 200 -e; }
case_ib_send_lat() { moves 200 send_wrs recv_wrs perftest ib_send_lat; }
case_ib_send_bw() { moves 200 send_wrs recv_wrs perftest ib_send_bw; }
case_ib_write_lat() { moves 204800 rdma_write_bytes rdma_write_recv_bytes perftest ib_write_lat -I 0; }
case_ib_write_bw() { moves 204800 rdma_write_bytes rdma_write_recv_bytes perftest ib_write_bw; }
case_ib_read_lat() { moves 204800 rdma_read_bytes rdma_read_resp_bytes perftest ib_read_lat; }
case_ib_read_bw() { moves 204800 rdma_read_bytes rdma_read_resp_bytes perftest ib_read_bw; }

case_fi_pingpong_rdm() {
	moves 20 send_wrs recv_wrs pair 47592 fi_pingpong -p efa -e rdm -c
	# The default fabric, efa-direct, has no messages above the MTU.
	moves 3145728 rx_bytes rx_bytes pair 47592 fi_pingpong -p efa -f efa -e rdm -c -I 3 -S 1048576
}

case_fi_pingpong_dgram() { moves 20 send_wrs recv_wrs pair 47592 fi_pingpong -p efa -e dgram -c; }

srd_transfer() {
	ferry-rsh guest1 build/samples/srd_transfer </dev/null &
	build/samples/srd_transfer | grep 'verified 2000 messages'
	wait $!
}

case_srd_transfer_sample() { moves 2000 recv_wrs send_wrs srd_transfer; }

collectives() {
	mpirun -n 4 -x FI_EFA_ENABLE_SHM_TRANSFER=0 build/tests/collectives | grep 'collectives verified'
}

# The program checks the order of its messages, so the device must have mixed some up.
case_open_mpi() {
	local reordered
	reordered=$(counter 0 reordered_wrs)
	moves $((16 << 20)) rx_bytes rx_bytes collectives
	(($(counter 0 reordered_wrs) > reordered)) || die "nothing was reordered"
}
