#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# kvm_fall_back.sh FERRY: in a guest that has KVM, shows that a run leaves a KVM which runs nothing.
#
# An emulator within an emulator takes many minutes to boot, so this ends once the kernel runs.
set -eu

# Prints the answers of the run's QEMU to these commands of its monitor.
ask_qemu() {
	python3 -S - "$@" 2>/dev/null <<-'END'
		import glob, json, socket, sys
		with socket.socket(socket.AF_UNIX) as monitor:
		    monitor.connect(glob.glob("/tmp/ferry-0/*/monitor0")[0])
		    monitor.sendall(b'{"execute": "qmp_capabilities"}')
		    for line in sys.argv[1:]:
		        arguments = {"command-line": line}
		        request = {"execute": "human-monitor-command", "arguments": arguments, "id": line}
		        monitor.sendall(json.dumps(request).encode())
		    for answer in map(json.loads, monitor.makefile()):
		        if "id" in answer:
		            print(answer["return"])
		            if answer["id"] == sys.argv[-1]:
		                break
	END
}

# await KVM COMMAND TEXT: waits for a QEMU whose KVM is so, and whose answer to COMMAND has TEXT.
await() {
	until [[ $(ask_qemu 'info kvm' "$2") == *"kvm support: $1"*"$3"* ]]; do
		kill -0 "$run"
		sleep 2
	done
}

cc -o /tmp/refuse_kvm_run "$(dirname "$0")/refuse_kvm_run.c"
/tmp/refuse_kvm_run "$1" run --cpus 1 --memory 512M -- true &
run=$!
await enabled 'info status' internal-error
echo "stuck under KVM"
await disabled 'info registers' RIP=ffffffff8
echo "the kernel runs without KVM"
kill "$run"
wait "$run" || echo "status $?"
