# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash disable=SC2154 # lib.sh sets $started
# What the driver must survive. These run on the debug kernel, whose checkers watch them.

works() { verbs send_write_and_read; }

case_late_or_wrong_admin_completions() {
	local fault
	for fault in admin-repeat admin-delay,ms=300; do
		verbs faulty_completion "$fault" harmless
	done
	verbs faulty_completion admin-drop late
	for fault in admin-corrupt $(rounds "" admin-wrong-id) admin-drop,count=all; do
		restarted_by verbs admin_queue_is_lost "$fault"
	done
	rebind
	works
}

pinned_pages() {
	# Otherwise each CPU keeps a part of the counts to itself for a while.
	echo 1 >/proc/sys/vm/stat_refresh
	awk '/^nr_foll_pin_acquired/ { pins += $2 } /^nr_foll_pin_released/ { pins -= $2 } END { print pins }' /proc/vmstat
}

case_idle_process_does_not_delay_a_reset() {
	local before
	before=$(pinned_pages)
	start stay_idle
	restarted_by verbs end_without_admin_queue
	expect "the pinned pages" "$(pinned_pages)" "$before"
	slay "$started"
	works
	rebind
}

# revoke_and_rebind TOOL ARGUMENT...
revoke_and_rebind() {
	verbs "$@"
	rebind
}

# The paths are in revocation.c. Those that may reset the device each have a process of their own.
case_revoked_access_is_gone() {
	local fault path resetting=() paths=dereg,destroy-qp,reset-qp,fail-qp,destroy-cq
	if [ "$DEVICE" = efa ]; then
		paths+=,destroy-ah
	else
		paths+=,rereg-access,rereg-pd,dealloc-mw,resize-cq,destroy-srq,resize-srq
		paths+=,rereg-range,rereg-on-demand,dereg-on-demand
		resetting=(unmap destroy-target close)
	fi
	for path in "$paths" "${resetting[@]}"; do
		revoke_and_rebind revoke_without_admin_queue "$path"
		for fault in admin-fail $(rounds "" "admin-repeat admin-wild admin-delay,ms=300"); do
			revoke_and_rebind revoke_under_fault "$fault" works "$path"
		done
		for fault in $(rounds "" "admin-delay,ms=2500 admin-drop"); do
			revoke_and_rebind revoke_under_fault "$fault" may-fail "$path"
		done
	done
	# These lose the admin queue, so they leave no room for a second path.
	for fault in $(rounds "" "admin-corrupt admin-wrong-id"); do
		for path in ${paths//,/ } "${resetting[@]}"; do
			revoke_and_rebind revoke_under_fault "$fault" may-fail "$path"
		done
	done
}

case_refused_and_late_commands() {
	verbs refused_destroys_leave_objects_whole
	verbs late_create_is_undone
	verbs late_destroy_spares_the_next_owner
	[ "$DEVICE" = efa ] || verbs late_resize_is_applied
}

client_loses_the_device() { ! kernel_client ud || die "the device was not stopped"; }

# A client frees its buffers whatever a destroy returns.
case_refusals_of_kernel_queues() {
	local before
	before=$(restarts)
	start steady_traffic
	# The client's QP is parked in the error state, and goes at a later try.
	under_fault admin-fail,op=destroy-qp,count=2 kernel_client ud
	# An answer that comes within a second timeout costs no reset. The client drains as it leaves.
	under_fault admin-delay,ms=2500,op=destroy-qp kernel_client ud
	start_kernel_load
	under_fault admin-delay,ms=2500,op=modify-qp rmmod ferry_kverbs_test
	finish "$started"
	expect "restarts" "$(restarts)" "$before"
	ferry ctl fault admin-drop,op=destroy-qp
	restarted_by client_loses_the_device
	works
}

is_gone() { [ -z "$(ls /sys/class/infiniband)" ]; }
has_given_up() { dmesg | grep 'giving up on the device after 5 restarts'; }

case_restarts_are_bounded() {
	# The third read is the first of those that wait for the reset. Six outlast its timeout.
	unbind
	under_fault read-drop,nth=3,count=6 bind
	for _ in 1 2 3 4; do
		restarted_by ferry ctl fault fatal
	done
	works
	# Only EFA has a function-level reset, for when it cannot confirm its own.
	if [ "$DEVICE" = efa ]; then
		under_fault read-drop restarted_by ferry ctl fault fatal
	else
		restarted_by verbs fence_takes_the_port_down
	fi
	works
	ferry ctl fault fatal
	eventually has_given_up
	is_gone
	rebind
	works
}

case_failed_commands_leak_no_slot() {
	verbs failed_commands_leak_no_slot
	verbs commands_are_in_flight_together
}

destroy_everything() {
	slay "$started"
	unbind
}

case_failed_destroys_free_nothing_in_use() {
	local fault dropped=destroy-qp ops="destroy-qp destroy-cq dereg-mr dealloc-pd dealloc-uar destroy-eq"
	case $DEVICE in
	# The short form has the objects that own memory, and on one device those whose code is the same.
	efa) ops=$(rounds "destroy-qp dereg-mr destroy-eq" "$ops destroy-ah") ;;
	roce) ops=$(rounds "destroy-cq destroy-srq" "$ops destroy-srq dealloc-mw dealloc-xrcd detach-group") ;;
	esac
	[ -z "${STRESS-}" ] || dropped=$ops
	# shellcheck disable=SC2086
	for fault in $(printf 'admin-fail,op=%s ' $ops) $(printf 'admin-drop,op=%s ' $dropped); do
		start leave_work_behind
		under_fault "$fault" destroy_everything
		bind
		expect "DMA faults after $fault" "$(counter 0 dma_faults)" 0
	done
	works
}

