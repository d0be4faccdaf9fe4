# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
"""Runs many versions of some machine code from a shared file, for share.sh.

Each version is read into the pages of guest memory that held the last one. An
emulated CPU must not go on running what it has translated from those pages.
"""
import ctypes
import mmap

PAGES = 64
ACCESS = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
Function = ctypes.CFUNCTYPE(ctypes.c_int)


def page_that_returns(number):
    """A page that starts with x86-64's `mov $number, %eax; ret`."""
    code = bytes([0xB8, number, 0, 0, 0, 0xC3])
    return code.ljust(mmap.PAGESIZE, b"\0")


for version in range(20):
    with open("code", "w+b", buffering=0) as file:
        file.write(page_that_returns(version) * PAGES)
        with mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, ACCESS) as mapping:
            start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
            for page in range(PAGES):
                ran = Function(start + page * mmap.PAGESIZE)()
                assert ran == version, f"version {ran} ran, not {version}"
