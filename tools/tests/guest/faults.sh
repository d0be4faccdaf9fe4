# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The fault cases for both devices: what the driver must survive. Most run on the debug kernel,
# whose checkers fail the run if they report. `ferry run --fault help` describes the faults.
#
# tools/tests/src/faults.rs sets the admin timeout to 1.5 seconds. So a delay of 300 ms is in time,
# and one of 2000 ms is late, but ends before the timeout has passed twice.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.
# `verbs NAME` runs a test or a helper program (a tool) of tools/tests/verbs. start_tool runs a tool
# in the background. kernel_client runs a case of the test module in tools/tests/kernel.
# `counter N NAME` reads a counter of guest N's emulated device. `quick_or_stress A B` gives B under
# `make stress`, and else A. An admin command is a request on the device's control queue, and a
# restart is the driver's own reset and re-registration of a failed device.
#
# A fault is written KIND[,KEY=VALUE...]: op= picks an admin command, nth= the first matching event
# that is hit, and count= how many are. The -wild faults produce garbage. These are from lib.sh too:
#
#   under_fault FAULT COMMAND...      the device must inject the fault while the command runs
#   expect_restart_after COMMAND...   the driver must restart the device after the command
#   remove_under_load COMMAND...      the command takes the device away from busy users
#   eventually COMMAND...             repeats the command until it succeeds
#   bind, unbind, rebind              bind the driver to the PCI device, or unbind it, or both
#   start_kernel_load                 starts endless traffic from the test module
#   $DEVICE, $DRIVER                  efa or roce; ferry, or efa for the kernel's C driver

expect_device_works() { verbs send_write_and_read; }

# With "harmless" the tool's verb must succeed in spite of the fault, and with "late" it must time
# out.
case_late_or_wrong_admin_completions() {
	local fault
	for fault in admin-repeat admin-delay,ms=300; do
		verbs faulty_completion "$fault" harmless
	done
	verbs faulty_completion admin-drop late
	for fault in admin-corrupt $(quick_or_stress "" admin-wrong-id) admin-drop,count=all; do
		expect_restart_after verbs admin_queue_is_lost "$fault"
	done
	# The driver restarts a device only five times, and a rebind starts that count again.
	rebind
	expect_device_works
}

pinned_pages() {
	# Each CPU keeps a part of the counts to itself until it is asked.
	echo 1 >/proc/sys/vm/stat_refresh
	awk '/^nr_foll_pin_acquired/ { pins += $2 } /^nr_foll_pin_released/ { pins -= $2 } END { print pins }' /proc/vmstat
}

# The driver puts off a reset only for QPs that move data. So it must reset the device and unpin the
# pages while a process with idle QPs still has the device open.
case_idle_process_does_not_delay_a_reset() {
	local pinned_before
	pinned_before=$(pinned_pages)
	start_tool stay_idle
	expect_restart_after verbs end_without_admin_queue
	expect_equal "the number of pinned pages" "$(pinned_pages)" "$pinned_before"
	kill_and_wait "$TOOL_PID"
	expect_device_works
	rebind
}

# run_tool_and_rebind TOOL ARGUMENT...
run_tool_and_rebind() {
	verbs "$@"
	rebind
}

