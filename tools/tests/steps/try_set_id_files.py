# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
"""Runs in a guest, in a directory that the host shares with it.

The host must refuse to make set-id files and device nodes there.
tools/tests/ordinary_user.sh runs this, and has made the file `program`.
"""
import os
import stat

program = os.open("program", os.O_RDONLY)
for set_id_bit in stat.S_ISUID, stat.S_ISGID:
    mode = set_id_bit | 0o755
    null_device = os.makedev(1, 3)
    attempts = {
        "chmod": lambda: os.chmod("program", mode),
        "fchmod": lambda: os.fchmod(program, mode),
        "open": lambda: os.open("created", os.O_CREAT | os.O_WRONLY, mode),
        "mknod of a file": lambda: os.mknod("node", stat.S_IFREG | mode),
        "mknod of a device":
            lambda: os.mknod("device", stat.S_IFCHR | 0o666, null_device),
    }
    for name, attempt in attempts.items():
        try:
            attempt()
        except PermissionError:
            continue
        raise SystemExit(f"{name} was allowed")
