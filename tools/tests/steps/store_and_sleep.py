# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
"""Runs in a guest: stores to a mapped file, and never unmaps or flushes it."""
import mmap
import os
import time

TEXT = b"hi\n"

file = open("log", "w+b")
file.truncate(len(TEXT))
mapping = mmap.mmap(file.fileno(), 0)
mapping[:] = TEXT
os.mkdir("/tmp/stored")
time.sleep(900)