# Once a verb that takes access to memory away has returned 0, the device must not reach that
# memory, whatever fault the verb's command has met. The tools take a list of such verbs, called
# paths. With "works" the verb's first or second call must succeed, and with "may-fail" it need not.
case_revoked_access_is_gone() {
	local fault path paths=dereg,destroy-qp,reset-qp,fail-qp,destroy-cq
	# These paths may reset the device, so each gets a process of its own.
	local resetting_paths=()
	if [ "$DEVICE" = efa ]; then
		paths+=,destroy-ah
	else
		paths+=,rereg-access,rereg-pd,dealloc-mw,resize-cq,destroy-srq,resize-srq
		paths+=,rereg-range,rereg-on-demand,dereg-on-demand
		resetting_paths=(unmap destroy-target close)
	fi
	for path in "$paths" "${resetting_paths[@]}"; do
		run_tool_and_rebind revoke_without_admin_queue "$path"
		for fault in admin-fail $(quick_or_stress "" "admin-repeat admin-wild admin-delay,ms=300"); do
			run_tool_and_rebind revoke_under_fault "$fault" works "$path"
		done
		for fault in $(quick_or_stress "" "admin-delay,ms=2000 admin-drop"); do
			run_tool_and_rebind revoke_under_fault "$fault" may-fail "$path"
		done
	done
	# These faults close the admin queue, so a process can try only one path.
	for fault in $(quick_or_stress "" "admin-corrupt admin-wrong-id"); do
		for path in ${paths//,/ } "${resetting_paths[@]}"; do
			run_tool_and_rebind revoke_under_fault "$fault" may-fail "$path"
		done
	done
}

case_refused_and_late_commands() {
	verbs refused_destroys_leave_objects_whole
	verbs late_create_is_undone
	verbs late_destroy_spares_the_next_owner
	if [ "$DEVICE" = roce ]; then
		verbs late_resize_is_applied
	fi
}

expect_client_to_lose_the_device() {
	if kernel_client ud; then
		die "the device was not stopped"
	fi
}

# A kernel client frees its buffers whatever a destroy returns. So the driver has to stop the QP in
# some other way, and resets the device only if there is no other way.
case_refusals_of_kernel_queues() {
	local restarts_before
	restarts_before=$(restart_count)
	start_tool steady_traffic
	# The driver moves the QP to the error state, and destroys it at a later try.
	under_fault admin-fail,op=destroy-qp,count=2 kernel_client ud
	# An answer that comes before the timeout has passed twice costs no reset. The modify-qp is
	# the one by which the kernel load drains its QPs as it is unloaded.
	under_fault admin-delay,ms=2000,op=destroy-qp kernel_client ud
	start_kernel_load
	under_fault admin-delay,ms=2000,op=modify-qp rmmod ferry_kverbs_test
	stop_tool "$TOOL_PID"
	expect_equal "the number of restarts" "$(restart_count)" "$restarts_before"

	ferry ctl fault admin-drop,op=destroy-qp
	expect_restart_after expect_client_to_lose_the_device
	expect_device_works
}

driver_has_given_up() { dmesg | grep 'giving up on the device after 5 restarts'; }

# The driver restarts a device five times, and gives up at the sixth failure.
case_restarts_are_bounded() {
	# Probe's third register read is the first that waits for the reset. Six lost reads take
	# longer than the reset's timeout. That time must not count, so the bind must succeed.
	unbind
	under_fault read-drop,nth=3,count=6 bind
	# These are the first four restarts.
	for _ in 1 2 3 4; do
		expect_restart_after ferry ctl fault fatal
	done
	expect_device_works

	# This is the fifth restart. Only EFA has a PCI function-level reset, which the driver uses
	# if the device does not confirm its ordinary reset.
	if [ "$DEVICE" = efa ]; then
		under_fault read-drop expect_restart_after ferry ctl fault fatal
	else
		expect_restart_after verbs reset_takes_the_port_down
	fi
	expect_device_works

	ferry ctl fault fatal
	eventually driver_has_given_up
	expect_no_output ls /sys/class/infiniband
	rebind
	expect_device_works
}

# A slot is the place of one outstanding command in the admin queue.
case_failed_commands_leak_no_slot() {
	verbs failed_commands_leak_no_slot
	verbs commands_are_in_flight_together
}

kill_tool_and_unbind() {
	kill_and_wait "$TOOL_PID"
	unbind
}

# destroy_everything_under FAULT: the device must not be left with a way into memory that is freed.
destroy_everything_under() {
	local fault=$1
	start_tool leave_work_behind
	under_fault "$fault" kill_tool_and_unbind
	bind
	expect_equal "the number of DMA faults after $fault" "$(counter 0 dma_faults)" 0
}

case_failed_destroys_free_nothing_in_use() {
	local common="destroy-qp destroy-cq dereg-mr dealloc-pd dealloc-uar destroy-eq" commands command
	# Outside `make stress`, only the objects that own memory are tried, each on one device.
	case $DEVICE in
	efa) commands=$(quick_or_stress "destroy-qp dereg-mr destroy-eq" "$common destroy-ah") ;;
	roce) commands=$(quick_or_stress "destroy-cq destroy-srq" "$common destroy-srq dealloc-mw dealloc-xrcd detach-group") ;;
	esac
	for command in $commands; do
		destroy_everything_under "admin-fail,op=$command"
	done
	for command in $(quick_or_stress destroy-qp "$commands"); do
		destroy_everything_under "admin-drop,op=$command"
	done
	expect_device_works
}

