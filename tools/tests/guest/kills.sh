# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash disable=SC2154 # lib.sh sets $started
# Real jobs are killed while they have receives posted, beside a verified transfer.

export FI_EFA_ENABLE_SHM_TRANSFER=0
# The usual 8192 receives take the debug kernel minutes to set up.
export FI_PROVIDER=efa FI_EFA_RX_SIZE=64 FI_EFA_TX_SIZE=64

# Whether two QPs have more receives than the transfer's ever have.
has_receives() { (($(ferry ctl objects | grep -cE 'receives=[0-9]{2,}' || true) >= 2)); }
has_ended() { ! pgrep -s "$1" >/dev/null; }

# kill_job SCRIPT
kill_job() {
	local job
	setsid bash -c "$1" >/dev/null 2>&1 &
	job=$!
	eventually has_receives || eventually has_receives || die "'$1' did not start"
	pkill -KILL -s "$job"
	wait "$job" || true
	eventually has_ended "$job"
}

case_killed_jobs() {
	local round refused pingpong="fi_pingpong -p efa -f efa -e rdm -I 100000000 -S 64"
	refused=$(counter 0 admin_failures)
	cp build/tests/collectives /tmp
	start steady_traffic
	for ((round = 1; round <= 100; round++)); do
		if ((round % 5)); then
			kill_job "$pingpong & until ss -Hltn sport 47592 | grep -q .; do sleep 0.1; done
				$pingpong localhost"
		else
			kill_job "while :; do mpirun -n 4 --oversubscribe /tmp/collectives; done"
		fi
	done
	finish "$started"
	expect "restarts" "$(restarts)" 0
	(($(counter 0 admin_failures) > refused)) || die "the device refused nothing"
}
