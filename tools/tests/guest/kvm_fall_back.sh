#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# kvm_fall_back.sh FERRY: in a guest that has KVM, shows that a run gives up on a KVM which makes
# its machine and then runs nothing.
#
# An emulator within an emulator takes many minutes to boot, so this ends once the kernel runs.
#
# A run is one `ferry run`, and FERRY is the path of that program.
set -eu
ferry=$1
here=$(dirname "$0")

# wait_for_emulated_cpu COMMAND TEXT: waits for a QEMU that does not use KVM, and whose monitor
# answers COMMAND with TEXT.
wait_for_emulated_cpu() {
	local command=$1 text=$2 answers
	while :; do
		answers=$(python3 -S "$here/ask_qemu.py" 'info kvm' "$command" 2>/dev/null || true)
		if [[ $answers = *"kvm support: disabled"*"$text"* ]]; then
			return
		fi
		# This fails if the run has ended.
		kill -0 "$run"
		sleep 2
	done
}

cc -o /tmp/refuse_kvm_run "$here/refuse_kvm_run.c"
/tmp/refuse_kvm_run "$ferry" run --cpus 1 --memory 512M -- true &
run=$!
# x86-64 has the kernel's code at the addresses from 0xffffffff80000000.
wait_for_emulated_cpu 'info registers' RIP=ffffffff8
echo "the kernel runs without KVM"
kill "$run"
wait "$run" || echo "status $?"