# Lets the kernel's fault injection fail any allocation, quietly, once a process asks for that.
allow_allocation_faults() {
	local allocator
	for allocator in failslab fail_page_alloc; do
		echo N >"/sys/kernel/debug/$allocator/ignore-gfp-wait"
		echo 0 >"/sys/kernel/debug/$allocator/verbose"
	done
	echo 0 >/sys/kernel/debug/fail_page_alloc/min-order
}

# A verb that fails halfway leaves nothing behind.
case_error_paths_of_verbs() {
	verbs failed_commands_in_verbs
	verbs unwritable_responses
	verbs oversized_receive_ring
	allow_allocation_faults
	verbs failed_allocations_in_verbs
}

# A probe that fails halfway leaves nothing behind.
case_error_paths_of_probe() {
	local nth injected_before
	unbind
	# This fails each of probe's commands in turn, until there is none left to fail. Outside
	# `make stress` it fails only each sixth.
	for ((nth = 1; ; nth += $(quick_or_stress 6 1))); do
		injected_before=$(counter 0 injected_faults)
		ferry ctl fault "admin-fail,nth=$nth"
		bind 2>/dev/null || true
		ferry ctl fault clear
		unbind_if_bound
		expect_no_output ferry ctl objects
		if (($(counter 0 injected_faults) <= injected_before)); then
			break
		fi
	done
	# Probe sends more than ten commands, so an earlier end means that the faults were not
	# injected.
	((nth > 10))

	# The tool fails probe's allocations in turn. Of the slab caches, only those that a driver
	# uses may fail, because if the IRQ core cannot make an entry in /proc, it goes on without,
	# and warns when it comes to remove that entry.
	allow_allocation_faults
	echo 1 | tee /sys/kernel/slab/{kmalloc-*,vmap_area}/failslab /sys/kernel/debug/failslab/cache-filter
	verbs failed_allocations_in_probe "$DRIVER_DIR" "$PCI_ADDRESS"
	echo 0 >/sys/kernel/debug/failslab/cache-filter
	bind
	expect_device_works
}

case_events_after_destroy() {
	verbs destroy_during_interrupt_storm
	if [ "$DRIVER" = ferry ]; then
		kernel_client storm
	fi
}

case_teardown_order() {
	local module
	module=$(modinfo -n "$DRIVER")
	for _ in $(seq "$(quick_or_stress 1 200)"); do
		rebind
		rmmod "$DRIVER"
		insmod "$module"
	done
	expect_device_works
}

remove_from_pci_bus() { echo 1 >"/sys/bus/pci/devices/$PCI_ADDRESS/remove"; }

case_removal_with_files_open() {
	for _ in $(seq "$(quick_or_stress 1 5)"); do
		remove_under_load unbind
		bind
		remove_under_load remove_from_pci_bus
		echo 1 >/sys/bus/pci/rescan
	done
	expect_device_works
}

