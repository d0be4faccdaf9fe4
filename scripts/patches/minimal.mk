# SPDX-License-Identifier: GPL-2.0
#
# The Makefile that samples/minimal has as a driver in the kernel's tree. The tests of Ferry's
# kernel patches build that sample whenever they build ferry.ko.

obj-$(CONFIG_INFINIBAND_FERRY) += rdma_minimal.o
rdma_minimal-y := minimal.o

RUSTFLAGS_minimal.o += $(RDMA_RUSTFLAGS)
