# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# At least ten minutes of verified traffic and object churn, under random faults.

case_soak() {
	local end=$((SECONDS + 600)) round=0 workers=() worker faults=(
		"admin-fail,op=create-qp" "admin-fail,op=reg-mr" "admin-fail,op=create-cq" "admin-fail"
		"admin-delay,ms=200" "admin-repeat" "admin-drop" "admin-corrupt" "admin-wrong-id"
		"rnr,count=20" "delay,ms=20,count=50" "request-fail,err=12" "event-wild" "warning"
		"link-down" "fatal"
	)
	for worker in 1 2 3; do
		start churn "$worker"
		workers+=("$started")
	done
	RANDOM=1
	# A slow machine takes longer, and does no less.
	while ((round++ < 60 || SECONDS < end)); do
		modprobe ferry_kverbs_test case=load || true
		sleep 1
		ferry ctl fault "${faults[RANDOM % ${#faults[@]}]}"
		sleep 2
		ferry ctl fault clear link-up
		if [ -d /sys/module/ferry_kverbs_test ]; then
			(($(client_parameter result) >= 0)) || die "the kernel client lost a request or saw bad data"
			rmmod ferry_kverbs_test
		fi
		verbs try_once || rebind
	done
	for worker in "${workers[@]}"; do
		finish "$worker"
	done
	rebind
	verbs send_write_and_read
	(($(counter 0 injected_faults) > 20)) || die "only $(counter 0 injected_faults) faults struck"
	(($(counter 0 recv_wrs) > 10000)) || die "only $(counter 0 recv_wrs) messages came"
}
