#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# clients.sh CLIENT TRIAL...: puts one of samples/clients through trials, and prints a line for each.
#
# The client is on guest0. $NIC_GUEST is a guest that has Ferry's device.
set -eu -o pipefail
[ "$FERRY_RANK" = 0 ] || exit 0
# shellcheck source=lib.sh
. tools/tests/guest/lib.sh
client=$1 nic=${NIC_GUEST:-0}
shift

step() { timeout 400 samples/clients/run.sh "$client" "$1"; }
moved() { echo $(($(counter "$nic" tx_bytes) + $(counter "$nic" rx_bytes))); }

# The data must have gone through the device.
trial_transfer() {
	local before
	before=$(moved)
	step transfer
	(($(moved) - before >= $(numfmt --from=iec "$SIZE"))) || die "too little has moved"
}

has_more() { (($(counter "$nic" "$1") > $2)); }

# disturb FAULT MEND: the transfer that is hit may fail, but must neither hang nor find wrong data.
disturb() {
	local struck transfer status=0
	struck=$(counter "$nic" injected_faults)
	ferry ctl fault "$1,guest=$nic,nth=20"
	step transfer 2>/tmp/errors &
	transfer=$!
	eventually has_more injected_faults "$struck" || die "$1 did not strike"
	"$2"
	wait $transfer || status=$?
	[ $status != 124 ] || die "the transfer hangs"
	! grep 'verify\|wrong' /tmp/errors || die "it has found wrong data"
	if [ $status != 0 ]; then
		outcome="ended with $(tail -n 1 /tmp/errors), and was attached again"
		step detach || true
		eventually step attach
	else
		outcome=reconnected
	fi
	trial_transfer
}

failures() { ferry ctl counters failed_wrs; }
has_failed() { [ "$(failures)" != "$1" ]; }

# The link stays cut until the connection has failed.
mend_link() {
	local failed
	failed=$(failures)
	eventually has_failed "$failed" || eventually has_failed "$failed" || die "no request failed"
	ferry ctl fault link-up
}

await_restart() {
	for _ in 1 2 3 4; do
		! eventually has_restarted "$restarts_before" || return 0
	done
	die "the device was not restarted"
}

trial_cut() { disturb link-down mend_link; }

trial_fence() {
	restarts_before=$(restarts)
	# RDS has no timeout and so keeps its QP, and then only an unbind fences the device.
	if [ "$client" = rds ]; then disturb fatal rebind; else disturb fatal await_restart; fi
}

# silence SWITCH GUEST...: for a checker that objects to the client itself, on any device.
silence() {
	local guest
	for guest in "${@:2}"; do ferry-rsh "$guest" "[ ! -e $1 ] || echo 0 >$1" </dev/null; done
}

# Documentation/guides/kernel-clients.rst has the objections.
dma_reports=/sys/kernel/debug/dma-api/num_errors
case $client in
iser) silence $dma_reports guest1 ;;
rds)
	silence $dma_reports guest0 guest1
	silence /proc/sys/kernel/prove_locking guest0 guest1
	;;
esac
ferry-rsh guest1 "$PWD/samples/clients/run.sh $client serve" </dev/null
step attach
for trial; do
	outcome=verified
	"trial_$trial"
	echo "$client $trial: $outcome"
done
step detach
