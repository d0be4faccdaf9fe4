# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/kvm.rs. The inner_ functions run in
# the guests of the outer guest's own ferry. prelude.sh runs before each step. A function named
# guest_... runs in the outer guest, in build/samples.
#
# The outer guest has an emulated CPU that offers KVM, and runs a second Ferry.

inner_pingpong() {
	local pingpong=(ibv_rc_pingpong -g 0 -n 100 -c -e) server
	"${pingpong[@]}" &
	server=$!
	# This starts the client once the server listens on its default port.
	ferry-wait 18515 "${pingpong[@]}" localhost
	wait $server
}

inner_srd_transfer() { ./srd_transfer; }
inner_rc_transfer() { ./direct_transfer; }

# The sample changes a buffer after posting it. `ferry run --check` holds the WR back for some 20 ms
# to see the change, and a nested guest can take longer to reach its next post. So the sample gets
# several tries.
inner_reused_buffer() {
	for _ in $(seq 20); do
		./reused_buffer
	done
}

# inner_describe_and_call FUNCTION: prints the line by which tools/tests/src/kvm.rs knows that KVM
# is in use.
inner_describe_and_call() {
	echo "$(nproc) CPUs, $(dmesg | grep -o 'Hypervisor detected.*')"
	"$@"
}

# guest_runs_inner_guests FERRY FUNCTION OPTION...: has the program FERRY run the inner_ function
# FUNCTION in guests with the options.
guest_runs_inner_guests() {
	local ferry=$1 function=$2
	shift 2
	modprobe kvm_amd
	"$ferry" run --memory 512M --timeout 1200 --accel kvm --cpus 2 --share .:ro "$@" -- \
		bash -ec "$(as_script inner_describe_and_call "$function")" bash "$function"
}

# guest_runs_on_a_stuck_kvm FERRY
guest_runs_on_a_stuck_kvm() {
	local ferry=$1
	modprobe kvm_amd
	../../tools/tests/guest/kvm_fall_back.sh "$ferry"
}

# guest_insists_on_a_stuck_kvm FERRY
guest_insists_on_a_stuck_kvm() {
	local ferry=$1
	modprobe kvm_amd
	cc -o /tmp/refuse_kvm_run ../../tools/tests/guest/refuse_kvm_run.c
	/tmp/refuse_kvm_run "$ferry" run --accel kvm --cpus 1 --memory 512M --timeout 5m -- true
}
