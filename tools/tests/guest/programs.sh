# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# Debian's own RDMA programs, between two guests.

# shellcheck source=peers.sh
. tools/tests/guest/peers.sh

perftest() { pair 18515 "$1" -c SRD -x 0 -F -n 200 -s 1024 "${@:2}"; }

case_ibv_devinfo() {
	ibv_devinfo | grep PORT_ACTIVE
	expect "the driver" "$(basename "$(readlink /sys/class/infiniband/efa_0/device/driver)")" "$EXPECTED_DRIVER"
}

case_ibv_ud_pingpong() { pingpong 200 ibv_ud_pingpong -g 0 --chk; }
case_ibv_ud_pingpong_with_events() { pingpong 200 ibv_ud_pingpong -g 0 -e; }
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

case_srd_transfer_sample() { moves 2000 recv_wrs send_wrs both_run 'verified 2000 messages' build/samples/srd_transfer; }

# The program checks the order of its messages, so the device must have mixed some up.
case_open_mpi() {
	local reordered
	reordered=$(counter 0 reordered_wrs)
	moves $((16 << 20)) rx_bytes rx_bytes mpi build/tests/collectives -x FI_EFA_ENABLE_SHM_TRANSFER=0
	(($(counter 0 reordered_wrs) > reordered)) || die "nothing was reordered"
}

case_open_mpi_one_sided() { one_sided build/tests/windows; }
