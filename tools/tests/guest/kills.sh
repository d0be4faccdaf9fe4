# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The case in which libfabric and MPI jobs are killed while they have receives posted. The driver
# must clean up after each without a reset, and a verified transfer beside them must not notice.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh. The
# transfer is `verbs steady_traffic`, which start_tool runs in the background. `counter N NAME`
# reads a counter of guest N's emulated device.

export FI_PROVIDER=efa FI_EFA_ENABLE_SHM_TRANSFER=0
# The usual 8192 receives take the debug kernel minutes to set up.
export FI_EFA_RX_SIZE=64 FI_EFA_TX_SIZE=64

pingpong_job() {
	local pingpong=(fi_pingpong -p efa -f efa -e rdm -I 100000000 -S 64)
	"${pingpong[@]}" &
	# This is fi_pingpong's default port.
	until ss -Hltn sport 47592 | grep -q .; do
		sleep 0.1
	done
	"${pingpong[@]}" localhost
}

mpi_job() {
	while :; do
		mpirun -n 4 --oversubscribe /tmp/collectives
	done
}

# Whether two QPs have ten or more receives posted. The QPs of the transfer never have so many.
job_has_receives() { (($(ferry ctl objects | grep -cE 'receives=[0-9]{2,}' || true) >= 2)); }

# session_has_ended SESSION
session_has_ended() {
	local session=$1
	! pgrep -s "$session" >/dev/null
}

# start_and_kill FUNCTION: runs a job in a session of its own, and kills all of that session.
start_and_kill() {
	local function=$1 session
	setsid bash -c "$(declare -f "$function"); $function" >/dev/null 2>&1 &
	session=$!
	WAIT_SECONDS=120 eventually job_has_receives || die "$function did not start"
	pkill -KILL -s "$session"
	wait "$session" || true
	eventually session_has_ended "$session"
}

# Each fifth of the 100 jobs is an MPI job. Both numbers are arbitrary.
case_killed_jobs() {
	local round refused_before
	refused_before=$(counter 0 admin_failures)
	cp build/tests/collectives /tmp
	start_tool steady_traffic
	for round in $(seq 100); do
		if ((round % 5 == 0)); then
			start_and_kill mpi_job
		else
			start_and_kill pingpong_job
		fi
	done
	stop_tool "$TOOL_PID"
	expect_equal "the number of restarts" "$(restart_count)" 0
	# EFA refuses to deregister an MR that a posted receive uses. Without such a refusal, the
	# driver's way around it would not have been tested.
	(($(counter 0 admin_failures) > refused_before)) || die "the device refused nothing"
}
