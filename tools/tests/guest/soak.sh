# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The case with at least ten minutes of verified traffic and object churn, under random faults.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.
# `verbs NAME` runs a test or a helper program (a tool) of tools/tests/verbs. ferry_kverbs_test is a
# test module that makes traffic from the kernel. `counter N NAME` reads a counter of guest N's
# emulated device. `ferry run --fault help` describes the faults.

# The values are arbitrary. err= is the WR's vendor_err on EFA, and its ibv_wc_status on RoCE.
SOAK_FAULTS=(
	"admin-fail,op=create-qp" "admin-fail,op=reg-mr" "admin-fail,op=create-cq" "admin-fail"
	"admin-delay,ms=200" "admin-repeat" "admin-drop" "admin-corrupt" "admin-wrong-id"
	"rnr,count=20" "delay,ms=20,count=50" "request-fail,err=12" "event-wild" "warning"
	"link-down" "fatal"
)

# Arms one fault for two seconds, with a kernel client at work if the device lets it start.
soak_round() {
	modprobe ferry_kverbs_test case=load || true
	sleep 1
	ferry ctl fault "${SOAK_FAULTS[RANDOM % ${#SOAK_FAULTS[@]}]}"
	sleep 2
	ferry ctl fault clear link-up
	if [ -d /sys/module/ferry_kverbs_test ]; then
		# The module's result is a negative errno after a failure.
		(($(client_parameter result) >= 0)) || die "the kernel client has lost a WR or seen bad data"
		rmmod ferry_kverbs_test
	fi
	# The tool fails if the fault has left the device unusable.
	if ! verbs try_once; then
		rebind
	fi
}

case_soak() {
	local deadline=$((SECONDS + 600)) rounds=0 workers=() worker
	for worker in 1 2 3; do
		# The tool makes, uses and destroys objects. Its argument is its random seed.
		start_tool churn "$worker"
		workers+=("$TOOL_PID")
	done
	# This seeds the choice of faults.
	RANDOM=1
	# A slow machine takes longer, and does no fewer rounds.
	while ((rounds < 60 || SECONDS < deadline)); do
		soak_round
		rounds=$((rounds + 1))
	done
	for worker in "${workers[@]}"; do
		stop_tool "$worker"
	done

	rebind
	verbs send_write_and_read
	# These lower bounds are loose. They show that the case has had both faults and traffic.
	(($(counter 0 injected_faults) > 20)) || die "only $(counter 0 injected_faults) faults were injected"
	(($(counter 0 recv_wrs) > 10000)) || die "only $(counter 0 recv_wrs) messages were received"
}
