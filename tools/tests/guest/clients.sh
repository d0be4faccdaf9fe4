#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# clients.sh CLIENT SCENARIO...: runs one of the kernel's RDMA clients in samples/clients through
# scenarios, and prints a line for each. A scenario is a function scenario_NAME below.
#
# CLIENT is a protocol such as NFS, whose server runs on guest1 and is used from guest0. $NIC_GUEST
# is the number of a guest that has Ferry's device, and $SIZE is the amount of data in a transfer.
#
# `counter N NAME` reads a counter of guest N's emulated device. `ferry ctl` inspects the emulated
# device, or injects a fault into it. ferry-rsh runs a command in another guest.
set -eu -o pipefail
if [ "$FERRY_RANK" != 0 ]; then
	exit 0
fi
# shellcheck source=lib.sh
. tools/tests/guest/lib.sh

CLIENT=$1
shift
NIC_GUEST=${NIC_GUEST:-0}
STATUS_OF_TIMEOUT=124

# sample attach|transfer|detach: has samples/clients/run.sh do that for $CLIENT.
sample() {
	local action=$1
	timeout 400 samples/clients/run.sh "$CLIENT" "$action"
}

device_bytes() { echo $(($(counter "$NIC_GUEST" tx_bytes) + $(counter "$NIC_GUEST" rx_bytes))); }

# The sample verifies its data, which must also have gone through the device.
scenario_transfer() {
	local before
	before=$(device_bytes)
	sample transfer
	(($(device_bytes) - before >= $(numfmt --from=iec "$SIZE"))) || die "the device has moved too little"
}

# has_injected_since COUNT
has_injected_since() {
	local earlier_count=$1
	(($(counter "$NIC_GUEST" injected_faults) > earlier_count))
}

# transfer_with_fault FAULT RECOVER...: injects the fault in the middle of a transfer, and then runs
# the command RECOVER. That transfer may fail, but must neither hang nor find wrong data, and the
# next one must work. Sets $outcome to the text that describes how the first transfer has ended.
transfer_with_fault() {
	local fault=$1 injected_before transfer status=0
	shift
	injected_before=$(counter "$NIC_GUEST" injected_faults)
	# The fault takes effect at the 20th send WR, an arbitrary one within the transfer.
	ferry ctl fault "$fault,guest=$NIC_GUEST,nth=20"
	sample transfer 2>/tmp/errors &
	transfer=$!
	eventually has_injected_since "$injected_before" || die "$fault was not injected"
	"$@"

	wait $transfer || status=$?
	if [ $status = $STATUS_OF_TIMEOUT ]; then
		die "the transfer hangs"
	fi
	if grep 'verify\|wrong' /tmp/errors; then
		die "the transfer has found wrong data"
	fi
	if [ $status = 0 ]; then
		outcome=reconnected
	else
		outcome="ended with $(tail -n 1 /tmp/errors), and was attached again"
		sample detach || true
		eventually sample attach
	fi
	scenario_transfer
}

failed_wrs() { ferry ctl counters failed_wrs; }

# has_failed_wrs_since COUNTS
has_failed_wrs_since() {
	local earlier_counts=$1
	[ "$(failed_wrs)" != "$earlier_counts" ]
}

# The link stays down until the connection has failed.
restore_link() {
	WAIT_SECONDS=120 eventually has_failed_wrs_since "$(failed_wrs)" || die "no WR has failed"
	ferry ctl fault link-up
}

# wait_for_restart COUNT: waits until the driver has reset the device and registered it again more
# than COUNT times.
wait_for_restart() {
	local earlier_count=$1
	WAIT_SECONDS=240 eventually has_restarted_since "$earlier_count" || die "the device was not restarted"
}

scenario_link_down() { transfer_with_fault link-down restore_link; }

scenario_reset() {
	if [ "$CLIENT" = rds ]; then
		# RDS has no timeout, and so keeps its QP active. The driver puts off the reset
		# while a QP is active, so only an unbind resets the device.
		transfer_with_fault fatal rebind
	else
		transfer_with_fault fatal wait_for_restart "$(restart_count)"
	fi
}

# disable_checker FILE GUEST...: turns off one of the kernel's own debugging checks, by writing 0 to
# a file that only Ferry's debug kernel (a build with KASAN, lockdep and the like) has.
disable_checker() {
	local file=$1 guest
	shift
	for guest; do
		ferry-rsh "$guest" "[ ! -e $file ] || echo 0 >$file" </dev/null
	done
}

# These checkers object to the client itself, on any device. Documentation/guides/kernel-clients.rst
# has their reports.
DMA_DEBUG=/sys/kernel/debug/dma-api/num_errors
LOCKDEP=/proc/sys/kernel/prove_locking
case $CLIENT in
iser) disable_checker $DMA_DEBUG guest1 ;;
rds)
	disable_checker $DMA_DEBUG guest0 guest1
	disable_checker $LOCKDEP guest0 guest1
	;;
esac

ferry-rsh guest1 "$PWD/samples/clients/run.sh $CLIENT serve" </dev/null
sample attach
for scenario; do
	outcome=verified
	"scenario_$scenario"
	echo "$CLIENT $scenario: $outcome"
done
sample detach
