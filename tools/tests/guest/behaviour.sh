# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for what both of EFA's drivers must do, beyond the tests of the verbs program. Two guests.
# The first case also runs on the RoCE device.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh. The
# drivers are ferry.ko and the kernel's C driver. `verbs NAME` runs a test or a helper program (a
# tool) of tools/tests/verbs. `ferry ctl` inspects the emulated device, or injects a fault into it.
#
# start_tool runs a tool in the background and sets $TOOL_PID, `eventually COMMAND...` repeats a
# command until it succeeds.

# The tool marks its posts and polls by a system call on "/start" before, and one on "/end" after.
# Those two calls must be all that strace sees from the one to the other.
case_posting_makes_no_system_call() {
	strace -o /tmp/calls verbs post_and_poll
	expect_equal "the calls from start to end" "$(sed -n '/"\/start"/,/"\/end"/p' /tmp/calls | wc -l)" 2
}

# SRD does not keep the order of messages. The tool prints how often, in 16 tries, a send has
# overtaken a write.
case_small_message_overtakes_large_write() {
	(($(verbs count_overtaking) > 0))
}

reported_send_wrs() { rdma statistic show link efa_0/1 | grep -o ' send_wrs [0-9]*' | cut -d' ' -f3; }

case_rdma_resource_and_statistic() {
	local qps before
	start_tool steady_traffic
	# The tool has two endpoints, each with one object of each kind.
	rdma -dd resource | grep 'pd 2 cq 2 qp 2 cm_id 0 mr 2 ctx 2'
	qps=$(rdma -dd resource show qp | grep -c "type DRIVER.* state RTS .*pid $TOOL_PID comm verbs")
	expect_equal "the number of the tool's QPs" "$qps" 2

	before=$(reported_send_wrs)
	sleep 1
	stop_tool "$TOOL_PID"
	(($(reported_send_wrs) > before))
}

case_ctl_shows_live_objects() {
	start_tool leave_work_behind
	# The tool has one QP with eight WRs that never complete, and one MR. 0x1234 is QKEY of
	# tools/tests/verbs/endpoint.h.
	ferry ctl objects --guest 0 | grep -E '^guest0 qp 0x.* transport=srd state=rts qkey=0x1234 sends=8 '
	ferry ctl objects --guest 0 --count | grep -x 'guest0 mr 1'
}

keep_alive_count() { cat /sys/class/infiniband/efa_0/hw_counters/keep_alive_rcvd; }

# has_keep_alive_since COUNT
has_keep_alive_since() {
	local earlier_count=$1
	(($(keep_alive_count) > earlier_count))
}

wait_for_keep_alive() { eventually has_keep_alive_since "$(keep_alive_count)"; }

# Counts the kernel's messages about the device. The kernel may print others at any time.
device_log_lines() { dmesg | grep -c "$PCI_ADDRESS"; }

# The fault sends two events that the driver only logs. A later keep-alive shows that the
# driver has handled them.
case_keep_alive_and_notifications() {
	local log_lines
	wait_for_keep_alive
	log_lines=$(device_log_lines)
	ferry ctl fault warning,guest=0
	wait_for_keep_alive
	expect_equal "the number of new lines in the log" $(($(device_log_lines) - log_lines)) 2
	verbs send_write_and_read
}

case_rmmod_and_insmod() {
	local module
	module=$(modinfo -n "$DRIVER")
	for _ in 1 2; do
		rmmod "$DRIVER"
		expect_no_output ferry ctl objects --guest 0
		insmod "$module"
		verbs send_write_and_read
	done
}

case_peer_is_unreachable() { verbs peer_is_unreachable; }

# This case must be the last, since it takes guest1 down.
case_peer_dies_then_its_machine() { verbs peer_dies_then_its_machine; }
