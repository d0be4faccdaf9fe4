# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash disable=SC2154 # lib.sh sets $started
# What both drivers must do, beyond the tests of the verbs program.

case_posting_makes_no_system_call() {
	strace -o /tmp/calls verbs post_and_poll
	expect "the calls from start to end" "$(sed -n '/"\/start"/,/"\/end"/p' /tmp/calls | wc -l)" 2
}

case_small_message_overtakes_large_write() {
	(($(verbs count_overtaking) > 0))
}

case_rdma_resource_and_statistic() {
	local before
	start steady_traffic
	rdma -dd resource | grep 'pd 2 cq 2 qp 2 cm_id 0 mr 2 ctx 2'
	expect "QPs" "$(rdma -dd resource show qp | grep -c "type DRIVER.* state RTS .*pid $started comm verbs")" 2
	before=$(rdma statistic show link efa_0/1 | grep -o ' send_wrs [0-9]*')
	sleep 1
	finish "$started"
	(($(rdma statistic show link efa_0/1 | grep -o ' send_wrs [0-9]*' | cut -c11-) > ${before##* }))
}

case_ctl_shows_live_objects() {
	start leave_work_behind
	ferry ctl objects --guest 0 | grep -E '^guest0 qp 0x.* transport=srd state=rts qkey=0x1234 sends=8 '
	ferry ctl objects --guest 0 --count | grep -x 'guest0 mr 1'
}

keep_alives() { cat /sys/class/infiniband/efa_0/hw_counters/keep_alive_rcvd; }
more_keep_alives() { (($(keep_alives) > $1)); }

case_keep_alive_and_notifications() {
	local lines
	eventually more_keep_alives "$(keep_alives)"
	lines=$(dmesg | wc -l)
	ferry ctl fault warning,guest=0
	eventually more_keep_alives "$(keep_alives)"
	expect "new lines in the log" $(($(dmesg | wc -l) - lines)) 2
	verbs send_write_and_read
}

case_rmmod_and_insmod() {
	local module
	module=$(modinfo -n "$DRIVER")
	for _ in $(seq "$(rounds 2 5)"); do
		rmmod "$DRIVER"
		expect_silence ferry ctl objects --guest 0
		insmod "$module"
		verbs send_write_and_read
	done
}

case_peer_is_unreachable() { verbs peer_is_unreachable; }

# This one must be last: it takes guest1 down.
case_peer_dies_then_its_machine() { verbs peer_dies_then_its_machine; }
