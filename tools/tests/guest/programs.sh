# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for Debian's own RDMA programs on EFA, between two guests.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh. The
# expect_ functions of peers.sh run a command, and check that the devices have moved at least the
# given number of messages or bytes. `counter N NAME` reads a counter of guest N's emulated device.
#
# These are from peers.sh, where the server runs on guest1:
#
#   expect_sends COUNT COMMAND...
#   expect_bytes_both_ways BYTES COMMAND...
#   expect_counters_grow MINIMUM GUEST0-COUNTER GUEST1-COUNTER COMMAND...
#   server_and_client PORT COMMAND...
#   pingpong COUNT PROGRAM OPTION...
#   run_sample EXPECTED-TEXT PROGRAM
#   run_mpi PROGRAM [OPTION...]
#
# The minimums for libfabric and MPI are lower bounds, which show that the device was used.

# shellcheck source=peers.sh
. tools/tests/guest/peers.sh

MESSAGES=200
MESSAGE_SIZE=1024

# perftest PROGRAM [OPTION...]
perftest() {
	local program=$1
	shift
	server_and_client "$PERFTEST_PORT" "$program" -c SRD -x 0 -F -n $MESSAGES -s $MESSAGE_SIZE "$@"
}

expect_writes() { expect_counters_grow $((MESSAGES * MESSAGE_SIZE)) rdma_write_bytes rdma_write_recv_bytes "$@"; }
expect_reads() { expect_counters_grow $((MESSAGES * MESSAGE_SIZE)) rdma_read_bytes rdma_read_resp_bytes "$@"; }

# The runner sets $EXPECTED_DRIVER to the value of --driver: ferry, or efa for the C driver.
case_ibv_devinfo() {
	ibv_devinfo | grep PORT_ACTIVE
	expect_equal "the driver" "$(basename "$(readlink /sys/class/infiniband/efa_0/device/driver)")" "$EXPECTED_DRIVER"
}

case_ibv_ud_pingpong() { pingpong $MESSAGES ibv_ud_pingpong -g 0 --chk; }
case_ibv_ud_pingpong_with_events() { pingpong $MESSAGES ibv_ud_pingpong -g 0 -e; }
case_ib_send_lat() { expect_sends $MESSAGES perftest ib_send_lat; }
case_ib_send_bw() { expect_sends $MESSAGES perftest ib_send_bw; }
case_ib_write_lat() { expect_writes perftest ib_write_lat -I 0; }
case_ib_write_bw() { expect_writes perftest ib_write_bw; }
case_ib_read_lat() { expect_reads perftest ib_read_lat; }
case_ib_read_bw() { expect_reads perftest ib_read_bw; }

fi_pingpong_on_efa() { server_and_client "$FI_PINGPONG_PORT" fi_pingpong -p efa "$@"; }

case_fi_pingpong_rdm() {
	expect_sends 20 fi_pingpong_on_efa -e rdm -c
	# The default fabric, efa-direct, has no messages above the MTU.
	expect_bytes_both_ways $((3 << 20)) fi_pingpong_on_efa -f efa -e rdm -c -I 3 -S $((1 << 20))
}

case_fi_pingpong_dgram() { expect_sends 20 fi_pingpong_on_efa -e dgram -c; }

# In the sample, guest0 is the receiver.
case_srd_transfer_sample() {
	# The sample sends 2000 messages.
	expect_counters_grow 2000 recv_wrs send_wrs run_sample 'verified 2000 messages' build/samples/srd_transfer
}

# The program checks the order of its messages, which is a test only if the device has reordered.
case_open_mpi() {
	local reordered_before
	reordered_before=$(counter 0 reordered_wrs)
	expect_bytes_both_ways $((16 << 20)) run_mpi build/tests/collectives -x FI_EFA_ENABLE_SHM_TRANSFER=0
	(($(counter 0 reordered_wrs) > reordered_before)) || die "nothing was reordered"
}

case_open_mpi_one_sided() { expect_bytes_both_ways $((2 << 20)) run_mpi build/tests/windows; }