case_half_made_objects_in_verbs() {
	verbs failed_commands_in_verbs
	verbs unwritable_responses
	verbs oversized_receive_ring
	allow_allocation_faults
	verbs failed_allocations_in_verbs
}

allow_allocation_faults() {
	local kind
	for kind in failslab fail_page_alloc; do
		echo N >"/sys/kernel/debug/$kind/ignore-gfp-wait"
		echo 0 >"/sys/kernel/debug/$kind/verbose"
	done
	echo 0 >/sys/kernel/debug/fail_page_alloc/min-order
}

case_half_made_devices_in_probe() {
	local nth struck
	unbind
	for ((nth = 1; ; nth += $(rounds 6 1))); do
		struck=$(counter 0 injected_faults)
		ferry ctl fault "admin-fail,nth=$nth"
		bind 2>/dev/null || true
		ferry ctl fault clear
		! is_bound || unbind
		expect_silence ferry ctl objects
		(($(counter 0 injected_faults) > struck)) || break
	done
	((nth > 10))
	allow_allocation_faults
	# Only the caches that a driver draws on. If the IRQ core cannot make an entry in /proc, it
	# goes on without, and warns when it comes to remove it.
	echo 1 | tee /sys/kernel/slab/{kmalloc-*,vmap_area}/failslab /sys/kernel/debug/failslab/cache-filter
	verbs failed_allocations_in_probe "$DRIVER_DIR" "$ADDRESS"
	echo 0 >/sys/kernel/debug/failslab/cache-filter
	bind
	works
}

case_events_after_destroy() {
	verbs destroy_during_interrupt_storm
	[ "$DRIVER" != ferry ] || kernel_client storm
}

case_teardown_order() {
	local module
	module=$(modinfo -n "$DRIVER")
	for _ in $(seq "$(rounds 1 200)"); do
		rebind
		rmmod "$DRIVER"
		insmod "$module"
	done
	works
}

remove() { echo 1 >"/sys/bus/pci/devices/$ADDRESS/remove"; }

case_removal_with_files_open() {
	for _ in $(seq "$(rounds 1 5)"); do
		remove_under_load unbind
		bind
		remove_under_load remove
		echo 1 >/sys/bus/pci/rescan
	done
	works
}

case_mapping_lifetime() { verbs "mapping_lifetime_on_$DEVICE"; }
case_range_overflow() { verbs range_overflow; }
case_page_lists() { verbs "$(rounds short_page_lists page_lists)"; }

case_uninitialised_bytes() {
	verbs responses_are_initialised
	works
}

# The program may be misled or crash. The kernel may not.
try_misled() { timeout 20 verbs try_once || echo "it ended in status $?"; }

case_wild_replies() {
	local op own=create-ah
	[ "$DEVICE" = efa ] || own="create-srq alloc-xrcd"
	for _ in $(seq "$(rounds 1 12)"); do
		for op in create-qp create-cq reg-mr $own alloc-pd alloc-uar query-qp; do
			under_fault "admin-wild,op=$op" try_misled
			verbs try_once || rebind
		done
	done
	# Objects whose numbers were wild stay parked until a reset.
	rebind
	works
}

case_wild_limits() {
	local struck
	struck=$(counter 0 injected_faults)
	for _ in $(seq "$(rounds 3 80)"); do
		! is_bound || unbind
		ferry ctl fault admin-wild,percent=40
		bind 2>/dev/null || true
		ferry ctl fault clear
		try_misled
	done
	# One round may pass by chance.
	(($(counter 0 injected_faults) > struck)) || die "admin-wild did not strike"
	rebind
	works
}

wild_traffic() {
	sleep "$(rounds 1 10)"
	timeout 5 verbs steady_traffic || true
}

# The log is rate-limited, and the case before may have used up its allowance.
wild_event_is_logged() { ferry ctl fault event-wild && dmesg | grep 'ignored an event of kind'; }

case_wild_events_and_completions() {
	start_kernel_load
	for _ in $(seq "$(rounds 5 50)"); do
		ferry ctl fault event-wild
	done
	[ "$DRIVER" != ferry ] || eventually wild_event_is_logged
	works
	under_fault completion-wild,percent=20 wild_traffic
	ferry ctl fault clear
	[ "$DRIVER" != ferry ] || rmmod ferry_kverbs_test
	works
}

case_scribbled_rings() {
	start steady_traffic
	verbs "scribble_on_$DEVICE"
	finish "$started"
}

case_stale_completions() { kernel_client stale; }

case_ring_wrap() {
	verbs counters_wrap
	[ "$DRIVER" != ferry ] || kernel_client wrap
}

case_access_checks() {
	verbs access_matrix
	[ "$DRIVER" = ferry ] || return 0
	modprobe ferry_kverbs_test case=key
	verbs "misuse_kernel_keys_on_$DEVICE" "$(client_parameter lkey)" "$(client_parameter fast_key)" "$(client_parameter address)"
	expect "the canary's state" "$(client_parameter result)" 0
	rmmod ferry_kverbs_test
}

case_accounting() { verbs limits_are_reached_twice; }

case_fatal_error_and_restart() {
	restarted_by remove_under_load ferry ctl fault fatal
	works
}