case_mapping_lifetime() { verbs "mapping_lifetime_on_$DEVICE"; }
case_range_overflow() { verbs range_overflow; }
case_page_lists() { verbs "$(quick_or_stress short_page_lists page_lists)"; }

case_uninitialised_bytes() {
	verbs responses_are_initialised
	expect_device_works
}

# Uses a device that replies with garbage. The program may fail, hang or crash, but the kernel must
# do none of that.
use_device_and_ignore_result() { timeout 20 verbs try_once || echo "the program ended with status $?"; }

case_garbage_replies() {
	local command device_commands=create-ah
	if [ "$DEVICE" = roce ]; then
		device_commands="create-srq alloc-xrcd"
	fi
	for _ in $(seq "$(quick_or_stress 1 12)"); do
		for command in create-qp create-cq reg-mr $device_commands alloc-pd alloc-uar query-qp; do
			under_fault "admin-wild,op=$command" use_device_and_ignore_result
			if ! verbs try_once; then
				rebind
			fi
		done
	done
	# The driver cannot destroy an object whose number was garbage, and so keeps it until a
	# reset.
	rebind
	expect_device_works
}

# The garbage is in the replies from which probe takes the device's limits.
case_garbage_limits() {
	local injected_before
	injected_before=$(counter 0 injected_faults)
	for _ in $(seq "$(quick_or_stress 3 80)"); do
		unbind_if_bound
		ferry ctl fault admin-wild,percent=40
		bind 2>/dev/null || true
		ferry ctl fault clear
		use_device_and_ignore_result
	done
	# By chance one round may have no injection, so all are counted together.
	(($(counter 0 injected_faults) > injected_before)) || die "admin-wild was not injected"
	rebind
	expect_device_works
}

run_traffic_and_ignore_result() {
	sleep "$(quick_or_stress 1 10)"
	timeout 5 verbs steady_traffic || true
}

garbage_event_is_logged() {
	ferry ctl fault event-wild || return
	dmesg | grep 'ignored an event of kind'
}

case_garbage_events_and_completions() {
	start_kernel_load
	for _ in $(seq "$(quick_or_stress 5 50)"); do
		ferry ctl fault event-wild
	done
	if [ "$DRIVER" = ferry ]; then
		# The log is rate-limited, and the case before may have used up its allowance. So
		# the fault is repeated until it is logged.
		eventually garbage_event_is_logged
	fi
	expect_device_works

	under_fault completion-wild,percent=20 run_traffic_and_ignore_result
	ferry ctl fault clear
	if [ "$DRIVER" = ferry ]; then
		rmmod ferry_kverbs_test
	fi
	expect_device_works
}

# One process writes garbage to its own rings, and another's traffic must not notice.
case_corrupted_rings() {
	start_tool steady_traffic
	verbs "scribble_on_$DEVICE"
	stop_tool "$TOOL_PID"
}

case_stale_completions() { kernel_client stale; }

case_ring_wrap() {
	verbs counters_wrap
	if [ "$DRIVER" = ferry ]; then
		kernel_client wrap
	fi
}

case_access_checks() {
	verbs access_matrix
	if [ "$DRIVER" != ferry ]; then
		return
	fi
	# A process that knows a kernel client's lkey and rkey must not reach that client's buffer,
	# the canary.
	modprobe ferry_kverbs_test case=key
	verbs "misuse_kernel_keys_on_$DEVICE" \
		"$(client_parameter lkey)" "$(client_parameter fast_key)" "$(client_parameter address)"
	# The result is 0 while the canary is unchanged, and else a negative errno.
	expect_equal "the canary's state" "$(client_parameter result)" 0
	rmmod ferry_kverbs_test
}

case_accounting() { verbs limits_are_reached_twice; }

case_fatal_error_and_restart() {
	expect_restart_after remove_under_load ferry ctl fault fatal
	expect_device_works
}
