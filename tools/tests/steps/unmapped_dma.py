# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
"""Runs in a guest, and makes its EFA write to an address that is not mapped.

The driver reads a register by asking the device to write the value to a
buffer in memory. This moves that buffer, and asks for one read.
"""
import mmap

BAR = "/sys/class/infiniband/efa_0/device/resource0"
# Indexes of 32-bit registers.
READ_REQUEST = 0x5C // 4
READ_RESPONSE_ADDRESS_LOW = 0x60 // 4

with open(BAR, "r+b") as file:
    registers = memoryview(mmap.mmap(file.fileno(), 4096)).cast("I")
    drivers_address = registers[READ_RESPONSE_ADDRESS_LOW]
    # The guest has RAM here, but has not mapped it for the device.
    registers[READ_RESPONSE_ADDRESS_LOW] = 0x1000
    # The write asks for the read. Which register is read does not matter.
    registers[READ_REQUEST] = 1
    registers[READ_RESPONSE_ADDRESS_LOW] = drivers_address
