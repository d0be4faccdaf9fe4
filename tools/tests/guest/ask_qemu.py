# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
"""ask_qemu.py COMMAND...: prints the answers of QEMU's human monitor.

This runs in a guest, for kvm_fall_back.sh. The QEMU is that of the one
`ferry run` which that script has started.
"""
import glob
import json
import socket
import sys

commands = sys.argv[1:]
with socket.socket(socket.AF_UNIX) as monitor:
    # The root user's runs are in /tmp/ferry-0. monitor0 is guest0's.
    monitor.connect(glob.glob("/tmp/ferry-0/*/monitor0")[0])
    monitor.sendall(b'{"execute": "qmp_capabilities"}')
    for command in commands:
        request = {
            "execute": "human-monitor-command",
            "arguments": {"command-line": command},
            "id": command,
        }
        monitor.sendall(json.dumps(request).encode())

    for line in monitor.makefile():
        message = json.loads(line)
        # Greetings and events have no id.
        if "id" in message:
            print(message["return"])
            if message["id"] == commands[-1]:
                break
